"""The cost of a wake, a stall check, `status` and `why` is independent of the history's size."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from tests.support import only_postgres, only_sqlite
from tests.support.bulk import add_history, add_tasks
from tests.support.testbed import RETRY, SENT
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.diagnostics import dashboard
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.engine.sources import stalls
from wake_daemon.store.db.postgres.connection import Connection
from wake_daemon.store.db.postgres.dialect import translate_sql
from wake_daemon.store.graph.board import list_question_ids
from wake_daemon.store.graph.tasks import has_open_task_in_group


async def prepare_diagnostics(testbed):
    """Deliver each kind of event. Return a function that runs `why` and `status` on them."""
    for name in ("@alice", "@bob"):
        await testbed.subscribe_webhook(name)
    await testbed.run_until_idle()
    task = (await testbed.alice.send("AGENT:*", "Hello", task=True)).message_id
    await testbed.bob.move(task, "Working")
    await testbed.alice.grant("CAN_READ_INBOX_OF", "@bob")
    for _ in range(3):
        await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    keys = [
        task,
        *testbed.list_delivered_ids("@alice"),
        *testbed.list_delivered_ids("@bob"),
        testbed.list_wakes("@bob")[0].id,
        "@bob",
    ]

    async def run_diagnostics():
        for key in keys:
            assert (await build_trace(testbed.team.stores, key)).entries
        assert (await testbed.team.status()).wakes

    return run_diagnostics


async def prepare_delivery(testbed):
    """Return a function that takes a Task from its send to its expiry, with one retry."""
    await prepare_diagnostics(testbed)

    async def run_delivery():
        delivered_count, testbed.transport.response = (
            len(testbed.list_delivered_ids("@alice")),
            RETRY,
        )
        task = (await testbed.alice.send("@bob", "Hello", task=True, ttl=20)).message_id
        await testbed.advance_time(6)
        testbed.transport.response = SENT
        await testbed.bob.mark_read(task)
        await testbed.bob.move(task, "Working")
        await testbed.advance_time(30)
        await testbed.team.idle()
        assert len(testbed.list_delivered_ids("@alice")) == delivered_count + 2

    return run_delivery


async def prepare_task_queries(testbed):
    """Return a function that reads a Task's notes and group, and lists the open Tasks."""
    await prepare_diagnostics(testbed)
    task = (await testbed.alice.send("@bob", "Hello", task=True, task_group="g")).message_id
    await testbed.bob.move(task, "Working", note="Started")

    async def run_task_queries():
        for task_group in ("g", "other"):
            await testbed.team.stores.graph.run_read(has_open_task_in_group, "@alice", task_group)
        assert (await testbed.team.get_task(task)).moves
        for mailbox in (testbed.alice, testbed.bob):
            assert (await mailbox.get(task)).notes
            assert await mailbox.inbox(box="all", limit=1, include_bodies=True)
            assert await mailbox.list_open_tasks()

    return run_task_queries


async def prepare_stall_checks(testbed):
    """Return a function that finds a stalled Task, traces its notice, and finds its end."""
    await testbed.restart_daemon(stall_timeout=5)
    await prepare_diagnostics(testbed)

    async def run_stall_checks():
        await testbed.team.report("@bob", "gone")
        task = (await testbed.alice.send("@bob", "Hello", task=True)).message_id
        await testbed.advance_time(6)
        entries = (await build_trace(testbed.team.stores, task)).entries
        assert any((entry.source_event_id or "").startswith("STALL:") for entry in entries)
        await testbed.alice.move(task, "Canceled")
        await testbed.advance_time(6)

    await run_stall_checks()  # so that the Task of `prepare_diagnostics` has no notice left
    return run_stall_checks


async def prepare_dashboard(testbed):
    """Return a function that loads every view, with a question and a dead wake to list."""
    await prepare_diagnostics(testbed)
    task = (await testbed.alice.send("@bob", "Hello", task=True)).message_id
    await testbed.bob.move(task, "Working")
    await testbed.bob.move(task, "InputRequired")
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 400")
    await testbed.advance_time(6)
    team = testbed.team

    async def load_views():
        overview = await dashboard.load_overview(team.stores)
        assert {"question", "dead"} <= {item.kind for item in overview.attention.items}
        await team.get_summary()
        await team.get_activity()
        assert (await team.get_activity(agent="@bob")).lanes

    return load_views


each_workload = pytest.mark.parametrize(
    "prepare_workload",
    [
        prepare_diagnostics,
        prepare_delivery,
        prepare_task_queries,
        prepare_dashboard,
        pytest.param(prepare_stall_checks, marks=pytest.mark.slow),
    ],
)


@each_workload
@only_sqlite
async def test_sqlite_step_count_is_independent_of_history_size(testbed, prepare_workload):
    run_workload, stores = await prepare_workload(testbed), testbed.team.stores
    await stores.open_for_daemon()  # replaces the lazy databases with the real ones

    async def count_vm_steps():
        steps = []
        await run_workload()  # so that every connection is open
        daemon = testbed.daemon
        for database in (
            stores.graph,
            stores.ledger,
            daemon.stores.graph,
            daemon.stores.ledger,
        ):
            for connection in database._connections:
                connection.raw.set_progress_handler(lambda: steps.append(1) or False, 1)
        await run_workload()
        return len(steps)

    baseline = await count_vm_steps()
    await add_history(stores, 5_000)
    if prepare_workload is prepare_stall_checks:
        await add_tasks(stores, 5_000, "Completed")
    # Even one pass over one table would add several steps for each row.
    assert baseline > 1_000 and await count_vm_steps() < baseline + 2_500


@each_workload
@only_postgres
async def test_postgres_row_count_is_independent_of_history_size(
    testbed, prepare_workload, monkeypatch
):
    run_workload, run_query, plans = await prepare_workload(testbed), Connection.run_query, {}
    await add_history(testbed.team.stores, 1_500)
    if prepare_workload is prepare_stall_checks:
        await add_tasks(testbed.team.stores, 1_500, "Completed")
    await testbed.run_until_idle()
    await testbed.run_sql("ANALYZE")

    async def explain_and_run(tx, sql, *params):
        is_in_transaction = tx.raw.is_in_transaction()
        await run_query(tx, "SAVEPOINT trial" if is_in_transaction else "BEGIN")
        plan = await run_query(
            tx, f"EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) {translate_sql(sql)}", *params
        )
        await run_query(tx, "ROLLBACK TO trial" if is_in_transaction else "ROLLBACK")
        plans[sql, repr(params)] = "\n".join(row[0] for row in plan)
        return await run_query(tx, sql, *params)

    async def explain_and_run_each(tx, sql, rows):
        for row in rows:
            await explain_and_run(tx, sql, *row)

    monkeypatch.setattr(Connection, "run_query", explain_and_run)
    monkeypatch.setattr(Connection, "run_for_each", explain_and_run_each)
    await run_workload()
    for (sql, _), plan in plans.items():
        rows = re.findall(r"(?:rows=|Removed by \w+: )(\d+)", plan)
        assert max(map(int, rows)) < 100, f"{sql}\n{plan}"


@only_sqlite
@pytest.mark.parametrize("state", ["gone", pytest.param("busy", marks=pytest.mark.slow)])
async def test_idle_stall_check_reads_no_open_task(testbed, monkeypatch, state):
    await testbed.team.report("@bob", state, lease=86_400)
    await add_tasks(testbed.team.stores, 3, "Working")
    await testbed.advance_time(1_500, stride=300)
    stages = await testbed.run_sql("SELECT stage FROM stalls", store="ledger")
    assert stages == ([(3,)] * 3 if state == "gone" else [])
    testbed.clock.advance(stalls.MAX_PLAN_AGE_SECONDS)
    await testbed.run_until_idle()
    monkeypatch.delattr(stalls, "open_tasks")
    monkeypatch.delattr(stalls, "plan_notice")
    await testbed.advance_time(30, stride=10)


@only_postgres
async def test_postgres_plans_for_empty_tables_are_discarded_after_backlog(testbed):
    names = await testbed.team.add_agents(*(f"@agent{n}" for n in range(300)))
    await asyncio.gather(*(testbed.subscribe_webhook(name, window=0) for name in names))
    await testbed.restart_daemon()
    await testbed.team.stores.open_for_daemon()  # replaces the lazy databases with the real ones
    databases = testbed.team.stores.graph, testbed.daemon.stores.graph, testbed.daemon.stores.ledger

    async def send_and_deliver(*recipients):
        await asyncio.gather(*(testbed.alice.send(name, "Hello") for name in recipients))
        await testbed.run_until_idle()

    async def count_index_reads():
        for database in databases:
            connections = [await database._pool.acquire() for _ in range(database._pool.get_size())]
            for connection in reversed(connections):  # preserves the pool's LIFO order
                await connection.execute("SELECT pg_stat_force_next_flush()")
                await database._pool.release(connection)
        return (await testbed.run_sql("SELECT sum(idx_tup_read) FROM pg_stat_user_indexes"))[0][0]

    await send_and_deliver(names[0])
    await databases[0]._pool.execute("VACUUM ANALYZE")
    for name in names[:6]:
        await send_and_deliver(name)
    await send_and_deliver(*names * 3)
    await send_and_deliver(names[0])  # the first scan of a dead row also removes it from its index
    await send_and_deliver(names[1])
    baseline = await count_index_reads()
    await send_and_deliver(names[2])
    assert 10 < await count_index_reads() - baseline < len(names)


async def test_group_lookup_uses_its_index_among_other_open_tasks(testbed):
    await asyncio.gather(
        *(testbed.alice.send("@bob", "Job", task=True, task_group=f"g{n}") for n in range(200))
    )

    async def explain_lookup(tx):
        prefix = "EXPLAIN" if isinstance(tx, Connection) else "EXPLAIN QUERY PLAN"
        plan = []

        async def explain_query(sql, *params):
            plan.extend(row[-1] for row in await tx.run_query(f"{prefix} {sql}", *params))

        await has_open_task_in_group(SimpleNamespace(fetch_value=explain_query), "@alice", "g7")
        return "\n".join(plan)

    await testbed.run_sql("ANALYZE")
    assert "wake_task_groups" in await testbed.team.stores.graph.run_read(explain_lookup)


async def test_question_lookup_uses_its_index_among_other_open_tasks(testbed):
    await add_tasks(testbed.team.stores, 500, "Working")

    async def explain_lookup(tx):
        prefix = "EXPLAIN" if isinstance(tx, Connection) else "EXPLAIN QUERY PLAN"

        async def explain_query(sql):
            return [row[-1] for row in await tx.run_query(f"{prefix} {sql}")]

        return await list_question_ids(SimpleNamespace(fetch_column=explain_query), 51)

    await testbed.run_sql("ANALYZE")
    plan = "\n".join(await testbed.team.stores.graph.run_read(explain_lookup))
    assert re.search(r"SEARCH .* wake_task_queues|wake_task_queues .*\n *Index Cond", plan), plan
