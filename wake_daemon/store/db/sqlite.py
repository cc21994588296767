"""SQLite in WAL mode, synced on every commit.

The statements of a write or a short read are CPU-bound and run on the event loop with no busy
timeout: on a thread, each would contend for the GIL. Commits, checkpoints, connection setup and
unbounded reads can block, so they run on one thread per connection.
"""

import asyncio
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import lru_cache, partial
from typing import Any, cast

import apsw

from wake_daemon.core.errors import StoreReplaced, Unavailable, WakeError
from wake_daemon.store.db import files
from wake_daemon.store.db.base import (
    LOCK_TIMEOUT_SECONDS,
    Database,
    LockConflictError,
    Operation,
    P,
    Rows,
    Schema,
    T,
    Transaction,
)
from wake_daemon.store.db.commit_sockets import CommitChannel
from wake_daemon.store.db.commit_watcher import CommitWatcher, EventDescriptor, open_inotify
from wake_daemon.store.db.sqlite_driver import (
    connect_file,
    convert_error,
    convert_errors,
    create_corruption_error,
    fetch_rows,
)
from wake_daemon.system.worker_thread import WorkerThread

MAX_READERS = 4

_BEGIN_SNAPSHOT = "BEGIN; PRAGMA schema_version"  # only a read acquires the snapshot
_READER_PRAGMAS = (f"busy_timeout = {LOCK_TIMEOUT_SECONDS * 1000:.0f}", "synchronous = FULL")
_WRITER_PRAGMAS = (
    "synchronous = FULL",
    "journal_mode = WAL",
    "foreign_keys = ON",
    "journal_size_limit = 16777216",
)

_FIELD = r"CASE WHEN json_valid(\1) THEN json_extract(\1, '$.\2') END"
_REWRITES = {
    r"\bIN \?(\d*)": r"IN (SELECT value FROM json_each(?\1))",
    r"\$lateral\(": "(SELECT * FROM ",
    r" FOR UPDATE( OF \w+)?( SKIP LOCKED)?": "",
    r"\$field\(([\w.]+), ([\w.]+)\)": f"({_FIELD})",
    # datetime('now') is an error inside an index, and would fail the write that stored it.
    r"\$instant\(([\w.]+), ([\w.]+)\)": (
        f"(CASE WHEN {_FIELD} GLOB '[0-9][0-9][0-9][0-9]-*' THEN datetime({_FIELD}) END)"
    ),
    r"\$holds\(([\w.]+), ([\w.]+), (\?\d*)\)": r"\3 IN (SELECT value FROM json_each(\1, '$.\2'))",
    r"\$without\(([\w.]+), ([\w.]+)\)": (
        r"CASE WHEN octet_length(\1) > 4096 AND json_valid(\1)"
        r" THEN json_remove(\1, '$.\2') ELSE \1 END"
    ),
    r", \$rowid": "",
    r"\$now": "unixepoch('subsec')",
}


@lru_cache(maxsize=1024)
def translate_sql(sql: str) -> str:
    for pattern, replacement in _REWRITES.items():
        sql = re.sub(pattern, replacement, sql)
    return sql


class Connection(Transaction):
    """Executes statements on the calling thread, and blocking calls on a thread of its own."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.raw = connect_file(path)
        self._worker = WorkerThread()  # starts its thread at the first call

    async def run_query(self, sql: str, *params: object) -> Sequence[Any]:
        try:
            return fetch_rows(self.raw, translate_sql(sql), params)
        except apsw.Error as error:
            raise convert_error(error, self.path) from error

    async def execute_in_thread(self, sql: str, *params: object) -> Sequence[Any]:
        return await self._call_in_thread(fetch_rows, self.raw, translate_sql(sql), params)

    async def _call_in_thread(self, function: Callable[..., T], *args: object) -> T:
        try:
            return await self._worker.submit_call(partial(function, *args))
        except apsw.Error as error:
            raise convert_error(error, self.path) from error

    def roll_back(self) -> None:
        if self.raw.in_transaction:  # some errors have rolled it back already
            self.raw.execute("ROLLBACK")

    async def roll_back_in_thread(self) -> None:
        """Roll back after the thread's current statement, which cancellation does not stop."""
        await self._call_in_thread(self.roll_back)

    async def close(self) -> None:
        try:
            await self._call_in_thread(self.raw.close)  # the last connection checkpoints
        finally:
            self._worker.stop()

    async def run_for_each(self, sql: str, rows: Rows) -> None:
        try:
            if rows:
                self.raw.executemany(translate_sql(sql), cast(Any, rows)).fetchall()
        except apsw.Error as error:
            raise convert_error(error, self.path) from error

    async def insert_new_rows(
        self, table: str, columns: str, rows: Rows, followup_sql: str, *params: object
    ) -> None:
        max_id = await self.fetch_value(f"SELECT coalesce(max(id), 0) FROM {table}")
        values = ", ".join("?" * len(rows[0]))
        await self.run_for_each(
            f"INSERT INTO {table} ({columns}) VALUES ({values}) ON CONFLICT DO NOTHING", rows
        )
        added = f"SELECT * FROM {table} WHERE id > ?{len(params) + 1}"
        await self.run_query(f"WITH added AS ({added}) {followup_sql}", *params, max_id)

    async def list_columns(self) -> dict[str, set[str]]:
        tables: dict[str, set[str]] = {}
        for table, column in await self.run_query(
            """SELECT lower(t.name), lower(c.name) FROM sqlite_schema t, pragma_table_info(t.name) c
            WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite_%' AND t.rootpage > 0"""
        ):
            tables.setdefault(table, set()).add(column)
        return tables

    async def has_index(self, name: str) -> bool:
        return bool(await self.fetch_value("SELECT 1 FROM sqlite_schema WHERE name = ?", name))

    async def create_log_triggers(self, table: str) -> None:
        entity_type = table.lower()
        for change, row in (("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")):
            # Use Neo's trigger names, or Neo would add its own and log each change twice.
            await self.run_query(
                f"""CREATE TRIGGER IF NOT EXISTS {entity_type[:-1]}_{change}
                AFTER {change} ON {table}
                BEGIN
                    INSERT INTO GraphLog (entity_id, entity_type)
                    VALUES ({row}.id, '{entity_type}');
                END"""
            )

    async def get_last_id(self, table: str) -> int:
        return await self.fetch_value("SELECT seq FROM sqlite_sequence WHERE name = ?", table) or 0


class ThreadedConnection(Connection):
    run_query = Connection.execute_in_thread


class Sqlite(Database):
    def __init__(self, path: str, schema: Schema) -> None:
        super().__init__(path, schema)
        self._connections: list[Connection] = []
        self._idle_readers: list[Connection] = []
        self._reader_semaphore = asyncio.Semaphore(MAX_READERS)
        self._inline_lock = asyncio.Lock()
        self._write_connection: Connection | None = None
        self._wal_id: tuple[int, int] | None = None

    async def open_connection(self) -> None:
        files.prepare_file(self.name)
        self._file_id = files.get_file_id(self.name)
        self._commit_channel = CommitChannel(self._file_id or (0, 0))
        self._inline_reader = await self._create_connection(
            Connection, *_READER_PRAGMAS, "busy_timeout = 0"
        )
        await self.get_version()  # rejects a foreign or newer file
        self._wal_id = files.get_file_id(f"{self.name}-wal")

    async def close(self) -> None:
        await super().close()
        if self._connections and self._wal_id and self.is_replaced():
            await self._remove_stale_wal()
        while self._connections:
            await self._close_connection(self._connections[-1])

    def is_replaced(self) -> bool:
        return files.get_file_id(self.name) != self._file_id

    async def verify_integrity(self) -> None:
        if await self.run_read(lambda tx: tx.fetch_value("PRAGMA quick_check(1)")) != "ok":
            raise create_corruption_error(self.name)

    async def _create_connection(
        self, connection_class: type[Connection], *pragmas: str
    ) -> Connection:
        with convert_errors(self.name):
            connection = connection_class(self.name)
        self._connections.append(connection)
        try:
            await connection.execute_in_thread(";".join(f"PRAGMA {pragma}" for pragma in pragmas))
        except BaseException:
            await self._close_connection(connection)  # or each retry would leak descriptors
            raise
        return connection

    async def _close_connection(self, connection: Connection) -> None:
        self._connections.remove(connection)
        await connection.close()

    async def _remove_stale_wal(self) -> None:
        """Checkpoint and delete the WAL: SQLite would replay it into the replacement database."""
        with suppress(WakeError, OSError):
            await self._inline_reader.run_query("PRAGMA busy_timeout = 2000")
            ((is_busy, _, _),) = await self._inline_reader.execute_in_thread(
                "PRAGMA wal_checkpoint(TRUNCATE)"
            )
            if not is_busy and files.get_file_id(f"{self.name}-wal") == self._wal_id:
                os.remove(f"{self.name}-wal")
                os.remove(f"{self.name}-shm")

    def _raise_if_replaced(self) -> None:
        if self.is_replaced():
            raise StoreReplaced(f"{self.name} was replaced or deleted while in use; restart")

    async def _try_inline_snapshot(self) -> bool:
        """Begin a read transaction on the event loop. Return False if the file is locked."""
        try:
            await self._inline_reader.run_query(_BEGIN_SNAPSHOT)
        except LockConflictError:
            return False
        return True

    async def run_short_read(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        self._raise_if_replaced()
        async with self._inline_lock:
            try:
                if await self._try_inline_snapshot():
                    return await operation(self._inline_reader, *args, **kwargs)
            finally:
                self._inline_reader.roll_back()
        return await self.run_read(operation, *args, **kwargs)  # its thread waits for the lock

    async def run_read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self._raise_if_replaced()
        async with self._reader_semaphore:
            if self._idle_readers:
                connection = self._idle_readers.pop()
            else:
                connection = await self._create_connection(ThreadedConnection, *_READER_PRAGMAS)
            try:
                await connection.run_query("BEGIN")
                return await operation(connection, *args, **kwargs)
            finally:
                await connection.roll_back_in_thread()
                self._idle_readers.append(connection)

    @asynccontextmanager
    async def _open_write_transaction(self) -> AsyncIterator[Transaction]:
        self._raise_if_replaced()
        connection = self._write_connection or await self._create_connection(
            Connection, *_WRITER_PRAGMAS
        )
        self._write_connection = connection
        try:
            await connection.run_query("BEGIN IMMEDIATE")  # `run_write` retries a LockConflictError
            yield connection
            await connection.execute_in_thread("COMMIT")
        except files.DescriptorsExhausted:
            self._write_connection = None  # it may have a read-only descriptor
            await self._close_connection(connection)
            raise
        except Exception:
            connection.roll_back()
            raise
        except asyncio.CancelledError:
            await connection.roll_back_in_thread()
            raise
        # The first commit creates the WAL.
        self._wal_id = self._wal_id or files.get_file_id(f"{self.name}-wal")
        if self.notifies_watchers:
            # The WAL's file event precedes the commit's visibility, so emit another one now.
            with suppress(OSError):
                os.utime(self.name)
        self._commit_channel.notify_sockets(includes_own=self.notifies_watchers)

    def _open_commit_events(self, use_inotify: bool) -> EventDescriptor:
        if use_inotify and sys.platform == "linux":
            return open_inotify(self.name, watches_wal=self.notifies_watchers)
        return self._commit_channel.open_socket()

    async def watch_changes(
        self, on_change: Callable[[], None], poll_seconds: float, use_events: bool
    ) -> None:
        last_version, delay = None, poll_seconds
        with closing(CommitWatcher(partial(self._open_commit_events, use_events))) as watcher:
            while True:
                self._raise_if_replaced()
                version = last_version
                with suppress(Unavailable):  # the next iteration retries
                    version = await self._inline_reader.fetch_value("PRAGMA data_version")
                if version != last_version:
                    last_version = version
                    on_change()
                # Align polls to the wall clock, so that an idle process wakes once for all of them.
                until_next_poll = poll_seconds - (time.time() - 0.002) % poll_seconds
                if await watcher.wait_for_event(delay if delay < poll_seconds else until_next_poll):
                    delay = 0.001  # the commit may not be visible yet
                else:
                    delay = min(delay * 2, poll_seconds)
