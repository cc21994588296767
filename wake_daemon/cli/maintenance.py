"""The commands that compact, back up, restore, rebind and migrate the stores."""

import asyncio
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from wake_daemon.admin import backups, compaction, migration, rebinding
from wake_daemon.cli.options import pass_team
from wake_daemon.cli.output import format_count, print_result
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.store.db.snapshots import ProgressCallback
from wake_daemon.team import Team

LARGE_TOTAL_COUNT = 50_000  # a larger total is reported without waiting for the interval


@contextmanager
def _report_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that prints progress to standard error, and raises after a signal."""
    command_task, is_terminal = asyncio.current_task(), sys.stderr.isatty()
    received_signals: list[int] = []
    interval_seconds = 0.2 if is_terminal else 5.0
    reported_at = time.monotonic()

    def print_progress(label: str, completed_count: int, total_count: int) -> None:
        nonlocal reported_at
        if received_signals:
            raise click.exceptions.Exit(128 + signal.SIGTERM)
        if command_task and command_task.cancelling():  # Ctrl-C, during synchronous work
            raise click.Abort
        is_large_start = completed_count == 0 and total_count > LARGE_TOTAL_COUNT
        if is_large_start or time.monotonic() >= reported_at + interval_seconds:
            reported_at = time.monotonic()
            line = sanitize_line(
                f"{completed_count / max(total_count, 1):4.0%} of {total_count:,} {label}", 79
            )
            click.echo(f"\r{line}\x1b[K" if is_terminal else f"{line}\n", nl=False, err=True)

    # SIGTERM unwinds the stack as Ctrl-C does, so that temporary directories are removed.
    previous_handler = signal.signal(
        signal.SIGTERM, lambda number, _: received_signals.append(number)
    )
    try:
        yield print_progress
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if is_terminal:
            click.echo("\r\x1b[K", nl=False, err=True)


@click.command("compact")
@click.option("--keep", default=0, metavar="ROWS", help="Leave this many rows for resyncs.")
@pass_team
async def compact_log(team: Team, keep: int) -> None:
    """Trim the log rows that the daemon has read. Mail is kept."""
    with _report_progress() as progress:
        result = await compaction.compact_log(team.stores, keep, progress)
    text = (
        f"Removed {format_count(result.removed, 'log row')};"
        f" the log starts at row {result.first_log_id}"
    )
    if result.first_log_id < result.cursor - keep:
        text += ", a recent Task move that the all-idle nudge needs"
    print_result(
        result, text if result.cursor else "Nothing to remove: no daemon has read this log yet"
    )


@click.command("backup")
@click.argument("directory", metavar="DIRECTORY")
@pass_team
async def create_backup(team: Team, directory: str) -> None:
    """Copy the graph and the ledger to a new directory. The daemon may run."""
    with _report_progress() as progress:
        result = await backups.create_backup(team.stores, directory, progress)
    print_result(
        result, f"Backed up {result.bytes / 1e6:,.1f} MB to {sanitize_line(result.path, 1000)}"
    )


@click.command("restore")
@click.argument("directory", metavar="DIRECTORY")
@click.option("--ledger-only", is_flag=True, help="Restore the ledger and keep the graph.")
@pass_team
async def restore_backup(team: Team, directory: str, ledger_only: bool) -> None:
    """Restore a backup. Stop the daemon first.

    An intact ledger that is newer than the backup's is kept, so that no wake is repeated.
    """
    with _report_progress() as progress:
        result = await backups.restore_backup(team.stores, directory, ledger_only, progress)
    lines = [
        *(f"Restored {path}" for path in result.restored),
        *(f"Set aside {path}" for path in result.set_aside),
    ]
    if not ledger_only:
        lines.append("Mail, agents and routes from after the backup are gone")
    if not ledger_only and len(result.restored) == 1:
        lines.append("Kept the ledger, which records who has been woken since the backup")
    else:
        lines.append("HTTP tokens are not restored, as some may have been revoked; make new ones")
    print_result(result, (sanitize_line(line, 1000) for line in lines))


@click.command("rebind")
@pass_team
async def rebind_stores(team: Team) -> None:
    """Make the ledger in --state-dir the graph's ledger. Stop the daemon first.

    Use it when the ledger or the graph is lost. A new ledger announces unread mail once more,
    and the previous ledger is refused from then on.
    """
    result = await rebinding.rebind_stores(team.stores)
    lines = [f"{result.ledger} is now the ledger of {result.db}"]
    if result.is_new_ledger:
        lines += [
            "It is new: unread mail, Task moves and grants will be announced once more",
            "Repeat `subscribe --exec`, `connect` and `token`, which a ledger stores",
        ]
    print_result(result, (sanitize_line(line, 1000) for line in lines))


@click.command("migrate")
@click.option("--to", "url", required=True, metavar="URL", help="An empty PostgreSQL database.")
@pass_team
async def migrate_stores(team: Team, url: str) -> None:
    """Move the graph and the ledger to PostgreSQL. Stop the daemon first."""
    with _report_progress() as progress:
        result = await migration.migrate_to_postgres(team.stores, url, progress)
    lines = [
        f"Copied and checked {format_count(sum(result.rows.values()), 'row')} in {result.db}",
        f"{format_count(result.waiting, 'waiting event')} copied;"
        f" local routes belong to {result.host}",
        "Now set db to that URL for the daemon and every agent; the SQLite files accept no mail",
    ]
    print_result(result, (sanitize_line(line, 1000) for line in lines))
