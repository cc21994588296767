"""Gives a graph a new ledger, on purpose."""

import os

from wake_daemon.config.settings import Settings
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import JsonModel
from wake_daemon.store.db import snapshots
from wake_daemon.store.ledger import checkpoints
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks


class RebindResult(JsonModel):
    db: str
    ledger: str
    is_new_ledger: bool


async def rebind_stores(stores: Stores) -> RebindResult:
    """Make the ledger in `state_dir` the only ledger of the graph, and create it if absent."""
    settings = stores.settings
    if settings.is_clustered:
        raise Refused("--db must be a SQLite file: PostgreSQL keeps the ledger beside the graph")
    if pid := locks.get_daemon_pid(settings.state_dir):
        raise Refused(
            f"a daemon is already running on {settings.state_dir} (pid {pid}); stop it first"
        )
    is_new_ledger = not os.path.exists(settings.ledger_location)
    if not is_new_ledger and await _has_other_graph(settings):
        await stores.verify_binding()  # `rebind` with a mistyped --db must not drop pending wakes
    with locks.lock_graph(settings.db):
        await stores.rebind_files()
    return RebindResult(settings.db, settings.ledger_location, is_new_ledger)


async def _has_other_graph(settings: Settings) -> bool:
    """Return whether the ledger's graph still exists at a path other than `settings.db`."""
    with snapshots.open_snapshot(settings.ledger_location) as ledger:
        if "marks" not in await ledger.list_columns():
            return False
        recorded = await checkpoints.get_binding(ledger)
    return (
        recorded is not None
        and recorded.graph_path != os.path.realpath(settings.db)
        and os.path.exists(recorded.graph_path)
    )
