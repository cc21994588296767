"""The real Codex and OpenCode TUIs, woken by the real daemon through tmux alone."""

import json
import threading
import time

import pytest

from tests.support import wait_until
from tests.support.harnesses import Codex, OpenCode, run_in_network_namespace
from tests.support.model import Call, Model

APPROVAL_CALLS = {
    "codex": Call(
        "exec_command",
        {"cmd": "touch ran", "sandbox_permissions": "require_escalated", "justification": "May I?"},
        server=None,
    ),
    "opencode": Call("bash", {"command": "touch ran", "description": "Touch"}, server=None),
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", APPROVAL_CALLS)
@run_in_network_namespace
def test_real_tui_is_woken_only_at_empty_prompt(name, tmux, program, tmp_path):
    end_turn = threading.Event()

    def build_reply(request):
        if "take your time" in request.prompt:
            end_turn.wait()
        return (
            APPROVAL_CALLS[name] if "ask first" in request.prompt and not request.results else "ok"
        )

    def send_message(subject):
        program("send", "--as", "@alice", "--to", "@bob", "--subject", subject)

    def wait_for_hold(expected_reason):
        def get_reason():
            agents = {each["id"]: each for each in program("status")["agents"]}
            return agents["@bob"]["routes"][0].get("reason") or time.sleep(0.5) or ""

        wait_until(lambda: expected_reason in get_reason(), 90)

    def wait_for_wakes(wake_count):
        wait_until(lambda: daemon.log.read_text().count("wake sent") == wake_count, 120)
        wait_until(lambda: len(model.list_turn_prompts(name)) == wake_count, 60)

    project = tmp_path / "project"
    with (
        Model(build_reply) as model,
        {"codex": Codex, "opencode": OpenCode}[name](model, project) as tui,
    ):
        (project / "opencode.json").write_text(json.dumps({"permission": {"bash": "ask"}}))
        pane = tmux.start("dev", *tui.build_tui_command(), cwd=project, size=(160, 40))
        program("agent", "add", "@alice", "@bob")
        program("subscribe", "@bob", "--tmux", "dev")
        send_message("ask first")  # while it is still starting
        daemon = program.start_daemon(gap=0)
        wait_for_wakes(1)

        wait_until(
            lambda: (
                "Yes, proceed" in (screen_text := tmux.capture_pane(pane))
                or "Allow once" in screen_text
            ),
            60,
        )
        send_message("take your time 日本語 😀")
        wait_for_hold("a dialog is open")
        assert len(model.requests) == 1 and not (project / "ran").exists()
        tmux.send_keys(
            pane, "", "Enter"
        )  # the user approves; a wake's Enter would have done so too
        wait_for_wakes(2)
        assert (project / "ran").exists()

        send_message("third")
        wait_for_hold("a turn is running")
        tmux.send_keys(pane, "half a thought")
        wait_until(lambda: "half a thought" in tmux.capture_pane(pane))
        end_turn.set()
        wait_for_hold("there is a draft")
        assert len(model.list_turn_prompts(name)) == 2
        tmux.send_keys(pane, "", "C-u")
        wait_for_wakes(3)

        subjects = ["ask first", "take your time 日本語 😀", "third"]
        for turn, subject in zip(model.list_turn_prompts(name), subjects, strict=True):
            assert turn.startswith("[WAKE][priority:normal] 1 event for @bob: message from @alice")
            assert f'"{subject}"' in turn and "half" not in turn
