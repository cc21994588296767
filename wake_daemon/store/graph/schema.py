"""Neo's tables, plus indexes that keep each lookup's cost independent of the graph's size.

A partial index is used only by a query that repeats its expressions, so queries are built from
the fragments below.
"""

from collections.abc import Sequence

from wake_daemon.core.limits import MAX_NAME_LENGTH
from wake_daemon.core.names import BROADCAST, SYSTEM
from wake_daemon.core.tasks import OPEN_TASK_STATES
from wake_daemon.store.db import Schema, Transaction
from wake_daemon.store.graph import rows


def select_property(name: str, table: str = "") -> str:
    return f"$field({table}data, properties.{name})"


def select_read_flag(table: str = "") -> str:
    return f"(CASE WHEN {select_property('readAt', table)} IS NULL THEN 0 ELSE 1 END)"


def select_mailbox_state(table: str = "") -> str:
    """Return SQL for 0 (unread), 1 (read), 2 (unread, archived) or 3 (read, archived)."""
    return (
        f"({select_read_flag(table)}"
        f" + CASE WHEN {select_property('archivedAt', table)} IS NULL THEN 0 ELSE 2 END)"
    )


def match_prefix(column: str, prefix: str) -> str:
    return f"{column} >= '{prefix}:' AND {column} < '{prefix};'"


def match_queue(address: str) -> str:
    """Return SQL for the Submitted Tasks to `address`, which are indexed in `QUEUE_ORDER`."""
    return f"{IS_LIVE_TASK} AND {TASK_STATE} = 'Submitted' AND {select_property('to')} = {address}"


IS_MESSAGE = "$field(data, label) = 'MESSAGE'"
IS_MEMORY = "$field(data, label) = 'AGENT_MEMORY'"
IS_SUBSCRIPTION = match_prefix("id", "WAKE_SUB")
LOGS_SUBSCRIPTION = match_prefix("entity_id", "WAKE_SUB")
IS_MOVE = "entity_type = 'task_state_changed'"
TASK_STATE = select_property("task.state")
IS_LIVE_TASK = f"{TASK_STATE} IN {OPEN_TASK_STATES}"
IS_PERMISSION = "type >= 'BLOCKED_BY' AND type < 'CAN`'"
IS_RECEIPT = "type = 'DELIVERED_TO'"
MIN_SHARED_ADDRESS = "A"  # `AGENT:*` and `role:NAME` sort after every `@name`
SENT_AT = select_property("sentAt")
EXPIRY = "$instant(data, properties.task.expiresAt)"
# Truncated, because other writers do not validate it and PostgreSQL limits an index key's size.
TASK_GROUP = f"(substr({select_property('task.taskGroup')}, 1, {MAX_NAME_LENGTH}))"
ACTOR = "$field(event_payload, actor)"
MEMORY_OWNER = (
    f"(ltrim(coalesce({select_property('agentIdentity')}, {select_property('userId')}), '@'))"
)
MEMORY_TIME = f"(coalesce({select_property('timestamp')}, substr({select_property('name')}, 9)))"
_PRIORITY_RANK = (
    f"(CASE {select_property('priority')} WHEN 'high' THEN 0 WHEN 'low' THEN 2 ELSE 1 END)"
)
QUEUE_ORDER = f"{_PRIORITY_RANK}, {SENT_AT}, rowid"
IS_OPEN_OFFER = "state = 'open'"


def _select_index_key(fields: Sequence[str], max_length: int = MAX_NAME_LENGTH) -> str:
    """Return SQL that joins `fields`, truncated because PostgreSQL limits an index key's size."""
    joined = " || ".join(f"coalesce({select_property(field)}, '')" for field in fields)
    return f"(substr({joined}, 1, {max_length}))"


# Subscriptions of one route have the same address, and those with equal filters the same key.
ROUTE_ADDRESS = _select_index_key(["harnessTargetMetadata.url", "harnessTargetMetadata.command"])
FILTER_KEY = _select_index_key(
    [
        "filters.priority",
        "filters.senderFilter",
        "filters.inReplyToFilter",
        "filters.taggedConcepts",
    ]
)
MAX_FILTER_KEY_LENGTH = 150  # four keys of four-byte characters fit in one PostgreSQL index entry
FILTER_COLUMNS = {
    "recipient": _select_index_key(["to"], MAX_FILTER_KEY_LENGTH),
    "state": select_mailbox_state(),
    "tags": _select_index_key(["taggedConcepts"], MAX_FILTER_KEY_LENGTH),
    "sender": _select_index_key(["from"], MAX_FILTER_KEY_LENGTH),
}
THREAD_KEY = _select_index_key(["partOfThread"], MAX_FILTER_KEY_LENGTH)
IS_WATCH = "kind = 'watch'"
IS_OWN_ONE_SHOT = "sender = recipient AND interval_seconds IS NULL AND cron IS NULL"

# Our own tables whose rows exist nowhere else.
DATA_TABLES = (
    *("wakenotes", "wakeschedules", "wakeidempotencykeys"),
    *("wakerolemembers", "wakeoffers", "wakeleases"),
)
_NEO_TABLES = (
    "CREATE TABLE IF NOT EXISTS Nodes (id TEXT PRIMARY KEY, user_id TEXT, data TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS Edges (id TEXT PRIMARY KEY, user_id TEXT,
        source TEXT NOT NULL, target TEXT NOT NULL, type TEXT NOT NULL, data TEXT NOT NULL,
        FOREIGN KEY (source) REFERENCES Nodes (id) ON DELETE CASCADE,
        FOREIGN KEY (target) REFERENCES Nodes (id) ON DELETE CASCADE)""",
    """CREATE TABLE IF NOT EXISTS GraphLog (log_id INTEGER PRIMARY KEY AUTOINCREMENT,
        entity_id TEXT NOT NULL, entity_type TEXT NOT NULL)""",
)
_ADDED_COLUMNS = (
    ("Nodes", "user_id"),
    ("Edges", "user_id"),
    ("GraphLog", "event_id"),
    ("GraphLog", "event_payload"),
)
INDEXES = {
    "idx_edges_source": "Edges (source)",
    "idx_edges_target": "Edges (target)",
    "wake_inbox": f"Nodes ({select_property('to')}, {select_mailbox_state()}, {SENT_AT}, $rowid)"
    f" WHERE {IS_MESSAGE}",
    "wake_outbox": f"Nodes ({select_property('from')}, {select_read_flag()}, {SENT_AT}, $rowid)"
    f" WHERE {IS_MESSAGE}",
    "wake_thread": f"Nodes ({select_property('partOfThread')})"
    f" WHERE {select_property('partOfThread')} IS NOT NULL",
    "wake_filters": f"Nodes ({', '.join(FILTER_COLUMNS.values())}, {SENT_AT}, $rowid, {THREAD_KEY})"
    f" WHERE {IS_MESSAGE}",
    "wake_tasks": f"Nodes ({EXPIRY}) WHERE {IS_LIVE_TASK}",
    "wake_task_groups": f"Nodes ({select_property('from')}, {TASK_GROUP})"
    f" WHERE {IS_LIVE_TASK} AND {TASK_GROUP} IS NOT NULL",
    "wake_task_queues": f"Nodes ({TASK_STATE}, {select_property('to')}, {_PRIORITY_RANK},"
    f" {SENT_AT}, $rowid) WHERE {IS_LIVE_TASK}",
    "wake_memories": f"Nodes ({MEMORY_OWNER}, {MEMORY_TIME}) WHERE {IS_MEMORY}",
    "wake_subscribers": f"Nodes ({select_property('agentIdentity')}) WHERE {IS_SUBSCRIPTION}",
    "wake_routes": f"Nodes ({select_property('agentIdentity')}, {ROUTE_ADDRESS}, {FILTER_KEY})"
    f" WHERE {IS_SUBSCRIPTION}",
    "wake_receipts": f"Edges (target, {select_mailbox_state()},"
    f" {select_property('deliveredAt')}, $rowid) WHERE {IS_RECEIPT}",
    "wake_receipt": f"Edges (source, target) WHERE {IS_RECEIPT}",
    "wake_granters": f"Edges (target, type) WHERE {IS_PERMISSION}",
    "wake_subscription_log": f"GraphLog (log_id, entity_id) WHERE {LOGS_SUBSCRIPTION}",
    "wake_moves": f"GraphLog ({ACTOR}, log_id) WHERE {IS_MOVE}",
    "wake_task_moves": f"GraphLog (entity_id, log_id) WHERE {IS_MOVE}",
    "wake_latest_moves": f"GraphLog (log_id, entity_id) WHERE {IS_MOVE}",
}


async def is_neo_graph(tx: Transaction) -> bool:
    """Return whether the graph has a table that only Neo creates."""
    return "summarizationjobs" in await tx.list_columns()


async def _create_missing_indexes(tx: Transaction) -> None:
    # Neo compiles each index into each of its writes, and listings can do without this one.
    omitted_name = "wake_filters" if await is_neo_graph(tx) else None
    for name, definition in INDEXES.items():
        if name != omitted_name:
            await tx.create_index(name, definition)


async def _create_format_1(tx: Transaction) -> None:
    """Create the missing objects, in an empty database or one of any Neo version."""
    for statement in _NEO_TABLES:
        await tx.run_query(statement)
    existing_columns = await tx.list_columns()
    for table, column in _ADDED_COLUMNS:
        if column not in existing_columns[table.lower()]:
            await tx.run_query(f"ALTER TABLE {table} ADD COLUMN {column} TEXT")
    await tx.run_query(
        """CREATE UNIQUE INDEX IF NOT EXISTS idx_graph_log_event_id ON GraphLog (event_id)
        WHERE event_id IS NOT NULL"""
    )
    await _create_missing_indexes(tx)
    await tx.create_log_triggers("Nodes")
    await tx.create_log_triggers("Edges")
    await rows.ensure_nodes(
        tx,
        rows.build_node(
            BROADCAST, "BroadcastSentinel", None, name="Broadcast", accountType="sentinel"
        ),
        rows.build_node(SYSTEM, "System", None, accountType="system"),
    )


async def _create_send_tables(tx: Transaction) -> None:
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeSchedules (id TEXT PRIMARY KEY, kind TEXT NOT NULL,
        sender TEXT NOT NULL, recipient TEXT NOT NULL, description TEXT NOT NULL,
        created_at REAL NOT NULL, due_at REAL NOT NULL, interval_seconds REAL, cron TEXT,
        timezone TEXT NOT NULL, last_run_at REAL, last_message_id TEXT,
        skipped_count INTEGER NOT NULL, last_error TEXT, draft_json TEXT NOT NULL)"""
    )
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeIdempotencyKeys (sender TEXT NOT NULL,
        idempotency_key TEXT NOT NULL, fingerprint TEXT NOT NULL, expires_at REAL NOT NULL,
        result_json TEXT, PRIMARY KEY (sender, idempotency_key))"""
    )
    for name, definition in {
        "schedules_due": "WakeSchedules (due_at)",
        "schedules_sender": "WakeSchedules (sender, due_at)",
        "schedules_recipient": "WakeSchedules (recipient, due_at)",
        "schedules_own": f"WakeSchedules (sender) WHERE {IS_OWN_ONE_SHOT}",
        "schedules_watches": f"WakeSchedules (due_at) WHERE {IS_WATCH}",
        "keys_expiry": "WakeIdempotencyKeys (expires_at)",
    }.items():
        await tx.create_index(f"idx_wake_{name}", definition)
    for table in ("WakeSchedules", "WakeIdempotencyKeys"):  # after Neo's schema wipe
        await tx.run_query(
            f"DELETE FROM {table} WHERE NOT EXISTS (SELECT 1 FROM Nodes WHERE Nodes.id = sender)"
        )


async def _create_pool_tables(tx: Transaction) -> None:
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeRoleMembers (role TEXT NOT NULL, agent TEXT NOT NULL,
        last_offered_at REAL NOT NULL DEFAULT 0, last_claimed_at REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (role, agent))"""
    )
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeOffers (task_id TEXT NOT NULL, agent TEXT NOT NULL,
        number INTEGER NOT NULL, state TEXT NOT NULL, updated_at REAL NOT NULL,
        PRIMARY KEY (task_id, agent))"""
    )
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeLeases (task_id TEXT PRIMARY KEY, assignee TEXT NOT NULL,
        seconds REAL NOT NULL, expires_at REAL, expiry_count INTEGER NOT NULL)"""
    )
    for name, definition in {
        "members_agent": "WakeRoleMembers (agent)",
        "offers_open": f"WakeOffers (agent) WHERE {IS_OPEN_OFFER}",
        "offers_updated": "WakeOffers (updated_at)",
        "leases_expiry": "WakeLeases (expires_at)",
    }.items():
        await tx.create_index(f"idx_wake_{name}", definition)
    node_columns = {"WakeRoleMembers": "agent", "WakeOffers": "task_id", "WakeLeases": "task_id"}
    for table, column in node_columns.items():  # after Neo's schema wipe
        await tx.run_query(
            f"DELETE FROM {table} WHERE NOT EXISTS (SELECT 1 FROM Nodes WHERE Nodes.id = {column})"
        )


async def _upgrade_to_format_2(tx: Transaction) -> None:
    """Add our own tables and the newer indexes, and reindex for `wake_json`."""
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeBinding (graph_id TEXT NOT NULL,
        generation INTEGER NOT NULL, graph_path TEXT NOT NULL, ledger_path TEXT NOT NULL)"""
    )
    await tx.run_query(
        """CREATE TABLE IF NOT EXISTS WakeNotes (id INTEGER PRIMARY KEY,
        event_id TEXT NOT NULL UNIQUE, task_id TEXT NOT NULL, actor TEXT NOT NULL,
        previous_state TEXT NOT NULL, new_state TEXT NOT NULL, moved_at TEXT NOT NULL,
        text_json TEXT NOT NULL)"""
    )
    await tx.create_index("idx_wake_notes_task", "WakeNotes (task_id, id)")
    # Neo's schema wipe keeps both tables, and this migration runs again after it.
    await tx.run_query(
        "DELETE FROM WakeNotes WHERE NOT EXISTS (SELECT 1 FROM Nodes WHERE Nodes.id = task_id)"
    )
    await _create_send_tables(tx)
    await _create_pool_tables(tx)
    for table in ("Nodes", "Edges", "GraphLog"):
        await tx.rebuild_json_indexes(table)
    await _create_missing_indexes(tx)


GRAPH = Schema(
    "wake-daemon",
    "graph",
    frozenset({"nodes", "edges", "graphlog"}),
    [_create_format_1, _upgrade_to_format_2],
    {"graph": 1},
)
