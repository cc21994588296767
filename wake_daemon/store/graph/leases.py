"""The rows of `WakeLeases`. They are outside `Nodes`, so a renewal writes no node and no log row.

A move does not update them, since Neo's moves could not. A due row is checked against its Task.
"""

from collections.abc import Collection

from wake_daemon.core.leases import Lease
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph.schema import TASK_STATE

_COLUMNS = ", ".join(Lease._fields)


async def load_leases(tx: Transaction, task_ids: Collection[str]) -> dict[str, Lease]:
    query = f"SELECT {_COLUMNS} FROM WakeLeases WHERE task_id IN ?"
    return {row[0]: Lease._make(row) for row in await tx.run_query(query, list(task_ids))}


async def get_lease(tx: Transaction, task_id: str) -> Lease | None:
    return (await load_leases(tx, [task_id])).get(task_id)


async def list_due_ids(tx: Transaction, now: float, limit: int) -> list[str]:
    query = "SELECT task_id FROM WakeLeases WHERE expires_at <= ? ORDER BY expires_at LIMIT ?"
    return await tx.fetch_column(query, now, limit)


async def list_holders(tx: Transaction) -> list[str]:
    """The row of a Task that has ended stays until it is due, and does not count."""
    query = f"""SELECT DISTINCT assignee FROM WakeLeases WHERE expires_at IS NOT NULL
        AND (SELECT {TASK_STATE} FROM Nodes WHERE id = task_id) = 'Working'"""
    return await tx.fetch_column(query)


async def save_lease(tx: Transaction, lease: Lease) -> None:
    await tx.run_query(
        f"""INSERT INTO WakeLeases ({_COLUMNS}) VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (task_id)
        DO UPDATE SET assignee = ?2, seconds = ?3, expires_at = ?4, expiry_count = ?5""",
        *lease,
    )


async def delete_lease(tx: Transaction, task_id: str) -> None:
    await tx.run_query("DELETE FROM WakeLeases WHERE task_id = ?", task_id)
