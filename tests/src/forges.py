"""Runs on the mock internet, behind nginx: the parts of GitHub and GitLab that a pull request needs.

GitHub follows its OpenAPI description, and GitLab its API's source. The hosts are api.github.com,
github.origin.test for GitHub Enterprise, and gitlab.origin.test, with or without the subpath /gitlab. The
repositories are those in `repos`, where a link stands for a repository's old name.

A token starts with `real-`. The token `real-reader` cannot push, and `real-pusher` cannot open a pull request.
Each line of `forge-faults` is a status and a Retry-After, and answers one call. `calls.log` gets every call.

Issue 1 is by `writer`, and issue 2 by `reader`. Every pull request has comments by both, and a failed CI job. The file
`is-draft` says whether the pull request that was last changed is a draft.

GitHub has the app 7, whose public key is the file `app.pub`, and which is installed for `acme`. `issued.log` gets what
each of the app's tokens is for.
"""

import base64
import dataclasses
import http.server
import json
import os
import pathlib
import re
import subprocess
import time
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
    is_draft: bool = False

    def set_draft(self, is_draft: bool) -> None:
        self.is_draft = is_draft
        pathlib.Path("is-draft").write_text(str(is_draft))


@dataclasses.dataclass
class Call:
    method: str
    site: str
    path: str
    query: dict[str, str]
    token: str
    fields: Json


pulls: list[Pull] = []
PEOPLE = {1: "writer", 2: "reader"}
# Each review thread's author and text, and whether the thread is resolved.
THREADS = [(1, "Open by writer", False), (2, "Open by reader", False), (1, "Resolved", True)]
LOG = b"Noise\n" * 10_000 + b"The log's end\n"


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
    head = {"ref": pull.head, "sha": git(pull.repo, "rev-parse", pull.head).strip()}
    ends = {"head": head, "base": {"ref": pull.base}, "merged_at": None}
    ends |= {"draft": pull.is_draft, "node_id": f"PR_{pull.number}", "body": pull.body or None}
    return {"number": pull.number, "html_url": address, "title": pull.title, "state": pull.state} | ends


def github_graphql(call: Call) -> Reply:
    query = call.fields["query"]
    pull = pulls[int(call.fields["variables"]["id"].removeprefix("PR_")) - 1]
    if mutation := re.search("convertPullRequestToDraft|markPullRequestReadyForReview", query):
        pull.set_draft("Draft" in mutation[0])
        return Reply(200, {"data": {mutation[0]: {"clientMutationId": None}}})
    # One thread on each page.
    index = int(call.fields["variables"].get("after") or 0)
    person, body, is_resolved = THREADS[::-1][index]
    comment = {"body": body, "state": "SUBMITTED", "author": {"__typename": "User", "login": PEOPLE[person]}}
    thread = {"isResolved": is_resolved, "path": "notes.txt", "line": None, "originalLine": 1}
    page = {"hasNextPage": index + 1 < len(THREADS), "endCursor": str(index + 1)}
    threads = {"pageInfo": page, "nodes": [thread | {"comments": {"nodes": [comment]}}]}
    return Reply(200, {"data": {"node": {"reviewThreads": threads}}})


def github_review(call: Call) -> Reply | None:
    """Issues, comments, people's rights and CI."""
    def by(person: int, text: str) -> Json:
        return {"id": person, "user": {"login": PEOPLE[person], "id": person}, "body": f"{text} by {PEOPLE[person]}"}

    if found := re.search(r"/issues/(\d)$", call.path):
        return Reply(200, by(int(found[1]), "Issue") | {"title": "A task"})
    if found := re.search(r"/collaborators/(\w+)/permission$", call.path):
        return Reply(200, {"permission": "write" if found[1] == "writer" else "read"})
    job = {"id": 5, "name": "test", "conclusion": "failure", "app": {"slug": "github-actions"}}
    replies = {
        "/comments": Reply(200, [by(person, "Remark") for person in PEOPLE]),
        "/reviews": Reply(200, [by(2, "Review") | {"state": "CHANGES_REQUESTED"}]),
        "/status": Reply(200, {"state": "pending", "statuses": [], "total_count": 0}),
        "/check-runs": Reply(200, {"total_count": 1, "check_runs": [job | {"output": {"title": None}}]}),
        "/actions/jobs/5/logs": Reply(302, b"", {"Location": "https://github.origin.test/signed-log"}),
    }
    return next((reply for end, reply in replies.items() if call.path.endswith(end)), None)


def github(call: Call) -> Reply:
    if call.path == "/signed-log":
        return Reply(400, b"A signed address takes no token") if call.token else Reply(200, LOG)
    if not call.token.startswith("real-"):
        return github_error(401, "Bad credentials")
    if call.path.endswith("/graphql"):
        return github_graphql(call)
    if reply := github_review(call):
        return reply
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
    pull.set_draft(fields.get("draft", False))
    return Reply(201, github_pull(call, pull))


def gitlab_pull(call: Call, pull: Pull) -> Json:
    address = f"{call.site}/{pull.repo}/-/merge_requests/{pull.number}"
    state = "opened" if pull.state == "open" else pull.state
    ends = {"source_branch": pull.head, "target_branch": pull.base, "source_project_id": 7, "target_project_id": 7}
    ends |= {"sha": git(pull.repo, "rev-parse", pull.head).strip(), "draft": pull.is_draft, "description": pull.body}
    return {"id": 900 + pull.number, "iid": pull.number, "web_url": address, "title": pull.title, "state": state} | ends


def gitlab_review(call: Call) -> Reply | None:
    """Issues, discussions, people's rights and CI."""
    def by(person: int, **fields: Any) -> Json:
        return {"id": person, "author": {"username": PEOPLE[person], "id": person}, "system": False} | fields

    if found := re.search(r"/issues/(\d)$", call.path):
        return Reply(200, by(int(found[1]), title="A task", description=f"Issue by {PEOPLE[int(found[1])]}"))
    if found := re.search(r"/members/all/(\d)$", call.path):
        return Reply(200, {"access_level": 30 if found[1] == "1" else 20})
    position = {"new_path": "notes.txt", "new_line": 1, "old_line": None}
    notes = [by(who, body=body, resolvable=True, resolved=done, position=position) for who, body, done in THREADS]
    notes += [by(who, body=f"Remark by {name}", resolvable=False) for who, name in PEOPLE.items()]
    notes.append(by(1, body="Resolved all threads", system=True, resolvable=False))
    replies = {
        "/discussions": Reply(200, [{"notes": [note]} for note in notes]),
        "/statuses": Reply(200, [{"id": 5, "name": "test", "status": "failed", "allow_failure": False}]),
        "/jobs/5/trace": Reply(200, LOG),
    }
    return next((reply for end, reply in replies.items() if call.path.endswith(end)), None)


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
    if reply := gitlab_review(call):
        return reply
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
            pull.set_draft(pull.title.startswith("Draft:"))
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
    pull.set_draft(pull.title.startswith("Draft:"))
    return Reply(201, gitlab_pull(call, pull))


def is_apps_jwt(jwt: str) -> bool:
    signed, _, signature = jwt.rpartition(".")
    pathlib.Path("signature").write_bytes(base64.urlsafe_b64decode(signature + "=="))
    verify = ["openssl", "dgst", "-sha256", "-verify", "app.pub", "-signature", "signature"]
    if subprocess.run(verify, input=signed.encode(), capture_output=True).returncode:
        return False
    claims = json.loads(base64.urlsafe_b64decode(signed.split(".")[1] + "=="))
    return bool(str(claims["iss"]) == "7" and claims["iat"] <= time.time() < claims["exp"] <= time.time() + 600)


def github_app(call: Call) -> Reply:
    installation: Json = {"id": 42, "account": {"login": "Acme"}}
    if not is_apps_jwt(call.token):
        return github_error(401, "A JSON web token could not be decoded")
    match call.method, call.path.removeprefix("/api/v3").split("/")[1:]:
        case "GET", ["app", "installations"]:
            return Reply(200, [installation])
        case "GET", ["repos", owner, name, "installation"] if find_repo(f"{owner}/{name}"):
            return Reply(200, installation)
        case "POST", ["app", "installations", "42", "access_tokens"]:
            names = call.fields.get("repositories", [])
            if not all(find_repo(f"acme/{name}") for name in names):
                return github_error(422, "There is at least one repository that does not exist or is not accessible")
            with open("issued.log", "a") as log:
                print(*names or ["all"], file=log)
            expires_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
            return Reply(201, {"token": f"real-ghs_{time.time_ns()}", "expires_at": expires_at})
    return github_error(404, "Not Found")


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
        if re.search(r"/app/installations|/installation$", path):
            return github_app(call)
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
