"""The `connect` and `disconnect` commands."""

import os
from typing import Any

import click

from wake_daemon.cli.options import agent_option, get_shared_option, pass_team
from wake_daemon.cli.output import print_result, strip_control_characters
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.services.connect import ConnectReport, connect_agent, disconnect_agent
from wake_daemon.team import Team

dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would change.")


@click.command()
@click.argument("harness", metavar="|".join(HARNESSES))
@agent_option
@click.option(
    "--folder", "directory", default=".", metavar="DIR", help="The project, if not this directory."
)
@click.option("--session", metavar="THREAD", help="Assign the session with this id to the agent.")
@click.option(
    "--autostart/--no-autostart",
    default=None,
    help="Let the daemon start it in tmux when it is stopped and has work.",
)
@dry_run_option
@pass_team
async def connect(team: Team, harness: str, dry_run: bool, **options: Any) -> None:
    """Set up a coding agent in this directory, so that it has mail and is woken."""
    report = await connect_agent(
        team.stores, harness, settings_file=get_shared_option("config"), dry_run=dry_run, **options
    )
    _print_report(report, "Would connect" if dry_run else "Connected", "to")


@click.command()
@click.argument("harness", metavar=f"[{'|'.join(HARNESSES)}]", required=False)
@agent_option
@dry_run_option
@pass_team
async def disconnect(team: Team, harness: str | None, agent: str, dry_run: bool) -> None:
    """Revert the changes of connect. The agent and its mail stay."""
    report = await disconnect_agent(team.stores, agent, harness, dry_run=dry_run)
    _print_report(report, "Would disconnect" if dry_run else "Disconnected", "from")


def _print_report(report: ConnectReport, verb: str, preposition: str) -> None:
    lines = [
        f"{verb} {report.agent} {preposition} {HARNESSES[report.harness].title} in {report.folder}"
    ]
    for file in report.files:
        lines.append(f"  {file.change} {os.path.relpath(file.path, report.folder)}")
        lines += [f"    {line}" for line in file.what]
    if not report.files:
        lines.append("  No file needs to change")
    if report.steps:
        lines.append("Left to do:")
        lines += [f"  {number}. {step}" for number, step in enumerate(report.steps, 1)]
    print_result(report, strip_control_characters("\n".join(lines)))
