"""File locks for one daemon per state directory and graph. They are released at process exit."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from wake_daemon.core.errors import Refused

_STATE_LOCK_NAME = "daemon.lock"
_PID_WIDTH = 12


def get_state_lock_path(state_dir: str) -> Path:
    return Path(state_dir, _STATE_LOCK_NAME)


def lock_state_directory(state_dir: str) -> AbstractContextManager[None]:
    return _hold_lock(get_state_lock_path(state_dir), state_dir)


def get_graph_lock_path(graph_path: str) -> Path:
    """Return a separate lock file: closing the graph's own file would release SQLite's locks."""
    return Path(f"{os.path.realpath(graph_path)}-daemon.lock")


def lock_graph(graph_path: str) -> AbstractContextManager[None]:
    """Exclude every other daemon from the SQLite graph, whichever state directory it uses."""
    return _hold_lock(get_graph_lock_path(graph_path), graph_path)


@contextmanager
def _hold_lock(lock_path: Path, resource: str) -> Iterator[None]:
    """Lock `lock_path` exclusively and write this process's pid to it, or raise Refused."""
    lock_path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        for _ in range(20):  # `get_daemon_pid` briefly holds a shared lock
            if _try_lock(file.fileno(), fcntl.LOCK_EX):
                break
            time.sleep(0.01)
        else:
            pid = file.read(_PID_WIDTH).decode(errors="replace").strip()
            raise Refused(f"a daemon is already running on {resource} (pid {pid}); stop it first")
        file.write(f"{os.getpid():<{_PID_WIDTH}}\n".encode())
        yield


def get_daemon_pid(state_dir: str) -> int | None:
    try:
        with get_state_lock_path(state_dir).open() as file:
            return None if _try_lock(file.fileno(), fcntl.LOCK_SH) else int(file.read() or 0)
    except FileNotFoundError:
        return None


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
