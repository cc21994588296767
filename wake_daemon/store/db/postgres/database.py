"""Transactions on asyncpg's connection pool, and notifications of other hosts' commits."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import asyncpg

from wake_daemon.core.errors import Broken, Unavailable
from wake_daemon.store.db.base import (
    Database,
    NeverConnectedError,
    Operation,
    P,
    Schema,
    T,
    Transaction,
)
from wake_daemon.store.db.postgres.connection import Connection, PoolConnection, convert_errors
from wake_daemon.store.db.postgres.connector import APPLICATION_NAME, Connector
from wake_daemon.store.db.postgres.options import MALFORMED_URL
from wake_daemon.system.notifier import ChangeNotifier

COMMAND_TIMEOUT_SECONDS = 30.0
IDLE_TIMEOUT_SECONDS = 60.0
MAX_CONNECTIONS = 6

# These are set after connecting, because PgBouncer refuses them as startup parameters.
_SESSION_SETTINGS = {
    # A frozen daemon must not keep its row locks for longer than its lease.
    "idle_in_transaction_session_timeout": "5s",
    # Every query is written for an index. The planner would choose a scan while a table is small,
    # and keep that plan after a backlog has filled the table.
    **{f"enable_{node}": "off" for node in ("seqscan", "hashjoin", "mergejoin", "material")},
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",  # planning would take longer than a small statement
}
_BEGIN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# The idle timeout does not apply to a client that freezes or disconnects during a statement.
_TERMINATE_STALLED_SESSIONS = f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = '{APPLICATION_NAME}' AND datname = current_database()
    AND usename = current_user AND state = 'active' AND backend_xid IS NOT NULL
    AND wait_event_type = 'Client' AND query_start < now() - interval '5 s'"""


class Postgres(Database):
    def __init__(self, url: str, schema: Schema) -> None:
        super().__init__(url, schema)
        self._connector = Connector(url, self.name)
        self._sender_id = os.urandom(8).hex()  # the payload of notifications that are its own
        self._pool = asyncpg.create_pool(
            connect=self._connector.open_connection,
            init=self._configure_session,
            min_size=0,
            max_size=MAX_CONNECTIONS,
            max_inactive_connection_lifetime=IDLE_TIMEOUT_SECONDS,
            connection_class=PoolConnection,
            command_timeout=COMMAND_TIMEOUT_SECONDS,
            max_cached_statement_lifetime=0,  # no expiry: wakes can be hours apart
        )

    async def _configure_session(self, connection: asyncpg.Connection) -> None:
        settings = _SESSION_SETTINGS | self._connector.tcp_settings
        await connection.execute(
            ";".join(f"SET {name} = '{value}'" for name, value in settings.items())
        )

    async def open_connection(self) -> None:
        await self._pool
        try:
            with convert_errors(self.name):
                await self._pool.release(await self._pool.acquire())
        except asyncpg.PostgresError as error:  # such as an unknown setting in the URL
            raise Broken(f"{self.name} rejected the connection: {error}") from None
        except Unavailable as error:
            raise NeverConnectedError(str(error)) from error.__cause__
        except ValueError:  # such as a host that is not a valid domain name
            raise Broken(MALFORMED_URL) from None

    async def close(self) -> None:
        await super().close()
        self._pool.terminate()  # a graceful close would wait for an unresponsive server

    def _matches_schema(self, tables: set[str]) -> bool:
        # The graph and the ledger share the database, possibly with unrelated tables.
        return self.schema.tables <= tables or not self.schema.tables & tables

    async def run_read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        # The best plan for a long read can depend on its parameters.
        begin_sql = f"{_BEGIN_SNAPSHOT}; SET LOCAL plan_cache_mode = auto"
        async with self._open_transaction(begin_sql, "COMMIT") as tx:
            return await operation(tx, *args, **kwargs)

    async def run_short_read(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._open_transaction(_BEGIN_SNAPSHOT, "COMMIT") as tx:
            return await operation(tx, *args, **kwargs)

    def _open_write_transaction(self) -> AbstractAsyncContextManager[Transaction]:
        payload = "" if self.notifies_watchers else self._sender_id
        begin_sql = "BEGIN"
        if self._connector.application_name != APPLICATION_NAME:  # see _TERMINATE_STALLED_SESSIONS
            begin_sql += f"; SET LOCAL application_name = '{APPLICATION_NAME}'"
        return self._open_transaction(
            begin_sql, f"""NOTIFY "{self.schema.name}", '{payload}'; COMMIT"""
        )

    @asynccontextmanager
    async def _open_transaction(
        self, begin_sql: str, commit_sql: str
    ) -> AsyncIterator[Transaction]:
        with convert_errors(self.name):
            raw: Any  # a proxy of a `PoolConnection`
            async with self._pool.acquire() as raw:
                is_reusable = False
                try:
                    await raw.discard_stale_plans()
                    await raw.execute(begin_sql)
                    yield Connection(raw, self.name)
                    await raw.execute(commit_sql)
                    is_reusable = True
                except Exception as error:
                    # After a timeout (an OSError), each idle connection could time out as well.
                    # A read-only session remains read-only until it reconnects.
                    cause = error.__cause__ or error
                    if isinstance(cause, OSError | asyncpg.ReadOnlySQLTransactionError):
                        await self._pool.expire_connections()
                    else:
                        with suppress(asyncpg.InterfaceError):  # already closed
                            await raw.execute("ROLLBACK")
                            is_reusable = True
                    raise
                finally:
                    if not is_reusable:  # releasing it would wait for the server
                        with suppress(asyncpg.InterfaceError):
                            raw.terminate()

    async def watch_changes(
        self, on_change: Callable[[], None], poll_seconds: float, use_events: bool
    ) -> None:
        def handle_notification(
            connection: object, pid: int, channel: str, payload: object
        ) -> None:
            if payload != self._sender_id:
                on_change()

        disconnected = ChangeNotifier()
        while True:
            listener = None
            try:
                with convert_errors(self.name):
                    if use_events:
                        listener = await self._connector.open_connection(
                            command_timeout=COMMAND_TIMEOUT_SECONDS
                        )
                        listener.add_termination_listener(lambda _: disconnected.notify_waiter())
                        await listener.add_listener(self.schema.name, handle_notification)
                    while not (listener and listener.is_closed()):
                        on_change()
                        await disconnected.wait_for_change(poll_seconds)
                        await self.run_short_read(
                            lambda tx: tx.run_query(_TERMINATE_STALLED_SESSIONS)
                        )
            except Unavailable:
                on_change()
                await asyncio.sleep(poll_seconds)
            finally:
                if listener:
                    listener.terminate()
