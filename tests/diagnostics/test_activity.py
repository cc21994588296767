"""The spans of the timeline chart, and the summary of a period."""

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.errors import Refused
from wake_daemon.core.times import format_iso
from wake_daemon.diagnostics import activity
from wake_daemon.store.graph import board
from wake_daemon.store.ledger import journal_window

START = 1_900_000_000.0


async def list_spans(testbed, **options):
    """Return (kind, start, end) in seconds since the test's start."""
    (lane,) = (await testbed.team.get_activity(**options)).lanes
    return [(span.kind, span.start - START, span.end - START) for span in lane.spans]


async def run_turn(testbed, seconds, signal):
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.transport.attempts[-1])
    testbed.clock.advance(seconds)
    await testbed.report_signal("@bob", signal)


async def test_spans_follow_a_pause_a_failed_turn_and_its_repeat(testbed):
    await testbed.subscribe_harness("@bob")
    await testbed.team.pause("@bob")
    await testbed.alice.send("@bob", "Hello")
    await testbed.advance_time(10)
    assert await list_spans(testbed) == [("wait", 0, 10)]
    await testbed.team.resume("@bob")
    await run_turn(testbed, 20, AgentSignal.TURN_FAILED)
    testbed.clock.advance(5)
    await run_turn(testbed, 40, AgentSignal.TURN_ENDED)
    testbed.clock.advance(25)
    expected = [("wait", 0, 10), ("failed_turn", 10, 30), ("wait", 30, 35), ("turn", 35, 75)]
    assert await list_spans(testbed) == await list_spans(testbed, agent="bob") == expected
    assert await list_spans(testbed, duration=50) == expected[-1:]
    # A period that lies inside one turn has no decision of its own.
    inside_turn = {"duration": 5, "until": format_iso(START + 50)}
    assert await list_spans(testbed, **inside_turn) == [("turn", 35, 50)]
    summary = await testbed.team.get_summary()
    assert (summary.wakes, summary.failed_turns, summary.wakes_partial) == (2, 1, False)
    assert (await testbed.team.get_summary(format_iso(START + 31))).wakes == 1


@only_sqlite
async def test_limits_on_decisions_are_reported(testbed, monkeypatch):
    await testbed.subscribe_webhook("@bob")
    await testbed.alice.send("@bob", "Hello")
    testbed.transport.response = RETRY
    await testbed.run_until_idle()
    testbed.transport.response = SENT
    await testbed.advance_time(2)
    assert await list_spans(testbed) == [("failure", 0, 0), ("wait", 0, 1), ("wake", 1, 1)]
    monkeypatch.setattr(activity, "MAX_DECISIONS", 1)
    monkeypatch.setattr(journal_window, "MAX_COUNTED_ROWS", 1)
    assert (await testbed.team.get_activity()).complete_since == format_iso(START + 1)
    assert (await testbed.team.get_summary()).wakes_partial


async def test_summary_counts_tasks_that_ended_in_the_period(testbed, monkeypatch):
    monkeypatch.setattr(board, "MAX_RECENT_MOVES", 2)
    for subject, state in (("Old", "Completed"), ("Done", "Completed"), ("Broken", "Failed")):
        testbed.clock.advance(10)
        task_id = (await testbed.alice.send("@bob", subject, task=True)).message_id
        await testbed.bob.move(task_id, "Working")
        await testbed.bob.move(task_id, state)
    summary = await testbed.team.get_summary(format_iso(START + 15))
    assert [task.subject for task in summary.tasks] == ["Broken", "Done"]
    assert (summary.task_counts, summary.tasks_partial) == ({"Failed": 1, "Completed": 1}, False)
    assert not (await testbed.team.get_summary()).tasks_partial
    monkeypatch.setattr(board, "MAX_SCANNED_MOVES", 2)
    assert (await testbed.team.get_summary()).tasks_partial


@only_sqlite
async def test_invalid_times_are_refused(testbed):
    with pytest.raises(Refused, match=r"since must be a time .* got 'yesterday'"):
        await testbed.team.get_summary("yesterday")
    with pytest.raises(Refused, match="duration in seconds"):
        await testbed.team.get_activity(0)
