"""The real SQL on SQLite in memory, with a boundary on each side of every commit."""

import asyncio
from contextlib import asynccontextmanager

import apsw

from tests.support.sqlite import copy_database
from wake_daemon.core.errors import Unavailable
from wake_daemon.store.db import Database
from wake_daemon.store.db.sqlite import Connection
from wake_daemon.store.graph.schema import GRAPH
from wake_daemon.store.stores import Stores
from wake_daemon.system.notifier import ChangeNotifier


class SimulatedDisk:
    """The contents of a database, which persist across simulated crashes."""

    def __init__(self, schema, clock, on_commit):
        self.schema, self.on_commit = schema, on_commit
        self.tx, self.version, self.watchers = Connection(":memory:"), 0, []
        self.tx.raw.execute("PRAGMA foreign_keys = ON")
        self.tx.raw.create_scalar_function("unixepoch", lambda _: clock.get_monotonic_time(), 1)

    def run_sql(self, statement, *params):
        return self.tx.raw.execute(statement, params).fetchall()

    def create_backup(self):
        return copy_database(self.tx.raw, apsw.Connection(":memory:"))

    def record_change(self, sends_event, writer=None):
        self.version += 1
        for store, notifier in self.watchers if sends_event else ():
            if store is not writer or store.notifies_watchers:
                notifier.notify_waiter()


class SimulatedDatabase(Database):
    """One process's connection to a `SimulatedDisk`."""

    def __init__(self, disk):
        super().__init__(disk.schema.title, disk.schema)
        self.name, self._disk = disk.schema.title, disk

    async def open_connection(self):
        await self.migrate_schema()

    @asynccontextmanager
    async def _open_transaction(self):
        process, task, tx = asyncio.get_running_loop(), asyncio.current_task(), self._disk.tx
        is_outermost = task not in process.transaction_tasks
        tx.raw.execute("BEGIN")
        process.transaction_tasks.add(task)
        try:
            yield tx
        finally:
            tx.roll_back()
            if is_outermost:
                process.transaction_tasks.remove(task)

    async def run_read(self, operation, *args, **kwargs):
        if await asyncio.get_running_loop().pause_at_boundary("before a read"):
            raise Unavailable("locked")
        async with self._open_transaction() as tx:
            return await operation(tx, *args, **kwargs)

    run_short_read = run_read

    @asynccontextmanager
    async def _open_write_transaction(self):
        pause_at_boundary = asyncio.get_running_loop().pause_at_boundary
        has_fault = await pause_at_boundary("before a commit")
        async with self._open_transaction() as tx:
            yield tx
            if has_fault:
                raise Unavailable("the disk is full")
            tx.raw.execute("COMMIT")
        self._disk.on_commit(self._disk, self)
        if await pause_at_boundary("after a commit"):
            raise Unavailable("the connection was lost after the commit")

    async def watch_changes(self, on_change, poll_seconds, use_events):
        seen_version, notifier = None, ChangeNotifier()
        self._disk.watchers.append((self, notifier))
        try:
            while True:
                if seen_version != (seen_version := self._disk.version):
                    on_change()
                await notifier.wait_for_change(poll_seconds)
        finally:
            self._disk.watchers.remove((self, notifier))


class SimulatedStores(Stores):
    def __init__(self, settings, clock, graph, ledger):
        super().__init__(settings, clock)
        self.graph, self.ledger = SimulatedDatabase(graph), SimulatedDatabase(ledger)

    def _is_absent(self, schema):
        return False

    async def _connect_store(self, schema):
        """Lets the product's `open_for_daemon` verify and bind the simulated stores."""
        store = self.graph if schema is GRAPH else self.ledger
        self._connected[schema.name] = store
        return store
