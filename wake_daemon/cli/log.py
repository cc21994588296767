"""The `log` command: the team's mail as one conversation."""

import asyncio
import sys
from contextlib import aclosing
from datetime import datetime
from typing import Any

import click

from wake_daemon.cli.options import pass_team
from wake_daemon.cli.output import print_result, quote_lines, strip_control_characters
from wake_daemon.core import limits, times
from wake_daemon.core.errors import Refused
from wake_daemon.core.mail_log import MailLogEntry, MailLogPage
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.team import Team

INDEXING_NOTICE_DELAY_SECONDS = 2.0
_INDEXING_NOTICE = "Indexing the mail that no daemon has indexed yet. This happens once."


@click.command("log")
@click.argument("agent", required=False, metavar="[@NAME]")
@click.argument("peer", required=False, metavar="[@PEER]")
@click.option("--search", metavar="TEXT", help="Words or their beginnings, or an id prefix.")
@click.option("--conversation", metavar="ID", help="The thread or reply chain of this message.")
@click.option("--kind", metavar="message|task|move")
@click.option("--limit", "-n", default=50, show_default=True)
@click.option("--before", metavar="ID", help="Show the entries before this one.")
@click.option("--after", metavar="ID|start", help="Show the entries after this one.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new entries.")
@pass_team
async def show_log(team: Team, follow: bool, before: str | None, **options: Any) -> None:
    """Read or search the team's mail. Marks nothing read."""
    if follow and before:
        raise Refused(f"--follow cannot be combined with --before, got {before!r:.64}; use --after")
    loop = asyncio.get_running_loop()
    notice = loop.call_later(
        INDEXING_NOTICE_DELAY_SECONDS, click.echo, _INDEXING_NOTICE, sys.stderr
    )
    page = await team.read_log(before=before, **options)  # updates the index, also for --follow
    notice.cancel()
    formatter = EntryFormatter()
    if not follow:
        print_result(page, _format_page(page, formatter, options["search"]))
        return
    async with aclosing(team.follow_log(**options)) as entries:
        async for entry in entries:
            print_result(entry, formatter.format_entry(entry))


class EntryFormatter:
    """Only our own text starts in the first column, so a sender's text cannot pass for it."""

    def __init__(self) -> None:
        self._last_date: str | None = None

    def format_entry(self, entry: MailLogEntry) -> list[str]:
        date, time = _format_time(entry.at)
        lines = [] if self._last_date is None else [""]
        if date != self._last_date:
            lines += [click.style(date, underline=True), ""]
        self._last_date = date
        sender = click.style(_format_name(entry.sender), fg="cyan")
        subject = " ".join(strip_control_characters(entry.message.subject or "").splitlines())
        if move := entry.move:
            action = f"moved a Task from {move.previous_state} to {move.new_state}"
            text, subject = move.note, click.style(subject, dim=True)
        else:
            action = f"to {click.style(_format_name(entry.recipient), fg='cyan')}"
            action += _format_flags(entry)
            text, subject = entry.message.body, click.style(subject, bold=True)
        message_id = click.style(_format_name(entry.message.message_id), dim=True)
        lines += [f"{time}  {sender} {action}  {message_id}", f"  {subject}"]
        return lines + quote_lines(text)


def _format_page(page: MailLogPage, formatter: EntryFormatter, search: str | None) -> list[str]:
    lines = [line for entry in page.entries for line in formatter.format_entry(entry)]
    if page.next_before:
        lines = [f"For older entries, add --before {_format_name(page.next_before)}", "", *lines]
    elif page.more:
        lines += ["", f"For newer entries, use --after {_format_name(page.next_after)}"]
    return lines or ["No mail matches" if search else "No mail"]


def _format_flags(entry: MailLogEntry) -> str:
    message = entry.message
    flags = [
        f"Task, now {message.task.get('state')}" if message.task else "",
        "" if message.priority == "normal" else message.priority,
        "reply" if message.in_reply_to else "",
        "quiet" if message.wake_suppressed else "",
    ]
    return f" ({_format_name(', '.join(filter(None, flags)))})" if any(flags) else ""


def _format_time(iso_time: str | None) -> tuple[str, str]:
    """Return the local date and time. Another writer may have stored none."""
    seconds = times.parse_iso(iso_time)
    if seconds is None or not 0 <= seconds < times.MAX_EPOCH_SECONDS:
        return "Unknown date", "--:--:--"
    local_time = datetime.fromtimestamp(seconds).astimezone()
    return local_time.strftime("%A %Y-%m-%d (%Z)"), local_time.strftime("%H:%M:%S")


def _format_name(name: str | None) -> str:
    return sanitize_line(name or "unknown", limits.MAX_NAME_LENGTH)
