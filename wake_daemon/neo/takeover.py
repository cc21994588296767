"""Replaces Neo's wake daemon: resumes from its cursor, and keeps its cursor file up to date."""

import os
from collections.abc import Mapping
from pathlib import Path

import structlog

from wake_daemon.config.settings import Settings
from wake_daemon.core.agent_state import Paused
from wake_daemon.core.delivery import DAEMON_TARGET
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.core.events import Event
from wake_daemon.core.log_position import LogPosition, ReadProgress
from wake_daemon.core.names import BROADCAST
from wake_daemon.core.reasons import Reason
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.engine.daemon import Daemon
from wake_daemon.engine.sources.alerts import AlertSource
from wake_daemon.engine.sources.all_idle import AllIdleSource
from wake_daemon.engine.sources.backlog import Backlog
from wake_daemon.engine.supervisor import Loop
from wake_daemon.neo import NEO_DAEMON_NOTICE_KEY
from wake_daemon.neo.files import Checkout, DaemonFiles
from wake_daemon.neo.role_mail import RoleMailLoop
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, log, neo, subscriptions
from wake_daemon.store.ledger import alerts, checkpoints, delivery_state, event_queue

POLL_INTERVAL_SECONDS = 1.0
ANNOUNCED_BY_NEO = Reason.from_text("Neo's daemon announced it")
# Neo's daemon advances its watermark on these routes too, although it delivers nothing to them.
TRANSPORTS_UNKNOWN_TO_NEO = ("webhook", "command", "stdout", "harness")
CONFLICT_MESSAGE = (
    "Neo's wake daemon is running (pid {0}); set NEO_ORCHESTRATOR_BRIDGE_DAEMON_ENABLED=false,"
    " restart Neo's orchestrator, and `kill {0}` if it is still running"
)


def check_graph_path(settings: Settings) -> None:
    """Raise `Refused` if `settings.neo` is set and `settings.db` is not that checkout's graph."""
    if not settings.neo:
        return
    if settings.is_clustered:
        raise Refused("Neo keeps its graph in a SQLite file; omit --db or --neo")
    if os.path.realpath(neo_db := Checkout(settings.neo).db) != os.path.realpath(settings.db):
        # Otherwise a `log_id` of another graph would be written to Neo's cursor file.
        raise Refused(
            f"Neo's graph is {neo_db}, but `db` is set to {settings.db};"
            " unset `db`, or set NEO_MEMORY_DB_PATH as Neo has it"
        )


async def attach_takeover(daemon: Daemon) -> None:
    """Install the Neo integration. Call it after `check_graph_path`, before the daemon runs."""
    settings = daemon.stores.settings
    if settings.is_clustered:
        return
    daemon.log_source.setup_hooks.append(lambda: neo.attach_triggers(daemon.stores.graph))
    # Before any refusal, so that Task moves are recorded while the operator stops Neo's daemon.
    await neo.attach_triggers(daemon.stores.graph)
    if settings.neo:
        checkout = Checkout(settings.neo)
        files = checkout.daemon_files
        daemon.loops.append(RoleMailLoop(daemon.stores))
        daemon.get_source(AllIdleSource).is_allowed = checkout.is_nudge_allowed
        if checkout.has_webhook_delivery():
            daemon.subscriptions.targets = (DAEMON_TARGET,)
            structlog.get_logger().info("a2a-webhook routes are delivered by Neo's server")
    elif (files := DaemonFiles(Path(settings.state_dir))).read_cursor() is None:
        return
    if neo_process := files.find_daemon():
        raise Refused(CONFLICT_MESSAGE.format(neo_process.pid))
    takeover = Takeover(daemon, files)
    await takeover.resume_from_neo()
    daemon.loops.append(takeover)
    daemon.log_source.get_external_drop_reason = takeover.get_drop_reason
    daemon.attempts.observers.append(lambda *_: takeover.notifier.notify_waiter())


class Takeover(Loop):
    def __init__(self, daemon: Daemon, files: DaemonFiles) -> None:
        super().__init__("takeover", self.run_step)
        self._daemon, self._files = daemon, files
        self._watermarks: Mapping[str, int] = {}
        self._neo_log_id = 0  # the last row that Neo's daemon handled; 0 once the cursor passes it
        self._published_log_id: int | None = None

    def get_drop_reason(self, subscription: Subscription, event: Event) -> Reason | None:
        if event.log_id <= self._watermarks.get(subscription.id, 0):
            return ANNOUNCED_BY_NEO
        return None

    async def run_step(self) -> float:
        daemon = self._daemon
        ledger = daemon.stores.ledger
        if neo_process := self._files.find_daemon():
            self._set_suspended(True)
            active_alerts = await ledger.run_short_read(alerts.list_alerts)
            if all(alert.key != NEO_DAEMON_NOTICE_KEY for alert in active_alerts):
                text = f"every wake is held: {CONFLICT_MESSAGE.format(neo_process.pid)}"
                await ledger.run_write(
                    alerts.add_notice, *NEO_DAEMON_NOTICE_KEY, text, daemon.stores.clock.get_time()
                )
                daemon.get_source(AlertSource).notifier.notify_waiter()
            return POLL_INTERVAL_SECONDS
        if daemon.log_source.is_suspended:
            await self.resume_from_neo()
        cursor = await ledger.run_short_read(checkpoints.get_cursor)
        # While ours is behind, the file keeps Neo's cursor, so a restart reloads the watermarks.
        is_behind = daemon.dispatcher.read_progress.is_behind
        if cursor and (cursor.log_id >= self._neo_log_id or not is_behind):
            self._watermarks, self._neo_log_id = {}, 0
            self._publish_cursor(cursor.log_id)
        return POLL_INTERVAL_SECONDS

    def _set_suspended(self, is_suspended: bool) -> None:
        for loop in (self._daemon.log_source, self._daemon.dispatcher):
            loop.is_suspended = is_suspended
            loop.notifier.notify_waiter()

    def _publish_cursor(self, log_id: int) -> None:
        try:
            if log_id != self._published_log_id:
                self._files.write_cursor(log_id)
            self._published_log_id = log_id
        except OSError as error:  # a stale cursor file is safe, so delivery continues
            raise Unavailable(f"cannot write Neo's lastSyncId: {error.strerror}") from None

    async def resume_from_neo(self) -> None:
        """Import the progress that Neo's daemon has made beyond the ledger's cursor, if any."""
        graph, ledger = self._daemon.stores.graph, self._daemon.stores.ledger
        ledger_cursor = await ledger.run_short_read(checkpoints.get_cursor)
        neo_cursor = self._files.read_cursor()
        if ledger_cursor is None or (neo_cursor or 0) > ledger_cursor.log_id:
            log_summary = await graph.run_short_read(log.summarize_log)
            neo_cursor = (
                log_summary.first - 1 if neo_cursor is None else min(neo_cursor, log_summary.head)
            )
            await self._record_announced_mail(
                await self._load_watermarks(neo_cursor, log_summary.head)
            )
            self._neo_log_id = max([neo_cursor, *self._watermarks.values()])
            if ledger_cursor is None:
                await self._initialize_ledger(neo_cursor)
            self._daemon.dispatcher.set_read_progress(ReadProgress(is_behind=True))
            structlog.get_logger().info("resuming from the cursor of Neo's daemon", row=neo_cursor)
        await ledger.run_write(alerts.remove_notice, *NEO_DAEMON_NOTICE_KEY)
        self._published_log_id = None
        self._set_suspended(False)

    async def _load_watermarks(self, cursor: int, head: int) -> list[Subscription]:
        """Load Neo's watermarks, and return the subscriptions that have a valid one."""
        active, _ = await self._daemon.stores.graph.run_read(subscriptions.load_subscriptions)
        stored = self._files.read_watermarks()
        if stored is None:  # corrupt file: assume that everything up to `cursor` was announced
            stored = {subscription.id: cursor for subscription in active}
        served = [
            subscription
            for subscription in active
            if subscription.destination
            and subscription.destination.adapter not in TRANSPORTS_UNKNOWN_TO_NEO
            and 0 < stored.get(subscription.id, 0) <= head  # a higher one belongs to a replaced log
        ]
        self._watermarks = {subscription.id: stored[subscription.id] for subscription in served}
        return served

    async def _record_announced_mail(self, served: list[Subscription]) -> None:
        """Store a deduplication key for announced unread mail, which Neo logs again each day.

        Mail above the watermark gets no key: it was in an open coalescing window when Neo's
        daemon stopped, and must still be delivered.
        """
        graph, ledger = self._daemon.stores.graph, self._daemon.stores.ledger
        await ledger.run_write(event_queue.add_routes, served)
        backlog, unread = Backlog(), []
        backlog.add_subscriptions(served)
        while backlog.route_ids:
            unread += (await graph.run_read(backlog.load_page, 0))[0]
        # Loaded last, because mail without an arrival row counts as older than the log.
        message_ids = [entry.event.source_id for entry in unread]
        arrivals = await graph.run_read(neo.load_arrival_rows, message_ids) if unread else {}

        def is_announced(subscription: Subscription, message_id: str) -> bool:
            broadcast_row = arrivals.get((message_id, BROADCAST), 0)
            row = arrivals.get((message_id, subscription.owner), broadcast_row)
            return row <= self._watermarks[subscription.id]

        announced_entries = [
            event_queue.QueueEntry(subscription, event, ANNOUNCED_BY_NEO)
            for subscription, event, *_ in unread
            if is_announced(subscription, event.source_id)
        ]
        await ledger.run_write(
            event_queue.enqueue_entries, announced_entries, self._daemon.stores.clock.get_time()
        )

    async def _initialize_ledger(self, log_id: int) -> None:
        graph = self._daemon.stores.graph
        position = await graph.run_short_read(log.find_position, log_id) or LogPosition(log_id)
        # Neo's daemon never wakes an agent with this status.
        paused_ids = [
            agent.id
            for agent in await graph.run_read(agents.list_agents)
            if agent.status == "operator_benched"
        ]
        now = self._daemon.stores.clock.get_time()

        async def store_initial_state(tx: Transaction) -> None:
            await checkpoints.set_value(tx, "cursor", position)
            for agent_id in paused_ids:
                await delivery_state.report_agent(tx, agent_id, Paused(), now)

        await self._daemon.stores.ledger.run_write(store_initial_state)
