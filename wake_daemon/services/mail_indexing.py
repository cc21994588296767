"""Brings the mail index up to date with the graph, one batch in each transaction.

The daemon does this in the background, and every reader does it first, so a reader needs no daemon
and no second way to query. A log that was trimmed or rewound starts a rebuild.
"""

import asyncio
from functools import lru_cache

from msgspec import Struct, field
from msgspec.structs import replace

from wake_daemon.core import limits, search
from wake_daemon.core.log_position import LogChange, LogPosition, LogSummary, detect_log_change
from wake_daemon.core.mail import Message
from wake_daemon.core.mail_log import MailLogEntry, split_entry_id
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import log, mail_log, messages
from wake_daemon.store.mail_index import entries, postings
from wake_daemon.store.mail_index.entries import IndexedEntry, IndexPhase, IndexState
from wake_daemon.store.mail_index.postings import build_filter_term
from wake_daemon.store.stores import Stores

BATCH_SIZE = 2_048
LOG_PAGE_SIZE = 4_096
MAX_STALE_ENTRIES = 1_000  # in one log page; after a mass deletion, a rebuild is faster
_SCANS = {
    IndexPhase.SCAN_MESSAGES: (mail_log.scan_messages, IndexPhase.SCAN_MOVES),
    IndexPhase.SCAN_MOVES: (mail_log.scan_moves, IndexPhase.SCAN_NOTES),
    IndexPhase.SCAN_NOTES: (mail_log.scan_notes, IndexPhase.DRAIN_QUEUE),
}


class IndexBatch(Struct):
    """The changes of one transaction."""

    state: IndexState
    enqueued: list[tuple[str, str]] = []
    dequeued: list[tuple[str, str]] = []
    stale: list[IndexedEntry] = []  # removed first
    added: list[IndexedEntry] = []
    new_postings: postings.NewPostings = field(default_factory=postings.NewPostings)


async def update_index(stores: Stores) -> None:
    """Index all that the graph holds at the time of the call."""
    head = (await stores.graph.run_short_read(log.summarize_log)).head
    while await advance_index(stores, head):
        pass


async def advance_index(stores: Stores, last_log_id: int = limits.MAX_LOG_ID) -> bool:
    """Write one batch, unless the index has reached `last_log_id`. Return whether it had not."""
    async with stores.mail_index.update_lock:
        state = await stores.mail_index.run_short_read(entries.get_state)
        cursor = state.cursor or LogPosition()
        summary = await stores.graph.run_short_read(log.summarize_log, cursor.log_id)
        if state.phase is IndexPhase.CLEAR:
            await stores.mail_index.run_write(_clear_index, summary)
            return True
        if detect_log_change(cursor, summary)[0] is not LogChange.INTACT:
            batch = IndexBatch(replace(state, phase=IndexPhase.CLEAR))
        elif state.phase in _SCANS:
            batch = await _scan_graph(stores, state)
        elif state.phase is IndexPhase.DRAIN_QUEUE:
            batch = await _drain_queue(stores, state)
        elif cursor.log_id < min(summary.head, last_log_id):
            batch = await _read_log_page(stores, state, cursor.log_id, summary)
        else:
            return False
        await stores.mail_index.run_write(_write_batch, state, batch)
        return True


async def _clear_index(tx: Transaction, summary: LogSummary) -> None:
    """Delete a batch of rows. Once none is left, start a rebuild at the head of the log."""
    if (await entries.lock_state(tx)).phase is not IndexPhase.CLEAR:
        return
    if not await postings.delete_last_segment(tx) and not await entries.delete_batch(tx):
        cursor = LogPosition(summary.head, summary.head_fingerprint)
        await entries.save_state(tx, IndexState(phase=IndexPhase.SCAN_MESSAGES, cursor=cursor))


async def _write_batch(tx: Transaction, expected: IndexState, batch: IndexBatch) -> None:
    if await entries.lock_state(tx) != expected:  # another process has written this batch
        return
    await entries.save_state(tx, batch.state)
    await entries.enqueue_entries(tx, batch.enqueued)
    if batch.dequeued:
        await entries.dequeue_entries(tx, batch.dequeued)
    await entries.remove_entries(tx, batch.stale)
    await postings.remove_postings(tx, [entry.ordinal for entry in batch.stale])
    await entries.add_entries(tx, batch.added)
    await postings.add_postings(tx, batch.new_postings)


async def _scan_graph(stores: Stores, state: IndexState) -> IndexBatch:
    scan_entries, next_phase = _SCANS[state.phase]
    scanned = await stores.graph.run_read(scan_entries, state.scan_key, BATCH_SIZE)
    enqueued = [(entry.sort_key, entry.id) for entry in scanned]
    if len(scanned) < BATCH_SIZE:
        return IndexBatch(replace(state, phase=next_phase, scan_key=""), enqueued)
    return IndexBatch(replace(state, scan_key=scanned[-1].scan_key), enqueued)


async def _drain_queue(stores: Stores, state: IndexState) -> IndexBatch:
    queued = await stores.mail_index.run_read(entries.list_queued, state.scan_key, BATCH_SIZE)
    if not queued:
        return IndexBatch(replace(state, phase=IndexPhase.FOLLOW_LOG, scan_key=""))
    ids = await stores.graph.run_read(mail_log.limit_batch, [entry_id for _, entry_id in queued])
    dequeued = queued[: len(ids)]
    batch = IndexBatch(replace(state, scan_key=dequeued[-1][0]), dequeued=dequeued)
    indexed = await stores.mail_index.run_read(entries.load_by_id, ids)
    # A move with a note is queued twice: by its log row and by its note.
    await _add_entries(stores, batch, [key for key in dict.fromkeys(ids) if key not in indexed])
    return batch


async def _read_log_page(
    stores: Stores, state: IndexState, after: int, summary: LogSummary
) -> IndexBatch:
    end = await stores.graph.run_read(log.find_page_end, after, LOG_PAGE_SIZE, summary)
    log_ids = await stores.graph.run_read(mail_log.load_first_log_ids, after, end.log_id)
    indexed = await stores.mail_index.run_read(entries.load_by_id, log_ids)
    new_ids = [entry_id for entry_id in log_ids if entry_id not in indexed]
    batch_ids = await stores.graph.run_read(mail_log.limit_batch, new_ids)
    batch = IndexBatch(replace(state, cursor=end))
    if len(batch_ids) < len(new_ids):
        last_log_id = log_ids[new_ids[len(batch_ids)]] - 1
        cursor = await stores.graph.run_short_read(log.find_position, last_log_id)
        batch.state = replace(state, cursor=cursor)
    stale_ids = await stores.graph.run_read(_find_stale_ids, list(indexed))
    if len(stale_ids) > MAX_STALE_ENTRIES:
        return IndexBatch(replace(state, phase=IndexPhase.CLEAR))
    for message_id in stale_ids:
        batch.stale += await stores.mail_index.run_short_read(entries.list_with_moves, message_id)
    await _add_entries(stores, batch, [*(entry.id for entry in batch.stale), *batch_ids])
    return batch


async def _find_stale_ids(tx: Transaction, entry_ids: list[str]) -> list[str]:
    """Return the messages among `entry_ids` that were retracted or deleted."""
    message_ids = [entry_id for entry_id in entry_ids if not split_entry_id(entry_id)[1]]
    messages_by_id = await messages.load_messages(tx, message_ids)
    return [
        message_id
        for message_id in message_ids
        if not isinstance(message := messages_by_id.get(message_id), Message) or message.retracted
    ]


async def _add_entries(stores: Stores, batch: IndexBatch, entry_ids: list[str]) -> None:
    """Add the entries and their terms to `batch`. A stale entry keeps its ordinal."""
    loaded = await stores.graph.run_read(mail_log.load_entries, entry_ids)
    audiences = await stores.graph.run_read(mail_log.load_audiences, loaded)
    parent_ids = {parent_id for entry in loaded if (parent_id := _get_parent_id(entry))}
    parent_ids |= {entry.move.task_id for entry in loaded if entry.move}
    parents = await stores.mail_index.run_read(entries.load_by_id, parent_ids)
    ordinals = {entry.id: entry.ordinal for entry in batch.stale}
    entry_count = batch.state.entry_count
    for entry in loaded:
        if entry.id not in ordinals:
            ordinals[entry.id] = entry_count
            entry_count += 1
        conversation_term = _build_conversation_term(entry, parents)
        parents[entry.id] = IndexedEntry(ordinals[entry.id], entry.id, conversation_term)
        batch.added.append(parents[entry.id])
        agent_terms = _list_agent_terms(entry, audiences.get(entry.id, []))
        # A member that claims a role's Task was not its recipient when the Task was indexed.
        if entry.move and entry.message.to != entry.assignee and entry.move.task_id in parents:
            batch.new_postings.add_terms(parents[entry.move.task_id].ordinal, set(agent_terms))
        terms = {
            conversation_term,
            build_filter_term("kind", entry.kind),
            *agent_terms,
            *search.extract_terms(entry.searchable_text),
        }
        batch.new_postings.add_terms(ordinals[entry.id], terms)
        await asyncio.sleep(0)  # so that a wake waits for one entry, not for the batch
    batch.state = replace(batch.state, entry_count=entry_count)


def _get_parent_id(entry: MailLogEntry) -> str | None:
    """Return the message that `entry` answers, or the Task of which it is a copy."""
    previous_task_ids = entry.message.previous_task_ids
    return previous_task_ids[-1] if previous_task_ids else entry.message.in_reply_to


def _build_conversation_term(entry: MailLogEntry, parents: dict[str, IndexedEntry]) -> str:
    """A conversation is named by its thread, or else by the first message of its reply chain."""
    parent_id = _get_parent_id(entry)
    if not entry.thread and parent_id in parents:
        return parents[parent_id].conversation_term
    return build_filter_term("conversation", entry.thread or parent_id or entry.message.message_id)


def _list_agent_terms(entry: MailLogEntry, audience: list[str]) -> list[str]:
    sender = entry.message.sender or ""
    others = [entry.message.to, *audience]
    if entry.move:
        others = [entry.assignee or entry.message.to, entry.move.actor, *audience]
    return [
        *(build_agent_term(agent) for agent in (sender, *others) if agent),
        *(build_agent_term(sender, agent) for agent in others if agent),
    ]


@lru_cache(maxsize=4_096)
def build_agent_term(*agents: str) -> str:
    """Return the term of one agent's entries, or of those between two agents."""
    return build_filter_term("agent", *sorted(set(agents)))
