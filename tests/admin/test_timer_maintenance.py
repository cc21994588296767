"""Timers and idempotency keys through a restore, a migration and Neo's maintenance."""

import pytest

from tests.admin.test_backup import restore_backup
from tests.admin.test_migrate import open_cluster_member
from tests.support import only_sqlite
from wake_daemon.admin import backups
from wake_daemon.admin.migration import migrate_to_postgres
from wake_daemon.store.graph import neo

pytestmark = pytest.mark.slow


@only_sqlite
@pytest.mark.parametrize("timing", [{"delay": 120}, {"interval": 60}, {"cron": "* * * * *"}])
@pytest.mark.parametrize("is_delivered", [True, False])
async def test_timer_run_repeated_by_restore_wakes_once(testbed, tmp_path, timing, is_delivered):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.alice.schedule_message("@bob", "Report", **timing)
    await testbed.run_until_idle()
    await backups.create_backup(testbed.team.stores, str(tmp_path / "backup"))
    await testbed.advance_time(60)
    if not is_delivered:
        await testbed.team.pause("@bob")
    await testbed.advance_time(60)
    message_id = (await testbed.bob.inbox())[0].message_id

    await restore_backup(testbed, tmp_path / "backup")
    await testbed.team.resume("@bob")
    await testbed.restart_daemon()
    await testbed.daemon.dispatcher.run_step()  # it may precede the scheduler's first step
    await testbed.daemon.attempts.wait_for_attempts()
    await testbed.advance_time(5)
    assert [mail.message_id for mail in await testbed.bob.inbox()] == [message_id]
    assert testbed.list_delivered_ids("@bob").count(message_id) == 1


@only_sqlite
async def test_migrate_keeps_timers_and_keys(testbed, postgres_server):
    timer = await testbed.alice.schedule_message("@bob", "a\0", "b\0", cron="* * * * *")
    sent = await testbed.alice.send("@carol", "Built", idempotency_key="key")
    await migrate_to_postgres(testbed.team.stores, url := postgres_server.create_database())
    async with open_cluster_member(testbed, url) as migrated:
        assert await migrated.team.list_schedules() == [timer]
        assert await migrated.alice.send("@carol", "Built", idempotency_key="key") == sent
        await migrated.advance_time(60)
        assert [mail.body for mail in await migrated.bob.inbox(include_bodies=True)] == ["b\0"]


@only_sqlite
async def test_detach_keeps_timers_and_schema_wipe_deletes_those_of_deleted_agents(testbed):
    await testbed.alice.schedule_message("@bob", "Hi", delay=60, idempotency_key="key")
    timer = await testbed.bob.schedule_message("@bob", "Hi", delay=60)
    await testbed.team.stores.graph.run_write(neo.remove_extensions)
    await testbed.restart_daemon()
    assert len(await testbed.team.list_schedules()) == 2
    await testbed.run_sql("DELETE FROM Nodes WHERE id = '@alice'")
    await testbed.run_sql("DROP TABLE SchemaVersion")
    await testbed.restart_daemon()
    assert await testbed.team.list_schedules() == [timer]
    assert not await testbed.run_sql("SELECT 1 FROM WakeIdempotencyKeys")
