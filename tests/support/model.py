"""A model on loopback, speaking the two APIs that Codex and OpenCode use."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

RESPONSE_IDS = count(1)


@dataclass
class Call:
    """A reply that calls a tool: one of an MCP server's or, without `server`, the harness's."""

    tool: str
    arguments: dict
    server: str | None = "wake-daemon"


@dataclass
class Request:
    harness: str
    prompt: str  # the last user message, which may be a wake
    results: list[str]  # of the tools called since; none in a turn's first request
    body: dict


class Model(ThreadingHTTPServer):
    """`reply` maps a Request to text or a Call. It may block, which keeps the turn running."""

    LIMIT = object()  # a reply: the account's usage limit is reached

    def __init__(self, reply=lambda request: "ok"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply, self.requests = reply, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def list_turn_prompts(self, harness):
        """The prompt of each turn so far."""
        return [
            each.prompt for each in self.requests if each.harness == harness and not each.results
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_codex = self.path.endswith("/responses")
        request = Request("codex" if is_codex else "opencode", "", [], body)
        for item in body["input" if is_codex else "messages"]:
            if item.get("role") == "user":
                request.prompt, request.results = _extract_text(item["content"]), []
            elif item.get("type") == "function_call_output" or item.get("role") == "tool":
                request.results.append(_extract_text(item["output" if is_codex else "content"]))
        reply = "A title"  # both ask for one, without tools, and that is no turn
        if body.get("tools"):
            self.server.requests.append(request)
            reply = self.server.reply(request)
        if reply is Model.LIMIT:
            self.send_response(429)
            self.end_headers()
            self.wfile.write(b'{"error": {"type": "usage_limit_reached"}}')
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in (_generate_responses_events if is_codex else _generate_chat_events)(
            reply, next(RESPONSE_IDS)
        ):
            self.wfile.write(
                f"data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
            )

    def log_message(self, *_):
        pass


def _extract_text(content):
    return (
        content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
    )


def _generate_responses_events(reply, response_id):
    if isinstance(reply, Call):
        item = {"type": "function_call", "call_id": f"c{response_id}", "name": reply.tool}
        item["arguments"] = json.dumps(reply.arguments)
        if reply.server:
            item["namespace"] = "mcp__" + reply.server.replace("-", "_")
    else:
        content = [{"type": "output_text", "text": reply}]
        item = {"type": "message", "role": "assistant", "id": f"m{response_id}", "content": content}
    yield {"type": "response.created", "response": {"id": f"r{response_id}"}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": f"r{response_id}"}}


def _generate_chat_events(reply, response_id):
    delta, finish_reason = {"role": "assistant", "content": reply}, "stop"
    if isinstance(reply, Call):
        name = f"{reply.server}_{reply.tool}" if reply.server else reply.tool
        function = {"name": name, "arguments": json.dumps(reply.arguments)}
        call = {"index": 0, "id": f"c{response_id}", "type": "function", "function": function}
        delta, finish_reason = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    yield {"id": f"r{response_id}", "choices": [{"index": 0, "delta": delta}]}
    yield {
        "id": f"r{response_id}",
        "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}],
    }
    yield "[DONE]"
