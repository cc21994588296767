"""Returns a database to Neo's own daemon."""

from pathlib import Path

from wake_daemon.neo.files import Checkout, DaemonFiles
from wake_daemon.store.graph import neo
from wake_daemon.store.ledger import checkpoints, route_status
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks


async def detach_graph(stores: Stores) -> int:
    """Remove our triggers and indexes. Return the count of events that were still waiting."""
    settings = stores.settings
    await stores.ledger.open_connection()  # an upgrade needs the lock that is taken next
    with locks.lock_state_directory(settings.state_dir), locks.lock_graph(settings.db):
        await _advance_neo_cursor(stores)
        routes = await stores.ledger.run_read(route_status.load_route_statuses)
        await stores.graph.run_write(neo.remove_extensions)
        locks.get_graph_lock_path(settings.db).unlink()
    return sum(route.waiting for route in routes.values())


async def _advance_neo_cursor(stores: Stores) -> None:
    """Keep Neo's daemon from announcing the rows that ours has read."""
    if stores.settings.neo:
        files = Checkout(stores.settings.neo).daemon_files
    else:
        files = DaemonFiles(Path(stores.settings.state_dir))
    cursor = await stores.ledger.run_short_read(checkpoints.get_cursor)
    neo_cursor = files.read_cursor()
    if cursor and neo_cursor is not None and neo_cursor < cursor.log_id and not files.find_daemon():
        files.write_cursor(cursor.log_id)
