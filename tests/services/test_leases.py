"""`task claim`, `task renew` and the requeue."""

import asyncio

import pytest

from tests.support import only_postgres, only_sqlite
from wake_daemon import Refused, Unauthorized
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team


async def send_task(testbed, to, **options):
    testbed.clock.advance(1)
    return (await testbed.alice.send(to, "Job", "The body", task=True, **options)).message_id


async def list_states(testbed):
    return [move["newState"] for _, move in await testbed.list_task_moves()]


async def test_claim_takes_most_urgent_then_oldest_of_callers_queues(testbed):
    await testbed.team.add_agents("@bob", role="reviewer")
    await testbed.team.add_agents("@carol", role="tester")
    for to in ("@carol", "role:tester"):
        await send_task(testbed, to, priority="high")
    await send_task(testbed, "@bob", priority="high", ttl=1)
    await testbed.alice.retract(await send_task(testbed, "@bob", priority="high"))
    low_id = await send_task(testbed, "@bob", priority="low")
    normal_ids = [await send_task(testbed, to) for to in ("role:reviewer", "@bob", "AGENT:*")]
    high_id = await send_task(testbed, "role:reviewer", priority="high")
    claims = [await testbed.bob.claim_task() for _ in range(6)]
    assert [claim.task_id for claim in claims] == [high_id, *normal_ids, low_id, None]
    assert claims[0].message.body == "The body"
    assert claims[0].message.task == {"state": "Working", "assignee": "@bob"}
    assert await list_states(testbed) == ["Canceled", *["Working"] * 5]


async def test_concurrent_claims_take_each_task_once(testbed):
    await testbed.team.add_agents("@bob", "@carol", role="worker")
    task_ids = [await send_task(testbed, "role:worker") for _ in range(6)]
    async with Team(Stores(testbed.team.stores.settings, testbed.clock)) as other_team:
        workers = [testbed.bob, other_team.mailbox("@carol")] * 4
        claims = await asyncio.gather(*(worker.claim_task(lease=60) for worker in workers))
    assert sorted(claim.task_id for claim in claims if claim.task_id) == sorted(task_ids)


@only_postgres
async def test_claim_skips_locked_task_and_waits_for_last_one(testbed):
    locked_id, free_id = [await send_task(testbed, "@bob") for _ in range(2)]
    async with Team(Stores(testbed.team.stores.settings, testbed.clock)) as other_team:

        async def claim_during_lock(tx):
            await tx.run_query("SELECT 1 FROM Nodes WHERE id = ? FOR UPDATE", locked_id)
            assert (await testbed.bob.claim_task()).task_id == free_id
            last_claim = asyncio.create_task(testbed.bob.claim_task())
            while not await tx.fetch_value("SELECT 1 FROM pg_locks WHERE NOT granted"):
                assert not last_claim.done()
            return last_claim

        last_claim = await other_team.stores.graph.run_write(claim_during_lock)
    assert (await last_claim).task_id == locked_id


@pytest.mark.parametrize("to", ["role:worker", "AGENT:*", "@bob"])
async def test_expired_lease_requeues_twice_then_fails(testbed, to):
    await testbed.team.add_agents("@bob", role="worker")
    task_id = await send_task(testbed, to)
    for state in ("Submitted", "Submitted", "Failed"):
        assert (await testbed.bob.claim_task(lease="1m")).task_id == task_id
        testbed.clock.advance(59)
        await testbed.bob.renew_lease(task_id)
        testbed.clock.advance(59)
        assert await testbed.team.expire() == 0
        testbed.clock.advance(1)
        assert await testbed.team.expire() == 1
        details = await testbed.team.get_task(task_id)
        assignee = "@bob" if to == "@bob" or state == "Failed" else None
        assert details.task == {"state": state, "assignee": assignee}
        assert "The lease of @bob expired" in details.moves[-1].note
        with pytest.raises(Unauthorized):
            await testbed.bob.move(task_id, "Completed")
        with pytest.raises(Unauthorized, match="holds no lease"):
            await testbed.bob.renew_lease(task_id)
    assert await list_states(testbed) == [*["Working", "Submitted"] * 2, "Working", "Failed"]


async def test_claim_takes_over_expired_lease_without_daemon(testbed):
    await testbed.team.add_agents("@bob", "@carol", role="worker")
    task_id = await send_task(testbed, "role:worker")
    await testbed.bob.claim_task(lease=10)
    assert (await testbed.carol.claim_task()).task_id is None
    testbed.clock.advance(10)
    assert (await testbed.carol.claim_task()).task_id == task_id
    with pytest.raises(Unauthorized, match="which @carol holds"):
        await testbed.bob.move(task_id, "Completed")
    with pytest.raises(Refused, match="without a lease"):
        await testbed.carol.renew_lease(task_id)
    testbed.clock.advance(3600)
    assert await testbed.team.expire() == 0


async def test_expiry_and_late_completion_have_one_winner(testbed):
    await testbed.team.add_agents("@bob", role="worker")
    task_ids = [await send_task(testbed, "role:worker") for _ in range(8)]
    for _ in task_ids:
        await testbed.bob.claim_task(lease=10)
    testbed.clock.advance(10)
    async with Team(Stores(testbed.team.stores.settings, testbed.clock)) as other_team:
        await other_team.list_roles()  # connects
        _, *results = await asyncio.gather(
            other_team.expire(),
            *(testbed.bob.move(task_id, "Completed") for task_id in task_ids),
            return_exceptions=True,
        )
    for task_id, result in zip(task_ids, results, strict=True):
        winner = "Submitted" if isinstance(result, Unauthorized) else "Completed"
        moves = (await testbed.team.get_task(task_id)).moves
        assert [move.new_state for move in moves] == ["Working", winner]


@only_sqlite
async def test_lease_is_suspended_while_input_is_required(testbed):
    task_id = await send_task(testbed, "@bob")
    await testbed.bob.claim_task(lease=60)
    await testbed.bob.move(task_id, "InputRequired")
    testbed.clock.advance(600)
    assert await testbed.team.expire() == 0
    testbed.clock.advance(30)
    await testbed.alice.move(task_id, "Working")
    testbed.clock.advance(59)
    assert await testbed.team.expire() == 0
    testbed.clock.advance(1)
    assert await testbed.team.expire() == 1


@only_sqlite
async def test_renewal_writes_no_log_row_and_ended_task_leaves_no_lease(testbed):
    task_id = await send_task(testbed, "@bob")
    await testbed.bob.claim_task(lease=60)
    log_size = await testbed.run_sql("SELECT count(*) FROM GraphLog")
    renewed = await testbed.bob.renew_lease(task_id)
    assert (await testbed.team.get_task(task_id)).lease_expires_at == renewed.lease_expires_at
    assert await testbed.run_sql("SELECT count(*) FROM GraphLog") == log_size
    await testbed.bob.move(task_id, "Completed")
    testbed.clock.advance(60)
    assert await testbed.team.expire() == 0
    assert await testbed.run_sql("SELECT * FROM WakeLeases") == []


@only_sqlite
async def test_claim_skips_malformed_task_and_blocked_sender(testbed):
    await testbed.team.add_agents("@bob", role="worker")
    await testbed.carol.send("role:worker", "Job", task=True)
    await testbed.bob.grant("BLOCKED_BY", "@carol")
    malformed_id, task_id = [await send_task(testbed, "role:worker") for _ in range(2)]
    await testbed.run_sql("DELETE FROM Edges WHERE source = ?", malformed_id)
    assert [(await testbed.bob.claim_task()).task_id for _ in range(2)] == [task_id, None]


@only_sqlite
async def test_invalid_lease_claims_nothing(testbed):
    await send_task(testbed, "@bob")
    for lease in (0, -5, "soon", "", "30d", True):
        with pytest.raises(Refused, match="lease"):
            await testbed.bob.claim_task(lease=lease)
    assert await list_states(testbed) == []


@pytest.mark.parametrize("to", ["@bob", "role:worker"])
async def test_former_assignee_is_shown_its_expired_lease(testbed, to):
    await testbed.team.add_agents("@bob", role="worker")
    task_id = await send_task(testbed, to)
    await testbed.bob.claim_task(lease=10)
    assert all(task.read_at for task in await testbed.team.open_tasks())
    await testbed.advance_time(12)
    with pytest.raises(Unauthorized, match="to Completed: its lease expired"):
        await testbed.bob.move(task_id, "Completed")
    (entry,) = (await testbed.team.read_log(agent="@bob", search="expired")).entries
    assert entry.move.new_state == "Submitted"
