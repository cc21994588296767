"""Migration of a SQLite graph and its ledger to PostgreSQL, in one transaction."""

from contextlib import suppress

from msgspec.structs import replace

from wake_daemon.admin.backups import verify_existing_stores
from wake_daemon.core import delivery, subscriptions
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import (
    OBJECT_DECODER,
    JsonModel,
    Malformed,
    decode_json,
    encode_json,
)
from wake_daemon.store.db import Transaction
from wake_daemon.store.db.snapshots import ProgressCallback, ignore_progress, open_snapshot
from wake_daemon.store.db.sqlite import Connection
from wake_daemon.store.graph import agents, binding, log, rows
from wake_daemon.store.graph.schema import DATA_TABLES, is_neo_graph
from wake_daemon.store.ledger import cluster, route_status
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks

# In foreign key order.
GRAPH_TABLES = ["nodes", "edges", "graphlog", *DATA_TABLES]


class MigrationResult(JsonModel):
    db: str
    rows: dict[str, int]
    waiting: int
    host: str  # the only host that serves the local routes


class HostAssigner:
    """Adds the host to local routes and sessions, which changes the ids of those routes."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._new_route_ids: dict[str, str] = {}

    def _assign_subscription_host(self, subscription_id: str, data: str) -> str:
        subscription = subscriptions.parse_subscription(subscription_id, data)
        if (
            not subscription.destination
            or not delivery.get_transport_traits(subscription.destination.adapter).is_local
        ):
            return data
        node = rows.parse_row(subscription_id, data)
        node["properties"]["harnessTargetMetadata"] = subscription.destination.options | {
            "host": self._host
        }
        self._new_route_ids[subscription.route] = subscriptions.parse_subscription(
            subscription_id, encode_json(node)
        ).route
        return encode_json(node)

    def __call__(self, table: str, row: dict[str, str]) -> None:
        """Edit `row` in place. The graph is copied first, which yields the new route ids."""
        if table == "nodes" and row["id"].startswith("WAKE_SUB:"):
            with suppress(Malformed):
                row["data"] = self._assign_subscription_host(row["id"], row["data"])
        if table == "sessions":
            row["host"] = self._host
            row["details"] = encode_json(
                decode_json(row["details"], OBJECT_DECODER) | {"host": self._host}
            )
        column = {"routes": "id", "alerts": "subject"}.get(table, "route")
        if row.get(column) in self._new_route_ids:
            row[column] = self._new_route_ids[row[column]]
            if table == "routes":
                row["host"] = self._host


async def migrate_to_postgres(
    stores: Stores, url: str, progress: ProgressCallback = ignore_progress
) -> MigrationResult:
    """Copy both stores to `url`, and close the SQLite files to writes. A failure copies no row."""
    settings, target_stores = stores.settings, Stores(replace(stores.settings, db=url.strip()))
    if not target_stores.settings.is_clustered:
        raise Refused("--to must be a URL such as postgresql://USER@HOST:PORT/NAME")
    if settings.is_clustered:
        raise Refused("the graph is in PostgreSQL already; --db must be a SQLite file")
    await verify_existing_stores(stores)
    await stores.open_for_daemon()  # the copy needs both files, in the current format
    if await stores.graph.run_short_read(is_neo_graph) or settings.neo:
        raise Refused(f"{stores.graph.name} is Neo's, and Neo needs it in SQLite")

    async def copy_tables(tx: Transaction, graph: Connection, ledger: Connection) -> dict[str, int]:
        from wake_daemon.store.db import copying  # requires the postgres extra

        ledger_tables = sorted((await ledger.list_columns()).keys() & await tx.list_columns())
        sources = dict.fromkeys(GRAPH_TABLES, graph) | dict.fromkeys(ledger_tables, ledger)
        del sources["schemaversion"]
        await copying.lock_tables(tx, list(sources))
        if await agents.list_agents(tx) or await cluster.list_live_members(tx):
            raise Refused(
                f"{target_stores.graph.name} is in use already; --to must be an empty database"
            )
        await copying.clear_tables(tx, list(sources))
        host_assigner = HostAssigner(target_stores.settings.hostname)
        row_counts = {
            table: await copying.copy_table(source, tx, table, host_assigner, progress)
            for table, source in sources.items()
        }
        await stores.graph.run_short_read(require_unchanged, graph, "try again")
        return row_counts

    async def require_unchanged(tx: Transaction, snapshot: Connection, next_step: str) -> None:
        if (await log.summarize_log(tx)).head != (await log.summarize_log(snapshot)).head:
            raise Refused(
                f"{stores.graph.name} was modified during the copy; stop the agents and {next_step}"
            )

    async def close_source(tx: Transaction, snapshot: Connection) -> None:
        await require_unchanged(tx, snapshot, "migrate to another empty database")
        await binding.mark_migrated(tx)

    try:
        with locks.lock_state_directory(settings.state_dir), locks.lock_graph(settings.db):
            await target_stores.open_for_daemon()
            with (
                open_snapshot(settings.ledger_location) as ledger,
                open_snapshot(settings.db) as graph,
            ):
                row_counts = await target_stores.graph.run_write(copy_tables, graph, ledger)
                await stores.graph.run_write(close_source, graph)
        routes = await target_stores.ledger.run_read(route_status.load_route_statuses)
    finally:
        await target_stores.close()
    return MigrationResult(
        target_stores.graph.name,
        row_counts,
        sum(route.waiting for route in routes.values()),
        target_stores.settings.hostname,
    )
