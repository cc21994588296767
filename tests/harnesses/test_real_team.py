"""The real Codex and the real OpenCode as a team, with every request to the model counted."""

import json
import os
import re
import signal

import pytest

from tests.harnesses.real_helpers import (
    DAEMON_SETTINGS,
    PYTEST_MARKS,
    TIMEOUT_SECONDS,
    connect_agents,
    get_status,
    start_thread,
    wait_for_wakes,
)
from tests.support import wait_until
from tests.support.harnesses import Codex, OpenCode, run_in_network_namespace
from tests.support.model import Call, Model
from tests.support.sqlite import open_sqlite

pytestmark = PYTEST_MARKS


@pytest.mark.parametrize("kills_daemon", [False, True], ids=["steady", "daemon-killed"])
@run_in_network_namespace
def test_task_round_trip_between_codex_and_opencode(program, tmp_path, kills_daemon):
    def reply(request):
        step = len(request.results)
        if request.harness == "opencode":
            task = re.search(r"MESSAGE:[\w-]+", request.prompt)[0]
            if step < 2:
                state = ("Working", "Completed")[step]
                return Call("transition_task", {"taskId": task, "newState": state})
        elif request.prompt == "Delegate it":
            if not step:
                task = {"subject": "Review", "body": "Please", "task": {"state": "Submitted"}}
                return Call("add_message", {"to": "@bob", **task})
            # The turn lasts until both task transitions are queued.
            wait_until(
                lambda: get_status(program, "@alice")["routes"][0].get("waiting") == 2,
                TIMEOUT_SECONDS,
            )
        elif kills_daemon:
            restart_daemon()  # during the turn of Codex's wake
        return "Done"

    def restart_daemon():
        daemons[-1].send_signal(signal.SIGKILL)
        daemons[-1].wait()
        daemons.append(program.start_daemon(**DAEMON_SETTINGS))

    project = tmp_path / "project"
    with (
        Model(reply) as model,
        Codex(model, project) as codex,
        OpenCode(model, project) as opencode,
    ):
        connect_agents(program, codex, "@alice")
        connect_agents(program, opencode, "@bob")
        codex.start_server()
        codex.trust_hooks()
        opencode.start_server()
        opencode.send_request("/session", {})
        daemons = [program.start_daemon(**DAEMON_SETTINGS)]
        codex.send_prompt(thread := start_thread(codex), "Delegate it")
        if kills_daemon:
            wait_until(lambda: has_handover(program), TIMEOUT_SECONDS)
            restart_daemon()
        wait_until(
            lambda: (
                len(model.list_turn_prompts("codex")) == 2
                and codex.get_thread_status(thread) == "idle"
            ),
            TIMEOUT_SECONDS,
        )
        wait_for_wakes(program, wake_count=2)

        assert len(daemons) == (3 if kills_daemon else 1)
        assert query_ledger(program, "SELECT sum(completed_turn_count) FROM routes") == 2
        (wake_prompt,) = model.list_turn_prompts("opencode")
        assert (
            '[WAKE][priority:normal] 1 event for @bob:\n- Task from @alice: "Review"' in wake_prompt
        )
        _, result = model.list_turn_prompts("codex")
        assert "2 events for @alice" in result and "from Working to Completed by @bob" in result
        requests = [each.harness for each in model.requests]
        # One for each tool call, and one to end each turn.
        assert (requests.count("codex"), requests.count("opencode")) == (3, 3)
        assert "You are @alice" in json.dumps(model.requests[0].body)


def query_ledger(program, query):
    with open_sqlite(os.path.join(program.state_dir, "ledger.sqlite")) as ledger:
        return ledger.execute(query).fetchone()[0]


def has_handover(program):
    """The first handover is that of the task, to @bob."""
    return query_ledger(program, "SELECT count(handover) FROM digests")
