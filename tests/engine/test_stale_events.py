"""Read, duplicate and self-authored events start no turn."""

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT, list_source_ids
from wake_daemon.core.prompt import render_prompt, render_single_line


@pytest.mark.parametrize("read_count", [1, 2])
async def test_retry_omits_mail_read_since_last_attempt(testbed, read_count):
    await testbed.subscribe_webhook("@bob")
    mail = [(await testbed.alice.send("@bob", subject)).message_id for subject in ("One", "Two")]
    testbed.transport.response = RETRY
    await testbed.run_until_idle()
    assert list_source_ids(*testbed.transport.attempts) == mail
    for message in mail[:read_count]:
        await testbed.bob.mark_read(message)
    testbed.transport.response = SENT
    await testbed.advance_time(120)
    assert [list_source_ids(wake) for wake in testbed.list_wakes("@bob")] == [mail[1:]] * (
        2 - read_count
    )


async def test_prompt_lists_urgent_message_first(testbed):
    await testbed.subscribe_webhook("@bob")
    for subject, priority in (("Lunch", "normal"), ("Outage", "high"), ("Typo", "low")):
        await testbed.alice.send("@bob", subject, priority=priority)
    await testbed.run_until_idle()
    [wake] = testbed.list_wakes("@bob")
    for text in (render_prompt(wake), render_single_line(wake)):
        assert text.startswith("[WAKE][priority:high] 3 events for @bob")
        assert text.index("Outage") < text.index("Lunch") < text.index("Typo")


@only_sqlite
async def test_unread_mail_wakes_once(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.alice.send("@bob", "Hello")
    await testbed.advance_time(8 * 3600, stride=1800)
    assert len(testbed.transport.attempts) == 1


async def test_task_move_does_not_wake_actor(testbed):
    for name in ("@alice", "@bob"):
        await testbed.subscribe_webhook(name, triggers=["TASK_STATE_CHANGED"])
    task = (await testbed.alice.send("@bob", "Do it", task=True)).message_id
    await testbed.bob.move(task, "Working")
    await testbed.bob.move(task, "InputRequired")
    await testbed.alice.move(task, "Working")
    await testbed.advance_time(60)
    moves = [event_id for event_id, _ in await testbed.list_task_moves()]
    assert (testbed.list_delivered_ids("@alice"), testbed.list_delivered_ids("@bob")) == (
        moves[:2],
        moves[2:],
    )


async def test_archived_or_rewritten_broadcast_does_not_wake_again(testbed):
    for name in ("@bob", "@carol"):
        await testbed.subscribe_webhook(name)
    message = (await testbed.alice.send("AGENT:*", "Freeze")).message_id
    await testbed.run_until_idle()
    await testbed.bob.archive(message)
    await testbed.run_sql("UPDATE Edges SET data = data")
    await testbed.run_sql("UPDATE Edges SET id = id || '-repaired'")
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@bob") == testbed.list_delivered_ids("@carol") == [message]


async def test_quiet_mail_causes_no_wake(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.alice.send("@bob", "For the record", quiet=True)
    await testbed.advance_time(300, stride=300)
    assert not testbed.transport.attempts and len(await testbed.bob.inbox(status="unread")) == 1


@only_sqlite
async def test_all_backlog_pages_share_one_wake(testbed, monkeypatch):
    monkeypatch.setattr("wake_daemon.engine.sources.log.PAGE_SIZE", 3)
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    sent = [(await testbed.alice.send("@bob", "Hello")).message_id for _ in range(2)]
    log_source, dispatcher = testbed.daemon.log_source, testbed.daemon.dispatcher
    await log_source.run_step()
    testbed.clock.advance(1)

    async def dispatch_twice(*args):
        del dispatcher.dispatch_routes
        await dispatcher.dispatch_routes()
        await dispatcher.dispatch_routes(*args)

    dispatcher.dispatch_routes = dispatch_twice
    await testbed.advance_time(10)
    assert (testbed.list_delivered_ids("@bob"), len(testbed.list_wakes("@bob"))) == (sent, 1)


async def test_mail_read_during_slow_commit_causes_no_wake(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    sent, dispatcher = await testbed.alice.send("@bob", "Hello"), testbed.daemon.dispatcher

    async def dispatch_after_read(*args):
        del dispatcher.dispatch_routes
        await testbed.bob.mark_read(sent.message_id)
        testbed.clock.advance(0.02)
        await dispatcher.dispatch_routes(*args)

    dispatcher.dispatch_routes = dispatch_after_read
    await testbed.advance_time(10)
    assert not testbed.transport.attempts
    assert await testbed.run_sql("SELECT dropped FROM events", store="ledger") == [
        ("already_read",)
    ]
