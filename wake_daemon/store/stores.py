"""The settings, the clock and both databases, each opened when it is first needed.

Opening the ledger verifies that it belongs to the graph, and upgrades both to the current format.
Opening only the graph does neither, so mail keeps working beside a daemon of an older release.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from wake_daemon.config.settings import Settings
from wake_daemon.core.binding import StoreBinding
from wake_daemon.core.errors import Broken, Unavailable
from wake_daemon.core.times import format_iso
from wake_daemon.store import binding
from wake_daemon.store.db import Database, Schema, Transaction, open_database
from wake_daemon.store.db.lazy import LazyDatabase
from wake_daemon.store.graph import binding as graph_binding
from wake_daemon.store.graph.schema import GRAPH
from wake_daemon.store.ledger import checkpoints, cluster
from wake_daemon.store.ledger.schema import LEDGER
from wake_daemon.store.mail_index.database import MailIndexDatabase
from wake_daemon.system import locks
from wake_daemon.system.clock import Clock

BindingFactory = Callable[[Transaction, Database | None, Settings], Awaitable[StoreBinding]]


class UpgradeBlocked(Unavailable):
    """A daemon of an older release is using the stores, so they cannot be migrated."""

    def __init__(self, ledger_name: str, daemon_description: str) -> None:
        super().__init__(
            f"{ledger_name} needs an upgrade, but a daemon of an older release is using it"
            f" ({daemon_description}); stop that daemon, and start it again with this release"
        )


class Stores:
    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self.settings = settings
        self.clock = clock or Clock()
        self._connected: dict[str, Database] = {}  # by schema name
        self._verified: dict[str, Database] = {}  # the subset that is ready for use
        self._upgraded_graph: Database | None = None  # known to have the current format
        self._open_lock = asyncio.Lock()
        self.graph: Database = LazyDatabase(settings.db, GRAPH, partial(self._find_store, GRAPH))
        self.ledger: Database = LazyDatabase(
            settings.ledger_location, LEDGER, partial(self._find_store, LEDGER)
        )
        self.mail_index = MailIndexDatabase(settings)

    def format_now(self) -> str:
        return format_iso(self.clock.get_time())

    async def open_for_daemon(self) -> None:
        """Create, verify and upgrade both stores, and never reopen them.

        A daemon's in-memory state describes these files, so their replacement is an error.
        """
        await self._find_store(LEDGER, create=True)
        await self._find_store(GRAPH, create=True)
        self.graph, self.ledger = self._verified[GRAPH.name], self._verified[LEDGER.name]

    async def upgrade_graph(self) -> None:
        """Call this before using a table that a graph in format 1 lacks."""
        if not await self.is_graph_current():
            await self._find_store(LEDGER, create=True)

    async def is_graph_current(self) -> bool:
        """Return whether the graph has the current format, without upgrading it."""
        if self._upgraded_graph and self._upgraded_graph is self._verified.get(GRAPH.name):
            return True
        if await self.graph.needs_migration():
            return False
        self._upgraded_graph = self._verified.get(GRAPH.name)
        return True

    async def verify_binding(self) -> bool:
        """Raise `Broken` unless the SQLite files belong together. Return whether both exist."""
        # The ledger first: it is created after the graph, possibly by a concurrent process.
        ledger = await self._connect_initialized_ledger()
        if self._is_absent(GRAPH) and not self.settings.neo:
            if ledger:
                await binding.require_unused_ledger(ledger, self.settings)
            return False
        await (await self._connect_store(GRAPH)).run_short_read(self._resolve_binding)
        return await self._connect_initialized_ledger() is not None

    async def ensure_binding(self) -> None:
        """Upgrade the SQLite files and record their binding, unless both are up to date."""
        graph = await self._connect_store(GRAPH)
        expected = await graph.run_short_read(self._resolve_binding)
        ledger = await self._connect_initialized_ledger()
        if (
            ledger is None
            or await ledger.needs_migration()
            or await graph.needs_migration()
            or await ledger.run_short_read(checkpoints.get_binding) != expected
            or await graph.run_short_read(graph_binding.get_binding) != expected
        ):
            await graph.run_write(self._write_binding, binding.resolve_binding)

    async def rebind_files(self) -> None:
        """Bind the SQLite files to each other, whatever each belonged to. Create absent ones."""
        await (await self._connect_store(GRAPH)).run_write(
            self._write_binding, binding.create_next_binding
        )

    async def close(self) -> None:
        await self.mail_index.close()
        self._verified.clear()
        while self._connected:
            await self._connected.popitem()[1].close()

    def _get_location(self, schema: Schema) -> str:
        return self.settings.db if schema is GRAPH else self.settings.ledger_location

    async def _find_store(self, schema: Schema, create: bool) -> Database | None:
        """Return the store ready for use, or None if it does not exist and `create` is false."""
        if schema.name in self._verified and not self._list_replaced_stores():
            return self._verified[schema.name]
        async with self._open_lock:
            for name in self._list_replaced_stores():
                self._verified.clear()
                await self._connected.pop(name).close()
            if schema.name not in self._verified:
                prepare = (
                    self._prepare_postgres if self.settings.is_clustered else self._prepare_file
                )
                if await prepare(schema, create):
                    self._verified[schema.name] = self._connected[schema.name]
            return self._verified.get(schema.name)

    def _list_replaced_stores(self) -> list[str]:
        return [name for name, database in self._connected.items() if database.is_replaced()]

    async def _prepare_file(self, schema: Schema, create: bool) -> bool:
        """Make the SQLite file of `schema` ready for use. Return whether it exists."""
        if schema is LEDGER:
            exists = await self.verify_binding()
        else:  # `_connect_store` reports a missing file of Neo's
            exists = bool(self.settings.neo) or not self._is_absent(GRAPH)
        if not exists and not create:
            return False
        if schema is LEDGER:
            await self.ensure_binding()
        elif await (graph := await self._connect_store(GRAPH)).get_version() == 0:
            await graph.migrate_schema()
        return True

    async def _prepare_postgres(self, schema: Schema, create: bool) -> bool:
        """One database holds both stores, so they need no binding and migrate atomically."""
        graph, requested = await self._connect_store(GRAPH), await self._connect_store(schema)
        if not await graph.needs_migration() and not await requested.needs_migration():
            return True
        graph_version = await graph.get_version()
        if graph_version == 0 and not create:
            return False
        ledger = await self._connect_store(LEDGER)

        async def migrate_stores(tx: Transaction) -> None:
            await tx.lock_schema()
            if 0 < await ledger.read_version(tx) < len(LEDGER.migrations):
                await tx.run_query("LOCK daemons")  # no daemon can take a lease until the commit
                if members := await cluster.list_live_members(tx):
                    raise UpgradeBlocked(ledger.name, f"pid {members[0].pid} on {members[0].host}")
            await graph.apply_migrations(tx)
            await ledger.apply_migrations(tx)

        try:
            await graph.run_write(migrate_stores)
        except UpgradeBlocked:
            if schema is LEDGER or graph_version == 0:
                raise
        return True

    def _is_absent(self, schema: Schema) -> bool:
        if self.settings.is_clustered or schema.name in self._connected:
            return False
        try:
            os.stat(self._get_location(schema))
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # opening reports others, such as EACCES
        return False

    async def _connect_store(self, schema: Schema) -> Database:
        """Connect without migrating. Create the SQLite file if it is absent."""
        if schema.name not in self._connected:
            location = self._get_location(schema)
            if schema is GRAPH and self.settings.neo and self._is_absent(GRAPH):
                raise Broken(f"Neo has no database at {location}; start Neo once first")
            self._connected[schema.name] = await open_database(location, schema)
        return self._connected[schema.name]

    async def _connect_initialized_ledger(self) -> Database | None:
        """Return the ledger, or None if its file is absent or has no tables yet."""
        if self._is_absent(LEDGER):
            return None
        ledger = await self._connect_store(LEDGER)
        return ledger if await ledger.get_version() > 0 else None

    async def _resolve_binding(self, graph_tx: Transaction) -> StoreBinding:
        return await binding.resolve_binding(
            graph_tx, await self._connect_initialized_ledger(), self.settings
        )

    async def _write_binding(self, graph_tx: Transaction, get_binding: BindingFactory) -> None:
        """Migrate both files and store a binding. An error in either rolls back both.

        The write lock of `graph_tx` serializes processes that each want to create its ledger.
        """
        new_binding = await get_binding(
            graph_tx, await self._connect_initialized_ledger(), self.settings
        )
        graph, ledger = await self._connect_store(GRAPH), await self._connect_store(LEDGER)

        async def update_ledger(tx: Transaction) -> None:
            await ledger.apply_migrations(tx)
            await checkpoints.set_value(tx, "binding", new_binding)

        with ExitStack() as stack:
            if 0 < await ledger.get_version() < len(LEDGER.migrations):
                if pid := locks.get_daemon_pid(self.settings.state_dir):
                    raise UpgradeBlocked(ledger.name, f"pid {pid}")
                stack.enter_context(locks.lock_state_directory(self.settings.state_dir))
            await graph.apply_migrations(graph_tx)
            await graph_binding.set_binding(graph_tx, new_binding)
            # The ledger commits first. After a crash before the graph's commit, the next call
            # recognizes the graph by the path in the ledger's binding.
            await ledger.run_write(update_ledger)
