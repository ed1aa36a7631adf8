"""The Git LFS batch API of the mock forge, and its object store on another host. origins.py serves both.

The forge answers as GitHub does, with signed links to the store. While the file `like-gitlab` exists, it
answers as GitLab does, with links to itself that redirect to the store.
"""

import hashlib
import json
import pathlib
import re
from email.message import Message

STORE = pathlib.Path("lfs-store")
MEDIA_TYPE = "application/vnd.git-lfs+json"
Answer = tuple[bytes, int, dict[str, str]]


def answer(method: str, target: str, headers: Message, body: bytes) -> Answer | None:
    path, _, query = target.partition("?")
    at_forge = re.fullmatch(r"/git/(.+\.git)/(?:info/lfs|gitlab-lfs)/(.+)", path)
    if path.startswith("/app/lfs/"):
        with open("lfs-store.log", "a") as log:
            print(json.dumps({"method": method, "target": target, "headers": dict(headers.items())}), file=log)
        return serve_store(method, path.removeprefix("/app/lfs/"), query, headers, body)
    if not at_forge:
        return None
    if not headers["Authorization"]:
        return error(401, "Credentials needed", {"LFS-Authenticate": "Basic"})
    repo, call = at_forge.groups()
    if (method, call) == ("POST", "objects/batch"):
        return serve_batch(repo, headers, json.loads(body))
    if method == "GET" and call.startswith("objects/"):
        return b"", 302, {"Location": link("GET", call.removeprefix("objects/"), headers)}
    return error(404, "Not found")


def error(status: int, message: str, headers: dict[str, str] | None = None) -> Answer:
    return json.dumps({"message": message}).encode(), status, {"Content-Type": MEDIA_TYPE, **(headers or {})}


def signature(method: str, oid: str) -> str:
    return "X-Amz-Signature=" + hashlib.sha256(f"{method} {oid}".encode()).hexdigest()


def link(method: str, oid: str, headers: Message) -> str:
    # Web frameworks build their links from this header.
    host = headers["X-Forwarded-Host"] or "store.a.test"
    return f"https://{host}/app/lfs/{oid}?{signature(method, oid)}"


def serve_batch(repo: str, headers: Message, request: dict) -> Answer:
    if MEDIA_TYPE not in (headers["Accept"] or ""):
        return error(406, "Not acceptable")
    if len(request["objects"]) > 100:
        return error(413, "More than 100 objects")
    objects = [item | actions(repo, request["operation"], item["oid"], headers) for item in request["objects"]]
    return json.dumps({"transfer": "basic", "objects": objects}).encode(), 200, {"Content-Type": MEDIA_TYPE}


def actions(repo: str, operation: str, oid: str, headers: Message) -> dict:
    is_stored = (STORE / oid).exists()
    if operation == "upload":
        if pathlib.Path("lfs-is-full").exists():
            return {"error": {"code": 422, "message": "This repository is over its data quota"}}
        upload = {"href": link("PUT", oid, headers), "header": {"x-amz-content-sha256": oid}}
        verify = {"href": link("POST", oid, headers), "header": {"Authorization": "RemoteAuth verifier"}}
        return {} if is_stored else {"authenticated": True, "actions": {"upload": upload, "verify": verify}}
    if not is_stored:
        return {"error": {"code": 404, "message": "Object does not exist on the server"}}
    download: dict[str, object] = {"href": link("GET", oid, headers), "expires_in": 3600}
    if pathlib.Path("like-gitlab").exists():
        href = f"https://{headers['Host']}/{repo}/gitlab-lfs/objects/{oid}"
        download = {"href": href, "header": {"Authorization": headers["Authorization"]}}
    return {"authenticated": True, "actions": {"download": download}}


def serve_store(method: str, oid: str, query: str, headers: Message, body: bytes) -> Answer:
    """An upload counts only once it has been verified."""
    if query != signature(method, oid):
        return b"SignatureDoesNotMatch", 403, {}
    if method == "POST":
        draft = STORE / f"{oid}.unverified"
        if headers["Authorization"] != "RemoteAuth verifier":
            return error(403, "Bad credentials")
        if not draft.exists() or json.loads(body) != {"oid": oid, "size": draft.stat().st_size}:
            return error(404, "Object does not exist")
        draft.rename(STORE / oid)
    elif headers["Authorization"]:
        return b"Only one auth mechanism allowed", 400, {}
    elif method == "GET":
        return (STORE / oid).read_bytes(), 200, {}
    elif not headers["x-amz-content-sha256"] == oid == hashlib.sha256(body).hexdigest():
        return b"XAmzContentSHA256Mismatch", 400, {}
    else:
        (STORE / f"{oid}.unverified").write_bytes(body)
    return b"", 200, {}
