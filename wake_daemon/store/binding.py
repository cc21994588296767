"""One graph, one ledger: decide whether two SQLite files belong together. Nothing here writes."""

import os
import shlex

from wake_daemon.config.settings import Settings
from wake_daemon.core.binding import StoreBinding
from wake_daemon.core.errors import Broken
from wake_daemon.store.db import Database, Transaction
from wake_daemon.store.graph import binding as graph_binding
from wake_daemon.store.graph import log
from wake_daemon.store.ledger import checkpoints, history


def _create_binding(
    settings: Settings, previous: StoreBinding | None, generation: int
) -> StoreBinding:
    """Return a binding of the paths in `settings`, with the graph id of `previous` if given."""
    return StoreBinding(
        graph_id=previous.graph_id if previous else os.urandom(16).hex(),
        generation=generation,
        graph_path=os.path.realpath(settings.db),
        ledger_path=os.path.realpath(settings.ledger_location),
    )


async def create_next_binding(
    graph: Transaction, ledger: Database | None, settings: Settings
) -> StoreBinding:
    """Return a binding whose generation supersedes the bindings in both stores."""
    in_graph = await graph_binding.get_binding(graph)
    in_ledger = await ledger.run_short_read(checkpoints.get_binding) if ledger else None
    generation = max((stored.generation for stored in (in_graph, in_ledger) if stored), default=0)
    return _create_binding(settings, in_graph or in_ledger, generation + 1)


async def resolve_binding(
    graph: Transaction, ledger: Database | None, settings: Settings
) -> StoreBinding:
    """Return the binding that both stores should hold, or raise `Broken` on a mismatch."""
    if await graph_binding.is_migrated(graph):
        raise Broken(f"{settings.db} {graph_binding.MIGRATED_TEXT}")
    in_graph = await graph_binding.get_binding(graph)
    in_ledger = await ledger.run_short_read(checkpoints.get_binding) if ledger else None
    if in_graph and in_ledger:
        if in_graph.graph_id != in_ledger.graph_id:
            raise _build_wrong_graph_error(settings, in_ledger, "is another graph")
        if in_ledger.generation < in_graph.generation:
            raise _build_wrong_ledger_error(settings, in_graph)
        # A graph with a lower generation is a copy that was restored from before a `rebind`.
        if in_ledger.generation == in_graph.generation:
            require_no_other_ledger(in_graph, settings)
    elif in_graph:
        require_no_other_ledger(in_graph, settings)
        # A format 1 ledger that was restored by copying the file.
        if not (ledger and await _has_shared_history(graph, ledger)):
            raise _build_wrong_ledger_error(settings, in_graph)
    elif ledger and await _is_in_use(ledger):
        # A format 1 graph, a copy from before the binding, or a file that Neo recreated.
        graph_path = os.path.realpath(settings.db)
        is_expected_path = in_ledger.graph_path == graph_path if in_ledger else bool(settings.neo)
        if not is_expected_path and not await _has_shared_history(graph, ledger):
            raise _build_wrong_graph_error(settings, in_ledger, "is another graph")
    elif await graph_binding.has_format_1_ledger(graph):
        raise _build_wrong_ledger_error(settings, None)
    previous = in_ledger or in_graph
    return _create_binding(settings, previous, previous.generation if previous else 1)


async def require_unused_ledger(ledger: Database, settings: Settings) -> None:
    """Raise `Broken` if `ledger` belongs to a graph. For a `settings.db` that does not exist."""
    if await _is_in_use(ledger):
        raise _build_wrong_graph_error(
            settings, await ledger.run_short_read(checkpoints.get_binding), "does not exist"
        )


def require_no_other_ledger(in_graph: StoreBinding, settings: Settings) -> None:
    """Raise `Broken` if the graph's ledger still exists at a path other than that of `settings`.

    This distinguishes a copied state directory from a moved one. A graph that was copied along
    with its ledger forms an independent pair with that copy.
    """
    if (
        _is_same_file(in_graph.graph_path, settings.db)
        and os.path.exists(in_graph.ledger_path)
        and not _is_same_file(in_graph.ledger_path, settings.ledger_location)
    ):
        raise _build_wrong_ledger_error(settings, in_graph)


async def _is_in_use(ledger: Database) -> bool:
    """Return whether `ledger` has a binding or, in format 1, a cursor into some graph's log."""
    cursor = await ledger.run_short_read(checkpoints.get_cursor)
    return cursor is not None or await ledger.run_short_read(checkpoints.get_binding) is not None


def _is_same_file(path: str, other_path: str) -> bool:
    try:
        return os.path.samefile(path, other_path)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other_path)


async def _has_shared_history(graph: Transaction, ledger: Database) -> bool:
    """Return whether `graph` holds a node, or the cursor's log row, that `ledger` recorded."""
    if "nodes" not in await graph.list_columns():
        return False
    if await graph_binding.has_any_node(
        graph, await ledger.run_short_read(history.sample_node_ids)
    ):
        return True
    cursor = await ledger.run_short_read(checkpoints.get_cursor)
    if cursor is None or "event_id" not in (await graph.list_columns())["graphlog"]:
        return False
    return (await log.summarize_log(graph, cursor.log_id)).fingerprint == cursor.fingerprint


def _build_wrong_graph_error(
    settings: Settings, in_ledger: StoreBinding | None, problem: str
) -> Broken:
    if in_ledger and in_ledger.graph_path == os.path.realpath(settings.db):
        return Broken(
            f"the ledger {settings.ledger_location} belongs to the graph that was at"
            f" --db {settings.db}, which now {problem}; `wake-daemon restore` a backup,"
            " or run `wake-daemon rebind` to continue without that graph"
        )
    expected_graph = in_ledger.graph_path if in_ledger else "the graph that it was last used with"
    return Broken(
        f"--db {settings.db} {problem}, and the ledger {settings.ledger_location} belongs to"
        f" {expected_graph}; pass that as --db, or give a separate graph its own --state-dir"
    )


def _build_wrong_ledger_error(settings: Settings, in_graph: StoreBinding | None) -> Broken:
    problem = f"--state-dir {settings.state_dir} does not hold the ledger of {settings.db}"
    if in_graph is None:
        solution = "pass the --state-dir that its daemon used"
    elif in_graph.ledger_path == os.path.realpath(settings.ledger_location):
        solution = "move that ledger back, or `wake-daemon restore BACKUP --ledger-only`"
    else:
        solution = f"pass --state-dir {shlex.quote(os.path.dirname(in_graph.ledger_path))}"
    return Broken(
        f"{problem}; {solution},"
        " or run `wake-daemon rebind` to change the graph's ledger on purpose"
    )
