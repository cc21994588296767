"""A loop's exception stops the daemon, and an unresponsive server causes a timeout."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from tests.support import only_postgres, only_sqlite
from wake_daemon import Unavailable


@only_sqlite
@pytest.mark.parametrize("name", ["tail", "dispatcher", "expiry", "nudger", "alarm", "pruner"])
async def test_loop_exception_stops_daemon(testbed, name):
    async def raise_error():
        raise ZeroDivisionError

    await testbed.restart_daemon()
    {loop.name: loop for loop in testbed.daemon.loops}[name].step = raise_error
    with pytest.raises(ZeroDivisionError):
        await testbed.daemon.run_until_stopped()


@only_sqlite
async def test_attempt_exception_stops_daemon(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.alice.send("@bob", "Hello")
    await testbed.restart_daemon()
    testbed.daemon.attempts.observers.append(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await testbed.daemon.run_until_stopped()


@pytest.mark.slow
def test_loop_exception_exits_process_with_traceback(program):
    script = """
from wake_daemon.__main__ import main
from wake_daemon.engine.daemon import Daemon
Daemon.prune_history = lambda self: 1 / 0
main()"""
    argv = sys.executable, "-c", script, "run"
    result = subprocess.run(argv, env=program.build_environment(), capture_output=True, text=True)
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr


@only_postgres
@pytest.mark.slow
@pytest.mark.parametrize("phase", ["between transactions", "inside one"])
async def test_unresponsive_postgres_backend_times_out(testbed, monkeypatch, phase):
    monkeypatch.setattr("wake_daemon.store.db.postgres.database.COMMAND_TIMEOUT_SECONDS", 2.0)
    await testbed.team.stores.close()
    graph = testbed.team.stores.graph
    backend_pid = await graph.run_read(lambda tx: tx.fetch_value("SELECT pg_backend_pid()"))

    async def suspend_backend(tx):
        os.kill(backend_pid, signal.SIGSTOP)
        await tx.run_query("SELECT 1")

    if phase == "between transactions":
        os.kill(backend_pid, signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable, match=r"cannot reach .*: timed out"):
            await asyncio.wait_for(graph.run_write(suspend_backend), 30)
        assert await testbed.alice.send("@bob", "On a new connection")
    finally:
        os.kill(backend_pid, signal.SIGCONT)
