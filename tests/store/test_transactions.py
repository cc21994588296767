"""Transactions use one snapshot, survive server faults and never block the event loop."""

import asyncio
import os
import signal
import threading

import pytest

from tests.support import only_postgres, only_sqlite
from tests.support.sqlite import open_sqlite, trace_statements
from wake_daemon import Unavailable
from wake_daemon.store.db import Schema, open_database


async def create_table(tx):
    await tx.run_query("CREATE TABLE Items (number INTEGER)")


async def insert_row(tx):
    await tx.run_query("INSERT INTO Items VALUES (1)")


async def count_rows(tx):
    return await tx.fetch_value("SELECT count(*) FROM Items")


SCHEMA = Schema("items", "item store", frozenset({"items"}), [create_table])


@pytest.fixture
async def database(db):
    database = await open_database(str(db), SCHEMA)
    await database.migrate_schema()
    yield database
    await database.close()


@only_sqlite
async def test_blocked_commit_does_not_block_event_loop(database):
    loop = asyncio.get_running_loop()
    commit_started, release_commit = asyncio.Event(), threading.Event()

    def block_commit(sql):
        if sql == "COMMIT":
            loop.call_soon_threadsafe(commit_started.set)
            release_commit.wait(10)

    for _ in range(20):  # fast commits must not move later ones to the event loop
        await database.run_write(insert_row)
    trace_statements(database._write_connection.raw, block_commit)
    write_task = asyncio.create_task(database.run_write(insert_row))
    await commit_started.wait()
    assert await database.run_short_read(count_rows) == 20
    release_commit.set()
    await write_task
    assert await database.run_short_read(count_rows) == 21


@only_sqlite
async def test_short_read_waits_for_exclusive_lock_without_blocking_event_loop(database, db):
    await database.close()
    with open_sqlite(db) as connection:
        connection.execute("PRAGMA journal_mode = DELETE")  # a writer now excludes readers
        await database.open_connection()
        connection.execute("BEGIN EXCLUSIVE")
        connection.execute("INSERT INTO Items VALUES (1)")
        read_task = asyncio.create_task(database.run_short_read(count_rows))
        await asyncio.sleep(0.02)
        connection.execute("COMMIT")
        assert await read_task == 1


async def test_short_read_reads_one_snapshot(database):
    async def count_around_write(tx):
        count_before = await count_rows(tx)
        await database.run_write(insert_row)
        return count_before, await count_rows(tx)

    assert await database.run_short_read(count_around_write) == (0, 0)


@only_postgres
async def test_read_only_sessions_are_replaced_after_one_failure(database):
    connections = [await database._pool.acquire() for _ in range(3)]
    for connection in connections:
        await connection.execute("SET default_transaction_read_only = on")
        await database._pool.release(connection)
    with pytest.raises(Unavailable, match="read-only"):
        await database.run_write(insert_row)
    await asyncio.gather(database.run_write(insert_row), database.run_read(count_rows))
    assert await database.run_short_read(count_rows) == 1


@only_postgres
async def test_cancelled_read_returns_its_pool_slot(database):
    for _ in range(8):  # more than the pool's size
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                database.run_read(lambda tx: tx.run_query("SELECT pg_sleep(1)")), 0.03
            )
    assert await database.run_short_read(count_rows) == 0


@only_postgres
@pytest.mark.slow
async def test_suspended_idle_sessions_are_replaced_after_one_timeout(db, monkeypatch):
    monkeypatch.setattr("wake_daemon.store.db.postgres.database.COMMAND_TIMEOUT_SECONDS", 1.0)
    database = await open_database(db, SCHEMA)
    await database.migrate_schema()
    connections = [await database._pool.acquire() for _ in range(3)]
    server_pids = [connection.get_server_pid() for connection in connections]
    for connection in connections:
        await database._pool.release(connection)
    try:
        for pid in server_pids:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(Unavailable, match="timed out"):
            await database.run_write(insert_row)
        assert await asyncio.gather(*(database.run_read(count_rows) for _ in range(3))) == [0, 0, 0]
    finally:
        for pid in server_pids:
            os.kill(pid, signal.SIGCONT)
        await database.close()
