"""The screen and the agent's state reports determine when it is woken."""

import pytest
from structlog.testing import capture_logs

from tests.transports.tmux.support import (
    advance_clock,
    get_state_and_reason,
    list_alert_kinds,
    list_logged_alerts,
    send_and_dispatch,
)
from wake_daemon.transports.tmux.transport import LIMIT_RETRY_SECONDS

parametrize_limit_harnesses = pytest.mark.parametrize(
    "harness", ["codex", pytest.param("claude", marks=pytest.mark.slow)]
)


async def test_wake_is_sent_at_next_poll_after_busy_screen(testbed, bob):
    bob.set_attributes(busy=True)
    await send_and_dispatch(testbed)
    bob.set_attributes(busy=False)
    await testbed.advance_time(2)
    assert len(bob.turns) == 1


async def test_busy_report_expires_with_lease(testbed, bob):
    await testbed.team.report("@bob", "busy", lease=600)
    await send_and_dispatch(testbed)
    await advance_clock(testbed, 599)
    assert bob.received == ""
    await advance_clock(testbed, 1)
    assert len(bob.turns) == 1


async def test_long_turn_costs_no_attempt_and_merges_wakes(testbed, bob):
    bob.set_attributes(busy=True)
    await testbed.team.report("@bob", "busy", lease=600)  # the screen stays busy after it expires
    for index in range(12):
        await send_and_dispatch(testbed, f"number {index}")
        await advance_clock(testbed, 600)
    assert await testbed.run_sql("SELECT attempt_count FROM digests", store="ledger") == [(0,)]
    assert bob.received == ""
    bob.set_attributes(busy=False)
    await advance_clock(testbed)
    await advance_clock(testbed)
    assert len(bob.turns) == 1 and "12 events" in bob.turns[0]


@pytest.mark.parametrize("long_turns", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_turn_on_screen_marks_wake_seen(testbed, bob, long_turns):
    bob.set_attributes(long_turns=long_turns)
    await send_and_dispatch(testbed)
    await advance_clock(testbed, 600)
    assert len(bob.turns) == 1 and await list_alert_kinds(testbed) == []


@pytest.mark.slow
async def test_wake_without_turn_alerts_once(testbed, bob):
    bob.set_attributes(skips_turn=True)
    with capture_logs() as logs:
        await send_and_dispatch(testbed)
        await testbed.advance_time(3600, stride=600)
    assert list_logged_alerts(logs) == await list_alert_kinds(testbed) == ["unseen"]
    assert len(bob.turns) == 1
    assert [each.unread for each in (await testbed.team.status()).agents if each.id == "@bob"] == [
        1
    ]


@parametrize_limit_harnesses
async def test_usage_limit_alerts_once_and_holds_wake(testbed, bob):
    bob.set_attributes(history=[["go on", "limit"]], limited=True)
    with capture_logs() as logs:
        await send_and_dispatch(testbed)
        for _ in range(5):
            await advance_clock(testbed, 600)
    assert await get_state_and_reason(testbed) == ("limited", "its screen shows a usage limit")
    assert list_logged_alerts(logs) == ["limited"] and bob.received == ""
    bob.set_attributes(history=[["go on", "limit"], ["go on", True]], limited=False)
    await advance_clock(testbed)
    assert len(bob.turns) == 1 and await list_alert_kinds(testbed) == []


@parametrize_limit_harnesses
async def test_usage_limit_is_retried_hourly(testbed, bob):
    bob.set_attributes(limited=True)
    with capture_logs() as logs:
        await send_and_dispatch(testbed, "first")  # this wake hits the limit
        await send_and_dispatch(testbed, "second")
        for _ in range(4):
            await advance_clock(testbed, LIMIT_RETRY_SECONDS / 4)
    assert (len(bob.read_log("rejected")), list_logged_alerts(logs)) == (2, ["limited"])
    bob.set_attributes(limited=False)
    for _ in range(4):
        await advance_clock(testbed, LIMIT_RETRY_SECONDS / 2)
    assert len(bob.turns) == 1 and "2 events" in bob.turns[0]


async def test_pause_holds_mail_until_resume(testbed, bob, start_agent):
    carol = start_agent("hers", "claude")
    await testbed.team.subscribe("@carol", tmux="hers")
    await testbed.team.pause("@bob")
    await send_and_dispatch(testbed, priority="high")
    await send_and_dispatch(testbed, to="@carol")
    await testbed.team.pause()
    await send_and_dispatch(testbed, to="AGENT:*")
    await testbed.restart_daemon()
    await advance_clock(testbed, 8 * 3600)
    assert (bob.received, len(carol.turns)) == ("", 1)
    assert (await get_state_and_reason(testbed))[
        1
    ] == "paused by the operator" and await list_alert_kinds(testbed) == []
    await testbed.team.resume()
    await testbed.team.resume("@bob")
    await advance_clock(testbed)
    assert (len(bob.turns), len(carol.turns)) == (1, 2) and "2 events" in bob.turns[0]


@pytest.mark.parametrize("budget", [1, pytest.param(10, marks=pytest.mark.slow)])
async def test_budget_stops_message_cycle_and_alerts_once(testbed, start_agent, receiver, budget):
    recipients = {"@alice": "@bob", "@bob": "@carol", "@carol": "@alice"}
    await testbed.team.add_agents("@dave", "@operator")
    agents = {name: start_agent(name[1:]) for name in [*recipients, "@dave"]}
    for name in agents:
        await testbed.team.subscribe(name, tmux=name[1:])
    await testbed.subscribe_webhook("@operator", webhook=receiver.url)
    await testbed.restart_daemon(agent_budget=budget, team_budget=100, alert_agent="@operator")
    reply_counts = dict.fromkeys(recipients, 0)

    async def relay_messages(step_count):
        for _ in range(step_count):
            await advance_clock(testbed)
            for name, recipient in recipients.items():
                if len(agents[name].turns) > reply_counts[name]:
                    reply_counts[name] += 1
                    await testbed.team.mailbox(name).send(recipient, "your turn")

    with capture_logs() as logs:
        await testbed.carol.send("@alice", "your turn")
        await relay_messages(3 * budget + 20)
    assert list(reply_counts.values()) == [budget] * 3
    assert list_logged_alerts(logs) == await list_alert_kinds(testbed) == ["budget"]
    (post,) = receiver.posts
    assert "`wake-daemon resume @alice` lifts it" in post.body.decode()
    assert (await testbed.team.status()).waiting == 1
    await send_and_dispatch(testbed, to="@dave")
    assert len(agents["@dave"].turns) == 1
    await testbed.team.resume("@alice")
    await advance_clock(testbed)
    assert len(agents["@alice"].turns) == budget + 1


async def test_alert_route_is_exempt_from_budget(testbed, bob, receiver):
    await testbed.subscribe_webhook("@carol", webhook=receiver.url)
    await testbed.restart_daemon(team_budget=1, alert_agent="@carol")
    for _ in range(3):
        await send_and_dispatch(testbed)
        await advance_clock(testbed)
    assert len(bob.turns) == 1
    (post,) = receiver.posts
    assert "the team is over the team budget" in post.body.decode()


@pytest.mark.parametrize("agent", ["@bob", None])
async def test_resume_ends_a_usage_limit_hold(testbed, bob, agent):
    bob.set_attributes(history=[["go on", "limit"]])  # the notice stays after the limit has ended
    await send_and_dispatch(testbed)
    await advance_clock(testbed, 60)
    assert (await get_state_and_reason(testbed))[0] == "limited" and bob.received == ""
    await testbed.team.resume(agent)
    await testbed.run_until_idle()
    assert len(bob.turns) == 1 and await list_alert_kinds(testbed) == []
