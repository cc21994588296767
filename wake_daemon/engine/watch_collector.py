"""Reports the watches that cannot report themselves: those in a sandbox, and killed ones."""

from contextlib import suppress

import structlog

from wake_daemon.core.errors import Refused
from wake_daemon.harnesses import shell
from wake_daemon.services.watches import reporting
from wake_daemon.store.ledger import sessions
from wake_daemon.store.stores import Stores
from wake_daemon.system.watch_files import WatchDirectory

POLL_SECONDS = 1.0
IDLE_POLL_SECONDS = 5.0
PRUNE_INTERVAL_SECONDS = 3600.0


class WatchCollector:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._polled_at = self._next_prune_at = 0.0
        self._poll_seconds = POLL_SECONDS
        self._failed_names: set[str] = set()  # so that each is logged once

    async def collect_watches(self) -> None:
        """Do nothing if an earlier call in the same poll interval has succeeded."""
        settings, now = self._stores.settings, self._stores.clock.get_time()
        if now // self._poll_seconds == self._polled_at // self._poll_seconds:
            return
        bindings = await self._stores.ledger.run_short_read(
            sessions.list_bindings, settings.hostname
        )
        owners_by_path: dict[str, str | None] = {reporting.get_state_path(settings): None}
        for binding in shell.list_exclusive_bindings(bindings):
            owners_by_path[reporting.get_project_path(binding)] = binding.agent
        is_prune_due = now >= self._next_prune_at
        is_active = any(owners_by_path.values())  # a sandboxed watch is registered only here
        for path, owner in owners_by_path.items():
            with suppress(OSError), WatchDirectory(path) as directory:
                for name in directory.list_names("json"):
                    is_active = True
                    await self._collect_watch(directory, name, owner)
                if is_prune_due:
                    directory.prune_logs(now - settings.keep_history)
        if is_prune_due:
            self._next_prune_at = now + PRUNE_INTERVAL_SECONDS
        self._polled_at, self._poll_seconds = now, POLL_SECONDS if is_active else IDLE_POLL_SECONDS

    async def _collect_watch(self, directory: WatchDirectory, name: str, owner: str | None) -> None:
        """`owner` is the only agent that `directory` may hold watches of, or None for any."""
        try:
            is_running = directory.is_log_locked(name)  # first: the result precedes the unlock
            watch = directory.read_record(name)
            if owner not in (None, watch.agent):
                raise Refused(f"the directory is that of {owner}, not of {watch.agent!r}")
            if watch.result or directory.has_file(name, "log"):  # a watcher restores a deleted log
                await reporting.report_watch(self._stores, directory, watch, is_running)
        except FileNotFoundError:
            pass  # its watcher has just reported it
        except (OSError, ValueError, RecursionError, Refused) as error:
            if name not in self._failed_names:
                self._failed_names.add(name)
                structlog.get_logger().warning(
                    "cannot report a watch", directory=directory.path, name=name, cause=str(error)
                )
