"""Runs on the mock internet, behind nginx: the three providers' model APIs, as their SDKs' types describe them.

Each model plays one script. If the latest prompt with a `RUN<<command>>` has had no tool's result yet, the model
has the agent's own shell tool run that command. After `RUN<<command>> REPEAT` the model does so seven times.
A model that is told to "Try again now" runs its last command once more.
Otherwise the model says that it is done.

A call uses a token for every four bytes of its request, and at least 1,000. It gives 100 tokens, or its output
limit if that is lower. The mock works with these files:

- `faults` has one of `FAULTS` on each line, or `ok`, with any model's name after it. A call with tools takes the
  first line, unless the line names another model. A line that ends in `*` stays until the test removes it.
- `calls.log` gets every request.
- `bills.log` gets the counts that each call is billed for.
"""

import dataclasses
import http.server
import json
import os
import pathlib
import re
import threading
import time
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
Answer = Json | list[Json]

DONE = "All done, and the tests pass."
MIN_INPUT_TOKENS = 1000
OUTPUT_TOKENS = 100
MIN_CACHED_TOKENS = 1024
REPEATS = 7


@dataclasses.dataclass
class Failure(Exception):
    """An error, in the words of each provider."""

    status: int
    message: str
    anthropic_type: str = "invalid_request_error"
    openai_code: str = "invalid_value"
    google_status: str = "INVALID_ARGUMENT"

    def for_anthropic(self) -> tuple[int, Json]:
        status = {"overloaded_error": 529, "invalid_request_error": 400}.get(self.anthropic_type, self.status)
        return status, {"type": "error", "error": {"type": self.anthropic_type, "message": self.message}}

    def for_openai(self) -> tuple[int, Json]:
        error = {"message": self.message, "type": self.openai_code, "param": None, "code": self.openai_code}
        return self.status, {"error": error}

    def for_google(self) -> tuple[int, Json]:
        status = 400 if self.google_status == "INVALID_ARGUMENT" and self.status != 401 else self.status
        return status, {"error": {"code": status, "message": self.message, "status": self.google_status}}


BAD_KEY = Failure(401, "invalid key", "authentication_error", "invalid_api_key", "UNAUTHENTICATED")
OVERLOAD = Failure(503, "Overloaded", "overloaded_error", "server_error", "UNAVAILABLE")
FAULTS = {
    "overload": OVERLOAD,
    # This fault comes inside a stream that began with 200.
    "late-overload": OVERLOAD,
    "rate-limit": Failure(429, "Rate limit reached", "rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED"),
    "no-credit": Failure(429, "Your credit balance is too low", openai_code="insufficient_quota"),
    "no-model": Failure(404, "The model does not exist", "not_found_error", "model_not_found", "NOT_FOUND"),
}

files = threading.Lock()
# For each model, the size of the last request that was answered. The next request finds that much in the cache.
cache: dict[str, int] = {}


def append(name: str, entry: Json) -> None:
    with files, open(name, "a") as log:
        print(json.dumps(entry), file=log)


def take_fault(model: str) -> str:
    script = pathlib.Path("faults")
    with files:
        lines = script.read_text().splitlines() if script.exists() else []
        fault, *models = lines[0].rstrip("*").split() if lines else ["ok"]
        if models and model not in models:
            return "ok"
        if lines and not lines[0].endswith("*"):
            script.write_text("".join(f"{line}\n" for line in lines[1:]))
        return fault


class Call:
    """One request to a model, with the counts that the request comes to."""

    def __init__(self, request: Json, model: str, size: int) -> None:
        self.request = request
        self.model = model
        self.id = str(time.time_ns())
        self.input = max(size // 4, MIN_INPUT_TOKENS)
        self.cached = min(cache.get(model, 0), self.input - 10) if self.input >= MIN_CACHED_TOKENS else 0
        self.output = OUTPUT_TOKENS
        self.fails_late = False
        # Codex lists its tools among its input.
        in_input = [it["tools"] for it in request.get("input", []) if isinstance(it, dict) and "tools" in it]
        self.tools = request.get("tools", []) + in_input

    def admit(self, field: str, limit: Any, minimum: int) -> None:
        """Checks the output limit, and plays the next fault."""
        if limit is not None:
            if type(limit) is not int or limit < minimum:
                raise Failure(400, f"{field} must be an integer of at least {minimum}")
            self.output = min(self.output, limit)
        fault = take_fault(self.model) if self.tools else "ok"
        self.fails_late = fault == "late-overload"
        if fault != "ok" and not self.fails_late:
            raise FAULTS[fault]

    @property
    def is_cut(self) -> bool:
        return self.output < OUTPUT_TOKENS

    @property
    def text(self) -> str:
        return DONE[: len(DONE) * self.output // OUTPUT_TOKENS]

    def shell_call(self, turns: Any) -> tuple[str, Json] | None:
        """The agent's shell tool and its arguments, if a command is due."""
        tool = re.search(r'"name": "([Bb]ash|exec|exec_command|run_shell_command)"', json.dumps(self.tools))
        results = r'"(tool_result|function_call_output|custom_tool_call_output|functionResponse|tool_call_id)"'
        results_so_far = 0
        is_told_to_retry = False
        for turn in reversed(turns if tool and not self.is_cut else []):
            text = json.dumps(turn)
            if found := re.findall(r"RUN<<(.*?)>>( REPEAT)?", re.split(results, text)[-1]):
                if results_so_far >= (REPEATS if found[-1][1] else 1):
                    break
                command = json.loads(f'"{found[-1][0]}"')
                is_codex = tool[1].startswith("exec")
                return tool[1], {"cmd": command} if is_codex else {"command": command, "description": "Edit"}
            is_told_to_retry |= "Try again now" in re.split(results, text)[-1]
            results_so_far += bool(re.search(results, text)) and not is_told_to_retry
        return None

    def bill(self, output: int, cache_write: int = 0) -> None:
        if self.input >= MIN_CACHED_TOKENS:
            cache[self.model] = self.input
        fresh = self.input - self.cached - cache_write
        counts = {"input": fresh, "cache_read": self.cached, "cache_write": cache_write, "output": output}
        append("bills.log", {"model": self.model} | counts)


def messages(call: Call) -> Answer:
    request = call.request
    thinking = request.get("thinking") or {}
    if thinking.get("type") == "enabled" and not 1024 <= thinking["budget_tokens"] < request["max_tokens"]:
        raise Failure(400, "thinking.budget_tokens must be at least 1024, and less than max_tokens")
    call.admit("max_tokens", request.get("max_tokens"), 1)
    uses_cache = '"cache_control"' in json.dumps(request) and call.input >= MIN_CACHED_TOKENS
    call.cached *= uses_cache
    written = (call.input - call.cached - 10) * uses_cache
    call.bill(1 if call.fails_late else call.output, written)
    usage: Json = {
        "input_tokens": call.input - call.cached - written,
        "cache_read_input_tokens": call.cached,
        "cache_creation_input_tokens": written,
        "output_tokens": call.output,
    }
    if any(it.get("type", "").startswith("web_search") for it in request.get("tools", [])):
        usage["server_tool_use"] = {"web_search_requests": 2, "web_fetch_requests": 0}

    block: Json = {"type": "text", "text": call.text}
    opening = block | {"text": ""}
    delta = {"type": "text_delta", "text": call.text}
    stop = {"stop_reason": "max_tokens" if call.is_cut else "end_turn", "stop_sequence": None}
    if shell := call.shell_call(request.get("messages", [])):
        block = {"type": "tool_use", "id": f"toolu_{call.id}", "name": shell[0], "input": shell[1]}
        opening = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(shell[1])}
        stop["stop_reason"] = "tool_use"
    message = {"id": f"msg_{call.id}", "type": "message", "role": "assistant", "model": call.model}
    if not request.get("stream"):
        return message | stop | {"content": [block], "usage": usage}
    start = {"type": "message_start", "message": message | {"content": [], "usage": usage | {"output_tokens": 1}}}
    if call.fails_late:
        return [start, OVERLOAD.for_anthropic()[1]]
    return [
        start,
        {"type": "content_block_start", "index": 0, "content_block": opening},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": call.output}},
        {"type": "message_stop"},
    ]


def responses(call: Call) -> Answer:
    call.admit("max_output_tokens", call.request.get("max_output_tokens"), 16)
    response = {"id": f"resp_{call.id}", "object": "response", "created_at": int(time.time()), "model": call.model}
    response |= {"status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": response}]
    if call.fails_late:
        failed = {"status": "failed", "error": {"code": OVERLOAD.openai_code, "message": OVERLOAD.message}}
        events.append({"type": "response.failed", "response": response | failed})
    else:
        call.bill(call.output)
        item: Json = {"type": "message", "id": f"msg_{call.id}", "role": "assistant", "content": []}
        whole = item | {"content": [{"type": "output_text", "text": call.text, "annotations": []}]}
        delta = {"type": "response.output_text.delta", "content_index": 0, "delta": call.text}
        if shell := call.shell_call(call.request.get("input", [])):
            item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": f"call_{call.id}"}
            item |= {"name": shell[0], "arguments": ""}
            whole = item | {"arguments": json.dumps(shell[1])}
            delta = {"type": "response.function_call_arguments.delta", "delta": whole["arguments"]}
            if shell[0] == "exec":
                # This tool of Codex's takes JavaScript, which calls the other tools.
                item = {key: item[key] for key in ["id", "call_id", "name"]} | {"type": "custom_tool_call", "input": ""}
                whole = item | {"input": f"text(await tools.exec_command({json.dumps(shell[1])}))"}
                delta = {"type": "response.custom_tool_call_input.delta", "delta": whole["input"]}
        whole["status"] = "completed"
        usage = {
            "input_tokens": call.input,
            "input_tokens_details": {"cached_tokens": call.cached},
            "output_tokens": call.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": call.input + call.output,
        }
        end = response | {"status": "completed", "output": [whole], "usage": usage}
        if call.is_cut:
            end |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        events += [
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            delta | {"item_id": item["id"], "output_index": 0},
            {"type": "response.output_item.done", "output_index": 0, "item": whole},
            {"type": f"response.{end['status']}", "response": end},
        ]
    if not call.request.get("stream"):
        return events[-1]["response"]
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def chat_completions(call: Call) -> Answer:
    request = call.request
    call.admit("max_completion_tokens", request.get("max_completion_tokens", request.get("max_tokens")), 1)
    head = {"id": f"chatcmpl-{call.id}", "created": int(time.time()), "model": call.model}
    chunk = head | {"object": "chat.completion.chunk"}
    if call.fails_late:
        return [chunk | {"choices": [{"index": 0, "delta": {"role": "assistant"}}]}, OVERLOAD.for_openai()[1]]
    call.bill(call.output)
    message: Json = {"role": "assistant", "content": call.text}
    finish = {"index": 0, "finish_reason": "length" if call.is_cut else "stop"}
    if shell := call.shell_call(request.get("messages", [])):
        function = {"name": shell[0], "arguments": json.dumps(shell[1])}
        tool_call = {"index": 0, "id": f"call_{call.id}", "type": "function", "function": function}
        message |= {"content": None, "tool_calls": [tool_call]}
        finish["finish_reason"] = "tool_calls"
    usage = {
        "prompt_tokens": call.input,
        "prompt_tokens_details": {"cached_tokens": call.cached},
        "completion_tokens": call.output,
        "total_tokens": call.input + call.output,
    }
    if not request.get("stream"):
        return head | {"object": "chat.completion", "choices": [finish | {"message": message}], "usage": usage}
    chunks = [chunk | {"choices": [{"index": 0, "delta": message}]}, chunk | {"choices": [finish | {"delta": {}}]}]
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append(chunk | {"choices": [], "usage": usage})
    return chunks


def generate_content(call: Call) -> Answer:
    config = call.request.get("generationConfig", {})
    call.admit("maxOutputTokens", config.get("maxOutputTokens"), 1)
    if call.fails_late:
        return OVERLOAD.for_google()[1]
    call.bill(call.output)
    part: Json = {"text": call.text}
    if config.get("responseMimeType") == "application/json":
        part = {"text": json.dumps({"complexity_reasoning": "", "complexity_score": 1, "next_speaker": "user"})}
    elif shell := call.shell_call(call.request.get("contents", [])):
        part = {"functionCall": {"name": shell[0], "args": shell[1]}}
    finish = "MAX_TOKENS" if call.is_cut else "STOP"
    usage = {
        "promptTokenCount": call.input,
        "cachedContentTokenCount": call.cached,
        "candidatesTokenCount": call.output,
        "totalTokenCount": call.input + call.output,
    }
    candidate = {"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": finish}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": call.model}


# Each API by the end of its path, with the way that it words an error.
APIS: dict[str, tuple[Callable[[Call], Answer], Callable[[Failure], tuple[int, Json]]]] = {
    "/messages": (messages, Failure.for_anthropic),
    "/responses": (responses, Failure.for_openai),
    "/chat/completions": (chat_completions, Failure.for_openai),
    ":generateContent": (generate_content, Failure.for_google),
    ":streamGenerateContent": (lambda call: [generate_content(call)], Failure.for_google),
}


class Providers(http.server.BaseHTTPRequestHandler):
    def serve(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = json.loads(body or "{}")
        key = "".join(self.headers[name] or "" for name in ["x-api-key", "authorization", "x-goog-api-key"])
        append("calls.log", {"method": self.command, "path": self.path, "key": key, "body": request})
        path = self.path.split("?")[0]
        answer, word = next((APIS[end] for end in APIS if path.endswith(end)), (None, Failure.for_anthropic))
        try:
            if "real-" not in key:
                raise BAD_KEY
            if answer:
                in_path = re.search(r"/models/(.*):", path)
                model = in_path[1] if in_path else request.get("model", "")
                self.reply(200, answer(Call(request, model, len(body))), request.get("metadata") == "hold")
            else:
                self.reply(200, {"input_tokens": 1000, "totalTokens": 1000})
        except Failure as failure:
            self.reply(*word(failure))

    do_GET = do_POST = serve

    def reply(self, status: int, answer: Answer, is_held: bool = False) -> None:
        """A list is sent as events. One that is held waits after the first, until the test lets it go."""
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if isinstance(answer, list) else "application/json")
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        if not isinstance(answer, list):
            self.wfile.write(json.dumps(answer).encode())
            return
        for event in answer:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            while is_held and not os.path.exists("let-go"):
                time.sleep(0.05)
        if self.path.endswith("/chat/completions"):
            self.wfile.write(b"data: [DONE]\n\n")


server = http.server.ThreadingHTTPServer(("127.0.0.1", 8004), Providers)
print("ready", flush=True)
server.serve_forever()
