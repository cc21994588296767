"""Reloads the settings of a running daemon. A failed reload leaves the old settings in effect."""

import asyncio
import os
import time
from collections.abc import Callable

import structlog
from msgspec.structs import asdict, replace

from wake_daemon.config import logging_setup
from wake_daemon.config.settings import Settings
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.core.reasons import BUDGET_HOLDS, HoldKind
from wake_daemon.engine.daemon import Daemon
from wake_daemon.engine.systemd import SystemdNotifier
from wake_daemon.store.ledger import delivery_state

log = structlog.get_logger()
# These are read once, when a store, a socket, a file watcher or a transport is opened.
RESTART_SETTINGS = {
    "db",
    "state_dir",
    "neo",
    "listen",
    "host",
    "poll",
    "file_events",
    "webhook_timeout",
    "command_timeout",
}
SETTING_HOLDS = {HoldKind.COALESCING, *BUDGET_HOLDS}  # their times were computed from settings


async def reload_on_signal(
    sighup: asyncio.Event,
    daemon: Daemon,
    load_settings: Callable[[], Settings],
    systemd: SystemdNotifier,
) -> None:
    """Reload at each SIGHUP. Return, which stops the daemon, if its terminal has been closed."""
    had_terminal = os.isatty(2)
    while await sighup.wait() and os.isatty(2) == had_terminal:
        sighup.clear()
        systemd.send_state(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            await apply_settings(daemon, load_settings())
        except (Refused, Unavailable, OSError) as error:
            log.error("the reload failed, and the old settings stay", cause=str(error))
        systemd.send_state("READY=1")


async def apply_settings(daemon: Daemon, new_settings: Settings) -> None:
    stores, old_settings = daemon.stores, daemon.stores.settings
    changed = {
        name: value
        for name, value in asdict(new_settings).items()
        if value != getattr(old_settings, name)
    }
    applied = {name: value for name, value in changed.items() if name not in RESTART_SETTINGS}
    stores.settings = replace(old_settings, **applied)
    try:
        await stores.ledger.run_write(
            delivery_state.expedite_routes, stores.clock.get_time(), SETTING_HOLDS
        )
    except Unavailable:
        stores.settings = old_settings
        raise
    logging_setup.configure_logging(new_settings.log_level)
    daemon.notify_loops()
    # Only names are logged, because a value may contain a password.
    log.info("reloaded", changed=list(applied))
    if deferred_names := sorted(changed.keys() & RESTART_SETTINGS):
        log.warning("these settings need a restart", settings=deferred_names)
