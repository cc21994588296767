"""The journal's rows in a period of time. The cost depends on the period, not on the history."""

from typing import Any, NamedTuple

from wake_daemon.core.reasons import ReasonCode
from wake_daemon.store.db import Transaction

MAX_COUNTED_ROWS = 50_000


class Decision(NamedTuple):
    route_id: str
    at: float
    kind: str
    reason: str  # as stored
    digest_id: str | None


class RouteWindow(NamedTuple):
    agent: str
    label: str
    previous: Decision | None  # the last one before the period
    is_active_at_end: bool  # it is held or claimed, or has a decision after the period


class AgentCounts(NamedTuple):
    agent: str
    wake_count: int
    failed_turn_count: int


async def find_first_id(tx: Transaction, at: float) -> int:
    """Return the id from which the rows are not older than `at`.

    Rows are appended in order of time, so a binary search replaces an index that every wake
    would have to update.
    """
    low, last_id = await tx.fetch_row(
        "SELECT (SELECT min(id) FROM journal), (SELECT max(id) FROM journal)"
    )
    low, high = low or 0, (last_id or -1) + 1
    while low < high:
        middle = (low + high) // 2
        query = "SELECT at FROM journal WHERE id >= ? ORDER BY id LIMIT 1"
        if await tx.fetch_value(query, middle) < at:
            low = middle + 1
        else:
            high = middle
    return int(low)


async def count_wakes(tx: Transaction, since: float) -> tuple[list[AgentCounts], bool]:
    """Return the counts since `since`, and whether rows past MAX_COUNTED_ROWS were left out.

    Every accepted attempt counts, so a wake that is repeated after a failed turn counts again.
    """
    first_id = await find_first_id(tx, since)
    last_id = await tx.fetch_value("SELECT max(id) FROM journal") or 0
    start_id = max(first_id, last_id - MAX_COUNTED_ROWS + 1)
    rows = await tx.run_query(
        f"""SELECT r.agent, CAST(sum(j.wake_count) AS INTEGER), CAST(sum(j.failed_count) AS INTEGER)
        FROM (SELECT route, count(*) FILTER (WHERE kind = 'sent') AS wake_count,
                count(*) FILTER (WHERE kind = 'failed') AS failed_count
            FROM journal WHERE id BETWEEN ? AND ? AND kind IN ('sent', 'failed')
            AND reason NOT LIKE '{ReasonCode.PIGGYBACKED}%' GROUP BY route) AS j
        JOIN routes r ON r.id = j.route GROUP BY r.agent""",
        start_id,
        last_id,
    )
    return [AgentCounts(*row) for row in rows], start_id > first_id


async def list_decisions(
    tx: Transaction, since: float, until: float, agent: str | None, limit: int
) -> list[Decision]:
    """Return the last `limit` decisions from `since` to `until`, oldest first."""
    columns = "route, at, kind, reason, digest, id"
    rows: list[Any] = []
    if agent:
        for route_id in await tx.fetch_column("SELECT id FROM routes WHERE agent = ?", agent):
            rows += await tx.run_query(
                f"""SELECT {columns} FROM journal WHERE route = ? AND at >= ? AND at < ?
                ORDER BY at DESC, id DESC LIMIT {limit:d}""",
                route_id,
                since,
                until,
            )
    else:
        rows += await tx.run_query(
            f"""SELECT {columns} FROM journal WHERE id >= ? AND id < ? AND route IS NOT NULL
            ORDER BY id DESC LIMIT {limit:d}""",
            await find_first_id(tx, since),
            await find_first_id(tx, until),
        )
    rows.sort(key=lambda row: row[-1])
    return [Decision(*row[:-1]) for row in rows[-limit:]]


async def load_route_windows(
    tx: Transaction, since: float, until: float, agent: str | None
) -> dict[str, RouteWindow]:
    """Return the state of each route, or those of `agent`, at both ends of the period."""
    routes = await tx.run_query(
        """SELECT id, agent, label,
            (SELECT id FROM journal WHERE route = r.id AND at < ?1
                ORDER BY at DESC, id DESC LIMIT 1),
            held_since IS NOT NULL OR claim_token IS NOT NULL
                OR (SELECT at FROM journal WHERE route = r.id ORDER BY at DESC LIMIT 1) >= ?2
        FROM routes r WHERE ?3 IN ('', agent)""",
        since,
        until,
        agent or "",
    )
    previous_rows = await tx.run_query(
        "SELECT route, at, kind, reason, digest FROM journal WHERE id IN ?",
        [previous_id for _, _, _, previous_id, _ in routes if previous_id],
    )
    previous = {each.route_id: each for each in map(Decision._make, previous_rows)}
    return {
        route_id: RouteWindow(owner, label, previous.get(route_id), bool(is_active))
        for route_id, owner, label, _, is_active in routes
    }
