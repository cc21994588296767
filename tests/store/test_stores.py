"""Which files are accepted as stores, and their permissions."""

import json
import stat

import pytest

import wake_daemon
from tests.support import require_shared_file
from tests.support.sqlite import execute_script
from wake_daemon import Broken


async def test_resync_on_neo_database_matches_neo_results(tmp_path):
    execute_script(tmp_path / "neo.sqlite", require_shared_file("neo-13.1/graph.sql").read_text())
    recorded_subscriptions = json.loads(require_shared_file("neo-13.1/resync.json").read_text())[
        "subscriptions"
    ]
    neo_events = {
        recorded["subscriptionId"]: recorded["resync"]["events"]
        for recorded in recorded_subscriptions
        if recorded["trigger"] == "SENT_TO_ME"
    }

    def list_mail_fields(events):
        keys = "from", "subject", "priority", "taggedConcepts", "isReplyTo", "isBroadcast"
        payloads = [e["payload"] for e in events if e["eventType"] == "wake/sent_to_me"]
        return sorted(
            [payload["messageId"], *(payload[key] for key in keys)] for payload in payloads
        )

    assert (
        sum(len(list_mail_fields(events)) for events in neo_events.values()) > len(neo_events) > 1
    )
    async with wake_daemon.connect(db=tmp_path / "neo.sqlite") as team:
        for subscription, events in neo_events.items():
            assert list_mail_fields((await team.resync(subscription)).events) == list_mail_fields(
                events
            )


@pytest.mark.parametrize(
    ("is_our_graph", "sql", "expected_error"),
    [
        (False, None, "not a SQLite database"),
        (False, "CREATE TABLE recipes (name)", "not a wake-daemon graph"),
        (True, "UPDATE SchemaVersion SET version = 99 WHERE id = 'wake-daemon'", "upgrade"),
        (True, "UPDATE SchemaVersion SET version = 2 WHERE id = 'graph'", "upgrade"),
    ],
)
async def test_foreign_or_newer_file_is_rejected_unchanged(
    tmp_path, is_our_graph, sql, expected_error
):
    path = tmp_path / "file"
    if is_our_graph:
        async with wake_daemon.connect(db=path) as team:
            await team.add_agents("@alice")
    if sql:
        execute_script(path, sql)
    else:
        path.write_text("Dear diary,\n" * 100)
    original_content = path.read_bytes()
    async with wake_daemon.connect(db=path) as team:
        with pytest.raises(Broken, match=expected_error):
            await team.add_agents("@bob")
    assert path.read_bytes() == original_content


async def test_newer_ledger_is_rejected(testbed):
    await testbed.run_sql(
        "UPDATE SchemaVersion SET version = 99 WHERE id = 'wake-ledger'", store="ledger"
    )
    with pytest.raises(Broken, match="format 99"):
        await wake_daemon.connect(**testbed.flags).pause()


async def test_store_files_have_mode_0600(home):
    async with wake_daemon.connect() as team:
        await team.add_agents("@alice")
        await team.pause()
        files = [path for path in home.rglob("*") if path.is_file()]
        assert len(files) >= 2
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
