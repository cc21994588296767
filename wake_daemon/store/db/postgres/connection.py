"""A transaction on a pooled PostgreSQL connection, and the conversion of asyncpg's errors."""

import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import asyncpg

from wake_daemon.core.errors import Broken, Unavailable
from wake_daemon.store.db.base import LockConflictError, Rows, Transaction
from wake_daemon.store.db.postgres.dialect import (
    DEFERRED_TRIGGER_CLAUSE,
    FUNCTION_DDL,
    MIGRATION_LOCK,
    ORDERED_LOG_DDL,
    translate_sql,
)

REINDEX_TIMEOUT_SECONDS = 86_400.0
SHARED_SESSION_MESSAGE = (
    "is behind a pooler in transaction mode; set PgBouncer's pool_mode = session,"
    " or connect to PostgreSQL directly"
)
# A migration of a large store would exceed these at every attempt. The second is new in version 17.
DISABLE_TIMEOUTS = """SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('statement_timeout', 'transaction_timeout')"""
_SQL_TYPES: dict[type, str] = {int: "int8", float: "float8"}


@contextmanager
def convert_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (asyncpg.TransactionRollbackError, asyncpg.LockNotAvailableError) as error:
        raise LockConflictError(f"{name}: {error.message}") from error
    except (
        asyncpg.QueryCanceledError,
        asyncpg.IdleSessionTimeoutError,
        asyncpg.IdleInTransactionSessionTimeoutError,
        asyncpg.TransactionTimeoutError,
    ) as error:
        raise Unavailable(f"{name}: {error.message}") from error
    except (asyncpg.DuplicatePreparedStatementError, asyncpg.InvalidSQLStatementNameError):
        raise Broken(f"{name} {SHARED_SESSION_MESSAGE}") from None
    except ssl.SSLCertVerificationError as error:
        raise Unavailable(
            f"the certificate of {name} failed verification: {error.verify_message.rstrip('.')};"
            " check the host name, and set sslrootcert to the certificate of its authority"
        ) from error
    except (
        asyncpg.InvalidAuthorizationSpecificationError,
        asyncpg.InvalidCatalogNameError,
        asyncpg.InsufficientPrivilegeError,
    ) as error:
        raise Broken(f"{name} denied access: {error}") from None
    except (
        OSError,
        asyncpg.InterfaceError,
        asyncpg.InternalClientError,
        asyncpg.PostgresConnectionError,
        asyncpg.OperatorInterventionError,
        asyncpg.InsufficientResourcesError,
        asyncpg.ReadOnlySQLTransactionError,
    ) as error:
        raise Unavailable(f"cannot reach {name}: {str(error) or 'timed out'}") from error


class PoolConnection(asyncpg.Connection):
    """The pool's `connection_class`, for state that outlives a transaction."""

    _row_count, _replan_row_count = 0, 100

    def count_rows(self, row_count: int) -> None:
        self._row_count += row_count

    async def discard_stale_plans(self) -> None:
        """Discard cached plans each time the number of rows read and written doubles.

        A plan for a small table can be very slow on a large one, and the server's statistics lag
        by up to a minute.
        """
        if self._row_count > self._replan_row_count:
            self._replan_row_count = 2 * self._row_count
            await self.execute("DISCARD PLANS")

    def get_reset_query(self) -> str:
        """Skip the reset on release: our transactions leave no session state."""
        return ""


class Connection(Transaction):
    def __init__(self, raw: Any, name: str) -> None:
        self.raw, self._name = raw, name

    async def run_query(self, sql: str, *params: object) -> Sequence[Any]:
        with convert_errors(self._name):
            rows: Sequence[Any] = await self.raw.fetch(translate_sql(sql), *params)
        self.raw.count_rows(len(rows))
        return rows

    async def run_for_each(self, sql: str, rows: Rows) -> None:
        if rows:
            with convert_errors(self._name):
                await self.raw.executemany(translate_sql(sql), rows)
        self.raw.count_rows(len(rows))

    async def lock_schema(self) -> None:
        """Also define the functions that the schema's indexes call."""
        lock = f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
        with convert_errors(self._name):
            await self.raw.execute(";".join([DISABLE_TIMEOUTS, lock, *FUNCTION_DDL]))

    async def has_index(self, name: str) -> bool:
        query = "SELECT 1 FROM pg_indexes WHERE schemaname = current_schema() AND indexname = ?"
        return bool(await self.fetch_value(query, name))

    async def create_index(self, name: str, definition: str) -> None:
        # Even IF NOT EXISTS fails once this transaction has written a row with a deferred trigger.
        if await self.has_index(name):
            return
        sql = translate_sql(f"CREATE INDEX {name} ON {definition}")
        with convert_errors(self._name):
            await self.raw.execute(sql, timeout=REINDEX_TIMEOUT_SECONDS)

    async def rebuild_json_indexes(self, table: str) -> None:
        with convert_errors(self._name):
            await self.raw.execute(f"REINDEX TABLE {table}", timeout=REINDEX_TIMEOUT_SECONDS)

    async def insert_new_rows(
        self, table: str, columns: str, rows: Rows, followup_sql: str, *params: object
    ) -> None:
        sql_types = [_SQL_TYPES.get(type(value), "text") for value in rows[0]]
        arrays = ", ".join(
            f"?{number}::{name}[]" for number, name in enumerate(sql_types, len(params) + 1)
        )
        added = f"""INSERT INTO {table} ({columns}) SELECT * FROM unnest({arrays})
            ON CONFLICT DO NOTHING RETURNING *"""
        await self.run_query(
            f"WITH added AS ({added}) {followup_sql}", *params, *zip(*rows, strict=True)
        )
        self.raw.count_rows(len(rows))

    async def list_columns(self) -> dict[str, set[str]]:
        rows = await self.run_query(
            """SELECT c.relname, array_agg(a.attname::text) FROM pg_class c
            JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
            WHERE c.relkind = 'r' AND c.relnamespace = current_schema()::regnamespace GROUP BY 1"""
        )
        return {table: set(columns) for table, columns in rows}

    async def create_log_triggers(self, table: str) -> None:
        trigger = f"""DROP TRIGGER IF EXISTS wake_log ON {table};
            CREATE CONSTRAINT TRIGGER wake_log AFTER INSERT OR UPDATE OR DELETE ON {table}
            {DEFERRED_TRIGGER_CLAUSE} EXECUTE FUNCTION wake_log()"""
        with convert_errors(self._name):
            await self.raw.execute(";".join([*ORDERED_LOG_DDL, trigger]))

    async def get_last_id(self, table: str) -> int:
        return await self.fetch_value("SELECT last_value FROM wake_log_id WHERE is_called") or 0
