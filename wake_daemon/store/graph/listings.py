"""Mail listings. Each merges a few index ranges, so its cost is independent of mailbox size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from wake_daemon.core import limits, mail
from wake_daemon.core.errors import Refused, Unauthorized
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, filter_index, messages, permissions
from wake_daemon.store.graph.mail_queries import (
    STATUSES,
    MailKey,
    MailQuery,
    Parameters,
    list_mailbox_states,
    list_tag_forms,
    match_page_bounds,
    match_tags,
)
from wake_daemon.store.graph.schema import (
    IS_MESSAGE,
    SENT_AT,
    select_mailbox_state,
    select_property,
    select_read_flag,
)

SCAN_GROWTH_FACTOR = 4
MAX_THREAD_IDS = 2_000  # `filter_index` has no range for a thread, so a shorter one is read whole
# A long skip scan costs more than reading past a burst of other mail, so it follows a deep scan.
MIN_ENTRY_LIMIT, MAX_ENTRY_LIMIT, DEEP_SCAN_DEPTH = 200, 50_000, 3_000
MESSAGES, RECEIPTS = "Nodes n", "Edges e"
# Unindexed copies of the candidate messages, so that the planner cannot scan a mailbox index.
_CANDIDATE_TABLES = {
    MESSAGES: """candidate_Nodes AS MATERIALIZED (SELECT rowid AS rowid, id,
        $without(data, properties.bodyText) AS data FROM Nodes WHERE id IN {ids})""",
    RECEIPTS: """candidate_Edges AS MATERIALIZED (SELECT rowid AS rowid, source, target, type, data
        FROM Edges WHERE type = 'DELIVERED_TO' AND source IN {ids} AND target = ?1)""",
}


class IndexRange(NamedTuple):
    """A range of an index, ordered by time. The mailbox owner is the parameter ?1."""

    table: str
    where: str
    time: str
    rowid: str


def _list_index_ranges(query: MailQuery) -> list[IndexRange]:
    ranges = []
    if query.box != "outbox":
        for state in list_mailbox_states(query.status, query.archived):
            direct = f"""{IS_MESSAGE} AND {select_property("to")} = ?1
                AND {select_mailbox_state()} = {state}"""
            receipt = f"""e.type = 'DELIVERED_TO' AND e.target = ?1
                AND {select_mailbox_state("e.")} = {state}"""
            ranges += [
                IndexRange(MESSAGES, direct, SENT_AT, "n.rowid"),
                IndexRange(RECEIPTS, receipt, select_property("deliveredAt", "e."), "e.rowid"),
            ]
    if query.box != "inbox":  # the outbox ignores the recipient's `archivedAt`
        for read_flag in STATUSES[query.status]:
            sent = f"""{IS_MESSAGE} AND {select_property("from")} = ?1
                AND {select_read_flag()} = {read_flag}"""
            ranges.append(IndexRange(MESSAGES, sent, SENT_AT, "n.rowid"))
    return ranges


async def find_mail(tx: Transaction, query: MailQuery) -> list[MailKey]:
    """Return the keys of one page of `query`.

    A query with filters scans the mailbox to a growing depth, until the page is full or a shorter
    list of candidates is known. One rare filter supplies that list, or else `filter_index` does.
    """
    if not (query.tags or query.sender or query.thread):
        return await _merge_ranges(tx, query, {})
    scan_depth = SCAN_GROWTH_FACTOR * (query.limit + query.offset)
    tried_entry_limit = 0  # of the latest search of `filter_index`
    candidates: dict[str, list[str]] = {}  # its results, by the table whose scan they replace
    while boundaries := await _find_scan_boundaries(tx, query, scan_depth, candidates):
        if (ids := await _find_rare_filter_ids(tx, query, scan_depth)) is not None:
            return await _merge_ranges(tx, query, {MESSAGES: ids, RECEIPTS: ids} | candidates)
        page = await _merge_ranges(tx, query, candidates, since=max(boundaries.values()))
        if len(page) == query.limit:
            return page
        is_page_sparse = len(page) * SCAN_GROWTH_FACTOR < query.limit  # so the next scan fails too
        entry_limit = MAX_ENTRY_LIMIT if scan_depth >= DEEP_SCAN_DEPTH else MIN_ENTRY_LIMIT
        if is_page_sparse and entry_limit != tried_entry_limit:
            tried_entry_limit = entry_limit
            for table in boundaries:
                if (ids := await _find_candidates(tx, query, table, entry_limit)) is not None:
                    candidates[table] = ids
        scan_depth *= SCAN_GROWTH_FACTOR
    return await _merge_ranges(tx, query, candidates)


async def _find_scan_boundaries(
    tx: Transaction, query: MailQuery, scan_depth: int, candidates: Mapping[str, list[str]]
) -> dict[str, str]:
    """Return the latest time at `scan_depth` of each table that has a longer range to scan."""
    if not (ranges := [each for each in _list_index_ranges(query) if each.table not in candidates]):
        return {}
    subqueries = [
        f"""(SELECT {index_range.time} FROM {index_range.table} WHERE {index_range.where}
        ORDER BY {index_range.time} DESC LIMIT 1 OFFSET ?2)"""
        for index_range in ranges
    ]
    times = await tx.fetch_row(f"SELECT {', '.join(subqueries)}", query.owner, scan_depth)
    boundaries: dict[str, str] = {}
    for index_range, time in zip(ranges, times, strict=True):
        if isinstance(time, str) and time > boundaries.get(index_range.table, ""):
            boundaries[index_range.table] = time
    return boundaries


async def _find_rare_filter_ids(tx: Transaction, query: MailQuery, limit: int) -> list[str] | None:
    """Return the ids that match one filter of `query`, if any matches fewer than `limit`."""
    filters: list[tuple[str, str, object]] = []
    for tag in query.tags:
        if len(tag_forms := list_tag_forms(tag)) > 1:
            filters.append(("source", "Edges WHERE target IN ?", tag_forms))
        else:
            filters.append(("source", "Edges WHERE target = ?", tag))
    if query.sender:
        sent = f"{IS_MESSAGE} AND {select_property('from')} = ?"
        filters.append(("id", f"Nodes WHERE {sent}", query.sender))
    if query.thread:
        filters.append(("id", f"Nodes WHERE {select_property('partOfThread')} = ?", query.thread))
    for column, from_clause, value in filters:
        count_query = f"SELECT count(*) FROM (SELECT 1 FROM {from_clause} LIMIT ?) AS limited"
        if await tx.fetch_value(count_query, value, limit) < limit:
            return await tx.fetch_column(f"SELECT {column} FROM {from_clause}", value)
    return None


async def _find_candidates(
    tx: Transaction, query: MailQuery, table: str, entry_limit: int
) -> list[str] | None:
    """Return ids that include the page's messages from `table`, or None if that takes too long."""
    thread_query = replace(query, tags=(), sender=None)
    if (ids := await _find_rare_filter_ids(tx, thread_query, MAX_THREAD_IDS)) is not None:
        return ids
    if not await filter_index.supports_query(tx, query):
        return None
    if table == MESSAGES:
        return await filter_index.find_direct_ids(tx, query, entry_limit)
    ids = await filter_index.find_shared_ids(tx, query, entry_limit)
    if ids is None or len(ids) <= query.limit * SCAN_GROWTH_FACTOR or query.status == "all":
        return ids
    # No index has both a message's properties and a receipt's state, so intersect the two.
    receipt_ids = await tx.fetch_column(
        f"""SELECT source FROM Edges WHERE type = 'DELIVERED_TO' AND target = ?
        AND {select_mailbox_state()} IN ? LIMIT ?""",
        query.owner,
        list_mailbox_states(query.status, query.archived),
        entry_limit,
    )
    return list(set(ids) & set(receipt_ids)) if len(receipt_ids) < entry_limit else ids


async def _merge_ranges(
    tx: Transaction, query: MailQuery, candidates: Mapping[str, list[str]], since: str = ""
) -> list[MailKey]:
    """Return the page among the messages sent at or after `since`.

    Of a table in `candidates`, only those ids are read.
    """
    parameters = Parameters([query.owner])
    bind_value = parameters.bind_value
    filter_conditions = match_tags(query.tags, parameters)
    for key, value in (("from", query.sender), ("partOfThread", query.thread)):
        if value:  # `|| ''` prevents the use of this key's index
            filter_conditions.append(f"{select_property(key, 'n.')} || '' = {bind_value(value)}")
    order, depth = query.sort_order, bind_value(query.limit + query.offset)
    candidate_tables = [
        _CANDIDATE_TABLES[table].format(ids=bind_value(ids)) for table, ids in candidates.items()
    ]
    subqueries = []
    for table, where, time, rowid in _list_index_ranges(query):
        conditions = [where, *filter_conditions, *match_page_bounds(query, time, rowid, parameters)]
        if since:
            conditions.append(f"{time} >= {bind_value(since)}")
        from_clause = f"candidate_{table}" if table in candidates else table
        if table == RECEIPTS:
            from_clause += " CROSS JOIN Nodes n"
            conditions.append("n.id = e.source")
        subqueries.append(
            f"""SELECT * FROM (SELECT n.id, {time} AS at, {rowid} AS sort_rowid
            FROM {from_clause} WHERE {" AND ".join(conditions)}
            ORDER BY {time} {order}, {rowid} {order} LIMIT {depth}) AS page"""
        )
    with_clause = f"WITH {', '.join(candidate_tables)}" if candidates else ""
    rows = await tx.run_query(
        f"""{with_clause} {" UNION ".join(subqueries)}
        ORDER BY at {order}, sort_rowid {order}, id {order}
        LIMIT {bind_value(query.limit)} OFFSET {bind_value(query.offset)}""",
        *parameters,
    )
    return list(map(MailKey._make, rows))


async def _get_mail_key(tx: Transaction, message_id: str, owner: str) -> MailKey:
    row = await tx.fetch_row(
        f"""SELECT {select_property("deliveredAt")}, rowid FROM Edges
        WHERE type = 'DELIVERED_TO' AND source = ? AND target = ?""",
        message_id,
        owner,
    ) or await tx.fetch_row(f"SELECT {SENT_AT}, rowid FROM Nodes WHERE id = ?", message_id)
    time, rowid = row
    if not isinstance(time, str):
        raise Refused(f"before must name a message with a send time, got {message_id}; use offset")
    return MailKey(message_id, time, rowid)


async def load_mail_page(
    tx: Transaction, reader: str, query: MailQuery, before: str | None = None
) -> mail.MailList:
    """Return one page of `query`, starting after the message `before` if that is given."""
    await agents.require_agents(tx, reader, query.owner)
    await agents.require_agents(tx, *filter(None, [query.sender]), allow_removed=True)
    if reader != query.owner and (
        query.box != "inbox"
        or "CAN_READ_INBOX_OF" not in await permissions.list_scopes(tx, reader, query.owner)
    ):
        raise Unauthorized(
            f"{reader} needs CAN_READ_INBOX_OF from {query.owner}, and sees only that inbox"
        )
    if before:
        before_id = await messages.resolve_message_id(tx, before, reader)
        query = replace(query, before=await _get_mail_key(tx, before_id, query.owner))
    matches = await find_mail(tx, replace(query, limit=query.limit + 1))
    ids = [key.message_id for key in matches[: query.limit]]
    result = await load_mail_views(tx, ids, query.owner)
    if len(matches) > query.limit:
        result.next_before = ids[-1]
    if query.include_bodies:
        await _add_bodies(tx, result)
    result.skipped = query.offset
    if query.offset and not matches:
        result.skipped = len(await find_mail(tx, replace(query, limit=query.offset, offset=0)))
    return result


async def load_mail_views(tx: Transaction, ids: Sequence[str], owner: str) -> mail.MailList:
    """Return the well-formed messages among `ids`, with `owner`'s flags and without bodies."""
    messages_by_id = await messages.load_messages(tx, ids)
    receipts = await messages.load_receipts(tx, ids, owner)
    return mail.MailList(
        mail.build_mail_view(message_id, message, receipts.get(message_id, message), body=False)
        for message_id in ids
        if isinstance(message := messages_by_id.get(message_id), mail.Message)
    )


async def _add_bodies(tx: Transaction, page: mail.MailList) -> None:
    """Load bodies one at a time, and end `page` before they exceed the size limit of one body."""
    character_count = 0
    for index, view in enumerate(page):
        view.body = (await messages.require_message(tx, view.message_id)).body_text or ""
        character_count += len(view.body)
        if index > 0 and character_count > limits.MAX_BODY_LENGTH:
            page.truncate(index)
            return


async def count_unread(tx: Transaction, agent_names: Sequence[str], limit: int) -> dict[str, int]:
    """Return unread counts by agent. Direct and broadcast mail each count up to `limit`."""
    return dict(
        await tx.run_query(
            f"""SELECT a.id,
                (SELECT count(*) FROM (SELECT 1 FROM Nodes WHERE {IS_MESSAGE}
                    AND {select_property("to")} = a.id || '' AND {select_mailbox_state()} = 0
                    LIMIT ?2) AS direct)
                + (SELECT count(*) FROM (SELECT 1 FROM Edges WHERE type = 'DELIVERED_TO'
                    AND target = a.id AND {select_mailbox_state()} = 0 LIMIT ?2) AS broadcast)
            FROM Nodes a WHERE a.id IN ?1""",
            list(agent_names),
            limit,
        )
    )
