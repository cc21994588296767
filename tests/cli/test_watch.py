"""`wake-daemon watch`, with real watchers and commands."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT, wait_until
from tests.support.sqlite import open_sqlite
from wake_daemon.system import logged_command, processes

pytestmark = pytest.mark.slow

# It prints the pids of its watcher and of itself, and ends when the file `release` exists.
BLOCKING_COMMAND = ("sh", "-c", "echo $PPID $$; until [ -e release ]; do sleep 0.1; done")
FAKE_GH = """#!/bin/sh
case "$*" in
  "run watch 42 --exit-status") echo "Refreshing run status"; [ "$CONCLUSION" = success ];;
  "run view 42 --log-failed") echo "test: AssertionError";;
  "run view 42") echo "run 42: $CONCLUSION";;
  *) echo "unexpected arguments: $*" >&2; exit 2;;
esac
"""


@pytest.fixture(autouse=True)
def add_agent(program):
    program("agent", "add", "@bob")
    yield
    (program.directory / "release").touch()


def start_watch(program, *arguments, **settings):
    result = program.run_command("--json", "watch", "--as", "@bob", *arguments, **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def start_blocking_watch(program, *options):
    """Return the result of `watch`, its watcher's process and its command's process."""
    result = start_watch(program, *options, "--", *BLOCKING_COMMAND)
    pids = wait_until(Path(result["outputPath"]).read_text).split()
    return result, *(processes.identify_process(int(pid)) for pid in pids)


def wait_for_exit(*process_ids):
    wait_until(lambda: not any(map(processes.is_alive, process_ids)))


def wait_for_message(program, **settings):
    """Return the only message, once no schedule is left that could send another."""
    (message,) = wait_until(
        lambda: program("inbox", "--as", "@bob", "--bodies", **settings)["messages"]
    )
    assert program("schedule", "list", "--as", "@bob", **settings)["schedules"] == []
    return message


def run_recipe(program, heading, **variables):
    page = (ROOT / "docs" / "watches.md").read_text()
    script = re.search(rf"### {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    path = os.pathsep.join([str(program.directory), os.path.dirname(sys.executable), os.defpath])
    environment = program.build_environment() | {"PATH": path, "WAKE_DAEMON_AS": "@bob"} | variables
    subprocess.run(["sh", "-c", script], cwd=program.directory, env=environment, check=True)
    return wait_for_message(program)


def test_message_has_status_output_and_private_log(program, db):
    program("agent", "add", "@bob", db=db)
    script = 'echo "$WAKE_DAEMON_GAP $PWD $1"; sleep 2 & echo error >&2; exit 3'
    result = start_watch(program, "sh", "-c", script, "sh", os.fsdecode(b"\xff"), db=db, gap=7)
    message, log_path = wait_for_message(program, db=db), Path(result["outputPath"])
    assert message["subject"].startswith("Exit status 3: sh -c ")
    assert re.match(r"Exit status 3, after [01] s\.", message["body"])
    assert message["body"].endswith(
        f"{log_path}, which ends with:\n7 {program.directory} \ufffd\nerror"
    )
    assert [path.stat().st_mode & 0o777 for path in (log_path, log_path.parent)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("arguments", "expected_subject"),
    [
        (["no-such-program"], "Cannot start (No such file or directory): no-such-program"),
        (["make test"], "Cannot start (No such file or directory; a command line needs sh -c)"),
        (["sh", "-c", "kill -9 $$"], "Ended by signal 9: "),
        (["--timeout", "0.5", "sh", "-c", "trap '' TERM; sleep 60"], "Timed out: "),
    ],
)
def test_abnormal_end_gives_one_message(program, arguments, expected_subject):
    start_watch(program, *arguments)
    assert wait_for_message(program)["subject"].startswith(expected_subject)


def test_bad_arguments_are_refused(program):
    assert "--as is required" in program.expect_refusal("watch", "true")
    assert "@nobody" in program.expect_refusal("watch", "--as", "@nobody", "true")
    assert "COMMAND" in program.expect_refusal("watch", "--as", "@bob")
    for timeout in ("0", "8d", "soon"):
        arguments = ("watch", "--as", "@bob", "--timeout", timeout, "true")
        assert "--timeout must be" in program.expect_refusal(*arguments)


def test_long_output_keeps_both_ends(program):
    result = start_watch(program, "seq", "3000000")
    assert wait_for_message(program)["body"].endswith("\n2999999\n3000000")
    output = Path(result["outputPath"]).read_bytes()
    assert len(output) <= logged_command.MAX_LOG_BYTES
    assert output.startswith(b"1\n2\n") and output.count(logged_command.OMISSION_MARKER) == 1


def test_cancel_stops_command_without_message(program):
    result, watcher, command = start_blocking_watch(program)
    program("schedule", "cancel", result["scheduleId"], "--as", "@bob")
    wait_for_exit(watcher, command)
    assert program("inbox", "--as", "@bob")["messages"] == []


def test_terminated_watcher_stops_the_command(program):
    _, watcher, command = start_blocking_watch(program)
    os.kill(watcher.pid, signal.SIGTERM)
    assert wait_for_message(program)["subject"].startswith("Watcher stopped by SIGTERM: ")
    wait_for_exit(watcher, command)


def test_killed_watcher_wakes_the_agent(program, receiver):
    program("subscribe", "@bob", "--webhook", receiver.url)
    _, watcher, _ = start_blocking_watch(program)
    program.start_daemon()
    os.kill(watcher.pid, signal.SIGKILL)
    assert wait_for_message(program)["subject"].startswith("Watcher killed: ")
    wait_until(lambda: receiver.posts)


@pytest.mark.parametrize("is_watcher_killed", [False, True])
def test_locked_store_loses_no_result(program, is_watcher_killed):
    result, watcher, _ = start_blocking_watch(program)
    record_path = Path(result["outputPath"]).with_suffix(".json")
    with open_sqlite(program.db) as connection:
        connection.execute("BEGIN IMMEDIATE")
        (program.directory / "release").touch()
        wait_until(lambda: "Exit status" in record_path.read_text())
        if is_watcher_killed:
            os.kill(watcher.pid, signal.SIGKILL)
        else:
            time.sleep(12)  # longer than one write's own retries
    if is_watcher_killed:
        program.start_daemon()
    assert wait_for_message(program)["subject"].startswith("Exit status 0: ")


def test_deleted_files_are_created_again(program):
    result, _, command = start_blocking_watch(program)
    log_path = Path(result["outputPath"])
    shutil.rmtree(log_path.parent, ignore_errors=True)
    wait_until(log_path.with_suffix(".json").exists)
    (program.directory / "release").touch()
    message = wait_for_message(program)
    assert message["subject"].startswith("Exit status 0: ")
    assert message["body"].endswith(str(command.pid))


def test_recipe_waiting_for_tests(program):
    (program.directory / "test_sum.py").write_text("def test_sum():\n    assert 1 + 1 == 3\n")
    message = run_recipe(program, "Waiting for tests")
    assert message["subject"] == "Exit status 1: python -m pytest -q"
    assert "FAILED test_sum.py::test_sum" in message["body"]


@pytest.mark.parametrize(
    ("conclusion", "exit_status", "expected_end"),
    [("success", 0, "Output: none"), ("failure", 1, ":\ntest: AssertionError\nrun 42: failure")],
)
def test_recipe_waiting_for_a_github_run(program, conclusion, exit_status, expected_end):
    (program.directory / "gh").write_text(FAKE_GH)
    (program.directory / "gh").chmod(0o755)
    message = run_recipe(program, "Waiting for a GitHub run", RUN_ID="42", CONCLUSION=conclusion)
    assert message["subject"].startswith(f"Exit status {exit_status}: ")
    assert message["body"].endswith(expected_end)
