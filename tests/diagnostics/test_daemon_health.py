"""`status --check`, `why` and `doctor` report a daemon that runs but cannot deliver."""

import json
import resource
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import only_sqlite, wait_until
from tests.support.sqlite import open_sqlite
from tests.support.testbed import DaemonFixture

needs_prlimit = pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux only")


def start_daemon(program, receiver):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", "0")
    daemon = program.start_daemon()
    wait_for_check(program, exit_status=0)
    return daemon


def send_message(program):
    return program("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")["messageId"]


def wait_for_check(program, exit_status):
    """Return the output of the first `status --check` that exits with `exit_status`."""

    def run_check():
        result = program.run_command("status", "--check")
        return result.stdout if result.returncode == exit_status else None

    return wait_until(run_check, 40)


@pytest.mark.slow
def test_check_fails_while_daemon_is_stopped(program, receiver, db):
    program.db = db
    daemon = start_daemon(program, receiver)
    daemon.send_signal(signal.SIGSTOP)
    message_id = send_message(program)
    output = wait_for_check(program, exit_status=1)
    assert "unhealthy" in output.splitlines()[0]
    assert "not responding" in output
    assert "not responding" in program.run_command("why", message_id).stdout
    doctor = program.run_command("doctor")
    assert doctor.returncode == 1 and "not responding" in doctor.stdout
    daemon.send_signal(signal.SIGCONT)
    wait_for_check(program, exit_status=0)
    wait_until(lambda: receiver.source_ids == [message_id])


@pytest.mark.slow
def test_check_fails_while_idle_ledger_is_locked(program, receiver):
    start_daemon(program, receiver)
    with open_sqlite(Path(program.state_dir, "ledger.sqlite")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert "ledger.sqlite is locked" in wait_for_check(program, exit_status=1)
        message_id = send_message(program)
    wait_for_check(program, exit_status=0)
    wait_until(lambda: receiver.source_ids == [message_id])


@pytest.mark.slow
@needs_prlimit
def test_check_fails_while_ledger_cannot_grow(program, receiver):
    process = psutil.Process(start_daemon(program, receiver).pid)
    original_limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (4096, original_limits[1]))
    message_id = send_message(program)
    assert "disk" in wait_for_check(program, exit_status=1)
    process.rlimit(resource.RLIMIT_FSIZE, original_limits)
    wait_for_check(program, exit_status=0)
    wait_until(lambda: receiver.source_ids == [message_id])


@only_sqlite
@pytest.mark.parametrize("setting", ["alert_agent", "coordinator", "team"])
async def test_status_names_unknown_agent_in_settings(db, tmp_path, setting):
    async with DaemonFixture(db, tmp_path / "state", **{setting: "@alcie"}) as testbed:
        await testbed.team.add_agents("@alice")
        await testbed.run_until_idle()
        [alert] = (await testbed.team.status()).alerts
        assert setting in alert.text and "'@alcie'" in alert.text and "'@alice'" in alert.text
        await testbed.team.add_agents("@alcie")
        assert not (await testbed.team.status()).alerts


@pytest.mark.slow
def test_status_names_unknown_agent_in_settings_of_running_daemon(program):
    program("agent", "add", "@alice")
    program.start_daemon(alert_agent="@alcie")
    wait_until(lambda: "@alcie" in json.dumps(program("status")["alerts"]))
