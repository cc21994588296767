"""The watcher: the parent of a watched command. As a program, it reads its job from stdin."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import msgspec
import uvloop

from wake_daemon.config.settings import Settings
from wake_daemon.core.errors import Unavailable, WakeError
from wake_daemon.core.watches import CommandResult, Watch
from wake_daemon.services.watches.reporting import report_watch
from wake_daemon.store.stores import Stores
from wake_daemon.system import logged_command, processes
from wake_daemon.system.watch_files import WatchDirectory

POLL_SECONDS = 1.0
RETRY_TIMEOUT_SECONDS = 600.0  # after that, the daemon finds the result in the record


class WatcherJob(msgspec.Struct):
    settings: Settings
    watch: Watch
    argv: list[bytes]
    directory_path: str
    log_descriptor: int
    is_read_only: bool  # it cannot write the stores, so only the daemon reports its state

    def get_log_path(self) -> str:
        with WatchDirectory(self.directory_path) as directory:
            return directory.get_log_path(self.watch.name)


def start_watcher(job: WatcherJob) -> None:
    argv = [sys.executable, "-P", "-m", __name__]
    processes.start_detached(argv, msgspec.json.encode(job), [job.log_descriptor])


class Watcher:
    def __init__(self, job: WatcherJob) -> None:
        self._job, self._watch, self._stores = job, job.watch, Stores(job.settings)
        self._stop_reason = ""

    async def run_job(self) -> None:
        for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                signal_number, self._request_stop, f"Watcher stopped by {signal_number.name}"
            )
        # In a thread, so that a locked store delays neither the output nor the timeout.
        command = asyncio.create_task(asyncio.to_thread(self._run_command))
        try:
            while not (await asyncio.wait([command], timeout=POLL_SECONDS))[0]:
                await self._report_state()
            await command
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_TIMEOUT_SECONDS):
                    while not await self._report_state():
                        await asyncio.sleep(POLL_SECONDS)
        finally:
            await self._stores.close()

    def _request_stop(self, reason: str) -> None:
        self._stop_reason = reason

    def _run_command(self) -> None:
        job, clock = self._job, self._stores.clock
        started_at = clock.get_monotonic_time()
        status = logged_command.run_command(
            job.argv, job.log_descriptor, self._watch.timeout, self._get_stop_reason
        )
        self._watch.result = CommandResult(status, clock.get_monotonic_time() - started_at)
        with suppress(OSError), self._open_directory() as directory:
            directory.write_record(self._watch)
            directory.prune_logs(clock.get_time() - job.settings.keep_history)

    def _get_stop_reason(self) -> str:
        with suppress(OSError), self._open_directory() as directory:
            if not directory.has_file(self._watch.name, "json"):
                return "Canceled"
        return self._stop_reason

    def _open_directory(self) -> WatchDirectory:
        """Create the files again if they were deleted, as `git clean` does in a project."""
        path, descriptor = self._job.directory_path, self._job.log_descriptor
        if not os.fstat(descriptor).st_nlink:
            with WatchDirectory(path, create=True) as directory:
                directory.restore_log(self._watch.name, descriptor)
                directory.write_record(self._watch)
        return WatchDirectory(path)

    async def _report_state(self) -> bool:
        """Return False if a retry may succeed."""
        try:
            if not self._job.is_read_only:
                with WatchDirectory(self._job.directory_path) as directory:
                    await report_watch(self._stores, directory, self._watch, is_running=True)
        except (WakeError, OSError) as error:
            return not isinstance(error, Unavailable)
        return True


if __name__ == "__main__":
    uvloop.run(Watcher(msgspec.json.decode(sys.stdin.buffer.read(), type=WatcherJob)).run_job())
