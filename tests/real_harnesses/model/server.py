"""The mock model's HTTP server and its request log."""

import json
import math
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from uuid import uuid4

from ..waiting import EVENT_TIMEOUT_SECONDS, wait_until
from .protocols import PROTOCOLS, Entry
from .replies import Failure, Hold, Text


@dataclass
class Request:
    """A main request: one that offers tools. Side requests, such as for a title, offer none."""

    protocol: str
    body: dict = field(repr=False)
    conversation: list[Entry] = field(repr=False)
    received_at: float = field(default_factory=time.monotonic)
    failure: Failure | None = None

    @property
    def new_entries(self):
        """The entries after the last assistant message, each with its role."""
        roles = [entry.role for entry in self.conversation]
        new_count = roles[::-1].index("assistant") if "assistant" in roles else len(roles)
        return self.conversation[len(roles) - new_count :]

    @property
    def new_text(self):
        return "\n".join(entry.text for entry in self.new_entries)

    @property
    def conversation_text(self):
        return "\n".join(entry.text for entry in self.conversation)


class MockModel:
    """Answers a main request with the active failure, else the next queued reply, else the
    result of `build_default_reply(request)`, which a test may replace."""

    def __init__(self, listener):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.requests = []
        self.build_default_reply = lambda request: Text()
        self._lock = threading.Lock()
        self._queued_replies = deque()
        self._holds = []
        self._failure = None
        self._failure_duration = math.inf
        self._failure_deadline = None
        self._server = ThreadingHTTPServer(listener.getsockname(), _Handler, False)
        self._server.socket.close()
        self._server.socket = listener
        self._server.model = self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        for hold in self._holds:
            hold.release()
        self._server.shutdown()
        self._server.server_close()

    def queue_reply(self, reply):
        """Use `reply` for one main request, and return it."""
        self._queued_replies.append(reply)
        return reply

    def start_failing(self, failure, duration=math.inf):
        """Fail every main request for `duration` seconds, counted from the first of them."""
        with self._lock:
            self._failure, self._failure_duration, self._failure_deadline = failure, duration, None

    def stop_failing(self):
        with self._lock:
            self._failure = None

    def wait_for_text(self, text, start_index=0, timeout=EVENT_TIMEOUT_SECONDS):
        """Return the first request from `start_index` that did not fail and has `text` as new."""
        __tracebackhide__ = True

        def find_request():
            for request in self.requests[start_index:]:
                if not request.failure and text in request.new_text:
                    return request
            return None

        return wait_until(find_request, f"a successful model request with {text!r}", timeout)

    def select_reply(self, request):
        """Record `request`, and return its reply or `Failure`."""
        with self._lock:
            if self._failure:
                if self._failure_deadline is None:
                    self._failure_deadline = request.received_at + self._failure_duration
                if request.received_at <= self._failure_deadline:
                    request.failure = self._failure
            reply = request.failure
            if not reply and self._queued_replies:
                reply = self._queued_replies.popleft()
            self.requests.append(request)
        reply = reply or self.build_default_reply(request)
        if isinstance(reply, Hold):
            self._holds.append(reply)
        return reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # chunked encoding lets a client detect a cut stream

    def handle(self):
        with suppress(ConnectionError):  # the harness was interrupted or killed
            super().handle()

    def do_POST(self):
        path = urlsplit(self.path).path
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        protocol = next((each for each in PROTOCOLS if path.endswith(each.path_suffixes)), None)
        if not protocol:
            self._send_json(404, {"error": {"message": f"unknown path {path}"}})
            return
        body = json.loads(content)
        reply = Text("mock-title")
        if body.get("tools"):
            request = Request(protocol.name, body, list(protocol.parse_conversation(body)))
            reply = self.server.model.select_reply(request)
        is_streaming = protocol.is_streaming(path, body)

        if reply is Failure.CUT_STREAM:
            if is_streaming:
                self._start_stream()
                events = protocol.build_events(Text(), uuid4().hex)
                self._send_events(protocol, events[: protocol.first_token_event_count])
            self.close_connection = True
        elif isinstance(reply, Failure):
            headers = protocol.build_error_headers(reply)
            self._send_json(reply.value, protocol.build_error(reply), headers)
        elif is_streaming:
            self._stream_reply(protocol, reply)
        else:
            if isinstance(reply, Hold):
                reply.released.wait()
                reply = reply.reply
            self._send_json(200, protocol.build_response(reply, uuid4().hex))

    def log_message(self, *arguments):
        pass

    def _stream_reply(self, protocol, reply):
        self._start_stream()
        if isinstance(reply, Hold):
            events = protocol.build_events(reply.reply, uuid4().hex)
            pause_index = protocol.first_token_event_count if reply.after_first_token else 0
            self._send_events(protocol, events[:pause_index])
            reply.released.wait()
            self._send_events(protocol, events[pause_index:])
        else:
            self._send_events(protocol, protocol.build_events(reply, uuid4().hex))
        self._send_chunk(b"")

    def _start_stream(self):
        self._send_headers(
            200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        )

    def _send_events(self, protocol, events):
        for event in events:
            self._send_chunk(protocol.encode_event(event).encode())

    def _send_chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _send_json(self, status_code, body, extra_headers=None):
        content = json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        self._send_headers(status_code, headers | (extra_headers or {}))
        self.wfile.write(content)

    def _send_headers(self, status_code, headers):
        self.send_response(status_code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
