"""The entries of the mail index in their order, its rebuild queue and its state."""

from collections.abc import Collection, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

import msgspec

from wake_daemon.core.json_models import JsonModel, encode_json
from wake_daemon.core.log_position import LogPosition
from wake_daemon.core.mail_log import MOVE_SEPARATOR
from wake_daemon.store.db import Transaction
from wake_daemon.store.mail_index.inserting import insert_in_chunks

DELETE_BATCH_SIZE = 4_096


class IndexPhase(StrEnum):
    """A rebuild passes through these in order."""

    CLEAR = auto()
    SCAN_MESSAGES = auto()
    SCAN_MOVES = auto()
    SCAN_NOTES = auto()
    DRAIN_QUEUE = auto()
    FOLLOW_LOG = auto()


class IndexState(JsonModel):
    phase: IndexPhase = IndexPhase.CLEAR
    scan_key: str = ""
    cursor: LogPosition | None = None  # None until the first build starts
    entry_count: int = 0  # and the next ordinal


class IndexedEntry(NamedTuple):
    ordinal: int
    id: str
    conversation_term: str  # which its replies inherit


async def get_state(tx: Transaction) -> IndexState:
    state_json = await tx.fetch_value("SELECT state_json FROM mail_index_state")
    return msgspec.json.decode(state_json, type=IndexState)


async def lock_state(tx: Transaction) -> IndexState:
    await tx.run_query("SELECT 1 FROM mail_index_state FOR UPDATE")
    return await get_state(tx)


async def save_state(tx: Transaction, state: IndexState) -> None:
    await tx.run_query("UPDATE mail_index_state SET state_json = ?", encode_json(state))


async def add_entries(tx: Transaction, entries: Sequence[IndexedEntry]) -> None:
    await insert_in_chunks(
        tx,
        "INSERT INTO mail_index_entries (ordinal, id, conversation_term) VALUES {values}",
        entries,
    )


async def remove_entries(tx: Transaction, entries: Sequence[IndexedEntry]) -> None:
    await tx.run_for_each(
        "DELETE FROM mail_index_entries WHERE ordinal = ?", [(each.ordinal,) for each in entries]
    )


async def _select_entries(tx: Transaction, condition: str, *params: object) -> list[IndexedEntry]:
    query = f"SELECT ordinal, id, conversation_term FROM mail_index_entries WHERE {condition}"
    return list(map(IndexedEntry._make, await tx.run_query(query, *params)))


async def load_by_id(tx: Transaction, ids: Collection[str]) -> dict[str, IndexedEntry]:
    return {entry.id: entry for entry in await _select_entries(tx, "id IN ?", list(ids))}


async def list_ids(tx: Transaction, ordinals: list[int]) -> list[str]:
    """Return the ids of the entries that exist at `ordinals`, in the same order."""
    ids = {each.ordinal: each.id for each in await _select_entries(tx, "ordinal IN ?", ordinals)}
    return [ids[ordinal] for ordinal in ordinals if ordinal in ids]


async def get_last_id(tx: Transaction) -> str | None:
    query = "SELECT id FROM mail_index_entries ORDER BY ordinal DESC LIMIT 1"
    return await tx.fetch_value(query)  # type: ignore[no-any-return]


async def find_by_id_prefix(tx: Transaction, prefix: str, limit: int) -> list[IndexedEntry]:
    condition = "id >= ? AND id < ? ORDER BY id LIMIT ?"
    return await _select_entries(tx, condition, prefix, prefix + "~", limit)


async def list_with_moves(tx: Transaction, message_id: str) -> list[IndexedEntry]:
    first_move_id = message_id + MOVE_SEPARATOR
    condition = "id = ? OR id >= ? AND id < ?"
    return await _select_entries(tx, condition, message_id, first_move_id, first_move_id + "~")


async def enqueue_entries(tx: Transaction, rows: Sequence[tuple[str, str]]) -> None:
    await insert_in_chunks(
        tx,
        "INSERT INTO mail_index_queue (sort_key, id) VALUES {values} ON CONFLICT DO NOTHING",
        rows,
    )


async def list_queued(tx: Transaction, after: str, limit: int) -> list[tuple[str, str]]:
    """Return the first (sort key, entry id) pairs whose sort key is not below `after`."""
    query = """SELECT sort_key, id FROM mail_index_queue WHERE sort_key >= ?
        ORDER BY sort_key, id LIMIT ?"""
    return list(map(tuple, await tx.run_query(query, after, limit)))


async def dequeue_entries(tx: Transaction, rows: Sequence[tuple[str, str]]) -> None:
    """Delete `rows`, which are consecutive in the queue."""
    await tx.run_query(
        "DELETE FROM mail_index_queue WHERE (sort_key, id) >= (?, ?) AND (sort_key, id) <= (?, ?)",
        *rows[0],
        *rows[-1],
    )


async def delete_batch(tx: Transaction) -> bool:
    """Delete some entries and some queued ones. Return whether there were any."""
    row_count = 0
    for table, key in (("mail_index_entries", "ordinal"), ("mail_index_queue", "sort_key")):
        keys = f"SELECT {key} FROM {table} ORDER BY {key} LIMIT {DELETE_BATCH_SIZE}"
        query = f"DELETE FROM {table} WHERE {key} IN ({keys}) RETURNING 1"
        row_count += len(await tx.run_query(query))
    return row_count > 0
