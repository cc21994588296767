"""Captures the end of a program's output without tying the program's lifetime to the daemon's.

A write to a pipe with no reader kills the writer. So a standby process also holds both pipes,
and discards their data once the daemon stops reading, whether the attempt or the daemon ended.
Files would need no such process, but nothing would bound their size while no daemon runs.
"""

import asyncio
import os
import select
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress

READ_BYTES = 65536
TAIL_BYTES = 4096
MAX_FINAL_READS = 17  # empties a 1 MiB pipe and sees its EOF, but ends if a child keeps writing
# Descriptors 1 and 2 are the read ends. Standard input reaches EOF when the daemon closes it.
_STANDBY_SCRIPT = "read _; cat <&1 >/dev/null 2>&1 & cat <&2 >/dev/null 2>&1 &"


class OutputPipe:
    """A pipe whose last `TAIL_BYTES` are kept."""

    def __init__(self) -> None:
        self.read_fd, write_fd = os.pipe()
        self.writer = os.fdopen(write_fd, "wb", buffering=0)
        self.is_at_eof = False
        self._tail = b""
        self._poller = select.poll()
        self._poller.register(self.read_fd, select.POLLIN)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.read_fd, self._read_chunk)
        os.set_blocking(self.read_fd, True)  # uvloop sets O_NONBLOCK, on which `cat` would fail

    def _read_chunk(self) -> None:
        if self.is_at_eof or not self._poller.poll(0):
            return
        chunk = os.read(self.read_fd, READ_BYTES)
        self._tail = (self._tail + chunk)[-TAIL_BYTES:]
        if not chunk:
            self.is_at_eof = True
            self._loop.remove_reader(self.read_fd)

    def finish_reading(self) -> None:
        self.writer.close()
        for _ in range(MAX_FINAL_READS):
            self._read_chunk()
        self._loop.remove_reader(self.read_fd)

    def get_last_line(self) -> str:
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return lines[-1].strip() if lines else ""

    def close(self) -> None:
        self._loop.remove_reader(self.read_fd)
        self.writer.close()
        os.close(self.read_fd)


@asynccontextmanager
async def capture_output() -> AsyncIterator[tuple[OutputPipe, OutputPipe]]:
    """Yield the pipes for standard output and standard error. Read their last lines after exit."""
    with ExitStack() as stack:
        stdout = stack.enter_context(closing(OutputPipe()))
        stderr = stack.enter_context(closing(OutputPipe()))
        control_read_fd, control_write_fd = os.pipe()
        stack.callback(os.close, control_read_fd)
        control_writer = stack.enter_context(open(control_write_fd, "wb"))
        standby = await asyncio.create_subprocess_exec(
            "/bin/sh",
            "-c",
            _STANDBY_SCRIPT,
            stdin=control_read_fd,
            stdout=stdout.read_fd,
            stderr=stderr.read_fd,
            cwd="/",
            env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
            start_new_session=True,
        )
        try:
            yield stdout, stderr
        finally:
            stdout.finish_reading()
            stderr.finish_reading()
            if stdout.is_at_eof and stderr.is_at_eof:  # no background process holds the pipes
                with suppress(ProcessLookupError):
                    standby.kill()
            control_writer.close()
            await standby.wait()
