"""Logging to standard error: console format on a terminal, and otherwise JSON."""

import atexit
import functools
import logging
import os
import threading
import time
from typing import Any

import msgspec
import structlog
from structlog.processors import JSONRenderer, TimeStamper, add_log_level, format_exc_info

from wake_daemon.system.line_writer import LineWriter

STDERR_FD = 2
MAX_BUFFER_BYTES = 256 * 1024
EXIT_FLUSH_TIMEOUT_SECONDS = 2.0
WRITE_INTERVAL_SECONDS = 0.005  # the thread would otherwise contend for the GIL after every line


class _NonBlockingStream:
    """Write to standard error on a thread, dropping and counting the lines that do not fit."""

    def __init__(self) -> None:
        self._writer = LineWriter(STDERR_FD)
        self._condition = threading.Condition()
        self._buffer = bytearray()  # includes the lines that are being written
        self._dropped_count = 0
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()
        atexit.register(self._wait_until_empty)

    def write(self, line: str) -> None:
        with self._condition:
            if len(self._buffer) < MAX_BUFFER_BYTES:
                self._buffer += line.encode(errors="backslashreplace")
                self._condition.notify_all()
            else:
                self._dropped_count += 1

    def flush(self) -> None:
        """Do nothing: loggers call this after each line, and must not block."""

    def _wait_until_empty(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._buffer, EXIT_FLUSH_TIMEOUT_SECONDS)

    def _write_forever(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._buffer)
                lines = bytes(self._buffer)
            try:
                self._writer.write_lines(lines)
                if dropped_count := self._dropped_count:
                    self._writer.write_lines(_format_drop_report(dropped_count))
            except OSError:
                count_change = lines.count(b"\n")
            else:
                count_change = -dropped_count
            with self._condition:
                del self._buffer[: len(lines)]
                self._dropped_count += count_change
                self._condition.notify_all()
            time.sleep(WRITE_INTERVAL_SECONDS)


def _format_drop_report(dropped_count: int) -> bytes:
    """Render a log line in the configured format, bypassing the buffer and the level filter."""
    logger = structlog.wrap_logger(
        structlog.testing.ReturnLogger(), wrapper_class=structlog.BoundLogger
    )
    return f"{logger.warning('log lines dropped', count=dropped_count)}\n".encode()


_get_stream: Any = functools.cache(_NonBlockingStream)  # one thread, however often it is configured


def configure_logging(level: str) -> None:
    stream = _get_stream()
    if os.isatty(STDERR_FD):
        # The default traceback shows local variables, and those include signing keys.
        console = structlog.dev.ConsoleRenderer(
            pad_event_to=20, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        processors: list[Any] = [TimeStamper("%H:%M:%S", utc=False), console]
    else:
        processors = [
            TimeStamper("iso"),
            format_exc_info,
            JSONRenderer(lambda line, **_: msgspec.json.encode(line, enc_hook=repr).decode()),
        ]
    structlog.configure(
        processors=[add_log_level, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    # Libraries log through `logging`, whose default handler would block on standard error.
    logging.lastResort = logging.StreamHandler(stream)
    logging.lastResort.setLevel(logging.WARNING)
