"""Binding a route to a pane: only that pane receives input, and errors name their cause."""

import os
import signal
import sys

import pytest

from tests.support import wait_until
from tests.transports.tmux.support import advance_clock, get_state_and_reason, send_and_dispatch
from wake_daemon.core.delivery import parse_destination
from wake_daemon.core.errors import Refused
from wake_daemon.harnesses.registry import SCREEN_PROFILES
from wake_daemon.transports.tmux import server
from wake_daemon.transports.tmux.binding import bind_pane
from wake_daemon.transports.tmux.server import Process

LINE_READER_SCRIPT = """
import sys
while True:
    line = input(sys.argv[2])
    print(line, file=open(sys.argv[1], "a"))
    print("done")
"""


def wait_for_command(tmux, pane, command):
    wait_until(
        lambda: tmux("display-message", "-p", "-t", pane, "#{pane_current_command}") == command
    )


async def add_neo_subscription(testbed, **metadata):
    await testbed.team.subscriptions("@bob").add(
        {"appName": "Codex", "adapter": "tmux", **metadata}
    )


async def test_bind_pane_accepts_each_target_form(start_agent, tmux):
    pane = start_agent("dev", "gemini").pane
    tmux("rename-window", "-t", pane, "work")
    for target in (pane, " dev ", "=dev", "dev:", "dev:0", "dev:0.0", "dev:work", "=dev:=work.0"):
        metadata = await bind_pane(target, SCREEN_PROFILES)
        assert (metadata["tmuxPane"], metadata["tmuxProfile"]) == (pane, "gemini")


@pytest.mark.parametrize(
    ("target", "profile", "expected_error"),
    [
        ("dev", None, "unknown tmux target 'dev'; did you mean 'dev-2'"),
        ("", None, "unknown tmux target ''; see `tmux list-panes -a`"),
        ("dev-2", "codx", "unknown profile 'codx'; did you mean 'codex'"),
        ("dev-2", "plain", "runs codex, so leave out --profile plain"),
        ("cat", None, 'runs "cat"; pass --profile plain if it just reads'),
        ("shell", None, "at a shell: start the agent in shell:0.0 first"),
        ("shell", "plain", "at a shell: start the agent in shell:0.0 first"),
    ],
)
async def test_bind_pane_error_names_cause(start_agent, tmux, target, profile, expected_error):
    wait_for_command(tmux, tmux.start("cat", "cat"), "cat")
    wait_for_command(tmux, tmux.start("shell", "sh"), "sh")
    start_agent("dev-2")
    with pytest.raises(Refused, match=expected_error):
        await bind_pane(target, SCREEN_PROFILES, profile)


@pytest.mark.slow
def test_subscribe_without_tmux_prints_one_line(program, monkeypatch):
    program("agent", "add", "@bob")
    assert "cannot reach the pane" in program.expect_refusal("subscribe", "@bob", "--tmux", "dev")
    monkeypatch.setenv("PATH", "/nowhere")
    assert 'cannot start the program: "tmux"' in program.expect_refusal(
        "subscribe", "@bob", "--tmux", "dev"
    )


async def test_bind_pane_selects_only_pane_with_harness(start_agent, tmux):
    bob, carol = start_agent("dev"), start_agent("other", "claude")
    tmux("split-window", "-t", bob.pane, "cat")
    assert (await bind_pane("dev", SCREEN_PROFILES))["tmuxPane"] == bob.pane
    tmux("join-pane", "-s", carol.pane, "-t", bob.pane)
    with pytest.raises(Refused, match=r"several panes; name one of dev:0\.0, dev:0\.1, dev:0\.2"):
        await bind_pane("dev", SCREEN_PROFILES)


async def test_swapped_and_synchronized_panes_receive_no_input(testbed, bob, start_agent, tmux):
    carol, dave = start_agent("other"), start_agent("third")
    tmux("swap-pane", "-s", bob.pane, "-t", carol.pane)
    tmux("join-pane", "-s", dave.pane, "-t", bob.pane)
    tmux("set-option", "-g", "-w", "synchronize-panes", "on")
    bob.set_attributes()
    await send_and_dispatch(testbed)
    assert (len(bob.turns), carol.received, dave.received) == (1, "", "")


async def test_new_server_requires_new_subscription(testbed, bob, start_agent, tmux):
    tmux("kill-server")
    os.unlink(tmux.socket)  # so that the next command cannot reach the old one as it ends
    other_agent = start_agent("stranger")
    tmux("rename-session", "dev")
    assert other_agent.pane == bob.pane
    await send_and_dispatch(testbed)
    assert await get_state_and_reason(testbed) == (
        "gone",
        "its pane has been closed; subscribe again",
    )
    assert other_agent.received == ""
    assert (await testbed.team.subscribe("@bob", tmux="dev")).existing
    await advance_clock(testbed)
    assert len(other_agent.turns) == 1


async def test_other_program_or_directory_holds_wake(testbed, start_agent, tmux):
    bob = start_agent("dev", shell=True)
    await testbed.team.subscribe("@bob", tmux="dev")
    bob.exit_to_shell()
    tmux.send_keys(bob.pane, "cat", "Enter")
    wait_for_command(tmux, bob.pane, "cat")
    await send_and_dispatch(testbed)
    assert await get_state_and_reason(testbed) == (
        "gone",
        'the pane runs another program: "cat", not "codex"',
    )
    tmux.send_keys(bob.pane, "", "C-c")
    wait_for_command(tmux, bob.pane, "bash")
    tmux.send_keys(bob.pane, "cd /", "Enter")
    bob.start_from_shell()
    await advance_clock(testbed)
    assert "was started in another directory" in (await get_state_and_reason(testbed))[1]
    assert bob.received == ""


async def test_subscription_can_precede_harness_start(testbed, start_agent):
    bob = start_agent("dev", shell=True)
    bob.exit_to_shell()
    await testbed.team.subscribe("@bob", tmux="dev", profile="codex")
    await send_and_dispatch(testbed)
    bob.start_from_shell()
    await advance_clock(testbed)
    assert len(bob.turns) == 1


async def test_neo_session_name_matches_exactly_and_follows_pane(testbed, start_agent, tmux):
    other_agent = start_agent("dev-2")
    await add_neo_subscription(testbed, tmuxSession="dev")
    await send_and_dispatch(testbed)
    assert "unknown tmux target 'dev'" in (await get_state_and_reason(testbed))[1]
    bob = start_agent("dev", menu=True)
    await advance_clock(testbed)
    assert await get_state_and_reason(testbed) == ("blocked", "a dialog is open")
    tmux("swap-pane", "-s", bob.pane, "-t", other_agent.pane)
    bob.set_attributes(menu=False)
    await advance_clock(testbed)
    assert (len(bob.turns), other_agent.received) == (1, "")


async def test_neo_default_session_at_shell_receives_no_input(testbed, tmux):
    pane = tmux.start("neo-agent", "sh")
    wait_for_command(tmux, pane, "sh")
    await add_neo_subscription(testbed)
    await send_and_dispatch(testbed)
    assert await get_state_and_reason(testbed) == (
        "gone",
        "the pane is at a shell: start the agent in neo-agent:0.0 first",
    )
    assert "WAKE" not in tmux.capture_pane(pane)


@pytest.mark.parametrize(("prompt", "is_neo_route"), [("", True), ("agent> ", False)])
async def test_plain_program_receives_one_line_after_draft(
    testbed, tmux, tmp_path, prompt, is_neo_route
):
    input_log = tmp_path / "heard"
    pane = tmux.start(
        "dev", sys.executable, "-c", f"print('up'){LINE_READER_SCRIPT}", input_log, prompt
    )
    wait_until(lambda: "up" in tmux.capture_pane(pane))
    tmux.send_keys(pane, "half")
    wait_until(lambda: "half" in tmux.capture_pane(pane))
    if is_neo_route:
        await add_neo_subscription(testbed, tmuxSession="dev", tmuxProfile="plain")
    else:
        await testbed.team.subscribe("@bob", tmux="dev", profile="plain")
    await send_and_dispatch(testbed)
    assert (await get_state_and_reason(testbed))[0] == "drafting"
    tmux.send_keys(pane, "", "Enter")
    wait_until(lambda: tmux.capture_pane(pane).split()[-1] in ("done", "agent>"))
    await advance_clock(testbed)
    wait_until(lambda: tmux.capture_pane(pane).count("done") == 2)
    draft, wake = input_log.read_text().splitlines()
    assert draft == "half" and wake.startswith("[WAKE][priority:normal] 1 event for @bob")


@pytest.mark.slow
async def test_unread_line_runs_no_shell_command(testbed, tmux, home):
    pane = tmux.start("dev")
    tmux.send_keys(pane, "sleep 600", "Enter")
    wait_for_command(tmux, pane, "sleep")
    await testbed.team.subscribe("@bob", tmux="dev", profile="plain")
    await send_and_dispatch(testbed, '"; touch a; $(touch b) `touch c` \\')
    os.kill(testbed.list_wakes("@bob")[0].destination.options["tmuxPid"], signal.SIGTERM)
    tmux.send_keys(pane, "touch end", "Enter")
    wait_until((home / "end").exists)
    assert "syntax error" in tmux.capture_pane(pane)
    assert not {"a", "b", "c"} & set(os.listdir(home))


async def test_unresponsive_server_holds_wake(testbed, bob, tmux, monkeypatch):
    pid = int(tmux("display-message", "-p", "#{pid}"))
    os.kill(pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(server, "TIMEOUT_SECONDS", 0.1)
            await send_and_dispatch(testbed)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert await get_state_and_reason(testbed) == ("unknown", "tmux does not answer")
    await advance_clock(testbed)
    assert len(bob.turns) == 1


async def test_check_route_reports_problem_without_input(testbed, bob, tmux):
    async def check_route(**changes):
        metadata = {"adapter": "tmux", **binding, **changes}
        return await testbed.router.check_route(
            "@bob", parse_destination("", "bridge-daemon", metadata)
        )

    binding = await bind_pane("dev", SCREEN_PROFILES)
    assert await check_route() is None
    assert await check_route(tmuxProfile="gemini") == (
        "the screen shows no gemini prompt;"
        " close what covers the prompt, or check the route's profile"
    )
    assert "unknown profile" in await check_route(tmuxProfile="../x")
    assert "bad tmux metadata" in await check_route(tmuxPid="x")
    assert "subscribe again" in await check_route(tmuxPane="%0; kill-server")
    assert bob.received == ""


@pytest.mark.parametrize(
    ("command", "name", "is_shell"),
    [
        ("-bash", "bash", True),
        ("/bin/zsh -l", "zsh", True),
        ("bash --rcfile /tmp/rc", "rc", True),
        ("sh -s one", "one", True),
        ("python3 /usr/bin/xonsh", "xonsh", True),
        ("ssh host", "ssh", True),
        ("sh -c KEY=secret", "sh -c", False),
        ("bash -eu agent.sh", "agent.sh", False),
        ("python3.12 -u -m agent", "agent", False),
        ("node --max-old-space-size=9 /opt/bin/gemini --yolo", "gemini", False),
        ("node /opt/@openai/codex/bin/codex.js resume", "codex", False),
        ("/opt/bin/opencode.exe", "opencode", False),
    ],
)
def test_process_name_and_is_shell_follow_argv(command, name, is_shell):
    process = Process(False, 1, command.split(), "/")
    assert (process.name, process.is_shell) == (name, is_shell)
