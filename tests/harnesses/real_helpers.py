"""Helpers for the tests of real harnesses."""

import time

import pytest

from tests.support import wait_until
from tests.support.harnesses import Codex
from tests.support.model import Call

PYTEST_MARKS = [pytest.mark.slow, pytest.mark.timeout(600)]
TIMEOUT_SECONDS = 120
DAEMON_SETTINGS = {"gap": 0.2}


def connect_agents(program, harness, *agents):
    for agent in agents:
        program(
            "connect", type(harness).__name__.lower(), "--as", agent, "--folder", harness.project
        )
    if isinstance(harness, Codex):  # what `connect` leaves to the user
        with (harness.project / ".codex" / "config.toml").open("a") as config:
            config.write('default_tools_approval_mode = "approve"\n')


def send_message(program, to, subject="Hello"):
    program("agent", "add", "@boss")
    return program("send", "--as", "@boss", "--to", to, "--subject", subject)["messageId"]


def get_status(program, agent):
    return next(each for each in program("status")["agents"] if each["id"] == agent)


def wait_for_wakes(program, wake_count):
    """Wait until `wake_count` wakes are recorded and no event is queued."""

    def get_idle_status():
        time.sleep(0.2)
        team_status = program("status")
        return (
            team_status["wakes"] >= wake_count
            and not team_status["waiting"]
            and team_status["cursor"] == team_status["head"]
            and team_status
        )

    team_status = wait_until(get_idle_status, TIMEOUT_SECONDS)
    assert (team_status["wakes"], team_status["dead"], team_status["alerts"]) == (wake_count, 0, [])


def start_thread(codex):
    """Codex gives an MCP server a second to start, and a person takes longer to type."""
    thread = codex.send_request("thread/start", cwd=str(codex.project))["thread"]["id"]
    codex.send_request("mcpServerStatus/list", threadId=thread, serverName="wake-daemon")
    return thread


def reply_with_report(request):
    if "report" in request.prompt and not request.results:
        return Call("add_message", {"to": "@boss", "subject": request.prompt, "body": "-"})
    return "ok"


def get_report_senders(program):
    inbox = program("inbox", "--as", "@boss")["messages"]
    return {each["subject"]: each["from"] for each in inbox}
