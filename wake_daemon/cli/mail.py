"""The commands that send, list, read, archive and retract mail."""

from typing import Any

import click
import msgspec

from wake_daemon.cli.mail_format import format_mail_table, format_message
from wake_daemon.cli.options import (
    agent_option,
    message_argument,
    pass_team,
    read_text_option,
)
from wake_daemon.cli.output import (
    format_count,
    print_or_raise,
    print_result,
)
from wake_daemon.core import arguments
from wake_daemon.core.errors import Refused
from wake_daemon.core.mail import Mail, MailList, MarkResult
from wake_daemon.core.timers import Timing
from wake_daemon.team import Team

tag_option = click.option(
    "--tag",
    "tags",
    multiple=True,
    metavar="TAG",
    callback=lambda _context, _option, values: arguments.split_list(",".join(values)),
    help="Repeat it, or separate tags with commas.",
)


@click.command("send")
@agent_option
@click.option("--to", required=True, metavar="@NAME", help="Or role:NAME, or 'AGENT:*' for all.")
@click.option("--subject", required=True, metavar="TEXT")
@click.option("--body", default="", metavar="TEXT", help="Or - to read standard input.")
@click.option("--priority", default="normal", metavar="low|normal|high")
@click.option("--task", is_flag=True, help="Make it a Task, in the state Submitted.")
@click.option("--ttl", metavar="DURATION", help="Expire the Task after this long: 90s, 10m, 2h.")
@click.option("--task-group", metavar="NAME", help="Be woken once, when these Tasks have ended.")
@click.option("--reply-to", metavar="ID")
@click.option("--thread", metavar="ID")
@tag_option
@click.option("--quiet", is_flag=True, help="Wake nobody.")
@click.option("--idempotency-key", metavar="KEY", help="A repeat with this key sends nothing.")
@click.option("--delay", metavar="DURATION", help="Send it after this long.")
@click.option("--at", metavar="TIME", help="Send it at 09:00, or at 2030-01-02T09:00.")
@click.option("--interval", metavar="DURATION", help="Send it repeatedly, this far apart.")
@click.option("--cron", metavar="EXPRESSION", help="Send it repeatedly, such as '0 9 * * 1-5'.")
@click.option("--timezone", metavar="NAME", help="For --at and --cron, if not the local one.")
@pass_team
async def send_message(team: Team, agent: str, body: str, **options: Any) -> None:
    """Send a message or a Task, now or by a timer."""
    timing = {name: options.pop(name) for name in Timing.__struct_fields__}
    if any(value is not None for value in timing.values()):
        timer = await team.mailbox(agent).schedule_message(
            body=read_text_option(body), **timing, **options
        )
        text = f"Scheduled {timer.schedule_id} for {timer.describe_next_run()}"
        print_or_raise(timer, text, f"{timer.schedule_id} was set, so do not set it again")
        return
    sent = await team.mailbox(agent).send(body=read_text_option(body), **options)
    warning = f"\nWarning: {sent.warning}" if sent.warning else ""
    print_or_raise(
        sent,
        f"Sent {sent.message_id}{warning}",
        f"{sent.message_id} was sent, so do not send it again",
    )


@click.command("inbox")
@agent_option
@click.option("--status", default="all", metavar="all|unread|read")
@click.option("--unread", is_flag=True, help="Short for --status unread.")
@click.option("--box", default="inbox", metavar="inbox|outbox|all")
@click.option("--from", "sender", metavar="@NAME")
@click.option("--of", metavar="@NAME", help="Another agent's, with its CAN_READ_INBOX_OF.")
@click.option("--thread", metavar="ID")
@tag_option
@click.option("--archived", is_flag=True, help="Include archived mail.")
@click.option("--limit", default=50, show_default=True)
@click.option("--offset", default=0)
@click.option("--before", metavar="ID", help="Continue the list after this message.")
@click.option("--bodies", "include_bodies", is_flag=True, help="Show bodies. Marks nothing read.")
@pass_team
async def list_mail(team: Team, agent: str, status: str, unread: bool, **options: Any) -> None:
    """List an agent's mail, newest first."""
    if unread and status.lower() == "read":
        raise Refused("--unread means --status unread, and cannot be combined with --status read")
    messages = await team.mailbox(agent).inbox(status="unread" if unread else status, **options)
    print_result(messages.to_page(), _format_page(messages))


def _format_page(messages: MailList) -> list[str]:
    lines = format_mail_table(messages) if messages else []
    if messages.skipped:
        lines.append(
            "More mail remains: --offset skipped"
            f" {format_count(messages.skipped, 'newer message')}."
            " Omit --offset to list from the newest, and page with --before ID."
        )
    if messages.more:
        lines.append(f"There is more mail. For the next page, use --before {messages.next_before}")
    return lines or ["No mail"]


@click.command("read")
@message_argument
@agent_option
@pass_team
async def read_message(team: Team, message: str, agent: str) -> None:
    """Show a message and mark it read."""
    await team.mailbox(agent).read_message(message, _print_message)


def _print_message(mail: Mail, marked: MarkResult | None) -> None:
    result = msgspec.to_builtins(mail) | msgspec.to_builtins(marked or {})
    lines = format_message(mail, mail.notes or ())
    print_or_raise(result, lines, f"{mail.message_id} was not marked read")


@click.command("archive")
@message_argument
@agent_option
@pass_team
async def archive_message(team: Team, message: str, agent: str) -> None:
    """Remove a message from the inbox."""
    result = await team.mailbox(agent).archive(message)
    print_result(result, f"Archived {result.message_id}")


@click.command("retract")
@message_argument
@agent_option
@pass_team
async def retract_message(team: Team, message: str, agent: str) -> None:
    """Retract a message that you sent. An open Task is canceled."""
    result = await team.mailbox(agent).retract(message)
    print_result(result, f"Retracted {result.message_id}")
