"""A claim's cost is independent of the number of open Tasks."""

import pytest

from tests.support.bulk import add_tasks
from wake_daemon.store.graph import claims


async def count_vm_steps(tx, now):
    """Return how many SQLite instructions a claim executes, in units of 20."""
    samples = []
    tx.raw.set_progress_handler(lambda: samples.append(1) or False, 20)
    assert (await claims.claim_task(tx, "@bob", 60, now)).task_id
    tx.raw.set_progress_handler(None, 20)
    return len(samples)


async def count_visited_rows(tx, now):
    """Return how many rows PostgreSQL visits in the tables, with the plans that a claim uses."""
    query = """SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
        WHERE relnamespace = current_schema()::regnamespace"""
    previous_count = await tx.fetch_value(query)
    assert (await claims.claim_task(tx, "@bob", 60, now)).task_id
    return await tx.fetch_value(query) - previous_count


@pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
async def test_claim_cost_is_independent_of_open_task_count(testbed):
    stores, costs = testbed.team.stores, []
    await testbed.team.add_agents("@bob", role="own")
    measure_cost = count_visited_rows if stores.settings.is_clustered else count_vm_steps
    for size in (10, 1_000):
        for to in ("@bob", "@carol", "role:own", "role:other"):
            await add_tasks(stores, size, "Submitted", to)
        await add_tasks(stores, size, "Working")
        size_costs = []
        for is_analyzed in (False, True):  # plans may be cached from before the tables grew
            if is_analyzed and stores.settings.is_clustered:
                await testbed.run_sql("ANALYZE")
            await testbed.alice.send("role:own", "Job", task=True, priority="high")
            size_costs.append(await stores.graph.run_write(measure_cost, testbed.clock.get_time()))
        costs.append(size_costs)
    assert min(costs[0]) > 0
    assert max(costs[1]) < 2 * min(costs[0]) + 50, costs
