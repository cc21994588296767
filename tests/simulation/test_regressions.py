"""Regression tests for the bugs that the simulation found."""

import asyncio
from unittest.mock import patch

import apsw
import pytest

from tests.support import only_sqlite
from tests.support.sqlite import copy_database, open_sqlite
from tests.support.testbed import SENT
from wake_daemon import Unavailable
from wake_daemon.core.delivery import AgentState, Outcome, OutcomeKind


async def send_message(testbed, to="@bob", **options):
    return (await testbed.alice.send(to, "Hello", **options)).message_id


def back_up_graph(testbed):
    """Copy the graph, and return a function that restores the copy in place."""
    with open_sqlite(testbed.flags["db"]) as live:
        copy = copy_database(live, apsw.Connection(":memory:"))

    def restore_graph():
        with open_sqlite(testbed.flags["db"]) as live:
            copy_database(copy, live)

    return restore_graph


async def insert_pulse(testbed):
    await testbed.run_sql(
        """INSERT INTO GraphLog (entity_id, entity_type)
        VALUES ('HEARTBEAT_PULSE:@bob:p', 'heartbeat_pulse')"""
    )


async def test_new_route_receives_broadcast_archived_by_another_agent(testbed):
    await testbed.subscribe_webhook("@carol")
    mail = await send_message(testbed, "AGENT:*")
    await testbed.run_until_idle()
    await testbed.carol.archive(mail)
    await testbed.subscribe_webhook("@bob")
    await testbed.advance_time(1)
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_mail_dropped_as_unsubscribed_is_requeued_during_replay(testbed):
    await testbed.subscribe_webhook("@bob", window=10)
    mail = await send_message(testbed)
    await testbed.run_until_idle()
    await testbed.team.unsubscribe("@bob")
    await testbed.advance_time(20)
    await testbed.subscribe_webhook("@bob")
    await testbed.team.replay(0)
    await testbed.advance_time(1)
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_mail_dropped_by_transient_filter_is_requeued(testbed):
    subscription_id = (await testbed.subscribe_webhook("@bob", window=10))["SENT_TO_ME"]
    mail = await send_message(testbed)
    await testbed.run_until_idle()
    testbed.clock.advance(10)
    await testbed.team.subscriptions("@bob").update(subscription_id, filters={"priority": "high"})
    await testbed.daemon.dispatcher.run_step()
    await testbed.daemon.attempts.wait_for_attempts()
    await testbed.team.subscriptions("@bob").update(subscription_id, filters={})
    await testbed.advance_time(20)
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_subscription_updated_twice_during_downtime_misses_no_event(testbed):
    subscription_id = (await testbed.subscribe_webhook("@bob", triggers=["HEARTBEAT_PULSE"]))[
        "HEARTBEAT_PULSE"
    ]
    await testbed.run_until_idle()
    await testbed.stop_daemon()
    await testbed.team.subscriptions("@bob").update(
        subscription_id, metadata={"url": "http://127.0.0.1:9/new"}
    )
    await insert_pulse(testbed)
    await testbed.team.subscriptions("@bob").update(subscription_id, metadata={"coalesceWindow": 0})
    await testbed.advance_time(1)
    assert len(testbed.list_delivered_ids("@bob")) == 1


@only_sqlite
async def test_replay_after_restore_does_not_hide_restore(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    restore_graph = back_up_graph(testbed)
    old = [await send_message(testbed) for _ in range(5)]
    await testbed.run_until_idle()
    await testbed.stop_daemon()
    restore_graph()
    new = [await send_message(testbed) for _ in range(3)]
    await testbed.team.replay((await testbed.team.status()).head)
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == old + new


@only_sqlite
async def test_restore_ahead_of_cursor_reloads_subscriptions(testbed):
    await testbed.subscribe_webhook("@bob", window=10)
    await send_message(testbed)
    await testbed.run_until_idle()
    restore_graph = back_up_graph(testbed)
    await testbed.subscribe_webhook("@alice")
    testbed.clock.advance(10)
    await testbed.daemon.dispatcher.run_step()  # its stale check sees the new subscription
    restore_graph()
    await testbed.subscribe_webhook("@carol", triggers=["SENT_TO_ME"])
    mail = await send_message(testbed, "@carol")
    await testbed.advance_time(1)
    assert testbed.list_delivered_ids("@carol") == [mail]


@only_sqlite
async def test_restoring_trimmed_rows_keeps_pulse_id(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    await insert_pulse(testbed)
    restore_graph = back_up_graph(testbed)
    await testbed.run_until_idle()
    await testbed.run_sql("DELETE FROM GraphLog WHERE entity_type <> 'heartbeat_pulse'")
    await testbed.team.replay(0)
    restore_graph()
    await testbed.advance_time(1)
    assert len(testbed.list_delivered_ids("@bob")) == 1


async def test_clock_set_back_during_failed_commit_resets_timers(testbed):
    await testbed.subscribe_webhook("@bob", window=10)
    mail = await send_message(testbed)
    await testbed.run_until_idle()
    ledger, dispatcher, step_tasks = testbed.daemon.stores.ledger, testbed.daemon.dispatcher, []

    async def fail_write(*_):
        del ledger.run_write
        testbed.clock.wall_time -= 3600
        step_tasks.append(asyncio.ensure_future(dispatcher.run_step()))
        await asyncio.sleep(0)
        raise Unavailable("the disk is full")

    ledger.run_write = fail_write
    with pytest.raises(Unavailable):
        await dispatcher.dispatch_routes()
    await step_tasks[0]
    await testbed.advance_time(20)
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_subscription_removed_during_backlog_scan_gets_no_later_mail(testbed, monkeypatch):
    monkeypatch.setattr("wake_daemon.engine.sources.backlog.PAGE_SIZE", 2)
    for _ in range(2):
        await send_message(testbed)
    await testbed.advance_time(2)
    await testbed.subscribe_webhook("@bob", window=10)
    await testbed.daemon.log_source.run_step()
    await testbed.team.unsubscribe("@bob")
    testbed.clock.advance(1)
    await send_message(testbed)
    await testbed.run_until_idle()
    assert (await testbed.team.status()).waiting == 2


async def test_busy_state_observed_across_suspend_expires_after_clock_is_set_back(testbed):
    async def suspend_during_attempt(wake):
        testbed.clock.wall_time += 8 * 3600
        testbed.transport.response = SENT
        return Outcome(OutcomeKind.HELD, "mid-turn", 3, AgentState.BUSY)

    await testbed.subscribe_webhook("@bob")
    testbed.transport.response, mail = suspend_during_attempt, await send_message(testbed)
    await testbed.run_until_idle()
    testbed.clock.wall_time -= 3600
    await testbed.advance_time(20)
    assert testbed.list_delivered_ids("@bob") == [mail]


@only_sqlite
async def test_batch_that_loses_cursor_race_across_restore_sends_pulse_once(testbed):
    async def read_batch_on_new_daemon():
        await testbed.restart_daemon()
        with patch.object(testbed.daemon.dispatcher, "dispatch_routes") as dispatch:
            await testbed.daemon.log_source.run_step()
        return dispatch.call_args.args[0]

    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.advance_time(2)
    restore_graph = back_up_graph(testbed)
    await send_message(testbed)
    batch_before_restore = await read_batch_on_new_daemon()
    restore_graph()
    await send_message(testbed)
    await insert_pulse(testbed)
    batch_after_restore = await read_batch_on_new_daemon()
    for batch in (batch_before_restore, batch_after_restore):  # only the first moves the cursor
        await testbed.daemon.dispatcher.dispatch_routes(batch)
    await testbed.advance_time(2)
    assert len([key for key in testbed.list_delivered_ids("@bob") if key.startswith("PULSE")]) == 1


@only_sqlite
async def test_restore_of_previous_url_requeues_forwarded_mail(testbed):
    ids = await testbed.subscribe_webhook("@bob", window=10)
    mail = await send_message(testbed)
    await testbed.run_until_idle()
    restore_graph, dispatcher = back_up_graph(testbed), testbed.daemon.dispatcher
    await testbed.team.subscriptions("@bob").update(
        ids["SENT_TO_ME"], metadata={"url": "http://127.0.0.1:9/other"}
    )
    for _ in range(3):  # the log source does not run, so the new URL is never admitted
        testbed.clock.advance(11)
        await dispatcher.run_step()
        await testbed.daemon.attempts.wait_for_attempts()
    restore_graph()
    await testbed.advance_time(30)
    assert testbed.list_delivered_ids("@bob") == [mail, mail]
    assert len({wake.route for wake in testbed.transport.wakes}) == 2


@only_sqlite
async def test_retry_is_not_postponed_by_two_clock_jumps_between_dispatcher_steps(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    testbed.clock.wall_time += 8 * 3600
    testbed.transport.response = Outcome(OutcomeKind.RETRY, "connection refused")
    mail = await send_message(testbed)
    await testbed.daemon.log_source.run_step()
    await testbed.daemon.attempts.wait_for_attempts()
    assert testbed.transport.attempts
    testbed.clock.wall_time -= 3600
    testbed.transport.response = SENT
    await testbed.advance_time(5)
    assert testbed.list_delivered_ids("@bob") == [mail]
