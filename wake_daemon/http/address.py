"""The URL file of the running daemon. The settings do not reflect port 0 or `--listen`."""

import socket
from pathlib import Path

from wake_daemon.system import locks

_URL_FILENAME = "daemon.url"


def write_url(state_dir: str, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    Path(state_dir, _URL_FILENAME).write_text(f"{url} {locks.get_daemon_pid(state_dir)}\n")
    return url


def read_url(state_dir: str) -> str | None:
    """Return the URL, or None unless a daemon with an HTTP server is running on `state_dir`."""
    try:
        url, _, pid = Path(state_dir, _URL_FILENAME).read_text().strip().partition(" ")
    except FileNotFoundError:
        return None
    # A killed daemon leaves a stale file, and another process may have bound its port.
    return url if pid == str(locks.get_daemon_pid(state_dir) or 0) else None
