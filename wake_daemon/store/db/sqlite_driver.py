"""Opens apsw connections, and converts their values and errors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import apsw

from wake_daemon.core.errors import Broken, Unavailable
from wake_daemon.core.json_models import encode_json
from wake_daemon.store.db import files
from wake_daemon.store.db.base import LockConflictError

# Older versions can lose commits when one process checkpoints the WAL while another writes.
MIN_SQLITE_VERSION = "3.51.3"
_OPEN_FLAGS = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_URI


def get_sqlite_version() -> str:
    return apsw.sqlite_lib_version()


def _require_safe_version() -> None:
    version = get_sqlite_version()
    if _parse_version(version) < _parse_version(MIN_SQLITE_VERSION):
        raise Broken(
            f"SQLite {version} can lose commits, and {MIN_SQLITE_VERSION} or later is required;"
            " run `pip install --force-reinstall --only-binary apsw apsw`, which bundles one"
        )


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def connect_file(path: str) -> apsw.Connection:
    """Open `path` in autocommit mode, with no busy timeout."""
    _require_safe_version()
    uri = "file:" + quote(os.fsencode(path), safe="")  # apsw rejects a path that is not UTF-8
    raw = apsw.Connection(uri, flags=_OPEN_FLAGS, statementcachesize=256)
    # Or a statement such as `LIMIT ?` would be compiled again for each value of its parameter.
    raw.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
    raw.convert_binding = _encode_list
    raw.create_scalar_function("decode_utf8", _decode_utf8, 1, deterministic=True)
    # Only this reaches the disk on macOS. Readers need it too: the last to close checkpoints.
    raw.execute("PRAGMA fullfsync = ON")
    return raw


def _encode_list(_cursor: apsw.Cursor, index: int, value: object) -> str:
    if not isinstance(value, list):
        raise TypeError(f"cannot bind a {type(value).__name__} to parameter {index}")
    return encode_json(value)


def _decode_utf8(*arguments: Any) -> str:
    return str(arguments[0], "utf-8", "replace")


def fetch_rows(raw: apsw.Connection, sql: str, params: Sequence[Any]) -> list[Any]:
    """Return the rows of `sql`. Invalid UTF-8 from another writer is read as U+FFFD."""
    cursor = raw.execute(sql, params)
    try:
        return cursor.fetchall()
    except UnicodeDecodeError:
        column_count = len(cursor.description)
        cursor.close()
    return raw.execute(build_lenient_select(sql, column_count), params).fetchall()


def build_lenient_select(select: str, column_count: int) -> str:
    """Wrap `select` so that invalid UTF-8 is replaced. apsw itself only decodes strictly."""
    names = [f"c{index}" for index in range(column_count)]
    values = [
        f"iif(typeof({name}) = 'text', decode_utf8(CAST({name} AS BLOB)), {name})" for name in names
    ]
    return (
        f"WITH original({', '.join(names)}) AS ({select}) SELECT {', '.join(values)} FROM original"
    )


def create_corruption_error(path: str) -> Broken:
    return Broken(f"{path} is corrupt; restore it from a backup, or move it aside")


def convert_error(error: apsw.Error, path: str) -> Exception:
    match error:
        case apsw.BusyError() | apsw.LockedError() | apsw.ProtocolError():
            return LockConflictError(f"{path} is locked by another process")
        case apsw.FullError():
            return Unavailable(f"the disk that contains {path} is full; free some space")
        case apsw.IOError():
            return Unavailable(f"cannot read or write {path} ({error}); check the free disk space")
        case apsw.NotADBError():
            return Broken(
                f"{path} is not a SQLite database;"
                " specify another path, restore it, or move it aside"
            )
        case apsw.ConstraintError() if (
            getattr(error, "extendedresult", 0) == apsw.SQLITE_CONSTRAINT_TRIGGER
        ):
            return Broken(f"{path} {error}")
        case apsw.CorruptError():
            return create_corruption_error(path)
        # SQLite falls back to a read-only descriptor when the first open() fails.
        case apsw.CantOpenError() | apsw.ReadOnlyError() if files.is_writable(path):
            return files.DescriptorsExhausted(path)
        case apsw.CantOpenError() | apsw.ReadOnlyError() | apsw.PermissionsError():
            return Broken(
                f"cannot open {path} for writing; check the owner of the file and directory"
            )
        case apsw.SQLError() if str(error).startswith(("no such table", "no such column")):
            return Unavailable(f"the schema of {path} has changed ({error})")
    return RuntimeError(f"{path}: {error}")


@contextmanager
def convert_errors(path: str) -> Iterator[None]:
    try:
        yield
    except apsw.Error as error:
        raise convert_error(error, path) from error
