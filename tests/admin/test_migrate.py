"""Migration from SQLite to PostgreSQL keeps pending events and repeats no delivered one."""

from contextlib import asynccontextmanager

import pytest

from tests.admin.test_compact import send_message
from tests.support import only_sqlite
from tests.support.postgres import PostgresServer, find_free_port
from tests.support.sqlite import open_sqlite
from tests.support.testbed import RETRY, SENT, DaemonFixture
from wake_daemon import Refused
from wake_daemon.admin import compaction
from wake_daemon.admin.migration import migrate_to_postgres
from wake_daemon.core import digest_body
from wake_daemon.core.errors import Broken
from wake_daemon.store.db import copying
from wake_daemon.store.ledger import sessions
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.system import locks

LOG_QUERY = (
    "SELECT log_id, entity_id, entity_type, event_id, event_payload FROM GraphLog ORDER BY 1"
)


@pytest.fixture
def url(postgres_server):
    return postgres_server.create_database()


@asynccontextmanager
async def open_cluster_member(testbed, url, **settings):
    """Yield a daemon fixture on the database at `url`, with the wall time of `testbed`."""
    async with DaemonFixture(url, testbed.flags["state_dir"], **settings) as migrated:
        migrated.clock.wall_time = testbed.clock.wall_time
        yield migrated


@only_sqlite
async def test_migrate_keeps_pending_wakes_log_ids_and_cursor(testbed, url):
    await testbed.subscribe_webhook("@alice", window=0)
    await testbed.subscribe_webhook("@bob", window=0)
    task = await send_message(testbed.alice, task=True, body="nul \0, emoji 🎉, tab \t, \\N")
    await testbed.bob.move(task, "Working")
    await testbed.run_until_idle()
    await compaction.compact_log(testbed.team.stores)
    testbed.transport.response = RETRY
    expected_ids = []
    for _ in range(2):  # one in an attempted digest, and one pending
        expected_ids.append(await send_message(testbed.alice))
        await testbed.run_until_idle()
    expected_ids += [
        await send_message(testbed.alice) for _ in range(5)
    ]  # same timestamp, and beyond the cursor
    log, inbox, steps = await testbed.run_sql(LOG_QUERY), await testbed.bob.inbox(), set()

    result = await migrate_to_postgres(testbed.team.stores, url, lambda label, *_: steps.add(label))
    assert (result.waiting, result.rows["graphlog"]) == (2, len(log))
    assert {"rows of nodes copied", "rows of events checked"} <= steps
    async with open_cluster_member(testbed, url) as migrated:
        assert await migrated.run_sql(LOG_QUERY) == log
        assert await migrated.bob.inbox() == inbox
        assert await migrated.bob.get(task) == await testbed.bob.get(task)
        expected_ids.append(await send_message(migrated.alice))
        assert (await migrated.run_sql(LOG_QUERY))[len(log)][0] == log[-1][0] + 1
        assert (await migrated.bob.inbox())[0].message_id == expected_ids[-1]
        await migrated.advance_time(10)
        await migrated.team.replay(0)
        await migrated.advance_time(10)
        assert (migrated.list_delivered_ids("@bob"), migrated.list_delivered_ids("@alice")) == (
            expected_ids,
            [],
        )
        assert digest_body.encode_digest(migrated.transport.wakes[0]) == digest_body.encode_digest(
            testbed.transport.attempts[-1]
        )
        assert (await migrated.team.status()).alerts == []


@only_sqlite
async def test_migrate_assigns_local_route_to_this_host(testbed, url):
    await testbed.team.subscribe("@bob", stdout=True, window=0)
    await send_message(testbed.alice)
    await testbed.run_until_idle()
    testbed.transport.response = RETRY
    pending_id = await send_message(testbed.alice)
    await testbed.run_until_idle()
    testbed.transport.response = SENT
    await testbed.team.stores.ledger.run_write(
        sessions.save_binding, HarnessBinding("@bob", "claude", "/", "")
    )
    await migrate_to_postgres(testbed.team.stores, url)
    async with open_cluster_member(testbed, url, host="elsewhere") as remote:
        await remote.advance_time(10)
        assert remote.transport.attempts == []
    async with open_cluster_member(testbed, url) as local:
        assert (await local.team.subscribe("@bob", stdout=True, window=0)).existing
        await local.advance_time(10)
        assert local.list_delivered_ids("@bob") == [pending_id]
        host, ledger = local.team.stores.settings.hostname, local.team.stores.ledger
        assert await ledger.run_read(sessions.list_bindings, host) == [
            HarnessBinding("@bob", "claude", "/", host)
        ]


@only_sqlite
async def test_failed_migration_leaves_target_empty_and_is_repeatable(
    testbed, db, url, monkeypatch
):
    state_lock = locks.lock_state_directory(testbed.team.stores.settings.state_dir)
    with state_lock, pytest.raises(Refused, match="already running"):
        await migrate_to_postgres(testbed.team.stores, url)

    with open_sqlite(db) as connection:
        insert_statement = "INSERT OR IGNORE INTO Nodes VALUES ('late', NULL, '{}')"
        with pytest.raises(Refused, match="modified during the copy"):
            await migrate_to_postgres(
                testbed.team.stores, url, lambda *_: connection.execute(insert_statement)
            )

    await testbed.run_sql("INSERT INTO Nodes VALUES ('odd', NULL, ?)", "secret \0")
    with pytest.raises(Refused, match="cannot store a row of nodes") as refusal:
        await migrate_to_postgres(testbed.team.stores, url)
    assert "secret" not in str(refusal.value)
    await testbed.run_sql("DELETE FROM Nodes WHERE id = 'odd'")

    async def clear_then_insert_row(target, tables):
        await clear_tables(target, tables)
        await target.run_query("INSERT INTO marks VALUES ('stray', '')")

    with monkeypatch.context() as patch:
        clear_tables = copying.clear_tables
        patch.setattr(copying, "clear_tables", clear_then_insert_row)
        with pytest.raises(Refused, match="the copy of marks differs"):
            await migrate_to_postgres(testbed.team.stores, url)

    async with open_cluster_member(testbed, url) as migrated:
        assert await migrated.team.agents() == []
        await migrate_to_postgres(testbed.team.stores, url)
        assert len(await migrated.team.agents()) == 3
    await testbed.team.rebind_stores()
    with pytest.raises(Refused, match="in use already"):
        await migrate_to_postgres(testbed.team.stores, url)


@only_sqlite
async def test_migrated_files_refuse_mail_and_daemon_until_rebind(testbed, url):
    await migrate_to_postgres(testbed.team.stores, url)
    with pytest.raises(Broken, match="was migrated to PostgreSQL"):
        await send_message(testbed.alice)
    with pytest.raises(Broken, match="was migrated to PostgreSQL"):
        await testbed.team.stores.verify_binding()
    await testbed.team.rebind_stores()
    message_id = await send_message(testbed.alice)
    assert [mail.message_id for mail in await testbed.bob.inbox()] == [message_id]


@only_sqlite
async def test_migrate_keeps_roles_and_leases(testbed, url):
    await testbed.team.add_agents("@bob", role="worker")
    task_id = (await testbed.alice.send("role:worker", "Job", task=True)).message_id
    await testbed.bob.claim_task(lease=60)
    await migrate_to_postgres(testbed.team.stores, url)
    async with open_cluster_member(testbed, url) as migrated:
        await migrated.advance_time(62)
        assert (await migrated.bob.claim_task()).task_id == task_id


@pytest.mark.slow
def test_migrate_command_prints_next_step(program, url):
    program("agent", "add", "@alice")
    assert "Now set db to that URL" in program.run_command("migrate", "--to", url).stdout
    assert [agent["id"] for agent in program("status", db=url)["agents"]] == ["@alice"]
    assert "in PostgreSQL already" in program.expect_refusal("migrate", "--to", url, db=url)


@pytest.mark.slow
def test_bad_url_or_login_prints_one_line_without_password(program, tmp_path, monkeypatch):
    program("agent", "add", "@alice")
    with PostgresServer() as server:
        address = f"127.0.0.1:{server.port}"
        server.run_tool(
            "createuser", "-h", "127.0.0.1", "-p", str(server.port), "-U", "wake", "guest"
        )
        with open(f"{server.directory}/data/pg_hba.conf", "w") as hba_file:
            hba_file.write("host all guest 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n")
        server.stop()
        server.start()
        for url, cause in {
            f"postgresql://wake:hunter2@{address}/postgres": "password authentication failed",
            f"postgresql://wake@{address}/postgres?password=x@hunter2": "authentication failed",
            f"postgresql://wake@{address}/postgres": "password",
            f"postgresql://guest:hunter2@{address}/absent": '"absent" does not exist',
            f"postgresql://guest:hunter2@{address}/postgres": "permission denied",
            f"postgresql://guest:hunter2@{address}/postgres?colour=red": "colour",
            f"postgresql://guest:hunter2@{address}/postgres?sslmode=sure": "sslmode must be",
            f"postgresql://guest:hunter2@{address}/postgres?sslmode=require": "rejected SSL",
            f"postgresql://wake:hunter2@127.0.0.1:{find_free_port()}/x": "cannot reach",
            "postgresql://wake:hunter2@127.0.0.1:99999/x": "must have the form",
            "postgresql://wake:hunter2@[::1/x": "must have the form",
            "postgresql://127.0.0.1:hunter2/x": "must have the form",
            f"mysql://wake:hunter2@{address}/x": "postgresql",
        }.items():
            for args in (("migrate", "--to", url), ("agent", "add", "@alice", "--db", url)):
                line = program.expect_refusal(*args)
                assert cause in line and "hunter2" not in line, url
    (tmp_path / "asyncpg.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    line = program.expect_refusal("migrate", "--to", f"postgresql://wake:hunter2@{address}/x")
    assert "pip install '.[postgres]'" in line and "hunter2" not in line


@only_sqlite
async def test_migrate_keeps_notes(testbed, url):
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Working", note="nul \0, emoji 🎉")
    await migrate_to_postgres(testbed.team.stores, url)
    async with open_cluster_member(testbed, url) as migrated:
        await migrated.bob.move(task, "Completed", note="Done")
        notes = (await migrated.alice.get(task)).notes
    assert [move.note for move in notes] == ["nul \0, emoji 🎉", "Done"]
