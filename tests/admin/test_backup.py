"""Backups during concurrent writes, and the wakes that follow each kind of restore."""

import asyncio
import os
import resource
import shutil
from pathlib import Path

import pytest

from tests.admin.test_compact import send_message
from tests.support import only_postgres, only_sqlite, wait_until
from tests.support.sqlite import open_sqlite
from tests.support.testbed import RETRY, SENT, DaemonFixture
from wake_daemon import Refused, Unavailable
from wake_daemon.admin import backups
from wake_daemon.services import tokens
from wake_daemon.store.db import snapshots


async def restore_backup(testbed, directory, **options):
    await testbed.stop_daemon()
    return await backups.restore_backup(testbed.team.stores, str(directory), **options)


@pytest.fixture
async def backup_directory(testbed, tmp_path):
    """A backup with one message delivered and one in a digest that is being retried."""
    await testbed.subscribe_webhook("@bob", window=0)
    await send_message(testbed.alice)
    await testbed.run_until_idle()
    testbed.transport.response = RETRY
    await send_message(testbed.alice)
    await testbed.run_until_idle()
    await backups.create_backup(testbed.team.stores, str(tmp_path / "saved"))
    testbed.transport.response = SENT
    return tmp_path / "saved"


@only_sqlite
async def test_restore_of_both_stores_sends_only_pending_wakes(testbed, db, backup_directory):
    retried_event_id = testbed.transport.attempts[-1].id
    await testbed.stop_daemon()
    await testbed.team.stores.close()
    os.remove(db)
    shutil.rmtree(testbed.flags["state_dir"])
    await testbed.run_until_idle()  # as when a service manager starts a daemon without stores
    assert len((await restore_backup(testbed, backup_directory)).restored) == 2
    await testbed.advance_time(10)
    assert [wake.id for wake in testbed.list_wakes("@bob")[1:]] == [retried_event_id]
    assert (await testbed.team.status()).alerts == []


@only_sqlite
async def test_restore_keeps_newer_ledger(testbed, db, backup_directory):
    lost = await send_message(testbed.alice)
    await testbed.advance_time(10)
    delivered_ids = testbed.list_delivered_ids("@bob")
    result = await restore_backup(testbed, backup_directory)
    assert result.restored == [db]
    new = await send_message(testbed.alice)
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [*delivered_ids, new]
    assert "was restored" in (await testbed.team.status()).alerts[0].text
    with open_sqlite(result.set_aside[0]) as replaced_graph:
        assert replaced_graph.execute("SELECT 1 FROM Nodes WHERE id = ?", [lost]).fetchone()


@only_sqlite
async def test_restore_is_detected_when_new_row_at_cursor_is_identical(testbed, tmp_path):
    await testbed.subscribe_webhook("@bob", window=0)
    first = await send_message(testbed.alice)
    await testbed.run_until_idle()
    await backups.create_backup(testbed.team.stores, str(tmp_path / "saved"))
    lost = await send_message(testbed.alice)
    await testbed.bob.mark_read(first)
    await testbed.advance_time(10)
    await restore_backup(testbed, tmp_path / "saved")
    new = await send_message(testbed.alice)
    await testbed.bob.mark_read(first)  # logs the same entity at the cursor's position
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [first, lost, new]


@only_sqlite
async def test_restore_revokes_tokens(testbed, tmp_path):
    issued = await tokens.issue_token(testbed.team.stores, tokens.AGENT, "@bob")
    await backups.create_backup(testbed.team.stores, str(tmp_path / "saved"))
    assert await tokens.authenticate_token(testbed.team.stores, issued.token)
    await restore_backup(testbed, tmp_path / "saved", ledger_only=True)
    assert not await tokens.authenticate_token(testbed.team.stores, issued.token)


@only_sqlite
async def test_ledger_only_restore_keeps_later_mail(testbed, backup_directory):
    later = await send_message(testbed.alice)
    await testbed.stop_daemon()
    await testbed.team.stores.close()
    Path(testbed.team.stores.settings.ledger_location).write_bytes(b"noise" * 1000)
    await restore_backup(testbed, backup_directory, ledger_only=True)
    await testbed.advance_time(10)
    assert (
        len(testbed.list_delivered_ids("@bob")) == 3
        and testbed.list_delivered_ids("@bob")[-1] == later
    )


@only_sqlite
@pytest.mark.parametrize("content", [b"", b"noise" * 1000, None])
async def test_restore_rejects_corrupt_backup(testbed, backup_directory, content):
    later, graph_path = await send_message(testbed.alice), backup_directory / "graph.sqlite"
    graph_path.write_bytes(graph_path.read_bytes()[:20_000] if content is None else content)
    with pytest.raises(Refused, match=r"graph\.sqlite is damaged"):
        await restore_backup(testbed, backup_directory)
    assert await testbed.bob.get(later)


@only_sqlite
async def test_backup_is_one_snapshot_despite_concurrent_writes(testbed, db, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "PAGES_PER_STEP", 2)
    steps = []
    with open_sqlite(db, timeout_seconds=0) as connection:

        def insert_node(*step):
            steps.append(step)
            connection.execute("INSERT INTO Nodes VALUES (?, NULL, '{}')", [f"late:{len(steps)}"])

        await backups.create_backup(testbed.team.stores, str(tmp_path / "saved"), insert_node)
    with open_sqlite(tmp_path / "saved/graph.sqlite") as copy:
        assert copy.execute("SELECT id FROM Nodes WHERE id LIKE 'late:%'").fetchall() == []
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert len(steps) > 10 and steps[-1][1] == steps[-1][2]


@only_sqlite
async def test_backup_and_restore_change_nothing_on_full_disk(testbed, tmp_path):
    await send_message(testbed.alice, body="x" * 1_000_000)
    await backups.create_backup(testbed.team.stores, str(tmp_path / "backups/one"))
    later, limit = await send_message(testbed.alice), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limit[1]))

    for operation, name in (
        (backups.create_backup, "two"),
        (backups.restore_backup, "one"),
    ):
        try:
            with pytest.raises(Unavailable, match="check the free disk space"):
                await operation(
                    testbed.team.stores, str(tmp_path / "backups" / name), progress=limit_file_size
                )
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert os.listdir(tmp_path / "backups") == ["one"] and not [*tmp_path.rglob("*.partial")]
    assert await testbed.bob.get(later)


@pytest.mark.slow
def test_maintenance_commands_with_running_daemon(program, receiver, tmp_path):
    assert "there is no graph at" in program.expect_refusal("backup", "saved")
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    send_arguments = "send", "--as", "@alice", "--to", "@bob", "--subject", "Hello"
    daemon, sent = program.start_daemon(), [program(*send_arguments)["messageId"]]
    wait_until(lambda: program("status")["delivered"])
    assert program("compact")["removed"] > 0
    assert "Backed up" in program.run_command("backup", "saved").stdout
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("saved/*")}
    assert modes == {"graph.sqlite": 0o600, "ledger.sqlite": 0o600}
    assert "already exists" in program.expect_refusal("backup", "saved")
    assert "already running" in program.expect_refusal("restore", "saved")
    assert "is not a backup" in program.expect_refusal("restore", "elsewhere")
    sent.append(program(*send_arguments)["messageId"])
    wait_until(lambda: program("status")["delivered"] == 2)
    daemon.kill()  # leaves a WAL file
    daemon.wait()

    assert "Kept the ledger" in program.run_command("restore", "saved").stdout
    assert len(program("inbox", "--as", "@bob")["messages"]) == 1
    program.start_daemon()
    sent.append(program(*send_arguments)["messageId"])
    wait_until(lambda: sent[-1] in receiver.source_ids)
    assert receiver.source_ids == sent


async def copy_database(db, server):
    dump, copy = f"{server.directory}/dump", server.create_database()
    for tool, *args in (("pg_dump", "-Fc", "-f", dump, db), ("pg_restore", "-d", copy, dump)):
        await asyncio.to_thread(server.run_tool, tool, *args)
    return copy


@only_postgres
async def test_backup_on_postgres_refers_to_pg_dump_whose_copy_works(
    testbed, db, postgres_server, tmp_path
):
    with pytest.raises(Refused, match="use pg_dump"):
        await backups.create_backup(testbed.team.stores, str(tmp_path / "saved"))
    await testbed.subscribe_webhook("@bob", window=0)
    await send_message(testbed.alice)
    await testbed.run_until_idle()
    async with DaemonFixture(
        await copy_database(db, postgres_server), tmp_path / "state2"
    ) as restored:
        new = await send_message(restored.alice)
        await restored.advance_time(10)
        assert restored.list_delivered_ids("@bob") == [new]


@only_postgres
async def test_failover_to_lagging_standby_repeats_unreplicated_wakes(testbed, db, postgres_server):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.subscribe_webhook("@carol", window=0)
    testbed.transport.response = RETRY
    await send_message(testbed.alice)
    await testbed.run_until_idle()
    await send_message(testbed.alice, "@carol")
    standby = await copy_database(db, postgres_server)
    testbed.transport.response = SENT
    await send_message(testbed.alice)  # not replicated to the standby
    await testbed.advance_time(10)
    async with DaemonFixture(standby, testbed.flags["state_dir"]) as promoted:
        await promoted.advance_time(10)
        assert [wake.id for wake in promoted.list_wakes("@bob")] == [
            testbed.list_wakes("@bob")[0].id
        ]
        assert promoted.list_delivered_ids("@carol") == testbed.list_delivered_ids("@carol")
        assert promoted.list_wakes("@carol")[0].id != testbed.list_wakes("@carol")[0].id
        assert (await promoted.team.status()).alerts == []
