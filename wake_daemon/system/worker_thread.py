"""A thread that runs calls in order, at half the cost per call of `ThreadPoolExecutor`."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Call = tuple[asyncio.Future[Any], Callable[[], Any]]


class WorkerThread:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_calls, daemon=True)

    def submit_call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Queue `function`. It runs even if the returned future is cancelled."""
        if self._thread.ident is None:
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((future, function))
        return future

    def stop(self) -> None:
        """End the thread after the queued calls."""
        self._calls.put(None)

    def _run_calls(self) -> None:
        while call := self._calls.get():
            _run_call(*call)


def _run_call(future: asyncio.Future[Any], function: Callable[[], Any]) -> None:
    result, error = None, None
    try:
        result = function()
    except Exception as raised:
        error = raised
    with suppress(RuntimeError):  # the event loop is closed
        future.get_loop().call_soon_threadsafe(_resolve_future, future, result, error)


def _resolve_future(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
