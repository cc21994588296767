"""The `agent` commands."""

from collections.abc import Iterator

import click

from wake_daemon.cli.options import parse_duration_option, pass_team
from wake_daemon.cli.output import NO_AGENTS, format_count, format_table, print_result
from wake_daemon.core.delivery import AgentState, parse_destination
from wake_daemon.core.json_models import Json, Malformed, encode_json
from wake_daemon.core.names import normalize_address, parse_role
from wake_daemon.core.prompt import quote_text, sanitize_line
from wake_daemon.services.agent_removal import AgentRemoval
from wake_daemon.services.roles import Role
from wake_daemon.team import Team


@click.group("agent")
def agent_group() -> None:
    """Add, list and remove agents, or report what one is doing."""


@agent_group.command("add")
@click.argument("names", nargs=-1, required=True, metavar="@NAME...")
@click.option("--family", help="The model family, for mail to AGENT:family/model.")
@click.option(
    "--role", "roles", multiple=True, metavar="NAME", help="Make them members of role:NAME."
)
@pass_team
async def add_agents(
    team: Team, names: tuple[str, ...], family: str | None, roles: tuple[str, ...]
) -> None:
    """Add agents, or add existing ones to a role. Adding one again changes nothing."""
    role_ids = list(map(parse_role, roles))
    added = []
    for role_id in role_ids or (None,):
        added += await team.add_agents(*names, family=family, role=role_id)
    lines = [f"Added {', '.join(added)}"] if added else []
    if role_ids:
        lines += [_format_members(role) for role in await team.list_roles() if role.id in role_ids]
    agent_ids = {agent.id for agent in await team.agents()}
    lines += [
        f"{name} was not added: it is the name of a person or of the system"
        for name in map(normalize_address, names)
        if name not in agent_ids
    ]
    print_result({"added": added}, lines or "Nobody new")


def _format_members(role: Role) -> str:
    return f"Members of {role.id}: {', '.join(role.members)}"


@agent_group.command("remove")
@click.argument("name", metavar="@NAME")
@click.option("--role", "roles", multiple=True, metavar="NAME", help="Only leave role:NAME.")
@pass_team
async def remove_agent(team: Team, name: str, roles: tuple[str, ...]) -> None:
    """Remove an agent with its routes, roles, tokens and timers.

    The Tasks that it sent are canceled. Its mail and the Tasks assigned to it stay, and
    `agent add` restores it.
    """
    if role_ids := list(dict.fromkeys(map(parse_role, roles))):
        for role_id in role_ids:
            await team.remove_role_member(name, role_id)
        agent = normalize_address(name)
        text = f"Removed {agent} from {', '.join(role_ids)}"
        print_result({"agent": agent, "roles": role_ids}, text)
        return
    removal = await team.remove_agent(name)
    print_result(removal, _format_removal(removal))


def _format_removal(removal: AgentRemoval) -> Iterator[str]:
    agent = removal.agent
    yield f"Removed {agent}"
    if removal.unread:
        yield (
            f"  Kept {format_count(removal.unread, 'unread message')} in its inbox, which"
            f" `wake-daemon agent add {agent}` restores"
        )
    for task in removal.open_tasks:
        yield f"  The Task {quote_text(task.subject)} is still open. Assign it to another agent:"
        command = f"wake-daemon task assign {task.task_id} --as {task.originator} --to @NAME"
        yield f"    {sanitize_line(command, 1000)}"
    for task in removal.canceled_tasks:
        task_id = sanitize_line(task.task_id, 300)
        yield f"  Canceled the Task {quote_text(task.subject)} ({task_id}), which it sent"
    if removal.roles:
        yield f"  Removed it from {', '.join(removal.roles)}"
    for verb, ids, noun in (
        ("Deleted", removal.subscription_ids, "subscription"),
        ("Canceled", removal.schedule_ids, "schedule"),
        ("Revoked", removal.token_ids, "token"),
        ("Dismissed", removal.dismissed_wakes, "dead wake"),
    ):
        if ids:
            yield f"  {verb} {format_count(len(ids), noun)}"
    if removal.disconnected_from:
        yield f"  Disconnected it from its harness in {removal.disconnected_from}"


@agent_group.command("list")
@pass_team
async def list_agents(team: Team) -> None:
    """List the agents."""
    agents, roles = await team.agents(), await team.list_roles()
    rows = format_table(
        ["AGENT", "STATUS", "FAMILY"],
        [(agent.id, agent.status, agent.family or "") for agent in agents],
    )
    rows += map(_format_members, roles)
    print_result({"agents": agents, "roles": roles}, rows if agents else NO_AGENTS)


@agent_group.command("show")
@click.argument("name", metavar="@NAME")
@pass_team
async def show_agent(team: Team, name: str) -> None:
    """Show an agent's subscriptions and permissions."""
    subscriptions = await team.subscriptions(name).stored()
    permissions = await team.mailbox(name).permissions()
    lines = [
        *format_table(
            ["SUBSCRIPTION", "TRIGGER", "TO", "FILTERS"],
            map(_format_subscription_row, subscriptions),
        ),
        *(f"holds {each['scope']} from {each['target']}" for each in permissions.capabilities),
        *(f"gave {each['scope']} to {each['grantedTo']}" for each in permissions.granted_to_others),
    ]
    print_result({"subscriptions": subscriptions, "permissions": permissions}, lines)


def _format_subscription_row(subscription: Json) -> tuple[object, ...]:
    target = subscription.get("harnessTarget", "")
    try:
        destination = parse_destination("", target, subscription.get("harnessTargetMetadata") or {})
    except (Malformed, AttributeError):
        destination, target = None, "malformed metadata"
    return (
        subscription["id"],
        subscription.get("trigger"),
        destination.label if destination else target,
        encode_json(subscription["filters"]) if subscription.get("filters") else "",
    )


@agent_group.command("report")
@click.argument("name", metavar="@NAME")
@click.argument("state", metavar="|".join(AgentState))
@click.option(
    "--for",
    "lease",
    default="10m",
    callback=parse_duration_option,
    metavar="DURATION",
    show_default=True,
)
@pass_team
async def report_state(team: Team, name: str, state: str, lease: float) -> None:
    """Report an agent's state. Wakes are held while it is not idle."""
    await team.report(name, state, lease=lease)
    print_result({"success": True}, f"{name} is {state}")
