"""The `watch` command."""

import click

from wake_daemon.cli.options import parse_duration_option, pass_team
from wake_daemon.cli.output import print_result
from wake_daemon.harnesses import shell
from wake_daemon.services.watches import starting, watcher
from wake_daemon.team import Team


@click.command("watch", context_settings={"allow_interspersed_args": False})
@click.option("--as", "agent", metavar="@NAME", help="Not needed in a connected agent's shell.")
@click.option(
    "--timeout",
    default="1d",
    show_default=True,
    metavar="DURATION",
    callback=parse_duration_option,
    help="Stop the command after this long.",
)
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@pass_team
async def watch_command(
    team: Team, agent: str | None, timeout: float, argv: tuple[str, ...]
) -> None:
    """Run a command in the background, and get a message when it ends."""
    harness = shell.find_confining_harness()
    job = await starting.create_watch(team.stores, agent, argv, timeout, bool(harness))
    schedule_id, output_path = job.watch.schedule_id, job.get_log_path()
    result = {"scheduleId": schedule_id, "outputPath": output_path}
    lines = [
        f"Started {schedule_id}. Its output is in {output_path}",
        f"{job.watch.agent} gets a message when the command ends, so do not wait or poll for it.",
    ]
    if not harness:
        watcher.start_watcher(job)
        print_result(result, lines)
        return
    # The sandbox ends with this process, and the harness keeps it beyond the turn.
    print_result(
        result, [*lines, f"Leave this running, as {harness.title}'s sandbox ends with it."]
    )
    await team.stores.close()
    await watcher.Watcher(job).run_job()
