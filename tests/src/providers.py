"""Runs on the mock internet, behind nginx: the three model APIs, and GitHub's for pull requests.

Each model plays one script. If the last prompt says `RUN<<command>>`, it has the agent's own shell tool
run that, and then says that it is done. Every call uses 1,000 tokens and gives 100.
"""

import http.server
import json
import os
import re
import time

DONE = "All done, and the tests pass."


def command_due(turns):
    """The command of the last prompt, unless a tool has answered since."""
    for turn in reversed(turns):
        text = json.dumps(turn)
        if re.search(r'"(tool_result|function_call_output|custom_tool_call_output|functionResponse)"', text):
            return None
        if found := re.findall(r"RUN<<(.*?)>>", text):
            return json.loads(f'"{found[-1]}"')
    return None


def anthropic(request):
    tool = next((it["name"] for it in request.get("tools", []) if it["name"].lower() == "bash"), None)
    command = tool and command_due(request.get("messages", []))
    block = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": DONE}
    if command:
        block = {"type": "tool_use", "id": f"toolu_{time.time_ns()}", "name": tool, "input": {}}
        arguments = json.dumps({"command": command, "description": "Edit"})
        delta = {"type": "input_json_delta", "partial_json": arguments}
    message = {"id": f"msg_{time.time_ns()}", "type": "message", "role": "assistant", "model": request["model"]}
    if not request.get("stream"):
        usage = {"input_tokens": 1000, "output_tokens": 100}
        if any(it.get("type", "").startswith("web_search") for it in request.get("tools", [])):
            usage["server_tool_use"] = {"web_search_requests": 2, "web_fetch_requests": 0}
        return message | {"content": [block | {"text": DONE}], "stop_reason": "end_turn", "usage": usage}
    stop = {"stop_reason": "tool_use" if command else "end_turn"}
    message |= {"content": [], "usage": {"input_tokens": 1000, "output_tokens": 1}}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 100}},
        {"type": "message_stop"},
    ]


def openai(request):
    name = f"id_{time.time_ns()}"
    item = {"type": "message", "id": name, "role": "assistant", "content": [{"type": "output_text", "text": DONE}]}
    if command := command_due(request.get("input", [])):
        arguments = json.dumps({"cmd": command})
        item = {"type": "function_call", "call_id": name, "name": "exec_command", "arguments": arguments}
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    return [
        {"type": "response.created", "response": {"id": name, "usage": None}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"id": name, "usage": usage}},
    ]


def gemini(request, is_streamed):
    part = {"text": DONE}
    if request.get("generationConfig", {}).get("responseMimeType") == "application/json":
        part = {"text": json.dumps({"complexity_reasoning": "", "complexity_score": 1, "next_speaker": "user"})}
    elif command := command_due(request.get("contents", [])):
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": command}}}
    answer = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100},
    }
    return [answer] if is_streamed else answer


class Providers(http.server.BaseHTTPRequestHandler):
    def serve(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        key = "".join(self.headers[name] or "" for name in ["x-api-key", "authorization", "x-goog-api-key"])
        with open("calls.log", "a") as log:
            print(json.dumps({"method": self.command, "path": self.path, "key": key, "body": request}), file=log)
        path = self.path.split("?")[0]
        if "real-" not in key:
            self.reply({"error": {"type": "authentication_error", "message": "invalid key"}}, 401)
        elif path == "/v1/messages":
            self.reply(anthropic(request), is_held=request.get("metadata") == "hold")
        elif path == "/v1/responses":
            self.reply(openai(request))
        elif path.endswith("enerateContent"):
            self.reply(gemini(request, "stream" in path))
        elif path.endswith("/pulls") and self.command == "POST":
            self.reply({"html_url": "https://github.com/acme/web/pull/1"}, 201)
        else:
            self.reply({"default_branch": "main", "input_tokens": 1000, "totalTokens": 1000})

    do_GET = do_POST = serve

    def reply(self, answer, status=200, is_held=False):
        """A list is sent as events. One that is held waits after the first, until the test lets it go."""
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if isinstance(answer, list) else "application/json")
        self.end_headers()
        if not isinstance(answer, list):
            self.wfile.write(json.dumps(answer).encode())
            return
        for event in answer:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            while is_held and not os.path.exists("let-go"):
                time.sleep(0.05)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 8004), Providers)
print("ready", flush=True)
server.serve_forever()
