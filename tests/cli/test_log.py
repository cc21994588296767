import json
import signal
import subprocess

import click
import pytest

from wake_daemon.cli import mail_format
from wake_daemon.cli.log import EntryFormatter
from wake_daemon.core.mail import Mail
from wake_daemon.core.mail_log import MailLogEntry

SEND = ("send", "--as", "@alice", "--to", "@bob", "--subject")


def format_message(subject, body, sender="@alice"):
    message = Mail("MESSAGE:1", subject, "normal", None, None, sender, "@bob", body)
    lines = EntryFormatter().format_entry(MailLogEntry("MESSAGE:1", "message", None, message))
    return lines[2:]


@pytest.mark.parametrize(
    "text", ["👩‍💻 🇩🇪 ❤️", 'C:\\new "quoted"', "مرحبا \u200fשלום", "می\u200cخواهم"]
)
def test_text_is_shown_as_sent(text):
    assert list(map(click.unstyle, format_message(text, text)))[1:] == [f"  {text}", f"  | {text}"]


def test_inbox_and_read_replace_direction_override():
    mail = Mail("MESSAGE:1", "Subject", "normal", None, None, "@alice", "@bob", "\u202eexe")
    for lines in (mail_format.format_mail_table([mail]), mail_format.format_message(mail, ())):
        assert lines[-1].endswith("\ufffdexe")


def test_text_can_neither_control_terminal_nor_imitate_entry():
    text = "\x1b]0;title\a\x9b2J\r\u202eexe\n09:00:00  @boss to @bob\u2028more"
    header, *lines = format_message(text, text, sender=text)
    assert all(click.unstyle(line).isprintable() for line in (header, *lines))
    assert [line[:2] for line in lines] == ["  "] * 4


@pytest.mark.slow
def test_log_prints_conversation_and_paging_hint(program, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    assert program.run_command("log").stdout == "No mail\n"
    program("agent", "add", "@alice", "@bob")
    task_id = program(*SEND, "Fix it", "--body", "One\nTwo", "--task")["messageId"]
    program("task", "move", task_id, "Working", "--as", "@bob", "--note", "Looking")
    sent, moved = program("log")["entries"]
    assert program.run_command("log", "@bob").stdout.splitlines()[2:] == [
        f"{sent['at'][11:19]}  @alice to @bob (Task, now Working)  {task_id}",
        "  Fix it",
        "  | One",
        "  | Two",
        "",
        f"{moved['at'][11:19]}  @bob moved a Task from Submitted to Working  {task_id}",
        "  Fix it",
        "  | Looking",
    ]
    cursor = program.run_command("log", "-n", 1).stdout.splitlines()[0].split()[-1]
    assert program("log", "--before", cursor)["entries"] == [sent]
    assert program.run_command("log", "--search", "nothing").stdout == "No mail matches\n"
    assert "--follow cannot be" in program.expect_refusal("log", "--follow", "--before", cursor)


@pytest.mark.slow
def test_follow_prints_json_lines_until_interrupted(program):
    program("agent", "add", "@alice", "@bob")
    program(*SEND, "Build 1")
    process = subprocess.Popen(
        [*program.command, "log", "--follow", "--json", "--search", "build"],
        env=program.build_environment(),
        stdout=subprocess.PIPE,
    )
    program.processes.append(process)
    with process.stdout as output:
        assert json.loads(output.readline())["message"]["subject"] == "Build 1"
        program(*SEND, "Other")
        program(*SEND, "Build 2")
        assert json.loads(output.readline())["message"]["subject"] == "Build 2"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), output.read()) == (130, b"")
