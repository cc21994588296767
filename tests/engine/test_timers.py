"""Timers send ordinary mail: one message for each due time, or one for a missed stretch."""

import asyncio

import pytest

from tests.support import only_postgres, only_sqlite
from tests.support.sqlite import trace_statements
from tests.support.testbed import RETRY, SENT, DaemonFixture
from wake_daemon import NotFound
from wake_daemon.core.times import parse_iso
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.store.graph.schedules import filter_waiting_agents

DAY = 86_400


async def run_after(testbed, seconds):
    """Run the daemon `seconds` later, and return the number of messages that @bob has."""
    testbed.clock.advance(seconds)
    await testbed.run_until_idle()
    return len(await testbed.bob.inbox())


async def test_one_shot_wakes_at_its_due_time_and_ttl_counts_from_then(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    timer = await testbed.bob.schedule_message("@me", "Check", "CI", delay=600, task=True, ttl="1m")
    assert (
        "a timer sends @bob a message at" in (await build_trace(testbed.team.stores, "@bob")).answer
    )
    assert await run_after(testbed, 599.75) == 0
    assert await testbed.daemon.sources["expiry"].run_step() == 0.25
    assert await run_after(testbed, 0.25) == 1
    (mail,) = await testbed.bob.inbox(include_bodies=True)
    assert (mail.body, testbed.list_delivered_ids("@bob")) == ("CI", [mail.message_id])
    assert parse_iso(mail.task["expiresAt"]) == testbed.clock.get_time() + 60
    assert await testbed.bob.list_schedules() == []
    assert (await build_trace(testbed.team.stores, timer.schedule_id)).id == mail.message_id


async def test_runs_coalesce_and_wait_for_unread_mail_without_route(testbed):
    await testbed.alice.schedule_message("@bob", "Report", interval="1h")
    assert await run_after(testbed, 10.5 * 3600) == 1
    assert await run_after(testbed, 1800) == 1
    (timer,) = await testbed.alice.list_schedules()
    assert timer.skipped_count == 1
    await testbed.bob.mark_read(timer.last_message_id)
    assert await run_after(testbed, 3599) == 1
    assert await run_after(testbed, 1) == 2


async def test_run_adds_no_message_while_previous_wake_is_pending(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.alice.schedule_message("@bob", "Report", interval=60)
    testbed.transport.response = RETRY
    assert [await run_after(testbed, 60) for _ in range(2)] == [1, 1]
    testbed.transport.response = SENT
    assert await run_after(testbed, 30) == 1
    assert await run_after(testbed, 30) == 2  # although the first is unread


@pytest.mark.slow
async def test_queued_wake_for_read_mail_does_not_block_runs(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.team.pause("@bob")
    await testbed.alice.schedule_message("@bob", "Report", interval=60)
    assert [await run_after(testbed, 60) for _ in range(2)] == [1, 1]
    await testbed.bob.mark_read((await testbed.bob.inbox())[0].message_id)
    assert [await run_after(testbed, 60) for _ in range(2)] == [2, 2]


@pytest.mark.slow
async def test_broadcast_is_skipped_only_while_pending_for_every_recipient(testbed):
    await testbed.alice.schedule_message("AGENT:*", "Status", interval=60)
    assert [await run_after(testbed, 60) for _ in range(2)] == [1, 1]
    await testbed.carol.mark_read((await testbed.carol.inbox())[0].message_id)
    assert await run_after(testbed, 60) == 2


@pytest.mark.slow
async def test_dead_wake_does_not_block_runs(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.restart_daemon(retry_for=1)
    testbed.transport.response = RETRY
    await testbed.alice.schedule_message("@bob", "Report", interval=60)
    await testbed.advance_time(90, stride=10)
    assert await testbed.team.dead()
    assert await run_after(testbed, 30) == 2


async def test_refused_run_is_reported_once_and_recurring_timer_recovers(testbed):
    await testbed.alice.schedule_message("@bob", "Once", delay=60)
    await testbed.alice.schedule_message("@bob", "Repeated", interval=60)
    await testbed.bob.grant("BLOCKED_BY", "@alice")
    assert [await run_after(testbed, 60) for _ in range(2)] == [0, 0]
    notices = await testbed.alice.inbox(include_bodies=True)
    assert {mail.subject for mail in notices} == {'Not sent: "Once"', 'Not sent: "Repeated"'}
    assert len(notices) == 2 and "@bob has blocked @alice" in notices[0].body
    status = await testbed.team.status()
    assert "blocked" in status.schedules[0].last_error
    assert "timer" in [alert.kind for alert in status.alerts]
    await testbed.bob.revoke("BLOCKED_BY", "@alice")
    assert await run_after(testbed, 60) == 1
    assert (await testbed.alice.list_schedules())[0].last_error is None


@pytest.mark.slow
async def test_refused_run_writes_nothing_and_spares_its_batch(testbed):
    await testbed.alice.schedule_message("AGENT:*", "No recipient", delay=1)
    await testbed.bob.schedule_message("@alice", "No sender", delay=2)
    await testbed.alice.schedule_message("@me", "Valid", delay=3)
    await testbed.run_sql("DELETE FROM Nodes WHERE id IN ('@bob', '@carol')")
    await testbed.restart_daemon(reply_policy="blocked")
    await testbed.advance_time(3)
    subjects = {mail.subject for mail in await testbed.alice.inbox(box="all")}
    assert subjects == {'Not sent: "No recipient"', "Valid"}
    status = await testbed.team.status()
    assert not status.timers and [alert.kind for alert in status.alerts] == ["timer"] * 2


@pytest.mark.slow
async def test_timer_resumes_after_a_clock_that_was_far_ahead_is_corrected(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.alice.schedule_message("@bob", "Report", interval="1h")
    await testbed.run_until_idle()
    testbed.clock.wall_time += 365 * DAY
    assert await run_after(testbed, 0) == 1
    testbed.clock.wall_time -= 365 * DAY
    assert [await run_after(testbed, seconds) for seconds in (0, 3600)] == [1, 2]
    testbed.clock.wall_time -= 7200  # a smaller jump repeats no run
    assert [await run_after(testbed, 3600) for _ in range(3)] == [2, 2, 3]


async def test_only_sender_lists_and_cancels_and_only_own_one_shot_counts_as_waiting(testbed):
    timer = await testbed.alice.schedule_message("@me", "Own", delay=60)
    await testbed.bob.schedule_message("@me", "Recurring", interval=60)
    await testbed.carol.schedule_message("@bob", "For another agent", delay=60)
    graph, agents = testbed.team.stores.graph, ["@alice", "@bob", "@carol"]
    assert await graph.run_short_read(filter_waiting_agents, agents) == {"@alice"}
    assert await testbed.alice.list_schedules() == [timer]
    with pytest.raises(NotFound, match="no such pending timer or watch of @bob"):
        await testbed.bob.cancel_schedule(timer.schedule_id)
    prefix = timer.schedule_id.removeprefix("SCHEDULE:")[:8].upper()
    assert (await build_trace(testbed.team.stores, prefix)).kind == "timer"
    await testbed.alice.cancel_schedule(prefix)
    assert await run_after(testbed, 60) == 2
    assert await testbed.alice.inbox() == []


@only_postgres
async def test_two_daemons_send_each_run_once(testbed, db, tmp_path):
    for index in range(120):
        await testbed.alice.schedule_message("@bob", str(index), interval=60)
    async with DaemonFixture(db, tmp_path / "peer") as peer:

        async def run_schedules(fixture):
            await fixture.restart_daemon()
            fixture.clock.advance(60)
            while await fixture.daemon.sources["expiry"].run_step() == 0:
                pass

        await asyncio.gather(run_schedules(testbed), run_schedules(peer))
    assert await testbed.run_sql("SELECT count(*) FROM Edges WHERE type = 'SENT_TO'") == [(120,)]
    assert {timer.skipped_count for timer in await testbed.alice.list_schedules()} == {0}


@pytest.mark.slow
@only_sqlite
async def test_idle_step_and_stall_query_use_indexes(testbed):
    await testbed.run_until_idle()
    statements = []

    async def start_tracing(tx):
        trace_statements(tx.raw, statements.append)
        await filter_waiting_agents(tx, ["@bob"])

    await testbed.daemon.stores.graph.run_short_read(start_tracing)
    await testbed.daemon.sources["expiry"].run_step()
    queries = [statement for statement in statements if "WakeSchedules" in statement]
    assert len(queries) == 2
    for query in queries:
        assert "INDEX idx_wake_schedules" in str(
            await testbed.run_sql(f"EXPLAIN QUERY PLAN {query}")
        )
