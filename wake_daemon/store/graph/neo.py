"""SQL for a graph that Neo also writes: it adds the log rows and the receipts that Neo omits."""

from collections.abc import Sequence

from wake_daemon.core.evaluator import MAIL_EDGES
from wake_daemon.core.limits import MAX_LOG_ID
from wake_daemon.core.names import BROADCAST
from wake_daemon.core.offers import select_recipients
from wake_daemon.core.tasks import AUTHORITY
from wake_daemon.store.db import Database, Transaction
from wake_daemon.store.graph import messages, receipts, roles, rows
from wake_daemon.store.graph.schema import (
    DATA_TABLES,
    GRAPH,
    IS_MESSAGE,
    IS_MOVE,
    IS_RECEIPT,
    SENT_AT,
    TASK_STATE,
    select_mailbox_state,
    select_property,
)

_SYNTHETIC_MARKER = "-0000-4000-8000-"  # in the uuid of each row that a trigger inserts


def _extract_property(row: str, name: str) -> str:
    return f"json_extract({row}.data, '$.properties.{name}')"


_OLD_STATE = _extract_property("OLD", "task.state")
_NEW_STATE = _extract_property("NEW", "task.state")
_RECIPIENT = _extract_property("NEW", "to")

# These run inside other programs' writes, so they must not raise for any row. Neo recompiles
# them for every write, so their length adds latency: see benchmarks/neo_writes.py.
TRIGGERS = {
    "wake_stand_in": f"""AFTER UPDATE OF data ON Nodes
        WHEN CASE WHEN json_valid(OLD.data) AND json_valid(NEW.data)
            THEN {_OLD_STATE} <> {_NEW_STATE}
            AND json_extract(NEW.data, '$.label') = 'MESSAGE' END
        BEGIN
            INSERT INTO GraphLog (entity_id, entity_type, event_id, event_payload)
            VALUES (NEW.id, 'task_state_changed',
                printf('%08x{_SYNTHETIC_MARKER}%012x',
                    NEW.rowid & 0xffffffff, random() & 0xffffffffffff),
                json_object('schemaVersion', 'task-state-change.v1', 'taskId', NEW.id || '',
                    'previousState', {_OLD_STATE}, 'newState', {_NEW_STATE},
                    'originator', {_extract_property("NEW", "from")},
                    'assignee', CASE WHEN substr({_RECIPIENT}, 1, 1) = '@' THEN {_RECIPIENT}
                        WHEN {_extract_property("NEW", "taskAssignmentAuthority")} = '{AUTHORITY}'
                        THEN {_extract_property("NEW", "task.assignee")} END,
                    'assignmentAuthority', '{AUTHORITY}',
                    'lastModifiedAt', strftime('%Y-%m-%dT%H:%M:%fZ', 'now')));
        END""",
    # If the writer logs the change itself, delete the synthetic row that precedes its row.
    "wake_stand_down": f"""AFTER INSERT ON GraphLog
        WHEN NEW.{IS_MOVE} AND NOT instr(NEW.event_id, '{_SYNTHETIC_MARKER}')
            AND json_valid(NEW.event_payload)
        BEGIN
            DELETE FROM GraphLog WHERE log_id = (SELECT max(log_id) FROM GraphLog
                WHERE {IS_MOVE} AND entity_id = NEW.entity_id AND log_id < NEW.log_id)
            AND instr(event_id, '{_SYNTHETIC_MARKER}')
            AND $field(event_payload, newState) = json_extract(NEW.event_payload, '$.newState');
        END""",
}


async def attach_triggers(graph: Database) -> None:
    """Add the triggers. The write lock is taken only if one is missing."""
    existing = await graph.run_short_read(
        lambda tx: tx.run_query("SELECT 1 FROM sqlite_schema WHERE name IN ?", list(TRIGGERS))
    )
    if len(existing) < len(TRIGGERS):
        await graph.run_write(_add_triggers)


async def _add_triggers(tx: Transaction) -> None:
    for name, definition in TRIGGERS.items():
        await tx.run_query(f"CREATE TRIGGER IF NOT EXISTS {name} {definition}")


async def remove_extensions(tx: Transaction) -> None:
    """Remove every object that is not in the schema of Neo 13.1.0 or later, except our own data."""
    for kind, name in await tx.run_query(
        """SELECT type, name FROM sqlite_schema WHERE type IN ('trigger', 'index')
        AND name GLOB 'wake_*' AND tbl_name IN ('Nodes', 'Edges', 'GraphLog')"""
    ):
        await tx.run_query(f'DROP {kind} "{name}"')
    await tx.run_query("DROP TABLE IF EXISTS WakeBinding")
    # These rows exist nowhere else, and Neo ignores their tables.
    for table in sorted((await tx.list_columns()).keys() & DATA_TABLES):
        if not await tx.fetch_value(f"SELECT 1 FROM {table} LIMIT 1"):
            await tx.run_query(f"DROP TABLE {table}")
    await tx.run_query("DELETE FROM SchemaVersion WHERE id = ?", GRAPH.name)


async def load_arrival_rows(
    tx: Transaction, message_ids: Sequence[str]
) -> dict[tuple[str, str], int]:
    """Return the first log id of each (message id, recipient) that is still in the log.

    Neo commits a message before its edges. One of `message_ids` without them has not arrived yet.
    """
    edge_rows = await tx.run_query(
        f"""SELECT e.source, e.target, min(l.log_id) FROM GraphLog l
        CROSS JOIN Edges e ON e.id = l.entity_id
        WHERE l.entity_type = 'edges' AND e.type IN {MAIL_EDGES}
        -- Decay logs old edges again, but not their messages.
        AND e.source IN (SELECT entity_id FROM GraphLog WHERE entity_type = 'nodes')
        GROUP BY e.source, e.target"""
    )
    incomplete_ids = await tx.fetch_column(
        """SELECT id FROM Nodes n WHERE id IN ?
        AND NOT EXISTS (SELECT 1 FROM Edges WHERE source = n.id AND type = 'SENT_TO')""",
        message_ids,
    )
    arrivals = {(message_id, BROADCAST): MAX_LOG_ID for message_id in incomplete_ids}
    return arrivals | {(message_id, target): log_id for message_id, target, log_id in edge_rows}


async def list_undelivered_mail(tx: Transaction, role: str, since: str) -> list[str]:
    """Return the unread messages to `role` that have no receipt. A Task gets offers instead."""
    return await tx.fetch_column(
        f"""SELECT id FROM Nodes n WHERE {IS_MESSAGE} AND {select_property("to")} = ?
        AND {select_mailbox_state()} = 0 AND {SENT_AT} >= ? AND {TASK_STATE} IS NULL
        AND NOT EXISTS (SELECT 1 FROM Edges WHERE {IS_RECEIPT} AND source = n.id)""",
        role,
        since,
    )


async def deliver_role_mail(tx: Transaction, role: str, since: str) -> None:
    """Give each member a receipt for each message of `list_undelivered_mail`."""
    members = await roles.list_members(tx, role)
    for message_id in await list_undelivered_mail(tx, role, since):
        if message := await messages.find_message(tx, message_id):
            sender, sent_at = message.sender or "", message.sent_at or since
            edges = [
                receipts.build_receipt(message_id, sender, role, member, sent_at)
                for member in select_recipients(members, sender)
            ]
            await rows.add_edges(tx, edges)
