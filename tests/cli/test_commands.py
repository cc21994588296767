"""The console script, run as a subprocess with real receivers."""

import base64
import hmac
import json
import signal
import subprocess
import sys

import pytest
from standardwebhooks import Webhook

from tests.support import ROOT, require_program, wait_until
from wake_daemon.core.signing import build_signature_headers

SEND = "send", "--as", "@alice", "--to", "@bob", "--subject"


def test_webhook_signature_matches_neo_test_vector():
    headers = build_signature_headers(["ab" * 32], "e1", 0, b'{"eventId":"e1"}')
    assert (
        headers["X-Neo-Wake-Signature"]
        == "5cbbcb37109af0ab77339dac80a90c78e3ecf8b8eb525ee8fb65e279477f3a9f"
    )


def test_message_is_delivered_by_webhook_command_and_stdout(program, receiver, tmp_path):
    program("agent", "add", "@alice", "@bob")
    key = program("subscribe", "@bob", "--webhook", receiver.url)["signingKey"]
    program("subscribe", "@bob", "--exec", "tee '$(got); it'")
    program("subscribe", "@bob", "--stdout")
    daemon = program.start_daemon(poll=600)  # so only a file notification triggers a read
    subject = "$(touch owned) \x1b[2J é"
    message = program(*SEND, subject)["messageId"]
    output_path = tmp_path / "$(got); it"
    wait_until(
        lambda: (
            receiver.posts
            and output_path.exists()
            and output_path.read_text()
            and daemon.out.read_text()
        )
    )
    [post] = receiver.posts
    assert (
        post.headers["X-Neo-Wake-Signature"]
        == hmac.new(key.encode(), post.body, "sha256").hexdigest()
    )
    secret = "whsec_" + base64.b64encode(key.encode()).decode()
    verified_digest = Webhook(secret).verify(post.body, dict(post.headers))
    for digest in (
        verified_digest,
        json.loads(output_path.read_text()),
        json.loads(daemon.out.read_text()),
    ):
        [event] = digest["payload"]["events"]
        assert (event["sourceEventId"], event["payload"]["subject"]) == (message, subject)
        assert "\x1b" not in digest["payload"]["prompt"]
    listings = [
        program.run_command(*args).stdout for args in (["status"], ["agent", "show", "@bob"])
    ]
    assert all("webhook" in text and key not in text for text in listings)
    assert key not in daemon.log.read_text()


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_run_refuses_second_daemon_logs_setup_hint_and_exits_on_signal(program, signal_number):
    daemon = program.start_daemon()
    assert f"pid {daemon.pid}" in program.expect_refusal("run")
    daemon.send_signal(signal_number)
    assert daemon.wait(30) == 0
    lines = [json.loads(line)["event"] for line in daemon.log.read_text().splitlines()]
    assert any("agent add @alice @bob" in line for line in lines) and lines[-1] == "stopped"


@pytest.mark.slow
def test_mail_commands_cover_task_lifecycle(program):
    program("agent", "add", "@alice", "@bob")
    subscription = program("subscribe", "@alice", "--stdout")["subscriptionIds"]
    sent = program.run_command(
        *SEND, "Fix \x1b[2J", "--task", "--body", "-", stdin="It is\x07 red.\r\n"
    )
    task = sent.stdout.split()[-1]
    assert [
        mail["messageId"] for mail in program("inbox", "--as", "bob", "--unread")["messages"]
    ] == [task]
    output = program.run_command("read", task.removeprefix("MESSAGE:"), "--as", "@bob").stdout
    assert "It is\ufffd red." in output and "\x1b" not in output
    move = "task", "move", task, "Working", "--as", "@bob"
    assert "State mismatch" in program.expect_refusal(*move, "--expect", "Working")
    assert program(*move)["success"]
    [event] = program("resync", subscription["TASK_STATE_CHANGED"], "--since", 0)["events"]
    assert event["payload"]["newState"] == "Working"
    assert program("archive", task, "--as", "@bob")["status"] == "archived"
    assert program("retract", task, "--as", "@alice")["retracted"]
    assert len(program("unsubscribe", "@alice")["subscriptionIds"]) == 4
    assert program("replay", "--from", 0)["cursor"] == 0
    assert "did you mean 'status'" in program.expect_refusal("staus")


def test_demo_reports_no_lost_or_duplicate_events(program):
    result = program.run_command("demo")
    assert result.returncode == 0, result.stderr
    assert "4 signed POSTs, 3 wakes, 4 events\n   lost: 0, announced twice: 0" in result.stdout
    assert not (program.directory / "graph.sqlite").exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_demo_outside_checkout(source, tmp_path):
    def run_process(*argv):
        result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    require_program("git")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_process(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
        [package] = tmp_path.glob("dist/*.whl")
    run_process(sys.executable, "-m", "venv", "venv")
    run_process("venv/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", package)
    assert "lost: 0, announced twice: 0" in run_process("venv/bin/wake-daemon", "demo")
    assert "Usage" in run_process("venv/bin/wake-daemon", "--help")  # which imports every command


@pytest.mark.parametrize("arguments", [("inbox", "--as", "@alice"), ("status",)])
def test_command_imports_neither_the_engine_nor_its_libraries(program, arguments):
    program("agent", "add", "@alice")
    program.command = [sys.executable, "-X", "importtime", "-m", "wake_daemon"]
    lines = program.run_command(*arguments).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "wake_daemon.team" in modules
    assert not modules & {"wake_daemon.engine", "structlog", "aiohttp"}
