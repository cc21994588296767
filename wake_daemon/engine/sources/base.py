"""The EventSource extension point."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from wake_daemon.core.events import Event
from wake_daemon.engine.dispatcher import Dispatcher, release_coalescing_routes
from wake_daemon.engine.event_types import EventType
from wake_daemon.engine.supervisor import Loop
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import event_queue, streams


class EventSource(Loop):
    """A loop that finds events and enqueues them. A subclass sets `name` and defines `run_step`.

    An event's `source_id` must be the same whenever the same fact is found again, also by another
    daemon or after a restart. The ledger then ignores the repeat.
    """

    name: str
    event_types: ClassVar[Mapping[str, EventType]] = {}  # by `Event.kind`

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(self.name, self.run_step)
        self.dispatcher, self.stores = dispatcher, dispatcher.stores
        self.subscriptions = dispatcher.subscriptions

    async def run_step(self) -> float:
        """Enqueue the events that have occurred, and return the seconds until the next call."""
        raise NotImplementedError

    async def enqueue_events(self, tx: Transaction, agent: str, events: Sequence[Event]) -> None:
        """Queue `events` on the routes and streams of `agent`, inside `ledger.run_write`."""
        subscriptions = self.subscriptions.by_owner.get(agent, [])
        now = self.stores.clock.get_time()
        await event_queue.enqueue_own_events(tx, subscriptions, events, now)
        await streams.enqueue_notices(tx, agent, events, now)
        self.dispatcher.schedule_write(release_coalescing_routes)  # queued behind this write
