"""Runs the real neo.mjs from npm: its services, its wake daemon and its compaction."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

from tests.support import ROOT, require_program, wait_until
from tests.support.program import COMMAND

VERSION = "13.1.0"
LIBRARIES = ("better-sqlite3@12.9.0", "fs-extra@11.4.1", "commander@14.0.1")
CACHE_DIRECTORY = (ROOT / ".cache" / f"neo-{VERSION}").resolve()
_USER_ENVIRONMENT = dict(os.environ)  # before the tests clear it; npm needs its configuration


def install_neo():
    """Return the checkout, downloading it on first use. Its SQLite driver compiles for minutes."""
    npm = require_program("npm")
    node = require_program("node")
    checkout = CACHE_DIRECTORY / "package"
    # Use the installed Node headers, because their download server may be unreachable.
    env = {"npm_config_nodedir": str(Path(node).resolve().parents[1]), **_USER_ENVIRONMENT}

    def run_command(*command, env=env):
        result = subprocess.run(
            command, cwd=CACHE_DIRECTORY, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE_DIRECTORY / "ready").exists():
            shutil.rmtree(checkout, ignore_errors=True)
            run_command(npm, "pack", f"neo.mjs@{VERSION}")
            with tarfile.open(CACHE_DIRECTORY / f"neo.mjs-{VERSION}.tgz") as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(CACHE_DIRECTORY)
            run_command(npm, "install", "--prefix", ".", "--no-package-lock", *LIBRARIES)
            minimal_environment = {"PATH": _USER_ENVIRONMENT["PATH"], "HOME": str(CACHE_DIRECTORY)}
            run_command(
                node, checkout / "ai/scripts/setup/initServerConfigs.mjs", env=minimal_environment
            )
            (CACHE_DIRECTORY / "ready").touch()
    return checkout


class NeoError(Exception):
    pass


class Neo:
    """One Neo installation, with all its data under `directory`."""

    def __init__(self, directory, db=None, **variables):
        self.checkout, self.directory = install_neo(), Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.db = str(db or self.directory / "graph.sqlite")
        self.state_directory = self.directory / "wake-daemon"
        self.variables = {
            "NEO_MEMORY_DB_PATH": self.db,
            "NEO_AI_DAEMON_DIR": str(self.state_directory),
            "NEO_MEMORY_WAL_DIR": str(self.directory / "journal"),
            **variables,
        }
        self.log_path = self.directory / "neo.log"
        self.elapsed_seconds = self.cpu_seconds = (
            0.0  # of the last request, measured in Neo's process
        )
        self._processes, self._server, self._request_lock = [], None, threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_server()
        for process in self._processes:
            process.kill()
            process.wait()

    def _start_process(self, *argv, settings=None, **options):
        minimal_environment = {
            "PATH": _USER_ENVIRONMENT["PATH"],
            "HOME": str(self.directory),
            "TMUX_TMPDIR": str(self.directory),
        }
        settings_variables = {
            f"WAKE_DAEMON_{name.upper()}": str(value) for name, value in (settings or {}).items()
        }
        with self.log_path.open("a") as log:
            process = subprocess.Popen(
                list(map(str, argv)),
                env=minimal_environment | self.variables | settings_variables,
                cwd=self.directory,
                stdout=log,
                stderr=log,
                **options,
            )
        self._processes.append(process)
        return process

    def _start_node(self, *args, **options):
        return self._start_process("node", *args, **options)

    def _wait_for_log_line(self, process, pattern):
        wait_until(
            lambda: re.search(pattern, self.log_path.read_text()) or process.poll() is not None, 60
        )
        assert process.poll() is None, self.log_path.read_text()
        return process

    def start_daemon(self):
        """Start Neo's wake daemon, and wait until it has loaded its cursor."""
        self.run_calls([])  # creates the database
        process = self._start_node(self.checkout / "ai/daemons/wake/daemon.mjs")
        return self._wait_for_log_line(process, rf"PID:{process.pid}\].*Started")

    def start_replacement(self, **settings):
        """Start `wake-daemon run --neo`, and wait until it runs."""
        self.run_calls([])
        command = COMMAND, "run", "--neo", self.checkout, "--listen", "off"
        process = self._start_process(*command, settings=settings)
        return self._wait_for_log_line(process, rf'(?m)^(?=.*"running").*"pid": ?{process.pid}\b')

    def wait_until_consumed(self):
        """Wait until the running daemon has moved `lastSyncId` to the end of the log."""
        cursor, [[head]] = (
            self.state_directory / "lastSyncId",
            self.run_sql("SELECT max(log_id) FROM GraphLog"),
        )
        wait_until(lambda: cursor.exists() and int(cursor.read_text()) >= head, 60)

    def compact_log(self, *options):
        """Run Neo's daily log compaction."""
        script = self.checkout / "ai/scripts/maintenance/compactGraphLog.mjs"
        assert self._start_node(script, "--apply", *options).wait() == 0, self.log_path.read_text()

    def stop_server(self):
        """Stop Neo's services. The next call restarts them."""
        if self._server:
            self._server.stdin.close()
            self._server.wait()
            self._responses.close()
        self._server = None

    def run_calls(self, calls):
        """Run each (caller, "Service.method", *arguments) in order, and return the results."""
        if not self._server:
            read_fd, write_fd = os.pipe()
            script = Path(__file__).with_suffix(".mjs")
            self._server = self._start_node(
                script, self.checkout, write_fd, stdin=subprocess.PIPE, pass_fds=[write_fd]
            )
            os.close(write_fd)
            self._responses = os.fdopen(read_fd, encoding="utf-8")
        with self._request_lock:
            self._server.stdin.write(json.dumps(list(calls)).encode() + b"\n")
            self._server.stdin.flush()
            line = self._responses.readline()
        assert line, self.log_path.read_text()
        response = json.loads(line)
        if "error" in response:
            raise NeoError(response["error"])
        self.elapsed_seconds, self.cpu_seconds = response["seconds"], response["cpu"]
        return response["results"]

    def __call__(self, *call):
        return self.run_calls([call])[0]

    def run_sql(self, statement, *values):
        return self(None, "SQLite.run", statement, *values)

    def add_agents(self, *names):
        agent = {"type": "AgentIdentity", "properties": {"accountType": "agent"}}
        self.run_calls((None, "Graph.upsertGlobalNode", {"id": name, **agent}) for name in names)

    def subscribe_agent(self, agent, trigger="SENT_TO_ME", url=None, **metadata):
        """Subscribe `agent` without a window. Neo's daemon delivers to `url`, or to its log."""
        address = {"addressType": "webhookUrl", "instanceAddress": url} if url else {}
        metadata = (
            {"appName": "Claude", "adapter": "test", "coalesceWindow": 0} | address | metadata
        )
        route = {"harnessTarget": "bridge-daemon", "harnessTargetMetadata": metadata}
        subscription = self(agent, "WakeSubscription.subscribe", {"trigger": trigger, **route})
        # Neo's daemon serves a URL only for five minutes after this.
        presence = {
            "owner": agent,
            "metadata": metadata,
            "bootId": subscription["subscriptionId"],
            **subscription,
        }
        self(None, "WakeSubscription.upsertHarnessPresence", presence)
        return subscription["subscriptionId"]

    def send_message(self, sender, to, subject, **fields):
        message = {"to": to, "subject": subject, "body": "", **fields}
        return self(sender, "Mailbox.addMessage", message)["messageId"]

    def move_task(self, agent, task_id, *states):
        moves = [{"taskId": task_id, "newState": state} for state in states]
        results = self.run_calls((agent, "Mailbox.transitionTask", move) for move in moves)
        assert all(result["success"] for result in results), results
