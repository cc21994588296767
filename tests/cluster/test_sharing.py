"""How two daemons divide the work."""

import asyncio

import pytest

from tests.support.testbed import RETRY, SENT, list_source_ids
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.store.ledger import cluster


async def send_message(testbed, to="@bob", **options):
    return (await testbed.alice.send(to, "Hello", **options)).message_id


async def start_blocked_attempt(testbed):
    """Start an attempt on `testbed`, and return the future that supplies its outcome."""
    outcome, started = asyncio.Future(), asyncio.Event()

    async def wait_for_outcome(_):
        started.set()
        return await outcome

    testbed.transport.response = wait_for_outcome
    await testbed.daemon.log_source.run_step()
    await started.wait()
    testbed.transport.response = SENT
    return outcome


async def expire_lease(testbed):
    await testbed.run_sql(
        "UPDATE daemons SET lease_until = 0 WHERE id = ?", testbed.daemon.dispatcher.id
    )


async def test_local_route_is_claimed_only_on_its_host(hosts):
    one, two = hosts
    await one.team.subscribe("@bob", stdout=True)
    await one.team.subscribe("@bob", command="true")
    await one.subscribe_webhook("@bob")
    await send_message(one)
    await two.advance_time(30)
    await one.advance_time(30)
    adapters = [
        {wake.destination.adapter for wake in testbed.transport.attempts} for testbed in hosts
    ]
    assert adapters == [{"stdout", "command"}, {"webhook"}]
    assert [member.host for member in (await two.team.status()).hosts] == ["one", "two"]


async def test_concurrent_daemons_send_each_event_once_in_order(hosts):
    one, two = hosts
    two.transport.wakes = one.transport.wakes
    await one.subscribe_webhook("@bob", window=0)
    mail = []
    for _ in range(10):
        mail += [await send_message(one) for _ in range(3)]
        await asyncio.gather(one.run_until_idle(), two.run_until_idle())
    await one.run_until_idle()
    assert one.list_delivered_ids("@bob") == mail


async def test_task_expires_once_per_cluster(hosts):
    one, _ = hosts
    await one.subscribe_webhook("@alice", window=0)
    tasks = [await send_message(one, task=True, ttl=5) for _ in range(20)]
    one.clock.advance(7)
    await asyncio.gather(*(testbed.daemon.sources["expiry"].run_step() for testbed in hosts))
    await asyncio.gather(*(testbed.run_until_idle() for testbed in hosts))
    rows = await one.list_task_moves()
    assert sorted(payload["taskId"] for _, payload in rows) == sorted(tasks)
    assert sorted(
        key for testbed in hosts for key in testbed.list_delivered_ids("@alice")
    ) == sorted(dict(rows))


async def test_nudge_is_sent_once_per_cluster(hosts):
    one, two = hosts
    await one.subscribe_webhook("@alice")
    await one.subscribe_webhook("@bob")
    await one.alice.send("@carol", "Unread")
    for testbed, coordinator in zip(hosts, ("@alice", "@bob"), strict=True):
        # The coordinators differ, so that a route's deduplication cannot hide a second nudge.
        await testbed.restart_daemon(nudge=True, coordinator=coordinator)
        await testbed.run_until_idle()
    for _ in range(3):
        one.clock.advance(700)
        await asyncio.gather(*(testbed.daemon.sources["nudger"].run_step() for testbed in hosts))
        await asyncio.gather(*(testbed.run_until_idle() for testbed in hosts))
    (wake,) = one.transport.attempts + two.transport.attempts
    assert [queued.event.kind for queued in wake.events] == ["all_idle"]


async def test_claim_is_recovered_only_after_lease_expires(hosts):
    one, two = hosts
    await one.subscribe_webhook("@bob")
    await send_message(one)
    await start_blocked_attempt(one)
    await two.daemon.renew_lease()
    await two.advance_time(60)
    assert not two.transport.attempts
    await expire_lease(one)
    await two.daemon.renew_lease()
    await two.run_until_idle()
    (first,), (second,) = (testbed.transport.attempts for testbed in hosts)
    assert (second.id, list_source_ids(second), second.may_have_arrived) == (
        first.id,
        list_source_ids(first),
        True,
    )


async def test_stale_token_cannot_complete_claim(hosts):
    one, two = hosts
    await one.subscribe_webhook("@bob")
    mail = await send_message(one)
    first_outcome = await start_blocked_attempt(one)
    await expire_lease(one)
    await two.daemon.renew_lease()
    second = asyncio.Future()
    two.transport.response = lambda _: second
    await two.daemon.dispatcher.run_step()
    first_outcome.set_result(Outcome(OutcomeKind.REFUSED, "HTTP 410"))
    await one.run_until_idle()
    status = await one.team.status()
    assert (status.dead, status.waiting) == (0, 1)
    second.set_result(RETRY)
    await two.run_until_idle()
    two.transport.response = SENT
    await two.advance_time(10)
    assert two.list_delivered_ids("@bob") == [mail]


async def test_expired_lease_does_not_repeat_local_command(hosts):
    """Every lease expires while the server restarts, and a command can run for minutes."""
    one, two = hosts
    await one.team.subscribe("@bob", command="true")
    await send_message(one)
    command = await start_blocked_attempt(one)
    await expire_lease(one)
    await two.daemon.renew_lease()
    await two.run_until_idle()
    await one.daemon.renew_lease()
    command.set_result(SENT)
    await one.advance_time(10)
    assert len(one.transport.attempts) == 1


async def test_commit_notifies_other_daemons_without_polling(hosts):
    notifications = asyncio.Queue()
    ledger = hosts[1].daemon.stores.ledger
    await asyncio.sleep(0.1)  # the notifications caused by the fixture
    watch_task = asyncio.create_task(
        ledger.watch_changes(lambda: notifications.put_nowait(1), 3600, True)
    )
    async with asyncio.timeout(30):
        await notifications.get()  # it is listening
        await hosts[0].daemon.renew_lease()
        assert await notifications.get()
    watch_task.cancel()


async def test_pool_closes_idle_connections_after_burst(testbed, monkeypatch):
    monkeypatch.setattr("wake_daemon.store.db.postgres.database.IDLE_TIMEOUT_SECONDS", 0.2)
    await testbed.team.stores.close()
    await testbed.team.stores.open_for_daemon()  # replaces the lazy databases with the real ones
    graph = testbed.team.stores.graph
    barrier = asyncio.Barrier(6)

    async def get_pool_size(tx):
        await barrier.wait()
        return graph._pool.get_size()

    async with asyncio.timeout(30):
        assert set(await asyncio.gather(*(graph.run_read(get_pool_size) for _ in range(12)))) == {6}
        while graph._pool.get_size():
            await asyncio.sleep(0.01)
    assert await testbed.team.agents()


async def test_claim_of_running_turn_survives_recovery_by_peer(hosts):
    one, two = hosts
    await two.restart_daemon(host="one")  # only a daemon of the same host serves a harness
    await one.subscribe_harness("@bob")
    await send_message(one)
    await one.run_until_idle()
    (wake,) = one.transport.attempts
    await one.start_turn(wake)
    await expire_lease(one)
    assert not await two.daemon.stores.ledger.run_short_read(cluster.has_orphaned_claims, "one")
    await send_message(one)
    await two.advance_time(600)  # a new daemon's first dispatch recovers claims
    assert not two.transport.attempts
    await one.report_signal("@bob", AgentSignal.TURN_FAILED)
    await two.advance_time(60)
    assert [repeat.id for repeat in two.transport.attempts] == [wake.id]


@pytest.mark.parametrize("signal", [AgentSignal.TURN_ENDED, AgentSignal.TURN_FAILED])
async def test_agent_has_one_turn_at_a_time_across_hosts(hosts, signal):
    one, two = hosts
    two.transport.attempts = attempts = one.transport.attempts
    for testbed in hosts:
        await testbed.subscribe_harness("@bob", coalesceWindow=0)
    for _ in range(8):
        await send_message(one)
        one.clock.advance(3600)
        attempts.clear()
        for _ in range(2):
            await asyncio.gather(one.run_until_idle(), two.run_until_idle())
        (wake,) = attempts
        await one.start_turn(wake)
        await one.report_signal("@bob", signal)
    status = await one.team.status()
    assert status.completed + status.failed == 8
    assert len([route for agent in status.agents for route in agent.routes]) == 2
