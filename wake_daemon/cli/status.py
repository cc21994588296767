"""The `status` command, printed once or refreshed in the terminal."""

import asyncio
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import click

from wake_daemon.cli.options import get_shared_option, pass_team
from wake_daemon.cli.output import NO_AGENTS, format_count, format_table, print_result
from wake_daemon.core.errors import Unavailable
from wake_daemon.core.prompt import quote_text, sanitize_line
from wake_daemon.core.times import format_duration, parse_iso
from wake_daemon.diagnostics.attention import build_attention
from wake_daemon.diagnostics.status import (
    DAEMON_ALERT,
    MAX_UNREAD_COUNT,
    TURN_COUNTERS,
    AgentStatus,
    Status,
)
from wake_daemon.diagnostics.summary import get_summary
from wake_daemon.store.graph.queues import MAX_COUNT
from wake_daemon.store.ledger.route_status import RouteStatus
from wake_daemon.system.notifier import ChangeNotifier
from wake_daemon.team import Team

MAX_ROWS = 40
MAX_ALERTS = 5
MAX_SCHEDULES = 3
MAX_TASKS = 3
FAILED_TASK_STATES = ("Failed", "Rejected", "Expired")
HEADER = ["AGENT", "STATE", "UNREAD", "ROUTE", "WAITING", "LAST WAKE", "NOTE"]
OK, WARNING, ERROR = range(3)
SEVERITY_COLORS = {OK: None, WARNING: "yellow", ERROR: "red"}
# Enter and leave the alternate screen, with the cursor hidden and line wrapping off.
ENTER_SCREEN, LEAVE_SCREEN = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


class Row(NamedTuple):
    severity: int
    agent_cells: tuple[str, str, str]
    route_cells: tuple[object, ...]


@click.command("status")
@click.option("--watch", "-w", is_flag=True, help="Keep it on screen, up to date.")
@click.option("--all", "show_all", is_flag=True, help="List every route, however many.")
@click.option("--check", is_flag=True, help="Exit with 1 if it is unhealthy.")
@pass_team
async def show_status(team: Team, watch: bool, show_all: bool, check: bool) -> None:
    """Show the daemon, each agent, and what waits for it."""
    if watch and sys.stdout.isatty() and not get_shared_option("json"):
        return await _watch_status(team)
    while True:
        status = await team.status()
        task_lines = [] if get_shared_option("json") else await load_task_lines(team, status)
        max_rows = sys.maxsize if show_all else MAX_ROWS
        print_result(status, format_status(status, max_rows, task_lines))
        if not watch:
            raise click.exceptions.Exit(1 if check and not status.healthy else 0)
        await asyncio.sleep(1)


async def _watch_status(team: Team) -> None:
    stop = ChangeNotifier()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.notify_waiter)
    click.echo(ENTER_SCREEN, nl=False)
    try:
        while True:
            height = shutil.get_terminal_size().lines
            try:
                status = await team.status()
                lines = list(_format_header(status, await load_task_lines(team, status)))
                max_rows = height - len(lines) - 2  # less the table's header and its last line
                lines += _format_route_table(status, max(max_rows, 1))
            except Unavailable as error:
                lines = [click.style(sanitize_line(error, 400), fg="red")]
            # Overwrite each line in place: clearing the screen first would flicker.
            click.echo("\x1b[H" + "\x1b[K\n".join(lines[:height]) + "\x1b[J", nl=False)
            if await stop.wait_for_change(1):
                return
    finally:
        click.echo(LEAVE_SCREEN, nl=False)


async def load_task_lines(team: Team, status: Status) -> list[str]:
    """Return lines for the unanswered questions, and the Tasks that failed in the last day."""
    items = (await build_attention(team.stores, status)).items
    questions = [
        f"{item.agent or 'Its assignee'} asks {task.sender} about {quote_text(task.subject)};"
        f" see wake-daemon task show {task.id}"
        for item in items
        for task in item.messages
        if item.kind == "question"
    ]
    summary = await get_summary(team.stores, None)
    failures = [
        f"{card.to}: {quote_text(card.subject)} is {card.state};"
        f" see wake-daemon task show {card.id}"
        for card in summary.tasks
        if card.state in FAILED_TASK_STATES
    ]
    failure_count = sum(summary.task_counts.get(state, 0) for state in FAILED_TASK_STATES)
    return [
        *_format_task_lines("Input", questions, len(questions), "task list"),
        *_format_task_lines("Failed", failures, failure_count, "log"),
    ]


def _format_task_lines(label: str, texts: list[str], count: int, command: str) -> Iterator[str]:
    lines = [sanitize_line(text, 400) for text in texts[:MAX_TASKS]]
    if hidden_count := count - len(lines):
        lines.append(f"{format_count(hidden_count, 'more Task')}; see wake-daemon {command}")
    return (click.style(f"{label:<8}{line}", fg="yellow") for line in lines)


def format_status(status: Status, max_rows: int, task_lines: Sequence[str] = ()) -> Iterator[str]:
    yield from _format_header(status, task_lines)
    yield from _format_route_table(status, max_rows)


def _format_daemon_state(status: Status) -> str:
    if status.hosts:
        hosts = (f"{sanitize_line(each.host, 60)} (pid {each.pid})" for each in status.hosts)
        text = f"running on {', '.join(hosts)}"
    elif status.pid:
        text = f"running (pid {status.pid})"
    else:
        return click.style("not running; start it with: wake-daemon run", fg="red")
    if any(alert.kind == DAEMON_ALERT for alert in status.alerts):
        return click.style(f"unhealthy: {text}", fg="red")
    return click.style(text, fg="green" if status.healthy else "yellow")


def _format_header(status: Status, task_lines: Sequence[str]) -> Iterator[str]:
    pause_suffix = "; everyone is paused" if status.paused else ""
    yield f"Daemon  {_format_daemon_state(status)}{pause_suffix}"
    lag = f"{format_count(status.behind, 'log row')} to read" if status.behind else "up to date"
    yield f"Graph   {sanitize_line(status.db, 300)}, {lag}"
    yield (
        f"Wakes   {status.wakes:,} sent for {format_count(status.delivered, 'event')},"
        f" {status.waiting:,} waiting,"
        f" {status.dead:,} dead, {format_count(status.turns_saved, 'turn')} saved"
    )
    if any(getattr(status, name) for name in TURN_COUNTERS):
        yield "Turns   " + ", ".join(f"{getattr(status, name):,} {name}" for name in TURN_COUNTERS)
    for role in status.roles:
        task_count = f"{role.submitted_count:,}{'+' if role.submitted_count >= MAX_COUNT else ''}"
        yield f"Unclaimed Tasks of {role.id}: {task_count} (members: {', '.join(role.members)})"
    yield from _format_schedules(status)
    yield from task_lines
    for alert in status.alerts[:MAX_ALERTS]:
        yield click.style(f"Alert   {sanitize_line(alert.text, 400)}", fg="yellow")
    if hidden_count := len(status.alerts[MAX_ALERTS:]):
        yield click.style(f"        and {hidden_count:,} more; --json lists them", fg="yellow")
    yield ""


def _format_schedules(status: Status) -> Iterator[str]:
    if status.schedules:
        watches = "1 watch" if status.watches == 1 else f"{status.watches:,} watches"
        yield f"Pending {format_count(status.timers, 'timer')}, {watches}"
    for each in status.schedules[:MAX_SCHEDULES]:
        text = f"{each.to}, {each.describe_next_run()}: {each.description}"
        yield f"        {sanitize_line(text, 200)}"
    if hidden_count := max(status.timers + status.watches - MAX_SCHEDULES, 0):
        yield f"        and {hidden_count:,} more; see wake-daemon schedule list"


def _format_route_table(status: Status, max_rows: int) -> Iterator[str]:
    if not status.agents:
        yield NO_AGENTS
        return
    timestamp = parse_iso(status.at) or 0
    rows = [row for agent in status.agents for row in _build_rows(agent, timestamp, status.paused)]
    # If there are too many, keep the most severe, in their original order.
    ranked_indexes = sorted(range(len(rows)), key=lambda index: -rows[index].severity)
    visible_rows = [rows[index] for index in sorted(ranked_indexes[:max_rows])]
    cells = [  # an agent's cells appear only in its first row
        (("", "", "") if index else agent_cells) + row.route_cells
        for agent_cells, agent_rows in groupby(visible_rows, lambda row: row.agent_cells)
        for index, row in enumerate(agent_rows)
    ]
    header, *lines = format_table(HEADER, cells)
    yield header
    for row, line in zip(visible_rows, lines, strict=True):
        yield click.style(line, SEVERITY_COLORS[row.severity])
    if hidden_count := len(rows) - len(visible_rows):
        yield click.style(
            f"and {hidden_count:,} more; see --all, or wake-daemon why @NAME", dim=True
        )


def _build_rows(agent: AgentStatus, now: float, is_team_paused: bool) -> Iterator[Row]:
    unread = f"{agent.unread:,}+" if agent.unread >= MAX_UNREAD_COUNT else f"{agent.unread:,}"
    state = "paused" if agent.paused or is_team_paused else agent.state.replace("unknown", "-")
    agent_cells = agent.id, state, unread
    if not agent.routes:
        yield Row(
            WARNING if agent.unread else OK, agent_cells, ("none", "", "", "nothing can wake it")
        )
    for route in agent.routes:
        last_wake_at, since = parse_iso(route.last_wake_at), parse_iso(route.waiting_since)
        notes = (
            route.unserved or route.reason or _describe_activity(route),
            f"{route.dead:,} dead" if route.dead else "",
        )
        route_cells = (
            f"{route.label} on {route.host}" if route.host else route.label,
            f"{route.waiting:,} ({format_duration(now - since)})" if since else route.waiting,
            f"{format_duration(now - last_wake_at)} ago" if last_wake_at else "never",
            "; ".join(filter(None, notes)) or agent.evidence,
        )
        yield Row(_get_severity(route), agent_cells, route_cells)


def _describe_activity(route: RouteStatus) -> str:
    if route.processing:
        return "processing"
    if route.sending:
        return "sending"
    return "no turn seen yet" if route.unseen else ""


def _get_severity(route: RouteStatus) -> int:
    if route.unserved or route.dead or route.failing:
        return ERROR
    return WARNING if route.waiting and not route.processing else OK
