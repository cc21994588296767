"""A wake ends with its turn: repeats, limits, interrupts and one turn at a time."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.testbed import SENT, UNKNOWN, list_source_ids
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Handover, Outcome, OutcomeKind
from wake_daemon.core.digest_inputs import HandoverRecorded

FAILED_COMMAND = Outcome(OutcomeKind.UNKNOWN, "exit status 1", is_failed_turn=True)
KILLED_COMMAND = Outcome(OutcomeKind.UNKNOWN, "killed after 600 s")


async def send_message(testbed):
    return (await testbed.alice.send("@bob", "Hello")).message_id


async def start_first_turn(testbed):
    """Return the id of a message whose wake @bob's harness is processing."""
    await testbed.subscribe_harness("@bob")
    message_id = await send_message(testbed)
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.list_wakes("@bob")[-1])
    return message_id


async def end_turn(testbed, signal, reset_at=None):
    await testbed.report_signal("@bob", signal, reset_at)
    await testbed.run_until_idle()


async def start_repeated_turn(testbed):
    """Advance to the route's due time, and start its turn. Return the seconds that passed."""
    wake_count = len(testbed.list_wakes("@bob"))
    ((due_at,),) = await testbed.run_sql(
        "SELECT due_at FROM routes WHERE agent = '@bob'", store="ledger"
    )
    delay = due_at - testbed.clock.get_time()
    await testbed.advance_time(delay - 1, stride=3600)
    assert len(testbed.list_wakes("@bob")) == wake_count
    await testbed.advance_time(1)
    (wake,) = testbed.list_wakes("@bob")[wake_count:]
    await testbed.start_turn(wake)
    return delay


async def hand_over_with_unknown_outcome(testbed):
    """Return the id of a message whose wake @bob's harness may have received."""

    async def offer_wake(wake):
        await testbed.report_digest(wake, HandoverRecorded(Handover(method="queue")))
        return UNKNOWN

    await testbed.subscribe_harness("@bob")
    accept_wake, testbed.transport.response = testbed.transport.response, offer_wake
    message_id = await send_message(testbed)
    await testbed.run_until_idle()
    testbed.transport.response = accept_wake
    return message_id


def list_alert_kinds(testbed):
    wakes = testbed.list_wakes("@carol")
    return [queued.event.payload["kind"] for wake in wakes for queued in wake.events]


@pytest.mark.parametrize("signal", [AgentSignal.TURN_FAILED, AgentSignal.SESSION_ENDED])
async def test_failed_turn_is_repeated_although_its_mail_was_read(testbed, signal):
    message_id = await start_first_turn(testbed)
    await testbed.bob.mark_read(message_id)
    await end_turn(testbed, signal)
    assert await start_repeated_turn(testbed) < 60
    await end_turn(testbed, AgentSignal.TURN_ENDED)
    await testbed.advance_time(7200, stride=3600)
    first, second = testbed.transport.attempts
    assert (second.id, second.repeat_count, second.may_have_arrived) == (first.id, 1, False)
    assert list_source_ids(second) == [message_id]


async def test_failed_turn_is_not_repeated_for_retracted_mail(testbed):
    message_id = await start_first_turn(testbed)
    await testbed.alice.retract(message_id)
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    await testbed.advance_time(60)
    assert len(testbed.transport.attempts) == 1
    assert (await testbed.team.status()).dropped == 1


async def test_new_mail_joins_repeat_without_shortening_backoff(testbed):
    first_id = await start_first_turn(testbed)
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    second_id = await send_message(testbed)
    await testbed.run_until_idle()
    assert await start_repeated_turn(testbed) == 5
    assert list_source_ids(testbed.transport.wakes[-1]) == [first_id, second_id]


async def test_wake_is_dead_after_12_repeats_with_one_alert_at_second_failure(testbed):
    await testbed.restart_daemon(alert_agent="@carol")
    await testbed.subscribe_webhook("@carol", window=0)
    await start_first_turn(testbed)
    delays = []
    for failure_count in range(1, 13):
        await end_turn(testbed, AgentSignal.TURN_FAILED)
        delays.append(await start_repeated_turn(testbed))
        assert list_alert_kinds(testbed) == ["failing"] * (failure_count >= 2)
    assert all(later == min(2 * earlier, 3600) for earlier, later in pairwise(delays))
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    await testbed.advance_time(7200, stride=3600)
    (dead,) = await testbed.team.dead()
    assert [wake.id for wake in testbed.list_wakes("@bob")] == [dead.event_id] * 13
    assert list_alert_kinds(testbed) == ["failing", "dead"]

    await testbed.team.retry()
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.list_wakes("@bob")[13])
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    assert await start_repeated_turn(testbed) == delays[0]


async def test_each_repeat_counts_against_budget(testbed):
    await testbed.restart_daemon(agent_budget=3)
    await start_first_turn(testbed)
    for _ in range(2):
        await end_turn(testbed, AgentSignal.TURN_FAILED)
        await start_repeated_turn(testbed)
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    await testbed.advance_time(600)
    assert len(testbed.transport.attempts) == 3
    assert "budget" in {alert.kind for alert in (await testbed.team.status()).alerts}


async def test_usage_limit_waits_for_reset_time(testbed):
    await start_first_turn(testbed)
    await end_turn(testbed, AgentSignal.LIMIT_REACHED, testbed.clock.get_time() + 9000)
    await testbed.report_signal("@bob", AgentSignal.PROMPT_IDLE)
    await send_message(testbed)
    await testbed.run_until_idle()
    assert await start_repeated_turn(testbed) == 9000
    assert len({wake.id for wake in testbed.transport.attempts}) == 1


@pytest.mark.parametrize("resumed_agent", ["@bob", None])
async def test_resume_ends_usage_limit(testbed, resumed_agent):
    await start_first_turn(testbed)
    await end_turn(testbed, AgentSignal.LIMIT_REACHED, testbed.clock.get_time() + 9000)
    await testbed.team.resume(resumed_agent)
    await testbed.run_until_idle()
    first, second = testbed.transport.attempts
    assert first.id == second.id


@pytest.mark.parametrize("signal", [AgentSignal.TURN_ENDED, AgentSignal.TURN_INTERRUPTED])
async def test_completed_or_interrupted_turn_is_not_repeated(testbed, signal):
    first_id = await start_first_turn(testbed)
    await end_turn(testbed, signal)
    await testbed.advance_time(7200, stride=3600)
    second_id = await send_message(testbed)
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [first_id, second_id]


async def test_end_of_another_turn_leaves_accepted_wake_claimed(testbed):
    await testbed.subscribe_harness("@bob")
    await send_message(testbed)
    await testbed.run_until_idle()
    await end_turn(testbed, AgentSignal.TURN_ENDED)
    assert (await testbed.team.status()).completed == 0
    await testbed.start_turn(testbed.transport.wakes[0])


@pytest.mark.parametrize("has_started", [False, True])
async def test_claim_survives_daemon_restart(testbed, has_started):
    await testbed.subscribe_harness("@bob")
    await send_message(testbed)
    await testbed.run_until_idle()
    (wake,) = testbed.transport.attempts
    if has_started:
        await testbed.start_turn(wake)
    await testbed.restart_daemon()
    await send_message(testbed)
    await testbed.advance_time(7200, stride=3600)
    assert len(testbed.transport.attempts) == 1
    await testbed.start_turn(wake)
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    await start_repeated_turn(testbed)
    assert testbed.transport.attempts[-1].id == wake.id


async def test_handover_with_unknown_outcome_keeps_read_mail(testbed):
    """Its turn can read the mail and fail while the route has no claim."""
    message_id = await hand_over_with_unknown_outcome(testbed)
    await testbed.bob.mark_read(message_id)
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [message_id]


async def test_turn_that_starts_during_stale_check_keeps_its_events(testbed):
    await testbed.alice.retract(await hand_over_with_unknown_outcome(testbed))
    attempts = testbed.daemon.attempts
    start_attempts = attempts.start_attempts

    async def start_turn_first(claims):
        attempts.start_attempts = start_attempts
        (wake,) = testbed.transport.attempts
        await testbed.start_turn(replace(wake, claim_token=claims[0].route.claim_token))
        await start_attempts(claims)

    attempts.start_attempts = start_turn_first
    await testbed.advance_time(10)
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    await testbed.advance_time(60)
    status = await testbed.team.status()
    assert (status.failed, status.dropped, status.waiting) == (1, 1, 0)


async def test_resubscription_does_not_announce_failed_wake_under_new_event_id(testbed):
    await start_first_turn(testbed)
    await end_turn(testbed, AgentSignal.TURN_FAILED)
    pending_id = await send_message(testbed)
    await testbed.run_until_idle()
    for subscription_id in (await testbed.subscribe_harness("@bob")).values():
        await testbed.team.unsubscribe(subscription_id)
    await testbed.advance_time(60)
    await testbed.subscribe_harness("@bob")
    await testbed.advance_time(60)
    assert list_source_ids(*testbed.transport.attempts[1:]) == [pending_id]


async def test_agent_with_two_routes_has_one_turn_at_a_time(testbed):
    await testbed.subscribe_harness("@bob", harness="codex")
    await testbed.subscribe_webhook("@bob")
    await testbed.subscribe_harness("@bob")
    await send_message(testbed)
    await testbed.advance_time(60)
    wakes = testbed.transport.attempts
    harness_wake, _ = sorted(wakes, key=lambda wake: wake.destination.adapter)
    await testbed.start_turn(harness_wake)
    await testbed.advance_time(65)
    assert sorted(wake.destination.adapter for wake in wakes) == ["harness", "webhook"]
    await end_turn(testbed, AgentSignal.TURN_ENDED)
    assert len({wake.route for wake in wakes}) == len(wakes) == 3


@pytest.mark.parametrize(("outcome", "expected_count"), [(FAILED_COMMAND, 13), (KILLED_COMMAND, 2)])
async def test_command_is_repeated_although_its_mail_was_read(testbed, outcome, expected_count):
    await testbed.team.subscribe("@bob", command="true")
    testbed.transport.response = outcome
    message_id = await send_message(testbed)
    await testbed.run_until_idle()
    await testbed.bob.mark_read(message_id)
    for _ in range(14):
        testbed.clock.advance(3600)
        await testbed.run_until_idle()
    (dead,) = await testbed.team.dead()
    assert [wake.id for wake in testbed.transport.attempts] == [dead.event_id] * expected_count
    testbed.transport.response = SENT
    await testbed.team.retry()
    await testbed.run_until_idle()
    status = await testbed.team.status()
    assert (status.failed, status.completed, status.wakes) == (expected_count, 1, 1)
