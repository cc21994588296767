"""The real daemon and the real transport on a fake clock, and fake agents in a real tmux."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import wait_until
from tests.support.tmux import TmuxServer
from wake_daemon.transport_registry import TransportRouter

FAKE_PATH = Path(__file__).with_name("fake.py")


class FakeAgent:
    """Controls one fake.py process, and reads the input that it logged."""

    def __init__(self, tmux, directory, harness):
        self.tmux, self.directory, self.pane = tmux, directory, None
        directory.mkdir()
        os.mkfifo(directory / "control")
        (directory / "log").touch()
        (directory / harness).symlink_to(FAKE_PATH)
        self.argv = [sys.executable, "-S", str(directory / harness), str(directory)]

    def send_attributes(self, **attributes):
        (self.directory / "control").write_text(json.dumps(attributes))

    def set_attributes(self, **attributes):
        """Set `attributes`, and wait until tmux has rendered the result."""
        render_count = len(self.read_log("rendered"))
        self.send_attributes(**attributes)
        wait_until(lambda: len(self.read_log("rendered")) > render_count)

    def start_from_shell(self, **attributes):
        self.tmux.send_keys(self.pane, shlex.join(self.argv), "Enter")
        self.set_attributes(**attributes)

    def exit_to_shell(self):
        self.send_attributes(quit=True)
        command = ("display-message", "-p", "-t", self.pane, "#{pane_current_command}")
        wait_until(lambda: self.tmux(*command) == "bash")

    def read_log(self, kind):
        entries = map(json.loads, (self.directory / "log").read_text().split("\n")[:-1])
        return [entry[kind] for entry in entries if kind in entry]

    @property
    def turns(self):
        return self.read_log("turn")

    @property
    def received(self):
        """All input so far, including any that tmux had buffered."""
        self.set_attributes()
        return "".join(self.read_log("input"))


@pytest.fixture
def db(tmp_path):
    """A terminal behaves the same on both databases."""
    return str(tmp_path / "graph.sqlite")


@pytest.fixture
def tmux():
    with TmuxServer() as server:
        yield server


@pytest.fixture
def start_agent(tmux, tmp_path):
    """Return a function that starts a fake agent in a new session, from a shell if `shell`."""

    def start_in_session(session, harness="codex", shell=False, **attributes):
        agent = FakeAgent(tmux, tmp_path / f"fake-{session}", harness)
        agent.pane = tmux.start(session, *() if shell else agent.argv)
        if shell:
            agent.start_from_shell(**attributes)
        else:
            agent.set_attributes(**attributes)
        return agent

    return start_in_session


@pytest.fixture
async def testbed(testbed):
    stores = testbed.team.stores
    testbed.router = TransportRouter(stores)
    testbed.transport.response = lambda wake: testbed.router.send_wake(wake)
    yield testbed
    await testbed.router.close()


@pytest.fixture
def harness():
    return "codex"


@pytest.fixture
async def bob(testbed, start_agent, harness):
    agent = start_agent("dev", harness)
    await testbed.team.subscribe("@bob", tmux="dev")
    return agent
