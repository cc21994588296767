"""Live streams of an agent's events, for MCP push, the HTTP event stream and the Python API.

A follower stores a log position and no queue, so a slow one uses no memory and loses no event.
Followers near the head of the log share one graph watcher and one read per page.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import nullcontext, suppress
from typing import Self

from ulid import ULID

from wake_daemon.core import limits, names, stale_events
from wake_daemon.core.delivery import DAEMON_TARGET, MCP_TARGET
from wake_daemon.core.errors import Unavailable, WakeError
from wake_daemon.core.evaluator import LogPage, LogRow, evaluate_page, parse_receipt
from wake_daemon.core.events import MAIL, PULSE, TRIGGERS, Event, build_envelope
from wake_daemon.core.json_models import Json, JsonModel
from wake_daemon.core.log_position import LogPosition, LogSummary
from wake_daemon.core.mail import Message
from wake_daemon.core.subscriptions import NO_FILTERS, Subscription, SubscriptionIndex
from wake_daemon.services.stream_registry import StreamRegistry
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, log, subscriptions
from wake_daemon.store.ledger import checkpoints, streams
from wake_daemon.store.stores import Stores
from wake_daemon.system.notifier import ChangeNotifier

PAGE_SIZE = 2_000
SHARED_READ_DELAY_SECONDS = 0.02  # gives the daemon's own reads priority
MAX_DEDUPLICATION_KEYS = 2_000


class EventBatch(JsonModel):
    events: list[Json]  # envelopes, in log order
    last_log_id: int  # the position to resume from after `events`
    gap: bool = False  # earlier rows were trimmed, or lost in a restore


class _Follower:
    def __init__(self, agent: str, is_pushed: bool, position: int) -> None:
        self.agent, self.is_pushed, self.position = agent, is_pushed, position
        self.subscriptions: list[Subscription] | None = (
            None if is_pushed else _build_stream_subscriptions(agent)
        )
        self.notice_id = 0  # of the last notice that it has passed
        self._sent_keys: dict[tuple[str, str], None] = {}

    def record_event(self, subscription: Subscription, event: Event) -> bool:
        """Record `event` and return whether it is new. A rewritten edge gets a new log id."""
        key = subscription.id, event.source_id
        if event.log_id <= self.position or key in self._sent_keys:
            return False
        self._sent_keys[key] = None
        if len(self._sent_keys) > MAX_DEDUPLICATION_KEYS:
            del self._sent_keys[next(iter(self._sent_keys))]
        return True

    def take_notices(self, notices: Sequence[streams.Notice], now: str) -> list[Json]:
        """Return an envelope for each of its new `notices`, with its position as the `logId`."""
        previous_id, self.notice_id = self.notice_id, max(self.notice_id, notices[-1].id)
        return [
            build_envelope(event, str(ULID()), agent, f"STREAM:{agent}", now)
            | {"logId": self.position}
            for notice_id, agent, event in notices
            if agent == self.agent and notice_id > previous_id
        ]


class EventFeed:
    """An async context manager, one per process. It reads nothing while it has no follower."""

    def __init__(self, stores: Stores) -> None:
        self._stores, self._notifier, self._head = stores, ChangeNotifier(), 0
        self._pending_batches: dict[_Follower, asyncio.Future[EventBatch]] = {}
        self._watcher_tasks: dict[bool, asyncio.Task[None]] = {}
        self._registry = StreamRegistry(stores, self._notifier.notify_waiter)

    async def __aenter__(self) -> Self:
        self._reader_task = asyncio.create_task(self._run_shared_reader())
        self._registry_task = asyncio.create_task(self._registry.run_polling())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._reader_task, self._registry_task, *self._watcher_tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._registry.close_streams()

    async def follow(
        self, agent: str, since: int | None = None, *, pushed: bool = False
    ) -> AsyncGenerator[EventBatch, None]:
        """Yield the events of `agent` after the log id `since`, or after the current head.

        The first batch is immediate and empty, and gives the start position. A caller can resume
        from the `logId` of any event. With `pushed`, yield instead one event per matching
        `mcp-notifications` subscription of the agent; that starts no turn, so it is no destination.
        """
        limits.validate_range("the log id", since or 0, 0, limits.MAX_LOG_ID)
        agent = names.normalize_address(agent)
        await self._stores.graph.run_short_read(agents.require_agents, agent)
        self._head = (await self._stores.graph.run_short_read(log.summarize_log)).head
        follower = _Follower(agent, pushed, self._head if since is None else min(since, self._head))
        if not pushed:
            follower.notice_id = await self._stores.ledger.run_short_read(
                streams.get_notice_position, agent
            )
        async with nullcontext() if pushed else self._registry.register_stream(agent):
            yield EventBatch([], follower.position, gap=(since or 0) > self._head)
            while True:
                try:
                    if batch := await self._wait_for_batch(follower):
                        await self._record_batch(follower, batch)
                        yield batch
                except Unavailable:
                    await asyncio.sleep(self._stores.settings.poll)

    async def _record_batch(self, follower: _Follower, batch: EventBatch) -> None:
        if follower.is_pushed or not batch.events:
            return
        source_ids = [event["sourceEventId"] for event in batch.events]
        with suppress(WakeError):  # the follower has moved past the batch, so it must be sent
            await self._stores.ledger.run_write(
                streams.record_sent, follower.agent, source_ids, self._stores.clock.get_time()
            )

    async def _load_notices(self, followers: Sequence[_Follower]) -> list[streams.Notice]:
        positions = [follower.notice_id for follower in followers if not follower.is_pushed]
        if not positions or min(positions) >= self._registry.last_notice_id:
            return []
        return await self._stores.ledger.run_read(streams.load_notices, min(positions))

    async def _wait_for_batch(self, follower: _Follower) -> EventBatch | None:
        if self._head - follower.position > PAGE_SIZE:
            # A lagging follower reads separately, so that it delays no other follower.
            return (await self._advance_followers([follower])).get(follower)
        self._pending_batches[follower] = asyncio.get_running_loop().create_future()
        self._notifier.notify_waiter()
        try:
            return await self._pending_batches[follower]
        finally:
            del self._pending_batches[follower]

    async def _run_shared_reader(self) -> None:
        while True:
            await self._notifier.wait_for_change(3600)
            await asyncio.sleep(SHARED_READ_DELAY_SECONDS)
            futures = {
                follower: future
                for follower, future in self._pending_batches.items()
                if not future.done()
            }
            try:
                batches = await self._advance_followers(list(futures)) if futures else {}
                if any(follower.position < self._head for follower in futures):
                    self._notifier.notify_waiter()
                for follower, batch in batches.items():
                    if not futures[follower].done():
                        futures[follower].set_result(batch)
                if futures:
                    self._ensure_watcher(
                        use_file_events=any(follower.subscriptions for follower in futures)
                    )
            except Exception as error:
                for future in futures.values():
                    if not future.done():
                        future.set_exception(error)

    def _ensure_watcher(self, use_file_events: bool) -> None:
        """Start a graph watcher. Without `use_file_events` it polls, using no descriptor."""

        async def poll_graph() -> None:
            while True:
                await asyncio.sleep(self._stores.settings.poll)
                self._notifier.notify_waiter()

        async def watch_graph() -> None:
            try:
                await self._stores.graph.watch_changes(
                    self._notifier.notify_waiter,
                    self._stores.settings.poll,
                    self._stores.settings.file_events,
                )
            finally:
                self._notifier.notify_waiter()

        if use_file_events not in self._watcher_tasks:
            watcher = watch_graph() if use_file_events else poll_graph()
            self._watcher_tasks[use_file_events] = asyncio.create_task(watcher)
        for key in [key for key, task in self._watcher_tasks.items() if task.done()]:
            self._watcher_tasks.pop(key).result()

    async def _advance_followers(
        self, followers: Sequence[_Follower]
    ) -> dict[_Follower, EventBatch]:
        """Advance `followers` by one page. Return a batch for each that has events or a gap."""
        cursor = await self._stores.ledger.run_short_read(checkpoints.get_cursor) or LogPosition()
        start, now = min(follower.position for follower in followers), self._stores.format_now()

        async def read_page(tx: Transaction) -> tuple[LogSummary, int, SubscriptionIndex, LogPage]:
            summary, index = await log.summarize_log(tx), SubscriptionIndex()
            changed = await log.load_subscription_changes(tx, start)
            for follower in followers:
                if follower.subscriptions is None or (follower.is_pushed and changed):
                    owned = await subscriptions.list_owned(tx, follower.agent)
                    follower.subscriptions = [
                        entry for entry in owned if entry.active and entry.target == MCP_TARGET
                    ]
                # The evaluator reads only `by_owner`. An agent may have several followers.
                indexed = index.by_owner.setdefault(follower.agent, [])
                indexed += [entry for entry in follower.subscriptions if entry not in indexed]
            end = (await log.find_page_end(tx, start, PAGE_SIZE, summary)).log_id
            return summary, end, index, await log.load_page(tx, start, end, index)

        notices = await self._load_notices(followers)
        summary, end, index, page = await self._stores.graph.run_read(read_page)
        self._head = summary.head
        rows, matches = {row.log_id: row for row in page.rows}, defaultdict(list)
        for subscription, event in evaluate_page(page, index, cursor.forks, now).matches:
            is_own = stale_events.is_self_authored(event, subscription.owner)
            if not is_own and not _is_stale_mail(event, rows[event.log_id], page):
                is_pushed = subscription.target == MCP_TARGET
                matches[subscription.owner, is_pushed].append((subscription, event))
        batches = {}
        for follower in followers:
            events = [
                build_envelope(event, str(ULID()), follower.agent, subscription.id, now)
                for subscription, event in matches.get((follower.agent, follower.is_pushed), ())
                if follower.record_event(subscription, event)
            ]
            has_gap = not summary.first - 1 <= follower.position <= summary.head
            follower.position = min(max(follower.position, end), summary.head)
            if notices and not follower.is_pushed:
                events += follower.take_notices(notices, now)
            if events or has_gap:
                batches[follower] = EventBatch(events, follower.position, has_gap)
        return batches


def _build_stream_subscriptions(agent: str) -> list[Subscription]:
    """Return one unfiltered subscription per trigger.

    A pulse matches every subscription with `DAEMON_TARGET`, so only one has that target.
    """
    return [
        Subscription(
            id=f"STREAM:{agent}",
            owner=agent,
            trigger=trigger,
            filters=NO_FILTERS,
            target=DAEMON_TARGET if kind == PULSE else "none",
            destination=None,
            route="",
            window=None,
            created_at="",
            updated_at="",
            active=True,
        )
        for trigger, kind in TRIGGERS.items()
    ]


def _is_stale_mail(event: Event, row: LogRow, page: LogPage) -> bool:
    if event.kind != MAIL or not isinstance(message := page.messages[row.source], Message):
        return False
    receipt = parse_receipt(row.data) if row.kind == "DELIVERED_TO" else None
    return bool(stale_events.get_stale_mail_reason(message, receipt))
