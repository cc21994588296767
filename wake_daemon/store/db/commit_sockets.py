"""Commit notifications without inotify: each watcher has a datagram socket, which writers notify.

macOS's FSEvents does not report writes to an open WAL. The sockets are under `/tmp`, like tmux's,
because a socket's path is limited to 103 bytes there, and `TMPDIR` differs between processes.
"""

import errno
import os
import socket
import stat
from contextlib import suppress

PARENT_DIRECTORY = "/tmp"


class CommitSocket:
    def __init__(self, path: str) -> None:
        self._path = path
        temporary_path = f"{os.path.dirname(path)}/new-{os.path.basename(path)}"
        self._socket = _create_socket()
        try:
            # While `bind` runs, a writer would take the socket for a dead one and remove it.
            self._socket.bind(temporary_path)
            os.rename(temporary_path, path)
        except OSError:
            self._socket.close()
            raise
        self.fd = self._socket.fileno()

    def close(self) -> None:
        with suppress(OSError):
            os.remove(self._path)
        self._socket.close()


class CommitChannel:
    """One writer's and watcher's access to the sockets of the file with `file_id`."""

    def __init__(self, file_id: tuple[int, int]) -> None:
        self._directory = f"{PARENT_DIRECTORY}/wake-daemon-{os.getuid()}"
        self._file_prefix = "{:x}-{:x}-".format(*file_id)
        self._own_prefix = self._file_prefix + os.urandom(4).hex()

    def open_socket(self) -> CommitSocket:
        with suppress(FileExistsError):
            os.mkdir(self._directory, 0o700)
        self._require_private_directory()
        return CommitSocket(f"{self._directory}/{self._own_prefix}{os.urandom(4).hex()}")

    def notify_sockets(self, includes_own: bool) -> None:
        """Never blocks or raises: the poll finds a commit whose notification is lost."""
        with suppress(OSError):
            self._require_private_directory()
            for name in os.listdir(self._directory):
                is_excluded = not includes_own and name.startswith(self._own_prefix)
                if name.startswith(self._file_prefix) and not is_excluded:
                    _send_notification(f"{self._directory}/{name}")

    def _require_private_directory(self) -> None:
        status = os.lstat(self._directory)
        if (
            status.st_uid != os.getuid()
            or not stat.S_ISDIR(status.st_mode)
            or status.st_mode & 0o22
        ):
            raise OSError(errno.EACCES, f"other users can write to {self._directory}")


def _create_socket() -> socket.socket:
    datagram_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagram_socket.setblocking(False)
    return datagram_socket


def _send_notification(path: str) -> None:
    # With a full queue, the watcher has a notification to read already.
    with suppress(OSError), _create_socket() as sender:
        try:
            sender.sendto(b"\0", path)
        except ConnectionRefusedError:  # its watcher was killed
            os.remove(path)
