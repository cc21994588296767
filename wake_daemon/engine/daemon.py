"""Creates the daemon's loops and runs them."""

import os
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from wake_daemon.core.errors import WakeError
from wake_daemon.engine import pruner, read_marker, supervisor
from wake_daemon.engine.attempts import AttemptRunner
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.engine.live_subscriptions import LiveSubscriptions
from wake_daemon.engine.mail_indexer import MailIndexer
from wake_daemon.engine.sources import base, log, offers, registry
from wake_daemon.store.ledger import cluster
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport

Source = TypeVar("Source", bound=base.EventSource)


class Daemon(supervisor.Supervisor):
    def __init__(self, stores: Stores, transport: Transport) -> None:
        """`stores.open_for_daemon` must have been called."""
        self.stores, self.subscriptions = stores, LiveSubscriptions()
        self.attempts = AttemptRunner(stores, self.subscriptions, transport, registry.EVENT_TYPES)
        self.dispatcher = Dispatcher(stores, self.subscriptions, self.attempts)
        self.sources = {source.name: source(self.dispatcher) for source in registry.EVENT_SOURCES}
        self.log_source = self.get_source(log.LogSource)
        self._member = cluster.Member(self.dispatcher.id, stores.settings.hostname, os.getpid())
        super().__init__(
            [*self.sources.values(), self.dispatcher, supervisor.Loop("pruner", self.prune_history)]
        )
        self.loops.append(supervisor.Loop("turns", transport.observe_turns))
        apply_marks = partial(read_marker.apply_read_marks, stores, self.subscriptions)
        self.loops.append(supervisor.Loop("marks", apply_marks))
        self.mail_indexer = MailIndexer(stores, lambda: self.log_source.position)
        self.loops.append(supervisor.Loop("indexer", self.mail_indexer.run_step))

        self._lease_loop = supervisor.Loop("lease", self.renew_lease)
        if stores.settings.is_clustered:
            self.loops.append(self._lease_loop)
        stores.ledger.notifies_watchers = False  # our own commits would only wake our own loops

    def get_source(self, source_class: type[Source]) -> Source:
        return cast(Source, self.sources[source_class.name])

    async def prune_history(self) -> float:
        return await pruner.prune_ledger(self.stores, self.subscriptions)

    async def renew_lease(self) -> float:
        """Also detect the claims of daemons whose lease has expired."""
        await self.stores.ledger.run_write(cluster.renew_lease, self._member)
        if await self.stores.ledger.run_short_read(cluster.has_orphaned_claims, self._member.host):
            self.dispatcher.schedule_write(self.dispatcher.recover_claims)
        return cluster.LEASE_SECONDS / 5

    async def run_until_stopped(self, *background_jobs: Coroutine[Any, Any, None]) -> None:
        stores, settings = self.stores, self.stores.settings

        offer_source = self.get_source(offers.OfferSource)

        def handle_graph_change() -> None:
            self.log_source.notifier.notify_waiter()
            offer_source.schedule_step()

        def handle_ledger_change() -> None:
            offer_source.schedule_step()  # a member's turn may have ended
            self.dispatcher.notifier.notify_waiter()
            self.log_source.notifier.notify_waiter()  # the change may have been a replay

        if settings.is_clustered:  # before the first claim, or a peer would recover that claim
            await self.complete_step(self._lease_loop)
        try:
            await self.run_loops(
                stores.graph.watch_changes(
                    handle_graph_change, settings.poll, settings.file_events
                ),
                stores.ledger.watch_changes(
                    handle_ledger_change, settings.poll, settings.file_events
                ),
                *background_jobs,
            )
        finally:
            with suppress(WakeError):  # the next start recovers whatever this cannot record
                await self.dispatcher.finish_attempts(supervisor.SHUTDOWN_TIMEOUT_SECONDS)
                if settings.is_clustered:
                    await stores.ledger.run_write(cluster.release_lease, self._member)
