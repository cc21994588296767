"""The `schedule` commands."""

from collections.abc import Sequence

import click

from wake_daemon.cli.options import agent_option, pass_team
from wake_daemon.cli.output import format_table, print_result
from wake_daemon.core.schedules import ScheduleDetails
from wake_daemon.team import Team


@click.group("schedule")
def schedule_group() -> None:
    """List and cancel timers and watches. `send --delay` and others set a timer."""


@schedule_group.command("list")
@click.option("--as", "agent", envvar="WAKE_DAEMON_AS", metavar="@NAME", help="Only this agent's.")
@pass_team
async def list_schedules(team: Team, agent: str | None) -> None:
    """List the pending timers and watches, by their next run."""
    schedules = await (team if agent is None else team.mailbox(agent)).list_schedules()
    lines = _format_schedule_table(schedules) if schedules else "No timers or watches"
    print_result({"schedules": schedules}, lines)


@schedule_group.command("cancel")
@click.argument("schedule", metavar="ID")
@agent_option
@pass_team
async def cancel_schedule(team: Team, schedule: str, agent: str) -> None:
    """Cancel a timer or a watch that you set. Messages that it has sent remain."""
    result = await team.mailbox(agent).cancel_schedule(schedule)
    print_result(result, f"Canceled {result.schedule_id}")


def _format_schedule_table(schedules: Sequence[ScheduleDetails]) -> list[str]:
    rows = [
        (
            each.schedule_id,
            each.sender,
            each.to,
            each.describe_next_run(),
            each.describe_rule(),
            each.description,
            each.describe_last_run(),
        )
        for each in schedules
    ]
    return format_table(["ID", "FROM", "TO", "NEXT RUN", "RULE", "SUBJECT", "NOTE"], rows)
