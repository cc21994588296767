"""Assembles a daemon from its parts and runs it until SIGTERM or SIGINT."""

import asyncio
import faulthandler
import gc
import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any

import structlog

from wake_daemon.config import logging_setup
from wake_daemon.config.settings import Settings
from wake_daemon.core.errors import Unavailable
from wake_daemon.engine import health, reload
from wake_daemon.engine.attempts import MAX_IN_FLIGHT
from wake_daemon.engine.daemon import Daemon
from wake_daemon.engine.systemd import SystemdNotifier
from wake_daemon.neo import takeover
from wake_daemon.store.db import Database
from wake_daemon.store.db.base import NeverConnectedError
from wake_daemon.store.graph import agents, neo, subscriptions
from wake_daemon.store.stores import Stores, UpgradeBlocked
from wake_daemon.system import locks
from wake_daemon.transport_registry import TransportRouter

log = structlog.get_logger()
STORE_RETRY_SECONDS = 0.5


async def run_daemon(
    load_settings: Callable[[], Settings],
    start_server: Callable[[Daemon], Coroutine[Any, Any, None]],
) -> None:
    systemd, reload_requested, loop = SystemdNotifier(), asyncio.Event(), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, reload_requested.set)
    settings = load_settings()
    logging_setup.configure_logging(settings.log_level)
    faulthandler.enable()  # the watchdog's SIGABRT then leaves a stack in the log
    _raise_descriptor_limit(4 * MAX_IN_FLIGHT)
    async with AsyncExitStack() as stack:
        takeover.check_graph_path(settings)
        stores = Stores(settings)
        lock_stack = stack.enter_context(ExitStack())  # released after the stores are closed
        stack.push_async_callback(stores.close)
        await _wait_for_stores(stores)
        lock_stack.enter_context(locks.lock_state_directory(settings.state_dir))
        if not settings.is_clustered:
            lock_stack.enter_context(locks.lock_graph(settings.db))
        router = TransportRouter(stores)
        stack.push_async_callback(router.close)
        daemon = Daemon(stores, router)
        stack.enter_context(health.monitor_health(daemon))
        if not settings.is_clustered:  # a graph that is restored in place can lose its binding
            daemon.log_source.setup_hooks.append(stores.ensure_binding)
        await takeover.attach_takeover(daemon)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, daemon.stop)
        servers = [] if settings.listen == "off" else [start_server(daemon)]
        log.info("running", db=stores.graph.name, state_dir=settings.state_dir, pid=os.getpid())
        with suppress(Unavailable):
            await _log_setup_commands(stores.graph)
        gc.freeze()  # the objects loaded so far are permanent; exclude them from collections
        gc.set_threshold(10_000)  # a page of the log allocates thousands of acyclic objects
        reloads = reload.reload_on_signal(reload_requested, daemon, load_settings, systemd)
        await daemon.run_until_stopped(*servers, reloads, systemd.report_status(daemon))
    log.info("stopped")


async def _wait_for_stores(stores: Stores) -> None:
    """Open the graph and the ledger, and retry while either is temporarily unavailable."""
    logged_cause = None
    while True:
        try:
            await stores.open_for_daemon()
            if not stores.settings.is_clustered:
                await neo.attach_triggers(stores.graph)
            return
        except Unavailable as error:
            # A file's older daemon does not stop by itself, whereas a cluster's are restarted.
            is_blocked = isinstance(error, UpgradeBlocked) and not stores.settings.is_clustered
            if is_blocked or isinstance(error, NeverConnectedError):
                raise
            if logged_cause != str(error):
                logged_cause = str(error)
                log.warning("waiting for a store", cause=logged_cause)
        await asyncio.sleep(STORE_RETRY_SECONDS)


def _raise_descriptor_limit(required_count: int) -> None:
    """Raise the soft limit, typically 1,024: each attempt in flight holds a socket."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        required_count = min(required_count, hard_limit)
    if soft_limit < required_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_count, hard_limit))


async def _log_setup_commands(graph: Database) -> None:
    if await graph.run_short_read(subscriptions.list_ids):
        return
    # `make run` does not put the command on the PATH.
    program = "wake-daemon" if shutil.which("wake-daemon") else os.path.relpath(sys.argv[0])
    log.info("nobody is subscribed yet; try these in another terminal")
    if not await graph.run_short_read(agents.list_agents):
        log.info(f"  {program} agent add @alice @bob")
    log.info(f"  {program} subscribe @bob --stdout")
    log.info(f"  {program} send --as @alice --to @bob --subject Hello")
