"""Huey on SQLite, synced, with a task that posts a signed body over a kept-alive connection."""

import hmac
import sys
import threading
from http.client import HTTPConnection
from urllib.parse import urlsplit

from huey import SqliteHuey

thread_state = threading.local()


def post_event(url, message_id):
    if not hasattr(thread_state, "connection"):
        thread_state.connection = HTTPConnection(urlsplit(url).netloc)
    body = b'{"sourceEventId":"%s"}' % message_id.encode()
    headers = {"Signature": hmac.digest(b"key", body, "sha256").hex()}
    thread_state.connection.request("POST", urlsplit(url).path, body, headers)
    thread_state.connection.getresponse().read()


def open_queue(path):
    """Return the queue, and the function that enqueues a POST."""
    huey = SqliteHuey(filename=str(path), fsync=True, results=False)
    return huey, huey.task()(post_event)


if __name__ == "__main__":
    from benchmarks.peers import huey_queue  # under the name that the tasks were stored with

    path, workers, kind, *poll = sys.argv[1:]
    delays = {"initial_delay": float(poll[0]), "max_delay": float(poll[0])} if poll else {}
    queue, _ = huey_queue.open_queue(path)
    queue.create_consumer(workers=int(workers), worker_type=kind, **delays).run()
