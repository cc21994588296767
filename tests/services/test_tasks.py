"""Each committed state change leaves exactly one typed row, and nothing else leaves any."""

import asyncio
import json
import subprocess
import uuid
from itertools import product

import pytest

from tests.support.program import COMMAND
from wake_daemon import Refused, Unauthorized
from wake_daemon.core.tasks import TASK_STATES
from wake_daemon.core.times import format_iso
from wake_daemon.store.graph import rows, tasks
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team

ALLOWED_MOVES = {
    ("Submitted", "Working", "@bob"),
    ("Submitted", "Canceled", "@alice"),
    ("Working", "InputRequired", "@bob"),
    ("Working", "Completed", "@bob"),
    ("Working", "Failed", "@bob"),
    ("InputRequired", "Working", "@alice"),
    ("Submitted", "Rejected", "@bob"),
    ("Working", "Canceled", "@alice"),
    ("InputRequired", "Canceled", "@alice"),
}


async def create_task(testbed, to="@bob", state="Submitted", **options):
    return (await testbed.alice.send(to, "Do it", task={"state": state}, **options)).message_id


async def get_task_state(testbed, task):
    return (await testbed.alice.get(task)).task["state"]


async def test_only_allowed_moves_succeed_and_each_appends_one_row(testbed):
    async def try_move(old_state, new_state, actor):
        task = await create_task(testbed, state=old_state)
        try:
            return (
                task if (await testbed.team.mailbox(actor).move(task, new_state)).success else None
            )
        except Unauthorized:
            return None

    cases = list(product(TASK_STATES, TASK_STATES, ("@alice", "@bob", "@carol")))
    results = await asyncio.gather(*(try_move(*case) for case in cases))
    moved = {case: task for case, task in zip(cases, results, strict=True) if task}
    assert moved.keys() == ALLOWED_MOVES
    logged = [row for _, row in await testbed.list_task_moves()]
    assert len(logged) == len(moved)
    assert {
        (row["previousState"], row["newState"], row["actor"]): row["taskId"] for row in logged
    } == moved


async def test_move_row_is_complete_immutable_snapshot(testbed):
    task = await create_task(testbed)
    await testbed.bob.move(task, "Working")
    [(event_id, row)] = await testbed.list_task_moves()
    assert uuid.UUID(event_id).version == 4
    assert list(row.items()) == [
        ("schemaVersion", "task-state-change.v1"),
        ("taskId", task),
        ("previousState", "Submitted"),
        ("newState", "Working"),
        ("originator", "@alice"),
        ("assignee", "@bob"),
        ("assignmentAuthority", "memory-core.v1"),
        ("lastModifiedAt", "2030-03-17T17:46:40.000Z"),
        ("actor", "@bob"),
    ]
    testbed.clock.advance(5)
    await testbed.bob.move(task, "Completed")
    await testbed.alice.retract(task)
    assert (await testbed.list_task_moves())[0] == (event_id, row)


async def test_move_is_atomic(testbed, monkeypatch):
    task = await create_task(testbed)
    log, save_row = await testbed.run_sql("SELECT * FROM GraphLog ORDER BY log_id"), rows.save_row

    async def save_then_fail(*args):
        await save_row(*args)
        raise OSError("injected")

    monkeypatch.setattr(rows, "save_row", save_then_fail)
    with pytest.raises(Exception, match="injected"):
        await testbed.bob.move(task, "Working")
    assert await testbed.run_sql("SELECT * FROM GraphLog ORDER BY log_id") == log
    assert await get_task_state(testbed, task) == "Submitted"


async def test_refused_write_does_not_affect_others_in_group_commit(testbed):
    task = await create_task(testbed)
    moves = testbed.carol.move(task, "Working"), testbed.bob.move(task, "Working")
    refused, moved = await asyncio.gather(*moves, return_exceptions=True)
    assert isinstance(refused, Unauthorized) and moved.success
    assert len(await testbed.list_task_moves()) == 1


async def test_mismatched_and_misrouted_moves_append_nothing(testbed):
    task = await create_task(testbed)
    mismatch = await testbed.bob.move(task, "Completed", expect="Working")
    assert (mismatch.success, mismatch.rows_affected) == (False, 0)
    assert mismatch.reason.startswith("State mismatch:")
    with pytest.raises(Refused, match="without a Task"):
        await testbed.bob.move((await testbed.alice.send("@bob", "Plain")).message_id, "Working")
    await testbed.run_sql(
        "INSERT INTO Edges (id, source, target, type, data) VALUES ('e', ?, '@carol', ?, '{}')",
        *(task, "SENT_TO"),
    )
    with pytest.raises(Refused, match="exactly one sender and one recipient"):
        await testbed.bob.move(task, "Working")
    assert await testbed.list_task_moves() == []


async def test_broadcast_task_is_assigned_to_first_claiming_recipient(testbed):
    task = await create_task(testbed, "AGENT:*")
    await testbed.team.add_agents("@late")
    for non_recipient in ("@late", "@alice"):
        with pytest.raises(Unauthorized):
            await testbed.team.mailbox(non_recipient).move(task, "Working")
    assert (await testbed.carol.move(task, "Working")).task["assignee"] == "@carol"
    with pytest.raises(Unauthorized, match="which @carol holds"):
        await testbed.bob.move(task, "Completed")
    assert [row["assignee"] for _, row in await testbed.list_task_moves()] == ["@carol"]


@pytest.mark.slow
async def test_concurrent_processes_claim_task_once(testbed, db, tmp_path):
    claimants = await testbed.team.add_agents("@r1", "@r2", "@r3", "@r4")
    task = await create_task(testbed, "AGENT:*")
    command = [COMMAND, "--db", db, "--state-dir", tmp_path, "task", "move", task, "Working"]

    async def start_while_locked(tx):  # all processes contend for the lock
        await rows.lock_node(tx, task, "MESSAGE", "Task")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([*command, "--as", name], **pipes) for name in claimants]
        await asyncio.sleep(1)
        return processes

    processes = await testbed.team.stores.graph.run_write(start_while_locked)
    errors = sorted(process.communicate()[1] for process in processes)
    assert errors[0] == "" and all("Unauthorized" in error for error in errors[1:]), errors
    [(_, row)] = await testbed.list_task_moves()
    assert [row["assignee"]] == [
        name for name, process in zip(claimants, processes, strict=True) if not process.poll()
    ]


async def test_daemon_expires_task_and_notifies_both_parties(testbed):
    for name in ("@alice", "@bob"):
        await testbed.subscribe_webhook(name, triggers=["TASK_STATE_CHANGED"])
    task, completed_task = (
        await create_task(testbed, ttl=30),
        await create_task(testbed, state="Completed", ttl=30),
    )
    await testbed.advance_time(30, stride=10)
    assert await get_task_state(testbed, task) == "Submitted"
    await testbed.advance_time(1)
    [(event_id, row)] = await testbed.list_task_moves()
    assert row == {
        "schemaVersion": "task-state-change.v1",
        "taskId": task,
        "previousState": "Submitted",
        "newState": "Expired",
        "originator": "@alice",
        "assignee": "@bob",
        "assignmentAuthority": "memory-core.v1",
        "lastModifiedAt": format_iso(testbed.clock.get_time()),
        "actor": "@system",
    }
    await testbed.advance_time(600)
    assert testbed.list_delivered_ids("@alice") == testbed.list_delivered_ids("@bob") == [event_id]
    assert await get_task_state(testbed, completed_task) == "Completed"


async def test_concurrent_expiry_expires_each_task_once(testbed, monkeypatch):
    ids = await asyncio.gather(*(create_task(testbed, ttl=1) for _ in range(20)))
    testbed.clock.advance(5)
    find_overdue = tasks.find_overdue

    async def find_overdue_with_delay(*args):  # both read the same Tasks before either writes
        overdue_tasks = await find_overdue(*args)
        await asyncio.sleep(0.02)
        return overdue_tasks

    monkeypatch.setattr(tasks, "find_overdue", find_overdue_with_delay)
    async with Team(Stores(testbed.team.stores.settings, testbed.clock)) as other:
        assert sum(await asyncio.gather(testbed.team.expire(), other.expire())) == 20
    assert sorted(row["taskId"] for _, row in await testbed.list_task_moves()) == sorted(ids)


async def test_generic_update_is_logged_without_task_event(testbed):
    subscription = (await testbed.subscribe_webhook("@alice"))["TASK_STATE_CHANGED"]
    task = await create_task(testbed)
    [(data,)] = await testbed.run_sql("SELECT data FROM Nodes WHERE id = ?", task)
    node = json.loads(data)
    node["properties"]["task"]["note"] = "edited"
    await testbed.run_sql("UPDATE Nodes SET data = ? WHERE id = ?", json.dumps(node), task)
    await testbed.bob.mark_read(task)
    logged = await testbed.run_sql("SELECT entity_type FROM GraphLog WHERE entity_id = ?", task)
    assert logged == [("nodes",)] * 3
    await testbed.advance_time(60)
    assert (
        testbed.list_delivered_ids("@alice")
        == (await testbed.team.resync(subscription)).events
        == []
    )


async def test_expiry_skips_malformed_task(testbed):
    malformed_id, valid_id = [
        (await testbed.alice.send("@bob", "Do it", task=True, ttl=ttl)).message_id for ttl in (1, 2)
    ]
    corrupt_statement = (
        """UPDATE Nodes SET data = replace(data, '"sharedEntity":true', '"n":1e999')"""
    )
    await testbed.run_sql(f"{corrupt_statement} WHERE id = ?", malformed_id)
    await testbed.advance_time(10, stride=5)
    assert [row["taskId"] for _, row in await testbed.list_task_moves()] == [valid_id]
    assert [malformed_id in alert.text for alert in (await testbed.team.status()).alerts] == [True]
