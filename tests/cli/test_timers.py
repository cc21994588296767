"""The timer commands, and the recipes for timers and idempotent sends as the docs print them."""

import json
import os
import re
import subprocess
from datetime import datetime
from pathlib import Path

import pytest

from tests.support import ROOT, require_program, wait_until
from tests.support.program import COMMAND
from tests.support.testbed import DaemonFixture
from wake_daemon.core.times import parse_iso
from wake_daemon.http import address

pytestmark = pytest.mark.slow


def run_recipe(program, page_name, heading, **variables):
    section = (ROOT / "docs" / page_name).read_text().partition(f"## {heading}\n")[2]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
    environment = program.build_environment() | variables | {"PATH": path}
    return subprocess.check_output(["sh", "-ec", script], env=environment, text=True)


def test_timer_survives_a_killed_daemon_and_shows_until_it_runs(program, receiver):
    program("agent", "add", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url)
    send = "send", "--as", "@bob", "--to", "@me", "--subject"
    daemon = program.start_daemon()
    recurring = program(*send, "Hourly", "--interval", "1h", "--timezone", "Asia/Tokyo")
    daemon.kill()
    daemon.wait()
    program(*send, "Soon", "--delay", "0.1")
    listing = program.run_command("schedule", "list").stdout
    assert re.search(r"\+09:00 Asia/Tokyo +every 1h +Hourly", listing)
    assert "Pending 2 timers, 0 watches" in program.run_command("status").stdout
    assert "overdue" in program.run_command("why", "@bob").stdout.splitlines()[-1]

    program.start_daemon()
    wait_until(lambda: receiver.posts)
    program("schedule", "cancel", recurring["scheduleId"][:17], "--as", "@bob")
    assert program("schedule", "list", "--as", "@bob") == {"schedules": []}
    (message,) = program("inbox", "--as", "@bob")["messages"]
    assert (message["subject"], receiver.source_ids) == ("Soon", [message["messageId"]])
    assert "exactly one of" in program.expect_refusal(*send, "Hi", "--delay", 1, "--at", "09:00")
    keyed = *send, "Hi", "--idempotency-key", "key"
    assert program(*keyed) == program(*keyed)


async def test_morning_task_recipe(program):
    async with DaemonFixture(program.db, program.state_dir) as testbed:
        await testbed.team.add_agents("@alice", "@bob")
        await testbed.subscribe_webhook("@bob", window=0)
        run_recipe(program, "timers.md", "A morning Task", TZ="America/New_York")
        run_times = []
        for _ in range(6):
            (timer,) = await testbed.team.list_schedules()
            run_times.append(datetime.fromisoformat(timer.next_run_at))
            testbed.clock.wall_time = run_times[-1].timestamp()
            await testbed.advance_time(1)
            task = (await testbed.bob.inbox())[0]
            assert parse_iso(task.task["expiresAt"]) == run_times[-1].timestamp() + 8 * 3600
            assert task.message_id in testbed.list_delivered_ids("@bob")
        assert timer.timezone == "America/New_York"
        assert {(at.hour, at.weekday()) for at in run_times} == {(9, day) for day in range(5)}


def test_ci_job_recipe(program, receiver):
    require_program("curl")
    program("agent", "add", "@ci", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url)
    token = program("token", "create", "@ci")["token"]
    program.start_daemon("--listen", "127.0.0.1:0")
    variables = {"WAKE_URL": address.read_url(program.state_dir), "WAKE_TOKEN": token}
    outputs = [
        run_recipe(program, "idempotency.md", "Posting from a CI job", RUN_ID=run_id, **variables)
        for run_id in ("1", "1", "2")
    ]
    first_id, repeated_id, second_id = (json.loads(output)["messageId"] for output in outputs)
    assert first_id == repeated_id
    wait_until(lambda: second_id in receiver.source_ids)
    assert receiver.source_ids == [first_id, second_id]
