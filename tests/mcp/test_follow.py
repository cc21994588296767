"""The feed behind MCP push and the event stream."""

import asyncio
import os
from contextlib import suppress

import pytest

from tests.support import only_sqlite, require_linux
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.services import event_feed
from wake_daemon.services.event_feed import EventFeed
from wake_daemon.store.graph import log


@pytest.fixture
async def feed(testbed):
    async with EventFeed(testbed.team.stores) as feed:
        yield feed


async def open_stream(feed, agent, since=None, **options):
    stream = feed.follow(agent, since, **options)
    assert (await anext(stream)).events == []
    return stream


async def read_until(stream, subject):
    """Return the events up to and including the message with `subject`."""
    events = []
    while not events or events[-1]["payload"].get("subject") != subject:
        events += (await anext(stream)).events
    return events


def get_subjects(events):
    return [event["payload"].get("subject") or event["eventType"] for event in events]


async def test_feed_yields_each_event_type_once_to_recipient_only(testbed, feed):
    await testbed.alice.send("@bob", "before")
    stream = await open_stream(feed, "bob")
    await testbed.alice.send("@carol", "not his")
    task = await testbed.bob.send("@alice", "his own", task=True)
    await testbed.alice.move(task.message_id, "Working")
    await testbed.bob.move(
        (await testbed.bob.send("@carol", "x", task=True)).message_id, "Canceled"
    )
    await testbed.alice.grant("CAN_REPLY_TO", "@bob")
    await testbed.run_sql(
        "INSERT INTO GraphLog (entity_id, entity_type) VALUES (?, 'heartbeat_pulse')",
        "HEARTBEAT_PULSE:@bob:1",
    )
    last = await testbed.alice.send("AGENT:*", "last")
    events = await read_until(stream, "last")
    kinds = ["wake/task_state_changed", "wake/permission_granted", "wake/heartbeat_pulse"]
    assert get_subjects(events) == [*kinds, "last"]
    assert events[0]["sourceEventId"] == (await testbed.list_task_moves())[0][0]
    assert events[-1]["sourceEventId"] == last.message_id


async def test_feed_resumes_after_any_log_id(testbed, feed, monkeypatch):
    monkeypatch.setattr(event_feed, "PAGE_SIZE", 7)  # exercises catch-up reads and shared reads
    sent = [str(index) for index in range(9)]
    for index, subject in enumerate(sent):
        await testbed.alice.send("@bob" if index % 2 else "AGENT:*", subject)
    events = await read_until(await open_stream(feed, "@bob", 0), "8")
    assert get_subjects(events) == sent
    streams = [await open_stream(feed, "@bob", event["logId"]) for event in events]
    received = asyncio.gather(*(read_until(stream, "live") for stream in streams))
    await testbed.alice.send("@bob", "live")
    assert list(map(get_subjects, await received)) == [
        [*sent[index + 1 :], "live"] for index in range(9)
    ]


async def test_feed_skips_rewritten_and_archived_edges(testbed, feed):
    stream = await open_stream(feed, "@bob")
    archived = await testbed.alice.send("AGENT:*", "one")
    (one,) = await read_until(stream, "one")
    await testbed.run_sql("UPDATE Edges SET data = data")
    await testbed.alice.send("@bob", "two")
    assert get_subjects(await read_until(stream, "two")) == ["two"]
    await testbed.bob.archive(archived.message_id)
    assert get_subjects(await read_until(await open_stream(feed, "@bob", one["logId"]), "two")) == [
        "two"
    ]


async def test_feed_applies_subscription_updates(testbed, feed):
    subscriptions, stream = (
        testbed.team.subscriptions("@bob"),
        await open_stream(feed, "@bob", pushed=True),
    )
    await testbed.subscribe_webhook("@bob")  # a webhook route, which the feed must ignore
    created = await subscriptions.add({}, ["SENT_TO_ME"], {"priority": "high"}, "mcp-notifications")
    await testbed.alice.send("@bob", "normal")
    await testbed.alice.send("@bob", "urgent", priority="high")
    (event,) = await read_until(stream, "urgent")
    assert event["subscriptionId"] == created.subscription_ids["SENT_TO_ME"]
    await subscriptions.update(event["subscriptionId"], filters={"priority": "low"})
    await testbed.alice.send("@bob", "urgent", priority="high")
    await testbed.alice.send("@bob", "minor", priority="low")
    assert get_subjects(await read_until(stream, "minor")) == ["minor"]


async def test_feed_reports_gap_for_missing_log_id(testbed, feed):
    await testbed.alice.send("@bob", "trimmed")
    await testbed.run_sql("DELETE FROM GraphLog")
    await testbed.alice.send("@bob", "kept")
    batch = await anext(await open_stream(feed, "@bob", 1))
    assert batch.gap and get_subjects(batch.events) == ["kept"]
    past_end = feed.follow("@bob", 10**9)
    assert (await anext(past_end)).gap
    await testbed.alice.send("@bob", "new")
    assert get_subjects(await read_until(past_end, "new")) == ["new"]
    for agent, since in (("@nobody", 0), ("@bob", -1)):
        with pytest.raises(Refused):
            await anext(feed.follow(agent, since))


@only_sqlite
async def test_feed_retries_unavailable_store_without_loss(testbed, feed, monkeypatch):
    stream, page = await open_stream(feed, "@bob"), log.load_page

    async def fail_once(*_):
        monkeypatch.setattr(log, "load_page", page)
        raise Unavailable("locked")

    monkeypatch.setattr(log, "load_page", fail_once)
    await testbed.alice.send("@bob", "kept")
    assert get_subjects(await read_until(stream, "kept")) == ["kept"]
    assert log.load_page is page


def count_inotify_instances():
    require_linux("inotify")
    count = 0
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if "inotify" in os.readlink(f"/proc/self/fd/{fd}"):
                count += 1
    return count


@only_sqlite
async def test_followers_share_one_file_watcher_and_query(testbed, feed, monkeypatch):
    agents, initial_count = [f"@a{index}" for index in range(200)], count_inotify_instances()
    await testbed.team.add_agents(*agents)
    streams, reads, page = [await open_stream(feed, name) for name in agents], [], log.load_page

    async def record_read(tx, after, upto, roster):
        if upto > after:
            reads.append(upto)
        return await page(tx, after, upto, roster)

    monkeypatch.setattr(log, "load_page", record_read)
    for subject in ("one", "two"):
        received = asyncio.gather(*(read_until(stream, subject) for stream in streams))
        await testbed.alice.send("AGENT:*", subject)
        assert list(map(get_subjects, await received)) == [[subject]] * 200
    assert len(reads) == 2
    assert count_inotify_instances() == initial_count + 1
