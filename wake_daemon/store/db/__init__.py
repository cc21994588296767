"""Connections, transactions and change notifications for SQLite and PostgreSQL."""

from wake_daemon.core.errors import Refused
from wake_daemon.store.db.base import Database, Schema, Transaction
from wake_daemon.store.db.sqlite import Sqlite

__all__ = ["Database", "Schema", "Transaction", "open_database"]


async def open_database(location: str, schema: Schema) -> Database:
    """Open `location`, a path or a PostgreSQL URL, without migrating it."""
    if "://" in location:
        try:
            from wake_daemon.store.db.postgres.database import Postgres
        except ImportError:
            raise Refused(
                "PostgreSQL requires the postgres extra: in a clone, pip install '.[postgres]'"
            ) from None
        database: Database = Postgres(location, schema)
    else:
        database = Sqlite(location, schema)
    try:
        await database.open_connection()
    except BaseException:
        await database.close()
        raise
    return database
