"""Inserts many rows without blocking the event loop, on which SQLite's statements run."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from wake_daemon.store.db import Transaction

CHUNK_SIZE = 250


async def insert_in_chunks(tx: Transaction, sql: str, rows: Iterable[Sequence[object]]) -> None:
    """Run `sql`, in which `{values}` stands for the placeholders of the rows."""
    remaining_rows = iter(rows)
    while chunk := list(islice(remaining_rows, CHUNK_SIZE)):
        placeholders = f"({', '.join('?' * len(chunk[0]))})"
        if len(chunk) == CHUNK_SIZE:  # PostgreSQL is several times faster with one statement
            values = ", ".join([placeholders] * CHUNK_SIZE)
            await tx.run_query(sql.format(values=values), *chain.from_iterable(chunk))
        else:  # a statement for each row count would fill the statement cache
            await tx.run_for_each(sql.format(values=placeholders), chunk)
        await asyncio.sleep(0)
