"""Ways to run one particular harness, beside the default that `test_harnesses.py` covers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from . import cases, content_cases
from .deployment import Deployment
from .drivers.base import write_json
from .drivers.codex import CodexDriver
from .drivers.gemini import GeminiDriver
from .drivers.opencode import OpenCodeDriver
from .model import Hold, ToolCall
from .product import AGENT, SENDER
from .waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def list_route_problems(deployment):
    process = deployment.sandbox.start_process(
        "wake-daemon", "doctor", "--json", stdout=subprocess.PIPE
    )
    return [
        f"{finding['text']}; {finding['cure']}"
        for finding in json.loads(process.communicate()[0])["findings"]
        if (finding["area"], finding["level"]) == ("route", "problem")
    ]


def test_gemini_in_vim_mode_is_woken_in_insert_mode_only():
    with Deployment(GeminiDriver) as deployment:
        deployment.connect_agent()
        harness = deployment.harness
        path = harness.home_directory / ".gemini" / "settings.json"
        settings = json.loads(path.read_text())
        settings["general"]["vimMode"] = True
        write_json(path, settings)
        harness.prompt_pattern = r"\[INSERT\]"
        harness.start()
        harness.press_escape()
        wait_until(lambda: "[NORMAL]" in harness.read_screen(), "NORMAL mode")
        message = deployment.product.send_message()
        deployment.assert_request_count(0)
        (problem,) = list_route_problems(deployment)
        assert problem.endswith("vim's NORMAL mode; press i there")
        harness.terminal.type_text("i")
        deployment.model.wait_for_text(message.subject)
        deployment.assert_request_count(1)


@pytest.mark.parametrize(
    ("driver_class", "arguments"), [(GeminiDriver, ()), (CodexDriver, ("--no-daemon",))]
)
def test_end_of_turn_hook_delivers_outside_tmux(driver_class, arguments):
    with Deployment(driver_class) as deployment:
        deployment.connect_agent()
        harness, model = deployment.harness, deployment.model
        harness.environment |= {"TMUX": "", "TMUX_PANE": ""}
        harness.start(arguments)
        hold = model.queue_reply(Hold())
        harness.submit_prompt("long turn")
        model.wait_for_text("long turn")
        message = deployment.product.send_message()
        deployment.assert_request_count(1)
        hold.release()
        model.wait_for_text(message.subject)
        deployment.assert_request_count(2)
        wait_until(lambda: "completed" in deployment.product.get_step_kinds(message), "its end")
        (problem,) = wait_until(lambda: list_route_problems(deployment), "a finding")
        assert "in tmux" in problem


def test_codex_without_server_is_woken_through_tmux():
    with Deployment(CodexDriver) as deployment:
        deployment.connect_agent()
        deployment.harness.start(["--no-daemon"])
        deployment.harness.submit_prompt("first prompt")  # its first hook runs only now
        deployment.model.wait_for_text("first prompt")
        deployment.model.requests.clear()
        cases.check_emoji_subject(deployment)
        deployment.model.requests.clear()
        cases.check_http_400(deployment)
        deployment.model.requests.clear()
        content_cases.check_hostile_body(deployment)


def test_opencode_without_port_repeats_a_failed_turn():
    with Deployment(OpenCodeDriver) as deployment:
        deployment.connect_agent()
        deployment.harness.start([])
        (message,) = cases.check_http_400(deployment)
        wait_until(lambda: "completed" in deployment.product.get_step_kinds(message), "its end")
        deployment.assert_request_count(1)


def test_commands_in_codex_sandbox_work_or_name_the_fix():
    def run_in_sandbox(arguments, **options):
        command = f"{Path(sys.executable).with_name('wake-daemon')} {arguments}"
        model.requests.clear()
        model.queue_reply(ToolCall("exec_command", {"cmd": command, **options}))
        harness.submit_prompt(f"run-{arguments.split()[0]}")
        if options:
            harness.wait_for_dialog()
            harness.approve_dialog()
        wait_until(lambda: len(model.requests) == 2, "the output of the command")
        harness.wait_for_turn_end()
        return model.requests[-1].body["input"][-1]["output"]

    with Deployment(CodexDriver) as deployment:
        deployment.start_agent()
        harness, model = deployment.harness, deployment.model
        assert "No mail" in run_in_sandbox(f"inbox --as {AGENT}")
        assert "Daemon  running" in run_in_sandbox("status")
        output = run_in_sandbox(f"send --as {AGENT} --to {SENDER} --subject Hello")
        assert "exited with code 1" in output
        assert "in Codex's sandbox; use the wake-daemon MCP tools" in output
        assert "run doctor outside the sandbox" in run_in_sandbox("doctor")
        escalation = {"sandbox_permissions": "require_escalated", "justification": "test"}
        assert "exited with code 0" in run_in_sandbox("doctor", **escalation)


def test_opencode_session_argument_selects_the_conversation():
    with Deployment(OpenCodeDriver) as deployment:
        deployment.connect_agent()
        harness, model = deployment.harness, deployment.model
        for prompt in ("older-prompt", "newer-prompt"):
            one_off = harness.start_one_off(prompt)
            one_off.communicate()
        listing = deployment.sandbox.run_command(
            "opencode", "session", "list", "--format", "json", directory=harness.project_directory
        )
        oldest = min(json.loads(listing), key=lambda session: session["created"])
        harness.start(["--session", oldest["id"], "--port", "0"])
        cases.wake_agent(deployment)
        assert "older-prompt" in model.requests[-1].conversation_text


def test_long_opencode_turn_postpones_the_all_idle_nudge():
    def has_nudged():
        return "all agents are idle" in deployment.product.log_path.read_text()

    with Deployment(OpenCodeDriver, "idle_threshold = 4\n") as deployment:
        deployment.start_agent()
        hold = deployment.model.queue_reply(Hold())
        deployment.harness.submit_prompt("long turn")
        deployment.model.wait_for_text("long turn")
        deployment.product.run_command("subscribe", SENDER, "--stdout")
        task_options = ("--as", AGENT, "--to", SENDER, "--subject", "pending work", "--task")
        deployment.product.run_command("send", *task_options)
        deployment.assert_request_count(1, observation_seconds=10)
        assert not has_nudged()
        hold.release()
        wait_until(has_nudged, "the nudge after the turn")
