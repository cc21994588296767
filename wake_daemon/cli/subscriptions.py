"""The commands that add and remove an agent's routes, and rotate their signing keys."""

from typing import Any

import click

from wake_daemon.cli.options import parse_duration_option, pass_team
from wake_daemon.cli.output import format_count, print_result
from wake_daemon.core.arguments import split_list
from wake_daemon.core.delivery import format_route_label
from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.json_models import Json
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.core.subscriptions import FILTERS
from wake_daemon.core.times import format_duration
from wake_daemon.services.subscriptions import DEFAULT_OVERLAP
from wake_daemon.store.graph.routes import RouteSummary
from wake_daemon.team import Team


@click.command("subscribe")
@click.argument("name", metavar="@NAME")
@click.option("--webhook", metavar="URL", help="POST each digest here, signed.")
@click.option("--exec", "command", metavar="COMMAND", help="Run this with the digest on stdin.")
@click.option("--text/--no-text", default=None, help="Give the command the prompt, not JSON.")
@click.option(
    "--for-model/--no-for-model",
    default=None,
    help="The webhook or command runs a model: include bodies and notes, and mark mail read.",
)
@click.option(
    "--format",
    metavar="text|slack|discord|json",
    help="Post a message for a person, not JSON. ntfy takes text.",
)
@click.option(
    "--alerts/--no-alerts",
    default=None,
    help="Also send the team's alerts here. Adds the agent if it is missing.",
)
@click.option("--tmux", metavar="TARGET", help="Type into this pane when that is safe.")
@click.option("--profile", metavar="NAME", help="How to read that pane's screen.")
@click.option("--stdout", is_flag=True, help="Print on the daemon's standard output.")
@click.option("--trigger", "triggers", multiple=True, metavar="NAME", help="Default: all four.")
@click.option(
    "--filter",
    "filters",
    multiple=True,
    metavar="KEY=VALUE[,VALUE]",
    help="priority, senderFilter, inReplyToFilter or taggedConcepts.",
)
@click.option(
    "--window",
    metavar="DURATION|default",
    help="Coalesce for this long. 0 means no window, gap or budget.",
)
@pass_team
async def subscribe_agent(team: Team, name: str, filters: tuple[str, ...], **options: Any) -> None:
    """Give an agent a route: a webhook, a command, a tmux pane or stdout.

    On an existing route, an omitted --text, --for-model, --format, --alerts or --window is kept.
    """
    result = await team.subscribe(name, filters=_parse_filters(filters), **options)
    lines = [
        f"{'Updated' if result.existing else 'Subscribed'} {name}",
        *(f"  {trigger:<19} {key}" for trigger, key in result.subscription_ids.items()),
    ]
    if options["alerts"] or options["format"]:
        lines.append(f"Test it with: wake-daemon doctor --wake {name}")
    if result.signing_key and result.secret:
        lines += _format_key_lines(result.signing_key, result.secret)
    elif options["webhook"] and options["format"] in (None, "json"):
        lines.append(
            f"A signing key is shown once; `wake-daemon rotate-key {name}` makes a new one"
        )
    for route in result.other_routes:
        lines.append(f"{name} is also woken by {format_route(route)}")
        lines.append(format_removal_hint(route))
    print_result(result, lines)


def _parse_filters(expressions: tuple[str, ...]) -> Json:
    filters: Json = {}
    for each in expressions:
        key, _, value = map(str.strip, each.partition("="))
        if not (values := split_list(value)):
            raise Refused(f"--filter must be KEY=VALUE, such as priority=high, got {each!r}")
        key = parse_choice("filter", key, FILTERS)
        if key == "priority" and filters.get(key, value) != value:
            raise Refused(
                f"--filter priority takes one value, got {filters[key]!r} and {value!r};"
                " subscribe once for each priority"
            )
        filters[key] = value if key == "priority" else filters.get(key, []) + values
    return filters


@click.command("unsubscribe")
@click.argument("targets", nargs=-1, required=True, metavar="SUBSCRIPTION|@NAME...")
@pass_team
async def remove_subscriptions(team: Team, targets: tuple[str, ...]) -> None:
    """Remove subscriptions by id, or all of an agent's."""
    ids = await team.unsubscribe(*targets)
    single_id = {"subscriptionId": ids[0]} if len(ids) == 1 else {}
    print_result(
        {**single_id, "subscriptionIds": ids, "status": "removed"},
        f"Removed {format_count(len(ids), 'subscription')}",
    )


@click.command("rotate-key")
@click.argument("name", metavar="@NAME")
@click.option(
    "--overlap",
    default=DEFAULT_OVERLAP,
    show_default=True,
    callback=parse_duration_option,
    metavar="DURATION",
    help="Also sign with the old key for this long. Use 0 if it has leaked.",
)
@click.option("--subscription", metavar="ID", help="Only the webhook of this subscription.")
@pass_team
async def rotate_key(team: Team, name: str, overlap: float, subscription: str | None) -> None:
    """Give an agent's webhooks new signing keys. No pending wake is lost."""
    rotated_keys = await team.rotate_key(name, overlap=overlap, subscription=subscription)
    lines = []
    for rotated in rotated_keys:
        lines.append(f"Rotated the key of {rotated.agent} for {format_route(rotated)}")
        lines += _format_key_lines(rotated.signing_key, rotated.secret)
    if overlap:
        lines.append(f"Wakes are also signed with the old key for {format_duration(overlap)}")
    else:
        lines.append("The old key signs no further wake")
    print_result({"keys": rotated_keys}, lines)


def _format_key_lines(signing_key: str, secret: str) -> list[str]:
    return [f"Signing key: {signing_key}", f"As a Standard Webhooks secret: {secret}"]


def format_route(route: RouteSummary) -> str:
    return sanitize_line(format_route_label(route.label, route.id), 300)


def format_removal_hint(route: RouteSummary) -> str:
    command = f"wake-daemon unsubscribe {' '.join(route.subscription_ids)}"
    return f"  To remove it: {sanitize_line(command, len(command))}"
