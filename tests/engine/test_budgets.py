"""Budgets and pauses hold only the wakes within their scope."""

import asyncio

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT


@only_sqlite
async def test_team_budget_stops_message_loop_and_wakes_uninvolved_agent(testbed):
    await testbed.restart_daemon(gap=0)
    members = await testbed.team.add_agents(*(f"@member{index}" for index in range(8)))
    for agent in (*members, "@carol"):
        await testbed.subscribe_webhook(agent)

    async def send_round():
        for sender, recipient in zip(members, [*members[1:], members[0]], strict=True):
            await testbed.team.mailbox(sender).send(recipient, "ping")
        await testbed.run_until_idle()

    for _ in range(39):
        await send_round()
    assert len(testbed.transport.wakes) == 300
    urgent = await testbed.alice.send("@carol", "down", task=True, priority="high")
    await send_round()
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@carol") == [urgent.message_id]
    assert len(testbed.transport.wakes) == 301


@pytest.mark.parametrize(("reader", "other"), [("@bob", "@carol"), ("@carol", "@bob")])
async def test_dropped_wake_spends_no_team_budget(testbed, reader, other):
    await testbed.restart_daemon(team_budget=1)
    await testbed.team.pause()
    message_ids = {}
    for agent in ("@bob", "@carol"):
        await testbed.subscribe_webhook(agent)
        message_ids[agent] = (await testbed.alice.send(agent, "hi")).message_id
    await testbed.run_until_idle()
    await testbed.team.mailbox(reader).mark_read(message_ids[reader])
    await testbed.team.resume()
    await testbed.advance_time(5)
    assert (testbed.list_delivered_ids(reader), testbed.list_delivered_ids(other)) == (
        [],
        [message_ids[other]],
    )


async def subscribe_per_tag(testbed, tags):
    for tag in tags:
        url, filters = f"http://127.0.0.1:9/{tag}", {"taggedConcepts": [tag]}
        await testbed.subscribe_webhook("@bob", webhook=url, filters=filters)


async def test_attempts_in_flight_count_against_agent_budget(testbed):
    await testbed.restart_daemon(agent_budget=2)
    await subscribe_per_tag(testbed, "abcd")
    release = asyncio.Event()

    async def answer_after_release(wake):
        await release.wait()
        return SENT

    testbed.transport.response = answer_after_release
    for tag in "abcd":
        await testbed.alice.send("@bob", "hi", tags=[tag])
        await testbed.daemon.log_source.run_step()
    release.set()
    await testbed.advance_time(60)
    assert len(testbed.transport.attempts) == 2


async def test_failed_attempt_returns_its_budget_to_the_held_route(testbed):
    await testbed.restart_daemon(agent_budget=1)
    await subscribe_per_tag(testbed, "ab")

    async def fail_first_route(wake):
        is_first = wake.route == testbed.transport.attempts[0].route
        return RETRY if is_first else SENT

    testbed.transport.response = fail_first_route
    await testbed.alice.send("@bob", "hi", tags=["a", "b"])
    await testbed.run_until_idle()
    assert len(testbed.list_wakes("@bob")) == 1


async def test_team_resume_keeps_pause_of_one_agent(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.team.pause("@bob")
    await testbed.team.pause()
    await testbed.team.resume()
    sent = await testbed.alice.send("@bob", "hi")
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == []
    await testbed.team.resume("@bob")
    await testbed.advance_time(1)
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]
