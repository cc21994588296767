"""The interface that both database backends implement, with group commit and migrations.

An operation is `async def operation(tx, ...)`, written once for both backends. Its SQL is
SQLite's dialect, plus these extensions, which each backend translates:

    x IN ?                        the parameter is a list
    x IN $lateral((SELECT ...))   a correlated subquery whose results drive the index on x
    ... FOR UPDATE [SKIP LOCKED]  row locks; omitted on SQLite, which has a single writer
    $field(data, a.b)             a JSON value, or NULL if `data` is not JSON
    $instant(data, a.b)           that value as `YYYY-MM-DD HH:MM:SS` in UTC, or NULL
    $holds(data, a.b, ?)          whether that JSON array contains the parameter
    $without(data, a.b)           the JSON, with that value removed if `data` is large
    , $rowid                      appends the row id to an index key; implicit on SQLite
    $now                          the database's clock, in epoch seconds
"""

import asyncio
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Struct, field

from wake_daemon.core.errors import Broken, Refused, Unavailable

P = ParamSpec("P")
T = TypeVar("T")
Operation = Callable[Concatenate["Transaction", P], Awaitable[T]]
Rows = Sequence[Sequence[object]]
MAX_BATCH_SIZE = 256
LOCK_TIMEOUT_SECONDS = 10.0


class LockConflictError(Unavailable):
    """The transaction conflicted with another and had no effect, so it can be retried."""


class NeverConnectedError(Unavailable):
    """The first connection to a server failed, so its URL may be wrong."""


class Transaction(ABC):
    @abstractmethod
    async def run_query(self, sql: str, *params: object) -> Sequence[Any]:
        """Run one statement and return its rows."""

    @abstractmethod
    async def run_for_each(self, sql: str, rows: Rows) -> None:
        """Run one statement for each row of parameters."""

    @abstractmethod
    async def insert_new_rows(
        self, table: str, columns: str, rows: Rows, followup_sql: str, *params: object
    ) -> None:
        """Insert `rows` in order, skipping duplicate keys, then execute `followup_sql`.

        That reads the inserted rows as `added`. `table` must have a serial `id`. Column types
        are inferred from the first row, where None means text.
        """

    @abstractmethod
    async def list_columns(self) -> dict[str, set[str]]:
        """Return the column names of each table, all in lower case."""

    @abstractmethod
    async def has_index(self, name: str) -> bool: ...

    @abstractmethod
    async def create_log_triggers(self, table: str) -> None:
        """Create triggers that append each change of `table` to GraphLog, in commit order."""

    @abstractmethod
    async def get_last_id(self, table: str) -> int:
        """Return the highest AUTOINCREMENT id allocated for `table`, including deleted rows."""

    async def lock_schema(self) -> None:  # noqa: B027
        """Exclude other migrations until the commit. SQLite's write lock already does."""

    async def create_index(self, name: str, definition: str) -> None:
        """Create the index if it is missing, however long that takes on a large table."""
        await self.run_query(f"CREATE INDEX IF NOT EXISTS {name} ON {definition}")

    async def rebuild_json_indexes(self, table: str) -> None:  # noqa: B027
        """Rebuild the indexes of `table` after our JSON functions changed. SQLite uses none."""

    @asynccontextmanager
    async def open_savepoint(self, *, is_dry_run: bool = False) -> AsyncIterator[None]:
        """Roll back the block's writes if it raises `Refused`, or always if `is_dry_run`."""
        await self.run_query("SAVEPOINT block")
        error = None
        try:
            yield
        except Refused as refusal:
            error = refusal
        if error or is_dry_run:
            await self.run_query("ROLLBACK TO block")
        await self.run_query("RELEASE block")
        if error:
            raise error

    async def fetch_row(self, sql: str, *params: object) -> Any:
        rows = await self.run_query(sql, *params)
        return rows[0] if rows else None

    async def fetch_value(self, sql: str, *params: object) -> Any:
        rows = await self.run_query(sql, *params)
        return rows[0][0] if rows else None

    async def fetch_column(self, sql: str, *params: object) -> list[Any]:
        return [row[0] for row in await self.run_query(sql, *params)]


class Schema(Struct):
    name: str  # its row in SchemaVersion
    title: str  # its name in error messages
    tables: frozenset[str]  # the tables that identify a database of this schema
    migrations: Sequence[Callable[[Transaction], Awaitable[None]]]
    foreign: dict[str, int] = {}  # other rows of SchemaVersion, with the highest supported version


class WriteRequest(Struct):
    operation: Callable[[Transaction], Awaitable[Any]]
    future: asyncio.Future[Any]
    submitted_at: float = field(default_factory=time.monotonic)

    def resolve_future(self, result: object) -> None:
        with suppress(asyncio.InvalidStateError):  # the caller was cancelled
            if isinstance(result, Exception):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class Database(ABC):
    notifies_watchers = True  # whether a commit also notifies this object's own watcher immediately

    def __init__(self, location: str, schema: Schema) -> None:
        self.name, self.schema = _format_location(location), schema
        self._write_queue: list[WriteRequest] = []
        self._writer_task: asyncio.Task[None] | None = None

    @abstractmethod
    async def open_connection(self) -> None: ...

    @abstractmethod
    async def watch_changes(
        self, on_change: Callable[[], None], poll_seconds: float, use_events: bool
    ) -> None:
        """Call `on_change` within `poll_seconds` of another connection's commit.

        With `use_events`, file events or NOTIFY normally trigger the call immediately.
        Without file events, so does a datagram from each wake-daemon process that commits.
        """

    def _open_write_transaction(self) -> AbstractAsyncContextManager[Transaction]:
        raise NotImplementedError

    async def close(self) -> None:
        if self._writer_task:
            await asyncio.wait([self._writer_task])

    def is_replaced(self) -> bool:
        """Return whether the file was replaced or deleted after it was opened."""
        return False

    async def verify_integrity(self) -> None:  # noqa: B027
        """Raise `Broken` if an integrity check fails. Only SQLite implements one."""

    @abstractmethod
    async def run_read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `operation` on one snapshot, without blocking the event loop."""

    @abstractmethod
    async def run_short_read(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `run_read`, for a short, bounded `operation` that awaits only `tx`.

        SQLite executes it on the event loop, and PostgreSQL uses cached generic plans.
        """

    async def run_write(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `operation` atomically, and return once the commit is durable.

        Writes that arrive during a commit share the next one. An operation may run more than
        once before it commits, so it must change nothing but the database.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._write_queue.append(WriteRequest(lambda tx: operation(tx, *args, **kwargs), future))
        if self._writer_task is None or self._writer_task.done():
            self._writer_task = asyncio.create_task(self._drain_write_queue())
        return await future

    async def _drain_write_queue(self) -> None:
        while pending := [request for request in self._write_queue if not request.future.done()]:
            batch, self._write_queue = pending[:MAX_BATCH_SIZE], pending[MAX_BATCH_SIZE:]
            try:
                results = await self._commit_batch(batch)
            except LockConflictError as error:
                await self._requeue_batch(batch, error)
                continue
            except Exception as error:
                results = [error] * len(batch)
            for request, result in zip(batch, results, strict=True):
                request.resolve_future(result)

    async def _requeue_batch(self, batch: list[WriteRequest], error: LockConflictError) -> None:
        """Fail the requests older than `LOCK_TIMEOUT_SECONDS`; retry the others after a backoff."""
        now = time.monotonic()
        self._write_queue[:0] = batch
        for request in self._write_queue:
            if now - request.submitted_at > LOCK_TIMEOUT_SECONDS:
                request.resolve_future(error)
        await asyncio.sleep(min(0.001 + (now - batch[0].submitted_at) / 3, 0.01))

    async def _commit_batch(self, batch: list[WriteRequest]) -> list[object]:
        """Run `batch` in one transaction. Return each request's result or exception."""
        results: list[object] = []
        async with self._open_write_transaction() as tx:
            if len(batch) == 1:
                return [await batch[0].operation(tx)]
            for request in batch:
                await tx.run_query("SAVEPOINT request")
                try:
                    results.append(await request.operation(tx))
                except (Unavailable, Broken):
                    raise  # the whole transaction may have been aborted
                except Exception as error:
                    await tx.run_query("ROLLBACK TO request")
                    results.append(error)
                await tx.run_query("RELEASE request")
        return results

    async def migrate_schema(self) -> None:
        """Apply outstanding migrations. Raise `Broken`, without writing, for a foreign schema."""
        if await self.needs_migration():
            await self.run_write(self.apply_migrations)

    async def needs_migration(self) -> bool:
        return await self.get_version() < len(self.schema.migrations)

    async def get_version(self) -> int:
        return await self.run_short_read(self.read_version)

    async def read_version(self, tx: Transaction) -> int:
        """Return the stored format, or 0 if there is none. Raise `Broken` if it is unsupported."""
        schema, tables = self.schema, await tx.list_columns()
        has_version_table = {"id", "version"} <= tables.get("schemaversion", set())
        versions = dict(
            await tx.run_query("SELECT id, version FROM SchemaVersion") if has_version_table else ()
        )
        if not self._matches_schema(set(tables)) or (
            "schemaversion" in tables and not has_version_table
        ):
            raise Broken(f"{self.name} is not a wake-daemon {schema.title}; specify another path")
        for name, max_version in {**schema.foreign, schema.name: len(schema.migrations)}.items():
            if versions.get(name, max_version) not in range(max_version + 1):
                raise Broken(
                    f"{self.name} has {name} format {versions[name]}, and this wake-daemon"
                    f" supports up to {max_version}; upgrade wake-daemon"
                )
        return int(versions.get(schema.name, 0))

    def _matches_schema(self, tables: set[str]) -> bool:
        return not tables or self.schema.tables <= tables

    async def apply_migrations(self, tx: Transaction) -> None:
        await tx.lock_schema()
        version = await self.read_version(tx)  # another process may have migrated already
        if version == len(self.schema.migrations):
            return
        await tx.run_query(
            """CREATE TABLE IF NOT EXISTS SchemaVersion (id TEXT PRIMARY KEY,
            version INTEGER NOT NULL, updated_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP)"""
        )
        for migration in self.schema.migrations[version:]:
            await migration(tx)
        await tx.run_for_each(
            """INSERT INTO SchemaVersion (id, version) VALUES (?, ?)
            ON CONFLICT (id) DO UPDATE SET version = excluded.version""",
            [*self.schema.foreign.items(), (self.schema.name, len(self.schema.migrations))],
        )


def _format_location(location: str) -> str:
    """Return a URL without its credentials, or the real path, beside which SQLite puts the WAL."""
    if "://" not in location:
        return os.path.realpath(location)
    address = re.sub(r"password=.*", "", location.partition("://")[2], flags=re.S)
    return f"postgresql://{address.rpartition('@')[2].partition('?')[0]}"
