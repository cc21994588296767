"""The loops that check the daemon's resources and publish its health."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from wake_daemon.core.errors import Unavailable, WakeError
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.engine.daemon import Daemon
from wake_daemon.engine.supervisor import Loop, get_descriptor_shortage
from wake_daemon.services import heartbeat
from wake_daemon.store.ledger import checkpoints

HEARTBEAT_LOOP = "heartbeatpublisher"
PROBE_INTERVAL_SECONDS = 5.0
SLOW_STEP_SECONDS = 20.0  # longer than a store's lock timeout, whose error names the cause


@contextmanager
def monitor_health(daemon: Daemon) -> Iterator[None]:
    """Add the health loops to `daemon`. Run the daemon inside the block."""
    path = Path(daemon.stores.settings.state_dir, heartbeat.FILE_NAME)

    async def probe_resources() -> float:
        """Detect an unwritable ledger or a descriptor shortage while no wake is pending."""
        if shortage := get_descriptor_shortage():
            raise Unavailable(shortage)
        try:
            await daemon.stores.ledger.run_write(checkpoints.acquire_write_lock)
        except WakeError as error:  # a failed probe must not end the daemon
            raise Unavailable(str(error)) from error
        return PROBE_INTERVAL_SECONDS

    async def publish_heartbeat() -> float:
        """Overwrite the file in place, unsynced, which needs no new descriptor or disk block."""
        record = heartbeat.Heartbeat(
            pid=os.getpid(),
            monotonic_time=time.monotonic(),
            error=_get_error(daemon),
            configured_agents=heartbeat.get_configured_agents(daemon.stores.settings),
            graph_name=daemon.stores.graph.name,
        )
        try:
            size = max(os.fstat(file.fileno()).st_size, heartbeat.MIN_FILE_BYTES)
            os.pwrite(file.fileno(), msgspec.json.encode(record).ljust(size), 0)
        except OSError as error:
            raise Unavailable(f"cannot write {path}: {error.strerror}") from error
        return heartbeat.INTERVAL_SECONDS

    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        daemon.loops += [
            Loop("resourceprobe", probe_resources),
            Loop(HEARTBEAT_LOOP, publish_heartbeat),
        ]
        yield


def _get_error(daemon: Daemon) -> str | None:
    for loop in daemon.loops:
        if loop.error_message and loop.name != HEARTBEAT_LOOP:
            return sanitize_line(loop.error_message, 400)
    if slow_loop_names := daemon.list_stuck_loops(SLOW_STEP_SECONDS):
        return (
            f"a step of its {slow_loop_names[0]} loop has run for over {SLOW_STEP_SECONDS:g} s;"
            " check the database for locks"
        )
    return None
