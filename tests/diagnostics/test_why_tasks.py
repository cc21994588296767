"""The answer of `why TASK` starts with the agent that keeps the Task open."""

import pytest

from tests.support import only_sqlite

pytestmark = only_sqlite


async def start_task(testbed):
    await testbed.subscribe_webhook("@bob")
    task_id = (await testbed.alice.send("@bob", "Fix the build", task=True)).message_id
    await testbed.run_until_idle()
    await testbed.bob.move(task_id, "Working")
    return task_id


@pytest.mark.parametrize(
    ("state", "expected"),
    [("gone", "is gone"), ("blocked", "is waiting at a dialog"), ("limited", "is at a usage")],
)
async def test_answer_names_stopped_assignee(testbed, get_trace, state, expected):
    task_id = await start_task(testbed)
    await testbed.team.report("@bob", state)
    await testbed.run_until_idle()
    answer = (await get_trace(task_id)).answer
    assert answer.startswith(f"the Task is Working and waits for @bob, who {expected}")
    assert (await get_trace(task_id, "@alice")).answer.startswith("@alice was not woken")


async def test_answer_names_idle_assignee_from_reminder_until_next_turn(testbed, get_trace):
    task_id = await start_task(testbed)
    await testbed.team.report("@bob", "idle")
    await testbed.run_until_idle()
    assert "waits for" not in (await get_trace(task_id)).answer
    await testbed.advance_time(700, stride=350)
    assert "waits for @bob, who has left it stalled" in (await get_trace(task_id)).answer
    await testbed.team.report("@bob", "busy")
    assert "waits for" not in (await get_trace(task_id)).answer


async def test_answer_has_alert_of_role_without_members(testbed, get_trace):
    await testbed.team.add_agents("@bob", role="reviewer")
    task_id = (await testbed.alice.send("role:reviewer", "Review", task=True)).message_id
    await testbed.team.remove_role_member("@bob", "reviewer")
    await testbed.advance_time(900, stride=150)
    assert (await get_trace(task_id)).answer.startswith("the operator has an alert")
