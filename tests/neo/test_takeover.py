"""The takeover, with Neo's daemon simulated by its files. test_real_neo.py has the real one."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.neo.conftest import SERVICE_SOURCE
from tests.support import wait_until
from tests.support.testbed import RETRY, SENT
from wake_daemon.config import loader
from wake_daemon.core.errors import Refused
from wake_daemon.neo.files import HEARTBEAT_VARIABLE, Checkout, find_process
from wake_daemon.store.ledger import event_queue


@contextmanager
def run_fake_script(pid_file, script, **variables):
    """Run a process whose command line names `script`, with its pid in `pid_file`."""
    argv = [f"node ai/daemons/{script}", "600"]
    with subprocess.Popen(argv, executable="sleep", env=os.environ | variables) as process:
        try:
            pid_file.parent.mkdir(exist_ok=True)
            pid_file.write_text(str(process.pid))
            wait_until(lambda: find_process(pid_file, script))
            yield process
        finally:
            process.kill()


def test_neo_setting_resolves_store_paths(checkout, monkeypatch):
    def get_store_paths():
        settings = loader.load_settings(neo=checkout)
        return [os.path.relpath(path, checkout) for path in (settings.db, settings.state_dir)]

    assert get_store_paths() == [
        ".neo-ai-data/sqlite/memory-core-graph.sqlite",
        ".neo-ai-data/wake-daemon",
    ]
    (checkout / ".env").write_bytes(
        b'\xef\xbb\xbfNEO_MEMORY_DB_PATH="my $graph.db" # moved\r\nexport NEO_AI_DAEMON_DIR=a\r\n'
    )
    assert get_store_paths() == ["my $graph.db", "a"]
    monkeypatch.setenv("NEO_AI_DAEMON_DIR", str(checkout / "b"))
    assert get_store_paths() == ["my $graph.db", "b"]
    with pytest.raises(Refused, match=r"not a Neo\.mjs checkout"):
        loader.load_settings(neo=checkout / "ai")


async def test_takeover_resumes_from_cursor_and_watermarks(neo_testbed):
    subscription_id = await neo_testbed.add_subscription("@bob")
    await neo_testbed.send_mail(), await neo_testbed.send_mail("AGENT:*")
    await neo_testbed.write_watermarks(subscription_id)
    coalescing_ids = await neo_testbed.send_mail(), await neo_testbed.send_mail("AGENT:*")
    await neo_testbed.write_cursor()
    unconsumed_id = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    await neo_testbed.rewrite_edges()
    await neo_testbed.restart_daemon()
    await neo_testbed.run_until_idle()
    assert sorted(neo_testbed.list_delivered_ids("@bob")) == sorted(
        [*coalescing_ids, unconsumed_id]
    )


async def test_announced_mail_is_not_repeated_after_compaction(neo_testbed):
    subscription_id = await neo_testbed.add_subscription("@bob")
    await neo_testbed.send_mail()
    await neo_testbed.write_watermarks(subscription_id)
    await neo_testbed.run_sql("DELETE FROM GraphLog")
    await neo_testbed.rewrite_edges()
    new_id = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == [new_id]


@pytest.mark.parametrize("cursor", [None, "", "-1", "invalid", "\ufeff 3\r\n"])
async def test_invalid_cursor_causes_no_gap_or_repeat(neo_testbed, cursor):
    subscription_id = await neo_testbed.add_subscription("@bob")
    pulse = "INSERT INTO GraphLog (entity_id, entity_type) VALUES (?, 'heartbeat_pulse')"
    await neo_testbed.send_mail(), await neo_testbed.run_sql(pulse, "HEARTBEAT_PULSE:@bob:old")
    await neo_testbed.write_watermarks(subscription_id)
    (neo_testbed.daemon_directory / "lastSyncId").unlink()
    if cursor is not None:
        (neo_testbed.daemon_directory / "lastSyncId").write_text(cursor)
    new_id = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == [new_id]


async def test_corrupt_watermarks_fall_back_to_cursor(neo_testbed):
    await neo_testbed.add_subscription("@bob")
    await neo_testbed.send_mail()
    await neo_testbed.write_cursor()
    (neo_testbed.daemon_directory / "woken-watermark.json").write_text('{"WAKE_SUB:')
    new_id = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == [new_id]


async def test_positions_from_replaced_log_are_ignored(neo_testbed):
    subscription_id = await neo_testbed.add_subscription("@bob")
    (neo_testbed.daemon_directory / "lastSyncId").write_text("5000")
    (neo_testbed.daemon_directory / "woken-watermark.json").write_text(
        json.dumps({subscription_id: 4000})
    )
    first = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    second = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == [first, second]
    assert (neo_testbed.daemon_directory / "lastSyncId").read_text() == str(
        await neo_testbed.get_log_head()
    )


async def test_cursor_file_follows_ledger(neo_testbed, checkout, monkeypatch):
    monkeypatch.setenv("NEO_BRIDGE_LAST_SYNC_ID_PATH", "elsewhere/cursor")

    def read_published_cursor():
        paths = neo_testbed.daemon_directory / "lastSyncId", checkout / "elsewhere/cursor"
        (cursor,) = {int(path.read_text()) for path in paths}
        return cursor

    await neo_testbed.add_subscription("@bob")
    await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    stored_log_id = await neo_testbed.get_log_head()
    await neo_testbed.send_mail("@carol")  # matches nothing, so the cursor is not saved immediately
    await neo_testbed.run_until_idle()
    assert read_published_cursor() == stored_log_id < neo_testbed.daemon.log_source.position.log_id
    await neo_testbed.advance_time(2, stride=1)
    assert read_published_cursor() == await neo_testbed.get_log_head()
    await neo_testbed.team.replay(stored_log_id)
    await neo_testbed.daemon.loops[-1].run_step()
    assert read_published_cursor() == stored_log_id - 1


async def test_second_takeover_imports_neo_progress(neo_testbed):
    subscription_id = await neo_testbed.add_subscription("@bob")
    webhook_id = (await neo_testbed.subscribe_webhook("@carol", window=0))["SENT_TO_ME"]
    before = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    await neo_testbed.stop_daemon()
    await neo_testbed.send_mail()
    undeliverable = await neo_testbed.send_mail("@carol")
    await neo_testbed.write_watermarks(subscription_id, webhook_id)
    after = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == [before, after]
    assert neo_testbed.list_delivered_ids("@carol") == [undeliverable]


async def test_check_graph_path_refuses_other_graph(neo_testbed, tmp_path):
    (tmp_path / "another.sqlite").touch()
    with pytest.raises(Refused, match="unset `db`"):
        await neo_testbed.restart_daemon(db=tmp_path / "another.sqlite")
    assert not (neo_testbed.daemon_directory / "lastSyncId").exists()


async def test_takeover_is_refused_while_neo_daemon_runs(neo_testbed):
    with (
        run_fake_script(
            neo_testbed.daemon_directory / "wake-daemon.pid", "wake/daemon.mjs"
        ) as neo_process,
        pytest.raises(Refused, match=f"BRIDGE_DAEMON_ENABLED=false.*kill {neo_process.pid}"),
    ):
        await neo_testbed.restart_daemon()
    await neo_testbed.restart_daemon()  # its pid file is still there
    (neo_testbed.daemon_directory / "wake-daemon.pid").write_text(str(os.getpid()))
    await neo_testbed.restart_daemon()  # another process may reuse the pid


async def test_neo_daemon_restart_holds_wakes_and_alerts(neo_testbed):
    subscription_id = await neo_testbed.add_subscription("@bob")
    neo_testbed.transport.response = RETRY
    pending_id = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    neo_testbed.transport.response = SENT
    with run_fake_script(
        neo_testbed.daemon_directory / "wake-daemon.pid", "wake/daemon.mjs"
    ) as neo_process:
        await neo_testbed.send_mail()
        await neo_testbed.write_watermarks(subscription_id)
        await neo_testbed.advance_time(120)
        assert neo_testbed.list_delivered_ids("@bob") == []
        [alert] = (await neo_testbed.team.status()).alerts
        assert f"pid {neo_process.pid}" in alert.text
    after = await neo_testbed.send_mail()
    await neo_testbed.advance_time(5)
    assert neo_testbed.list_delivered_ids("@bob") == [pending_id, after]
    assert (await neo_testbed.team.status()).alerts == []


async def test_operator_benched_agent_is_paused(neo_testbed):
    await neo_testbed.add_subscription("@bob")
    await neo_testbed.run_sql(
        """UPDATE Nodes SET data = json_set(data, '$.properties.participationStatus',
        'operator_benched') WHERE id = '@bob'"""
    )
    message_id = await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == []
    await neo_testbed.team.resume("@bob")
    await neo_testbed.restart_daemon()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == [message_id]


@pytest.mark.parametrize(
    ("targets", "expected_count"),
    [("'mcp-notifications'", 1), ("'mcp-notifications', 'a2a-webhook'", 0)],
)
async def test_webhooks_are_left_to_server_that_delivers_them(
    neo_testbed, checkout, targets, expected_count
):
    (checkout / "ai/services/memory-core/WakeSubscriptionService.mjs").write_text(
        SERVICE_SOURCE % targets
    )
    await neo_testbed.add_subscription("@bob", target="a2a-webhook", url="http://127.0.0.1:9/wake")
    await neo_testbed.send_mail()
    await neo_testbed.run_until_idle()
    assert len(neo_testbed.list_delivered_ids("@bob")) == expected_count


async def test_nudge_waits_for_safety_gate(neo_testbed):
    await neo_testbed.add_subscription("@bob")
    await neo_testbed.bob.send("@alice", "Unread")
    await neo_testbed.restart_daemon(nudge=True)
    await neo_testbed.advance_time(1300)
    assert neo_testbed.list_delivered_ids("@bob") == []
    (neo_testbed.daemon_directory / "wake-safety-gate.json").write_text('{"state": "enabled"}')
    await neo_testbed.advance_time(120)
    assert [each.event.kind for each in neo_testbed.list_wakes("@bob")[0].events] == ["all_idle"]


def test_is_nudge_allowed_follows_gate_and_heartbeat(checkout, monkeypatch):
    is_allowed, data = Checkout(checkout).is_nudge_allowed, checkout / ".neo-ai-data"
    for content in ('{"state": "tripped"}', '{"state": "disabled"}', '"enabled"', "{"):
        (data / "wake-daemon/wake-safety-gate.json").write_text(content)
        assert not is_allowed()
    for override, expected in (("0", False), ("false", False), ("1", True)):
        monkeypatch.setenv("WAKE_GATE_OVERRIDE", override)
        assert is_allowed() == expected
    pid_file = data / "orchestrator-daemon/orchestrator-daemon.pid"
    with run_fake_script(pid_file, "orchestrator/daemon.mjs", **{HEARTBEAT_VARIABLE: "true"}):
        assert not is_allowed()
    assert is_allowed()
    (checkout / "ai/config.mjs").write_text("swarmHeartbeatEnabled   : leaf(true, 'X')")
    assert not is_allowed()
    for value, is_enabled in (("off", False), ("Yes", True)):
        (checkout / ".env").write_text(f"{HEARTBEAT_VARIABLE}={value}\n")
        assert is_allowed() != is_enabled


async def test_mail_sent_during_the_takeover_is_delivered(neo_testbed, monkeypatch):
    subscription_id = await neo_testbed.add_subscription("@bob")
    await neo_testbed.send_mail()
    await neo_testbed.write_watermarks(subscription_id)
    await neo_testbed.write_cursor()
    add_routes, sent_ids = event_queue.add_routes, []

    async def send_mail_and_add_routes(*arguments):  # this precedes the scan of unread mail
        if not sent_ids:
            sent_ids.append(await neo_testbed.send_mail())
        await add_routes(*arguments)

    monkeypatch.setattr(event_queue, "add_routes", send_mail_and_add_routes)
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@bob") == sent_ids
