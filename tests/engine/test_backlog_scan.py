"""The cost of loading unread mail, and of matching, when a route has many subscriptions."""

import asyncio

import pytest

from wake_daemon.engine.sources import backlog
from wake_daemon.store.ledger import event_queue

SUBSCRIPTION_COUNT = 20


async def subscribe_with_filters(testbed):
    """Give @bob one route, whose every subscription matches mail from @alice."""
    for index in range(SUBSCRIPTION_COUNT):
        await testbed.team.add_agents(f"@other{index}")
        filters = {"senderFilter": ["@alice", f"@other{index}"]}
        await testbed.subscribe_webhook("@bob", triggers=["SENT_TO_ME"], filters=filters)


async def send_messages(testbed, count):
    results = await asyncio.gather(*(testbed.alice.send("@bob", "Hello") for _ in range(count)))
    return [result.message_id for result in results]


@pytest.fixture
def entries(monkeypatch):
    """The entries that are offered to the ledger, including those that it ignores as repeats."""
    offered, enqueue_entries = [], event_queue.enqueue_entries

    async def record_entries(tx, batch_entries, now):
        offered.extend(batch_entries)
        await enqueue_entries(tx, batch_entries, now)

    monkeypatch.setattr(event_queue, "enqueue_entries", record_entries)
    return offered


async def test_message_is_one_entry_for_route_with_many_subscriptions(testbed, entries):
    await subscribe_with_filters(testbed)
    await testbed.run_until_idle()
    message_ids = await send_messages(testbed, 5)
    await testbed.run_until_idle()
    assert [entry.event.source_id for entry in entries] == message_ids
    assert testbed.list_delivered_ids("@bob") == message_ids


async def test_inbox_is_scanned_once_and_holds_only_its_route(testbed, entries, monkeypatch):
    monkeypatch.setattr(backlog, "PAGE_SIZE", 5)
    await testbed.subscribe_webhook("@carol")
    message_ids = await send_messages(testbed, 30)
    await testbed.run_until_idle()
    await subscribe_with_filters(testbed)
    await testbed.daemon.log_source.run_step()

    await testbed.alice.send("@carol", "Urgent", priority="high")
    assert await testbed.daemon.log_source.run_step() == 0  # the scan has more pages
    await testbed.daemon.attempts.wait_for_attempts()
    assert [wake.agent for wake in testbed.transport.wakes] == ["@carol"]

    await testbed.run_until_idle()
    assert len(testbed.list_wakes("@bob")) == 1
    assert sorted(testbed.list_delivered_ids("@bob")) == sorted(message_ids)
    assert len(entries) == len(message_ids) + 1
