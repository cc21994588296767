"""Runs a command until it exits, times out or is stopped, with its output in a bounded log."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from wake_daemon.system.processes import signal_group

POLL_SECONDS = 0.2
TERMINATION_SECONDS = 5.0  # from SIGTERM to SIGKILL
READ_BYTES = 65_536
MAX_FINAL_READS = 17  # empties a 1 MiB pipe, but ends if a background process keeps writing
MAX_LOG_BYTES = 8 * 2**20
KEPT_BYTES = 2 * 2**20  # at each end of a log that is full
OMISSION_MARKER = b"\n[wake-daemon: output omitted]\n"


def run_command(
    argv: Sequence[bytes], log_descriptor: int, timeout: float, get_stop_reason: Callable[[], str]
) -> str:
    """Return the command's status as text. A stop reason ends the command, and is its status."""
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        hint = "; a command line needs sh -c" if b" " in argv[0] else ""
        return f"Cannot start ({error.strerror}{hint})"
    assert process.stdout
    pipe, deadline, stop_reason = process.stdout.fileno(), time.monotonic() + timeout, ""
    with process:
        while process.poll() is None:
            is_overdue = time.monotonic() > deadline
            if not stop_reason:
                stop_reason = "Timed out" if is_overdue else get_stop_reason()
                if stop_reason:
                    signal_group(process.pid, signal.SIGTERM)
                    deadline = time.monotonic() + TERMINATION_SECONDS
            elif is_overdue:
                break
            if _copy_chunk(pipe, log_descriptor, POLL_SECONDS) == b"":
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
        if stop_reason:
            signal_group(process.pid, signal.SIGKILL)
        for _ in range(MAX_FINAL_READS):
            if not _copy_chunk(pipe, log_descriptor, 0):
                break
    return stop_reason or _describe_status(process.returncode)


def _copy_chunk(pipe: int, log_descriptor: int, timeout: float) -> bytes | None:
    """Return the bytes that were read: empty at end of file, and None after `timeout`."""
    if not select.select([pipe], [], [], timeout)[0]:
        return None
    chunk = os.read(pipe, READ_BYTES)
    with suppress(OSError):  # a full disk loses output, but not the result
        size = os.fstat(log_descriptor).st_size
        if size + len(chunk) > MAX_LOG_BYTES:
            end = os.pread(log_descriptor, KEPT_BYTES, size - KEPT_BYTES)
            os.ftruncate(log_descriptor, KEPT_BYTES)
            os.write(log_descriptor, OMISSION_MARKER + end)
        os.write(log_descriptor, chunk)
    return chunk


def _describe_status(return_code: int) -> str:
    return f"Ended by signal {-return_code}" if return_code < 0 else f"Exit status {return_code}"
