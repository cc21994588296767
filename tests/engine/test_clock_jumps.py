"""Timers after the wall clock is set or the machine is suspended."""

from tests.support.testbed import RETRY, SENT
from wake_daemon.core.events import IDLE

HOUR_SECONDS = 3600


def count_nudges(testbed):
    return [queued.event.kind for wake in testbed.transport.wakes for queued in wake.events].count(
        IDLE
    )


async def test_clock_jump_neither_triggers_nor_suppresses_nudge(testbed):
    await testbed.restart_daemon(nudge=True)
    await testbed.subscribe_webhook("@alice")
    for offset_seconds in (0, 0, 8 * HOUR_SECONDS, 0, -HOUR_SECONDS, 0):
        await testbed.bob.send("@carol", "Still at work")
        testbed.clock.wall_time += offset_seconds
        await testbed.advance_time(400, stride=200)
    assert count_nudges(testbed) == 0
    await testbed.advance_time(HOUR_SECONDS + 600, stride=300)
    assert count_nudges(testbed) == 1


async def test_clock_jump_does_not_exhaust_retries(testbed):
    await testbed.restart_daemon(retry_for=HOUR_SECONDS)
    await testbed.subscribe_webhook("@bob")
    testbed.transport.response = RETRY
    sent = await testbed.alice.send("@bob", "Hello")
    for offset_seconds in (0, 8 * HOUR_SECONDS, -HOUR_SECONDS):
        testbed.clock.wall_time += offset_seconds
        attempt_count = len(testbed.transport.attempts)
        await testbed.advance_time(61)
        assert 0 < len(testbed.transport.attempts) - attempt_count < 10
    assert await testbed.team.dead() == []
    testbed.transport.response = SENT
    await testbed.advance_time(61)
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]


async def test_window_and_busy_lease_expire_after_clock_is_set_back(testbed):
    await testbed.subscribe_webhook("@bob", window=30)
    await testbed.subscribe_webhook("@carol")
    await testbed.team.report("@carol", "busy", lease=30)
    sent = await testbed.alice.send("AGENT:*", "Hello")
    await testbed.advance_time(10)
    assert testbed.transport.attempts == []
    testbed.clock.wall_time -= HOUR_SECONDS
    await testbed.advance_time(30)
    assert (
        testbed.list_delivered_ids("@bob")
        == testbed.list_delivered_ids("@carol")
        == [sent.message_id]
    )


async def test_wake_is_sent_after_a_jump_forward_and_a_smaller_one_back(testbed):
    await testbed.subscribe_webhook("@bob", window=30)
    await testbed.run_until_idle()
    testbed.clock.wall_time += 8 * HOUR_SECONDS
    sent = await testbed.alice.send("@bob", "Hello")
    await testbed.daemon.log_source.run_step()  # the dispatcher's loop sees only the sum of both
    testbed.clock.wall_time -= HOUR_SECONDS
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]
