"""The `token` commands."""

import click

from wake_daemon.cli.options import get_shared_option, pass_team
from wake_daemon.cli.output import format_table, print_result
from wake_daemon.cli.subscriptions import format_removal_hint, format_route
from wake_daemon.core.errors import Refused
from wake_daemon.team import Team


@click.group("token")
def token_group() -> None:
    """Create, list or revoke tokens for the HTTP API."""


@token_group.command("create")
@click.argument("name", required=False, metavar="[@NAME]")
@click.option("--operator", is_flag=True, help="A token that can inspect and control the daemon.")
@click.option("--metrics", is_flag=True, help="A token that can only read /metrics.")
@pass_team
async def create_token(team: Team, name: str | None, operator: bool, metrics: bool) -> None:
    """Print a new token. An agent's acts only as that agent."""
    if [name is not None, operator, metrics].count(True) != 1:
        raise Refused("pass exactly one of @NAME, --operator or --metrics")
    issued = await team.create_token(name, operator=operator, metrics=metrics)
    print_result(issued, issued.token)
    if not get_shared_option("json"):
        click.echo(
            f"The token is not shown again. Its id, for `token revoke`, is {issued.id}.", err=True
        )


@token_group.command("list")
@pass_team
async def list_tokens(team: Team) -> None:
    """List the tokens, without their secrets."""
    stored_tokens = await team.list_tokens()
    rows = [
        (token.id, token.agent or "", token.created_at, token.expires_at or "never")
        for token in stored_tokens
    ]
    lines = format_table(["ID", "AGENT", "CREATED", "EXPIRES"], rows)
    print_result(
        {"tokens": stored_tokens},
        lines if rows else "No tokens yet: wake-daemon token create @alice",
    )


@token_group.command("revoke")
@click.argument("name", metavar="ID|@NAME")
@pass_team
async def revoke_tokens(team: Team, name: str) -> None:
    """Revoke a token, or all of an agent's. Their open streams are closed."""
    result = await team.revoke_tokens(name)
    lines = [f"Revoked {', '.join(result.revoked)}"]
    for route in result.remaining_routes:
        lines.append(f"{route.agent} is still woken by {format_route(route)}, which needs no token")
        lines.append(format_removal_hint(route))
    print_result(result, lines)
