"""Creates and restores a backup of the two SQLite stores."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from wake_daemon.config.paths import expand_path
from wake_daemon.config.settings import Settings
from wake_daemon.core.errors import Broken, NotFound, Refused
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.log_position import LogChange, detect_log_change
from wake_daemon.store import binding
from wake_daemon.store.db import Schema, open_database, snapshots
from wake_daemon.store.db.snapshots import ProgressCallback, ignore_progress
from wake_daemon.store.db.sqlite import Connection
from wake_daemon.store.graph import binding as graph_binding
from wake_daemon.store.graph import log
from wake_daemon.store.graph.schema import GRAPH, is_neo_graph
from wake_daemon.store.ledger import checkpoints, history, tokens
from wake_daemon.store.ledger.schema import LEDGER
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks

_PARTIAL_PATTERN = f"*{'[a-z0-9_]' * 8}.partial"  # the names that `TemporaryDirectory` generates
_PARTIAL_FILE_NAMES = ("graph.sqlite", "ledger.sqlite", "copy")
_UNMATCHABLE_FINGERPRINT = "restored"  # a row's fingerprint contains spaces


class BackupResult(JsonModel):
    path: str
    bytes: int


class RestoreResult(JsonModel):
    restored: list[str]
    set_aside: list[str]


def _get_store_paths(settings: Settings) -> dict[str, str]:
    if settings.is_clustered:
        raise Refused("--db must be a SQLite file; for PostgreSQL, use pg_dump and pg_restore")
    return {
        "ledger.sqlite": os.path.realpath(settings.ledger_location),
        "graph.sqlite": os.path.realpath(settings.db),
    }


async def create_backup(
    stores: Stores, directory: str, progress: ProgressCallback = ignore_progress
) -> BackupResult:
    """Copy both stores into `directory`, which is created atomically."""
    paths = _get_store_paths(stores.settings)
    target = expand_path("the backup directory", directory).resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise Refused(f"{target} already exists; specify a new or empty directory")
    has_ledger = await verify_existing_stores(stores)
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        partial_directory = stack.enter_context(
            _create_partial_directory(target.parent, f"{target.name}.")
        )
        if not has_ledger:  # the backup gets an empty one
            # Not created in `target`, which may be on a network file system.
            paths["ledger.sqlite"] = f"{stack.enter_context(TemporaryDirectory())}/ledger.sqlite"
            empty_ledger = await open_database(paths["ledger.sqlite"], LEDGER)
            await empty_ledger.migrate_schema()
            await empty_ledger.close()
        # The ledger first, so that its cursor is never beyond the end of the copied log.
        sources = {
            name: stack.enter_context(snapshots.open_snapshot(path)) for name, path in paths.items()
        }
        for name, source in sources.items():
            snapshots.verify_integrity(source, progress)
            snapshots.copy_database(source, f"{partial_directory}/{name}", progress, wal=False)
        snapshots.rename_durably(partial_directory, str(target))
    return BackupResult(str(target), sum(file.stat().st_size for file in target.iterdir()))


@contextmanager
def _lock_directory(path: Path | str, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _create_partial_directory(parent: Path, prefix: str) -> Iterator[str]:
    """Yield a locked temporary directory in `parent`, and delete those of killed processes."""
    with ExitStack() as stack:
        with ExitStack() as parent_lock:  # so that a new directory is locked before it is listed
            with suppress(OSError):  # some network file systems cannot lock a directory
                parent_lock.enter_context(_lock_directory(parent))
            for stale_directory in parent.glob(_PARTIAL_PATTERN):
                with suppress(OSError), _lock_directory(stale_directory, fcntl.LOCK_NB):
                    if all(
                        name.startswith(_PARTIAL_FILE_NAMES) for name in os.listdir(stale_directory)
                    ):
                        shutil.rmtree(stale_directory)
            directory = stack.enter_context(TemporaryDirectory(".partial", prefix, parent))
            with suppress(OSError):
                stack.enter_context(_lock_directory(directory))
        yield directory


async def verify_existing_stores(stores: Stores) -> bool:
    """Raise unless the graph exists and matches the ledger. Return whether the ledger exists."""
    if not os.path.exists(stores.settings.db):
        raise NotFound(f"there is no graph at {stores.settings.db}")
    return await stores.verify_binding()


async def _require_matching_stores(
    settings: Settings, backup_graph: Connection, backup_ledger: Connection, ledger_only: bool
) -> None:
    """Refuse a restore that would give a graph a second ledger, or another graph's ledger."""
    if ledger_only and not os.path.exists(settings.db):
        raise NotFound(f"--ledger-only needs a graph, and there is none at --db {settings.db}")
    in_graph = None
    with suppress(Broken, FileNotFoundError), snapshots.open_snapshot(settings.db) as current_graph:
        in_graph = await graph_binding.get_binding(current_graph)
    in_backup = await checkpoints.get_binding(backup_ledger)
    if ledger_only and in_graph and in_backup and in_graph.graph_id != in_backup.graph_id:
        raise Refused(
            f"{backup_ledger.path} is the ledger of {in_backup.graph_path},"
            f" and --db {settings.db} is another graph; restore a backup of this one"
        )
    if recorded := in_graph or await graph_binding.get_binding(backup_graph):
        binding.require_no_other_ledger(recorded, settings)


async def restore_backup(
    stores: Stores,
    directory: str,
    ledger_only: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> RestoreResult:
    """Replace the stores with the backup in `directory`. The replaced files are renamed."""
    paths = _get_store_paths(stores.settings)
    backup_directory = expand_path("the backup directory", directory)
    with ExitStack() as stack:
        ledger = await _open_backup_file(
            stack, backup_directory / "ledger.sqlite", LEDGER, progress
        )
        graph = await _open_backup_file(stack, backup_directory / "graph.sqlite", GRAPH, progress)
        if not ledger_only and (stores.settings.neo or await is_neo_graph(graph)):
            raise Refused(
                "this graph is Neo's, so restore it with Neo; --ledger-only restores the ledger"
            )
        await _require_matching_stores(stores.settings, graph, ledger, ledger_only)
        lock_stack = stack.enter_context(ExitStack())
        lock_stack.enter_context(locks.lock_state_directory(stores.settings.state_dir))
        lock_stack.enter_context(locks.lock_graph(stores.settings.db))
        await stores.close()
        sources = {}
        if ledger_only or not await _is_ledger_newer(paths["ledger.sqlite"], ledger, progress):
            sources[paths["ledger.sqlite"]] = ledger
        if not ledger_only:
            sources[paths["graph.sqlite"]] = graph
        copy_paths = {}
        for path, source in sources.items():  # copy all first, in case the disk is full
            Path(path).parent.mkdir(0o700, parents=True, exist_ok=True)
            partial_directory = stack.enter_context(
                _create_partial_directory(Path(path).parent, "restore.")
            )
            copy_paths[path] = f"{partial_directory}/copy"
            snapshots.copy_database(source, copy_paths[path], progress, wal=True)
            if source is ledger:  # tokens revoked after the backup must stay invalid
                with closing((copy := Connection(copy_paths[path])).raw):
                    await tokens.remove_all_tokens(copy)
        suffix = ".before-" + stores.format_now().replace(":", "")
        replaced_paths = [
            path
            for path, copy_path in copy_paths.items()
            if snapshots.swap_file(copy_path, path, path + suffix)
        ]
        if not ledger_only:  # the index has the words of mail that the backup lacks
            await stores.mail_index.delete_file()
        lock_stack.close()  # upgrading a format 1 ledger takes the daemon's lock again
        await stores.rebind_files()
        if not ledger_only:
            await _invalidate_rewound_cursor(stores, graph)
    return RestoreResult(list(copy_paths), [path + suffix for path in replaced_paths])


async def _invalidate_rewound_cursor(stores: Stores, backup_graph: Connection) -> None:
    """Make the daemon reread the log, even if a new row has the cursor's id and fingerprint."""
    cursor = await stores.ledger.run_short_read(checkpoints.get_cursor)
    if not cursor or not cursor.fingerprint:
        return
    change, _ = detect_log_change(cursor, await log.summarize_log(backup_graph, cursor.log_id))
    if change is LogChange.REWOUND:
        invalidated = replace(cursor, fingerprint=_UNMATCHABLE_FINGERPRINT)
        await stores.ledger.run_write(checkpoints.move_cursor, cursor, invalidated)


async def _open_backup_file(
    stack: ExitStack, path: Path, schema: Schema, progress: ProgressCallback
) -> Connection:
    if not path.is_file():
        raise NotFound(f"{path.parent} is not a backup: it has no {path.name}")
    if not (snapshot := await _open_if_intact(stack, str(path), schema, progress)):
        raise Refused(f"{path} is damaged or unreadable; restore another backup")
    return snapshot


async def _open_if_intact(
    stack: ExitStack, path: str, schema: Schema, progress: ProgressCallback
) -> Connection | None:
    """Return a snapshot of `path`, or None if it is absent, corrupt or not of `schema`."""
    with suppress(Broken, FileNotFoundError):
        snapshot = stack.enter_context(snapshots.open_snapshot(path))
        snapshots.verify_integrity(snapshot, progress)
        if schema.tables <= (await snapshot.list_columns()).keys():
            return snapshot
    return None


async def _is_ledger_newer(path: str, backup: Connection, progress: ProgressCallback) -> bool:
    """Return whether the ledger at `path` is intact and contains the history of `backup`."""
    with ExitStack() as stack:
        current = await _open_if_intact(stack, path, LEDGER, progress)
        if current is None:
            return False
        in_current = await checkpoints.get_binding(current)
        in_backup = await checkpoints.get_binding(backup)
        if in_current and in_backup and in_current.graph_id != in_backup.graph_id:
            return False
        # Only the source id is stable: resubscribing replaces the rest of an event's row.
        if source_id := await history.get_newest_source_id(backup):
            return await history.has_event(current, source_id)
        return bool(in_current and in_backup) or bool(await history.get_newest_source_id(current))
