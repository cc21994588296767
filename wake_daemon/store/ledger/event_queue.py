"""Enqueues events. The cursor moves in the same transaction, so each is enqueued once."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from wake_daemon.core.delivery import get_transport_traits
from wake_daemon.core.errors import Unavailable
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.log_position import LogPosition, ReadProgress
from wake_daemon.core.mail import HIGH
from wake_daemon.core.reasons import HoldKind, Reason, ReasonCode
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import (
    alerts,
    checkpoints,
    delivery_state,
    history,
    subscription_history,
)


class QueueEntry(NamedTuple):
    subscription: Subscription
    event: Event
    drop_reason: Reason | None = None  # stores only the event's key
    is_deferred: bool = False  # it starts no turn, and joins the route's next wake
    is_urgent: bool = False  # whatever the event's own urgency

    @property
    def key(self) -> tuple[str, str]:
        return self.event.source_id, self.subscription.route


class EnqueueBatch(Struct):
    """The changes that one step of the log reader saves."""

    expected: LogPosition | None
    position: LogPosition
    progress: ReadProgress = ReadProgress()
    entries: list[QueueEntry] = field(default_factory=list)
    backlog: list[QueueEntry] = field(default_factory=list)  # found in the graph, not in the log
    routes: list[Subscription] = field(default_factory=list)
    admitted: list[Subscription] = field(default_factory=list)
    removed_ids: list[str] = field(default_factory=list)
    rerouted_agents: list[str] = field(default_factory=list)  # a subscription has a new route
    malformed: list[str] = field(default_factory=list)
    notice: str | None = None

    @property
    def is_only_progress(self) -> bool:
        return self == EnqueueBatch(self.expected, self.position, self.progress)


async def save_batch(tx: Transaction, batch: EnqueueBatch, now: float) -> None:
    # The cursor does not move if a replay or another daemon has changed it.
    cursor = await checkpoints.move_cursor(tx, batch.expected, batch.position)
    if cursor and cursor.forks != batch.position.forks:  # the batch's pulse ids are outdated
        raise Unavailable("the log was restored while it was being read")
    entries = batch.entries
    if cursor and cursor != batch.position:
        # Rows after the cursor will be read again. If a restore is detected first, their pulses
        # get new ids, so enqueuing them now would deliver them twice.
        last_log_id = max(cursor.log_id, (batch.expected or cursor).log_id)
        entries = [entry for entry in entries if entry.event.log_id <= last_log_id]
    if batch.routes or batch.rerouted_agents:
        await _update_routes(tx, batch, now)
    if batch.backlog:
        entries = await _prepare_backlog(tx, batch) + entries
    if batch.position.forks:  # one restore can remove a message, and the next one bring it back
        await tx.run_for_each(
            "DELETE FROM events WHERE source_id = ? AND route = ? AND dropped = ?"
            " AND was_attempted = 0",
            [(*entry.key, ReasonCode.DELETED) for entry in entries],
        )
    await enqueue_entries(tx, entries, now)
    if batch.admitted or batch.removed_ids:
        await _save_admissions(tx, batch, now)
    if batch.malformed:
        reasons = map(Reason.from_text, batch.malformed)
        await history.add_journal_entries(
            tx, [history.JournalEntry(now, None, None, "malformed", reason) for reason in reasons]
        )
        await alerts.add_notice(
            tx, "malformed", "", f"skipped a malformed {batch.malformed[0]}", now
        )
    if batch.notice:
        await alerts.add_notice(tx, "history", str(now), batch.notice, now)


async def _update_routes(tx: Transaction, batch: EnqueueBatch, now: float) -> None:
    await add_routes(tx, batch.routes)
    owners = [subscription.owner for subscription in batch.routes]  # a window may have changed
    await delivery_state.expedite_routes(tx, now, [HoldKind.COALESCING], owners)
    if batch.rerouted_agents:  # the next attempt forwards the pending events
        await delivery_state.expedite_routes(tx, now, list(HoldKind), batch.rerouted_agents)


async def _prepare_backlog(tx: Transaction, batch: EnqueueBatch) -> list[QueueEntry]:
    """Return the backlog's entries, except those that the batch also has from the log."""
    # Mail that was dropped as unsubscribed is enqueued again for a new subscription.
    await tx.run_for_each(
        "DELETE FROM events WHERE source_id = ? AND route = ? AND dropped = ?",
        [(*entry.key, ReasonCode.UNSUBSCRIBED) for entry in batch.backlog],
    )
    logged_keys = {entry.key for entry in batch.entries}
    return [entry for entry in batch.backlog if entry.key not in logged_keys]


async def _save_admissions(tx: Transaction, batch: EnqueueBatch, now: float) -> None:
    changed_ids = [*batch.removed_ids, *(each.id for each in batch.admitted)]
    await subscription_history.end_versions(tx, changed_ids, now)
    await tx.run_for_each(
        "DELETE FROM admitted WHERE id = ?",
        [(subscription_id,) for subscription_id in batch.removed_ids],
    )
    await tx.run_for_each(
        """INSERT INTO admitted (id, route, terms, since) VALUES (?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE
        SET route = excluded.route, terms = excluded.terms, since = excluded.since""",
        [
            (each.id, each.route, serialize_match_settings(each), each.since)
            for each in batch.admitted
        ],
    )
    await delivery_state.release_unsubscribed_events(tx, now)
    await delivery_state.expedite_unsubscribed_routes(tx, now)


async def add_routes(tx: Transaction, subscriptions: Sequence[Subscription]) -> None:
    """Insert the routes of `subscriptions`, or update their options."""
    rows_by_id = {}
    for subscription in subscriptions:
        if destination := subscription.destination:
            is_local = get_transport_traits(destination.adapter).is_local
            rows_by_id[subscription.route] = (
                subscription.route,
                subscription.owner,
                destination.adapter,
                destination.label,
                str(destination.options.get("host") or "") if is_local else "",
                subscription.window,
                int(destination.is_for_model),
                int(bool(destination.text_format)),
                int(destination.receives_alerts),
            )
    await tx.run_for_each(
        """INSERT INTO routes (id, agent, transport, label, host, window_seconds, is_for_model,
            has_text_format, receives_alerts)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
        SET window_seconds = excluded.window_seconds, is_for_model = excluded.is_for_model,
            has_text_format = excluded.has_text_format,
            receives_alerts = excluded.receives_alerts, unused_since = NULL""",
        sorted(rows_by_id.values()),
    )
    await delivery_state.add_agents(tx, (subscription.owner for subscription in subscriptions))


def serialize_match_settings(subscription: Subscription) -> str:
    """Include `updated_at`: mail may have been dropped under a change that was reverted."""
    return encode_json(
        (subscription.trigger, subscription.filters, subscription.window, subscription.updated_at)
    )


async def load_admissions(tx: Transaction, ids: list[str]) -> dict[str, tuple[str, str, int]]:
    rows = await tx.run_query("SELECT id, route, terms, since FROM admitted WHERE id IN ?", ids)
    return {subscription_id: (route, terms, since) for subscription_id, route, terms, since in rows}


async def invalidate_admissions(tx: Transaction, ids: list[str], route_id: str) -> None:
    """Make the subscriptions `ids` load their unread mail again if they return to `route_id`."""
    await tx.run_query("UPDATE admitted SET terms = '' WHERE id IN ? AND route = ?", ids, route_id)


async def enqueue_entries(tx: Transaction, entries: Sequence[QueueEntry], now: float) -> None:
    """Insert the entries that are new to their route, and make it due.

    The caller has locked the cursor, so that event ids are in commit order.
    """
    if not entries:
        return
    await tx.insert_new_rows(
        "events",
        "route, source_id, kind, subscription, log_id, urgency, payload, queued_at, dropped,"
        " is_deferred",
        [
            (
                subscription.route,
                event.source_id,
                event.kind,
                subscription.id,
                event.log_id,
                HIGH if is_urgent else event.urgency,
                encode_json(event.payload),
                now,
                reason and reason.encode_column(),
                int(is_deferred),
            )
            for subscription, event, reason, is_deferred, is_urgent in entries
        ],
        # A retry or a disabled route keeps its due time, and urgent events are planned first.
        f"""UPDATE routes SET pending_count = pending_count + new.queued_count,
            dropped_count = dropped_count + new.skipped_count,
            urgency = max(urgency, new.max_urgency),
            oldest_at = CASE WHEN pending_count = 0 THEN ?1 ELSE oldest_at END,
            due_at = CASE WHEN new.queued_count = 0 OR claim_token IS NOT NULL
                    OR hold = '{HoldKind.DISABLED}'
                    OR due_at IS NOT NULL AND (is_failing = 1 OR reason = '{ReasonCode.BACKLOG}')
                    THEN due_at
                WHEN new.max_urgency = {HIGH} THEN 0 ELSE min(coalesce(due_at, ?1), ?1) END
        FROM (SELECT route, count(*) - count(dropped) AS queued_count,
                count(dropped) AS skipped_count,
                max(CASE WHEN dropped IS NULL THEN urgency ELSE 0 END) AS max_urgency
            FROM added WHERE is_deferred = 0 GROUP BY route ORDER BY route) AS new
        WHERE id = new.route""",
        now,
    )


async def enqueue_own_events(
    tx: Transaction, subscriptions: Sequence[Subscription], events: Sequence[Event], now: float
) -> None:
    """Queue events that the daemon itself produced, whatever the subscriptions' triggers."""
    await checkpoints.get_cursor(tx, lock=True)
    await add_routes(tx, subscriptions)
    await enqueue_entries(
        tx,
        [QueueEntry(subscription, event) for event in events for subscription in subscriptions],
        now,
    )
