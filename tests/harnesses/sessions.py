"""A session for tests of the harness logic: a live process, and recorded hook inputs.

Nothing here reacts to a wake. tests/real_harnesses covers what the real programs do.
"""

import asyncio
import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from wake_daemon.harnesses import base, hooks, waiters
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.system import processes


class IdleProcess:
    """A shell that has `arguments` on its command line and waits for its standard input."""

    def __init__(self, *arguments, **variables):
        self._popen = subprocess.Popen(
            ["sh", "-c", "echo; read line", "sh", *arguments],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._popen.stdout.readline()  # its command line is readable from here on
        self.id = processes.identify_process(self._popen.pid)

    def kill(self):
        if self._popen.returncode is None:
            self._popen.kill()
            self._popen.communicate()


class InboxSocket:
    """A listening socket, as Claude Code names in CLAUDE_CODE_MESSAGING_SOCKET."""

    def __init__(self, name):
        self.path = os.path.join(os.environ["TMUX_TMPDIR"], f"{name}.sock")
        self._server = socket.create_server(self.path, family=socket.AF_UNIX)
        self._server.setblocking(False)
        self._texts = []

    def list_texts(self):
        with suppress(BlockingIOError):
            while True:
                with self._server.accept()[0] as peer, peer.makefile() as lines:
                    self._texts += [json.loads(line)["message"]["content"] for line in lines]
        return list(self._texts)

    def close(self):
        self._server.close()


class RecordedSession:
    """Passes hook inputs to `record_report` on behalf of `process`."""

    def __init__(self, environment, harness_name, process, inbox=None):
        self._environment, self._stores = environment, environment.team.stores
        self.harness, self.process, self.inbox = HARNESSES[harness_name], process, inbox
        self.id, self.start_output = f"session {process.id.pid}", None

    def build_report(self, event, **fields):
        hook = base.HookInput(event, self.id, str(self._environment.project), **fields)
        inbox_path = self.inbox.path if self.inbox else ""
        return hooks.HookReport(hook, self.process.id, inbox_path, self._stores.clock.get_time())

    async def record_report(self, report):
        """Return the agent and the hook's output."""
        return await self._stores.ledger.run_write(
            hooks.record_report, self._stores.settings.hostname, self.harness, report
        )

    async def report_hook(self, event, **fields):
        return await self.record_report(self.build_report(event, **fields))

    async def run_turn(self, prompt):
        await self.report_hook("UserPromptSubmit", prompt=prompt)
        await self.report_hook("Stop")

    async def start_waiter(self, method, agent="@bob"):
        """Return the task of a registered `Waiter`. Its process exits when it returns."""
        process = self._environment.start_process()
        waiter = waiters.Waiter(self._stores, method)
        waiter._process, waiter._parent = process.id, self.process.id
        await self._stores.ledger.run_write(waiter.register_process, agent)
        task = self._environment.start_task(waiter.wait_for_wake())
        task.add_done_callback(lambda _: process.kill())
        await asyncio.sleep(0)
        return task

    def write_claude_status(self, status):
        """Write the file in which Claude Code publishes `idle`, `busy` or `waiting`."""
        path = Path.home() / ".claude" / "sessions" / f"{self.process.id.pid}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"pid": self.process.id.pid, "status": status}))
