"""Races that SQLite's single writer prevents, and that row locks must prevent on PostgreSQL."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from tests.support.testbed import RETRY, SENT
from wake_daemon.core.agent_state import TEAM
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.store.db.postgres.connection import Connection
from wake_daemon.store.graph import log
from wake_daemon.store.ledger import checkpoints, delivery_state
from wake_daemon.store.stores import Stores


async def send_message(testbed, to="@bob"):
    return (await testbed.alice.send(to, "Hello")).message_id


@asynccontextmanager
async def block_before_commit(testbed, step):
    """Run `step`, and block its ledger transaction just before the commit."""
    ledger, reached_commit, may_commit = (
        testbed.daemon.stores.ledger,
        asyncio.Event(),
        asyncio.Event(),
    )

    @asynccontextmanager
    async def open_blocking_transaction():
        del ledger._open_write_transaction
        async with ledger._open_write_transaction() as tx:
            await tx.run_query("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield tx
            reached_commit.set()
            await may_commit.wait()

    ledger._open_write_transaction = open_blocking_transaction
    task = asyncio.ensure_future(step())
    await reached_commit.wait()
    yield
    may_commit.set()
    await task


@pytest.mark.parametrize("hold", ["paused", "busy"])
async def test_hold_lifted_during_its_commit_is_released(testbed, run_until_blocked, hold):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    await (testbed.team.pause("@bob") if hold == "paused" else testbed.team.report("@bob", "busy"))
    mail = await send_message(testbed)
    async with block_before_commit(testbed, testbed.daemon.log_source.run_step):
        lift_hold = (
            testbed.team.resume("@bob") if hold == "paused" else testbed.team.report("@bob", "idle")
        )
        lift_task = await run_until_blocked(lift_hold)
    await lift_task
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_dead_digest_retried_during_another_commit_is_sent(testbed, run_until_blocked):
    await testbed.subscribe_webhook("@bob", window=0)
    testbed.transport.response, dead = (
        Outcome(OutcomeKind.REFUSED, "HTTP 410"),
        await send_message(testbed),
    )
    await testbed.run_until_idle()
    testbed.transport.response, later = SENT, await send_message(testbed)
    await testbed.daemon.log_source.run_step()
    await testbed.daemon.attempts.wait_for_attempts()
    async with block_before_commit(testbed, testbed.daemon.dispatcher.run_step):
        retry_task = await run_until_blocked(testbed.team.retry())
    await retry_task
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [later, dead]


async def test_subscription_created_during_log_read_receives_mail(testbed):
    await testbed.subscribe_webhook("@carol", window=10)
    await send_message(testbed, "@carol")
    await testbed.run_until_idle()
    mail, dispatch_tasks = await send_message(testbed), []

    async def subscribe_then_find_page_end(*args):
        monkeypatch.undo()
        await testbed.subscribe_webhook("@bob")
        testbed.clock.advance(10)
        dispatch_tasks.append(asyncio.ensure_future(testbed.daemon.dispatcher.run_step()))
        await asyncio.wait(dispatch_tasks, timeout=0.5)  # its stale check also refreshes the index
        return await log.find_page_end(*args)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(log, "find_page_end", subscribe_then_find_page_end)
        await testbed.daemon.log_source.run_step()
    await dispatch_tasks[0]
    await testbed.advance_time(1)
    assert testbed.list_delivered_ids("@bob") == [mail]


@pytest.fixture
def slow_claim(connection, run_until_blocked):
    """A dispatch whose claim query has its snapshot, but locks no row until the block exits."""
    run_query, order_clause = Connection.run_query, "ORDER BY r.due_at"

    def run_blocking_query(self, sql, *params):
        blocking_clause = f"AND (SELECT pg_advisory_xact_lock_shared(7)) IS NOT NULL {order_clause}"
        return run_query(self, sql.replace(order_clause, blocking_clause), *params)

    @asynccontextmanager
    async def block_claim(testbed):
        async with connection.transaction():
            await connection.execute("SELECT pg_advisory_xact_lock(7)")
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Connection, "run_query", run_blocking_query)
                claim_task = await run_until_blocked(testbed.daemon.dispatcher.dispatch_routes())
            assert not claim_task.done()
            yield
        await claim_task

    return block_claim


async def test_slow_claim_sees_concurrent_idle_report(testbed, slow_claim):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    await testbed.team.report("@bob", "busy")
    mail, testbed.daemon.dispatcher.is_suspended = await send_message(testbed), True
    await testbed.daemon.log_source.run_step()
    testbed.daemon.dispatcher.is_suspended = False
    async with slow_claim(testbed):
        await testbed.team.report("@bob", "idle")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [mail]


async def test_subscription_created_during_full_load_skips_older_move(testbed, monkeypatch):
    task = (await testbed.alice.send("@bob", "Hello", task=True)).message_id
    await testbed.bob.move(task, "Working")
    testbed.clock.advance(1)
    load_changes = log.load_subscription_changes

    async def load_then_subscribe(*args):
        monkeypatch.setattr(log, "load_subscription_changes", load_changes)
        result = await load_changes(*args)
        await testbed.subscribe_webhook("@alice")
        return result

    monkeypatch.setattr(log, "load_subscription_changes", load_then_subscribe)
    await testbed.advance_time(10)
    await testbed.bob.move(task, "Completed")
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@alice") == [(await testbed.list_task_moves())[1][0]]


async def test_slow_claim_sees_concurrent_budget_reset(testbed, slow_claim):
    await testbed.restart_daemon(team_budget=2)
    for name in ("@alice", "@bob", "@carol"):
        await testbed.subscribe_webhook(name)
    await testbed.bob.send("@alice", "Hello")
    await testbed.run_until_idle()
    sent = [await send_message(testbed), await send_message(testbed, "@carol")]
    testbed.daemon.dispatcher.is_suspended = True
    await testbed.daemon.log_source.run_step()
    testbed.daemon.dispatcher.is_suspended = False
    async with slow_claim(testbed):
        await testbed.team.resume()
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") + testbed.list_delivered_ids("@carol") == sent


@pytest.fixture
def set_summary_hook(monkeypatch):
    def install_hook(run_hook):
        summarize_log = log.summarize_log

        async def summarize_then_run_hook(*args):
            result = await summarize_log(*args)
            await run_hook()
            return result

        monkeypatch.setattr(log, "summarize_log", summarize_then_run_hook)

    return install_hook


async def test_mail_sent_during_backlog_scan_keeps_order(testbed, set_summary_hook, monkeypatch):
    await testbed.run_until_idle()
    await testbed.subscribe_webhook("@bob", window=0)
    sent = [await send_message(testbed)]

    async def send_another_message():
        testbed.clock.advance(0.001)
        sent.append(await send_message(testbed))

    set_summary_hook(send_another_message)
    await testbed.daemon.log_source.run_step()
    monkeypatch.undo()
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == sent


async def test_page_after_log_id_gap_uses_current_subscriptions(testbed, set_summary_hook):
    task, subscription_ids = (await testbed.alice.send("@bob", "Hello", task=True)).message_id, []
    await testbed.advance_time(5)
    await testbed.run_sql("SELECT setval('wake_log_id', nextval('wake_log_id') + 20000)")
    await send_message(testbed, "@carol")

    async def subscribe_and_move():
        if not subscription_ids:
            subscription_ids.append(await testbed.subscribe_webhook("@alice"))
            await testbed.bob.move(task, "Working")

    set_summary_hook(subscribe_and_move)
    await testbed.advance_time(5)
    assert testbed.list_delivered_ids("@alice") == [(await testbed.list_task_moves())[0][0]]


async def test_reload_requested_during_refresh_is_not_lost(testbed, set_summary_hook):
    key = (await testbed.subscribe_webhook("@bob"))["SENT_TO_ME"]
    await testbed.run_until_idle()
    subscriptions, graph = testbed.daemon.subscriptions, testbed.daemon.stores.graph
    requested = asyncio.Event()

    async def request_reload_once():
        if not requested.is_set():
            requested.set()
            subscriptions.needs_reload = True

    set_summary_hook(request_reload_once)
    for _ in range(2):
        await subscriptions.run_exclusive_read(graph, subscriptions.refresh_index)
    assert key in subscriptions.changed_log_ids


async def test_mail_queued_by_peer_for_new_route_is_not_dropped(hosts):
    one, two = hosts
    await one.subscribe_webhook("@carol", window=0)
    mail, dispatcher = await send_message(one), one.daemon.dispatcher
    for testbed in hosts:
        await testbed.advance_time(20)
    await send_message(one, "@carol")

    async def dispatch_after_peer(*args):
        del dispatcher.dispatch_routes
        await one.team.subscribe("@bob", command="true")
        await two.daemon.log_source.run_step()
        await dispatcher.dispatch_routes(*args)

    dispatcher.dispatch_routes = dispatch_after_peer
    await one.advance_time(20)
    assert one.list_delivered_ids("@bob") == [mail]


async def test_blocked_stale_check_limits_claims_and_counts_no_attempt(testbed, monkeypatch):
    monkeypatch.setattr("wake_daemon.engine.attempts.SLOT_COUNTS", {False: 1, True: 1})
    names = await testbed.team.add_agents(*(f"@agent{n}" for n in range(5)))
    await testbed.run_until_idle()
    dispatcher, testbed.daemon.dispatcher.is_suspended = testbed.daemon.dispatcher, True
    for name in names:
        await testbed.subscribe_webhook(name, window=0)
        await send_message(testbed, name)
    await testbed.daemon.log_source.run_step()
    dispatcher.is_suspended = False

    async def run_steps():
        for _ in names:
            await dispatcher.run_step()
            testbed.clock.advance(1)

    async with testbed.daemon.subscriptions._lock:
        dispatch_task = asyncio.create_task(run_steps())
        await asyncio.wait([dispatch_task], timeout=0.3)
        assert (await testbed.run_sql("SELECT count(claim_token) FROM routes"))[0][0] <= 2
        dispatch_task.cancel()
        await dispatcher.finish_attempts(0)
    assert await testbed.run_sql("SELECT count(*) FROM digests WHERE attempt_count > 0") == [(0,)]


async def test_slow_claim_does_not_reopen_sent_digest(hosts, slow_claim):
    one, two = hosts
    await one.subscribe_webhook("@bob", window=0)
    one.transport.response, first = RETRY, await send_message(one)
    await one.run_until_idle()
    one.transport.response, two.transport.wakes = SENT, one.transport.wakes
    await one.run_sql("UPDATE digests SET attempt_count = 0")  # as after a hold
    await one.run_sql("UPDATE routes SET is_failing = 0")
    one.clock.advance(1)
    async with slow_claim(two):
        await one.daemon.dispatcher.run_step()
        one.daemon.dispatcher.is_suspended = True  # as when it has no free slot
        second = await send_message(one)
        await one.daemon.attempts.wait_for_attempts()
        await one.daemon.log_source.run_step()
    await two.run_until_idle()
    assert one.list_delivered_ids("@bob") == [first, second]
    assert len({wake.id for wake in one.transport.wakes}) == 2


@pytest.mark.slow
async def test_daemon_suspended_during_statement_loses_locks(testbed):
    """The server's idle timeout covers only the time between statements."""
    suspended, resumed = threading.Event(), threading.Event()

    def generate_rows():
        yield from [("x" * 1000,)] * 1000
        suspended.set()
        resumed.wait()

    async def run_blocking_statement(tx):
        await checkpoints.get_cursor(tx, lock=True)
        await tx.run_for_each("UPDATE marks SET value = value WHERE name = ?", generate_rows())

    async def run_peer():
        stores = Stores(testbed.team.stores.settings)
        await asyncio.gather(
            stores.ledger.run_write(run_blocking_statement), return_exceptions=True
        )
        await stores.close()

    await testbed.subscribe_webhook("@bob")
    await testbed.restart_daemon()
    peer_task = asyncio.ensure_future(asyncio.to_thread(asyncio.run, run_peer()))
    await asyncio.to_thread(suspended.wait)
    serve_task = asyncio.ensure_future(testbed.daemon.run_until_stopped())
    try:
        await send_message(testbed)
        async with asyncio.timeout(60):
            while not testbed.list_delivered_ids("@bob"):
                await asyncio.sleep(0.05)
    finally:
        resumed.set()
        testbed.daemon.stop()
        await asyncio.gather(serve_task, peer_task)


async def test_hook_does_not_wait_for_lock_on_team_row(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()

    async def report_under_team_lock(tx):
        await delivery_state.load_agents(tx, [TEAM], lock=True)
        await asyncio.wait_for(testbed.team.report("@bob", "busy"), 3)

    await testbed.daemon.stores.ledger.run_write(report_under_team_lock)
    assert (await testbed.team.status()).agents[1].state == "busy"
