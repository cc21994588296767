"""The `grant` and `revoke` commands."""

import click

from wake_daemon.cli.options import agent_option, pass_team
from wake_daemon.cli.output import (
    print_result,
)
from wake_daemon.core.mail import SCOPES
from wake_daemon.team import Team


@click.command("grant", epilog=f"Scopes: {', '.join(SCOPES)}.")
@click.argument("scope")
@agent_option
@click.option("--to", required=True, metavar="@NAME")
@pass_team
async def grant_permission(team: Team, scope: str, agent: str, to: str) -> None:
    """Give another agent a permission, or block it with BLOCKED_BY."""
    result = await team.mailbox(agent).grant(scope, to)
    print_result(result, result.message)


@click.command("revoke")
@click.argument("scope")
@agent_option
@click.option("--to", required=True, metavar="@NAME")
@pass_team
async def revoke_permission(team: Team, scope: str, agent: str, to: str) -> None:
    """Revoke a permission, or remove a block."""
    result = await team.mailbox(agent).revoke(scope, to)
    print_result(result, result.message)
