"""Runs the loops. A step that lacks a store or a descriptor is retried; other errors are fatal."""

import asyncio
import errno
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

import structlog

from wake_daemon.core.errors import Unavailable
from wake_daemon.core.times import get_aligned_delay
from wake_daemon.system.notifier import ChangeNotifier

log = structlog.get_logger()
SHUTDOWN_TIMEOUT_SECONDS = 3.0
STUCK_TIMEOUT_SECONDS = 120.0
RETRY_DELAY_SECONDS = 0.5


class Loop:
    """Repeats `step`, which does one unit of work and returns the seconds until the next."""

    def __init__(self, name: str, step: Callable[[], Awaitable[float]]) -> None:
        self.name, self.step = name, step  # /healthz and /readyz show the name
        self.notifier = ChangeNotifier()  # starts the next step early
        self.step_started_at: float | None = None
        self.error_message: str | None = None  # why the last step failed


class Supervisor:
    def __init__(self, loops: Sequence[Loop]) -> None:
        self.loops = list(loops)
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self.notify_loops()

    def notify_loops(self) -> None:
        for loop in self.loops:
            loop.notifier.notify_waiter()

    def list_stuck_loops(self, timeout: float | None = None) -> list[str]:
        """Return the names of the loops whose current step has run for over `timeout` seconds."""
        cutoff = time.monotonic() - (timeout or STUCK_TIMEOUT_SECONDS)
        return [loop.name for loop in self.loops if (loop.step_started_at or cutoff) < cutoff]

    def list_health_errors(self) -> list[str]:
        errors = [f"{loop.name}: {loop.error_message}" for loop in self.loops if loop.error_message]
        return errors + [f"{name}: stuck" for name in self.list_stuck_loops()]

    async def run_loops(self, *background_jobs: Coroutine[Any, Any, None]) -> None:
        """Run until `stop`, or until a loop or one of `background_jobs` ends. Cancel the rest."""
        loop_tasks = [
            asyncio.create_task(self._run_loop(loop), name=loop.name) for loop in self.loops
        ]
        tasks = [*loop_tasks, *map(asyncio.create_task, background_jobs)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            self.stop()
            await asyncio.wait(loop_tasks, timeout=SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
        for result in results:
            if isinstance(result, Exception):
                raise result

    async def _run_loop(self, loop: Loop) -> None:
        while (delay := await self.complete_step(loop)) is not None:
            if delay > 1:  # an early step is harmless, and idle loops then share one wakeup
                delay += get_aligned_delay(time.time() + delay, 1) - 1
            await loop.notifier.wait_for_change(delay)

    async def complete_step(self, loop: Loop) -> float | None:
        """Retry `loop.step` until it succeeds. Return its delay, or None after `stop`."""
        while not self._is_stopping:
            loop.step_started_at = time.monotonic()
            try:
                delay = await loop.step()
            except Exception as error:
                cause = get_descriptor_shortage(error)
                if not cause and not isinstance(error, Unavailable):
                    raise
                cause = cause or str(error)
                if loop.error_message != cause:
                    log.warning("waiting for a resource", loop=loop.name, cause=cause)
                loop.error_message = cause
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                continue
            finally:
                loop.step_started_at = None
            if loop.error_message:
                log.info("the resource is available again", loop=loop.name)
                loop.error_message = None
            return delay
        return None


def get_descriptor_shortage(error: BaseException | None = None) -> str | None:
    """Return an error message if `error`, or opening a file now, shows a descriptor shortage.

    The second check is needed because some libraries replace EMFILE with an error of their own.
    """
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as open_error:
        error = open_error
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return f"out of file descriptors ({error.strerror}); raise `ulimit -n` or LimitNOFILE"
    return None
