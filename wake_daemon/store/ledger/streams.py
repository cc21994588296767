"""The agents that have an event stream, and the events that were written to one.

A stream reads most events from the log. A notice, which is an event that the daemon itself
produces, is in no log, so it waits here with its payload.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from wake_daemon.core.events import Event
from wake_daemon.core.json_models import OBJECT_DECODER, encode_json
from wake_daemon.store.db import Transaction

LEASE_SECONDS = 60.0  # a closed stream also gets notices until its lease ends, for a reconnect
_IS_NOTICE = "payload <> ''"


class Notice(NamedTuple):
    id: int
    agent: str
    event: Event


class StreamRecord(NamedTuple):
    agent: str
    event: Event  # without a payload, unless it is a notice
    sent_at: float | None


async def save_leases(
    tx: Transaction, feed_id: str, is_open_by_agent: Mapping[str, bool], now: float
) -> None:
    await tx.run_for_each(
        """INSERT INTO streams (agent, feed_id, is_open, expires_at) VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT (agent, feed_id) DO UPDATE SET is_open = ?3, expires_at = ?4""",
        [
            (agent, feed_id, int(is_open), now + LEASE_SECONDS)
            for agent, is_open in sorted(is_open_by_agent.items())
        ],
    )


async def list_open_agents(tx: Transaction, now: float) -> list[str]:
    query = "SELECT DISTINCT agent FROM streams WHERE is_open = 1 AND expires_at > ?"
    return await tx.fetch_column(query, now)


async def enqueue_notices(tx: Transaction, agent: str, events: Sequence[Event], now: float) -> None:
    """Queue `events` if `agent` has a stream. Hold the cursor's lock, so ids commit in order."""
    if await tx.fetch_value("SELECT 1 FROM streams WHERE agent = ? AND expires_at > ?", agent, now):
        await tx.run_for_each(
            """INSERT INTO stream_events (agent, source_id, kind, payload, created_at)
            VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING""",
            [
                (agent, event.source_id, event.kind, encode_json(event.payload), now)
                for event in events
            ],
        )


async def get_last_notice_id(tx: Transaction) -> int:
    return await tx.fetch_value(f"SELECT max(id) FROM stream_events WHERE {_IS_NOTICE}") or 0


async def get_notice_position(tx: Transaction, agent: str) -> int:
    """Return the id after which a new stream of `agent` reads: that before its unsent notices."""
    query = "SELECT min(id) - 1 FROM stream_events WHERE sent_at IS NULL AND agent = ?"
    position = await tx.fetch_value(query, agent)
    return await get_last_notice_id(tx) if position is None else int(position)


async def load_notices(tx: Transaction, after_id: int) -> list[Notice]:
    rows = await tx.run_query(
        f"""SELECT id, agent, kind, source_id, payload FROM stream_events
        WHERE {_IS_NOTICE} AND id > ? ORDER BY id""",
        after_id,
    )
    return [
        Notice(notice_id, agent, Event(kind, source_id, 0, OBJECT_DECODER.decode(payload)))
        for notice_id, agent, kind, source_id, payload in rows
    ]


async def record_sent(tx: Transaction, agent: str, source_ids: Collection[str], now: float) -> None:
    await tx.run_for_each(
        """INSERT INTO stream_events (agent, source_id, kind, payload, created_at, sent_at)
        VALUES (?1, ?2, '', '', ?3, ?3) ON CONFLICT (source_id, agent)
        DO UPDATE SET sent_at = ?3 WHERE stream_events.sent_at IS NULL""",
        [(agent, source_id, now) for source_id in sorted(source_ids)],
    )


async def find_by_source(tx: Transaction, source_id: str) -> dict[str, StreamRecord]:
    """Return the records of an event by agent."""
    query = "SELECT agent, kind, payload, sent_at FROM stream_events WHERE source_id = ?"
    return {
        agent: StreamRecord(
            agent, Event(kind, source_id, 0, OBJECT_DECODER.decode(payload or "{}")), sent_at
        )
        for agent, kind, payload, sent_at in await tx.run_query(query, source_id)
    }


async def prune_streams(tx: Transaction, before: float, limit: int) -> bool:
    """Delete up to `limit` events from before `before`. Return whether there was any."""
    await tx.run_query("DELETE FROM streams WHERE expires_at < ?", before)
    return bool(
        await tx.fetch_column(
            """DELETE FROM stream_events WHERE created_at < ?
            AND id IN (SELECT id FROM stream_events ORDER BY id LIMIT ?) RETURNING id""",
            before,
            limit,
        )
    )
