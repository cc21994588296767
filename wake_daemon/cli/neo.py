"""The `neo` commands, which add and remove the triggers in Neo's database."""

import os

import click

from wake_daemon.cli.options import pass_team
from wake_daemon.cli.output import format_count, print_result
from wake_daemon.core.errors import Refused
from wake_daemon.neo.detaching import detach_graph
from wake_daemon.store.db import Database
from wake_daemon.store.graph import neo
from wake_daemon.team import Team


@click.group("neo")
def neo_group() -> None:
    """Join or leave a Neo.mjs database."""


@neo_group.command("attach")
@pass_team
async def attach_triggers(team: Team) -> None:
    """Record Task moves from now on, while Neo's daemon still runs."""
    graph = _get_graph(team)
    await neo.attach_triggers(graph)
    print_result({"db": graph.name}, f"Task moves in {graph.name} are recorded from now on")


@neo_group.command("detach")
@pass_team
async def detach_triggers(team: Team) -> None:
    """Remove our triggers and indexes, and leave the cursor to Neo's daemon."""
    graph = _get_graph(team)
    waiting_count = await detach_graph(team.stores)
    lines = [f"Removed our triggers and indexes from {graph.name}"]
    if waiting_count:
        lines.append(
            "Neo's daemon will not announce the"
            f" {format_count(waiting_count, 'event')} still waiting"
        )
    print_result({"db": graph.name, "waiting": waiting_count}, lines)


def _get_graph(team: Team) -> Database:
    settings = team.stores.settings
    if not settings.neo and not os.path.isfile(settings.db):
        raise Refused("name Neo's checkout with --neo, or its SQLite file with --db")
    return team.stores.graph
