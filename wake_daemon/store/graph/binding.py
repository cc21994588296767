"""The graph's copy of the binding, and the evidence that identifies a graph without one."""

from collections.abc import Sequence

from wake_daemon.core.binding import StoreBinding
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph.schema import IS_SUBSCRIPTION

MIGRATED_TEXT = (
    "was migrated to PostgreSQL; set db to that URL,"
    " or run `wake-daemon rebind` to use the SQLite files again"
)


async def get_binding(tx: Transaction) -> StoreBinding | None:
    if "wakebinding" not in await tx.list_columns():
        return None
    row = await tx.fetch_row(
        "SELECT graph_id, generation, graph_path, ledger_path FROM WakeBinding"
    )
    return StoreBinding(*row) if row else None


async def set_binding(tx: Transaction, binding: StoreBinding) -> None:
    await tx.run_query("DROP TRIGGER IF EXISTS wake_migrated")
    await tx.run_query("DELETE FROM WakeBinding")
    await tx.run_query(
        """INSERT INTO WakeBinding (graph_id, generation, graph_path, ledger_path)
        VALUES (?, ?, ?, ?)""",
        binding.graph_id,
        binding.generation,
        binding.graph_path,
        binding.ledger_path,
    )


async def mark_migrated(tx: Transaction) -> None:
    """Make every change of the graph fail, also in a process that has it open already."""
    await tx.run_query(
        f"""CREATE TRIGGER wake_migrated BEFORE INSERT ON GraphLog
        BEGIN SELECT RAISE(ABORT, '{MIGRATED_TEXT}'); END"""
    )


async def is_migrated(tx: Transaction) -> bool:
    return bool(await tx.fetch_value("SELECT 1 FROM sqlite_schema WHERE name = 'wake_migrated'"))


async def has_format_1_ledger(tx: Transaction) -> bool:
    """Return whether a daemon served this graph in format 1, which did not record the ledger.

    Every daemon creates the trigger `wake_stand_in` when it starts.
    """
    return bool(
        "wakebinding" not in await tx.list_columns()
        and await tx.fetch_value("SELECT 1 FROM sqlite_schema WHERE name = 'wake_stand_in'")
        and await tx.fetch_value(f"SELECT 1 FROM Nodes WHERE {IS_SUBSCRIPTION} LIMIT 1")
    )


async def has_any_node(tx: Transaction, node_ids: Sequence[str]) -> bool:
    return bool(await tx.fetch_value("SELECT 1 FROM Nodes WHERE id IN ? LIMIT 1", list(node_ids)))
