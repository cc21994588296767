"""The settings and their defaults."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from wake_daemon.core.errors import Refused

Seconds = Annotated[float, Meta(ge=0, le=10 * 365 * 86400)]
Period = Annotated[float, Meta(gt=0, le=10 * 365 * 86400)]
Count = Annotated[int, Meta(ge=0)]


class Settings(Struct, frozen=True, kw_only=True):
    """config/wake-daemon.toml documents each field."""

    db: str
    state_dir: str
    neo: str = ""
    listen: str = "127.0.0.1:8377"
    allow_hosts: tuple[str, ...] = ()
    allow_webhooks: tuple[str, ...] = ()
    host: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    reply_policy: Literal["open", "blocked"] = "open"
    poll: Period = 1.0
    file_events: bool = True
    gap: Seconds = 5.0
    urgent_gap: Seconds = 1.0
    low_wait: Seconds = 120.0
    agent_budget: Count = 60
    team_budget: Count | None = None
    retry_for: Seconds = 86400.0
    webhook_timeout: Period = 15.0
    command_timeout: Period = 600.0
    team: tuple[str, ...] = ()
    coordinator: str = ""
    nudge: bool = True
    idle_threshold: Period = 600.0
    idle_cooldown: Seconds = 600.0
    stall_timeout: Seconds = 600.0
    alert_agent: str = ""
    held_alert: Period = 1800.0
    unseen_alert: Period = 120.0
    keep_history: Period = 7 * 86400.0

    @property
    def is_clustered(self) -> bool:
        return self.db.startswith(("postgresql://", "postgres://"))

    @property
    def ledger_location(self) -> str:
        return self.db if self.is_clustered else os.path.join(self.state_dir, "ledger.sqlite")

    @property
    def hostname(self) -> str:
        """The host whose local routes this process serves. Empty unless it is clustered."""
        return (self.host or os.uname().nodename) if self.is_clustered else ""


def parse_listen_address(listen: str) -> tuple[str, int] | None:
    if listen == "off":
        return None
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise Refused(f"listen must be HOST:PORT or off, got {listen!r}")
    return host.strip("[]"), int(port)
