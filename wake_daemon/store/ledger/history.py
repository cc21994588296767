"""Appends to the journal of decisions, and looks up the events that the ledger has had."""

from collections.abc import Sequence
from typing import NamedTuple

from wake_daemon.core.reasons import Reason
from wake_daemon.store.db import Transaction

SAMPLE_SIZE = 500


async def sample_node_ids(tx: Transaction) -> list[str]:
    """Return ids of subscriptions, and of the oldest and newest events. Valid in every format."""
    return [
        *await tx.fetch_column("SELECT id FROM admitted LIMIT ?", SAMPLE_SIZE),
        *await tx.fetch_column("SELECT source_id FROM events ORDER BY id LIMIT ?", SAMPLE_SIZE),
        *await tx.fetch_column(
            "SELECT source_id FROM events ORDER BY id DESC LIMIT ?", SAMPLE_SIZE
        ),
    ]


async def get_newest_source_id(tx: Transaction) -> str | None:
    return await tx.fetch_value("SELECT source_id FROM events ORDER BY id DESC LIMIT 1") or None


async def has_event(tx: Transaction, source_id: str) -> bool:
    return bool(await tx.fetch_value("SELECT 1 FROM events WHERE source_id = ? LIMIT 1", source_id))


class JournalEntry(NamedTuple):
    at: float
    route_id: str | None
    digest_id: str | None
    kind: str
    reason: Reason


async def add_journal_entries(tx: Transaction, entries: Sequence[JournalEntry]) -> None:
    await tx.run_for_each(
        "INSERT INTO journal (at, route, digest, kind, reason) VALUES (?, ?, ?, ?, ?)",
        [
            (entry.at, entry.route_id, entry.digest_id, entry.kind, entry.reason.encode_column())
            for entry in entries
        ],
    )
