"""Reads GraphLog in bounded pages, and deletes its oldest rows."""

from collections.abc import Sequence
from itertools import starmap

from wake_daemon.core.evaluator import MAIL_EDGES, LogPage, LogRow
from wake_daemon.core.events import PULSE, TASK
from wake_daemon.core.log_position import LogPosition, LogSummary
from wake_daemon.core.mail import WAKING_SCOPES, Message
from wake_daemon.core.names import BROADCAST
from wake_daemon.core.subscriptions import SubscriptionIndex
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, messages
from wake_daemon.store.graph.schema import ACTOR, IS_MOVE, LOGS_SUBSCRIPTION

_FINGERPRINT = "entity_type || ' ' || entity_id || ' ' || coalesce(event_id, '')"
_SELECT_PAGE = f"""SELECT l.log_id, l.entity_id, coalesce(e.type, l.entity_type),
        coalesce(e.source, l.event_id), e.target,
        CASE e.type WHEN 'DELIVERED_TO' THEN e.data
            WHEN 'SENT_TO' THEN (SELECT {messages.HEADERS} FROM Nodes WHERE id = e.source)
            ELSE l.event_payload END
    FROM GraphLog l LEFT JOIN Edges e ON l.entity_type = 'edges' AND e.id = l.entity_id
    WHERE l.log_id > ?1 AND l.log_id <= ?2
    AND (e.type IN {(*MAIL_EDGES, *WAKING_SCOPES)} OR l.entity_type IN {(TASK, PULSE)})"""


async def summarize_log(tx: Transaction, log_id: int = 0) -> LogSummary:
    # With min() and max(), a plan that PostgreSQL made for an empty log would read every row.
    last = "ORDER BY log_id DESC LIMIT 1"
    fingerprint, first, head, head_fingerprint, has_subscription_change = await tx.fetch_row(
        f"""SELECT (SELECT {_FINGERPRINT} FROM GraphLog WHERE log_id = ?1),
            (SELECT log_id FROM GraphLog WHERE log_id > 0 ORDER BY log_id LIMIT 1),
            (SELECT log_id FROM GraphLog {last}), (SELECT {_FINGERPRINT} FROM GraphLog {last}),
            EXISTS (SELECT 1 FROM GraphLog WHERE {LOGS_SUBSCRIPTION} AND log_id > ?1)""",
        log_id,
    )
    if head is None:
        head = await tx.get_last_id("GraphLog")
    return LogSummary(
        fingerprint, first or head + 1, head, head_fingerprint or "", bool(has_subscription_change)
    )


async def find_position(tx: Transaction, max_log_id: int) -> LogPosition | None:
    row = await tx.fetch_row(
        f"""SELECT log_id, {_FINGERPRINT} FROM GraphLog WHERE log_id <= ?
        ORDER BY log_id DESC LIMIT 1""",
        max_log_id,
    )
    return LogPosition(*row) if row else None


async def find_page_end(tx: Transaction, after: int, size: int, summary: LogSummary) -> LogPosition:
    """Return the position of the last of the `size` rows that follow `after`, or of the head."""
    row = summary.head > after + size and await tx.fetch_row(
        f"""SELECT log_id, {_FINGERPRINT} FROM GraphLog WHERE log_id = (SELECT max(log_id) FROM
            (SELECT log_id FROM GraphLog WHERE log_id > ? ORDER BY log_id LIMIT ?) AS page)""",
        after,
        size,
    )
    return LogPosition(*row) if row else LogPosition(summary.head, summary.head_fingerprint)


async def load_page(tx: Transaction, after: int, end: int, index: SubscriptionIndex) -> LogPage:
    """Return the rows in (`after`, `end`] that can match a subscription in `index`."""
    owners = index.by_owner
    if len(owners) == 1:  # as in a resync: filter by owner in the database
        query = f"{_SELECT_PAGE} AND (e.id IS NULL OR e.source = ?3 OR e.target IN (?3, 'AGENT:*'))"
        stored_rows = await tx.run_query(f"{query} ORDER BY l.log_id", after, end, *owners)
    else:
        stored_rows = await tx.run_query(f"{_SELECT_PAGE} ORDER BY l.log_id", after, end)
    rows = [
        row
        for row in starmap(LogRow, stored_rows)
        if row.kind not in MAIL_EDGES or row.target in owners or row.target == BROADCAST
    ]
    mail = messages.parse_messages(
        (row.source, row.data) for row in rows if row.kind == "SENT_TO" and row.data
    )
    receipt_ids = {row.source for row in rows if row.kind == "DELIVERED_TO"}
    mail |= await messages.load_messages(tx, receipt_ids - mail.keys())
    broadcasts = [row.source for row in rows if row.target == BROADCAST]
    audiences = {}
    if broadcasts and (
        ids_without_receipts := await messages.filter_without_receipts(tx, broadcasts)
    ):
        all_agents = await agents.list_agents(tx)
        for message_id in ids_without_receipts:
            if isinstance(message := mail.get(message_id), Message):
                audiences[message_id] = [
                    agent.id
                    for agent in all_agents
                    if agent.id != message.sender
                    and str(agent.created_at or "") <= (message.sent_at or "~")
                ]
    return LogPage(rows, mail, audiences)


async def load_subscription_changes(tx: Transaction, after: int) -> dict[str, tuple[int, int]]:
    """Return the first and last log id above `after` for each changed subscription."""
    changes: dict[str, tuple[int, int]] = {}
    for log_id, subscription_id in await tx.run_query(
        f"""SELECT log_id, entity_id FROM GraphLog WHERE {LOGS_SUBSCRIPTION} AND log_id > ?
        ORDER BY log_id""",
        after,
    ):
        changes[subscription_id] = changes.get(subscription_id, (log_id,))[0], log_id
    return changes


async def load_grants_up_to(tx: Transaction, grantees: Sequence[str], log_id: int) -> list[LogRow]:
    """Return the existing grants to `grantees` that have no log row above `log_id`."""
    query = f"""SELECT 0, id, type, source, target, '' FROM Edges
        WHERE source IN ? AND type IN {WAKING_SCOPES}"""
    grants = list(starmap(LogRow, await tx.run_query(query, list(grantees))))
    query = "SELECT entity_id FROM GraphLog WHERE log_id > ? AND entity_id IN ?"
    later_ids = (
        await tx.fetch_column(query, log_id, [each.entity_id for each in grants]) if grants else []
    )
    return [grant for grant in grants if grant.entity_id not in later_ids]


async def find_oldest_recent_move(tx: Transaction, since: str) -> int:
    """Return the lowest log id among each agent's last Task move after `since`, or 0."""
    return (
        await tx.fetch_value(
            f"""SELECT min(log_id) FROM GraphLog WHERE $field(event_payload, lastModifiedAt) > ?
        AND log_id IN (SELECT max(log_id) FROM GraphLog WHERE {IS_MOVE} GROUP BY {ACTOR})""",
            since,
        )
        or 0
    )


async def trim_log(tx: Transaction, end_id: int, limit: int) -> int:
    """Delete up to `limit` of the oldest rows below `end_id`, and return the row count."""
    return len(
        await tx.run_query(
            """DELETE FROM GraphLog WHERE log_id IN
            (SELECT log_id FROM GraphLog WHERE log_id < ? ORDER BY log_id LIMIT ?) RETURNING 1""",
            end_id,
            limit,
        )
    )
