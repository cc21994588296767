"""The outbox of messages to mark read, since the ledger and the graph share no transaction."""

from collections.abc import Sequence
from typing import NamedTuple

from wake_daemon.store.db import Transaction


class ReadMark(NamedTuple):
    agent: str
    message_id: str


async def add_marks(tx: Transaction, marks: Sequence[ReadMark]) -> None:
    await tx.run_for_each(
        "INSERT INTO read_marks (agent, message_id) VALUES (?, ?) ON CONFLICT DO NOTHING", marks
    )


async def list_marks(tx: Transaction, limit: int) -> list[ReadMark]:
    rows = await tx.run_query("SELECT agent, message_id FROM read_marks LIMIT ?", limit)
    return list(map(ReadMark._make, rows))


async def find_marks(tx: Transaction, agents: Sequence[str]) -> set[ReadMark]:
    rows = await tx.run_query("SELECT agent, message_id FROM read_marks WHERE agent IN ?", agents)
    return set(map(ReadMark._make, rows))


async def delete_marks(tx: Transaction, marks: Sequence[ReadMark]) -> None:
    await tx.run_for_each("DELETE FROM read_marks WHERE agent = ? AND message_id = ?", marks)
