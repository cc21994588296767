"""The mail index follows the graph through compaction, restores and wipes."""

import asyncio
import os
from contextlib import aclosing
from pathlib import Path

import pytest

import wake_daemon
from tests.services.test_mail_log import describe_entry, move_task, read_texts, send_message
from tests.support import only_sqlite
from wake_daemon.admin import backups, compaction, migration
from wake_daemon.engine import mail_indexer
from wake_daemon.services import mail_indexing
from wake_daemon.store.graph import mail_log
from wake_daemon.store.mail_index import entries

HISTORY = ["First", "Working", "Second", "Done", "Third"]


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(mail_indexing, "BATCH_SIZE", 2)
    monkeypatch.setattr(mail_indexing, "LOG_PAGE_SIZE", 7)


async def add_history(testbed):
    task_id = await send_message(testbed, "@alice", "@bob", "First", task=True)
    await move_task(testbed, "@bob", task_id, "Working")
    await send_message(testbed, "@alice", "@bob", "Second")
    await move_task(testbed, "@bob", task_id, "Completed", "Done")
    await send_message(testbed, "@alice", "@bob", "Third")


async def get_entry_count(testbed):
    return (await testbed.team.stores.mail_index.run_read(entries.get_state)).entry_count


@pytest.mark.parametrize("max_batch_bytes", [1, 1_000_000])
async def test_rebuild_and_log_give_same_order(testbed, monkeypatch, max_batch_bytes):
    monkeypatch.setattr(mail_log, "MAX_BATCH_BYTES", max_batch_bytes)
    await add_history(testbed)
    assert await read_texts(testbed) == HISTORY
    await add_history(testbed)
    assert await read_texts(testbed) == 2 * HISTORY


@pytest.mark.parametrize("has_index", [False, True])
async def test_compaction_removes_only_moves_without_note(testbed, monkeypatch, has_index):
    if has_index:
        await mail_indexing.update_index(testbed.team.stores)
        monkeypatch.delattr(mail_indexing, "_clear_index")  # so a rebuild would fail
    await add_history(testbed)
    await testbed.advance_time(1_300, stride=1_300)
    assert (await compaction.compact_log(testbed.team.stores)).removed
    assert await read_texts(testbed) == ["First", "Second", "Done", "Third"]
    assert await read_texts(testbed, search="done") == ["Done"]


async def test_log_trimmed_by_another_program_is_recovered_from_graph(testbed):
    await mail_indexing.update_index(testbed.team.stores)
    await add_history(testbed)
    await testbed.run_sql("DELETE FROM GraphLog")
    await send_message(testbed, "@alice", "@bob", "Fourth")
    assert await read_texts(testbed) == ["First", "Second", "Done", "Third", "Fourth"]


@only_sqlite
async def test_follower_and_search_continue_after_restore(testbed, tmp_path):
    await add_history(testbed)
    await backups.create_backup(testbed.team.stores, str(tmp_path / "saved"))
    await send_message(testbed, "@alice", "@bob", "Lost")
    async with (
        wake_daemon.connect(**testbed.flags, poll=0.01) as follower,
        aclosing(follower.follow_log(limit=1)) as new_entries,
        asyncio.timeout(30),
    ):
        assert describe_entry(await anext(new_entries)) == "Lost"
        await backups.restore_backup(testbed.team.stores, str(tmp_path / "saved"))
        await send_message(testbed, "@alice", "@bob", "New")
        assert describe_entry(await anext(new_entries)) == "New"
    assert await read_texts(testbed) == [*HISTORY, "New"]
    assert await read_texts(testbed, search="lost") == []


@only_sqlite
async def test_schema_wipe_empties_index(testbed):
    await add_history(testbed)
    await testbed.team.read_log()
    for table in ("Edges", "Nodes", "GraphLog", "SchemaVersion", "sqlite_sequence"):
        await testbed.run_sql(f"DELETE FROM {table}")
    await testbed.team.stores.close()
    await testbed.team.add_agents("@alice", "@bob")
    await send_message(testbed, "@alice", "@bob", "New")
    assert await read_texts(testbed) == ["New"]
    assert await get_entry_count(testbed) == 1


@pytest.mark.parametrize("max_stale_entries", [0, 1_000])
async def test_deleted_and_malformed_messages_are_omitted(testbed, monkeypatch, max_stale_entries):
    monkeypatch.setattr(mail_indexing, "MAX_STALE_ENTRIES", max_stale_entries)
    await add_history(testbed)
    task_id = (await testbed.team.read_log()).entries[0].id
    await testbed.run_sql("DELETE FROM Nodes WHERE id = ?", task_id)
    await testbed.run_sql("INSERT INTO Nodes (id, data) VALUES ('MESSAGE:bad', 'not JSON')")
    sparse = '{"id":"MESSAGE:sparse","label":"MESSAGE","properties":{"subject":"Sparse"}}'
    await testbed.run_sql("INSERT INTO Nodes (id, data) VALUES ('MESSAGE:sparse', ?)", sparse)
    assert sorted(await read_texts(testbed)) == ["Second", "Sparse", "Third"]
    query = "SELECT term FROM mail_index_postings WHERE term IN ('first', 'done')"
    assert await testbed.run_sql(query, store="mail_index") == []


@only_sqlite
async def test_deleted_index_file_is_rebuilt(testbed):
    await add_history(testbed)
    await testbed.team.read_log()
    os.remove(testbed.team.stores.mail_index.name)
    assert await read_texts(testbed) == HISTORY


async def test_concurrent_readers_index_each_entry_once(testbed):
    async def read_log():
        async with wake_daemon.connect(**testbed.flags) as team:
            return list(map(describe_entry, (await team.read_log()).entries))

    for count in (1, 2):
        await add_history(testbed)
        assert await asyncio.gather(read_log(), read_log(), read_log()) == [count * HISTORY] * 3


@pytest.mark.slow
@only_sqlite
async def test_log_is_same_after_migration_to_postgres(testbed, postgres_server):
    await add_history(testbed)
    expected, url = await testbed.team.read_log(), postgres_server.create_database()
    await migration.migrate_to_postgres(testbed.team.stores, url)
    async with wake_daemon.connect(**testbed.flags | {"db": url}) as team:
        assert await team.read_log() == expected


async def run_indexer(testbed):
    await testbed.run_until_idle()
    while await testbed.daemon.mail_indexer.run_step() == mail_indexer.BATCH_DELAY_SECONDS:
        pass


async def test_daemon_indexes_when_log_pauses_and_runs_no_query_when_idle(testbed, monkeypatch):
    await add_history(testbed)
    await run_indexer(testbed)
    assert await get_entry_count(testbed) == 0
    await run_indexer(testbed)
    assert await get_entry_count(testbed) == len(HISTORY)

    for expected in (len(HISTORY), len(HISTORY) + 2):  # a log that never pauses
        await send_message(testbed, "@alice", "@bob", "More")
        await run_indexer(testbed)
        assert await get_entry_count(testbed) == expected
        testbed.clock.advance(mail_indexer.MAX_DEFERRAL_SECONDS)

    monkeypatch.delattr(mail_indexer, "advance_index")
    assert await testbed.daemon.mail_indexer.run_step() < mail_indexer.RETRY_DELAY_SECONDS


@only_sqlite
async def test_daemon_survives_damaged_index_file(testbed):
    await add_history(testbed)
    await run_indexer(testbed)
    path = Path(testbed.team.stores.mail_index.name)
    path.write_bytes(b"not a database" * 100)
    assert await testbed.daemon.mail_indexer.run_step() == mail_indexer.RETRY_DELAY_SECONDS
    path.unlink()
    await run_indexer(testbed)
    assert await get_entry_count(testbed) == len(HISTORY)
