"""Keeps one process's open event streams in the ledger, where they count as destinations."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from ulid import ULID

from wake_daemon.core.errors import WakeError
from wake_daemon.store.ledger import streams
from wake_daemon.store.stores import Stores
from wake_daemon.system.notifier import ChangeNotifier

RENEWAL_INTERVAL_SECONDS = streams.LEASE_SECONDS / 3


class StreamRegistry:
    """A ledger error is ignored and the write repeated, because a stream works without it."""

    def __init__(self, stores: Stores, on_notice: Callable[[], None]) -> None:
        self._stores, self._on_notice = stores, on_notice
        self._feed_id, self._notifier, self._lock = str(ULID()), ChangeNotifier(), asyncio.Lock()
        self._stream_counts: Counter[str] = Counter()
        self._saved_agents: set[str] = set()
        self._renewed_at = 0.0
        self.last_notice_id = 0

    @asynccontextmanager
    async def register_stream(self, agent: str) -> AsyncIterator[None]:
        self._stream_counts[agent] += 1
        try:
            await self._save_leases()
            self._notifier.notify_waiter()
            yield
        finally:  # the task may be cancelled, so `run_polling` saves this change
            self._stream_counts -= Counter([agent])
            self._notifier.notify_waiter()

    async def run_polling(self) -> None:
        """While a stream is open, renew the leases and look for notices."""
        while True:
            is_active = self._stream_counts or self._saved_agents
            await self._notifier.wait_for_change(self._stores.settings.poll if is_active else 3600)
            await self._save_leases()
            if self._stream_counts:
                await self._check_notices()

    async def close_streams(self) -> None:
        self._stream_counts.clear()
        await self._save_leases()

    async def _check_notices(self) -> None:
        with suppress(WakeError):
            notice_id = await self._stores.ledger.run_short_read(streams.get_last_notice_id)
            if notice_id > self.last_notice_id:
                self.last_notice_id = notice_id
                self._on_notice()

    async def _save_leases(self) -> None:
        async with self._lock:
            now, open_agents = self._stores.clock.get_time(), set(self._stream_counts)
            is_renewal = not 0 <= now - self._renewed_at < RENEWAL_INTERVAL_SECONDS
            # A renewal writes every lease, and any other call only those that have changed.
            if is_renewal:
                agents, renewed_at = open_agents | self._saved_agents, now
            else:
                agents, renewed_at = open_agents ^ self._saved_agents, self._renewed_at
            if not agents:
                return
            self._saved_agents |= open_agents  # a cancelled write may still commit
            leases = {agent: agent in open_agents for agent in agents}
            self._renewed_at = 0.0  # if the write fails, the next call is a renewal
            with suppress(WakeError):
                await self._stores.ledger.run_write(streams.save_leases, self._feed_id, leases, now)
                self._saved_agents, self._renewed_at = open_agents, renewed_at
