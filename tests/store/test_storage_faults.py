"""A storage fault ends in recovery, or in an exit that names the cause and the remedy."""

import asyncio
import os
import resource
import shutil
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.support import only_sqlite, require_linux, wait_until
from tests.support.sqlite import open_sqlite
from wake_daemon import Broken, Refused, Unavailable
from wake_daemon.admin import backups, rebinding
from wake_daemon.store.db import base, files
from wake_daemon.store.db.commit_watcher import CommitWatcher
from wake_daemon.system import disks


async def send_message(testbed, **options):
    return (await testbed.alice.send("@bob", "Hello", **options)).message_id


def wait_for_exit_message(daemon):
    assert daemon.wait(60) == 1
    assert "Traceback" not in daemon.log.read_text()
    return daemon.log.read_text().splitlines()[-1]


@contextmanager
def lock_database(path):
    with open_sqlite(path, timeout_seconds=30) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def limit_file_size(process, max_bytes):
    """Simulate a full disk: `process` cannot write to any file beyond `max_bytes`."""
    require_linux("prlimit")
    original_limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    yield
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, original_limits)


async def test_mail_sent_before_first_start_causes_one_wake(testbed):
    await testbed.subscribe_webhook("@bob")
    sent = [await send_message(testbed) for _ in range(3)]
    testbed.clock.advance(30 * 86400)
    await testbed.advance_time(120)
    assert (len(testbed.list_wakes("@bob")), testbed.list_delivered_ids("@bob")) == (1, sent)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["after a failed attempt", "inside the window"])
async def test_restart_after_sigkill_sends_one_wake(deployment, phase):
    if phase == "inside the window":
        await deployment.team.subscribe("@bob", webhook=deployment.receiver.url, window=300)
    else:
        deployment.receiver.responses.append((503, {"Retry-After": "300"}))
    daemon, sent = deployment.program.start_daemon(), await deployment.send_message()
    wait_until(lambda: deployment.program("status")["agents"][1]["routes"][0].get("hold"))
    daemon.kill()
    daemon.wait()
    post_count = len(deployment.receiver.posts)
    await deployment.team.subscribe("@bob", webhook=deployment.receiver.url, window=0)
    deployment.program.start_daemon()
    wait_until(
        lambda: deployment.program("status")["cursor"] == deployment.program("status")["head"]
    )
    await deployment.team.resume()  # ends the five-minute backoff
    wait_until(lambda: deployment.program("status")["delivered"])
    assert deployment.receiver.source_ids[post_count:] == [sent]
    assert len(set(deployment.event_ids)) == 1


@only_sqlite
@pytest.mark.parametrize(
    "new_message_count", [1, 50], ids=["shorter than before", "grown past the cursor"]
)
async def test_restored_graph_wakes_only_for_new_mail(testbed, db, tmp_path, new_message_count):
    await testbed.subscribe_webhook("@bob", window=0)
    old = [await send_message(testbed)]
    await backups.create_backup(testbed.team.stores, str(tmp_path / "old"))
    old += [await send_message(testbed) for _ in range(30)]
    await testbed.run_until_idle()
    await testbed.stop_daemon()
    await testbed.team.stores.close()
    shutil.copy(tmp_path / "old/graph.sqlite", db)
    new = [await send_message(testbed) for _ in range(new_message_count)]
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == old + new
    assert "writes made after the backup" in (await testbed.team.status()).alerts[0].text


@only_sqlite
async def test_mail_that_a_second_restore_brings_back_is_delivered(testbed, db, tmp_path):
    await testbed.subscribe_webhook("@bob", window=30)
    await backups.create_backup(testbed.team.stores, str(tmp_path / "without_mail"))
    message_id = await send_message(testbed)
    await testbed.run_until_idle()
    await backups.create_backup(testbed.team.stores, str(tmp_path / "with_mail"))
    for backup_name, expected_ids in (("without_mail", []), ("with_mail", [message_id])):
        await testbed.stop_daemon()
        await testbed.team.stores.close()
        shutil.copy(tmp_path / backup_name / "graph.sqlite", db)
        await testbed.advance_time(60)
        assert testbed.list_delivered_ids("@bob") == expected_ids


async def test_log_trimmed_past_cursor_recovers_mail_and_raises_alert(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    delivered = await send_message(testbed)
    await testbed.run_until_idle()
    missed, read = await send_message(testbed), await send_message(testbed)
    await testbed.bob.mark_read(read)
    await testbed.run_sql("DELETE FROM GraphLog")
    later = await send_message(testbed)
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [delivered, missed, later]
    (alert,) = (await testbed.team.status()).alerts
    assert "were trimmed" in alert.text and "Task moves and pulses" in alert.text


@only_sqlite
async def test_lost_ledger_repeats_only_unread_mail(testbed):
    await testbed.subscribe_webhook("@bob")
    read, unread = await send_message(testbed), await send_message(testbed)
    await testbed.run_until_idle()
    await testbed.bob.mark_read(read)
    await testbed.stop_daemon()
    await testbed.team.stores.close()
    shutil.rmtree(testbed.flags["state_dir"])
    await rebinding.rebind_stores(testbed.team.stores)
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@bob") == [read, unread, unread]


@pytest.mark.slow
@pytest.mark.parametrize("intact_byte_count", [0, 100, 8192], ids=["header", "schema", "tables"])
async def test_corrupt_ledger_stops_daemon_until_rebind(deployment, intact_byte_count):
    await deployment.team.stores.open_for_daemon()  # creates the ledger
    sent, ledger = await deployment.send_message(), Path(deployment.team.stores.ledger.name)
    await deployment.team.stores.close()
    content = ledger.read_bytes()
    ledger.write_bytes(content[:intact_byte_count].ljust(len(content), b"\xa5"))
    line = deployment.program.run_command("run").stderr.splitlines()[-1]
    assert str(ledger) in line and "move it aside" in line
    ledger.rename(ledger.with_name("aside"))
    assert "wake-daemon rebind" in deployment.program.expect_refusal("run")
    deployment.program("rebind")
    deployment.program.start_daemon()
    deployment.wait_for_message(sent)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["graph", "ledger"])
@pytest.mark.parametrize("fault", ["replaced", "deleted"])
async def test_replaced_or_deleted_store_stops_daemon_until_restart(
    deployment, tmp_path, store, fault
):
    daemon, first = deployment.program.start_daemon(), await deployment.send_and_wait_for_delivery()
    await deployment.team.mailbox("@bob").mark_read(first)
    deployment.program("backup", "copy")
    for _ in range(20):  # these stay in the WAL, which is not replaced
        await deployment.team.mailbox("@bob").mark_read(
            await deployment.send_message(quiet=True, body="x" * 5000)
        )
    second = await deployment.send_and_wait_for_delivery()
    await deployment.team.mailbox("@bob").mark_read(second)
    path = getattr(deployment.team.stores, store).name
    await deployment.team.stores.close()
    with open_sqlite(tmp_path / f"copy/{store}.sqlite") as copy:
        copy.execute("VACUUM")  # its pages now differ from those in the WAL
    if fault == "deleted":
        os.remove(path)
    else:
        os.replace(tmp_path / f"copy/{store}.sqlite", path)
    assert f"{path} was replaced or deleted" in wait_for_exit_message(daemon)

    if fault == "deleted":
        assert "wake-daemon rebind" in deployment.program.expect_refusal("run")
        deployment.program("rebind")
    deployment.program.start_daemon()
    await deployment.team.add_agents("@alice", "@bob")
    await deployment.team.subscribe("@bob", webhook=deployment.receiver.url, window=0)
    third = await deployment.send_and_wait_for_delivery()
    assert deployment.receiver.source_ids == [first, second, third]
    await getattr(deployment.team.stores, store).verify_integrity()
    # The old file's WAL was not replayed into the new file.
    status, inbox = await deployment.team.status(), await deployment.team.mailbox("@bob").inbox()
    expected_count = 2 if fault == "replaced" else 1
    assert (len(inbox) if store == "graph" else status.delivered) == expected_count


@pytest.mark.slow
@pytest.mark.parametrize("max_file_size", [20_000, 0], ids=["for the ledger", "for the log too"])
async def test_full_disk_delays_wakes_until_space_is_free(deployment, max_file_size):
    daemon, first = deployment.program.start_daemon(), await deployment.send_and_wait_for_delivery()
    with limit_file_size(daemon, max_file_size):
        second = await deployment.send_message()
        if max_file_size:
            wait_until(lambda: "free disk space" in daemon.log.read_text())
        else:  # the daemon cannot write its log either
            time.sleep(2)
        assert deployment.receiver.source_ids == [first]  # no digest is sent before it is stored
    third = await deployment.send_and_wait_for_delivery()
    assert deployment.receiver.source_ids == [first, second, third]


@only_sqlite
async def test_send_on_full_disk_fails_atomically(testbed):
    (page_count,) = (await testbed.run_sql("PRAGMA page_count"))[0]
    await testbed.run_sql(f"PRAGMA max_page_count = {page_count}")  # causes SQLITE_FULL
    results = await asyncio.gather(
        *(send_message(testbed, body="x" * 100_000) for _ in range(3)), return_exceptions=True
    )
    assert all("is full; free some space" in str(result) for result in results)
    await testbed.run_sql("PRAGMA max_page_count = 100000")
    assert [await send_message(testbed)] == [mail.message_id for mail in await testbed.bob.inbox()]


@only_sqlite
async def test_locked_graph_rejects_sends_and_delays_no_wake(testbed, db, monkeypatch):
    await testbed.restart_daemon()  # the first start writes the binding to the graph
    monkeypatch.setattr(base, "LOCK_TIMEOUT_SECONDS", 0.05)
    await testbed.subscribe_webhook("@bob")
    before = await send_message(testbed)
    with lock_database(db):
        await testbed.advance_time(60)
        assert testbed.list_delivered_ids("@bob") == [before]
        with pytest.raises(Unavailable, match="is locked by another process"):
            await send_message(testbed)
    assert await send_message(testbed)


@pytest.mark.slow
@pytest.mark.timeout(240)
async def test_daemon_logs_and_survives_minute_of_locks(deployment):
    await deployment.team.subscribe("@alice", webhook=deployment.receiver.url, window=0)
    daemon, ledger = deployment.program.start_daemon(), deployment.team.stores.ledger
    deployment.wait_for_message(await deployment.send_message(task=True, ttl=10))
    with lock_database(ledger.name):
        message = await deployment.send_message()
        with lock_database(deployment.program.db):
            time.sleep(60)
    for name in ("graph", "ledger"):
        assert f"{name}.sqlite is locked by another process" in daemon.log.read_text()
    deployment.wait_for_message(message)
    wait_until(lambda: any(b"Expired" in post.body for post in deployment.receiver.posts))
    assert len(set(deployment.event_ids)) == len(deployment.event_ids)


@pytest.mark.parametrize("events", ["off", "missed"])
async def test_poll_detects_commit_without_file_events(testbed, monkeypatch, events):
    monkeypatch.setattr(CommitWatcher, "_start_watching", lambda self: None)
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.restart_daemon(poll=0.05, file_events=events != "off")
    serve_task = asyncio.create_task(testbed.daemon.run_until_stopped())
    for _ in range(2):
        await asyncio.sleep(0.1)
        sent = await send_message(testbed)
        async with asyncio.timeout(30):  # below the log source's idle interval
            while sent not in testbed.list_delivered_ids("@bob"):
                await asyncio.sleep(0.01)
    testbed.daemon.stop()
    await serve_task


@pytest.mark.slow
@pytest.mark.parametrize("repetition", range(3))
async def test_concurrent_task_claims_by_processes_have_one_winner(
    program, testbed, db, repetition
):
    names = await testbed.team.add_agents("@w1", "@w2", "@w3", "@w4")
    task = (await testbed.alice.send("AGENT:*", "Anyone?", task=True)).message_id
    claim = "task", "move", task, "Working", "--db", db, "--as"
    results = await asyncio.gather(
        *(asyncio.to_thread(program.run_command, *claim, name) for name in names)
    )
    (winner,) = (
        name for name, result in zip(names, results, strict=True) if result.returncode == 0
    )
    assert len([result for result in results if f"which {winner} holds" in result.stderr]) == 3
    assert len(await testbed.list_task_moves()) == 1


async def test_concurrent_task_claims_by_connections_have_one_winner(testbed):
    await testbed.restart_daemon()
    other_mailbox = type(testbed.team)(testbed.daemon.stores).mailbox("@carol")
    for _ in range(10):
        task = (await testbed.alice.send("AGENT:*", "Anyone?", task=True)).message_id
        claims = (mailbox.move(task, "Working") for mailbox in (testbed.bob, other_mailbox))
        results = await asyncio.gather(*claims, return_exceptions=True)
        (winner,) = (result for result in results if not isinstance(result, Refused))
        assert winner.success


@pytest.mark.parametrize(
    "kind", ["virtiofs", "9p", "nfs4", "fakeowner", "fuse.grpcfuse", "fuse.virtiofs"]
)
def test_prepare_file_rejects_network_mount_and_accepts_nested_local_mount(
    tmp_path, monkeypatch, kind
):
    require_linux("mountinfo")
    mounts = tmp_path / "mountinfo"
    mounts.write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"21 20 0:40 / {tmp_path}/my\\040share rw shared:1 - {kind} host rw\n"
        f"22 21 8:2 / {tmp_path}/my\\040share/disk rw - ext4 /dev/sdb1 rw\n"
    )
    get_type = partial(disks.get_file_system_type, mountinfo_path=mounts)
    monkeypatch.setattr(disks, "get_file_system_type", get_type)
    with pytest.raises(Broken, match=f"is on {kind}.* move it to a local disk, or use PostgreSQL"):
        files.prepare_file(f"{tmp_path}/my share/disk2/graph.sqlite")
    assert not (tmp_path / "my share").exists()
    files.prepare_file(f"{tmp_path}/my share/disk/graph.sqlite")
    assert (tmp_path / "my share/disk/graph.sqlite").exists()
