"""The file in which a daemon reports its health to other processes on its host.

It is separate from the ledger, so that a daemon can report a ledger that it cannot write.
"""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from wake_daemon.config.settings import Settings
from wake_daemon.core.times import format_duration

INTERVAL_SECONDS = 2.0
TIMEOUT_SECONDS = 15.0
FILE_NAME = "daemon.heartbeat"
MIN_FILE_BYTES = 4096


class Heartbeat(msgspec.Struct):
    pid: int
    monotonic_time: float  # shared by a host's processes, and unaffected by setting the clock
    error: str | None
    configured_agents: dict[str, list[str]]  # the daemon's settings may differ from a reader's
    graph_name: str = ""  # several PostgreSQL databases can have the same state directory


def get_configured_agents(settings: Settings) -> dict[str, list[str]]:
    return {
        "alert_agent": [settings.alert_agent] if settings.alert_agent else [],
        "coordinator": [settings.coordinator] if settings.coordinator else [],
        "team": list(settings.team),
    }


def read_heartbeat(state_dir: str, pid: int) -> Heartbeat | None:
    """Return the latest heartbeat of process `pid`, or None if it has written none."""
    for _ in range(3):  # a read that overlaps a write can return parts of two heartbeats
        with suppress(FileNotFoundError, msgspec.DecodeError):
            heartbeat = msgspec.json.decode(Path(state_dir, FILE_NAME).read_bytes(), type=Heartbeat)
            return heartbeat if heartbeat.pid == pid else None
    return None


def get_health_error(heartbeat: Heartbeat) -> str | None:
    """Return why the daemon that wrote `heartbeat` is unhealthy, or None if it is healthy."""
    daemon_name = f"the daemon (pid {heartbeat.pid})"
    age_seconds = time.monotonic() - heartbeat.monotonic_time
    if age_seconds > TIMEOUT_SECONDS:
        return (
            f"{daemon_name} is not responding:"
            f" its last heartbeat was {format_duration(age_seconds)} ago;"
            f" if it was suspended, run `kill -CONT {heartbeat.pid}`, otherwise restart it"
        )
    return f"{daemon_name} is blocked: {heartbeat.error}" if heartbeat.error else None
