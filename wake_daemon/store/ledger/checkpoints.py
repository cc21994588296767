"""Single values of the ledger, as JSON: the cursor, the last nudge, and the binding."""

from typing import Literal, TypeVar

import msgspec

from wake_daemon.core.binding import StoreBinding
from wake_daemon.core.idle import Nudge
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.log_position import LogPosition
from wake_daemon.store.db import Transaction

T = TypeVar("T")
_SELECT_VALUE = "SELECT value FROM marks WHERE name = ?"


def _decode_value(stored: str | None, value_type: type[T]) -> T | None:
    return msgspec.json.decode(stored, type=value_type) if stored and stored != "null" else None


async def get_cursor(tx: Transaction, lock: bool = False) -> LogPosition | None:
    """Return None until a log row has been read. `lock` serializes enqueuing transactions."""
    query = f"{_SELECT_VALUE} FOR UPDATE" if lock else _SELECT_VALUE
    return _decode_value(await tx.fetch_value(query, "cursor"), LogPosition)


async def get_nudge(tx: Transaction) -> Nudge | None:
    return _decode_value(await tx.fetch_value(_SELECT_VALUE, "nudge"), Nudge)


async def get_binding(tx: Transaction) -> StoreBinding | None:
    return _decode_value(await tx.fetch_value(_SELECT_VALUE, "binding"), StoreBinding)


async def set_value(
    tx: Transaction, name: Literal["cursor", "nudge", "binding"], value: object
) -> None:
    await tx.run_query(
        """INSERT INTO marks (name, value) VALUES (?1, ?2)
        ON CONFLICT (name) DO UPDATE SET value = ?2""",
        name,
        encode_json(value),
    )


async def move_cursor(
    tx: Transaction, expected: LogPosition | None, position: LogPosition
) -> LogPosition | None:
    """Lock the cursor, and set it to `position` if it equals `expected`. Return its value."""
    stored = await tx.fetch_value(
        """UPDATE marks SET value = CASE value WHEN ? THEN ? ELSE value END
        WHERE name = 'cursor' RETURNING value""",
        *map(encode_json, (expected, position)),
    )
    return _decode_value(stored, LogPosition)


async def acquire_write_lock(tx: Transaction) -> None:
    """Change no row, so that the commit has nothing to sync."""
    await tx.run_query("UPDATE marks SET value = value WHERE name = ''")
