"""The `wake_daemon` package, as a program imports it."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import wake_daemon
from tests.support import ROOT
from wake_daemon import Mailbox, Refused, Subscriptions, Team


@pytest.fixture
async def team():
    async with wake_daemon.connect() as team:
        await team.add_agents("@alice", "@bob")
        yield team


def test_import_loads_no_submodule():
    script = "import sys, wake_daemon; print(*(m for m in sys.modules if 'wake_daemon' in m))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "wake_daemon\n"


def test_exported_names_and_methods_are_documented():
    page = (ROOT / "docs/python.md").read_text()
    methods = [
        name
        for cls in (Team, Mailbox, Subscriptions)
        for name, _ in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_")
    ]
    names = [*wake_daemon.__all__, *methods]
    assert [name for name in names if f"`{name}`" not in page and f"`{name}(" not in page] == []


def test_connect_refuses_memory_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refused, match="db must be a file path"):
        wake_daemon.connect(db=":memory:")
    assert not Path(":memory:").exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("body", {"a": 1}),
        ("to", None),
        ("tags", "ci"),
        ("tags", [5]),
        ("quiet", "no"),
        ("task", "yes"),
    ],
)
async def test_argument_of_wrong_type_is_refused_by_name(team, name, value):
    with pytest.raises(Refused, match=f"^{name} must be "):
        await team.mailbox("@alice").send(**{"to": "@bob", "subject": "Subject", name: value})
    assert await team.mailbox("@bob").inbox() == []


async def test_message_shows_its_thread(team):
    sent = await team.mailbox("@alice").send("@bob", "Subject", None, thread="release-7")
    bob = team.mailbox("@bob")
    for mail in (await bob.get(sent.message_id), *await bob.inbox()):
        assert mail.part_of_thread == "release-7"


async def test_follow_events_yields_events_and_resumes(team):
    alice = team.mailbox("@alice")
    task = await alice.send("@bob", "Subject", task=True)
    events = team.follow_events("@bob", since=0)
    first = await anext(events)
    assert (first["eventType"], first["sourceEventId"]) == ("wake/sent_to_me", task.message_id)
    pending = asyncio.create_task(anext(events))
    await alice.move(task.message_id, "Canceled")
    second = await pending
    assert second["payload"]["newState"] == "Canceled"
    resumed = await anext(team.follow_events("@bob", first["logId"]))
    assert resumed["sourceEventId"] == second["sourceEventId"]
    assert (await anext(team.follow_events("@bob", 10**6)))["eventType"] == "gap"
    assert "was woken" in (await team.explain_delivery(task.message_id, "@bob")).answer


async def test_tokens_are_created_listed_and_revoked(team):
    issued = await team.create_token("@bob")
    await team.create_token(operator=True)
    assert (await team.revoke_tokens(issued.id)).revoked == [issued.id]
    assert [token.role for token in await team.list_tokens()] == ["operator"]
    with pytest.raises(Refused, match="exactly one"):
        await team.create_token("@bob", operator=True)


async def test_backup_is_restored(team, tmp_path):
    await team.create_backup(tmp_path / "backup")
    await team.add_agents("@carol")
    await team.restore_backup(tmp_path / "backup")
    async with wake_daemon.connect() as restored_team:
        assert [agent.id for agent in await restored_team.agents()] == ["@alice", "@bob"]
