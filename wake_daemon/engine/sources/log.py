"""Reads GraphLog from the cursor, and passes the matching events to the dispatcher.

All in-memory state can be rebuilt from the two stores. After any failure it is reset, and reading
resumes at the stored cursor, exactly as after a crash.
"""

from collections.abc import Awaitable, Callable

import structlog

from wake_daemon.core import evaluator, stale_events
from wake_daemon.core.events import GRANT, Event
from wake_daemon.core.log_position import LogChange, LogPosition, ReadProgress, detect_log_change
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.engine import model_events
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.engine.sources.backlog import OLD_GRANT, Backlog, load_grant_entries
from wake_daemon.engine.sources.base import EventSource
from wake_daemon.engine.sources.log_events import LOG_EVENT_TYPES
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import log
from wake_daemon.store.ledger import checkpoints, event_queue

DropRule = Callable[[Subscription, Event], Reason | None]
PAGE_SIZE = 3_000
CURSOR_SAVE_DELAY_SECONDS = 1.0  # applies while the rows that were read match nothing
IDLE_INTERVAL_SECONDS = 60.0
PROGRESS_INTERVAL_SECONDS = 3.0

_NOTICES = {
    LogChange.TRIMMED: "log rows {first_id} to {last_id} were trimmed before they were read. Unread"
    " mail and grants were recovered from the graph; Task moves and pulses in those rows are lost",
    LogChange.REWOUND: "the graph was restored or replaced: log row {cursor} is missing or has"
    " changed. The log is being read again, and no event is delivered twice; writes made after the"
    " backup are lost",
}


class LogSource(EventSource):
    name = "tail"
    event_types = LOG_EVENT_TYPES

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        # These run before the first read, and again whenever the graph may have been wiped.
        self.setup_hooks: list[Callable[[], Awaitable[None]]] = [self.stores.graph.migrate_schema]
        # Returns a drop reason for an event that was delivered without this ledger's knowledge.
        self.get_external_drop_reason: DropRule = lambda *_: None
        self.is_suspended = False  # the log is not read
        self._reset_state()

    def _reset_state(self) -> None:
        self.position = LogPosition()  # may be ahead of the stored cursor
        self._stored_cursor: LogPosition | None = None
        self._unsaved_since: float | None = None
        self._behind_since: float | None = None
        self._progress_count = 0  # log lines since then
        self._backlog = Backlog()
        self._needs_setup = self.subscriptions.needs_reload = True

    async def run_step(self) -> float:
        if self.is_suspended:
            return IDLE_INTERVAL_SECONDS
        try:
            return await self._process_page()
        except BaseException:
            self._reset_state()
            raise

    async def _process_page(self) -> float:
        if self._needs_setup:
            await self._run_setup_hooks()
        cursor = await self.stores.ledger.run_short_read(checkpoints.get_cursor)
        if cursor != self._stored_cursor:  # a replay or another daemon has moved it
            self._stored_cursor, self.position = cursor, cursor or LogPosition()
        batch = event_queue.EnqueueBatch(cursor, self.position)
        await self.subscriptions.run_exclusive_read(
            self.stores.graph, lambda tx: self._fill_batch(tx, batch)
        )
        self.position, now = batch.position, self.stores.clock.get_monotonic_time()
        await self._log_progress(not batch.progress.is_complete, now)
        delay = IDLE_INTERVAL_SECONDS if batch.progress.is_complete else 0
        if batch.is_only_progress:
            self.dispatcher.set_read_progress(batch.progress)
            if self.position == (cursor or LogPosition()):
                return delay
            self._unsaved_since = self._unsaved_since or now
            if now < self._unsaved_since + CURSOR_SAVE_DELAY_SECONDS:
                return min(delay, CURSOR_SAVE_DELAY_SECONDS)
        await self.dispatcher.dispatch_routes(batch)
        self._stored_cursor, self._unsaved_since = self.position, None
        if batch.notice:
            await self._run_setup_hooks()
        return delay

    async def _log_progress(self, is_behind: bool, now: float) -> None:
        log_id, self._behind_since = self.position.log_id, self._behind_since or now
        if not is_behind:
            if self._progress_count:
                structlog.get_logger().info("caught up", row=log_id)
            self._behind_since, self._progress_count = None, 0
        elif now - self._behind_since >= (self._progress_count + 1) * PROGRESS_INTERVAL_SECONDS:
            head = (await self.stores.graph.run_short_read(log.summarize_log)).head
            structlog.get_logger().info(
                "reading a backlog", row=log_id, of=head, left=head - log_id
            )
            self._progress_count += 1

    async def _run_setup_hooks(self) -> None:
        for run_hook in self.setup_hooks:
            await run_hook()
        self._needs_setup = False

    async def _fill_batch(self, tx: Transaction, batch: event_queue.EnqueueBatch) -> None:
        """Add one page of the log and one of the backlog to `batch`, and advance its position."""
        cursor = batch.position.log_id
        summary = await log.summarize_log(tx, cursor)
        change, start = detect_log_change(batch.position, summary)
        if batch.expected is None:  # without a stored cursor, no row has been missed
            change = LogChange.INTACT
        if change is not LogChange.INTACT:
            batch.notice = _NOTICES[change].format(
                first_id=cursor + 1, last_id=start.log_id, cursor=cursor
            )
            self.subscriptions.needs_reload = True
        await self.subscriptions.refresh_index(tx, {cursor: summary})
        if self.subscriptions.changed_log_ids:
            await self._admit_subscriptions(tx, batch, change, start.log_id)
        batch.position = start
        # Each page updates each of its routes, which costs far more on PostgreSQL than on SQLite.
        page_size = 5 * PAGE_SIZE if self.stores.settings.is_clustered else PAGE_SIZE
        end = await log.find_page_end(tx, start.log_id, page_size, summary)
        if end.fingerprint and end.log_id > start.log_id:
            batch.position = LogPosition(end.log_id, end.fingerprint, start.forks)
            page = await log.load_page(tx, start.log_id, batch.position.log_id, self.subscriptions)
            result = evaluator.evaluate_page(
                page, self.subscriptions, start.forks, self.stores.format_now()
            )
            batch.malformed += result.malformed
            batch.entries += self._build_entries(result.matches)
            await model_events.classify_moves(tx, batch.entries)
        batch.backlog, completed = await self._backlog.load_page(tx, start.log_id)
        batch.admitted += completed
        batch.progress = ReadProgress(batch.position.log_id < summary.head, self._backlog.route_ids)

    def _build_entries(
        self, matches: list[tuple[Subscription, Event]]
    ) -> list[event_queue.QueueEntry]:
        entries = []
        old_grants = []  # queued last, in case an older subscription shares the route
        for subscription, event in matches:
            if evaluator.predates_subscription(event, subscription):
                if event.kind == GRANT:
                    old_grants.append(event_queue.QueueEntry(subscription, event, OLD_GRANT))
            elif stale_events.is_self_authored(event, subscription.owner):
                entries.append(
                    event_queue.QueueEntry(subscription, event, Reason(ReasonCode.SELF_AUTHORED))
                )
            else:
                drop_reason = self.get_external_drop_reason(subscription, event)
                entries.append(event_queue.QueueEntry(subscription, event, drop_reason))
        return entries + old_grants

    async def _admit_subscriptions(
        self, tx: Transaction, batch: event_queue.EnqueueBatch, change: LogChange, log_id: int
    ) -> None:
        """Add to `batch` the routes and missed events of new and changed subscriptions."""
        index = self.subscriptions
        changed_log_ids, index.changed_log_ids = index.changed_log_ids, {}
        batch.malformed, index.malformed_rows = index.malformed_rows, []
        self._backlog.discard_subscriptions(changed_log_ids)  # those that still exist restart
        batch.removed_ids = [key for key in changed_log_ids if key not in index.by_id]
        active_ids = [key for key in changed_log_ids if key in index.by_id]
        admissions = await self.stores.ledger.run_short_read(
            event_queue.load_admissions, active_ids
        )
        new, resynced = [], []  # resynced: unchanged, but some of their log rows are missing
        for subscription in map(index.by_id.__getitem__, active_ids):
            route, terms, since = admissions.get(subscription.id, (None, None, subscription.since))
            if route not in (None, subscription.route):
                batch.rerouted_agents.append(subscription.owner)
                # It is unknown which log row changed the route, so unread rows go to the new one.
                since = max(subscription.since, min(changed_log_ids[subscription.id], log_id))
            if change is not LogChange.REWOUND:
                subscription.since = since
            if (route, terms) != (
                subscription.route,
                event_queue.serialize_match_settings(subscription),
            ):
                new.append(subscription)
            elif change is not LogChange.INTACT:
                resynced.append(subscription)
        batch.routes += [index.by_route[subscription.route][-1] for subscription in new]
        if log_id > 0:
            now = self.stores.format_now()
            batch.entries += await load_grant_entries(tx, resynced, log_id, now, None)
            batch.entries += await load_grant_entries(tx, new, log_id, now, OLD_GRANT)
            # They are admitted once their mail is queued, so that a crash restarts their scan.
            batch.removed_ids += [subscription.id for subscription in resynced]
            self._backlog.add_subscriptions(new + resynced)
        elif batch.expected:
            # The whole log will be read, but it cannot requeue mail dropped as unsubscribed.
            batch.admitted += resynced
            self._backlog.add_subscriptions(new)
        else:
            batch.admitted += new + resynced
