"""`assign_task` cancels and copies atomically, and it competes with other moves for one lock."""

import asyncio
import json
import subprocess
from contextlib import AsyncExitStack

import pytest

from tests.support.program import COMMAND
from wake_daemon import Refused, Unauthorized
from wake_daemon.core.errors import NotFound
from wake_daemon.store.graph import rows
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team


async def start_task(testbed, to="@bob", **options):
    options.setdefault("task", True)
    task = (await testbed.alice.send(to, "Do it", "Body", **options)).message_id
    await testbed.bob.move(task, "Working")
    return task


async def load_node(testbed, task):
    """Return the node's properties and its edges as (type, target)."""
    [(data,)] = await testbed.run_sql("SELECT data FROM Nodes WHERE id = ?", task)
    edges = await testbed.run_sql("SELECT type, target FROM Edges WHERE source = ?", task)
    return json.loads(data)["properties"], set(edges)


async def test_assign_cancels_original_and_copies_its_fields(testbed):
    parent = (await testbed.bob.send("@alice", "Question", thread="t")).message_id
    options = {"priority": "high", "ttl": 60, "task_group": "g", "tags": ["x"], "tickets": ["7"]}
    task = await start_task(testbed, task={"branch": "fix"}, reply_to=parent, **options)
    sent, edges = await load_node(testbed, task)
    await testbed.bob.mark_read(task)
    await testbed.bob.archive(task)
    testbed.clock.advance(5)
    copy = (await testbed.alice.assign_task(task, "carol")).task_id
    del sent["lastModifiedAt"]
    assert await load_node(testbed, copy) == (
        sent
        | {"to": "@carol", "sentAt": testbed.team.stores.format_now(), "previousTaskIds": [task]}
        | {"task": sent["task"] | {"state": "Submitted", "assignee": "@carol"}},
        edges - {("SENT_TO", "@bob")} | {("SENT_TO", "@carol")},
    )
    assert (await testbed.team.get_task(task)).next_task_id == copy
    [_, (_, row)] = await testbed.list_task_moves()
    assert (row["taskId"], row["newState"], row["assignee"]) == (task, "Canceled", "@bob")
    with pytest.raises(Refused, match=f"its copy is {copy}"):
        await testbed.alice.assign_task(task, "@carol")


async def test_copy_has_the_notes_of_all_previous_tasks(testbed):
    task = await start_task(testbed)
    await testbed.bob.move(task, "InputRequired", note="first")
    copy = (await testbed.alice.assign_task(task, "@bob", note="second")).task_id
    last_copy = (await testbed.alice.assign_task(copy, "@carol", note="third")).task_id
    await testbed.carol.move(last_copy, "Rejected", note="fourth")
    for mailbox, task_id, expected in (
        (testbed.carol, last_copy, ["first", "second", "third", "fourth"]),
        (testbed.bob, task, ["first", "second"]),
    ):
        assert [move.note for move in (await mailbox.get(task_id)).notes] == expected
    # A sender's own fields give no access to another Task's notes.
    sent = await testbed.carol.send("@carol", "Mine", task={"previousTaskIds": [task]})
    assert (await testbed.carol.get(sent.message_id)).notes is None


async def test_refused_assign_changes_nothing(testbed):
    task, completed, retracted = [await start_task(testbed) for _ in range(3)]
    await testbed.bob.move(completed, "Completed")
    await testbed.alice.retract(retracted)
    plain = (await testbed.alice.send("@bob", "Plain")).message_id
    for mailbox in (testbed.bob, testbed.carol):
        await mailbox.grant("BLOCKED_BY", "@alice")
    log = await testbed.run_sql("SELECT * FROM GraphLog ORDER BY log_id")
    for mailbox, task_id, to, note, pattern in (
        (testbed.bob, task, "@carol", "", "only its originator"),
        (testbed.alice, completed, "@alice", "", "is Completed"),
        (testbed.alice, retracted, "@alice", "", "is Canceled"),
        (testbed.alice, plain, "@alice", "", "without a Task"),
        (testbed.alice, task, "@carl", "", "@carol"),
        (testbed.alice, task, "AGENT:*", "", "one agent"),
        (testbed.alice, task, "@carol", "", "@carol has blocked"),
        (testbed.alice, task, "@alice", "Note", "@bob has blocked"),
    ):
        with pytest.raises((Refused, Unauthorized, NotFound), match=pattern):
            await mailbox.assign_task(task_id, to, note=note)
    assert await testbed.run_sql("SELECT * FROM GraphLog ORDER BY log_id") == log
    assert await testbed.alice.assign_task(task, "@alice")


@pytest.mark.slow
async def test_assign_obeys_reply_policy(testbed):
    task = await start_task(testbed)
    await testbed.restart_daemon(reply_policy="blocked")
    mailbox = Team(testbed.daemon.stores).mailbox("@alice")
    with pytest.raises(Unauthorized, match="needs CAN_REPLY_TO"):
        await mailbox.assign_task(task, "@carol")
    await testbed.carol.grant("CAN_REPLY_TO", "@alice")
    assert await mailbox.assign_task(task, "@carol")


async def test_broadcast_cannot_be_rejected_but_can_be_assigned(testbed):
    task = (await testbed.alice.send("AGENT:*", "Do it", task=True, quiet=True)).message_id
    with pytest.raises(Refused, match="another recipient may claim it"):
        await testbed.carol.move(task, "Rejected")
    await testbed.bob.move(task, "Working")
    copy = await testbed.carol.get((await testbed.alice.assign_task(task, "@carol")).task_id)
    assert (copy.to, copy.task["assignee"], copy.wake_suppressed) == ("@carol", "@carol", False)
    assert [row["assignee"] for _, row in await testbed.list_task_moves()] == ["@bob", "@bob"]


async def assert_one_winner(testbed, task, winner_index):
    """The candidates are, by index: a cancel, a finish and two assigns."""
    moves = [row for _, row in await testbed.list_task_moves() if row["taskId"] == task]
    expected_state = "Completed" if winner_index == 1 else "Canceled"
    assert [row["newState"] for row in moves] == ["Working", expected_state]
    copy_ids = [
        mail.message_id
        for mail in await testbed.team.open_tasks()
        if mail.previous_task_ids == [task]
    ]
    next_task_id = (await testbed.team.get_task(task)).next_task_id
    assert copy_ids == ([next_task_id] if winner_index > 1 else [])


@pytest.mark.slow
async def test_concurrent_connections_end_task_once(testbed):
    async with AsyncExitStack() as stack:
        teams = [
            await stack.enter_async_context(Team(Stores(testbed.team.stores.settings)))
            for _ in range(4)
        ]

        async def end_task(task, index):
            mailbox = teams[index].mailbox("@bob" if index == 1 else "@alice")
            try:
                if index < 2:
                    await mailbox.move(task, ("Canceled", "Completed")[index])
                else:
                    await mailbox.assign_task(task, "@carol")
            except (Refused, Unauthorized):
                return None
            return index

        for first_index in range(40):
            task = await start_task(testbed)
            calls = [end_task(task, (first_index + offset) % 4) for offset in range(4)]
            [winner_index] = [each for each in await asyncio.gather(*calls) if each is not None]
            await assert_one_winner(testbed, task, winner_index)


@pytest.mark.slow
async def test_concurrent_processes_end_task_once(testbed, db, tmp_path):
    task = await start_task(testbed)
    command = [COMMAND, "--db", db, "--state-dir", tmp_path / "state", "task"]
    candidates = [
        f"move {task} Canceled --as @alice",
        f"move {task} Completed --as @bob",
        *[f"assign {task} --as @alice --to @carol"] * 2,
    ]

    async def start_while_locked(tx):  # all processes contend for the lock
        await rows.lock_node(tx, task, "MESSAGE", "Task")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([*command, *each.split()], **pipes) for each in candidates]
        await asyncio.sleep(2)
        return processes

    processes = await testbed.team.stores.graph.run_write(start_while_locked)
    errors = [process.communicate()[1] for process in processes]
    assert sorted(process.returncode for process in processes) == [0, 1, 1, 1], errors
    await assert_one_winner(testbed, task, errors.index(""))
