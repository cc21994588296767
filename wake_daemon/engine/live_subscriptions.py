"""The subscriptions that this daemon serves, synchronized with the graph."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TypeVar

from wake_daemon.core.delivery import A2A_TARGET, DAEMON_TARGET
from wake_daemon.core.log_position import LogChange, LogPosition, LogSummary, detect_log_change
from wake_daemon.core.subscriptions import SubscriptionIndex
from wake_daemon.store.db import Database, Transaction
from wake_daemon.store.graph import log, subscriptions

LOAD_BATCH_SIZE = 2_000
T = TypeVar("T")


class LiveSubscriptions(SubscriptionIndex):
    def __init__(self) -> None:
        super().__init__()
        self.targets: Collection[str] = (DAEMON_TARGET, A2A_TARGET)
        # The log source consumes these two: the last log id of each changed subscription, and a
        # description of each row that could not be decoded.
        self.changed_log_ids: dict[str, int] = {}
        self.malformed_rows: list[str] = []
        # Set to reload everything. Clearing `_position` would be undone by a refresh in progress.
        self.needs_reload = False
        self._position: LogPosition | None = None
        self._lock = asyncio.Lock()

    async def run_exclusive_read(
        self, graph: Database, operation: Callable[[Transaction], Awaitable[T]]
    ) -> T:
        """Run `operation`, which may call `refresh_index`, while no other task can call it."""
        async with self._lock:
            return await graph.run_short_read(operation)

    async def refresh_index(
        self, tx: Transaction, summaries: Mapping[int, LogSummary] = {}
    ) -> None:
        """Load what has changed. `summaries` has results of `summarize_log` in `tx`, by log id."""
        if self.needs_reload:
            self._position, self.needs_reload = None, False
        position = self._position
        log_id = position.log_id if position else 0
        summary = summaries.get(log_id) or await log.summarize_log(tx, log_id)
        # The index is ahead of the cursor, so a restore or a trim can affect the index alone.
        if position and detect_log_change(position, summary)[0] is not LogChange.INTACT:
            position = None
        if not position or summary.has_subscription_change:
            await self._load_changes(tx, position)
        self._position = LogPosition(summary.head, summary.head_fingerprint)

    async def _load_changes(self, tx: Transaction, start: LogPosition | None) -> None:
        """Load the subscriptions that changed after `start`, or all of them if it is None."""
        changes = await log.load_subscription_changes(tx, start.log_id if start else 0)
        ids = list(changes if start else {*changes, *self.by_id, *await subscriptions.list_ids(tx)})
        for offset in range(0, len(ids), LOAD_BATCH_SIZE):
            batch_ids = ids[offset : offset + LOAD_BATCH_SIZE]
            loaded, malformed_rows = await subscriptions.load_subscriptions(tx, ids=batch_ids)
            self.malformed_rows += malformed_rows
            since_by_id = {}
            for key in batch_ids:
                first_log_id, self.changed_log_ids[key] = changes.get(key, (0, 0))
                previous = self.by_id.get(key)
                since_by_id[key] = previous.since if start and previous else first_log_id
                self.discard(key)
            for subscription in loaded:
                subscription.since = since_by_id[subscription.id]
                is_served = subscription.target in self.targets
                if is_served and subscription.active and subscription.destination:
                    self.add(subscription)
