"""A person's actions from the dashboard."""

import pytest

from tests.support import only_sqlite
from wake_daemon.core import model_prompt
from wake_daemon.core.errors import Refused, Unauthorized


@pytest.fixture
def console(testbed):
    return testbed.team.get_console("@operator")


@pytest.fixture
async def question_id(testbed):
    task_id = (await testbed.alice.send("@bob", "Job", "Details", task=True)).message_id
    await testbed.bob.move(task_id, "Working")
    await testbed.bob.move(task_id, "InputRequired", note="Which branch?")
    return task_id


async def test_answer_wakes_assignee_under_the_persons_name(testbed, console, question_id):
    await testbed.subscribe_webhook("@bob", for_model=True)
    await testbed.bob.mark_read(question_id)
    await testbed.run_until_idle()
    await console.answer_task(question_id[8:16], "Use main.")
    await testbed.run_until_idle()
    (wake,) = testbed.list_wakes("@bob")
    prompt = model_prompt.render_wake(wake).text
    assert "to Working by @operator" in prompt and "| Use main." in prompt
    with pytest.raises(Refused, match="the Task is Working; expected InputRequired"):
        await console.answer_task(question_id, "Again")
    assert (await testbed.bob.move(question_id, "Completed")).success


async def test_answer_to_removed_assignee_is_refused(testbed, console, question_id):
    await testbed.team.add_agents("@bob", role="worker")
    assert (await testbed.team.remove_agent("@bob")).roles == ["role:worker"]
    with pytest.raises(Refused, match="@bob was removed"):
        await console.answer_task(question_id, "Use main.")
    assert (await console.assign_task(question_id, "@carol")).task_id


async def test_cancel_notifies_both_parties(testbed, console, question_id):
    await testbed.bob.mark_read(question_id)
    for name in ("@alice", "@bob"):
        await testbed.subscribe_webhook(name)
    await testbed.run_until_idle()
    await console.cancel_task(question_id, "Not needed")
    await testbed.run_until_idle()
    move = (await testbed.team.get_task(question_id)).moves[-1]
    assert (move.actor, move.new_state, move.note) == ("@operator", "Canceled", "Not needed")
    for name in ("@alice", "@bob"):
        assert testbed.list_delivered_ids(name) == [move.source_event_id]


async def test_assign_keeps_originator_and_names_the_person(testbed, console, question_id):
    copy_id = (await console.assign_task(question_id, "carol")).task_id
    copy = await testbed.carol.get(copy_id)
    assert (copy.sender, copy.body, copy.task["state"]) == ("@alice", "Details", "Submitted")
    assert (copy.notes[-1].actor, copy.notes[-1].note) == ("@operator", "Assigned to @carol.")


@only_sqlite
async def test_person_is_addressable_but_no_team_member(testbed, console):
    await testbed.restart_daemon(reply_policy="blocked")
    testbed.team.stores.settings = testbed.daemon.stores.settings
    first, repeat = [
        await console.send_message("@bob", "Hello", idempotency_key="one") for _ in range(2)
    ]
    assert first == repeat
    assert [mail.sender for mail in await testbed.bob.inbox()] == ["@operator"]
    await testbed.bob.send("@operator", "Hi", reply_to=first.message_id)
    assert "@operator" not in [agent.id for agent in await testbed.team.agents()]


@only_sqlite
async def test_working_agents_name_and_empty_answer_are_refused(testbed, console, question_id):
    await testbed.subscribe_webhook("@alice")
    with pytest.raises(Unauthorized, match="@alice is a working agent"):
        await testbed.team.get_console("@alice").answer_task(question_id, "Yes")
    with pytest.raises(Refused, match="note is empty"):
        await console.answer_task(question_id, " ")
    assert (await testbed.team.get_task(question_id)).task["state"] == "InputRequired"
