"""`wake-daemon watch`, run from each harness's shell tool."""

import os
import time
from contextlib import contextmanager

import pytest

from tests.support.program import COMMAND
from wake_daemon.system.processes import has_argument, identify_process

from .deployment import Deployment
from .drivers import DRIVERS
from .drivers.codex import CodexDriver
from .model import ToolCall
from .product import AGENT
from .waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# How long the command runs after the turn has ended.
WATCH_SECONDS = float(os.environ.get("HARNESS_WATCH_SECONDS", 2))
# It ends when the file `release` exists, and its output is not a part of its text.
SCRIPT = "until [ -e release ]; do sleep 0.2; done; rm release; echo output-$((6 * 7)); exit 3"
WATCH_COMMAND = f"{COMMAND} watch -- sh script.sh"


@contextmanager
def start_deployment(driver_class):
    with Deployment(driver_class) as deployment:
        try:
            deployment.start_agent()
            yield deployment
        except Exception as error:
            error.add_note(deployment.format_diagnostics())
            raise


def run_shell_turn(deployment, command, is_sandboxed=False):
    """Run a turn that consists of `command`, and return the output that the model got."""
    harness, model = deployment.harness, deployment.model
    (harness.project_directory / "script.sh").write_text(SCRIPT)
    model.requests.clear()
    if is_sandboxed:
        model.queue_reply(ToolCall("exec_command", {"cmd": command, "yield_time_ms": 3000}))
        harness.submit_prompt(f"run it at {time.monotonic():.1f}")
    else:
        harness.raise_dialog(command)
        harness.approve_dialog()
    wait_until(lambda: len(model.requests) == 2, "the output of the command")
    deployment.product.wait_for_state("idle")
    return model.requests[-1].new_text


def assert_wake_at_end(deployment, running_seconds=WATCH_SECONDS):
    wait_until(lambda: list_schedules(deployment), "the schedule of the watch")
    deployment.assert_request_count(2, running_seconds)
    (deployment.harness.project_directory / "release").touch()
    assert "Exit status 3, after" in deployment.model.wait_for_text("output-42").new_text
    deployment.assert_request_count(3)


def is_script_running(deployment):
    process_ids = (identify_process(each.pid) for each in deployment.sandbox.list_processes())
    return any(has_argument(process_id, "script.sh") for process_id in process_ids)


def list_schedules(deployment):
    return deployment.product.run_command("schedule", "list", "--as", AGENT)["schedules"]


@pytest.mark.parametrize(
    "driver_class",
    [each for each in DRIVERS if each is not CodexDriver],
    ids=lambda each: each.name,
)
def test_watch_outlasts_the_turn_and_wakes_the_agent(driver_class):
    with start_deployment(driver_class) as deployment:
        assert f"{AGENT} gets a message" in run_shell_turn(deployment, WATCH_COMMAND)
        assert_wake_at_end(deployment)


def test_watch_in_codex_sandbox_works_or_names_the_fix():
    with start_deployment(CodexDriver) as deployment:
        run_shell_turn(deployment, WATCH_COMMAND, is_sandboxed=True)
        assert_wake_at_end(deployment)

        run_shell_turn(deployment, WATCH_COMMAND, is_sandboxed=True)
        (schedule,) = wait_until(lambda: list_schedules(deployment), "the schedule of the watch")
        deployment.product.run_command("schedule", "cancel", schedule["scheduleId"], "--as", AGENT)
        wait_until(lambda: not is_script_running(deployment), "the command to stop")
        deployment.assert_request_count(2)

        directory = deployment.project_directory
        deployment.product.run_command("connect", "codex", "--as", "@carol", directory=directory)
        assert "outside the sandbox" in run_shell_turn(deployment, WATCH_COMMAND, True)
        assert "exited with code 0" in run_shell_turn(deployment, WATCH_COMMAND)
        assert_wake_at_end(deployment, running_seconds=1)
