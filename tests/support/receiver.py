"""A webhook receiver on loopback that records each request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Receiver(ThreadingHTTPServer):
    """Each queued response is a status, (status, headers), or a function of the handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/wake"
        self.posts, self.responses = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def source_ids(self):
        return [key for post in self.posts for key in post.json["payload"]["sourceEventIds"]]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_text = self.headers["Content-Type"].startswith("text/")
        document = None if is_text else json.loads(body)
        post = SimpleNamespace(path=self.path, headers=self.headers, body=body, json=document)
        self.server.posts.append(post)
        response = self.server.responses.pop(0) if self.server.responses else 204
        if callable(response):
            self.close_connection = True
            response(self)
            return
        status, headers = response if isinstance(response, tuple) else (response, {})
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
