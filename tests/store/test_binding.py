"""One graph, one ledger: wrong paths, copies, moves, restores and `rebind`."""

import asyncio
import os
import shutil

import pytest

import wake_daemon
from tests.support import only_sqlite, require_shared_file, wait_until
from tests.support.sqlite import execute_script
from tests.support.testbed import RETRY, SENT
from wake_daemon import WakeError


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if not path.name.endswith(("-wal", "-shm")))


async def close_stores(testbed):
    await testbed.stop_daemon()
    await testbed.team.stores.close()


@pytest.fixture
async def pending_message_id(testbed):
    """The message of a digest that was attempted once. All connections are closed."""
    await testbed.subscribe_webhook("@bob", window=0)
    testbed.transport.response = RETRY
    message_id = (await testbed.alice.send("@bob", "hi")).message_id
    await testbed.run_until_idle()
    await close_stores(testbed)
    testbed.transport.response = SENT
    return message_id


@only_sqlite
@pytest.mark.parametrize("graph_exists", [False, True])
async def test_daemon_rejects_wrong_graph(testbed, db, tmp_path, pending_message_id, graph_exists):
    wrong_path = tmp_path / "grpah.sqlite"
    if graph_exists:
        async with wake_daemon.connect(db=wrong_path) as other_team:
            await other_team.add_agents("@alice", "@bob")
    with pytest.raises(WakeError, match=f"belongs to {db}"):
        await testbed.restart_daemon(db=wrong_path)
    assert wrong_path.exists() == graph_exists
    await testbed.restart_daemon(db=db)
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [pending_message_id]


@only_sqlite
@pytest.mark.usefixtures("pending_message_id")
@pytest.mark.parametrize("is_copy", [False, True])
async def test_pause_rejects_second_state_directory(db, tmp_path, is_copy):
    if is_copy:
        shutil.copytree(tmp_path / "state", tmp_path / "staet")
    files_before = list_files(tmp_path)
    for _ in range(2):
        async with wake_daemon.connect(db=db, state_dir=tmp_path / "staet") as team:
            with pytest.raises(WakeError, match=f"pass --state-dir {tmp_path}/state"):
                await team.pause()
    assert list_files(tmp_path) == files_before


@only_sqlite
@pytest.mark.parametrize("change", ["move graph", "move ledger", "copy both"])
async def test_relocated_stores_stay_bound(testbed, db, tmp_path, pending_message_id, change):
    paths = {}
    if change != "move ledger":
        relocate = shutil.copy if change == "copy both" else shutil.move
        paths["db"] = relocate(db, tmp_path / "new.sqlite")
    if change != "move graph":
        relocate = shutil.copytree if change == "copy both" else shutil.move
        paths["state_dir"] = relocate(tmp_path / "state", tmp_path / "new-state")
    await testbed.restart_daemon(**paths)
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [pending_message_id]
    assert len({attempt.id for attempt in testbed.transport.attempts}) == 1


@only_sqlite
async def test_concurrent_commands_create_one_ledger(testbed, db, tmp_path):
    async def pause_team(state_directory):
        async with wake_daemon.connect(db=db, state_dir=state_directory) as team:
            await team.pause()

    directories = [tmp_path / f"state{index}" for index in range(3)]
    results = await asyncio.gather(*map(pause_team, directories), return_exceptions=True)
    assert results.count(None) == len([path for path in directories if path.exists()]) == 1


async def test_reads_and_refused_writes_create_no_store(tmp_path):
    files_before = list_files(tmp_path)
    async with wake_daemon.connect() as team:
        assert (await team.status()).agents == []
        with pytest.raises(WakeError, match="@alice"):
            await team.mailbox("@alice").send("@bob", "hi")
        assert list_files(tmp_path) == files_before
        async with wake_daemon.connect() as other_process:
            await other_process.add_agents("@alice")
        assert len((await team.status()).agents) == 1
    assert not list(tmp_path.rglob("ledger.sqlite"))


@pytest.mark.slow
def test_commands_reject_second_ledger_until_rebind(program, receiver, tmp_path):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    daemon = program.start_daemon()
    program("backup", "saved")
    for command in (["run"], ["backup", "other"], ["pause"], ["status"], ["restore", "saved"]):
        refusal = program.expect_refusal(*command, "--state-dir", "staet")
        assert f"pass --state-dir {program.state_dir}" in refusal
    assert "already running" in program.expect_refusal("rebind", "--state-dir", "staet")
    assert not (tmp_path / "staet").exists() and not (tmp_path / "other").exists()
    daemon.terminate()
    daemon.wait()

    assert f"belongs to {program.db}" in program.expect_refusal("rebind", "--db", "grpah.sqlite")
    assert program("rebind", "--state-dir", "new")["isNewLedger"]
    assert f"pass --state-dir {tmp_path}/new" in program.expect_refusal("run")
    shutil.copy(tmp_path / "saved/graph.sqlite", program.db)  # from before the rebind
    program.start_daemon(state_dir=tmp_path / "new")
    sent = program("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")
    wait_until(lambda: receiver.source_ids == [sent["messageId"]])


@pytest.mark.slow
def test_backup_without_ledger_creates_none_and_restores(program):
    program("agent", "add", "@alice")
    program("backup", "saved")
    assert not os.path.exists(program.state_dir)
    program("restore", "saved")
    assert len(program("status")["agents"]) == 1


@only_sqlite
@pytest.mark.slow
async def test_restore_keeps_newer_ledger_after_resubscription(testbed, program):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.team.pause("@bob")
    message_id = (await testbed.alice.send("@bob", "hi")).message_id
    await testbed.run_until_idle()
    program("backup", "saved")
    await testbed.team.unsubscribe("@bob")
    await testbed.team.resume("@bob")
    await testbed.advance_time(10)
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.advance_time(10)
    await close_stores(testbed)
    assert program("restore", "saved")["restored"] == [program.db]
    await testbed.team.resume("@bob")
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [message_id]


@only_sqlite
@pytest.mark.parametrize("is_file_recreated", [False, True])
async def test_graph_stays_bound_after_schema_wipe(
    testbed, db, pending_message_id, is_file_recreated
):
    """Neo's wipe drops these tables and keeps all others."""
    for table in ("Edges", "Nodes", "GraphLog", "SchemaVersion"):
        await testbed.run_sql(f"DROP TABLE {table}")
    await close_stores(testbed)
    if is_file_recreated:
        os.remove(db)
    else:
        execute_script(db, require_shared_file("neo-13.1/graph.sql").read_text())
    await testbed.team.add_agents("@alice", "@bob")
    await testbed.subscribe_webhook("@bob", window=0)
    message_id = (await testbed.alice.send("@bob", "after the wipe")).message_id
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob")[-1] == message_id
