"""A hook's report survives a locked ledger and damaged text."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import wait_until
from tests.support.program import COMMAND
from tests.support.sqlite import open_sqlite

pytestmark = pytest.mark.slow


def start_hook(program, harness, event, **fields):
    report = {"hook_event_name": event, "session_id": "s", "cwd": str(program.directory), **fields}
    input_path = program.directory / f"{event}.json"
    input_path.write_text(json.dumps(report))
    with input_path.open() as stdin:
        return subprocess.Popen(
            [COMMAND, "hook", harness], stdin=stdin, env=program.build_environment()
        )


def get_state(program):
    (agent,) = program("status")["agents"]
    return agent["state"]


@contextmanager
def lock_ledger(program):
    with open_sqlite(Path(program.state_dir, "ledger.sqlite")) as ledger:
        ledger.execute("BEGIN IMMEDIATE")
        yield


def start_turn(program, harness):
    program("connect", harness, "--as", "@bob")
    assert start_hook(program, harness, "UserPromptSubmit").wait() == 0
    assert get_state(program) == "busy"


def test_stop_hook_waits_for_a_short_lock(program):
    start_turn(program, "claude")
    with lock_ledger(program):
        hook = start_hook(program, "claude", "Stop")
        time.sleep(3.5)
    assert hook.wait() == 0
    wait_until(lambda: get_state(program) == "idle")


@pytest.mark.parametrize(("harness", "event"), [("claude", "Stop"), ("codex", "Interrupt")])
def test_report_is_recorded_after_a_lock_that_outlasts_the_hook(program, harness, event):
    start_turn(program, harness)
    with lock_ledger(program):
        assert start_hook(program, harness, event).wait() == 0
    wait_until(lambda: get_state(program) == "idle")


def test_report_with_a_lone_surrogate_changes_the_state(program):
    start_turn(program, "claude")
    start_hook(program, "claude", "PermissionRequest", tool_input={"command": "\ud83d"}).wait()
    assert get_state(program) == "blocked"
