"""Point-in-time snapshots of SQLite files, for backups, restores and migrations."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import apsw

from wake_daemon.core.errors import Unavailable
from wake_daemon.store.db import files
from wake_daemon.store.db.sqlite import Connection
from wake_daemon.store.db.sqlite_driver import connect_file, convert_errors, create_corruption_error
from wake_daemon.system import disks

ProgressCallback = Callable[[str, int, int], None]  # label, completed count, total count
PAGES_PER_STEP = 4_096


def ignore_progress(label: str, completed_count: int, total_count: int) -> None:
    pass


@contextmanager
def open_snapshot(path: str) -> Iterator[Connection]:
    """Yield a read transaction on `path`. It does not block writers."""
    os.stat(path)  # SQLite would create it
    with convert_errors(path), closing((connection := Connection(path)).raw) as raw:
        raw.execute("PRAGMA busy_timeout = 10000")
        raw.execute("BEGIN")
        raw.execute("PRAGMA schema_version")
        yield connection


def verify_integrity(source: Connection, progress: ProgressCallback) -> None:
    with convert_errors(source.path):
        page_count = source.raw.pragma("page_count")
        progress(f"pages of {Path(source.path).name} checked", 0, page_count)
        if source.raw.pragma("quick_check", 1) != "ok":
            raise create_corruption_error(source.path)


def copy_database(source: Connection, path: str, progress: ProgressCallback, wal: bool) -> None:
    """Copy `source` durably to `path`. Unless `wal`, the copy is readable on a read-only disk."""
    label = f"pages of {Path(source.path).name} copied"
    if wal:
        files.prepare_file(path)
    else:
        files.create_file(path)  # a backup may be on a network file system
    try:
        with closing(connect_file(path)) as target:
            target.pragma("locking_mode", "EXCLUSIVE")  # its WAL then needs no shared memory
            with target.backup("main", source.raw, "main") as backup:
                while not backup.done:
                    backup.step(PAGES_PER_STEP)
                    progress(label, backup.page_count - backup.remaining, backup.page_count)
            target.pragma("journal_mode", "WAL" if wal else "DELETE")
    except apsw.Error as error:
        raise Unavailable(f"cannot write {path} ({error}); check the free disk space") from None


def swap_file(new_path: str, path: str, backup_path: str) -> bool:
    """Rename `path` to `backup_path`, and `new_path` to `path`. Return whether `path` existed."""
    existed = os.path.exists(path)
    # Move the WAL too: SQLite would replay it into the replacement database.
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, backup_path + suffix)
    rename_durably(new_path, path)
    return existed


def rename_durably(source_path: str, path: str) -> None:
    """Rename `source_path` to `path` and sync the directory, so the rename is durable."""
    os.rename(source_path, path)
    directory_descriptor = os.open(Path(path).parent, os.O_RDONLY)
    try:
        disks.sync_descriptor(directory_descriptor)
    finally:
        os.close(directory_descriptor)
