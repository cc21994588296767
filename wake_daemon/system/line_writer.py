"""Blocking line output to a file descriptor, for use outside the event loop's thread."""

import os
import select
from contextlib import suppress


class LineWriter:
    """Terminate the fragment that a failed write left, so that the next line is valid."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._has_partial_line = _ends_with_partial_line(fd)

    def write_lines(self, lines: bytes) -> None:
        """Write all of `lines`, which ends with a newline, or raise OSError."""
        remaining = b"\n" + lines if self._has_partial_line else lines
        while remaining:
            try:
                byte_count = os.write(self._fd, remaining)
            except BlockingIOError:  # another process has set O_NONBLOCK on a shared terminal
                select.select([], [self._fd], [])
                continue
            self._has_partial_line = not remaining.endswith(b"\n", 0, byte_count)
            remaining = remaining[byte_count:]


def _ends_with_partial_line(fd: int) -> bool:
    """Return whether `fd` is a regular file that an earlier process left unterminated."""
    with suppress(OSError):
        if os.path.isfile(fd) and (size := os.path.getsize(fd)):
            with open(f"/dev/fd/{fd}", "rb") as file:  # `fd` itself is write-only
                return os.pread(file.fileno(), 1, size - 1) != b"\n"
    return False
