"""Writes to standard output: the prompt on a terminal, otherwise one line of JSON."""

import asyncio
import os
import select
import threading
from concurrent.futures import Future

from wake_daemon.core import digest_body, prompt
from wake_daemon.core.delivery import Outcome, OutcomeKind, Wake
from wake_daemon.store.stores import Stores
from wake_daemon.system.line_writer import LineWriter
from wake_daemon.transports import Transport, create_outcome

STDOUT_FD = 1


class StdoutTransport(Transport):
    def __init__(self, stores: Stores) -> None:
        self._write_lock = asyncio.Lock()
        self._writer = LineWriter(STDOUT_FD)

    async def send_wake(self, wake: Wake) -> Outcome:
        text = (
            prompt.render_prompt(wake).encode()
            if os.isatty(STDOUT_FD)
            else digest_body.encode_digest(wake)
        )
        async with self._write_lock:
            if not any(select.select([], [STDOUT_FD], [], 0)):  # a write would block
                return create_outcome(OutcomeKind.HELD, "nothing is reading standard output")
            outcome: Future[Outcome] = Future()
            outcome.set_running_or_notify_cancel()
            # Not an executor: its threads are joined at exit, and this write can block forever.
            threading.Thread(target=self._write_line, args=(text, outcome), daemon=True).start()
            return await asyncio.wrap_future(outcome)

    def _write_line(self, text: bytes, outcome: Future[Outcome]) -> None:
        try:
            self._writer.write_lines(text + b"\n")
        except OSError as error:
            outcome.set_result(
                create_outcome(OutcomeKind.RETRY, "cannot write to standard output", error.strerror)
            )
        else:
            outcome.set_result(create_outcome(OutcomeKind.SENT, "printed"))
