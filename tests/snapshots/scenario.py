"""Exercises every public interface in the working directory, and writes `snapshots.json` there.

It runs as its own process, because forking pytest would copy its threads and connections.
"""

import asyncio
import gc
import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp  # noqa: F401  (imported once for all forked daemons)
import click

from tests.snapshots import http_interfaces
from tests.snapshots.commands import CommandRunner, describe_parameters, fork_command
from tests.snapshots.http_interfaces import HttpClient
from tests.snapshots.python_api import describe_python_api
from tests.snapshots.shapes import ShapeRecorder
from tests.support.postgres import find_free_port
from tests.support.receiver import Receiver

HARNESSES = ("claude", "codex", "gemini", "opencode")
COMMANDS_WITHOUT_JSON = {"completion", "demo", "mcp", "run"}
POSTGRES_COMMANDS = {"migrate"}  # test_public_names.py has a separate test
TASK_NAMES_PATH = Path("task_names.json")


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.05)
    return result


def write_task_names(*_):
    """Signal handler for the daemon, which gives each loop's asyncio task the loop's name."""
    names = sorted(
        task.get_name() for task in asyncio.all_tasks() if task.get_name().isidentifier()
    )
    Path("task_names.tmp").write_text(json.dumps(names))
    Path("task_names.tmp").rename(TASK_NAMES_PATH)


@contextmanager
def run_daemon(client):
    def is_ready():
        try:
            return client.get_json("/readyz")
        except OSError:
            return False

    signal.signal(signal.SIGUSR1, write_task_names)
    pid = fork_command(["run", "--listen", client.base_url.removeprefix("http://")], sys.stderr)
    try:
        wait_until(is_ready)
        yield pid
    finally:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)


def describe_connect_files(run_command):
    files = {}
    for harness in HARNESSES:
        directory = Path(harness)
        directory.mkdir()
        run_command(f"connect {harness} --as @{harness} --folder {harness}")
        for path in filter(Path.is_file, directory.rglob("*")):
            text = path.read_text().replace(sys.executable, "<python>")
            files[str(path)] = text.replace(os.getcwd(), "<root>").split("\n")
        run_command(f"disconnect --as @{harness}")
    return files


def run_mail_commands(run_command):
    """Queue events of each kind, and return the id of a Task that is assigned to @alice."""

    def send_message(options):
        return run_command(f"send --subject Subject --body Body {options}")["messageId"]

    first_id = send_message("--as @alice --to @bob")
    task_id = send_message(
        f"--as @bob --to @alice --task --ttl 1h --reply-to {first_id} --thread t --tag tag"
    )
    moved_id = send_message("--as @alice --to @bob --task --priority high --task-group g")
    run_command(f"task move {moved_id} Working --as @bob --note Note")
    run_command(f"task show {moved_id}")
    run_command(f"read {moved_id} --as @alice")
    run_command(f"task move {moved_id} Completed --expect Submitted --as @bob", exit_codes=(1,))
    assigned_id = send_message("--as @bob --to @bob --task")
    copy_id = run_command(f"task assign {assigned_id} --as @bob --to @alice --note Note")["taskId"]
    run_command(f"task show {assigned_id}")
    run_command(f"task show {copy_id}")
    run_command("grant CAN_READ_INBOX_OF --as @bob --to @alice")
    run_command("grant CAN_READ_INBOX_OF --as @alice --to @bob")
    send_message("--as @bob --to AGENT:*")
    send_message("--as @bob --to human:dana")
    archived_id = send_message(f"--as @bob --to @alice --reply-to {first_id} --tag tag --thread t")
    run_command(f"archive {archived_id} --as @alice")
    run_command(f"read {archived_id} --as @alice")
    run_command(f"read {task_id} --as @bob")
    run_command(f"retract {send_message('--as @bob --to @alice')} --as @bob")
    run_command("inbox --as @alice --box all --archived")
    run_command("inbox --as @alice --box all --limit 1 --offset 1")
    run_command("inbox --as @alice --bodies")
    run_command("log")
    run_command("log @alice --search subject --limit 1")
    run_command("agent add @bob --role reviewer")
    run_command("task claim --as @carol")
    send_message("--as @alice --to role:reviewer --task --priority high")
    claimed_id = run_command("task claim --as @bob --lease 1h")["taskId"]
    run_command(f"task renew {claimed_id} --as @bob")
    run_command(f"task show {claimed_id}")
    run_command("agent add @carol --role reviewer")
    run_command("agent remove @carol --role reviewer")
    run_command("task list")
    run_command("task expire")
    for timing in ("--interval 1h", "--cron '0 0 1 1 *'", "--delay 1h --idempotency-key key"):
        timer = run_command(f"send --as @alice --to @carol --subject Subject {timing}")
    run_command("schedule list")
    run_command(f"schedule cancel {timer['scheduleId']} --as @alice")
    return task_id


def run_maintenance_commands(run_command, dead_wake_ids):
    for command_line in (
        f"dead retry {dead_wake_ids[0]}",
        "dead dismiss --all",
        "revoke CAN_READ_INBOX_OF --as @bob --to @alice",
        "rotate-key @alice --overlap 1h",
        "unsubscribe @busy",
        "resume",
        "token revoke @alice",
        "replay --from 1",
        "compact",
        "backup backup",
        "restore backup",
        "rebind",
        "service install",
        "neo attach",
        "neo detach",
        "watch --as @alice -- true",
    ):
        run_command(command_line)


def describe_webhook(post):
    recorder = ShapeRecorder()
    recorder.record_value("body", post.json)
    constant_headers = ("Content-Type", "User-Agent", "X-Neo-Wake-Schema-Version")
    return recorder.get_shapes() | {
        "header_names": sorted(post.headers),
        "header_values": {name: post.headers[name] for name in constant_headers},
        "event_types": sorted(
            {event["eventType"] for event in [post.json, *post.json["payload"]["events"]]}
        ),
    }


def collect_snapshots(accepting_receiver, failing_receiver, rejecting_receiver):
    runner = CommandRunner()
    run_command = runner.run_command
    gc.freeze()  # a collection in a child would copy every page
    snapshots = {"connect_files": describe_connect_files(run_command)}
    run_command("agent add @alice @bob --family claude")
    run_command("agent add @busy @carol @dead1 @dead2 @paused @retrying")
    subscribed = run_command(f"subscribe @alice --webhook {accepting_receiver.url}")
    run_command(f"subscribe @retrying --webhook {failing_receiver.url}")
    run_command(f"subscribe @dead1 --webhook {rejecting_receiver.url}")
    run_command(f"subscribe @dead2 --webhook {rejecting_receiver.url}")
    run_command("subscribe @bob --stdout --window 5m --filter priority=high")
    run_command("subscribe @paused --stdout")
    run_command("subscribe @paused --stdout --window default")  # an existing route
    run_command("subscribe @busy --stdout --trigger SENT_TO_ME")
    run_command("pause @paused")
    run_command("agent report @busy busy")
    task_id = run_mail_commands(run_command)
    base_url = f"http://127.0.0.1:{find_free_port()}"
    operator = HttpClient(base_url, run_command("token create --operator")["token"])
    agent = HttpClient(base_url, run_command("token create @alice")["token"])

    def is_settled():
        status = operator.get_json("/v1/status")
        routes = [route for each in status["agents"] for route in each["routes"]]
        is_retrying = any("503" in (route.get("reason") or "") for route in routes)
        is_sending = any(route.get("sending") for route in routes)
        return status["dead"] == 2 and status["wakes"] and is_retrying and not is_sending

    with run_daemon(operator):
        wait_until(is_settled)
        metrics = http_interfaces.describe_metrics(operator)
    with run_daemon(operator) as pid:  # alerts are evaluated at startup, then only every 5 s
        wait_until(lambda: operator.get_json("/v1/status")["alerts"])
        os.kill(pid, signal.SIGUSR1)
        wait_until(TASK_NAMES_PATH.exists)
        snapshots["loop_names"] = json.loads(TASK_NAMES_PATH.read_text())
        alerts_metric = http_interfaces.describe_metrics(operator)["wake_alerts"]
        snapshots["metrics"] = metrics | {"wake_alerts": alerts_metric}
        snapshots["openapi"] = http_interfaces.describe_openapi(operator)
        snapshots["webhook"] = describe_webhook(accepting_receiver.posts[0])
        dead_wake_ids = [wake["eventId"] for wake in run_command("dead list")["dead"]]
        for key in (task_id, dead_wake_ids[0], "@retrying", "@paused", "@carol"):
            run_command(f"why {key}")
        run_command(f"resync {subscribed['subscriptionIds']['SENT_TO_ME']}")
        for command_line in ("status", "idle", "agent list", "dashboard", "token list"):
            run_command(command_line)
        run_command("agent show @alice")
        run_command("agent show @bob")
        run_command("doctor", exit_codes=(0, 1))
        snapshots["mcp"] = http_interfaces.describe_mcp(agent, task_id)
    run_command("status")
    snapshots["python_api"] = asyncio.run(describe_python_api())
    run_maintenance_commands(run_command, dead_wake_ids)
    run_command("send --as @alice --to @busy --subject Assigned --task")
    run_command("send --as @busy --to @alice --subject Sent --task")
    run_command("agent remove @busy")
    run_command("stop")
    snapshots["command_json"] = runner.get_shapes()
    snapshots["command_flags"] = {
        f"wake-daemon {path}".strip(): describe_parameters(command)
        for path, command in runner.commands.items()
    }
    leaves = {path for path, each in runner.commands.items() if not isinstance(each, click.Group)}
    omitted = leaves - snapshots["command_json"].keys() - COMMANDS_WITHOUT_JSON - POSTGRES_COMMANDS
    assert not omitted, f"the scenario must run every command, and omits {sorted(omitted)}"
    return snapshots


def main():
    os.environ["WAKE_DAEMON_DB"] = os.path.abspath("graph.sqlite")
    os.environ["WAKE_DAEMON_STATE_DIR"] = os.path.abspath("state")
    with Receiver() as accepting, Receiver() as failing, Receiver() as rejecting:
        failing.responses += [(503, {"Retry-After": "3600"})] * 10
        rejecting.responses += [400] * 10
        snapshots = collect_snapshots(accepting, failing, rejecting)
    Path("snapshots.json").write_text(json.dumps(snapshots))


if __name__ == "__main__":
    main()
