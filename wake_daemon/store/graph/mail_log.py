"""Finds and loads the entries of the mail log. Their order and terms are in the mail index."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple

from msgspec.structs import replace

from wake_daemon.core import mail
from wake_daemon.core.evaluator import LogRow
from wake_daemon.core.json_models import Malformed
from wake_daemon.core.mail_log import EntryKind, MailLogEntry, build_move_id, split_entry_id
from wake_daemon.core.names import BROADCAST, SYSTEM
from wake_daemon.core.tasks import TaskMove
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, messages, notes, tasks
from wake_daemon.store.graph.schema import IS_MOVE, SENT_AT, match_prefix

MAX_BATCH_BYTES = 2_000_000


class ScannedEntry(NamedTuple):
    id: str
    sort_key: str  # the time; equal times sort messages first, then by insertion
    scan_key: str  # the `after` argument that continues the scan


async def has_messages(tx: Transaction) -> bool:
    query = f"SELECT 1 FROM Nodes WHERE {match_prefix('id', 'MESSAGE')} LIMIT 1"
    return bool(await tx.fetch_value(query))


async def scan_messages(tx: Transaction, after: str, limit: int) -> list[ScannedEntry]:
    rows = await tx.run_query(
        f"SELECT id, {SENT_AT}, rowid FROM Nodes WHERE id > ? AND id < ? ORDER BY id LIMIT ?",
        after or "MESSAGE:",
        "MESSAGE;",
        limit,
    )
    return [ScannedEntry(key, _build_sort_key(at, 0, rowid), key) for key, at, rowid in rows]


async def scan_moves(tx: Transaction, after: str, limit: int) -> list[ScannedEntry]:
    query = f"""SELECT log_id, entity_id, event_id, $field(event_payload, lastModifiedAt)
        FROM GraphLog WHERE {IS_MOVE} AND log_id > ? ORDER BY log_id LIMIT ?"""
    return _build_scanned_moves(await tx.run_query(query, int(after or 0), limit), rank=1)


async def scan_notes(tx: Transaction, after: str, limit: int) -> list[ScannedEntry]:
    """A move with a note outlives the compaction of its log row."""
    query = "SELECT id, task_id, event_id, moved_at FROM WakeNotes WHERE id > ? ORDER BY id LIMIT ?"
    return _build_scanned_moves(await tx.run_query(query, int(after or 0), limit), rank=2)


def _build_scanned_moves(
    rows: Sequence[tuple[int, str, str, object]], rank: int
) -> list[ScannedEntry]:
    return [
        ScannedEntry(build_move_id(task_id, event_id), _build_sort_key(at, rank, key), str(key))
        for key, task_id, event_id, at in rows
    ]


def _build_sort_key(time: object, rank: int, sequence: int) -> str:
    return f"{time or ''!s:.40} {rank} {sequence:019}"


async def load_first_log_ids(tx: Transaction, after: int, end: int) -> dict[str, int]:
    """Return the first log id in (`after`, `end`] of each entry that changed, in that order."""
    # `|| ''` prevents the use of any index but the primary key.
    rows = await tx.run_query(
        f"""SELECT log_id, entity_id, entity_type, event_id FROM GraphLog
        WHERE log_id > ? AND log_id <= ? AND entity_type || '' IN ('nodes', 'task_state_changed')
        AND {match_prefix("entity_id || ''", "MESSAGE")} ORDER BY log_id""",
        after,
        end,
    )
    log_ids: dict[str, int] = {}
    for log_id, message_id, entity_type, event_id in rows:
        is_move = entity_type != "nodes"
        log_ids.setdefault(build_move_id(message_id, event_id) if is_move else message_id, log_id)
    return log_ids


async def limit_batch(tx: Transaction, entry_ids: list[str]) -> list[str]:
    """Return the first of `entry_ids` whose texts fit in `MAX_BATCH_BYTES`; at least one."""
    keys = [event_id or message_id for message_id, event_id in map(split_entry_id, entry_ids)]
    sizes = dict(
        await tx.run_query(
            """SELECT id, octet_length(data) FROM Nodes WHERE id IN ?1 UNION ALL
            SELECT event_id, octet_length(text_json) FROM WakeNotes WHERE event_id IN ?1""",
            keys,
        )
    )
    byte_count = 0
    for index, key in enumerate(keys):
        byte_count += sizes.get(key, 0)
        if index > 0 and byte_count > MAX_BATCH_BYTES:
            return entry_ids[:index]
    return list(entry_ids)


async def load_entries(tx: Transaction, entry_ids: list[str]) -> list[MailLogEntry]:
    """Return the entries in the order of `entry_ids`, without deleted and malformed ones."""
    id_pairs = list(map(split_entry_id, entry_ids))
    sent_ids = {message_id for message_id, event_id in id_pairs if not event_id}
    moved_ids = {message_id for message_id, event_id in id_pairs if event_id}
    messages_by_id = await messages.load_messages(tx, sent_ids, body=True)
    messages_by_id |= await messages.load_messages(tx, moved_ids - sent_ids)
    moves = await _load_moves(tx, [event_id for _, event_id in id_pairs if event_id])
    entries = []
    for entry_id, (message_id, event_id) in zip(entry_ids, id_pairs, strict=True):
        if not isinstance(message := messages_by_id.get(message_id), mail.Message):
            continue
        view = mail.build_mail_view(message_id, message, message, body=not event_id)
        if view.retracted:  # another writer may have left the text in place
            view = replace(view, subject=mail.RETRACTED_TEXT, body=None)
        thread = message.part_of_thread if isinstance(message.part_of_thread, str) else None
        if not event_id:
            kind: EntryKind = "task" if view.task else "message"
            entries.append(MailLogEntry(entry_id, kind, view.sent_at, view, thread=thread))
        elif move := moves.get(event_id):
            if view.retracted and move.actor == view.sender:  # Neo leaves the sender's notes
                move = replace(move, note=None)
            entries.append(MailLogEntry(entry_id, "move", move.at, view, move, thread))
    return entries


async def _load_moves(tx: Transaction, event_ids: list[str]) -> dict[str, TaskMove]:
    moves = await notes.load_notes(tx, event_ids)
    if ids_without_note := [event_id for event_id in event_ids if event_id not in moves]:
        query = """SELECT log_id, entity_id, entity_type, event_id, '', event_payload FROM GraphLog
            WHERE event_id IN ? AND event_id IS NOT NULL"""
        for row in starmap(LogRow, await tx.run_query(query, ids_without_note)):
            with suppress(Malformed):
                moves[row.source] = tasks.parse_move(row)
    return moves


async def load_audiences(tx: Transaction, entries: list[MailLogEntry]) -> dict[str, list[str]]:
    """Return, by entry id, the recipients of mail to a group and the holder of an expired lease."""
    audiences: dict[str, list[str]] = defaultdict(list)
    system_moves = {
        entry.move.source_event_id: entry.id
        for entry in entries
        if entry.move and entry.move.actor == SYSTEM
    }
    query = """SELECT event_id, $field(event_payload, assignee) FROM GraphLog
        WHERE event_id IN ? AND event_id IS NOT NULL"""
    for event_id, assignee in await tx.run_query(query, list(system_moves)) if system_moves else ():
        if isinstance(assignee, str):
            audiences[system_moves[event_id]].append(assignee)
    group_entries = [
        entry for entry in entries if not entry.move and not (entry.recipient or "").startswith("@")
    ]
    if not group_entries:
        return audiences
    for message_id, kind, agent in await tx.run_query(
        "SELECT source, type, target FROM Edges WHERE source IN ?",
        [entry.id for entry in group_entries],
    ):
        if kind == "DELIVERED_TO":
            audiences[message_id].append(agent)
    # A broadcast without receipts, as older versions of Neo write it, is addressed to every agent.
    if ids_without_receipts := [
        entry.id
        for entry in group_entries
        if entry.recipient == BROADCAST and entry.id not in audiences
    ]:
        team = [agent.id for agent in await agents.list_agents(tx)]
        audiences |= dict.fromkeys(ids_without_receipts, team)
    return audiences
