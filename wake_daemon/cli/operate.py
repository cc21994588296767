"""The operator's commands, which work whether or not a daemon is running."""

import click

from wake_daemon.cli.options import pass_team
from wake_daemon.cli.output import format_count, format_table, print_result
from wake_daemon.core import names, times
from wake_daemon.core.errors import Refused
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import Json
from wake_daemon.team import Team

optional_agent_argument = click.argument("name", required=False, metavar="[@NAME]")


def _format_target(name: str | None) -> str:
    return "everyone" if name is None or names.normalize_address(name) == names.BROADCAST else name


@click.command("pause")
@optional_agent_argument
@pass_team
async def pause_wakes(team: Team, name: str | None) -> None:
    """Hold the wakes of one agent, or of all. Mail is kept."""
    await team.pause(name)
    print_result({"success": True}, f"Paused {_format_target(name)}")


@click.command("resume")
@optional_agent_argument
@pass_team
async def resume_wakes(team: Team, name: str | None) -> None:
    """Undo a pause, reset the budget and retry at once."""
    await team.resume(name)
    status = await team.status()
    paused_agents = [agent.id for agent in status.agents if agent.paused]
    text = f"Resumed {_format_target(name)}"
    if status.paused:
        text += "; the whole team is still paused"
    elif paused_agents:
        text += f"; still paused until `wake-daemon resume @NAME`: {', '.join(paused_agents)}"
    print_result({"success": True, "pausedAgents": paused_agents}, text)


@click.group("dead")
def dead_group() -> None:
    """List, retry or dismiss the wakes whose delivery failed permanently."""


@dead_group.command("list")
@pass_team
async def list_dead_wakes(team: Team) -> None:
    """List the dead wakes, each with its last error."""
    dead_wakes = await team.dead()
    rows = [
        (wake.event_id, wake.agent, wake.route, wake.events, wake.attempts, wake.reason)
        for wake in dead_wakes
    ]
    lines = format_table(["ID", "AGENT", "ROUTE", "EVENTS", "ATTEMPTS", "REASON"], rows)
    print_result({"dead": dead_wakes}, lines if dead_wakes else "No dead wakes")


def _select_ids(ids: tuple[str, ...], select_all: bool) -> tuple[str, ...] | None:
    if bool(ids) == select_all:
        raise Refused(f"pass either wake ids or --all, got {'both' if ids else 'neither'}")
    return ids or None


@dead_group.command("retry")
@click.argument("ids", nargs=-1)
@click.option("--all", "select_all", is_flag=True)
@pass_team
async def retry_dead_wakes(team: Team, ids: tuple[str, ...], select_all: bool) -> None:
    """Send dead wakes again, each with its original eventId.

    If a wake's route was unsubscribed, its events go to the agent's present route.
    """
    result = await team.retry(_select_ids(ids, select_all))
    lines = [f"Retrying {format_count(len(result), 'wake')}"]
    if select_all:
        lines += [
            f"Kept {wake.event_id}: {wake.agent} has no subscription that matches it"
            for wake in await team.dead()
            if wake.event_id not in result
        ]
    print_result({"retried": result}, lines)


@dead_group.command("dismiss")
@click.argument("ids", nargs=-1)
@click.option("--all", "select_all", is_flag=True)
@pass_team
async def dismiss_dead_wakes(team: Team, ids: tuple[str, ...], select_all: bool) -> None:
    """Discard dead wakes permanently. The mail stays in the inbox."""
    result = await team.dismiss(_select_ids(ids, select_all))
    print_result({"dismissed": result}, f"Dismissed {format_count(len(result), 'wake')}")


@click.command("resync")
@click.argument("subscription")
@click.option("--since", default=0, metavar="LOG_ID", help="Default: the start of the log.")
@pass_team
async def resync_subscription(team: Team, subscription: str, since: int) -> None:
    """List a subscription's events. Delivers and stores nothing."""
    result = await team.resync(subscription, since)
    rows = (
        (event["logId"], event["sourceEventId"], describe_envelope(event))
        for event in result.events
    )
    lines = format_table(["LOG", "SOURCE EVENT", "WHAT"], rows, 200) if result.events else []
    lines.append(f"{format_count(len(result.events), 'event')} up to log row {result.last_log_id}")
    if result.more:
        lines.append(f"There are more: ask again with --since {result.last_log_id}")
    if result.gap:
        lines.append("There is a gap: the log has been trimmed past that row")
    print_result(result, lines)


@click.command("replay")
@click.option("--from", "start", type=int, required=True, metavar="LOG_ID")
@pass_team
async def replay_log(team: Team, start: int) -> None:
    """Rewind the daemon's cursor. Nobody is woken twice."""
    result = await team.replay(start)
    print_result(result, f"The cursor went from {result.previous_cursor} back to {result.cursor}")


@click.command("idle")
@click.option("--team", "members", default="", metavar="@A,@B", help="Default: every active agent.")
@pass_team
async def show_idle_state(team: Team, members: str) -> None:
    """Report whether the whole team is idle."""
    idle_state = await team.idle(members.replace(",", " ").split())
    rows = [(name, _format_age(each["ageMs"])) for name, each in idle_state.details.items()]
    summary = f"{'All' if idle_state.all_idle else 'Not all'} idle (cycle {idle_state.cycle_id})"
    print_result(
        idle_state,
        [summary, *format_table(["AGENT", "LAST ACTIVE"], rows)] if rows else "The team is empty",
    )


def _format_age(age_ms: float | None) -> str:
    return "never" if age_ms is None else f"{times.format_duration(age_ms / 1000)} ago"


def describe_envelope(envelope: Json) -> str:
    from wake_daemon.engine.sources.registry import EVENT_TYPES  # slow to import

    kind = envelope["eventType"].removeprefix("wake/")
    return EVENT_TYPES.describe_event(Event(kind, "", 0, envelope["payload"]))
