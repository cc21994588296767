"""Each event is delivered exactly once per route."""

import asyncio
import contextlib
import json
import random

import pytest

from tests.support.testbed import RETRY, SENT, UNKNOWN, list_source_ids
from wake_daemon import Refused
from wake_daemon.core import digest_body
from wake_daemon.core.delivery import Outcome, OutcomeKind


async def send_message(mailbox, to="@bob", subject="Hello", **options):
    return (await mailbox.send(to, subject, **options)).message_id


async def test_first_wake_is_immediate_and_burst_is_coalesced(testbed):
    await testbed.subscribe_webhook("@bob")
    first = await send_message(testbed.alice)
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [first]
    burst = []
    for _ in range(5):
        burst.append(await send_message(testbed.alice))
        await testbed.advance_time(0.5)
    assert len(testbed.list_wakes("@bob")) == 1
    await testbed.advance_time(5)
    assert [list_source_ids(wake) for wake in testbed.list_wakes("@bob")] == [[first], burst]


async def test_high_priority_shortens_gap_and_low_priority_is_deferred(testbed):
    await testbed.subscribe_webhook("@bob")
    low = await send_message(testbed.alice, priority="low")
    await testbed.advance_time(100)
    assert not testbed.list_wakes("@bob")
    normal = await send_message(testbed.alice)
    await testbed.run_until_idle()
    high = await send_message(testbed.alice, priority="high")
    await testbed.advance_time(1)
    assert [list_source_ids(wake) for wake in testbed.list_wakes("@bob")] == [[low, normal], [high]]
    second_low = await send_message(testbed.alice, priority="low")
    await testbed.advance_time(121)
    assert testbed.list_delivered_ids("@bob")[-1] == second_low


async def test_window_is_fixed_and_zero_window_bypasses_gap_and_budget(testbed):
    await testbed.restart_daemon(agent_budget=2)
    await testbed.subscribe_webhook("@bob", window=30)
    await testbed.subscribe_webhook("@carol", window=0)
    for _ in range(4):
        await send_message(testbed.alice, "AGENT:*", priority="high")
        await testbed.advance_time(7)
    assert (len(testbed.list_wakes("@bob")), len(testbed.list_wakes("@carol"))) == (0, 4)
    await testbed.advance_time(2)
    assert [len(wake.events) for wake in testbed.list_wakes("@bob")] == [4]


async def test_task_event_is_delivered_once_despite_read_archive_and_retract(testbed):
    await testbed.subscribe_webhook("@alice", window=10)
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Working")
    await testbed.advance_time(11)
    for change in (testbed.bob.mark_read, testbed.bob.archive, testbed.alice.retract):
        await change(task)
        await testbed.advance_time(11)
    (claim_id, _), _self_authored_move = await testbed.list_task_moves()
    assert testbed.list_delivered_ids("@alice") == [claim_id]


async def test_transitions_in_one_poll_keep_separate_snapshots(testbed):
    ids = await testbed.subscribe_webhook("@alice")
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Working")
    await testbed.bob.move(task, "Completed")
    await testbed.run_until_idle()
    (wake,) = testbed.list_wakes("@alice")
    resynced = (await testbed.team.resync(ids["TASK_STATE_CHANGED"])).events
    for payloads in (
        [queued.event.payload for queued in wake.events],
        [e["payload"] for e in resynced],
    ):
        moves = [(item["previousState"], item["newState"]) for item in payloads]
        assert moves == [("Submitted", "Working"), ("Working", "Completed")]


async def test_restart_resync_and_replay_cause_no_duplicate(testbed):
    ids = await testbed.subscribe_webhook("@alice")
    await testbed.bob.move(await send_message(testbed.alice, task=True), "Working")
    await send_message(testbed.bob, "@alice")
    await testbed.bob.grant("CAN_REPLY_TO", "@alice")
    await insert_pulse(testbed, "@alice")
    await testbed.run_until_idle()
    delivered_ids = testbed.list_delivered_ids("@alice")
    assert len(set(delivered_ids)) == 4
    await testbed.restart_daemon()
    await testbed.advance_time(10)
    first_resync, second_resync = [
        (await testbed.team.resync(ids["TASK_STATE_CHANGED"])).events for _ in range(2)
    ]
    assert (
        [e["sourceEventId"] for e in first_resync]
        == [e["sourceEventId"] for e in second_resync]
        == delivered_ids[::3]
    )
    assert len({event["eventId"] for event in first_resync + second_resync}) == 4
    assert (await testbed.team.replay(0)).cursor == 0
    await testbed.advance_time(10)
    assert (await testbed.team.status()).cursor > 0
    assert testbed.list_delivered_ids("@alice") == delivered_ids


async def insert_pulse(testbed, agent, pulse_id="same"):
    await testbed.run_sql(
        "INSERT INTO GraphLog (entity_id, entity_type) VALUES (?, 'heartbeat_pulse')",
        f"HEARTBEAT_PULSE:{agent}:{pulse_id}",
    )


async def test_retry_keeps_event_id_and_body_across_restart(testbed):
    await testbed.subscribe_webhook("@bob")
    first = await send_message(testbed.alice)
    testbed.transport.response = RETRY
    await testbed.advance_time(2)
    second = await send_message(testbed.alice)
    await testbed.restart_daemon()
    testbed.transport.response = SENT
    await testbed.advance_time(20)
    *attempts, next_attempt = testbed.transport.attempts
    assert len(attempts) > 2 and len({digest_body.encode_digest(item) for item in attempts}) == 1
    assert (list_source_ids(attempts[0]), list_source_ids(next_attempt)) == ([first], [second])


async def test_interrupted_attempt_is_repeated_with_same_event_id(testbed):
    await testbed.subscribe_webhook("@bob")
    await send_message(testbed.alice)
    await testbed.restart_daemon()
    await testbed.daemon.log_source.run_step()
    await testbed.daemon.attempts.wait_for_attempts()  # delivered, but the outcome is never saved
    await testbed.restart_daemon()
    await testbed.run_until_idle()
    first, second = testbed.transport.attempts
    assert (second.id, second.may_have_arrived) == (first.id, True)


async def test_transport_without_deduplication_gets_one_repeat(testbed):
    await testbed.team.subscribe("@bob", stdout=True)
    await send_message(testbed.alice)
    testbed.transport.response = UNKNOWN
    await testbed.advance_time(300)
    assert len(testbed.transport.attempts) == 2
    assert [dead_digest.reason for dead_digest in await testbed.team.dead()] == ["no answer"]


async def test_dead_digest_can_be_retried_or_dismissed(testbed):
    await testbed.restart_daemon(retry_for=100)
    await testbed.subscribe_webhook("@bob")
    testbed.transport.response = RETRY
    mail = await send_message(testbed.alice)
    await testbed.advance_time(400)
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 410")
    await send_message(testbed.alice)
    await testbed.advance_time(10)
    first, second = await testbed.team.dead()
    assert [alert.kind for alert in (await testbed.team.status()).alerts] == ["dead"]
    testbed.transport.response = SENT
    await testbed.team.retry([first.event_id])
    await testbed.team.dismiss([second.event_id])
    await testbed.advance_time(10)
    assert [(wake.id, list_source_ids(wake)) for wake in testbed.list_wakes("@bob")] == [
        (first.event_id, [mail])
    ]
    status = await testbed.team.status()
    assert (status.dead, status.waiting, status.alerts) == (0, 0, [])


async def test_new_route_receives_only_unread_mail(testbed):
    await testbed.subscribe_webhook("@carol")
    unread = await send_message(testbed.bob, "@alice")
    broadcast = await send_message(testbed.bob, "AGENT:*")
    await testbed.alice.mark_read(await send_message(testbed.bob, "@alice"))
    await testbed.bob.move(await send_message(testbed.alice, task=True), "Working")
    await testbed.bob.grant("CAN_REPLY_TO", "@alice")
    await insert_pulse(testbed, "@alice")
    await testbed.advance_time(2)
    await testbed.subscribe_webhook("@alice")
    await testbed.advance_time(10)
    await testbed.run_sql("UPDATE Edges SET data = data")  # as Neo's daily decay does
    await testbed.team.replay(0)
    await testbed.advance_time(10)
    assert sorted(testbed.list_delivered_ids("@alice")) == sorted([unread, broadcast])
    assert len(testbed.list_wakes("@alice")) == 1


async def test_resubscribe_requeues_mail_dropped_by_unsubscribe(testbed):
    await testbed.subscribe_webhook("@bob", window=10)
    mail = await send_message(testbed.alice)
    await testbed.run_until_idle()
    await testbed.team.unsubscribe("@bob")
    await testbed.advance_time(20)
    assert not testbed.transport.attempts
    await testbed.subscribe_webhook("@bob")
    await testbed.advance_time(20)
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_grant_wakes_grantee_once(testbed):
    await testbed.subscribe_webhook("@alice")
    await testbed.subscribe_webhook("@bob")
    for _ in range(2):
        await testbed.alice.grant("CAN_READ_INBOX_OF", "@bob")
        await testbed.alice.grant("BLOCKED_BY", "@bob")
        await testbed.advance_time(10)
    (wake,) = testbed.transport.wakes
    assert (wake.agent, wake.events[0].event.payload["grantedBy"]) == ("@bob", "@alice")


async def test_reused_pulse_id_is_new_event(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    for _ in range(2):
        await insert_pulse(testbed, "@bob")
        await testbed.run_until_idle()
    assert [len(wake.events) for wake in testbed.list_wakes("@bob")] == [1, 1]


async def test_partially_written_broadcast_wakes_each_recipient_once(testbed):
    for agent in ("@alice", "@bob"):
        await testbed.subscribe_webhook(agent, window=0)
    mail = await send_message(testbed.alice, "AGENT:*")
    receipts = await testbed.run_sql(
        "DELETE FROM Edges WHERE type = 'DELIVERED_TO' RETURNING id, source, target, type, data"
    )
    testbed.clock.advance(1)
    await testbed.team.add_agents("@late")
    await testbed.subscribe_webhook("@late", window=0)
    await testbed.run_until_idle()
    assert [wake.agent for wake in testbed.transport.wakes] == ["@bob"]
    for receipt in receipts:
        await testbed.run_sql(
            "INSERT INTO Edges (id, source, target, type, data) VALUES (?, ?, ?, ?, ?)", *receipt
        )
    await testbed.run_until_idle()
    assert list_source_ids(*testbed.transport.wakes) == [mail]


async def test_large_backlog_is_split_under_size_limit_without_gap(testbed):
    await testbed.subscribe_webhook("@bob")
    tags = [f"tag-{n}-{'x' * 40}" for n in range(20)]
    sent = await asyncio.gather(
        *(send_message(testbed.alice, subject="é" * 300, tags=tags[: n % 21]) for n in range(400))
    )
    await testbed.advance_time(0.2)
    assert testbed.list_delivered_ids("@bob") == sent
    sizes = [len(digest_body.encode_digest(wake)) for wake in testbed.list_wakes("@bob")]
    assert len(sizes) > 1 and 150_000 < max(sizes) < 256 * 1024


async def test_malformed_rows_are_recorded_and_skipped(testbed):
    ids = await testbed.subscribe_webhook("@bob")
    malformed_id = await send_message(testbed.alice)
    truncated_id = await send_message(testbed.alice, subject="half")
    await testbed.run_sql(
        "UPDATE Nodes SET data = '{not json' WHERE id IN (?, ?)",
        malformed_id,
        ids["HEARTBEAT_PULSE"],
    )
    await testbed.run_sql(
        "UPDATE Nodes SET data = replace(data, 'half', ?) WHERE id = ?",
        "half \\ud83d",
        truncated_id,
    )
    for kind, payload in (("task_state_changed", "[]"), ("heartbeat_pulse", None), ("other", "")):
        await testbed.run_sql(
            """INSERT INTO GraphLog (entity_id, entity_type, event_id, event_payload)
            VALUES ('x', ?1, ?1, ?2)""",
            *(kind, payload),
        )
    valid_id = await send_message(testbed.alice)
    await testbed.advance_time(2)
    assert testbed.list_delivered_ids("@bob") == [truncated_id, valid_id]
    assert (
        len(await testbed.run_sql("SELECT 1 FROM journal WHERE kind = 'malformed'", store="ledger"))
        == 4
    )
    assert [alert.kind for alert in (await testbed.team.status()).alerts] == ["malformed"]
    assert {mail.message_id for mail in await testbed.bob.inbox()} == {truncated_id, valid_id}


@pytest.mark.parametrize("seed", range(4))
async def test_daemon_and_resync_agree_on_random_histories(testbed, seed):
    rng, names = random.Random(seed), ["@alice", "@bob", "@carol"]
    filters = [
        {},
        {"priority": "high"},
        {"senderFilter": ["@alice"]},
        {"taggedConcepts": ["a", "b"]},
    ]
    ids = {
        n: await testbed.subscribe_webhook(n, window=0, filters=rng.choice(filters)) for n in names
    }
    mail = [await send_message(testbed.alice, task=True)]
    for _ in range(80):
        mailbox, recipient = (
            testbed.team.mailbox(rng.choice(names)),
            rng.choice([*names, "AGENT:*"]),
        )
        state = rng.choice(["Working", "Working", "Completed", "InputRequired", "Canceled"])
        options = {
            "task": rng.random() < 0.5,
            "priority": rng.choice(["low", "normal", "high"]),
            "tags": rng.sample("abcd", 1),
        }
        with contextlib.suppress(Refused):
            match rng.choice("sssmmmmrgp"):
                case "s":
                    mail.append(await send_message(mailbox, recipient, **options))
                case "m":
                    await mailbox.move(rng.choice(mail[-3:]), state)
                case "r":
                    await mailbox.mark_read(rng.choice(mail))
                case "g":
                    await mailbox.grant("CAN_REPLY_TO", rng.choice(names))
                case "p":
                    await insert_pulse(testbed, mailbox.agent)
    await testbed.run_until_idle()
    moved_ids = {move["taskId"] for _, move in await testbed.list_task_moves()}

    def may_be_stale(payload):
        """Only the daemon drops an ended Task, and the cancellation of an undelivered one."""
        return payload.get("messageId") in moved_ids or payload.get("newState") == "Canceled"

    for name in names:
        resynced = {
            event["logId"]: (event["sourceEventId"], event["payload"])
            for key in ids[name].values()
            for event in (await testbed.team.resync(key)).events
            if name not in (event["payload"].get("actor"), event["payload"].get("grantedBy"))
            if not may_be_stale(event["payload"])
        }
        delivered = [
            (event["sourceEventId"], event["payload"])
            for wake in testbed.list_wakes(name)
            for event in json.loads(digest_body.encode_digest(wake))["payload"]["events"]
            if not may_be_stale(event["payload"])
        ]
        assert delivered and delivered == [resynced[log_id] for log_id in sorted(resynced)]


async def test_shorter_window_applies_to_pending_events(testbed):
    await testbed.subscribe_webhook("@bob", window=300)
    mail = (await testbed.alice.send("@bob", "Hello")).message_id
    await testbed.advance_time(20)
    await testbed.subscribe_webhook("@bob", window=10)
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [mail]
