"""Log compaction and history pruning bound the stores' size and cause no duplicate wake."""

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT
from wake_daemon import Refused
from wake_daemon.admin import compaction
from wake_daemon.core.delivery import Outcome, OutcomeKind

WEEK_SECONDS = 7 * 86400


async def send_message(mailbox, to="@bob", **options):
    return (await mailbox.send(to, "Hello", **options)).message_id


async def list_log_ids(testbed):
    return [row[0] for row in await testbed.run_sql("SELECT log_id FROM GraphLog ORDER BY log_id")]


async def prune_history(testbed):
    while await testbed.daemon.prune_history() < 1:
        pass


async def test_compact_stops_at_cursor_and_earlier_resync_reports_gap(testbed, monkeypatch):
    monkeypatch.setattr(compaction, "TRIM_BATCH_SIZE", 4)
    subscription_id = (await testbed.subscribe_webhook("@bob", window=0))["SENT_TO_ME"]
    result = await compaction.compact_log(testbed.team.stores)
    assert result.removed == 0  # the ledger has no cursor yet
    old = await send_message(testbed.alice)
    await testbed.run_until_idle()
    cursor, unread = (await testbed.team.status()).cursor, await send_message(testbed.alice)
    old_log_ids, progress_steps = await list_log_ids(testbed), []
    assert not (await testbed.team.resync(subscription_id, 0)).gap

    assert (await compaction.compact_log(testbed.team.stores, keep=9)).first_log_id == cursor - 9
    result = await compaction.compact_log(
        testbed.team.stores, progress=lambda *step: progress_steps.append(step[1:])
    )
    assert (result.removed, progress_steps) == (9, [(0, 9), (4, 9), (8, 9)])
    assert await list_log_ids(testbed) == [log_id for log_id in old_log_ids if log_id >= cursor]
    assert (await testbed.team.resync(subscription_id, cursor - 2)).gap
    assert not (await testbed.team.resync(subscription_id, cursor - 1)).gap

    await testbed.restart_daemon()
    await testbed.team.replay(0)
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [old, unread]
    assert (await testbed.team.status()).alerts == []
    assert len(await testbed.bob.inbox()) == 2


async def test_compact_keeps_recent_activity(testbed):
    await testbed.subscribe_webhook("@alice")
    task = await send_message(testbed.alice, task=True)
    testbed.clock.advance(3600)
    await testbed.bob.move(task, "Working")
    await testbed.bob.mark_read(task)
    await testbed.advance_time(2, stride=1)
    idle_status = await testbed.team.idle()
    assert (await compaction.compact_log(testbed.team.stores)).removed
    assert await testbed.team.idle() == idle_status and not idle_status.all_idle
    testbed.clock.advance(3600)
    await compaction.compact_log(testbed.team.stores)
    assert await testbed.list_task_moves() == []


@only_sqlite
async def test_compact_rejects_neo_graph_and_foreign_cursor(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    old_log_ids = await list_log_ids(testbed)
    await testbed.run_sql("UPDATE GraphLog SET entity_id = 'another history'")
    with pytest.raises(Refused, match="run the daemon first"):
        await compaction.compact_log(testbed.team.stores)
    await testbed.run_sql("CREATE TABLE SummarizationJobs (id TEXT)")
    with pytest.raises(Refused, match="is Neo's"):
        await compaction.compact_log(testbed.team.stores)
    assert await list_log_ids(testbed) == old_log_ids


async def test_pruned_history_keeps_deduplication_keys(testbed):
    await testbed.subscribe_webhook("@alice", window=0)
    await testbed.subscribe_webhook("@bob", window=0)
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Working")  # dropped for @bob as self-authored
    await testbed.alice.grant("CAN_REPLY_TO", "@bob")
    await testbed.run_until_idle()
    await prune_history(testbed)
    payload_count_query = "SELECT count(*) FROM events WHERE payload <> ''"
    assert await testbed.run_sql(payload_count_query, store="ledger") == [(4,)]

    testbed.clock.advance(WEEK_SECONDS + 1)
    await prune_history(testbed)
    for query in (
        payload_count_query,
        "SELECT count(*) FROM digests",
        "SELECT count(*) FROM journal",
    ):
        assert await testbed.run_sql(query, store="ledger") == [(0,)]
    attempt_count = len(testbed.transport.attempts)
    await testbed.run_sql("UPDATE Edges SET data = data")
    await testbed.team.unsubscribe("@bob")
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.team.replay(0)
    await testbed.restart_daemon()
    await testbed.advance_time(10)
    assert len(testbed.transport.attempts) == attempt_count == 2


async def test_prune_keeps_pending_and_dead_digests(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    sent = []
    for outcome in (Outcome(OutcomeKind.REFUSED, "HTTP 400"), RETRY, RETRY):  # dead, open, pending
        testbed.transport.response = outcome
        sent.append(await send_message(testbed.alice))
        await testbed.run_until_idle()
    testbed.clock.advance(10 * WEEK_SECONDS)
    await prune_history(testbed)
    testbed.transport.response = SENT
    await testbed.team.retry()
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == sent
