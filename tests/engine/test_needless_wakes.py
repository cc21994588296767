"""An event that requires no action from its agent starts no turn."""

import pytest

from tests.support import only_sqlite
from tests.support.testbed import SENT, UNKNOWN, list_source_ids


async def send_task_to_busy_agent(testbed, to="@bob", **options):
    await testbed.subscribe_webhook("@bob")
    await testbed.team.report("@bob", "busy")
    task_id = (await testbed.alice.send(to, "job", task=True, **options)).message_id
    await testbed.run_until_idle()
    return task_id


async def report_idle(testbed):
    await testbed.team.report("@bob", "idle")
    await testbed.advance_time(10)


@pytest.mark.parametrize("ending", ["cancel", "retract", "expire"])
async def test_task_that_ends_before_its_wake_wakes_nobody(testbed, ending):
    task_id = await send_task_to_busy_agent(testbed, ttl=30)
    if ending == "cancel":
        await testbed.alice.move(task_id, "Canceled")
    elif ending == "retract":
        await testbed.alice.retract(task_id)
    await testbed.advance_time(40, stride=40)
    await report_idle(testbed)
    assert testbed.transport.attempts == []


@pytest.mark.parametrize("notified_by", ["read", "woken", "possibly woken"])
async def test_cancellation_wakes_agent_that_knows_the_task(testbed, notified_by):
    task_id = await send_task_to_busy_agent(testbed)
    if notified_by == "read":
        await testbed.bob.mark_read(task_id)
    else:
        testbed.transport.response = SENT if notified_by == "woken" else UNKNOWN
        await report_idle(testbed)
    await testbed.alice.move(task_id, "Canceled")
    testbed.transport.response = SENT
    await report_idle(testbed)
    await testbed.advance_time(60)
    ((cancellation_id, _),) = await testbed.list_task_moves()
    assert list_source_ids(testbed.list_wakes("@bob")[-1]) == [cancellation_id]


@pytest.mark.parametrize("states", [["Working"], ["Working", "Completed"]])
async def test_broadcast_task_taken_by_another_agent_wakes_nobody(testbed, states):
    task_id = await send_task_to_busy_agent(testbed, "AGENT:*")
    for state in states:
        await testbed.carol.move(task_id, state)
    await report_idle(testbed)
    assert testbed.transport.attempts == []


@only_sqlite
async def test_task_sent_in_a_final_state_still_wakes(testbed):
    await testbed.subscribe_webhook("@bob")
    sent = await testbed.alice.send("@bob", "result", task={"state": "Completed"})
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]


async def test_blocked_agent_causes_no_wake(testbed):
    await testbed.restart_daemon(agent_budget=3)
    await testbed.subscribe_webhook("@bob")
    await testbed.bob.grant("BLOCKED_BY", "@alice")
    for _ in range(3):
        await testbed.alice.grant("CAN_REPLY_TO", "@bob")
        await testbed.alice.send("AGENT:*", "noise")
        await testbed.advance_time(6)
        await testbed.alice.revoke("CAN_REPLY_TO", "@bob")
    sent = await testbed.carol.send("@bob", "hi")
    await testbed.advance_time(6)
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]


async def test_nudge_needs_unread_mail_or_open_task(testbed):
    await testbed.restart_daemon(
        nudge=True, coordinator="@alice", idle_threshold=2, idle_cooldown=0
    )
    await testbed.subscribe_webhook("@alice")
    await testbed.bob.mark_read((await testbed.alice.send("@bob", "hi")).message_id)
    await testbed.advance_time(10)
    assert testbed.transport.attempts == []
    await testbed.bob.mark_read((await testbed.alice.send("@bob", "job", task=True)).message_id)
    await testbed.advance_time(10)
    assert len(testbed.list_wakes("@alice")) == 1


@only_sqlite
async def test_pending_nudge_is_dropped_once_the_mail_is_read(testbed):
    await testbed.restart_daemon(nudge=True, coordinator="@alice", idle_threshold=2)
    await testbed.subscribe_webhook("@alice")
    await testbed.team.pause("@alice")
    sent = await testbed.alice.send("@bob", "hi")
    await testbed.advance_time(10)
    await testbed.bob.mark_read(sent.message_id)
    await testbed.team.resume("@alice")
    await testbed.advance_time(10)
    assert testbed.transport.attempts == []
