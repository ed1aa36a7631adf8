"""Runs on the mock internet, behind nginx: servers that are more than a page.

nginx passes /app/ and /git/ to port 8001 here. WebSocket and gRPC have TLS ports of their own.
"""

import asyncio
import concurrent.futures
import gzip
import http.server
import json
import os
import secrets
import ssl
import subprocess
import threading
import time

import grpc
import lfs
import websockets
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

AWS_KEY = Credentials("AKIAREALREALREAL", "realsecretaccesskey")


class App(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, body: bytes, status: int = 200, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reply_json(self, document: dict[str, object]) -> None:
        self.reply(json.dumps(document).encode(), 200, {"Content-Type": "application/json"})

    def serve(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if answer := lfs.answer(self.command, self.path, self.headers, body):
            return self.reply(*answer)
        if self.path.startswith("/git/"):
            return self.serve_git(body)
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = {"method": self.command, "path": self.path, "headers": headers, "body": body.decode()}
        echo = json.dumps(seen).encode()
        with open("seen.log", "ab") as log:
            log.write(echo + b"\n")
        match self.path.split("?")[0].split("/")[2:]:
            case ["redirect", host]:
                self.reply(b"", 302, {"Location": f"https://{host}/app/landed"})
            case ["gzip"]:
                self.reply(gzip.compress(echo), 200, {"Content-Encoding": "gzip"})
            case ["brotli"]:
                self.reply(echo, 200, {"Content-Encoding": "br"})
            case ["large"]:
                self.reply(b" " * 2**20 + echo)
            case ["events"]:
                self.serve_events(echo)
            case ["challenge", host]:
                self.reply(b"", 401, {"WWW-Authenticate": f'Bearer realm="https://{host}/app/token"'})
            case ["token"]:
                self.reply_json({"token": secrets.token_hex(), "expires_in": 300})
            case ["presign", *how]:
                # A body stands for a link of the client's own, which the server repeats.
                url = f"https://api.origin.test/app/blob?X-Amz-Credential={body.decode() or secrets.token_hex()}"
                if how:
                    self.reply(b"", 307, {"Location": url})
                else:
                    self.reply_json({"url": url})
            case ["aws", service, *_]:
                self.reply(b"signed" if self.is_signed(service, body) else b"forged")
            case _:
                self.reply(echo, 200, {"X-Echo": headers.get("authorization", "")})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def serve_events(self, first: bytes) -> None:
        """The second event comes only when the test has seen the first."""
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: " + first + b"\n\n")
        while not os.path.exists("second-event"):
            time.sleep(0.05)
        self.wfile.write(b"data: second\n\n")

    def is_signed(self, service: str, body: bytes) -> bool:
        """By AWS's own code."""
        claim = self.headers["Authorization"]
        names = claim.split("SignedHeaders=")[1].split(",")[0].split(";")
        url = f"https://{self.headers['Host']}{self.path}"
        request = AWSRequest(self.command, url, {name: self.headers[name] for name in names}, body)
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(AWS_KEY, service, "eu-west-1")
        signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        return f"Credential={AWS_KEY.access_key}/" in claim and claim.endswith(signature)

    def serve_git(self, body: bytes) -> None:
        path, _, query = self.path.removeprefix("/git").partition("?")
        if not self.headers["Authorization"]:
            return self.reply(b"", 401, {"WWW-Authenticate": "Basic"})
        variables = {
            "GIT_PROJECT_ROOT": "repos",
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "someone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        backend = ["git", "http-backend"]
        answer = subprocess.run(backend, input=body, env=os.environ | variables, capture_output=True).stdout
        head, _, content = answer.partition(b"\r\n\r\n")
        self.reply(content, 200, dict(line.split(": ", 1) for line in head.decode().splitlines()))


def serve_grpc() -> grpc.Server:
    def talk(messages, context):  # type: ignore[no-untyped-def]
        credential = dict(context.invocation_metadata())["authorization"]
        context.set_trailing_metadata([("echo", credential)])
        for message in messages:
            yield b"%s, with a real key: %r, %s" % (message, "real" in credential, credential.encode())

    server = grpc.server(concurrent.futures.ThreadPoolExecutor())
    methods = {"Talk": grpc.stream_stream_rpc_method_handler(talk)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    with open("origin.key", "rb") as key, open("origin.crt", "rb") as certificate:
        server.add_secure_port("0.0.0.0:8003", grpc.ssl_server_credentials([(key.read(), certificate.read())]))
    server.start()
    return server


async def serve_websocket() -> None:
    async def talk(socket: websockets.WebSocketServerProtocol) -> None:
        credential = socket.request_headers["Authorization"]
        async for message in socket:
            await socket.send(f"{message!s}, with a real key: {'real' in credential}, {credential}")

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("origin.crt", "origin.key")
    async with websockets.serve(talk, "0.0.0.0", 8002, ssl=tls):
        print("ready", flush=True)
        await asyncio.Future()


threading.Thread(target=http.server.ThreadingHTTPServer(("127.0.0.1", 8001), App).serve_forever).start()
grpc_server = serve_grpc()
asyncio.run(serve_websocket())
