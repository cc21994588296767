"""Reading the mail log, and indexing new mail, scan no table."""

import re

import pytest

from benchmarks import conversations, stores
from benchmarks.mail_log import list_queries
from tests.support import only_postgres, only_sqlite
from tests.support.testbed import DaemonFixture
from wake_daemon.store.db import sqlite
from wake_daemon.store.db.postgres.connection import Connection
from wake_daemon.store.db.postgres.dialect import translate_sql

SIZE = 1_000
SMALL_TABLES = "mail_index_state|SchemaVersion|WakeBinding|sqlite_|pg_"
EXPLAINED_STATEMENT = re.compile(rf"(SELECT|UPDATE|DELETE) (?!.*({SMALL_TABLES}))", re.DOTALL)


async def run_workload(testbed):
    task_id = (await testbed.alice.send("AGENT:*", "Hello", task=True)).message_id
    await testbed.bob.move(task_id, "Working", note="Note")
    await testbed.team.read_log()
    await testbed.alice.retract(task_id)
    for name, query in list_queries(SIZE).items():
        page = await testbed.team.read_log(**query, limit=5)
        assert bool(page.entries) != name.startswith("no match")


@only_sqlite
async def test_sqlite_plans_search_indexes(db, tmp_path, monkeypatch):
    shape, build_message = conversations.SHAPE, conversations.build_message
    path = await stores.create_sqlite_store(shape, SIZE, tmp_path, build_message)
    plans = {}

    def record_plans(connection_class):
        run_query = connection_class.run_query

        async def explain_and_run(tx, sql, *params):
            if EXPLAINED_STATEMENT.match(sql):
                plans[sql] = await run_query(tx, f"EXPLAIN QUERY PLAN {sql}", *params)
            return await run_query(tx, sql, *params)

        monkeypatch.setattr(connection_class, "run_query", explain_and_run)

    async with DaemonFixture(str(path), tmp_path / "state") as testbed:
        await testbed.team.read_log()
        record_plans(sqlite.Connection)
        record_plans(sqlite.ThreadedConnection)
        await run_workload(testbed)
    assert any("string_agg" in sql for sql in plans)
    for sql, plan in plans.items():
        details = [row[-1] for row in plan]
        if "string_agg" in sql:
            assert "(segment=? AND term>? AND term<?)" in details[0]
        if "DESC LIMIT 1" not in sql:  # which SQLite calls a scan
            assert not re.findall(r"SCAN (?!json_each|CONSTANT).*", "\n".join(details)), sql


@only_postgres
@pytest.mark.parametrize("is_analyzed", [False, True])
async def test_postgres_plans_visit_few_rows(db, tmp_path, monkeypatch, is_analyzed):
    await stores.create_postgres_store(conversations.SHAPE, SIZE, db, conversations.build_message)
    run_query, plans = Connection.run_query, []

    async def explain_and_run(tx, sql, *params):
        # One letter reads many terms, and a retraction one segment, whatever the store's size.
        if sql.startswith("SELECT") and EXPLAINED_STATEMENT.match(sql) and "e" not in params:
            explain = f"EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF) {translate_sql(sql)}"
            plans.append((sql, "\n".join(row[0] for row in await run_query(tx, explain, *params))))
        return await run_query(tx, sql, *params)

    async with DaemonFixture(db, tmp_path / "state") as testbed:
        await testbed.team.read_log()
        if is_analyzed:
            await testbed.run_sql("ANALYZE")
        monkeypatch.setattr(Connection, "run_query", explain_and_run)
        await run_workload(testbed)
    assert any("string_agg" in sql for sql, _ in plans)
    for sql, plan in plans:
        row_counts = re.findall(r"(?:rows=|Removed by \w+: )(\d+)", plan)
        assert max(map(int, row_counts)) < 100, f"{sql}\n{plan}"
