"""The mail commands: accepted flag formats, and output that is truncated or fails."""

import subprocess

import pytest

from tests.support import require_linux, wait_until
from tests.support.program import COMMAND

pytestmark = pytest.mark.slow
SEND = ("send", "--as", "@alice", "--to", "@bob", "--subject")


@pytest.fixture(autouse=True)
def add_agents(program):
    program("agent", "add", "@alice", "@bob")


def run_with_full_stdout(program, *arguments):
    require_linux("/dev/full")
    with open("/dev/full", "w") as stdout:
        command = [COMMAND, *arguments]
        return subprocess.run(
            command,
            env=program.build_environment(),
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )


def test_duration_id_prefix_and_tag_list_are_accepted(program):
    sent = program(*SEND, "job", "--task", "--ttl", "10m", "--tag", "ci,C++")
    prefix = sent["messageId"].removeprefix("MESSAGE:")[:8]
    assert program("why", prefix)["id"] == sent["messageId"]
    mail = program("read", prefix, "--as", "@bob")
    assert mail["task"]["expiresAt"] > sent["sentAt"] and mail["taggedConcepts"] == ["ci", "c++"]
    assert program("inbox", "--as", "@bob")["messages"][0]["readAt"] == mail["readAt"]


def test_inbox_reports_mail_outside_the_page(program):
    ids = [program(*SEND, str(index))["messageId"] for index in range(4)]
    inbox = ("inbox", "--as", "@bob", "--unread", "--limit", "2")
    assert f"--before {ids[2]}" in program.run_command(*inbox).stdout
    for message_id in ids[2:]:
        program("read", message_id, "--as", "@bob")
    assert "skipped 2 newer messages" in program.run_command(*inbox, "--offset", "2").stdout
    page = program(*inbox, "--before", ids[2])
    assert [each["messageId"] for each in page["messages"]] == [ids[1], ids[0]]


def test_failed_output_reports_sent_id_and_leaves_mail_unread(program):
    send = run_with_full_stdout(program, *SEND, "hi")
    (mail,) = program("inbox", "--as", "@bob")["messages"]
    assert send.returncode == 1 and f"{mail['messageId']} was sent" in send.stderr
    read = run_with_full_stdout(program, "read", mail["messageId"], "--as", "@bob")
    assert read.returncode == 1 and read.stderr.count("\n") == 1
    assert program("inbox", "--as", "@bob", "--unread")["messages"] == [mail]


def test_why_hides_command_output_that_repeats_retracted_subject(program):
    command = "sh -c 'grep -o Secret >&2; exit 1'"
    program("subscribe", "@bob", "--exec", command, "--text", "--window", "0")
    program.start_daemon()
    message_id = program(*SEND, "Secret")["messageId"]
    wait_until(lambda: 'exit status 1: "Secret"' in program.run_command("why", message_id).stdout)
    program("retract", message_id, "--as", "@alice")
    for key in (message_id, "@bob"):
        output = program.run_command("why", key).stdout
        assert "exit status 1" in output and '"Secret"' not in output


def test_mail_is_printed_in_latin_1(program):
    message_id = program(*SEND, "“quoted”")["messageId"]
    environment = program.build_environment() | {"PYTHONIOENCODING": "iso-8859-1"}
    for arguments in (
        ("inbox", "--as", "@bob"),
        ("why", message_id),
        ("read", message_id, "--as", "@bob"),
    ):
        result = subprocess.run([COMMAND, *arguments], env=environment, capture_output=True)
        assert result.returncode == 0 and b"quoted" in result.stdout, result.stderr


def test_note_and_body_stay_text_in_every_view(program):
    text = "\x1b[2Jdone\nMoved:    forged"
    task = program(*SEND, "Job", "--task", "--task-group", "g", "--body", text)["messageId"]
    assert "\n  | Moved:" in program.run_command("inbox", "--as", "@bob", "--bodies").stdout
    program("task", "move", task, "Working", "--as", "@bob", "--note", "-", stdin=text)
    details = program("task", "show", task)
    assert (details["moves"][0]["note"], details["readAt"]) == (text, None)
    shown, read, trace = (
        program.run_command(*arguments).stdout
        for arguments in (("task", "show", task), ("read", task, "--as", "@alice"), ("why", task))
    )
    assert "State:    Working\nGroup:    g\n" in shown
    for output in (shown, read):
        assert "Submitted to Working by @bob\n  | \ufffd[2Jdone\n  | Moved:" in output
    assert f'" [2Jdone Moved:    forged"; see `wake-daemon task show {task}`' in trace


def test_detach_keeps_notes(program):
    task = program(*SEND, "Job", "--task")["messageId"]
    program("task", "move", task, "Working", "--as", "@bob", "--note", "Started")
    program("neo", "detach")
    assert program("task", "show", task)["moves"][0]["note"] == "Started"
