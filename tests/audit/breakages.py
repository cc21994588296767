"""Injected bugs, which prove that the simulation and the audit can fail."""

from msgspec.structs import replace
from ulid import ULID

from wake_daemon.core import tasks
from wake_daemon.engine.daemon import Daemon
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.store.db.sqlite import Connection
from wake_daemon.store.ledger import checkpoints


def break_deduplication_key():
    """Add the log id to the deduplication key, so that a rewritten edge is a new event."""
    run_query = Connection.run_query

    def run_with_wider_key(self, sql, *params):
        key = "UNIQUE (source_id, route"
        return run_query(self, sql.replace(key, f"{key}, log_id"), *params)

    Connection.run_query = run_with_wider_key


def break_cursor_atomicity():
    """Commit the cursor first, and the events after it."""
    dispatch = Dispatcher.dispatch_routes

    async def dispatch_in_two_commits(self, batch=None):
        if batch:
            await self.stores.ledger.run_write(checkpoints.set_value, "cursor", batch.position)
        await dispatch(self, batch)

    Dispatcher.dispatch_routes = dispatch_in_two_commits


def break_event_id_durability():
    """Send under an eventId that is only in memory, so that a crash loses it."""
    initialize = Daemon.__init__

    class VolatileIdTransport:
        def __init__(self, transport):
            self.transport, self.ids = transport, {}
            self.observe_turns = transport.observe_turns

        async def send_wake(self, wake):
            if wake.destination.adapter == "harness":  # its handover needs the stored eventId
                return await self.transport.send_wake(wake)
            volatile_id = self.ids.setdefault(wake.id, str(ULID()))
            return await self.transport.send_wake(replace(wake, id=volatile_id))

    def initialize_with_wrapper(self, stores, transport):
        initialize(self, stores, VolatileIdTransport(transport))

    Daemon.__init__ = initialize_with_wrapper


BREAKAGES = {
    "dedup-key": break_deduplication_key,
    "split-cursor": break_cursor_atomicity,
    "late-event-id": break_event_id_durability,
}


def break_move_check():
    """Accept any move, so that a worker can complete a Task after its lease has expired."""
    tasks.check_move = lambda *_: None


POOL_BREAKAGES = {"late-completion": break_move_check}
