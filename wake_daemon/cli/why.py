"""The `why` command."""

from collections.abc import Iterator
from datetime import datetime
from itertools import groupby

import click

from wake_daemon.cli.options import pass_team
from wake_daemon.cli.output import print_result
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.diagnostics.trace.events import MAX_ENTRIES
from wake_daemon.diagnostics.trace.model import DeliveryTrace
from wake_daemon.team import Team

OUTCOME_COLORS = {
    "dead": "red",
    "unknown": "yellow",
    "waiting": "yellow",
    "unmatched": "yellow",
    "woken": "green",
}


@click.command("why")
@click.argument("key", metavar="ID|@NAME")
@click.option("--for", "agent", metavar="@NAME", help="Trace only this recipient.")
@pass_team
async def explain_delivery(team: Team, key: str, agent: str | None) -> None:
    """Explain why an agent was woken, or was not.

    Takes an agent, a message, a Task, a sourceEventId or an eventId. An id may be any
    unambiguous prefix. The last line is the answer.
    """
    trace = await team.explain_delivery(key, agent)
    print_result(trace, _format_trace(trace))


def _format_trace(trace: DeliveryTrace) -> Iterator[str]:
    for about, entries in groupby(trace.entries, lambda entry: entry.about):
        yield click.style(sanitize_line(about or f"The routes of {trace.id}", 400), bold=True)
        for entry in entries:
            recipient = f"{entry.agent} by {entry.route}" if entry.route else entry.agent
            outcome = click.style(entry.outcome, fg=OUTCOME_COLORS.get(entry.outcome))
            id_suffix = f" (eventId {entry.event_id})" if entry.event_id else ""
            yield f"  {sanitize_line(recipient, 200)}: {outcome}{id_suffix}"
            for step in entry.steps:
                timestamp = click.style(f"{_format_local_time(step.at):<19}", dim=True)
                yield f"    {timestamp}  {step.kind:<9}  {sanitize_line(step.text, 400)}"
        yield ""
    if trace.partial:
        yield f"Only {MAX_ENTRIES} are shown; --for @NAME picks one recipient."
    yield click.style(sanitize_line(trace.answer, 1000), bold=True)


def _format_local_time(timestamp: str | None) -> str:
    if not timestamp:
        return ""
    local_time = datetime.fromisoformat(timestamp).astimezone()
    return f"{local_time:%b %d %H:%M:%S}.{local_time.microsecond // 1000:03}"
