"""A directory of watches. Each has a record, NAME.json, and a log that its watcher keeps locked.

A sandboxed agent can write such a directory, and the daemon reads it. So no access follows a link,
and only files with a watch's name are read or deleted.
"""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import msgspec

from wake_daemon.core.watches import Watch
from wake_daemon.system.disks import sync_descriptor

READ_BYTES = 65_536
MAX_FINISHED_LOGS = 100
_FILE_NAME = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\.(\w+)")


class WatchDirectory:
    def __init__(self, path: str, create: bool = False) -> None:
        self.path = path
        if create:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            os.makedirs(path, 0o700, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if create:
            with suppress(FileExistsError):
                self._write_new_file(".gitignore", b"*\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def get_log_path(self, name: str) -> str:
        return os.path.join(self.path, f"{name}.log")

    def create_log(self, name: str) -> int:
        """Return a locked descriptor. The lock ends with the last process that has it."""
        descriptor = self._create_file(f"{name}.log")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def restore_log(self, name: str, descriptor: int) -> None:
        """Copy the deleted log that `descriptor` refers to, and make it refer to the copy."""
        with open(self.create_log(name), "wb") as file:
            file.write(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
            os.dup2(file.fileno(), descriptor)

    def is_log_locked(self, name: str) -> bool:
        try:
            with suppress(FileNotFoundError), self._open_file(f"{name}.log") as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def read_log_end(self, name: str) -> bytes:
        with suppress(FileNotFoundError):
            return self._read_end(f"{name}.log")
        return b""

    def write_record(self, watch: Watch) -> None:
        temporary_name, descriptor = f"{watch.name}.tmp", self._descriptor
        self._write_new_file(temporary_name, msgspec.json.encode(watch))
        os.rename(
            temporary_name, f"{watch.name}.json", src_dir_fd=descriptor, dst_dir_fd=descriptor
        )

    def read_record(self, name: str) -> Watch:
        """Raise `OSError` or `ValueError` unless the file is a valid record."""
        watch = msgspec.json.decode(self._read_end(f"{name}.json"), type=Watch)
        if watch.name != name:
            raise ValueError(f"the record is that of {watch.name}")
        return watch

    def has_file(self, name: str, suffix: str) -> bool:
        return os.access(f"{name}.{suffix}", os.F_OK, dir_fd=self._descriptor)

    def delete_file(self, name: str, suffix: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{name}.{suffix}", dir_fd=self._descriptor)

    def list_names(self, suffix: str) -> list[str]:
        matches = map(_FILE_NAME.fullmatch, os.listdir(self._descriptor))
        return [match[1] for match in matches if match and match[2] == suffix]

    def prune_logs(self, cutoff: float) -> None:
        """Delete the logs of ended watches from before `cutoff`, or beyond `MAX_FINISHED_LOGS`."""
        logs = []
        for name in {*self.list_names("log")} - {*self.list_names("json")}:
            with suppress(OSError):
                logs.append((os.lstat(f"{name}.log", dir_fd=self._descriptor).st_mtime, name))
        for index, (modified_at, name) in enumerate(sorted(logs, reverse=True)):
            if modified_at < cutoff or index >= MAX_FINISHED_LOGS:
                with suppress(OSError):
                    self.delete_file(name, "tmp")
                    self.delete_file(name, "log")

    def _create_file(self, file_name: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND
        return os.open(file_name, flags, 0o600, dir_fd=self._descriptor)

    def _write_new_file(self, file_name: str, content: bytes) -> None:
        with open(self._create_file(file_name), "wb") as file:
            file.write(content)
            file.flush()
            sync_descriptor(file.fileno())

    @contextmanager
    def _open_file(self, file_name: str) -> Iterator[int]:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a FIFO would block
        descriptor = os.open(file_name, flags, dir_fd=self._descriptor)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                raise OSError(f"{file_name} is not a regular file with one link")
            yield descriptor
        finally:
            os.close(descriptor)

    def _read_end(self, file_name: str) -> bytes:
        with self._open_file(file_name) as descriptor:
            offset = max(0, os.fstat(descriptor).st_size - READ_BYTES)
            return os.pread(descriptor, READ_BYTES, offset)
