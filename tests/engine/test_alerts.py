"""Which conditions alert, when, and on which routes."""

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import AgentState, Outcome, OutcomeKind
from wake_daemon.core.errors import NotFound, Refused
from wake_daemon.core.times import format_local_time

URL = "http://127.0.0.1:9/topic"


async def subscribe_operator(testbed, url=URL):
    await testbed.team.subscribe("@ops", webhook=url, format="text", alerts=True)


@pytest.fixture
async def testbed(testbed):
    await subscribe_operator(testbed)
    return testbed


def list_alerts(testbed, url=URL):
    return [
        queued.event.payload
        for wake in testbed.list_wakes("@ops")
        for queued in wake.events
        if queued.event.kind == "alert" and wake.destination.address == url
    ]


def list_changes(testbed, url=URL):
    return [("-" if "resolvedAt" in a else "+") + a["kind"] for a in list_alerts(testbed, url)]


async def skip_time(testbed, seconds):
    testbed.clock.advance(seconds)
    await testbed.run_until_idle()


async def start_turn(testbed):
    await testbed.subscribe_harness("@bob")
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.list_wakes("@bob")[-1])


async def test_dialog_in_a_turn_alerts_from_its_start_and_then_ends(testbed):
    await start_turn(testbed)
    opened_at = testbed.clock.get_time()
    for _ in range(2):
        await testbed.report_signal("@bob", AgentSignal.DIALOG_OPENED)
        assert list_changes(testbed) == []
        await skip_time(testbed, 150)
    assert f"at a dialog since {format_local_time(opened_at)}" in list_alerts(testbed)[0]["text"]
    await testbed.report_signal("@bob", AgentSignal.TOOL_FINISHED)
    for seconds in (0, 60):
        assert list_changes(testbed) == ["+blocked"]
        await skip_time(testbed, seconds)
    assert list_changes(testbed) == ["+blocked", "-blocked"]


@pytest.mark.slow
@pytest.mark.parametrize("state", ["blocked", "limited"])
async def test_stopped_agent_without_mail_alerts_only_within_its_lease(testbed, state):
    await testbed.team.report("@bob", state, lease=290)
    await testbed.team.report("@carol", state, lease=3600)
    await testbed.team.report("@alice", "gone", lease=3600)
    await skip_time(testbed, 300)
    (alert,) = list_alerts(testbed)
    assert alert["kind"] == state and "@carol" in alert["text"]


@pytest.mark.slow
async def test_gone_agent_alerts_five_minutes_after_its_mail(testbed):
    async def report_gone(wake):
        gone = Outcome(OutcomeKind.HELD, "no session", 30, AgentState.GONE)
        return gone if wake.agent == "@bob" else SENT

    await testbed.subscribe_harness("@bob")
    testbed.transport.response = report_gone
    await testbed.report_signal("@bob", AgentSignal.SESSION_ENDED)
    await skip_time(testbed, 3600)
    sent = await testbed.alice.send("@bob", "Hello")
    await testbed.advance_time(290, stride=30)
    assert list_changes(testbed) == []
    await testbed.advance_time(1800, stride=30)
    assert list_changes(testbed) == ["+gone"]
    await testbed.bob.mark_read(sent.message_id)
    await testbed.advance_time(120, stride=30)
    assert list_changes(testbed) == ["+gone", "-gone"]


@pytest.mark.slow
async def test_turn_of_two_hours_alerts(testbed):
    await start_turn(testbed)
    for seconds in (7199, 1):
        assert list_changes(testbed) == []
        await skip_time(testbed, seconds)
    assert list_changes(testbed) == ["+long_turn"]


@only_sqlite
async def test_alerts_route_ignores_budgets_and_the_team_pause(testbed):
    await testbed.restart_daemon(agent_budget=1, team_budget=1)
    await testbed.subscribe_webhook("@bob")
    for _ in range(2):
        await testbed.alice.send("AGENT:*", "Hello")
        await skip_time(testbed, 10)
    await skip_time(testbed, 10)
    assert list_changes(testbed) == ["+budget"]
    await testbed.team.pause()
    await testbed.team.resume("@bob")
    await skip_time(testbed, 30)
    assert list_changes(testbed) == ["+budget", "-budget"]
    await testbed.team.pause("@ops")
    sent = await testbed.alice.send("@ops", "Muted")
    await skip_time(testbed, 30)
    assert sent.message_id not in testbed.list_delivered_ids("@ops")


@pytest.mark.slow
async def test_new_route_gets_active_alerts_once_in_one_wake(testbed):
    for agent in ("@alice", "@bob"):
        await testbed.team.report(agent, "blocked", lease=3600)
    await skip_time(testbed, 300)
    await subscribe_operator(testbed, URL + "2")
    await skip_time(testbed, 10)
    await testbed.restart_daemon()
    await skip_time(testbed, 10)
    assert [len(wake.events) for wake in testbed.list_wakes("@ops")] == [2, 2]


@pytest.mark.slow
async def test_route_that_missed_a_whole_alert_gets_neither_start_nor_end(testbed):
    async def fail_first_route(wake):
        return RETRY if wake.destination.address == URL else SENT

    await subscribe_operator(testbed, URL + "2")
    testbed.transport.response = fail_first_route
    await testbed.team.report("@bob", "blocked", lease=310)
    for seconds in (300, 60, 60):
        await skip_time(testbed, seconds)
    testbed.transport.response = SENT
    await testbed.advance_time(120)
    assert list_changes(testbed) == []
    assert list_changes(testbed, URL + "2") == ["+blocked", "-blocked"]


@pytest.mark.slow
async def test_alert_about_the_alerts_route_uses_its_agents_other_route(testbed):
    async def refuse_first_route(wake):
        return Outcome(OutcomeKind.REFUSED, "HTTP 410") if wake.destination.address == URL else SENT

    await testbed.subscribe_webhook("@ops", webhook=URL + "2")
    testbed.transport.response = refuse_first_route
    await testbed.alice.send("@ops", "Hello")
    await testbed.advance_time(300)
    assert list_changes(testbed, URL + "2") == ["+dead"]
    assert len(await testbed.team.dead()) == 2  # the mail, and the alert about it


@pytest.mark.slow
async def test_person_is_not_nudged(testbed):
    await testbed.restart_daemon(nudge=True, idle_threshold=60)
    await testbed.subscribe_webhook("@bob")
    await testbed.bob.send("@alice", "Hello", task=True)
    await testbed.advance_time(200)
    (wake,) = testbed.transport.wakes
    assert wake.agent == "@bob" and wake.events[0].event.payload["teamSize"] == 3


@only_sqlite
async def test_invalid_options_are_refused_and_create_no_agent(testbed):
    for agent, options in (
        ("@new", {"webhook": "ntfy.sh/topic", "alerts": True}),
        ("@new", {"webhook": URL, "format": "xml", "alerts": True}),
        ("@new", {"stdout": True, "format": "text", "alerts": True}),
        ("@new", {"webhook": URL, "for_model": True, "alerts": True}),
        ("@ops", {"webhook": URL, "for_model": True}),
    ):
        with pytest.raises(Refused):
            await testbed.team.subscribe(agent, **options)
    with pytest.raises(NotFound):
        await testbed.team.subscribe("@new", webhook=URL, format="text")
    await testbed.team.subscribe("@ops", webhook=URL, for_model=True, format="json", alerts=False)
