"""`agent remove`: what happens to the agent's mail, Tasks, routes, tokens and timers."""

import pytest

from tests.support.testbed import SENT
from wake_daemon import NotFound
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.services import tokens


async def test_removal_reports_each_effect_and_keeps_unread_mail(testbed):
    team = testbed.team
    subscription_ids = await testbed.subscribe_webhook("@bob")
    await testbed.subscribe_webhook("@carol")
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 400")
    await testbed.alice.send("@bob", "Undeliverable")
    await testbed.run_until_idle()
    (dead_wake,) = await team.dead()
    testbed.transport.response = SENT
    await team.pause("@bob")
    pending = (await testbed.alice.send("@bob", "Pending")).message_id
    sent_task = (await testbed.bob.send("@carol", "Subtask", task=True)).message_id
    token = await tokens.issue_token(team.stores, tokens.AGENT, "@bob")
    timers = [
        await mailbox.schedule_message(to, "Later", delay="1h")
        for mailbox, to in ((testbed.bob, "@carol"), (testbed.alice, "@bob"))
    ]
    await testbed.run_until_idle()

    removal = await team.remove_agent("bob")
    await testbed.advance_time(60)

    assert (removal.agent, removal.unread, removal.token_ids) == ("@bob", 2, [token.id])
    assert set(removal.subscription_ids) == set(subscription_ids.values())
    assert set(removal.schedule_ids) == {timer.schedule_id for timer in timers}
    assert removal.dismissed_wakes == [dead_wake.event_id]
    assert [task.task_id for task in removal.canceled_tasks] == [sent_task]
    assert "to Canceled" in testbed.list_wakes("@carol")[-1].describe_event(
        testbed.list_wakes("@carol")[-1].events[-1].event
    )
    status = await team.status()
    assert [agent.id for agent in status.agents] == ["@alice", "@carol"]
    assert (status.waiting, status.dead, status.timers) == (0, 0, 0)
    assert testbed.list_wakes("@bob") == []
    assert await tokens.authenticate_token(team.stores, token.token) is None

    assert await team.add_agents("@bob") == ["@bob"]
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [pending]


async def test_removed_agent_neither_sends_nor_receives(testbed):
    await testbed.bob.send("@alice", "Earlier")
    await testbed.team.remove_agent("@bob")
    for call in (
        lambda: testbed.alice.send("@bob", "Hello"),
        lambda: testbed.bob.send("@alice", "Hello"),
        lambda: testbed.subscribe_webhook("@bob"),
    ):
        with pytest.raises(NotFound, match="@bob was removed"):
            await call()
    await testbed.alice.send("AGENT:*", "Broadcast")
    assert (await testbed.team.remove_agent("@bob")).unread == 0
    assert len(await testbed.alice.inbox(sender="@bob")) == 1
    with pytest.raises(NotFound, match="unknown agent"):
        await testbed.team.remove_agent("@nobody")


async def test_assigned_task_stays_open_and_its_originator_is_notified(testbed):
    await testbed.subscribe_webhook("@alice")
    task = (await testbed.alice.send("@bob", "Review", task=True)).message_id
    await testbed.bob.move(task, "Working")
    removal = await testbed.team.remove_agent("@bob")
    assert [(each.task_id, each.originator) for each in removal.open_tasks] == [(task, "@alice")]
    await testbed.advance_time(90, stride=10)
    assert testbed.list_delivered_ids("@alice")[-1].startswith(f"STALL:{task}:")
    copy = await testbed.alice.assign_task(task, "@carol")
    assert [each.message_id for each in await testbed.team.open_tasks()] == [copy.task_id]


async def test_restored_agent_is_not_reported_as_gone(testbed):
    await testbed.subscribe_webhook("@alice")
    await testbed.alice.send("@bob", "Review", task=True)
    await testbed.team.remove_agent("@bob")
    await testbed.team.add_agents("@bob")
    await testbed.advance_time(90, stride=10)
    assert testbed.list_wakes("@alice") == []


@pytest.mark.slow
def test_remove_command_disconnects_harness_and_prints_each_effect(program):
    (project := program.directory / "project").mkdir()
    program("connect", "claude", "--as", "@bob", "--folder", project)
    program("agent", "add", "@alice")
    task = program("send", "--as", "@alice", "--to", "@bob", "--subject", "Review", "--task")
    output = program.run_command("agent", "remove", "@bob").stdout
    assert "1 unread message" in output and f"task assign {task['messageId']} --as @alice" in output
    assert str(project) in output and list(project.iterdir()) == []
