"""An add-on for mitmdump, which keeps each answer as ./HOST/PATH/_ for a web server to serve again."""

import pathlib
import urllib.parse

from mitmproxy import http


def request(flow: http.HTTPFlow) -> None:
    # A file has one type, and every version of pip reads an index in HTML.
    if "pypi.simple" in flow.request.headers.get("accept", ""):
        flow.request.headers["accept"] = "text/html"


def response(flow: http.HTTPFlow) -> None:
    path = urllib.parse.unquote(flow.request.path.split("?")[0]).strip("/")
    if flow.request.method == "GET" and flow.response and flow.response.status_code == 200 and ".." not in path:
        file = pathlib.Path(flow.request.host, path, "_")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(flow.response.content or b"")
