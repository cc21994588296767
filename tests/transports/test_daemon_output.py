"""The daemon's standard output and standard error, when a write blocks or fails."""

import json
import os
import resource
import subprocess
import termios
from contextlib import suppress

import psutil
import pytest

import wake_daemon
from tests.support import wait_until
from tests.support.program import COMMAND

pytestmark = pytest.mark.slow


def start_daemon(program, **streams):
    daemon = subprocess.Popen([COMMAND, "run"], env=program.build_environment(), **streams)
    program.processes.append(daemon)
    return daemon


def send_message(program, recipient="@bob"):
    return program("send", "--as", "@alice", "--to", recipient, "--subject", "hi")["messageId"]


def create_full_pipe():
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    with suppress(BlockingIOError):
        while True:
            os.write(write_fd, b"\n" * 4096)
    os.set_blocking(write_fd, True)
    return read_fd, write_fd


def create_stopped_terminal():
    controller_fd, terminal_fd = os.openpty()
    termios.tcflow(terminal_fd, termios.TCOOFF)  # the effect of Ctrl-S
    return controller_fd, terminal_fd


@pytest.mark.parametrize("create_stream", [create_full_pipe, create_stopped_terminal])
def test_blocked_log_stops_neither_delivery_nor_sigterm(program, receiver, create_stream):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url)
    message_id = send_message(program)
    read_fd, write_fd = create_stream()
    with open(read_fd), open(write_fd, "w") as stderr:
        daemon = start_daemon(program, stderr=stderr)
        wait_until(lambda: receiver.source_ids == [message_id], 15)
        daemon.terminate()
        assert daemon.wait(30) == 0


async def test_blocked_log_counts_dropped_lines_and_flushes_at_exit(program, tmp_path):
    agents, round_count = [f"@agent{index}" for index in range(100)], 20
    output = tmp_path / "output"
    read_fd, write_fd = create_full_pipe()
    async with wake_daemon.connect(db=program.db, state_dir=program.state_dir) as team:
        await team.add_agents("@alice", *agents)
        for agent in agents:
            await team.subscribe(agent, stdout=True, window=0)
        with output.open("w") as stdout, open(write_fd, "w") as stderr:
            daemon = start_daemon(program, stdout=stdout, stderr=stderr)
        for index in range(1, round_count + 1):
            await team.mailbox("@alice").send("AGENT:*", "hi")
            wait_until(lambda n=index: output.read_bytes().count(b"\n") == n * len(agents), 15)
    daemon.terminate()
    with open(read_fd) as log:
        records = [json.loads(line) for line in log if line.strip()]
    events = [record["event"] for record in records]
    dropped_count = sum(each["count"] for each in records if each["event"] == "log lines dropped")
    assert dropped_count > 0
    assert events.count("wake sent") + events.count("stopped") + dropped_count == (
        round_count * len(agents) + 1
    )


@pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")
@pytest.mark.parametrize("is_restarted", [False, True])
def test_stdout_retry_after_partial_write_is_its_own_line(program, tmp_path, is_restarted):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--stdout")
    output, log = tmp_path / "output", tmp_path / "log"
    initial_size = 20_000_000  # larger than the stores, which the same limit applies to
    output.write_bytes(b"\n" * initial_size)
    with output.open("a") as stdout, log.open("a") as stderr:
        daemon = start_daemon(program, stdout=stdout, stderr=stderr)
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (initial_size + 300, limits[1]))
        message_id = send_message(program)
        wait_until(lambda: "File too large" in log.read_text())
        if is_restarted:
            daemon.terminate()
            daemon.wait(30)
            start_daemon(program, stdout=stdout, stderr=stderr)
        else:
            resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, limits)
    wait_until(lambda: "wake sent" in log.read_text())
    fragment, line = output.read_bytes()[initial_size:].splitlines()
    assert len(fragment) == 300
    assert json.loads(line)["payload"]["sourceEventIds"] == [message_id]
