"""Graph queries for `why` and `status`. Each is an index seek."""

from wake_daemon.core.evaluator import MAIL_EDGES, LogRow
from wake_daemon.core.mail import WAKING_SCOPES
from wake_daemon.core.names import BROADCAST, MAX_LISTED_MATCHES, is_role
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph.schema import IS_MOVE, LOGS_SUBSCRIPTION

_SELECT_TYPED_ROWS = (
    "SELECT log_id, entity_id, entity_type, event_id, '', event_payload FROM GraphLog"
)


async def list_recipients(tx: Transaction, message_id: str) -> list[str]:
    edges = await tx.run_query("SELECT type, target FROM Edges WHERE source = ?", message_id)
    targets = {target for kind, target in edges if kind in MAIL_EDGES}
    return sorted(target for target in targets if target != BROADCAST and not is_role(target))


async def list_moves(tx: Transaction, task_id: str, limit: int) -> list[LogRow]:
    """Return the last `limit` state changes of a Task, oldest first."""
    rows = await tx.run_query(
        f"{_SELECT_TYPED_ROWS} WHERE {IS_MOVE} AND entity_id = ? ORDER BY log_id DESC LIMIT ?",
        task_id,
        limit,
    )
    return [LogRow(*row) for row in reversed(rows)]


async def get_subscription_version(tx: Transaction) -> object:
    """Return a value that changes with any subscription, even after a trim or a restore."""
    last_change = await tx.fetch_row(
        f"SELECT log_id, entity_id FROM GraphLog WHERE {LOGS_SUBSCRIPTION} ORDER BY 1 DESC LIMIT 1"
    )
    return await tx.fetch_value("SELECT min(log_id) FROM GraphLog"), *(last_change or ())


async def find_source_ids_by_prefix(tx: Transaction, prefix: str) -> list[str]:
    """Return the first sourceEventIds of Task moves and grants that start with `prefix`."""
    bounds, limit = (prefix.lower(), prefix.lower() + "~"), MAX_LISTED_MATCHES + 1
    move_ids = await tx.fetch_column(
        f"""SELECT event_id FROM GraphLog WHERE event_id >= ? AND event_id < ?
        ORDER BY event_id LIMIT {limit}""",
        *bounds,
    )
    grant_ids = await tx.fetch_column(
        f"""SELECT id FROM Edges WHERE id >= ? AND id < ? AND type IN {WAKING_SCOPES}
        ORDER BY id LIMIT {limit}""",
        *bounds,
    )
    return move_ids + grant_ids


async def find_row(tx: Transaction, source_id: str, head: int) -> LogRow | None:
    """Return a Task state change or an edge. Edges get the log id `head`: no index has theirs."""
    if move := await tx.fetch_row(f"{_SELECT_TYPED_ROWS} WHERE event_id = ?", source_id):
        return LogRow(*move)
    edge = await tx.fetch_row(
        "SELECT id, type, source, target, data FROM Edges WHERE id = ?", source_id
    )
    return LogRow(head, *edge) if edge else None
