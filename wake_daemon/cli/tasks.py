"""The `task` commands."""

import click

from wake_daemon.cli.mail_format import format_mail_table, format_message
from wake_daemon.cli.options import (
    agent_option,
    get_shared_option,
    message_argument,
    pass_team,
    read_text_option,
)
from wake_daemon.cli.output import (
    format_count,
    print_or_raise,
    print_result,
)
from wake_daemon.core.errors import Refused
from wake_daemon.team import Team


@click.group("task")
def task_group() -> None:
    """Claim, move, assign, show, list and expire Tasks."""


@task_group.command("move")
@message_argument
@click.argument("state")
@agent_option
@click.option("--expect", metavar="STATE", help="Refuse unless the Task is in this state.")
@click.option(
    "--note", default="", metavar="TEXT", help="A result or a question, or - for standard input."
)
@pass_team
async def move_task(
    team: Team, message: str, state: str, agent: str, expect: str | None, note: str
) -> None:
    """Move a Task. Moving a broadcast or a role's Task to Working claims it."""
    moved = await team.mailbox(agent).move(
        message, state, expect=expect, note=read_text_option(note)
    )
    if moved.success or get_shared_option("json"):
        print_result(moved, f"Moved to {moved.task['state']}")
    if not moved.success:
        raise Refused(moved.reason)


@task_group.command("claim")
@agent_option
@click.option("--lease", metavar="DURATION", help="Requeue it unless it is renewed in this time.")
@pass_team
async def claim_task(team: Team, agent: str, lease: str | None) -> None:
    """Take the most urgent, then the oldest, Submitted Task that you may claim, and show it."""
    claimed = await team.mailbox(agent).claim_task(lease=lease)
    if not (mail := claimed.message):
        print_result(claimed, "No Task to claim")
        return
    fields = {"Claimed": claimed.task_id, "Renew by": claimed.lease_expires_at}
    lines = format_message(mail, mail.notes or (), **fields)
    print_or_raise(claimed, lines, f"{claimed.task_id} was claimed")


@task_group.command("renew")
@message_argument
@agent_option
@pass_team
async def renew_lease(team: Team, message: str, agent: str) -> None:
    """Restart the lease of a Task that you have claimed."""
    renewed = await team.mailbox(agent).renew_lease(message)
    print_result(renewed, f"Renewed until {renewed.lease_expires_at}")


@task_group.command("assign")
@message_argument
@agent_option
@click.option("--to", required=True, metavar="@NAME", help="Or role:NAME.")
@click.option(
    "--note", default="", metavar="TEXT", help="For both assignees, or - for standard input."
)
@pass_team
async def assign_task(team: Team, message: str, agent: str, to: str, note: str) -> None:
    """Cancel an open Task that you sent, and send another agent a copy with its notes."""
    assigned = await team.mailbox(agent).assign_task(message, to, note=read_text_option(note))
    warning = f"\nWarning: {assigned.warning}" if assigned.warning else ""
    print_or_raise(
        assigned,
        f"Canceled the Task, and sent its copy {assigned.task_id}{warning}",
        f"the Task was assigned, and its copy is {assigned.task_id}",
    )


@task_group.command("show")
@message_argument
@pass_team
async def show_task(team: Team, message: str) -> None:
    """Show a Task with its moves and notes. It is not marked read."""
    details = await team.get_task(message)
    task = details.task or {}
    fields = {"Id": details.message_id, "State": task.get("state"), "Group": task.get("taskGroup")}
    fields["Renew by"] = details.lease_expires_at
    fields["Offers"] = ", ".join(f"{offer.agent} ({offer.state})" for offer in details.offers)
    print_result(details, format_message(details, details.moves, **fields))


@task_group.command("list")
@pass_team
async def list_tasks(team: Team) -> None:
    """List everyone's open Tasks."""
    tasks = await team.open_tasks()
    print_result({"messages": tasks}, format_mail_table(tasks) if tasks else "No open Tasks")


@task_group.command("expire")
@pass_team
async def expire_tasks(team: Team) -> None:
    """Expire overdue Tasks and leases now. A running daemon does this by itself."""
    expired_count = await team.expire()
    print_result(
        {"success": True, "sweptCount": expired_count},
        f"Expired {format_count(expired_count, 'Task')}",
    )
