"""The daemon as a process: systemd's protocol, reloads, logging and memory use."""

import asyncio
import os
import pty
import signal
import socket
import subprocess
import tempfile
import time

import psutil
import pytest
import structlog

from tests.support import only_sqlite, require_linux, wait_until
from tests.support.bulk import add_history
from tests.support.program import COMMAND
from wake_daemon.config.loader import load_settings
from wake_daemon.engine import reload, supervisor
from wake_daemon.engine.sources import log
from wake_daemon.engine.supervisor import Loop, Supervisor
from wake_daemon.engine.systemd import SystemdNotifier


class NotifySocket:
    """The socket on which systemd would listen."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0", 1))
        self.socket.settimeout(30)

    def receive_message(self, substring=""):
        deadline = time.monotonic() + 30
        while substring not in (message := self.socket.recv(4096).decode()):
            assert time.monotonic() < deadline, f"no message contained {substring!r} within 30 s"
        return message


@pytest.fixture
def systemd(monkeypatch, request):
    require_linux("systemd's notification sockets")
    with tempfile.TemporaryDirectory() as directory:
        address = f"{getattr(request, 'param', '')}{directory}/notify"
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        monkeypatch.setenv("WATCHDOG_USEC", "300000")
        systemd = NotifySocket(address)
        with systemd.socket:
            yield systemd


def test_daemon_notifies_systemd_of_start_reload_and_stop(program, systemd, tmp_path, monkeypatch):
    settings, environment_path = tmp_path / "settings.toml", tmp_path / "environment"
    settings.write_text("agent_budget = 1\ngap = 0\n")
    daemon = program.start_daemon("--config", settings)
    assert systemd.receive_message() == "READY=1"
    assert systemd.receive_message() == "STATUS=running\nWATCHDOG=1"

    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--exec", f"sh -c 'env >> {environment_path}'")

    def count_wakes():
        return (
            environment_path.read_text().count("WAKE_EVENT_ID") if environment_path.exists() else 0
        )

    def reload_settings(text):
        systemd.socket.setblocking(False)
        with pytest.raises(BlockingIOError):  # drain the socket, whose queue is short
            systemd.receive_message("never")
        systemd.socket.settimeout(30)
        settings.write_text(text)
        daemon.send_signal(signal.SIGHUP)
        assert "MONOTONIC_USEC=" in systemd.receive_message("RELOADING=1")
        systemd.receive_message("READY=1")

    program("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
    wait_until(count_wakes)
    assert (
        "NOTIFY_SOCKET" not in environment_path.read_text()
        and "WATCHDOG" not in environment_path.read_text()
    )

    reload_settings("agent_budget = 'plenty'")
    wait_until(lambda: "the old settings stay" in daemon.log.read_text())
    program("send", "--as", "@alice", "--to", "@bob", "--subject", "Again")
    wait_until(lambda: "budget of 1 wakes" in program("why", "@bob")["answer"])
    reload_settings("agent_budget = 5\ngap = 0\npoll = 9")
    expected = '"settings":["poll"],"event":"these settings need a restart"'
    wait_until(lambda: expected in daemon.log.read_text())
    wait_until(lambda: count_wakes() == 2)
    daemon.terminate()
    systemd.receive_message("STOPPING=1")
    assert daemon.wait() == 0


def test_sighup_from_closed_terminal_stops_daemon(program, systemd):
    master_fd, slave_fd = pty.openpty()
    env = program.build_environment(log_level="error")
    program.processes.append(daemon := subprocess.Popen([COMMAND, "run"], env=env, stderr=slave_fd))
    os.close(slave_fd)
    systemd.receive_message("READY=1")
    os.close(master_fd)
    daemon.send_signal(signal.SIGHUP)
    assert daemon.wait(30) == 0


@pytest.mark.parametrize("systemd", ["@"], indirect=True)
async def test_watchdog_is_not_notified_while_loop_is_stuck(systemd, monkeypatch):
    monkeypatch.setattr(supervisor, "STUCK_TIMEOUT_SECONDS", 0.01)
    may_finish = asyncio.Event()

    async def run_blocked_step():
        await may_finish.wait()
        return 60

    daemon = Supervisor([Loop("blocked", run_blocked_step)])
    supervisor_task = asyncio.create_task(daemon.run_loops(SystemdNotifier().report_status(daemon)))
    assert await asyncio.to_thread(systemd.receive_message, "stuck") == "STATUS=blocked: stuck"
    assert await asyncio.to_thread(systemd.receive_message) == "STATUS=blocked: stuck"
    may_finish.set()
    assert (
        await asyncio.to_thread(systemd.receive_message, "running") == "STATUS=running\nWATCHDOG=1"
    )
    daemon.stop()
    await supervisor_task


async def test_watchdog_of_other_pid_is_not_notified(systemd, monkeypatch):
    monkeypatch.setenv("WATCHDOG_PID", str(os.getppid()))
    report_task = asyncio.create_task(SystemdNotifier().report_status(Supervisor([])))
    assert await asyncio.to_thread(systemd.receive_message, "STATUS") == "STATUS=running"
    assert "WATCHDOG_PID" not in os.environ
    report_task.cancel()


@only_sqlite
async def test_reload_keeps_settings_that_require_restart(testbed, monkeypatch):
    monkeypatch.setattr(reload.logging_setup, "configure_logging", lambda level: None)
    await testbed.run_until_idle()
    await reload.apply_settings(
        testbed.daemon, load_settings(db="postgresql://a:secret@b/c", state_dir="/x", gap=77)
    )
    settings = testbed.daemon.stores.settings
    assert (settings.db, settings.gap) == (testbed.flags["db"], 77)


@only_sqlite
async def test_backlog_progress_is_logged(testbed, monkeypatch):
    monkeypatch.setattr(log, "PAGE_SIZE", 100)
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    start = (await testbed.team.status()).head
    await add_history(testbed.team.stores, 400)
    await testbed.team.replay(start + 1)
    with structlog.testing.capture_logs() as lines:
        while await testbed.daemon.log_source.run_step() == 0:
            testbed.clock.advance(1)
    remaining_counts = [line["left"] for line in lines if line["event"] == "reading a backlog"]
    assert remaining_counts == [800, 500, 200] and lines[-1]["event"] == "caught up"


def test_listen_off_limits_memory_and_skips_http_imports(program, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    daemon = program.start_daemon()
    assert psutil.Process(daemon.pid).memory_info().rss <= 71_000_000
    imported = daemon.log.read_text()
    assert "wake_daemon.engine.sources.log" in imported
    for name in ("wake_daemon.http", "fastapi", "starlette", "uvicorn", "prometheus", "pydantic"):
        assert name not in imported


def test_run_reports_address_in_use(program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        line = program.expect_refusal("run", listen=f"127.0.0.1:{listener.getsockname()[1]}")
    assert "Address already in use" in line and "--listen" in line


@pytest.mark.integration
def test_bash_completes_commands_and_options():
    script = """eval "$(wake-daemon completion bash)"
        completer=$(complete -p wake-daemon | sed 's/.*-F //; s/ .*//')
        complete_words() {
            COMP_WORDS=(wake-daemon "$@") COMP_CWORD=$# COMPREPLY=()
            $completer wake-daemon; echo "${COMPREPLY[*]}"
        }
        complete_words doc; complete_words dead ''; complete_words status --w"""
    env = os.environ | {"PATH": f"{os.path.dirname(COMMAND)}:{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("doctor\ndismiss list retry\n--watch\n", "")
