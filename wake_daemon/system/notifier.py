"""A change notification that one task waits for, with a timeout."""

import asyncio

MIN_TIMEOUT_SECONDS = 0.001  # uvloop rounds timers to milliseconds, and 0 would busy-loop


class ChangeNotifier:
    """For one waiter. A notification without a waiter ends the next wait immediately."""

    def __init__(self) -> None:
        self._is_notified = False
        self._waiter: asyncio.Future[None] | None = None

    def notify_waiter(self) -> None:
        self._is_notified = True
        self._resume_waiter()

    def _resume_waiter(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait_for_change(self, timeout: float) -> bool:
        """Return whether `notify_waiter` was called within `timeout` seconds. Always yields."""
        if self._is_notified or timeout <= 0:
            await asyncio.sleep(0)
        else:
            # `asyncio.timeout` cancels the task, which costs several times as much as this.
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(max(timeout, MIN_TIMEOUT_SECONDS), self._resume_waiter)
            try:
                await self._waiter
            finally:
                timer.cancel()
        was_notified, self._is_notified = self._is_notified, False
        return was_notified
