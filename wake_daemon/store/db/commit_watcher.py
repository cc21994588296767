"""Events that announce a commit to a SQLite file. They only reduce latency: polling is correct."""

import asyncio
import errno
import os
from collections.abc import Callable
from typing import Protocol

from wake_daemon.system.notifier import ChangeNotifier


class EventDescriptor(Protocol):
    @property
    def fd(self) -> int: ...

    def close(self) -> None: ...


def open_inotify(path: str, watches_wal: bool) -> EventDescriptor:
    from asyncinotify import Inotify, Mask  # installed only on Linux

    inotify = Inotify()
    try:
        inotify.add_watch(path, Mask.ATTRIB | Mask.MOVE_SELF)
        if watches_wal and os.path.exists(f"{path}-wal"):
            inotify.add_watch(f"{path}-wal", Mask.MODIFY)
    except OSError:
        inotify.close()
        raise
    return inotify


class CommitWatcher:
    def __init__(self, open_events: Callable[[], EventDescriptor]) -> None:
        self._loop, self._notifier = asyncio.get_running_loop(), ChangeNotifier()
        self._open_events = open_events
        self._events: EventDescriptor | None = None
        self._needs_start = True
        self._start_watching()

    def _start_watching(self) -> None:
        """After a descriptor shortage, the next `wait_for_event` retries."""
        if not self._needs_start:
            return
        self._needs_start = False
        try:
            self._events = self._open_events()
        except OSError as error:
            self._needs_start = error.errno in (errno.EMFILE, errno.ENFILE)
        else:
            self._loop.add_reader(self._events.fd, self._read_events, self._events.fd)

    def close(self) -> None:
        if self._events:
            self._loop.remove_reader(self._events.fd)
            self._events.close()

    def _read_events(self, descriptor: int) -> None:
        os.read(descriptor, 65536)  # the content of the events is irrelevant
        self._notifier.notify_waiter()

    async def wait_for_event(self, timeout_seconds: float) -> bool:
        """Return whether an event has arrived since the previous call returned."""
        self._start_watching()
        return await self._notifier.wait_for_change(timeout_seconds)
