"""Runs on the mock internet, behind nginx: the parts of GitHub and GitLab that a pull request needs.

GitHub follows its OpenAPI description, and GitLab its API's source. The hosts are api.github.com,
github.origin.test for GitHub Enterprise, and gitlab.origin.test, with or without the subpath /gitlab. The
repositories are those in `repos`, where a link stands for a repository's old name.

A token starts with `real-`. The token `real-reader` cannot push, and `real-pusher` cannot open a pull request.
Each line of `forge-faults` is a status and a Retry-After, and answers one call. `calls.log` gets every call.
"""

import base64
import dataclasses
import http.server
import json
import os
import pathlib
import re
import subprocess
import urllib.parse
from typing import Any

Json = dict[str, Any]
REPOS = pathlib.Path("repos").resolve()


@dataclasses.dataclass
class Reply:
    status: int
    body: Json | list[Json] | bytes
    headers: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Pull:
    repo: str
    number: int
    head: str
    base: str
    title: str
    body: str
    state: str = "open"


@dataclasses.dataclass
class Call:
    method: str
    site: str
    path: str
    query: dict[str, str]
    token: str
    fields: Json


pulls: list[Pull] = []


def find_repo(name: str) -> str | None:
    """The repository's present name."""
    folder = (REPOS / f"{name}.git").resolve()
    return str(folder.relative_to(REPOS)).removesuffix(".git") if folder.is_dir() else None


def git(repo: str, *arguments: str) -> str:
    return subprocess.run(["git", "-C", REPOS / f"{repo}.git", *arguments], capture_output=True, text=True).stdout


def branches(repo: str) -> list[str]:
    return git(repo, "branch", "--format=%(refname:short)").split()


def default_branch(repo: str) -> str:
    return git(repo, "symbolic-ref", "--short", "HEAD").strip()


def open_pulls(repo: str, head: str) -> list[Pull]:
    return [it for it in pulls if (it.repo, it.head, it.state) == (repo, head, "open")]


def add_pull(repo: str, head: str, base: str, title: str, body: str) -> Pull:
    pulls.append(Pull(repo, len(pulls) + 1, head, base, title, body))
    return pulls[-1]


def github_error(status: int, message: str, **error: str) -> Reply:
    errors = {"errors": [{"resource": "PullRequest"} | error]} if error else {}
    return Reply(status, {"message": message, "documentation_url": "https://docs.github.com/rest"} | errors)


def github_pull(call: Call, pull: Pull) -> Json:
    address = f"{call.site.replace('//api.', '//')}/{pull.repo}/pull/{pull.number}"
    ends = {"head": {"ref": pull.head}, "base": {"ref": pull.base}, "merged_at": None}
    return {"number": pull.number, "html_url": address, "title": pull.title, "state": pull.state} | ends


def github(call: Call) -> Reply:
    if not call.token.startswith("real-"):
        return github_error(401, "Bad credentials")
    prefix = "" if "//api." in call.site else "/api/v3"
    route = re.fullmatch(rf"{prefix}/(?:repos/([^/]+/[^/]+)|repositories/(\d+))(/pulls(?:/(\d+))?)?", call.path)
    name = route and (route[1] or bytes.fromhex(f"{int(route[2]):x}").decode())
    if not route or not name or not (repo := find_repo(name)):
        return github_error(404, "Not Found")
    repo_id = int(repo.encode().hex(), 16)
    if repo != name:
        url = f"{call.site}{prefix}/repositories/{repo_id}{route[3] or ''}"
        return Reply(301 if call.method == "GET" else 307, {"message": "Moved Permanently"}, {"Location": url})
    if not route[3]:
        # An app's token has these permissions, whatever it may do.
        permissions = dict.fromkeys(["admin", "push", "pull"], False)
        facts = {"full_name": repo, "default_branch": default_branch(repo), "archived": False}
        return Reply(200, facts | {"id": repo_id % 2**31, "permissions": permissions})
    if call.token == "real-pusher":
        return github_error(403, "Resource not accessible by personal access token")
    fields = call.fields
    if len(fields.get("body", "")) > 65536 or len(fields.get("title", "")) > 256:
        return github_error(422, "Validation Failed", code="custom", message="body or title is too long")
    if route[4]:
        pull = pulls[int(route[4]) - 1]
        if call.method == "PATCH":
            vars(pull).update({key: fields[key] for key in ["title", "body", "state"] if key in fields})
        return Reply(200, github_pull(call, pull))
    if call.method == "GET":
        owner, _, head = call.query.get("head", "").partition(":")
        found = open_pulls(repo, head) if repo.startswith(f"{owner}/") else []
        return Reply(200, [github_pull(call, it) for it in found])
    for field in ["head", "base"]:
        if fields.get(field) not in branches(repo):
            return github_error(422, "Validation Failed", field=field, code="invalid")
    if open_pulls(repo, fields["head"]):
        return github_error(422, "Validation Failed", code="custom", message="A pull request already exists")
    pull = add_pull(repo, fields["head"], fields["base"], fields["title"], fields.get("body", ""))
    return Reply(201, github_pull(call, pull))


def gitlab_pull(call: Call, pull: Pull) -> Json:
    address = f"{call.site}/{pull.repo}/-/merge_requests/{pull.number}"
    state = "opened" if pull.state == "open" else pull.state
    ends = {"source_branch": pull.head, "target_branch": pull.base, "source_project_id": 7, "target_project_id": 7}
    return {"id": 900 + pull.number, "iid": pull.number, "web_url": address, "title": pull.title, "state": state} | ends


def gitlab(call: Call) -> Reply:
    if call.path.startswith("/api/v3/"):
        return Reply(410, {"error": "API V3 is no longer supported. Use API V4 instead."})
    if not call.path.startswith("/api/v4/"):
        return Reply(404, {"error": "404 Not Found"})
    if not call.token.startswith("real-"):
        return Reply(401, {"message": "401 Unauthorized"})
    scopes = ["read_api", "write_repository"] if call.token == "real-pusher" else ["api"]
    if call.path == "/api/v4/personal_access_tokens/self":
        return Reply(200, {"id": 1, "scopes": scopes})
    route = re.fullmatch(r"/api/v4/projects/([^/]+)(/merge_requests(?:/(\d+))?)?", call.path)
    if not route or not (repo := find_repo(urllib.parse.unquote(route[1]))):
        return Reply(404, {"message": "404 Project Not Found"})
    if not route[2]:
        facts = {"path_with_namespace": repo, "default_branch": default_branch(repo) if branches(repo) else None}
        return Reply(200, facts | {"id": 7, "archived": False, "merge_requests_access_level": "enabled"})
    if call.method != "GET" and "api" not in scopes:
        return Reply(403, {"error": "insufficient_scope", "scope": "api"})
    fields = call.fields
    if len(fields.get("title", "")) > 255:
        return Reply(400, {"message": {"title": ["is too long (maximum is 255 characters)"]}})
    if route[3]:
        pull = pulls[int(route[3]) - 1]
        if call.method == "PUT":
            pull.title = fields.get("title", pull.title)
            pull.state = "closed" if fields.get("state_event") == "close" else pull.state
        return Reply(200, gitlab_pull(call, pull)) if call.method in ["GET", "PUT"] else Reply(405, {})
    if call.method == "GET":
        found = [gitlab_pull(call, it) for it in open_pulls(repo, call.query.get("source_branch", ""))]
        from_fork = {"iid": 99, "source_project_id": 8, "web_url": f"{call.site}/from-a-fork"}
        return Reply(200, [it | from_fork for it in found] + found)
    if missing := [key for key in ["title", "source_branch", "target_branch"] if key not in fields]:
        return Reply(400, {"error": ", ".join(f"{key} is missing" for key in missing)})
    if absent := [key for key in ["source_branch", "target_branch"] if fields[key] not in branches(repo)]:
        return Reply(400, {"message": {key: ["does not exist"] for key in absent}})
    if open_pulls(repo, fields["source_branch"]):
        return Reply(409, {"message": ["Another open merge request already exists for this source branch"]})
    pull = add_pull(repo, fields["source_branch"], fields["target_branch"], fields["title"], fields["description"])
    return Reply(201, gitlab_pull(call, pull))


class Forges(http.server.BaseHTTPRequestHandler):
    def serve(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        path, _, query = self.path.partition("?")
        subpath = "/gitlab" if path.startswith("/gitlab/") else ""
        site = f"https://{self.headers['Host']}{subpath}"
        path = path.removeprefix(subpath)
        if at_git := re.fullmatch(r"/(.+?)(\.git)?(/info/refs|/git-(?:upload|receive)-pack)", path):
            reply = self.serve_git(site, at_git, query, body)
        else:
            reply = self.serve_api(site, path, query, json.loads(body or "{}"))
        is_json = not isinstance(reply.body, bytes)
        self.send_response(reply.status)
        for name, value in ({"Content-Type": "application/json" if is_json else "text/plain"} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode())

    do_GET = do_POST = do_PATCH = do_PUT = serve

    def serve_api(self, site: str, path: str, query: str, fields: Json) -> Reply:
        key = self.headers["Authorization"] or ""
        with open("calls.log", "a") as log:
            print(json.dumps({"method": self.command, "path": self.path, "key": key, "body": fields}), file=log)
        faults = pathlib.Path("forge-faults")
        if faults.exists() and (lines := faults.read_text().splitlines()):
            faults.write_text("\n".join(lines[1:]))
            status, seconds = lines[0].split()
            return Reply(int(status), {"message": "Slow down"}, {"Retry-After": seconds})
        call = Call(self.command, site, path, dict(urllib.parse.parse_qsl(query)), key.partition(" ")[2], fields)
        return gitlab(call) if "//gitlab." in site else github(call)

    def serve_git(self, site: str, route: re.Match[str], query: str, body: bytes) -> Reply:
        """GitLab takes an OAuth token only under the name `oauth2`, and GitHub an app's under `x-access-token`."""
        is_gitlab = "//gitlab." in site
        if is_gitlab and not route[2]:
            return Reply(301, b"", {"Location": f"{site}/{route[1]}.git{route[3]}?{query}"})
        login = base64.b64decode((self.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        if not login.startswith("oauth2:real-" if is_gitlab else "x-access-token:real-"):
            return Reply(401, b"HTTP Basic: Access denied", {"WWW-Authenticate": "Basic"})
        if not (repo := find_repo(route[1])):
            return Reply(404, b"Repository not found")
        if repo != route[1]:
            return Reply(301, b"", {"Location": f"{site}/{repo}.git{route[3]}?{query}"})
        if login.endswith(":real-reader") and "receive-pack" in route[3] + query:
            return Reply(403, b"You are not allowed to push code to this project.")
        variables = {
            "GIT_PROJECT_ROOT": str(REPOS),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": f"/{repo}.git{route[3]}",
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        answer = subprocess.run(["git", "http-backend"], input=body, env=os.environ | variables, capture_output=True)
        head, _, content = answer.stdout.partition(b"\r\n\r\n")
        return Reply(200, content, dict(line.split(": ", 1) for line in head.decode().splitlines()))


server = http.server.ThreadingHTTPServer(("127.0.0.1", 8011), Forges)
print("ready", flush=True)
server.serve_forever()
