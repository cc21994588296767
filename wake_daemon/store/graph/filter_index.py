"""Finds the messages that match several filters, with a skip scan of the index `wake_filters`.

Messages with the same recipient, state, tags and sender form a group: one range of the index,
ordered by time. A skip scan visits one entry of each group, so its cost depends on the number of
groups, and not on the number of messages.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wake_daemon.store.db import Transaction
from wake_daemon.store.graph.mail_queries import (
    MailQuery,
    Parameters,
    list_mailbox_states,
    list_tag_forms,
    match_page_bounds,
    match_tags,
)
from wake_daemon.store.graph.schema import (
    FILTER_COLUMNS,
    IS_MESSAGE,
    MAX_FILTER_KEY_LENGTH,
    MIN_SHARED_ADDRESS,
    SENT_AT,
    THREAD_KEY,
)


class _Scope(NamedTuple):
    """The part of the index to search. None matches every value."""

    recipient: str | None
    states: Sequence[int]
    sender: str | None
    min_recipient: str = ""


async def supports_query(tx: Transaction, query: MailQuery) -> bool:
    """Neo's graph and one in format 1 lack the index, and a truncated key is not unique."""
    key_length = max(len(key or "") for key in (query.owner, query.sender, query.thread))
    return key_length < MAX_FILTER_KEY_LENGTH and await tx.has_index("wake_filters")


async def find_direct_ids(tx: Transaction, query: MailQuery, entry_limit: int) -> list[str] | None:
    """Return the ids of all messages without a receipt that can be in the page of `query`.

    Return None if that needs `entry_limit` index entries or more.
    """
    scopes = []
    if query.box != "outbox":
        states = list_mailbox_states(query.status, query.archived)
        scopes.append(_Scope(query.owner, states, query.sender))
    if query.box != "inbox" and (query.sender or query.owner) == query.owner:
        states = list_mailbox_states(query.status, includes_archived=True)
        scopes.append(_Scope(None, states, query.owner))
    ids = []
    for scope in scopes:
        parameters = Parameters()
        select = _select_page(query, parameters)
        page_ids = await _select_from_groups(tx, query, scope, select, parameters, entry_limit)
        if page_ids is None:
            return None
        ids += page_ids
    return ids


async def find_shared_ids(tx: Transaction, query: MailQuery, entry_limit: int) -> list[str] | None:
    """Return the ids of all broadcasts and role mail that can match the filters of `query`.

    Return None if that needs `entry_limit` index entries or more.
    """
    states = list_mailbox_states("all", includes_archived=True)  # each receipt has its own state
    scope, parameters = _Scope(None, states, query.sender, MIN_SHARED_ADDRESS), Parameters()
    select = f"""SELECT id FROM groups g CROSS JOIN Nodes WHERE {_match_group(query, parameters)}
        LIMIT {parameters.bind_value(entry_limit)}"""
    ids = await _select_from_groups(tx, query, scope, select, parameters, entry_limit)
    return ids if ids is not None and len(ids) < entry_limit else None


def _select_page(query: MailQuery, parameters: Parameters) -> str:
    """Return SQL for the first messages of `groups`, up to the end of the page of `query`."""
    conditions = [
        _match_group(query, parameters),
        *match_tags(query.tags, parameters),
        *match_page_bounds(query, SENT_AT, "rowid", parameters),
    ]
    order = f"ORDER BY {SENT_AT} {query.sort_order}, rowid {query.sort_order}"
    depth = parameters.bind_value(query.limit + query.offset)

    def select_first(columns: str, groups_table: str, limit_per_group: str) -> str:
        return f"""SELECT {columns} FROM {groups_table} g CROSS JOIN Nodes WHERE id IN $lateral((
            SELECT id FROM Nodes n WHERE {" AND ".join(conditions)} {order} LIMIT {limit_per_group}
        )) {order} LIMIT {depth}"""

    # A group can contribute only if its first message is among the first `depth` of all groups.
    return select_first("id", f"({select_first('g.*', 'groups', '1')})", depth)


def _match_prefix(columns: Sequence[str]) -> str:
    """Return SQL for the messages that have the same `columns` as the group `g`."""
    return " AND ".join([IS_MESSAGE, *(f"{FILTER_COLUMNS[name]} = g.{name}" for name in columns)])


def _match_group(query: MailQuery, parameters: Parameters) -> str:
    """The thread is the last column of the index, since most threads are too short for a group."""
    condition = _match_prefix(list(FILTER_COLUMNS))
    if query.thread:
        condition += f" AND {THREAD_KEY} = {parameters.bind_value(query.thread)}"
    return condition


def _match_tags_key(tags: Sequence[str], parameters: Parameters) -> str:
    """Return SQL for the groups that can have `tags`. The key is a JSON array, as text."""
    conditions = ["tags IS NOT NULL"]
    for tag in tags:
        patterns = [parameters.bind_value(f'%"{form}"%') for form in list_tag_forms(tag)]
        conditions.append(f"({' OR '.join(f'tags LIKE {pattern}' for pattern in patterns)})")
    backslash = parameters.bind_value("\\")
    has_escape = f"replace(tags, {backslash}, '') <> tags"
    return f"{' AND '.join(conditions)} OR {has_escape} OR length(tags) = {MAX_FILTER_KEY_LENGTH}"


def _build_skip_scan(column: str, parent_table: str, minimum: str) -> str:
    """Return the table `{column}_scan`: each row of `parent_table` with each value of `column`.

    A NULL follows the last value for each parent row.
    """
    column_names, key = list(FILTER_COLUMNS), FILTER_COLUMNS[column]
    prefix = column_names[: column_names.index(column)]

    def select_next(comparison: str) -> str:
        seek = f"""(SELECT {key} FROM Nodes WHERE {_match_prefix(prefix)} AND {key} {comparison}
            ORDER BY {key} LIMIT 1) AS {column}"""
        return f"SELECT {', '.join([*prefix, seek])}"

    return f"""{column}_scan AS ({select_next(f">= {minimum}")} FROM {parent_table} g UNION ALL
        {select_next(f"> g.{column}")} FROM {column}_scan g WHERE g.{column} IS NOT NULL)"""


async def _select_from_groups(
    tx: Transaction,
    query: MailQuery,
    scope: _Scope,
    select: str,
    parameters: Parameters,
    entry_limit: int,
) -> list[str] | None:
    """Run `select` on the table `groups`. Return None if a skip scan reaches `entry_limit`."""
    bind_value = parameters.bind_value
    fixed_values = {"recipient": scope.recipient, "sender": scope.sender}
    minimums = {"recipient": f"'{scope.min_recipient}'", "state": "0", "tags": "''", "sender": "''"}
    conditions = {
        "state": f"state IN {bind_value(list(scope.states))}",
        "tags": _match_tags_key(query.tags, parameters),
    }
    limit = bind_value(entry_limit)
    tables, prefixes, is_complete = [], "(SELECT 1 AS seed)", "1 = 1"
    for column in FILTER_COLUMNS:  # each iteration extends `prefixes` by one column
        if value := fixed_values.get(column):
            prefixes = f"(SELECT *, {bind_value(value)} AS {column} FROM {prefixes} g)"
            continue
        tables += [
            _build_skip_scan(column, prefixes, minimums[column]),
            f"{column}_values AS MATERIALIZED (SELECT * FROM {column}_scan LIMIT {limit})",
        ]
        is_complete += f" AND (SELECT count(*) FROM {column}_values) < {limit}"
        condition = conditions.get(column, f"{column} IS NOT NULL")
        prefixes = f"(SELECT * FROM {column}_values WHERE ({condition}) AND {is_complete})"
    ids = await tx.fetch_column(
        f"""WITH RECURSIVE {", ".join(tables)}, groups AS MATERIALIZED (SELECT * FROM {prefixes} g)
        SELECT id FROM ({select}) AS matches UNION ALL SELECT NULL WHERE NOT ({is_complete})""",
        *parameters,
    )
    return None if None in ids else ids
