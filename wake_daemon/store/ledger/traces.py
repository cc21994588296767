"""Ledger queries about one event, digest or route. Each is an index seek."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from wake_daemon.core.events import TASK
from wake_daemon.core.names import MAX_LISTED_MATCHES
from wake_daemon.core.reasons import Reason, render_reason
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger.history import JournalEntry

DELAY_KINDS = ("held", "retry", "unknown", "failed")


class EventRecord(NamedTuple):
    """An event on one route, with its digest if it has been assigned to one."""

    source_id: str
    kind: str
    log_id: int
    payload: str
    subscription: str
    queued_at: float
    dropped: str | None  # as stored, like `reason`: see `Reason.decode_column`
    route: str
    agent: str
    digest: str | None
    state: str | None
    reason: str | None
    ended_at: float | None
    seen_at: float | None
    repeat_count: int | None
    is_deferred: bool
    is_piggybacked: bool | None
    unknown_count: int | None
    first_claimed_at: float | None
    last_claimed_at: float | None
    dropped_at: float | None
    was_attempted: bool | None  # set if it was dropped after an attempt that may have arrived


_SELECT_RECORDS = """SELECT e.source_id, e.kind, e.log_id, e.payload, e.subscription, e.queued_at,
        e.dropped, e.route, (SELECT agent FROM routes WHERE id = e.route),
        e.digest, d.state, d.reason, d.ended_at, d.seen_at, d.repeat_count, e.is_deferred,
        e.piggyback_repeat_count = d.repeat_count, d.unknown_count, d.created_at, d.claimed_at,
        e.dropped_at, e.was_attempted
    FROM events e LEFT JOIN digests d ON d.id = e.digest WHERE """


async def find_by_source(tx: Transaction, source_id: str) -> list[EventRecord]:
    return list(
        map(EventRecord._make, await tx.run_query(_SELECT_RECORDS + "e.source_id = ?", source_id))
    )


async def find_by_source_prefix(tx: Transaction, prefix: str, limit: int) -> list[EventRecord]:
    """Return the last `limit` events whose sourceEventId starts with `prefix`, oldest first."""
    # Sorting by the column itself would let the planner scan the primary key.
    query = _SELECT_RECORDS + "e.source_id >= ? AND e.source_id < ? ORDER BY e.id + 0 DESC LIMIT ?"
    rows = await tx.run_query(query, prefix, prefix + "~", limit)
    return list(map(EventRecord._make, reversed(rows)))


async def find_moves(tx: Transaction, task_id: str, limit: int) -> list[EventRecord]:
    """Return the last `limit` events for the moves of a Task, oldest first."""
    query = f"""{_SELECT_RECORDS} e.kind = '{TASK}' AND e.payload <> ''
        AND $field(e.payload, taskId) = ? ORDER BY e.id + 0 DESC LIMIT ?"""
    return list(map(EventRecord._make, reversed(await tx.run_query(query, task_id, limit))))


async def find_by_wake(tx: Transaction, event_id: str, limit: int) -> list[EventRecord]:
    """Return the events of the digest `event_id`, or the event whose envelope has that id."""
    rows = await tx.run_query(
        _SELECT_RECORDS + "e.digest = ? ORDER BY e.id LIMIT ?", event_id, limit
    )
    if not rows and re.fullmatch(r"\w{18}[0-9A-F]{8}", event_id):  # see core/digest_body.py
        rows = await tx.run_query(
            _SELECT_RECORDS + "e.id = ? AND substr(e.digest, 1, 18) = ?",
            int(event_id[18:], 16),
            event_id[:18],
        )
    return list(map(EventRecord._make, rows))


async def list_journal_entries(
    tx: Transaction, route: str, start: float, end: float, limit: int
) -> list[JournalEntry]:
    """Return a route's last `limit` journal entries in [`start`, `end`), oldest first."""
    rows = await tx.run_query(
        """SELECT at, digest, kind, reason FROM journal WHERE route = ? AND at >= ? AND at < ?
        ORDER BY at DESC, id DESC LIMIT ?""",
        route,
        start,
        end,
        limit,
    )
    return [
        JournalEntry(at, route, digest, kind, Reason.decode_column(reason))
        for at, digest, kind, reason in reversed(rows)
    ]


async def find_oldest_dead(tx: Transaction, route: str) -> tuple[str, str]:
    """Return the id and the last error of a route's oldest dead digest."""
    digest, reason = await tx.fetch_row(
        "SELECT id, reason FROM digests WHERE route = ? AND state = 'dead' ORDER BY id LIMIT 1",
        route,
    )
    return digest, render_reason(reason)


async def is_unannounced(tx: Transaction, message_id: str, route_id: str, agent: str) -> bool:
    """Return whether the route matched the message, and no wake can have brought it to `agent`."""
    return bool(
        await tx.fetch_value(
            """SELECT 1 FROM events WHERE source_id = ?1 AND route = ?2
            AND NOT EXISTS (SELECT 1 FROM events e JOIN routes r ON r.id = e.route
                LEFT JOIN digests d ON d.id = e.digest
                WHERE e.source_id = ?1 AND r.agent = ?3 AND (e.payload = ''
                    OR d.unknown_count > 0 OR d.repeat_count > 0 OR e.dropped IS NULL
                    AND d.state IN
                        ('sent', 'accepted', 'processing', 'completed', 'interrupted')))""",
            message_id,
            route_id,
            agent,
        )
    )


async def find_ids_by_prefix(tx: Transaction, prefix: str) -> list[str]:
    """Return the first eventIds that start with `prefix`, in any letter case."""
    return await tx.fetch_column(
        "SELECT id FROM digests WHERE id >= ? AND id < ? ORDER BY id LIMIT ?",
        prefix.upper(),
        prefix.upper() + "~",
        MAX_LISTED_MATCHES + 1,
    )


async def find_sources_by_reason(
    tx: Transaction, agents: list[str], reasons: list[str]
) -> Sequence[tuple[str, str]]:
    """Return (reason, message id) for the wakes of `agents` that failed with `reasons`."""
    route_ids = "SELECT id FROM routes WHERE agent IN ?1"
    rows = await tx.run_query(  # a dead digest outlasts its journal entries
        f"""SELECT DISTINCT failed.reason, coalesce($field(e.payload, taskId), e.source_id)
        FROM (SELECT digest, reason FROM journal WHERE route IN ({route_ids}) AND reason IN ?2
            UNION SELECT id, reason FROM digests
            WHERE state = 'dead' AND route IN ({route_ids}) AND reason IN ?2) AS failed
        JOIN events e ON e.digest = failed.digest""",
        agents,
        [Reason.from_text(text).encode_column() for text in reasons],
    )
    return [(render_reason(reason), source_id) for reason, source_id in rows]
