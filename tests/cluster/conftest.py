"""Several daemons on one PostgreSQL database, stepped by the test."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg
import pytest

from tests.support.testbed import DaemonFixture


@pytest.fixture
def db(postgres_server):
    return postgres_server.create_database()


@pytest.fixture
async def hosts(db, tmp_path):
    """Two running daemons, on the hosts "one" and "two", with one clock."""
    async with AsyncExitStack() as stack:
        members = [DaemonFixture(db, tmp_path / name, host=name) for name in ("one", "two")]
        members[1].clock = members[1].team.stores.clock = members[0].clock
        for testbed in members:
            await stack.enter_async_context(testbed)
            await testbed.restart_daemon()
            await testbed.daemon.renew_lease()
        await members[0].team.add_agents("@alice", "@bob", "@carol")
        await members[0].run_sql("UPDATE daemons SET lease_until = lease_until + 3600")
        yield members


@pytest.fixture
async def connection(db):
    """A connection for a transaction that the test holds open."""
    opened = await asyncpg.connect(db)
    yield opened
    opened.terminate()


@pytest.fixture
def run_until_blocked(connection):
    """A function that starts a task, and returns it once it has ended or is blocked on a lock."""

    async def start_task(coroutine):
        task = asyncio.ensure_future(coroutine)
        while not (
            task.done() or await connection.fetch("SELECT 1 FROM pg_locks WHERE NOT granted")
        ):
            await asyncio.sleep(0.01)
        return task

    return start_task
