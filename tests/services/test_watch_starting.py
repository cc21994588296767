"""Which agent a watch belongs to, and where its files are."""

import os

import pytest

from tests.support import only_sqlite
from wake_daemon.core.errors import Refused
from wake_daemon.services.watches.starting import create_watch
from wake_daemon.store.ledger.sessions import HarnessBinding, Session, save_binding
from wake_daemon.system import processes

pytestmark = only_sqlite


async def connect_session(testbed, agent, harness, directory, session):
    binding = HarnessBinding(agent, harness, str(directory), "", session=session)
    await testbed.team.stores.ledger.run_write(save_binding, binding)


async def create_job(testbed, agent=None, is_sandboxed=False):
    job = await create_watch(testbed.team.stores, agent, ["true"], 60, is_sandboxed)
    os.close(job.log_descriptor)
    return job


async def test_agent_defaults_to_the_calling_session(testbed, tmp_path, monkeypatch):
    parent = processes.identify_process(os.getppid())
    await connect_session(testbed, "@bob", "claude", tmp_path, Session("session", parent))
    await connect_session(testbed, "@carol", "codex", tmp_path, Session("thread"))
    monkeypatch.setenv("CODEX_THREAD_ID", "thread")  # inherited from a more distant session
    assert (await create_job(testbed)).watch.agent == "@bob"
    monkeypatch.setenv("WAKE_DAEMON_AS", "alice")
    assert (await create_job(testbed)).watch.agent == "@alice"
    await connect_session(testbed, "@bob", "claude", tmp_path, None)
    assert (await create_job(testbed)).watch.agent == "@carol"
    assert (await create_job(testbed, "@bob")).watch.agent == "@bob"


async def test_sandboxed_watch_needs_an_exclusive_directory(testbed, tmp_path, monkeypatch):
    state_dir, check_access = testbed.team.stores.settings.state_dir, os.access
    await connect_session(testbed, "@bob", "codex", tmp_path, Session("thread"))
    monkeypatch.setenv("CODEX_THREAD_ID", "thread")
    monkeypatch.setattr(
        os, "access", lambda path, mode: path != state_dir and check_access(path, mode)
    )
    job = await create_job(testbed, is_sandboxed=True)
    assert job.is_read_only and job.directory_path == str(tmp_path / ".wake-daemon-watches")
    with pytest.raises(Refused, match="this session is not @alice; run this command outside"):
        await create_job(testbed, "@alice", is_sandboxed=True)
    await connect_session(testbed, "@carol", "codex", tmp_path, None)
    with pytest.raises(Refused, match="another sandboxed agent can write"):
        await create_job(testbed, is_sandboxed=True)
