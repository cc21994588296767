"""The triggers that log Task moves for writers that append no typed GraphLog row."""

import json
import uuid

import pytest

from tests.support import require_shared_file
from tests.support.sqlite import execute_script, open_sqlite
from wake_daemon.core.tasks import parse_snapshot
from wake_daemon.neo import takeover

SET_STATE = "UPDATE Nodes SET data = json_set(data, '$.properties.task.state', ?) WHERE id IN ?"
INSERT_TYPED_ROW = """INSERT INTO GraphLog (entity_id, entity_type, event_id, event_payload)
    VALUES (?, 'task_state_changed', ?, ?)"""


async def create_task(testbed, to="@bob"):
    return (await testbed.alice.send(to, "Work", task=True)).message_id


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_trigger_logs_each_state_change(testbed):
    await testbed.subscribe_webhook("@alice", window=0)
    await testbed.restart_daemon()
    await takeover.attach_takeover(testbed.daemon)
    task = await create_task(testbed)
    for state in ("Working", "Working", "Completed"):
        await testbed.run_sql(SET_STATE, state, [task])
    await testbed.bob.mark_read(task)
    await testbed.run_until_idle()
    rows = await testbed.list_task_moves()
    assert testbed.list_delivered_ids("@alice") == [key for key, _ in rows]
    assert {uuid.UUID(key).version for key, _ in rows} == {4}
    snapshots = [parse_snapshot(task, json.dumps(payload)) for _, payload in rows]
    assert [(s.previous_state, s.new_state, s.originator, s.inferred_actor) for s in snapshots] == [
        ("Submitted", "Working", "@alice", "@bob"),
        ("Working", "Completed", "@alice", "@bob"),
    ]


async def test_broadcast_assignee_requires_recorded_claim(neo_testbed):
    await neo_testbed.restart_daemon()
    unrecorded, claimed = (
        await create_task(neo_testbed, "AGENT:*"),
        await create_task(neo_testbed, "AGENT:*"),
    )
    await neo_testbed.carol.move(claimed, "Working")
    await neo_testbed.run_sql(SET_STATE, "Expired", [unrecorded, claimed])
    assignees = {
        row["taskId"]: row["assignee"] for _, row in (await neo_testbed.list_task_moves())[1:]
    }
    assert assignees == {unrecorded: None, claimed: "@carol"}


async def test_own_move_logs_one_row_and_keeps_trigger_rows(neo_testbed):
    await neo_testbed.restart_daemon()
    task = await create_task(neo_testbed)
    await neo_testbed.run_sql(SET_STATE, "Working", [task])
    await neo_testbed.bob.move(task, "InputRequired")
    await neo_testbed.alice.move(task, "Working")
    moves = [(row["newState"], row.get("actor")) for _, row in await neo_testbed.list_task_moves()]
    assert moves == [("Working", None), ("InputRequired", "@bob"), ("Working", "@alice")]


async def test_sweep_with_own_rows_leaves_one_per_task(neo_testbed):
    await neo_testbed.restart_daemon()
    tasks = sorted([await create_task(neo_testbed) for _ in range(5)])

    async def expire_tasks(tx):
        await tx.run_query(SET_STATE, "Expired", tasks)
        await tx.run_for_each(
            INSERT_TYPED_ROW, [(task, task, '{"newState": "Expired"}') for task in tasks]
        )

    await neo_testbed.team.stores.graph.run_write(expire_tasks)
    assert [key for key, _ in await neo_testbed.list_task_moves()] == tasks


async def test_detach_removes_triggers_and_indexes(program):
    def list_schema_names():
        with open_sqlite(program.db) as db:
            names = db.execute("SELECT name FROM sqlite_master UNION SELECT id FROM SchemaVersion")
            return {name for (name,) in names}

    assert "--neo" in program.expect_refusal("neo", "detach")
    execute_script(program.db, require_shared_file("neo-13.1/graph.sql").read_text())
    before = list_schema_names()
    program("neo", "attach")
    assert {"wake_stand_in", "wake_stand_down"} < list_schema_names()
    program("neo", "detach")
    assert list_schema_names() - before == {
        "idx_graph_log_event_id"
    }  # later Neo versions create it too
    assert before < list_schema_names()
