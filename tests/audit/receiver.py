"""The webhook receiver of every route. It records each POST, and fails some at random."""

import json
import queue
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Post(NamedTuple):
    at: float
    agent: str
    event_id: str
    source_ids: list


class Receiver(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/wake"
        self.posts, self.is_flaky, self.hold_requests = [], True, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def hold_next_request(self):
        """Block the next POST. Return it, its client port, and a function that releases it."""
        self.hold_requests.append(hold_request := queue.Queue())
        return hold_request.get(timeout=120)

    def handle_error(self, *_):
        """Ignore connection errors, because the audit kills the senders."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        random_value = random.random() if server.is_flaky else 1
        if random_value < 0.002:
            self._send_status(503)
            return
        ids = body["payload"]["sourceEventIds"]
        server.posts.append(
            post := Post(time.monotonic(), body["agentIdentity"], body["eventId"], ids)
        )
        if random_value < 0.004:  # recorded, but not acknowledged
            self.close_connection = True
            return
        for hold_request in server.hold_requests[:1]:
            server.hold_requests.remove(hold_request)
            hold_request.put((post, self.client_address[1], (released := threading.Event()).set))
            released.wait(120)
        self._send_status(204)

    def _send_status(self, status):
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n\r\n" % status)
