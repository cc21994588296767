"""`connect --autostart`: the daemon starts each real harness in tmux when it has work."""

import shlex

import pytest

from .deployment import Deployment
from .drivers import DRIVERS
from .drivers.claude import ClaudeDriver
from .installation import require_program
from .model import Hold
from .product import AGENT
from .waiting import STARTUP_TIMEOUT_SECONDS, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def enable_autostart(deployment):
    """A user's variables come from the shell's profile, as they must for the user service."""
    harness = deployment.harness
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in harness.environment.items()]
    (harness.home_directory / ".profile").write_text("".join(lines))
    deployment.sandbox.add_program("tmux", require_program("tmux"))
    options = ("--as", AGENT, "--autostart")
    deployment.product.run_command(
        "connect", harness.name, *options, directory=harness.project_directory
    )


def list_started_sessions(deployment):
    script = "tmux list-sessions -F '#{session_name}' 2>/dev/null || true"
    names = deployment.sandbox.run_command("sh", "-c", script).split()
    return [name for name in names if name.startswith("wake-")]


def count_starts(deployment):
    return deployment.product.log_path.read_text().count("started an agent")


@pytest.mark.parametrize("driver_class", DRIVERS, ids=lambda driver_class: driver_class.name)
def test_stopped_agent_is_started_in_its_last_conversation(driver_class):
    with Deployment(driver_class) as deployment:
        deployment.connect_agent()
        enable_autostart(deployment)
        product, model = deployment.product, deployment.model
        try:
            product.run_command("pause", AGENT)
            first = product.send_message()
            deployment.assert_request_count(0)
            assert list_started_sessions(deployment) == []
            product.run_command("resume", AGENT)
            model.wait_for_text(first.subject, timeout=STARTUP_TIMEOUT_SECONDS)
            wait_until(lambda: "completed" in product.get_step_kinds(first), "the first turn's end")
            model.queue_reply(Hold())
            second = product.send_message()
            model.wait_for_text(second.subject)
            wait_until(lambda: "processing" in product.get_step_kinds(second), "the second turn")
            deployment.harness.kill_processes()
            request = model.wait_for_text(second.subject, 2, STARTUP_TIMEOUT_SECONDS)
            assert first.subject in request.conversation_text
            deployment.assert_request_count(3)
            assert count_starts(deployment) == 2 and len(list_started_sessions(deployment)) == 1
        except Exception as error:
            error.add_note(deployment.format_diagnostics())
            raise


def test_trust_dialog_is_left_alone_and_reported():
    with Deployment(ClaudeDriver) as deployment:
        deployment.connect_agent()
        enable_autostart(deployment)
        settings_path = deployment.harness.home_directory / ".claude.json"
        settings_path.write_text(settings_path.read_text().replace("hasTrust", "hadTrust"))
        deployment.product.send_message()

        def list_alert_texts():
            alerts = deployment.product.run_command("status")["alerts"]
            return [alert["text"] for alert in alerts if alert["kind"] == "autostart"]

        (text,) = wait_until(list_alert_texts, "the alert", 90)
        (name,) = list_started_sessions(deployment)
        assert "trust dialog" in text and f"tmux attach -t {name}" in text
        screen = deployment.sandbox.run_command("tmux", "capture-pane", "-p", "-t", name)
        assert "trust" in screen and "WAKE" not in screen
        assert count_starts(deployment) == 1 and not deployment.model.requests
