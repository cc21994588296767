"""Copies a watch's state to the graph. Its watcher and any daemon may do so concurrently."""

import hashlib
import os

from wake_daemon.config.settings import Settings
from wake_daemon.core import watches
from wake_daemon.core.schedules import Schedule, ScheduleKind
from wake_daemon.services import sending
from wake_daemon.services.schedules import add_schedule, finish_watch
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import schedules
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.store.stores import Stores
from wake_daemon.system.watch_files import WatchDirectory

GRACE_SECONDS = 120.0  # from a watch's timeout to the due time of its schedule


def get_state_path(settings: Settings) -> str:
    """Return the directory of the watches that can write the stores."""
    name = "watches"
    if settings.is_clustered:  # several PostgreSQL graphs can share one state directory
        name += "-" + hashlib.sha256(os.fsencode(settings.db)).hexdigest()[:8]
    return os.path.join(settings.state_dir, name)


def get_project_path(binding: HarnessBinding) -> str:
    """Return the directory of the watches that run in the sandbox of `binding`."""
    return os.path.join(binding.directory, ".wake-daemon-watches")


async def register_watch(stores: Stores, directory: WatchDirectory, watch: watches.Watch) -> None:
    """Add the schedule of `watch` at most once, so that it stays canceled or finished."""
    draft = watches.build_overdue_draft(watch, directory.get_log_path(watch.name))
    schedule = Schedule(
        id=watch.schedule_id,
        kind=ScheduleKind.WATCH,
        sender=watch.agent,
        recipient=watch.agent,
        description=watch.command,
        created_at=watch.started_at,
        due_at=max(watch.started_at + watch.timeout, stores.clock.get_time()) + GRACE_SECONDS,
    )

    async def insert_schedule(tx: Transaction) -> None:
        await add_schedule(tx, stores.settings, schedule, draft)

    await sending.write_once(
        stores, watch.agent, schedule.id, draft, None, insert_schedule, type(None)
    )


async def report_watch(
    stores: Stores, directory: WatchDirectory, watch: watches.Watch, is_running: bool
) -> None:
    """Send the message of a watch that has ended. Delete its record if it ended or was canceled."""
    graph, now = stores.graph, stores.clock.get_time()
    if not (schedule := await graph.run_short_read(schedules.find_schedule, watch.schedule_id)):
        await register_watch(stores, directory, watch)
        schedule = await graph.run_short_read(schedules.find_schedule, watch.schedule_id)
    if schedule and is_running and not watch.result:
        if schedule.due_at < now + GRACE_SECONDS / 2:  # a suspend does not count as running time
            await graph.run_write(schedules.set_due_time, schedule.id, now + GRACE_SECONDS)
        return
    if schedule:
        output_end = directory.read_log_end(watch.name)
        draft = watches.build_final_draft(watch, directory.get_log_path(watch.name), output_end)
        await graph.run_write(finish_watch, stores.settings, schedule, draft, now)
    directory.delete_file(watch.name, "json")
