"""Streams whole tables from SQLite to PostgreSQL, and verifies the copies."""

from collections.abc import Callable, Iterator
from typing import Any

import asyncpg

from wake_daemon.core.errors import Refused
from wake_daemon.store.db import Transaction, sqlite
from wake_daemon.store.db.postgres.connection import DISABLE_TIMEOUTS, Connection
from wake_daemon.store.db.snapshots import ProgressCallback
from wake_daemon.store.db.sqlite_driver import build_lenient_select

Row = dict[str, Any]
COPY_TIMEOUT_SECONDS = 86_400.0
_LOGGED_TABLES = ("nodes", "edges")
_TABLES_WITH_BODIES = ("nodes", "wakenotes", "wakeschedules")


async def copy_table(
    source: sqlite.Connection,
    target: Transaction,
    table: str,
    adapt: Callable[[str, Row], None],
    progress: ProgressCallback,
) -> int:
    """Copy `table`, preserving ids and order, and return the row count. `adapt` edits each row."""
    assert isinstance(target, Connection)
    columns = sorted((await target.list_columns())[table])  # includes `rowid` where order matters
    select = f"SELECT {', '.join(columns)} FROM {table}"
    source_select = build_lenient_select(select, len(columns))
    source_count, source_checksum = await source.fetch_value(f"SELECT count(*) FROM {table}"), 0

    def generate_rows() -> Iterator[tuple[Any, ...]]:
        nonlocal source_checksum
        for index, values in enumerate(source.raw.execute(source_select)):
            progress(f"rows of {table} copied", index, source_count)
            adapt(table, row := dict(zip(columns, values, strict=True)))
            source_checksum += hash(values := tuple(row.values()))
            yield values

    if table in _LOGGED_TABLES:  # their GraphLog rows are copied unchanged
        await target.run_query(f"ALTER TABLE {table} DISABLE TRIGGER wake_log")
    try:
        await target.raw.copy_records_to_table(
            table, records=generate_rows(), columns=columns, timeout=COPY_TIMEOUT_SECONDS
        )
    except (
        asyncpg.DataError,
        asyncpg.IntegrityConstraintViolationError,
        asyncpg.ProgramLimitExceededError,
        TypeError,
    ) as error:
        cause = str(error).partition("\n")[0]  # the details quote the row, which may contain a key
        raise Refused(f"PostgreSQL cannot store a row of {table}: {cause}") from None
    if table in _LOGGED_TABLES:
        await target.run_query(f"ALTER TABLE {table} ENABLE TRIGGER wake_log")

    target_count = target_checksum = 0
    prefetch_count = 16 if table in _TABLES_WITH_BODIES else 1_000
    async for record in target.raw.cursor(select, prefetch=prefetch_count):
        progress(f"rows of {table} checked", target_count, source_count)
        target_count, target_checksum = target_count + 1, target_checksum + hash(tuple(record))
    if (target_count, target_checksum) != (source_count, source_checksum):
        raise Refused(
            f"the copy of {table} differs from the source in row count or checksum"
            f" ({target_count} of {source_count} rows); nothing was migrated"
        )

    if table == "graphlog" and (last_id := await source.get_last_id("GraphLog")):
        await target.run_query("SELECT setval('wake_log_id', ?)", last_id)
    for column in {"id", "rowid"}.intersection(columns):
        if sequence := await target.fetch_value(
            "SELECT pg_get_serial_sequence(?, ?)", table, column
        ):
            await target.run_query(f"SELECT setval(?::text, max({column})) FROM {table}", sequence)
    await target.raw.execute(f"ANALYZE {table}", timeout=COPY_TIMEOUT_SECONDS)
    return target_count


async def lock_tables(target: Transaction, tables: list[str]) -> None:
    await target.run_query("SET LOCAL idle_in_transaction_session_timeout = 0")
    await target.run_query(DISABLE_TIMEOUTS)
    await target.run_query(f"LOCK {', '.join(tables)}")


async def clear_tables(target: Transaction, tables: list[str]) -> None:
    await target.run_query(f"TRUNCATE {', '.join(tables)}")
