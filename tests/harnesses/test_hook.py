"""A hook never blocks or breaks its harness."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.sqlite import open_sqlite
from wake_daemon.core.agent_state import SIGNAL_STATES
from wake_daemon.harnesses.base import HookInput
from wake_daemon.harnesses.hooks import HookReport, record_report
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.harnesses.waiters import Waiter, WaiterMethod
from wake_daemon.system import locks, processes


def format_hook_input(environment, event):
    return json.dumps(
        {"hook_event_name": event, "session_id": "s", "cwd": str(environment.project)}
    )


@pytest.mark.parametrize(
    ("harness", "event", "fields", "expected"),
    [
        ("claude", "SessionStart", {"source": "startup"}, "idle"),
        ("claude", "SessionStart", {"source": "compact"}, None),  # can occur during a turn
        ("claude", "PostToolUse", {}, "busy"),
        ("claude", "PostToolUse", {"agent_id": "sub"}, None),
        ("gemini", "Notification", {"notification_type": "ToolPermission"}, "blocked"),
        ("claude", "Notification", {"notification_type": "auth_success"}, None),
        ("codex", "Interrupt", {}, "idle"),
        ("claude", "StopFailure", {"error": "rate_limit"}, "limited"),
        ("claude", "StopFailure", {"error": "server_error"}, "idle"),
        ("claude", "SessionEnd", {"reason": "clear"}, None),
        ("claude", "SessionEnd", {"reason": "logout"}, "gone"),
    ],
)
def test_hook_event_maps_to_agent_state(harness, event, fields, expected):
    assert SIGNAL_STATES.get(HARNESSES[harness].get_signal(HookInput(event, **fields))) == expected


async def test_subagent_dialog_blocks_agent_until_answered(environment):
    await environment.connect_agents("claude", "@bob")
    ledger, states = environment.team.stores.ledger, []
    for event, subagent in (("Stop", None), ("PermissionRequest", "sub"), ("PostToolUse", "sub")):
        hook = HookInput(event, "s", str(environment.project), agent_id=subagent)
        process = processes.identify_process(os.getpid())
        report = HookReport(hook, process, "", environment.clock.get_time())
        await ledger.run_write(record_report, "", HARNESSES["claude"], report)
        states.append((await environment.get_status("@bob")).state)
    assert states == ["idle", "blocked", "idle"]


@pytest.mark.slow
async def test_hook_times_out_on_locked_ledger(environment, program):
    await environment.connect_agents("claude", "@bob")
    with open_sqlite(environment.team.stores.settings.ledger_location) as connection:
        connection.execute("BEGIN IMMEDIATE")
        result = program.run_command("hook", "claude", stdin=format_hook_input(environment, "Stop"))
    assert (result.returncode, result.stdout) == (0, "{}") and "locked or slow" in result.stderr


async def test_turn_end_without_daemon_keeps_mail_queued(environment, program, monkeypatch):
    await environment.connect_agents("gemini", "@bob")
    program.run_command("hook", "gemini", stdin=format_hook_input(environment, "BeforeAgent"))
    await environment.alice.send("@bob", "Hello")
    await environment.run_until_idle()
    monkeypatch.setattr(locks, "get_daemon_pid", lambda _: None)
    await environment.team.report("@bob", "idle")  # the wake is due now
    waiter = Waiter(environment.team.stores, WaiterMethod.name)
    waiter.wait_for_wake = None  # a call would raise
    assert await waiter.wait_at_turn_end("@bob") is None
    assert (await environment.team.status()).waiting == 1


@pytest.mark.parametrize(
    ("arguments", "stdin", "settings"),
    [
        (["claude"], "not JSON", {}),
        (["emacs"], "{}", {}),
        (["opencode"], '{"hook_event_name": "Stop"}', {}),  # it has no hooks
        (["claude"], '{"hook_event_name": "Stop"}', {"state_dir": "/dev/null/state"}),
    ],
)
def test_invalid_input_prints_one_line_and_exits_zero(program, arguments, stdin, settings):
    result = program.run_command("hook", *arguments, stdin=stdin, **settings)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (0, "{}", 1)


def test_hook_imports_no_heavy_module():
    code = "import sys, wake_daemon.cli.hook; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"click", "aiohttp", "structlog", "mcp", "tomlkit", "ulid"} & set(modules)
