"""Wakes that `wake-daemon hook` and `wake-daemon mcp` print. The test process is their session."""

import asyncio
import json
import re
import sys

import pytest

from tests.support.program import COMMAND
from tests.support.sqlite import open_sqlite
from wake_daemon.harnesses.claude import CHANNEL, REWAKE

# Makes the command after `--` the child of a process that has other arguments and variables.
PARENT_SCRIPT = "import subprocess, sys; subprocess.run(sys.argv[sys.argv.index('--') + 1:])"


async def start_under_parent(environment, parent_prefix, parent_arguments, *arguments):
    settings = environment.team.stores.settings
    process = await asyncio.create_subprocess_exec(
        *(*parent_prefix, sys.executable, "-S", "-c", PARENT_SCRIPT, *parent_arguments, "--"),
        *(COMMAND, *arguments, "--db", settings.db, "--state-dir", settings.state_dir),
        cwd=environment.project,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    environment.cleanup.push_async_callback(process.wait)
    environment.cleanup.callback(process.stdin.close)
    return process


def encode_hook_input(environment, event):
    hook = {"hook_event_name": event, "session_id": "s", "cwd": str(environment.project)}
    return json.dumps(hook).encode()


async def start_rewake_hook(environment, event):
    hook = environment.start_task(environment.run_hook_command("claude", event, "--wait"))
    await environment.wait_for_waiter("@bob", REWAKE)
    return hook


async def test_rewake_hook_prints_the_wake_and_exits_with_2(environment):
    await environment.connect_agents("claude", "@bob")
    hook = await start_rewake_hook(environment, "SessionStart")
    await environment.send_mail()
    status, text = await hook
    assert status == 2 and text.startswith("[WAKE]") and "Hello" in text


async def test_rewake_hook_of_a_one_off_run_exits_at_once(environment):
    await environment.connect_agents("claude", "@bob")
    process = await start_under_parent(
        environment, ["env", "WAKE_DAEMON_AS=@bob"], ["-p"], "hook", "claude", "--wait"
    )
    stdout, _ = await process.communicate(encode_hook_input(environment, "SessionStart"))
    assert stdout == b"{}"


async def test_session_start_hook_lists_unread_mail_and_open_tasks(environment):
    await environment.connect_agents("claude", "@bob")
    await environment.alice.send("@bob", "Not read yet")
    task = await environment.alice.send("@bob", "Fix the build", task=True)
    for sent in (task, await environment.alice.send("@bob", "Already read")):
        await environment.bob.mark_read(sent.message_id)
    _, output = await environment.run_hook_command("claude", "SessionStart", source="startup")
    text = output["hookSpecificOutput"]["additionalContext"]
    assert re.search('unread: .*"Not read yet"', text)
    assert re.search('open Task: .*"Fix the build"', text)
    assert "Already read" not in text


@pytest.mark.slow
async def test_rewake_hook_delivers_after_ledger_lock_during_stop_hook(environment):
    await environment.connect_agents("claude", "@bob")
    await environment.run_hook_command("claude", "UserPromptSubmit", prompt="Work")
    hook = await start_rewake_hook(environment, "UserPromptSubmit")
    with open_sqlite(environment.team.stores.settings.ledger_location) as ledger:
        ledger.execute("BEGIN IMMEDIATE")
        assert await environment.run_hook_command("claude", "Stop") == (0, {})
    await environment.send_mail()
    await environment.run_until(hook.done)
    assert hook.result()[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harness", "start_event", "end_event"),
    [("gemini", "BeforeAgent", "AfterAgent"), ("codex", "UserPromptSubmit", "Stop")],
)
async def test_turn_end_hook_prints_coalesced_mail(environment, harness, start_event, end_event):
    await environment.connect_agents(harness, "@bob")
    await environment.run_hook_command(harness, start_event, prompt="Work")
    for subject in ("First", "Second"):
        await environment.send_mail(subject)
    hook = environment.start_task(environment.run_hook_command(harness, end_event))
    await environment.run_until(hook.done)
    _, output = hook.result()
    assert output["decision"] == "block" and "2 events" in output["reason"]
    assert await environment.list_digest_states() == ["processing"]
    assert await environment.run_hook_command(harness, end_event) == (0, {})
    assert await environment.list_digest_states() == ["completed"]


async def test_turn_end_hook_in_tmux_prints_no_wake(environment):
    await environment.connect_agents("gemini", "@bob")
    await environment.send_mail()
    process = await start_under_parent(environment, ["env", "TMUX_PANE=%0"], [], "hook", "gemini")
    hook = environment.start_task(process.communicate(encode_hook_input(environment, "AfterAgent")))
    await environment.run_until(hook.done)
    assert hook.result()[0] == b"{}" and not (await environment.get_session("@bob")).waiters


@pytest.mark.slow
async def test_mcp_server_sends_the_wake_on_its_channel(environment):
    await environment.connect_agents("claude", "@bob")
    channel_flags = ["--dangerously-load-development-channels", "server:wake-daemon"]
    server = await start_under_parent(environment, [], channel_flags, "mcp", "--harness", "claude")

    def send_message(**message):
        server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    client_info = {"name": "test", "version": "1"}
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info}
    send_message(id=1, method="initialize", params=params)
    result = json.loads(await server.stdout.readline())["result"]
    assert "claude/channel" in result["capabilities"]["experimental"]
    send_message(method="notifications/initialized")
    await environment.wait_for_waiter("@bob", CHANNEL)
    await environment.send_mail()
    message = {}
    while message.get("method") != "notifications/claude/channel":
        message = json.loads(await server.stdout.readline())
    assert "Hello" in message["params"]["content"]
