"""Locked, replaced and unopenable stores, interrupted backups, and text that jsonb rejects."""

import asyncio
import os
import resource
import signal
import subprocess
import time

import pytest

import wake_daemon
from tests.mcp.clients import connect_stdio
from tests.support import only_postgres, only_sqlite, require_linux, wait_until
from tests.support.sqlite import open_sqlite
from wake_daemon import Unavailable


def start_command(program, *args, **options):
    process = subprocess.Popen(
        [*program.command, *args], env=program.build_environment(), **options
    )
    program.processes.append(process)
    return process


@only_postgres
async def test_inbox_lists_body_with_nul_and_escape_like_text(testbed):
    bodies = ["a\0b \\ud8", "\0 \\u0000", "\\\0 \\\\ud83d"]
    for body in bodies:
        await testbed.alice.send("@bob", "odd", body)
    inbox = await testbed.bob.inbox()
    assert {(await testbed.bob.get(mail.message_id)).body for mail in inbox} == set(bodies)


@only_sqlite
async def test_descriptor_shortage_is_temporary_and_named(testbed):
    await testbed.alice.send("@bob", "hi")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(Unavailable, match="too many open files"):
            await testbed.bob.inbox()  # opens a connection
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(await testbed.bob.inbox()) == 1


@pytest.mark.slow
def test_daemon_survives_descriptor_shortage(program, receiver):
    require_linux("prlimit")
    program("agent", "add", "@alice", "@bob")
    first_daemon = program.start_daemon()
    first_daemon.terminate()
    first_daemon.wait()
    daemon = program.start_daemon()
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    command = "send", "--as", "@alice", "--to", "@bob", "--subject", "job", "--task", "--ttl", 1
    task_id = program(*command)["messageId"]
    # Expiry needs a write connection to the graph, which the daemon has not opened yet.
    wait_until(lambda: '"expiry"' in daemon.log.read_text() or daemon.poll() is not None)
    assert daemon.poll() is None and "owner" not in daemon.log.read_text()
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    wait_until(lambda: task_id not in program.run_command("task", "list", "--json").stdout)
    sent = program("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")
    wait_until(lambda: sent["messageId"] in receiver.source_ids)


@only_sqlite
@pytest.mark.slow
async def test_lock_timeout_of_each_send_starts_at_its_submission(testbed, db):
    with open_sqlite(db) as connection:
        connection.execute("BEGIN IMMEDIATE")
        sends = []
        for delay_seconds in (0.01, 6, 0):
            sends.append(asyncio.create_task(testbed.alice.send("@bob", "hi")))
            await asyncio.sleep(delay_seconds)
        errors = await asyncio.gather(*sends[:2], return_exceptions=True)
    assert all(isinstance(error, Unavailable) for error in errors)
    assert await sends[2]  # its own timeout had not elapsed when the lock was released


@pytest.mark.slow
def test_first_run_waits_for_locked_graph(program, tmp_path):
    program("agent", "add", "@alice")
    log_path = tmp_path / "daemon.log"
    with open_sqlite(program.db) as connection, log_path.open("w") as log_file:
        connection.execute("BEGIN IMMEDIATE")
        daemon = start_command(program, "run", stderr=log_file)
        wait_until(lambda: "locked" in log_path.read_text(), 60)
    wait_until(lambda: '"running"' in log_path.read_text() or daemon.poll() is not None)
    assert daemon.poll() is None


@pytest.mark.slow
async def test_mcp_server_reopens_graph_after_restore(program):
    def send_message(subject):
        program("send", "--as", "@alice", "--to", "@bob", "--subject", subject)

    async def list_subjects(caller):
        return [message["subject"] for message in (await caller("list_messages"))["messages"]]

    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--stdout")
    async with connect_stdio(program, "--as", "@bob") as bob:
        await bob.subscribe("SENT_TO_ME")
        program("backup", "saved")
        send_message("replaced")
        await bob.pushed.get()
        assert await list_subjects(bob) == ["replaced"]
        program("restore", "saved")
        send_message("new")
        assert await list_subjects(bob) == ["new"]
        await bob("add_message", to="@alice", subject="reply", body="")
        while bob.pushed.empty():  # pushes resume within one poll interval
            send_message("pushed")
            await asyncio.sleep(0.5)
    assert len(program("inbox", "--as", "@alice")["messages"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
async def test_interrupted_backup_leaves_no_partial_directory(program, tmp_path, signal_number):
    async with wake_daemon.connect(db=program.db, state_dir=program.state_dir) as team:
        await team.add_agents("@alice", "@bob")
        for _ in range(50):
            await team.mailbox("@alice").send("@bob", "large", "x" * 1_000_000)
    backups = tmp_path / "backups"
    (backups / "personal.partial").mkdir(parents=True)
    (backups / "personal.partial/notes.txt").write_text("not ours")
    process = start_command(program, "backup", backups / "monday")
    while process.poll() is None and not list(backups.glob("monday.*.partial")):
        time.sleep(0.001)
    process.send_signal(signal_number)
    process.wait()
    if signal_number == signal.SIGKILL:
        program("backup", backups / "tuesday")
    assert set(os.listdir(backups)) - {"monday", "tuesday"} == {"personal.partial"}
