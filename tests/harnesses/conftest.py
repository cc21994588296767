"""The real daemon and the real transport, stepped by the test."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest

from tests.harnesses.sessions import IdleProcess, InboxSocket, RecordedSession
from tests.support.program import COMMAND
from tests.support.testbed import DaemonFixture
from wake_daemon.harnesses import claude
from wake_daemon.services.connect import connect_agent
from wake_daemon.store.ledger import sessions
from wake_daemon.system import locks
from wake_daemon.system.clock import Clock
from wake_daemon.transport_registry import TransportRouter


class OffsetClock(Clock):
    """Agrees with the clock of a hook process until the test advances it."""

    offset_seconds = 0.0

    def get_time(self):
        return super().get_time() + self.offset_seconds

    def get_monotonic_time(self):
        return super().get_monotonic_time() + self.offset_seconds

    def advance(self, seconds):
        self.offset_seconds += seconds


class HarnessEnvironment(DaemonFixture):
    def __init__(self, db, directory):
        super().__init__(db, directory / "state", gap=0, urgent_gap=0, poll=0.05)
        self.clock = self.team.stores.clock = OffsetClock()
        self.project, self.cleanup = directory / "my project", AsyncExitStack()
        self.project.mkdir()

    async def connect_agents(self, harness, *agents):
        for agent in agents:
            await connect_agent(self.team.stores, harness, agent, str(self.project))
        await self.run_until_idle()

    def start_process(self, *arguments, **variables):
        process = IdleProcess(*arguments, **variables)
        self.cleanup.callback(process.kill)
        return process

    def start_task(self, coroutine):
        task = asyncio.create_task(coroutine)
        self.cleanup.push_async_callback(asyncio.wait, [task])
        self.cleanup.callback(task.cancel)
        return task

    async def start_session(self, harness, *arguments, has_inbox=False, **variables):
        """Return a session that has reported its SessionStart hook."""
        process, inbox = self.start_process(*arguments, **variables), None
        if has_inbox:
            inbox = InboxSocket(process.id.pid)
            self.cleanup.callback(inbox.close)
        session = RecordedSession(self, harness, process, inbox)
        _, session.start_output = await session.report_hook("SessionStart", source="startup")
        return session

    async def run_hook_command(self, harness, event, *flags, **fields):
        """Run `wake-daemon hook`, whose session is this process. Return its status and output."""
        settings = self.team.stores.settings
        process = await asyncio.create_subprocess_exec(
            *(COMMAND, "hook", harness, *flags),
            *("--db", settings.db, "--state-dir", settings.state_dir),
            **dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE),
        )
        hook = {"hook_event_name": event, "session_id": "s", "cwd": str(self.project), **fields}
        try:
            stdout, stderr = await process.communicate(json.dumps(hook).encode())
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        return process.returncode, json.loads(stdout) if stdout else stderr.decode()

    async def run_until(self, condition, timeout=60):
        """Step the daemon until `condition`, which may be async, returns a true value."""
        deadline = time.monotonic() + timeout
        while True:
            await self.run_until_idle()
            result = condition()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            assert time.monotonic() < deadline, await self.team.status()
            await asyncio.sleep(0.05)

    async def wait_for_waiter(self, agent, method):
        async def has_waiter():
            session = await self.get_session(agent)
            return session and method in session.waiters

        await self.run_until(has_waiter)

    async def send_mail(self, subject="Hello", **options):
        """Send @bob a message, and run the daemon until it is idle."""
        sent = await self.alice.send("@bob", subject, **options)
        await self.run_until_idle()
        return sent

    async def advance_clock(self, seconds):
        self.clock.advance(seconds)
        await self.run_until_idle()

    async def poll_agents(self, poll_count=1):
        """Run `TurnMonitor.check_agents`, and no other loop."""
        for _ in range(poll_count):
            await self.transport.observe_turns()

    async def get_session(self, agent):
        return (await self.team.stores.ledger.run_read(sessions.get_binding, agent)).session

    async def get_status(self, agent):
        return next(each for each in (await self.team.status()).agents if each.id == agent)

    async def list_digest_states(self):
        rows = await self.run_sql("SELECT state FROM digests ORDER BY id", store="ledger")
        return [state for (state,) in rows]

    async def list_alert_kinds(self):
        return [alert.kind for alert in (await self.team.status()).alerts]


@pytest.fixture
def db(request, tmp_path):
    """A SQLite file, unless the test's indirect parameter selects PostgreSQL."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return str(tmp_path / "graph.sqlite")
    return request.getfixturevalue("postgres_server").create_database()


@pytest.fixture
async def environment(db, tmp_path, monkeypatch):
    monkeypatch.setattr(claude, "REWAKE_STARTUP_SECONDS", 0)
    async with HarnessEnvironment(db, tmp_path) as environment, environment.cleanup as cleanup:
        stores = environment.team.stores
        environment.transport = TransportRouter(stores)
        cleanup.push_async_callback(environment.transport.close)
        await environment.team.add_agents("@alice")
        with locks.lock_state_directory(stores.settings.state_dir):  # as a running daemon does
            yield environment


@pytest.fixture
async def claude_session(environment):
    """A session of Claude Code that is @bob. Its inbox socket is its only delivery method."""
    await environment.connect_agents("claude", "@bob")
    return await environment.start_session("claude", has_inbox=True)
