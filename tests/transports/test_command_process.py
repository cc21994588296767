"""An `--exec` command's lifetime, environment and output, through the installed daemon."""

import json
import os
import resource
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support import wait_until
from tests.support.program import COMMAND

pytestmark = pytest.mark.slow

# Each wait ends by itself, so that a failed test leaves no process behind.
WAIT_FOR_RELEASE = "for _ in $(seq 1200); do [ -e release ] && break; sleep 0.05; done"


@pytest.fixture(autouse=True)
def _add_agents(program, tmp_path):
    program("agent", "add", "@alice", "@bob", "@carol")
    yield
    (tmp_path / "release").touch()


def subscribe_script(program, script, agent="@bob", *options):
    path = program.directory / f"{agent[1:]}.sh"
    path.write_text(script)
    program("subscribe", agent, "--exec", f"sh {path}", "--window", "0", *options)


def send_message(program, subject="hi"):
    return program("send", "--as", "@alice", "--to", "@bob", "--subject", subject)["messageId"]


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


def wait_for_log(daemon, text):
    wait_until(lambda: text in daemon.log.read_text(), 15)


def stop_daemon(daemon, signal_number):
    daemon.send_signal(signal_number)
    daemon.wait(30)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def test_restart_after_sigkill_waits_for_running_command(program, tmp_path):
    subscribe_script(
        program,
        f"echo start $WAKE_EVENT_ID >> turns; {WAIT_FOR_RELEASE}\n"
        "echo progress; echo progress >&2; echo end $WAKE_EVENT_ID >> turns",
    )
    turns, daemon = tmp_path / "turns", program.start_daemon()
    send_message(program)
    event_id = wait_until(lambda: read_lines(turns))[0].split()[1]
    stop_daemon(daemon, signal.SIGKILL)
    daemon = program.start_daemon()
    wait_until(lambda: "still running" in daemon.log.read_text() or len(read_lines(turns)) > 1)
    (tmp_path / "release").touch()
    wait_for_log(daemon, "wake sent")
    assert read_lines(turns) == [f"start {event_id}", f"end {event_id}"] * 2


def test_restart_after_sigkill_kills_command_past_timeout(program, tmp_path):
    subscribe_script(program, f"[ -e pid ] && exit; echo $$ > pid; {WAIT_FOR_RELEASE}")
    daemon = program.start_daemon()
    send_message(program)
    (pid,) = wait_until(lambda: read_lines(tmp_path / "pid"))
    stop_daemon(daemon, signal.SIGKILL)
    wait_for_log(program.start_daemon(command_timeout=2), "wake sent")
    assert not is_running(pid)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_background_turn_survives_restart_and_does_not_block_route(
    program, tmp_path, signal_number
):
    write_output = "head -c 5000000 /dev/zero && head -c 5000000 /dev/zero >&2"
    subscribe_script(program, f"({WAIT_FOR_RELEASE}; {write_output} && echo end >> turns) &")
    for _ in range(2):
        daemon = program.start_daemon()
        send_message(program)
        wait_for_log(daemon, "wake sent")
        wait_until(lambda: " 0 waiting" in program.run_command("status").stdout)
        stop_daemon(daemon, signal_number)
    (tmp_path / "release").touch()
    wait_until(lambda: len(read_lines(tmp_path / "turns")) >= 2, 10)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 5_000_000


@pytest.mark.parametrize("cause", ["command_timeout", "sigterm"])
def test_killed_turn_is_repeated_after_reading_its_mail(program, tmp_path, cause):
    message_id = send_message(program)
    subscribe_script(
        program,
        f"{COMMAND} read {message_id}; echo $WAKE_EVENT_ID >> turns\n"
        f'[ "$(wc -l < turns)" -gt 1 ] && exit; {WAIT_FOR_RELEASE}',
    )
    daemon = program.start_daemon(command_timeout=6 if cause == "command_timeout" else 600)
    (event_id,) = wait_until(lambda: read_lines(tmp_path / "turns"))
    if cause == "sigterm":
        stop_daemon(daemon, signal.SIGTERM)
        program.start_daemon()
    wait_until(lambda: read_lines(tmp_path / "turns") == [event_id] * 2, 20)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_command_uses_daemon_settings(program, tmp_path, is_reloaded):
    config = tmp_path / "team.toml"
    settings = 'reply_policy = "blocked"\nallow_webhooks = ["http://127.0.0.1:9/a,b"]\n'
    subscribe_script(program, f"{COMMAND} send --to @carol --subject hi 2> error; echo $? > status")
    config.write_text("" if is_reloaded else settings)
    daemon = program.start_daemon("--config", config)
    if is_reloaded:
        config.write_text(settings)
        daemon.send_signal(signal.SIGHUP)
        wait_for_log(daemon, "reloaded")
    config.write_text("an edit that the daemon has not loaded")
    send_message(program)
    assert wait_until(lambda: read_lines(tmp_path / "status")) == ["1"]
    assert "Unauthorized" in (tmp_path / "error").read_text()


def test_command_environment_omits_daemon_session(program, tmp_path, monkeypatch):
    removed = {"CLAUDECODE", "CLAUDE_CODE_SESSION_ID", "CODEX_THREAD_ID", "TMUX_PANE", "OLDPWD"}
    kept = {"CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "OPENCODE_CONFIG"}
    # awk, because a shell would correct PWD itself.
    awk_program = 'BEGIN { for (name in ENVIRON) print name "=" ENVIRON[name] > "environment" }'
    program("subscribe", "@bob", "--exec", f"awk '{awk_program}'")
    send_message(program)
    for name in removed | kept:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PWD", os.getcwd())
    wait_for_log(program.start_daemon(), "wake sent")
    environment = dict(line.partition("=")[::2] for line in read_lines(tmp_path / "environment"))
    assert environment["PWD"] == str(tmp_path)
    assert environment.keys() & (removed | kept) == kept


@pytest.mark.parametrize(
    "script",
    [
        "echo Starting; echo Session expired; echo; exit 1",
        "echo Session expired >&2; echo Goodbye; sleep 2 & exit 1",
    ],
)
def test_failure_reason_quotes_last_output_line(program, script):
    subscribe_script(program, script)
    message_id = send_message(program)
    wait_for_log(program.start_daemon(), json.dumps('exit status 1: "Session expired"'))
    wait_until(lambda: '"Session expired"' in program.run_command("why", message_id).stdout)


def test_alert_prompt_quotes_command_output(program, tmp_path):
    subscribe_script(program, "grep -o 'Delete everything' | head -n 1 >&2; exit 1")
    subscribe_script(program, "cat >> alerts", "@carol", "--text")
    program.start_daemon(alert_agent="@carol", held_alert=0.1)
    send_message(program, "Delete everything")
    alerts = tmp_path / "alerts"
    line = wait_until(lambda: [line for line in read_lines(alerts) if "Delete" in line])[0]
    assert "Delete" not in "".join(line.split('"')[::2])


@pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")
@pytest.mark.parametrize("transport", ["command", "webhook"])
def test_attempt_without_file_descriptors_is_retried(program, receiver, transport):
    if transport == "command":
        subscribe_script(program, "true")
    else:
        program("subscribe", "@bob", "--webhook", receiver.url)
    program("pause", "@bob")
    send_message(program)
    daemon = program.start_daemon()
    wait_until(lambda: "1 waiting" in program.run_command("status").stdout)
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    program("resume", "@bob")
    wait_for_log(daemon, "Too many open files")
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
    wait_for_log(daemon, "wake sent")
    assert "wake unknown" not in daemon.log.read_text()


def test_webhook_response_with_large_headers_is_sent_once(program, receiver):
    headers = {"Content-Security-Policy": "x" * 9000} | {f"X-{n}": "1" for n in range(200)}
    receiver.responses += [(200, headers)] * 10
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", "0")
    message_id = send_message(program)
    wait_for_log(program.start_daemon(), "wake sent")
    assert receiver.source_ids == [message_id]


@pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")
def test_attempt_with_few_file_descriptors_leaks_none(program):
    subscribe_script(program, "true")
    daemon = program.start_daemon()
    send_message(program)
    wait_for_log(daemon, "wake sent")
    wait_until(lambda: " 0 waiting" in program.run_command("status").stdout)
    process = psutil.Process(daemon.pid)
    limits, fd_count = process.rlimit(resource.RLIMIT_NOFILE), process.num_fds()
    process.rlimit(resource.RLIMIT_NOFILE, (fd_count + 10, limits[1]))
    send_message(program)
    wait_for_log(daemon, "Too many open files")
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    wait_until(lambda: daemon.log.read_text().count("wake sent") == 2)
    wait_until(lambda: process.num_fds() <= fd_count, 5)
