"""Deletes old history, and the routes and command lines that no subscription names.

Event keys are permanent, because a restore can repeat any event. A route that has had an event
therefore stays too.
"""

from typing import NamedTuple

from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger.schema import IS_UNQUEUED
from wake_daemon.store.ledger.streams import prune_streams

BATCH_SIZE = 500
_IS_FINISHED = "state IN ('sent', 'completed', 'interrupted', 'dropped', 'dismissed')"
_CLEAR_PAYLOAD = "UPDATE events SET payload = '', subscription = ''"
_IS_EMPTY_ROUTE = """digest_id IS NULL AND pending_count = 0 AND dropped_count = 0
    AND NOT EXISTS (SELECT 1 FROM admitted WHERE route = routes.id)
    AND NOT EXISTS (SELECT 1 FROM events WHERE route = routes.id AND is_deferred = 1)"""


class RowKeys(NamedTuple):
    route_ids: set[str]
    command_names: set[str]


async def prune_history(tx: Transaction, before: float) -> bool:
    """Prune one batch of rows that ended before `before`. Return whether any was pruned."""
    journal_ids = await tx.fetch_column(
        """DELETE FROM journal WHERE id IN (SELECT id FROM journal ORDER BY id LIMIT ?) AND at < ?
        RETURNING id""",
        BATCH_SIZE,
        before,
    )
    # Ids sort by time, so only the lowest ids are read.
    oldest_digests = await tx.run_query(
        f"SELECT id, ended_at, size FROM digests WHERE {_IS_FINISHED} ORDER BY id LIMIT ?",
        BATCH_SIZE,
    )
    digest_ids, remaining_event_count = [], 4 * BATCH_SIZE
    for digest_id, ended_at, size in oldest_digests:
        if ended_at < before and remaining_event_count > 0:
            digest_ids.append(digest_id)
            remaining_event_count -= size
    await tx.run_query(
        f"""{_CLEAR_PAYLOAD}, digest = NULL, dropped = coalesce(dropped, 'pruned')
        WHERE digest IN ?""",
        digest_ids,
    )
    await tx.run_query("DELETE FROM digests WHERE id IN ?", digest_ids)
    dropped_event_ids = await tx.fetch_column(
        f"""{_CLEAR_PAYLOAD} WHERE id IN (SELECT id FROM events
        WHERE {IS_UNQUEUED} AND queued_at < ? ORDER BY queued_at LIMIT ?) RETURNING id""",
        before,
        BATCH_SIZE,
    )
    version_ids = await tx.fetch_column(
        """DELETE FROM past_subscriptions WHERE ended_at < ?
        AND id IN (SELECT id FROM past_subscriptions ORDER BY id LIMIT ?) RETURNING id""",
        before,
        BATCH_SIZE,
    )
    has_stream_events = await prune_streams(tx, before, BATCH_SIZE)
    return bool(has_stream_events or version_ids or journal_ids or digest_ids or dropped_event_ids)


async def list_candidates(tx: Transaction) -> RowKeys:
    return RowKeys(
        set(await tx.fetch_column(f"SELECT id FROM routes WHERE {_IS_EMPTY_ROUTE}")),
        set(await tx.fetch_column("SELECT name FROM commands")),
    )


async def prune_unused_rows(tx: Transaction, unused: RowKeys, before: float, now: float) -> None:
    """Delete the `unused` rows that were marked before `before`, and mark the others.

    Subscribing clears the mark, so a row that is subscribed to during a pass is not deleted.
    """
    for table, key, keys, condition in (
        ("routes", "id", sorted(unused.route_ids), _IS_EMPTY_ROUTE),
        ("commands", "name", sorted(unused.command_names), "true"),
    ):
        await tx.run_query(
            f"DELETE FROM {table} WHERE {key} IN ? AND unused_since < ? AND {condition}",
            keys,
            before,
        )
        await tx.run_query(
            f"UPDATE {table} SET unused_since = ? WHERE {key} IN ? AND unused_since IS NULL",
            now,
            keys,
        )
