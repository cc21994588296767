"""Reads the team's mail for the operator. Nothing is marked read."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from msgspec import Struct

from wake_daemon.core import limits, names
from wake_daemon.core.errors import NotFound, Refused, StoreReplaced, Unavailable, parse_choice
from wake_daemon.core.mail_log import ENTRY_KINDS, MailLogEntry, MailLogPage
from wake_daemon.core.search import contains_words, list_term_prefixes, parse_search
from wake_daemon.services.mail_indexing import build_agent_term, update_index
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, mail_log, messages
from wake_daemon.store.mail_index import entries, postings
from wake_daemon.store.stores import Stores
from wake_daemon.system.notifier import ChangeNotifier

START = "start"  # the `after` argument that precedes every entry
MAX_PAGE_CHARACTERS = limits.MAX_BODY_LENGTH
MAX_ID_MATCHES = 500
MAX_FOLLOW_INTERVAL_SECONDS = 60.0
# Without `MESSAGE:`, a shorter prefix is more often a number or a word such as `face`.
_ID_PREFIX = re.compile(r"message:\S{4,}|[0-9a-f][0-9a-f-]{5,35}")


class MailLogFilter(Struct):
    agents: list[str]  # none, one, or a pair
    words: list[str]
    kind: str | None
    conversation: str | None  # the id of one of its messages


def parse_filter(
    agent: str | None,
    peer: str | None,
    search: str | None,
    kind: str | None,
    conversation: str | None,
) -> MailLogFilter:
    return MailLogFilter(
        [names.normalize_address(name) for name in (agent, peer) if name],
        parse_search(search or ""),
        parse_choice("kind", kind, ENTRY_KINDS) if kind else None,
        conversation or None,
    )


async def read_page(
    stores: Stores, log_filter: MailLogFilter, limit: int, before: str | None, after: str | None
) -> MailLogPage:
    limits.validate_range("limit (the page size)", limit, 1, limits.MAX_PAGE_SIZE)
    if before and after:
        raise Refused(f"pass only one of before and after, got {before!r:.64} and {after!r:.64}")
    if log_filter.conversation:
        await stores.graph.run_short_read(messages.resolve_message_id, log_filter.conversation)
    page = None
    if await stores.graph.run_short_read(mail_log.has_messages):
        if not stores.settings.is_clustered:  # a wrong --state-dir must not get a second index
            await stores.verify_binding()
        await stores.upgrade_graph()
    else:  # so that no store is created
        page = MailLogPage([], False, None, START)
    while page is None:  # another process can start a rebuild between the update and the read
        await update_index(stores)
        page = await stores.mail_index.run_read(
            _read_indexed_page, stores, log_filter, limit, before, after
        )
    if not page.entries and not before and not after:  # a removed agent's mail stays readable
        await stores.graph.run_short_read(
            agents.require_agents, *log_filter.agents, allow_removed=True
        )
    return page


async def _read_indexed_page(
    tx: Transaction,
    stores: Stores,
    log_filter: MailLogFilter,
    limit: int,
    before: str | None,
    after: str | None,
) -> MailLogPage | None:
    state = await entries.get_state(tx)
    if state.phase is not entries.IndexPhase.FOLLOW_LOG:
        return None
    if after:
        start = 0 if after == START else (await _resolve_entry(tx, stores, after)).ordinal + 1
        ordinals = range(start, state.entry_count)
    else:
        end = (await _resolve_entry(tx, stores, before)).ordinal if before else state.entry_count
        ordinals = range(end)[::-1]
    found: list[MailLogEntry] = []
    character_count, has_more = 0, False
    async with aclosing(_iterate_matches(tx, stores, log_filter, ordinals, limit + 1)) as matches:
        async for entry in matches:
            character_count += len(entry.searchable_text)
            if len(found) == limit or (found and character_count > MAX_PAGE_CHARACTERS):
                has_more = True
                break
            found.append(entry)
    if not after:
        found.reverse()
    next_before = found[0].id if has_more and not after else None
    if found and (before or (after and has_more)):
        return MailLogPage(found, has_more, next_before, found[-1].id)
    # The end of the whole log, so that a poll with a filter does not examine any entry twice.
    return MailLogPage(found, has_more, next_before, await entries.get_last_id(tx) or START)


async def _resolve_entry(tx: Transaction, stores: Stores, given_id: str) -> entries.IndexedEntry:
    entry_id = names.normalize_message_id(given_id)
    if not (indexed := await entries.load_by_id(tx, [entry_id])):
        entry_id = await stores.graph.run_short_read(messages.resolve_message_id, given_id)
        indexed = await entries.load_by_id(tx, [entry_id])
    if entry_id not in indexed:
        raise NotFound(f"no such message or Task: {entry_id}")
    return indexed[entry_id]


async def _iterate_matches(
    tx: Transaction, stores: Stores, log_filter: MailLogFilter, ordinals: range, batch_size: int
) -> AsyncGenerator[MailLogEntry, None]:
    """Yield the matching entries in the order of `ordinals`. Their text comes from the graph."""
    filter_terms = await _list_filter_terms(tx, stores, log_filter)
    id_matches = await _find_id_matches(tx, log_filter.words, filter_terms)
    prefixes = list_term_prefixes(log_filter.words) + filter_terms
    is_last_batch = False
    while not is_last_batch:
        candidates = await postings.find_ordinals(tx, prefixes, ordinals, batch_size)
        is_last_batch = len(candidates) < batch_size
        examined_count = len(ordinals) if is_last_batch else ordinals.index(candidates[-1]) + 1
        examined, ordinals = ordinals[:examined_count], ordinals[examined_count:]
        candidates += filter(examined.__contains__, id_matches.values())
        ids = await entries.list_ids(tx, sorted(set(candidates), key=examined.index))
        while ids:
            loaded_ids = await stores.graph.run_read(mail_log.limit_batch, ids)
            for entry in await stores.graph.run_read(mail_log.load_entries, loaded_ids):
                text = entry.searchable_text
                if entry.id in id_matches or contains_words(text, log_filter.words):
                    yield entry
            del ids[: len(loaded_ids)]
        batch_size = min(2 * batch_size, limits.MAX_PAGE_SIZE)


async def _list_filter_terms(
    tx: Transaction, stores: Stores, log_filter: MailLogFilter
) -> list[str]:
    terms = []
    if log_filter.conversation:
        terms.append((await _resolve_entry(tx, stores, log_filter.conversation)).conversation_term)
    if log_filter.agents:
        terms.append(build_agent_term(*log_filter.agents))
    if log_filter.kind:
        terms.append(postings.build_filter_term("kind", log_filter.kind))
    return terms


async def _find_id_matches(
    tx: Transaction, words: list[str], filter_terms: list[str]
) -> dict[str, int]:
    """If `words` is one id prefix, return the ordinals of the entries that it names, by id."""
    if len(words) != 1 or not _ID_PREFIX.fullmatch(words[0]):
        return {}
    prefix = names.MESSAGE_PREFIX + names.strip_type_prefix(words[0], names.MESSAGE_PREFIX)
    return {
        entry.id: entry.ordinal
        for entry in await entries.find_by_id_prefix(tx, prefix, MAX_ID_MATCHES)
        if await postings.find_ordinals(
            tx, filter_terms, range(entry.ordinal, entry.ordinal + 1), 1
        )
    }


async def follow_entries(
    stores: Stores, log_filter: MailLogFilter, limit: int, after: str | None
) -> AsyncGenerator[MailLogEntry, None]:
    notifier, settings = ChangeNotifier(), stores.settings
    page = await read_page(stores, log_filter, limit, None, after)
    watcher = asyncio.create_task(_watch_graph(stores, notifier))
    last_time = ""
    try:
        while True:
            for entry in page.entries:
                last_time = max(last_time, entry.at or "")
                yield entry
            if not (after and page.more):
                await notifier.wait_for_change(MAX_FOLLOW_INTERVAL_SECONDS)
            after, page.entries = page.next_after, []
            try:
                page = await _read_next_page(stores, log_filter, after, last_time)
            except Unavailable:
                await asyncio.sleep(settings.poll)
                notifier.notify_waiter()
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])


async def _watch_graph(stores: Stores, notifier: ChangeNotifier) -> None:
    while True:
        with suppress(StoreReplaced):  # after a restore, watch the new file
            await stores.graph.watch_changes(
                notifier.notify_waiter, stores.settings.poll, stores.settings.file_events
            )
        await asyncio.sleep(stores.settings.poll)


async def _read_next_page(
    stores: Stores, log_filter: MailLogFilter, after: str, last_time: str
) -> MailLogPage:
    try:
        return await read_page(stores, log_filter, limits.MAX_PAGE_SIZE, None, after)
    except NotFound:  # a restore or a wipe has removed the entry `after`
        page = await read_page(stores, log_filter, limits.MAX_PAGE_SIZE, None, None)
        page.entries = [entry for entry in page.entries if (entry.at or "") > last_time]
        return page
