"""Runs on the mock internet: OpenRouter, Azure OpenAI, Bedrock, a team's gateway, and a local server.

nginx passes the named ones to port 8004. The local server is port 8005, in plain HTTP. Every call uses 1,000 tokens
and gives 100. `calls.log` gets each call that is answered.
"""

import base64
import hashlib
import http.server
import json
import struct
import threading
import zlib
from typing import Any

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.eventstream import EventStreamBuffer

Json = dict[str, Any]

AWS_KEY = Credentials("AKIAREALREALREAL", "real-aws-secret")
KEYS = {
    "openrouter.ai": ("Authorization", "Bearer real-openrouter-key"),
    "acme.openai.azure.com": ("api-key", "real-azure-key"),
    "bedrock-runtime.us-east-1.amazonaws.com": ("Authorization", "Bearer real-bedrock-key"),
}


def frame(message_type: str, name: str, payload: Json) -> bytes:
    pairs = {":message-type": message_type, f":{message_type}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in pairs.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    message += struct.pack(">I", zlib.crc32(message))
    # AWS's own decoder vouches for the frame.
    decoder = EventStreamBuffer()
    decoder.add_data(message)
    assert next(decoder).payload == body
    return message


def chunk(event: Json) -> bytes:
    return frame("event", "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def bedrock_stream(path: str, request: Json) -> bytes:
    if "requestMetadata" in request:
        return frame("exception", "throttlingException", {"message": "Too many requests"})
    if path.endswith("/converse-stream"):
        usage = {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100}
        return frame("event", "messageStop", {"stopReason": "end_turn"}) + frame("event", "metadata", {"usage": usage})
    start = {"model": "claude-sonnet-5-5", "usage": {"input_tokens": 1000, "output_tokens": 1}}
    events = [
        {"type": "message_start", "message": start},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}},
        {"type": "message_stop"},
    ]
    return b"".join(map(chunk, events))


def chat_stream(host: str, request: Json) -> bytes:
    usage: Json = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    if host == "openrouter.ai":
        usage |= {"cost": 0.0042, "is_byok": False}
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": {"content": "Hello"}, "finish_reason": "stop"}]}]
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()


class Gateways(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        host = self.headers["Host"]
        header, key = KEYS.get(host, ("Host", host))
        if self.headers[header] != key and not self.is_signed(body):
            return self.reply(403, "application/json", b'{"message": "Wrong key"}')
        request = json.loads(body)
        with open("calls.log", "a") as log:
            print(json.dumps({"host": host, "path": self.path, "body": request}), file=log)
        if self.path.endswith("/invoke"):
            counts = {"X-Amzn-Bedrock-Input-Token-Count": "1000", "X-Amzn-Bedrock-Output-Token-Count": "100"}
            self.reply(200, "application/json", b"{}", counts)
        elif self.path.startswith("/model/"):
            self.reply(200, "application/vnd.amazon.eventstream", bedrock_stream(self.path, request))
        else:
            self.reply(200, "text/event-stream", chat_stream(host, request))

    def is_signed(self, body: bytes) -> bool:
        claim = self.headers["Authorization"] or ""
        digest = hashlib.sha256(body).hexdigest()
        if "SignedHeaders=" not in claim or self.headers.get("X-Amz-Content-Sha256", digest) != digest:
            return False
        names = claim.split("SignedHeaders=")[1].split(",")[0].split(";")
        url = f"https://{self.headers['Host']}{self.path}"
        request = AWSRequest("POST", url, {name: self.headers[name] for name in names}, body)
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = SigV4Auth(AWS_KEY, "bedrock", "us-east-1")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return claim.endswith(signer.signature(text, request))

    def reply(self, status: int, content_type: str, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


behind_nginx = http.server.ThreadingHTTPServer(("127.0.0.1", 8004), Gateways)
local = http.server.ThreadingHTTPServer(("0.0.0.0", 8005), Gateways)
threading.Thread(target=local.serve_forever, daemon=True).start()
print("ready", flush=True)
behind_nginx.serve_forever()
