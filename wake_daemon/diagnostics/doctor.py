"""Checks for conditions that prevent delivery. Each finding includes its fix."""

import asyncio
import os
import shlex
import shutil
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from errno import EADDRINUSE

from ulid import ULID

from wake_daemon.config.settings import parse_listen_address
from wake_daemon.core import limits, log_position
from wake_daemon.core.alerts import CONDITION_KINDS, split_alert_text
from wake_daemon.core.errors import Refused, WakeError
from wake_daemon.core.events import ALERT, Event
from wake_daemon.core.subscriptions import SubscriptionIndex
from wake_daemon.diagnostics import availability, trace
from wake_daemon.diagnostics.findings import Finding
from wake_daemon.diagnostics.status import (
    DAEMON_ALERT,
    SETTING_ALERT,
    AgentStatus,
    Status,
    get_status,
)
from wake_daemon.harnesses.shell import find_sandboxing_harness
from wake_daemon.store.db import Database, Transaction
from wake_daemon.store.db.sqlite_driver import get_sqlite_version
from wake_daemon.store.graph import agents, log, subscriptions
from wake_daemon.store.ledger import checkpoints, event_queue, route_status, streams
from wake_daemon.store.stores import Stores
from wake_daemon.system import disks
from wake_daemon.transport_registry import TransportRouter

MIN_FREE_BYTES = 200 << 20
CURSOR_TIMEOUT_SECONDS = 5.0  # for a lagging daemon to advance its cursor
POLL_INTERVAL_SECONDS = 0.1
ROUTE_CHECK_TIMEOUT_SECONDS = 30.0
MAX_WAIT_SECONDS = 3600
MAX_CONCURRENT_CHECKS = 32
TEST_WAKE_TEXT = "this is a test from `wake-daemon doctor`, and there is nothing to do"


async def run_checks(
    stores: Stores, wake_agent: str | None = None, timeout: float = 0
) -> AsyncIterator[Finding]:
    """Yield all findings, and wake only `wake_agent`. Later checks need both stores to open."""
    limits.validate_range("wait in seconds", timeout, 0, MAX_WAIT_SECONDS)
    settings, are_stores_usable = stores.settings, True
    library = "" if settings.is_clustered else f" (SQLite {get_sqlite_version()})"
    for area, database in (("graph", stores.graph), ("ledger", stores.ledger)):
        try:
            await database.verify_integrity()
            if settings.is_clustered or os.path.exists(database.name):
                yield Finding(area, "ok", database.name + library)
            else:
                fix = "check the db and state_dir settings; `wake-daemon run` creates it"
                yield Finding(area, "warning", f"{database.name} does not exist yet", fix)
        except WakeError as error:
            are_stores_usable = False
            yield _parse_problem(area, str(error), "check the db setting, and that its server runs")
    if not settings.is_clustered:
        for finding in _check_files([settings.db, settings.ledger_location]):
            yield finding
    if harness := find_sandboxing_harness():
        text = f"{harness.title}'s sandbox hides the processes and sockets of the routes"
        yield Finding("route", "problem", text, "run doctor outside the sandbox")
    elif are_stores_usable:
        status = await get_status(stores)
        for checks in (_check_daemon(stores, status), _check_routes(stores, status)):
            async for finding in checks:
                yield finding
    if wake_agent:
        for finding in await _send_test_wake(stores, wake_agent, timeout):
            yield finding


def _parse_problem(area: str, error_message: str, default_fix: str) -> Finding:
    """Convert an error message of the form `problem; fix` to a finding."""
    text, _, fix = error_message.partition("; ")
    return Finding(area, "problem", text, fix or default_fix)


def _check_files(paths: Sequence[str]) -> Iterator[Finding]:
    existing_paths = [os.path.realpath(path) for path in paths if os.path.isfile(path)]
    for path in existing_paths:
        if os.stat(path).st_mode & 0o077:
            fix = f"chmod 600 {shlex.quote(path)}*"
            yield Finding(
                "files", "warning", f"other users can read {path}, including any keys in it", fix
            )
    for directory in dict.fromkeys(map(os.path.dirname, existing_paths)):
        kind, free_bytes = disks.get_file_system_type(directory), shutil.disk_usage(directory).free
        text = f"{directory} is on {kind or 'a disk'}, with {free_bytes >> 20:,} MB free"
        if kind in ("tmpfs", "ramfs"):
            yield Finding(
                "files", "warning", text, "a reboot empties it: move the stores to a disk"
            )
        elif free_bytes < MIN_FREE_BYTES:
            yield Finding("files", "warning", text, "free some space, or `wake-daemon compact`")
        else:
            yield Finding("files", "ok", text)


async def _check_daemon(stores: Stores, status: Status) -> AsyncIterator[Finding]:
    daemons = await availability.get_daemon_availability(stores)
    if not daemons.is_running:
        fix = "start one with `wake-daemon run`, or `wake-daemon service install`"
        yield Finding("daemon", "problem", "no daemon is running", fix)
    elif daemons.health_error:
        fix = "remove the cause; the daemon retries by itself"
        yield _parse_problem("daemon", daemons.health_error, fix)
    elif status.behind and not await _wait_for_cursor_advance(stores.ledger, status.cursor):
        text = f"it is running, but has not read past log row {status.cursor} of {status.head}"
        yield Finding("daemon", "problem", text, "read its log, then restart it")
    else:
        location = ", ".join(f"on {each.host}" for each in status.hosts) or f"as pid {status.pid}"
        yield Finding("daemon", "ok", f"running {location}")
    if not daemons.is_running and _is_address_in_use(stores.settings.listen):
        text = f"{stores.settings.listen} is in use, possibly by the daemon of another graph"
        yield Finding("daemon", "problem", text, "set `listen` to a free port, or to off")
    if cursor := await stores.ledger.run_short_read(checkpoints.get_cursor):
        change, _ = log_position.detect_log_change(
            cursor, await stores.graph.run_short_read(log.summarize_log, cursor.log_id)
        )
        if change is not log_position.LogChange.INTACT:
            fix = "check that `db` names the right graph; if it does, the daemon recovers by itself"
            yield Finding("graph", "warning", f"its log was {change.name.lower()}", fix)
    if status.paused:
        yield Finding("daemon", "warning", "the team is paused", "wake-daemon resume")
    for alert in status.alerts:
        if alert.kind == DAEMON_ALERT:
            continue  # reported above
        text, fix = split_alert_text(alert.text)
        if alert.kind == SETTING_ALERT:
            yield Finding("alert", "warning", text, fix)
        elif alert.kind in CONDITION_KINDS or alert.text == daemons.neo_daemon_notice:
            yield Finding("alert", "problem", text, fix or "see `wake-daemon status`")
        else:
            yield Finding("alert", "warning", alert.text, "this notice expires after a day")


async def _wait_for_cursor_advance(ledger: Database, log_id: int) -> bool:
    deadline = time.monotonic() + CURSOR_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        cursor = await ledger.run_short_read(checkpoints.get_cursor)
        if cursor and cursor.log_id != log_id:
            return True
    return False


def _is_address_in_use(listen: str) -> bool:
    try:
        if address := parse_listen_address(listen):
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            socket.create_server(address, family=family).close()
    except OSError as error:
        return error.errno == EADDRINUSE
    return False


async def _check_routes(stores: Stores, status: Status) -> AsyncIterator[Finding]:
    subscribed, malformed = await stores.graph.run_read(subscriptions.load_subscriptions)
    for line in malformed:
        yield Finding(
            "route", "problem", f"malformed {line}", "remove it with `wake-daemon unsubscribe ID`"
        )
    if not status.agents:
        yield Finding("agent", "warning", "there are no agents", "wake-daemon agent add @alice")
    index = SubscriptionIndex(
        each for each in subscribed if not availability.get_unserved_reason(each)
    )
    router = TransportRouter(stores)
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)

    async def check_route(route: route_status.RouteStatus) -> Finding:
        name, subscribers = f"{route.agent} by {route.label}", index.by_route.get(route.id)
        if route.label == availability.STREAM_LABEL:
            return Finding("route", "ok", name)
        destination = subscribers[-1].destination if subscribers else None
        if route.unserved or not destination:
            fix = availability.suggest_route(route.agent)
            if subscribers:
                fix = "start a daemon on that host"
            return Finding("route", "warning", f"{name}: {route.unserved or 'unsubscribed'}", fix)
        if route.is_disabled:
            return _parse_problem("route", f"{name}: {route.reason}", "its next attempt is due")
        if route.host not in ("", stores.settings.hostname):
            return Finding("route", "ok", f"{name}: run doctor on {route.host} to check it")
        try:
            async with semaphore, asyncio.timeout(ROUTE_CHECK_TIMEOUT_SECONDS):
                error_message = await router.check_route(route.agent, destination)
        except Exception as error:  # the other routes are still checked; its text may hold a key
            error_message = f"the check failed ({type(error).__name__})"
        if error_message:
            return _parse_problem(
                "route", f"{name}: {error_message}", availability.suggest_route(route.agent)
            )
        if route.failing:
            fix = f"fix its receiver; `wake-daemon resume {route.agent}` retries at once"
            return Finding("route", "problem", f"{name}: its attempts fail: {route.reason}", fix)
        if route.dead:
            return Finding(
                "route", "warning", f"{name}: it has dead wakes", "wake-daemon dead list"
            )
        return Finding("route", "ok", name)

    try:
        checks = [
            [asyncio.ensure_future(check_route(route)) for route in agent.routes]
            for agent in status.agents
        ]
        for agent, route_checks in zip(status.agents, checks, strict=True):
            for finding in [*await asyncio.gather(*route_checks), *_check_agent(agent)]:
                yield finding
    finally:
        await router.close()


def _check_agent(agent: AgentStatus) -> Iterator[Finding]:
    if all(route.unserved for route in agent.routes):
        text = f"nothing can wake {agent.id}, who has {agent.unread:,} unread"
        is_problem = agent.routes or agent.unread  # an agent that only sends needs no route
        yield Finding(
            "agent",
            "problem" if is_problem else "warning",
            text,
            availability.suggest_route(agent.id),
        )
    if agent.paused:
        yield Finding("agent", "warning", f"{agent.id} is paused", f"wake-daemon resume {agent.id}")


async def _send_test_wake(stores: Stores, agent: str, timeout: float) -> list[Finding]:
    """Wake `agent` on each of its routes, and report the outcomes within `timeout` seconds."""
    name = await stores.graph.run_short_read(agents.resolve_agent, agent)
    owned = await stores.graph.run_short_read(subscriptions.list_owned, name)
    served = [each for each in owned if not availability.get_unserved_reason(each)]
    daemons = await availability.get_daemon_availability(stores)
    if not served and name not in daemons.stream_agents:
        raise Refused(f"nothing can wake {name}; {availability.suggest_route(name)}")
    # Otherwise the wake would be delivered whenever a daemon next starts.
    if halt_reason := daemons.halt_reason:
        raise Refused(f"no test wake was sent: {halt_reason}")
    event = Event(ALERT, f"TEST:{ULID()}", 0, {"kind": "test", "text": TEST_WAKE_TEXT})

    async def enqueue_event(tx: Transaction) -> None:
        await event_queue.enqueue_own_events(tx, served, [event], stores.clock.get_time())
        if name in daemons.stream_agents:
            await streams.enqueue_notices(tx, name, [event], stores.clock.get_time())

    await stores.ledger.run_write(enqueue_event)
    deadline = time.monotonic() + timeout
    while True:
        routes = await stores.ledger.run_short_read(route_status.load_route_statuses, name)
        entries = (await trace.build_trace(stores, event.source_id)).entries
        disabled_count = sum(routes[key].is_disabled for key in {each.route for each in served})
        waiting_count = sum(each.outcome == "waiting" for each in entries)
        if time.monotonic() > deadline or waiting_count <= disabled_count:
            break
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
    fix = f"follow it with `wake-daemon why {event.source_id}`"
    return [
        Finding("test", "ok", each.answer)
        if each.outcome == "woken"
        else Finding("test", "problem", f"{each.route}: {each.answer}", fix)
        for each in entries
    ]
