"""Autostart with a private tmux server, and a shell script in place of the harness."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.harnesses.sessions import RecordedSession
from tests.support import require_linux, wait_until
from tests.support.tmux import TmuxServer
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.diagnostics.doctor import run_checks
from wake_daemon.harnesses import autostart, monitor
from wake_daemon.harnesses.launcher import Launcher, get_session_name
from wake_daemon.services.connect import connect_agent, disconnect_agent
from wake_daemon.store.ledger import autostarts, sessions
from wake_daemon.system import processes
from wake_daemon.transport_registry import TransportRouter

ODD_NAME = "a=b 'c' \"d\" $e `f` #{g} \\é!;"
RETRY_SECONDS = autostart.RESTART_DELAY_SECONDS + 1
STAND_IN = """#!/bin/sh
printf '%s\\0' "$PWD" "$@" > "$HOME/$$.arguments"
env -0 > "$HOME/$$.variables"
echo $$ >> "$HOME/starts"
test -e "$HOME/exit" || read line
"""


class StandIn:
    """Records each of its starts, and then waits like a harness at a dialog."""

    def __init__(self, directory, tmux):
        self.directory, self.tmux = directory, tmux
        directory.mkdir()
        for name in ("claude", "codex", "gemini", "opencode"):
            (directory / name).write_text(STAND_IN)
            (directory / name).chmod(0o755)
        (Path.home() / "starts").touch()

    def list_pids(self):
        return list(map(int, (Path.home() / "starts").read_text().split()))

    def wait_for_start(self, start_count):
        wait_until(lambda: len(self.list_pids()) >= start_count)
        pid = self.list_pids()[start_count - 1]
        (directory, *arguments), variables = (
            (Path.home() / f"{pid}.{suffix}").read_text().split("\0")[:-1]
            for suffix in ("arguments", "variables")
        )
        variables = dict(each.split("=", 1) for each in variables)
        return SimpleNamespace(
            pid=pid, directory=directory, arguments=arguments, variables=variables
        )

    def list_start_commands(self):
        """Return one line for each live pane that the daemon has opened."""
        listing = self.tmux("list-panes", "-a", "-F", "#{pane_start_command}", check=False)
        return [line for line in listing.splitlines() if "AUTOSTARTED" in line]

    def wait_for_exit(self):
        wait_until(lambda: not self.list_start_commands())


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    with TmuxServer() as tmux:
        stand_in = StandIn(tmp_path / f"bin {ODD_NAME}", tmux)
        monkeypatch.setenv("PATH", f"{stand_in.directory}:{os.environ['PATH']}")
        yield stand_in


async def connect_bob(environment, harness="claude", autostart=True):
    stores, directory = environment.team.stores, str(environment.project)
    await connect_agent(stores, harness, "@bob", directory, autostart=autostart)
    await environment.run_until_idle()
    return await stores.ledger.run_read(sessions.get_binding, "@bob")


async def list_autostart_alerts(environment):
    alerts = (await environment.team.status()).alerts
    return [alert.text for alert in alerts if alert.kind == "autostart"]


async def find_autostart(environment):
    return await environment.team.stores.ledger.run_read(autostarts.find_autostart, "@bob")


async def list_route_findings(environment):
    findings = [each async for each in run_checks(environment.team.stores)]
    return [each for each in findings if each.area == "route" and "@bob" in each.text]


@pytest.mark.parametrize(
    ("harness", "shell"),
    [
        ("claude", "/bin/sh"),
        *(
            pytest.param(name, "/bin/bash", marks=pytest.mark.slow)
            for name in ("claude", "codex", "gemini", "opencode")
        ),
    ],
)
async def test_harness_gets_its_directory_arguments_and_variables(
    environment, stand_in, monkeypatch, tmp_path, harness, shell
):
    agent, directory = "@o'b$b;#é.x", tmp_path / ODD_NAME
    directory.mkdir()
    (Path.home() / ".profile").write_text("export API_KEY=from-profile\n")
    monkeypatch.setenv("SHELL", shell)
    with monkeypatch.context() as users_shell:
        users_shell.setenv("XDG_DATA_HOME", str(directory))
        await connect_agent(environment.team.stores, harness, agent, str(directory), autostart=True)
    monkeypatch.setenv("CLAUDECODE", "1")  # the daemon was started from a session
    await environment.alice.send(agent, "Hello")
    await environment.run_until_idle()
    start = stand_in.wait_for_start(1)
    assert start.directory == start.variables["XDG_DATA_HOME"] == str(directory)
    assert start.arguments == (["--port", "0"] if harness == "opencode" else [])
    assert start.variables.get("WAKE_DAEMON_AS") == (None if harness == "codex" else agent)
    assert start.variables["API_KEY"] == "from-profile" and "CLAUDECODE" not in start.variables
    if harness == "opencode":
        password = start.variables["OPENCODE_SERVER_PASSWORD"]
        assert len(password) == 32 and password not in stand_in.list_start_commands()[0]


@pytest.mark.slow
async def test_starts_resume_the_conversation_and_end_after_three_exits(environment, stand_in):
    await connect_bob(environment)
    session = RecordedSession(environment, "claude", environment.start_process())
    session.id = "conversation-1"
    await session.report_hook("SessionStart", source="startup")
    session.process.kill()
    (Path.home() / "exit").touch()
    await environment.send_mail()
    for start_count, arguments in enumerate([["--resume", session.id]] * 2 + [[]], start=1):
        assert stand_in.wait_for_start(start_count).arguments == arguments
        stand_in.wait_for_exit()
        assert not await list_autostart_alerts(environment)
        await environment.advance_clock(RETRY_SECONDS)
    await environment.advance_clock(3600)
    (text,) = await list_autostart_alerts(environment)
    assert "3 starts" in text and "`wake-daemon resume @bob`" in text
    assert (await find_autostart(environment)).start_count == len(stand_in.list_pids()) == 3
    (finding,) = await list_route_findings(environment)
    assert "not started again" in finding.text and "resume @bob" in finding.fix
    await environment.team.resume("@bob")
    await environment.advance_clock(RETRY_SECONDS)
    assert stand_in.wait_for_start(4).arguments == ["--resume", session.id]
    assert not await list_autostart_alerts(environment)


@pytest.mark.slow
async def test_open_window_is_reported_and_not_duplicated_after_a_restart(environment, stand_in):
    binding = await connect_bob(environment)
    await environment.send_mail()
    stand_in.wait_for_start(1)
    stand_in.tmux("rename-window", "-t", get_session_name(binding), "mine")
    environment.transport = TransportRouter(environment.team.stores)
    environment.cleanup.push_async_callback(environment.transport.close)
    await environment.restart_daemon()
    await environment.advance_clock(RETRY_SECONDS)
    assert not await list_autostart_alerts(environment)
    await environment.advance_clock(autostart.START_TIMEOUT_SECONDS)
    (text,) = await list_autostart_alerts(environment)
    assert f"tmux attach -t {get_session_name(binding)}" in text
    # A daemon that was suspended after it had recorded its start launches late.
    await Launcher().launch_harness(binding, (await find_autostart(environment)).options, "")
    assert len(stand_in.list_start_commands()) == 1


@pytest.mark.slow
async def test_pane_that_the_user_added_does_not_count_as_the_agent(environment, stand_in):
    binding = await connect_bob(environment)
    await environment.send_mail()
    pid = stand_in.wait_for_start(1).pid
    stand_in.tmux("split-window", "-t", get_session_name(binding), "cat")
    os.kill(pid, signal.SIGKILL)
    stand_in.wait_for_exit()
    await environment.advance_clock(RETRY_SECONDS)
    stand_in.wait_for_start(2)


@pytest.mark.slow
async def test_window_that_outlasts_its_session_for_a_moment_raises_no_alert(environment, stand_in):
    await connect_bob(environment)
    await environment.send_mail()
    process = SimpleNamespace(id=processes.identify_process(stand_in.wait_for_start(1).pid))
    session = RecordedSession(environment, "claude", process)
    await session.report_hook("SessionStart", source="startup")
    environment.clock.advance(3600)
    await session.report_hook("SessionEnd")
    await environment.advance_clock(RETRY_SECONDS)
    assert not await list_autostart_alerts(environment)


@pytest.mark.slow
async def test_agent_is_not_started_beside_an_unnamed_instance(environment, stand_in):
    await connect_bob(environment)
    psutil.Process().terminal()  # from here on, psutil knows of no new terminal
    stand_in.tmux.start("user", stand_in.directory / "claude", cwd=environment.project)
    pid = stand_in.wait_for_start(1).pid
    await environment.send_mail()
    (text,) = await list_autostart_alerts(environment)
    assert "already runs" in text and not stand_in.list_start_commands()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not stand_in.tmux("list-sessions", check=False))
    await environment.advance_clock(RETRY_SECONDS)
    stand_in.wait_for_start(2)
    assert not await list_autostart_alerts(environment)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["--no-autostart", "disconnect", "pause"])
async def test_agent_is_not_started(environment, stand_in, cause):
    await connect_bob(environment)
    await connect_bob(environment, autostart=None)
    assert await find_autostart(environment)
    if cause == "pause":
        await environment.team.pause("@bob")
    elif cause == "disconnect":
        await disconnect_agent(environment.team.stores, "@bob")
        await connect_bob(environment, autostart=None)
    else:
        await connect_bob(environment, autostart=False)
    await environment.send_mail()
    await environment.advance_clock(RETRY_SECONDS)
    assert not stand_in.list_start_commands()


@pytest.mark.parametrize("missing", ["claude", "tmux"])
async def test_connect_is_refused_without_a_program(
    environment, stand_in, monkeypatch, tmp_path, missing
):
    with monkeypatch.context() as users_shell:
        users_shell.setenv("PATH", str(stand_in.directory if missing == "tmux" else tmp_path))
        with pytest.raises(Refused, match=f"--autostart needs `{missing}`"):
            await connect_bob(environment)
    assert not list(environment.project.iterdir())


@pytest.mark.slow
async def test_doctor_accepts_a_stopped_agent_while_its_executable_exists(environment, stand_in):
    await connect_bob(environment)
    (finding,) = await list_route_findings(environment)
    assert finding.level == "ok"
    (stand_in.directory / "claude").unlink()
    (finding,) = await list_route_findings(environment)
    assert finding.level == "problem" and "connect --autostart" in finding.fix


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["tmux is missing", "the ledger is locked"])
async def test_error_during_a_start_holds_the_wake(
    environment, stand_in, monkeypatch, tmp_path, cause
):
    async def raise_unavailable(*_):
        raise Unavailable(cause)

    await connect_bob(environment)
    with monkeypatch.context() as fault:
        if cause == "tmux is missing":
            fault.setenv("PATH", str(tmp_path))
        else:
            fault.setattr(autostarts, "record_start", raise_unavailable)
        await environment.send_mail()
        for _ in range(3):
            await environment.advance_clock(RETRY_SECONDS)
        assert await environment.list_digest_states() == ["held"]
        assert bool(await list_autostart_alerts(environment)) == (cause == "tmux is missing")
    await environment.advance_clock(RETRY_SECONDS)
    stand_in.wait_for_start(1)


async def test_idle_harness_that_is_killed_becomes_gone(environment, claude_session):
    await environment.poll_agents(monitor.EXIT_POLL_PERIOD)
    assert (await environment.get_status("@bob")).state == "idle"
    claude_session.process.kill()
    await environment.poll_agents(monitor.EXIT_POLL_PERIOD)
    assert (await environment.get_status("@bob")).state == "gone"


@pytest.mark.slow
async def test_turn_that_outlasts_its_lease_is_observed_again(environment, claude_session):
    """Otherwise its Tasks would stall after the machine has slept."""
    await claude_session.report_hook("UserPromptSubmit", prompt="Refactor it")
    claude_session.write_claude_status("busy")
    environment.clock.advance(8 * 3600)
    await environment.poll_agents(monitor.EXIT_POLL_PERIOD)
    assert (await environment.get_status("@bob")).state == "busy"


@pytest.mark.slow
def test_user_service_starts_an_agent_that_outlives_it(program, stand_in, home, tmp_path):
    require_linux("systemd")
    (directory := tmp_path / "project").mkdir()
    program("agent", "add", "@alice")
    program("connect", "claude", "--as", "@bob", "--folder", directory, "--autostart")
    variables = {"HOME": str(home), "USER": "user", "SHELL": "/bin/sh", "INVOCATION_ID": "1"}
    for line in Path(program("service", "install")["environmentFile"]).read_text().splitlines():
        name, _, quoted_value = line.partition("=")
        variables[name] = shlex.split(quoted_value.replace("\\$", "$").replace("\\`", "`"))[0]
    argv = [sys.executable, "-P", "-m", "wake_daemon", "run"]
    daemon = subprocess.Popen(
        argv, env=variables, cwd=home, stdin=subprocess.DEVNULL, start_new_session=True
    )
    program.processes.append(daemon)
    program("send", "--to", "@bob", "--subject", "Hello", "--as", "@alice")
    start = stand_in.wait_for_start(1)
    assert start.directory == str(directory) and start.variables["WAKE_DAEMON_AS"] == "@bob"
    os.killpg(daemon.pid, signal.SIGTERM)  # wider than the unit's KillMode=process
    assert daemon.wait(30) == 0
    assert psutil.Process(start.pid).status() != psutil.STATUS_ZOMBIE
    assert len(stand_in.list_start_commands()) == 1
