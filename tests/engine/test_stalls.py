"""An open Task that nothing will move is escalated, one step for each `stall_timeout`."""

import pytest

from tests.support import only_sqlite
from wake_daemon.core.events import STALL
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.store.ledger import alerts

TIMEOUT = 600
STEP = TIMEOUT + 30


def list_notices(testbed):
    return [
        (wake.agent, queued.event.payload["stage"])
        for wake in testbed.transport.wakes
        for queued in wake.events
        if queued.event.kind == STALL
    ]


async def list_stall_alerts(testbed):
    return [alert.text for alert in (await testbed.team.status()).alerts if alert.kind == "stalled"]


async def advance_time(testbed, seconds):
    await testbed.advance_time(seconds, stride=seconds / 3)


@pytest.fixture
async def task_id(testbed):
    """A Working Task from @alice. Its assignee, @bob, has reported that it is idle."""
    for agent in ("@alice", "@bob", "@carol"):
        await testbed.subscribe_webhook(agent)
    await testbed.team.report("@bob", "idle")
    sent = await testbed.alice.send("@bob", "Fix the build", task=True)
    await testbed.run_until_idle()
    await testbed.bob.move(sent.message_id, "Working")
    await testbed.run_until_idle()
    return sent.message_id


async def test_each_notice_comes_once_and_survives_restarts(testbed, task_id):
    await advance_time(testbed, TIMEOUT - 10)
    assert list_notices(testbed) == []
    expected = []
    for notice in (("@bob", "reminder"), ("@alice", "originator")):
        await testbed.restart_daemon()
        await advance_time(testbed, STEP if expected else 60)
        expected.append(notice)
        assert list_notices(testbed) == expected and not await list_stall_alerts(testbed)
    await advance_time(testbed, STEP)
    (text,) = await list_stall_alerts(testbed)
    assert '"Fix the build" has stalled: it is Working and waits for @bob' in text
    assert "has been idle" in text and f"wake-daemon task assign {task_id} --as @alice" in text
    await advance_time(testbed, 5 * STEP)
    assert list_notices(testbed) == expected
    await testbed.bob.move(task_id, "Completed")
    await advance_time(testbed, 10)
    assert not await list_stall_alerts(testbed)


@only_sqlite
async def test_gone_assignee_is_reported_to_the_originator_after_a_minute(testbed, task_id):
    await testbed.team.report("@bob", "gone", lease=5)
    await advance_time(testbed, 55)
    assert list_notices(testbed) == []
    await advance_time(testbed, 10)
    assert list_notices(testbed) == [("@alice", "originator")]
    await advance_time(testbed, STEP)
    assert "has been gone" in (await list_stall_alerts(testbed))[0]


@only_sqlite
async def test_move_resets_the_timeout_and_a_question_stalls_on_its_originator(testbed, task_id):
    await testbed.team.report("@alice", "idle")
    await advance_time(testbed, TIMEOUT - 60)
    await testbed.bob.move(task_id, "InputRequired")
    await advance_time(testbed, TIMEOUT - 10)
    assert list_notices(testbed) == []
    await advance_time(testbed, 60)
    await advance_time(testbed, STEP)
    assert list_notices(testbed) == [("@alice", "reminder")]
    assert f"task move {task_id} Working --as @alice" in (await list_stall_alerts(testbed))[0]


@only_sqlite
@pytest.mark.parametrize("cause", ["busy", "subtask", "paused", "team paused", "turned off"])
async def test_task_does_not_stall(testbed, task_id, cause):
    testbed.clock.advance(1)
    if cause == "busy":
        await testbed.team.report("@bob", "busy", lease=86_400)
    elif cause == "subtask":  # @carol has never reported a state, so this one cannot stall either
        await testbed.bob.send("@carol", "Find the cause", task=True)
    elif cause == "turned off":
        await testbed.restart_daemon(stall_timeout=0)
    else:
        await testbed.team.pause("@bob" if cause == "paused" else None)
    await advance_time(testbed, 4 * STEP)
    assert await testbed.run_sql("SELECT * FROM stalls", store="ledger") == []


@only_sqlite
async def test_unclaimed_broadcast_stalls_once_every_recipient_is_idle(testbed, task_id):
    await testbed.bob.move(task_id, "Completed")
    await testbed.team.report("@carol", "busy", lease=86_400)
    await testbed.alice.send("AGENT:*", "Anyone?", task=True)
    await advance_time(testbed, 2 * STEP)
    assert list_notices(testbed) == []
    await testbed.team.report("@carol", "idle")
    await advance_time(testbed, STEP)
    assert sorted(list_notices(testbed)) == [("@bob", "reminder"), ("@carol", "reminder")]


@only_sqlite
async def test_notice_is_dropped_if_the_task_moves_before_its_wake(testbed, task_id):
    await testbed.team.report("@alice", "busy", lease=86_400)
    await testbed.team.report("@bob", "gone")
    await advance_time(testbed, 90)
    await testbed.bob.move(task_id, "Completed")
    await testbed.team.report("@alice", "idle")
    await advance_time(testbed, 10)
    assert list_notices(testbed) == []
    query = "SELECT dropped FROM events WHERE kind = 'task_stalled'"
    assert await testbed.run_sql(query, store="ledger") == [("task_moved",)]


@only_sqlite
async def test_clock_set_back_does_not_shorten_the_wait_for_the_operator(testbed, task_id):
    await testbed.team.report("@bob", "gone")
    testbed.clock.advance(300)
    await testbed.run_until_idle()
    assert list_notices(testbed) == [("@alice", "originator")]
    testbed.clock.wall_time -= 60
    await advance_time(testbed, 45)
    assert not await list_stall_alerts(testbed)


@only_sqlite
@pytest.mark.slow
async def test_result_of_a_subtask_prevents_a_notice_before_it_is_queued(testbed, task_id):
    testbed.clock.advance(1)
    subtask_id = (await testbed.bob.send("@carol", "Find the cause", task=True)).message_id
    await testbed.carol.move(subtask_id, "Working")
    await advance_time(testbed, 2 * STEP)
    await testbed.carol.move(subtask_id, "Completed")
    await testbed.daemon.sources["stalls"].run_step()
    await advance_time(testbed, 60)
    assert list_notices(testbed) == []
    await advance_time(testbed, STEP)
    assert list_notices(testbed) == [("@bob", "reminder")]


async def test_why_shows_the_notices_of_a_task_between_its_moves(testbed, task_id):
    await advance_time(testbed, STEP)
    testbed.clock.advance(1)
    await testbed.bob.move(task_id, "Completed")
    await testbed.run_until_idle()
    entries = (await build_trace(testbed.team.stores, task_id)).entries
    (notice,) = [each for each in entries if each.source_event_id.startswith("STALL:")]
    assert (notice.agent, notice.outcome) == ("@bob", "woken") and "still Working" in notice.about
    assert "Completed" in entries[entries.index(notice) + 1].about


@only_sqlite
@pytest.mark.parametrize(("timing", "expected_count"), [("delay", 0), ("interval", 1)])
async def test_only_a_one_shot_timer_postpones_a_stall(testbed, task_id, timing, expected_count):
    await testbed.bob.schedule_message("@bob", "Check again", **{timing: "1h"})
    await advance_time(testbed, STEP)
    assert len(list_notices(testbed)) == expected_count


@only_sqlite
async def test_stalled_tasks_beyond_the_limit_share_one_alert(testbed, task_id, monkeypatch):
    monkeypatch.setattr(alerts, "MAX_STALLED_ALERTS", 1)
    for subject in ("Second", "Third"):
        await testbed.alice.send("@bob", subject, task=True)
    await testbed.team.report("@bob", "gone")
    await advance_time(testbed, 90)
    await advance_time(testbed, STEP)
    _, summary = await list_stall_alerts(testbed)
    assert summary.startswith("more than 1 Tasks have stalled")
