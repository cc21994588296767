"""Receipts: the edges that give each recipient of a broadcast or a role its own flags and event."""

from contextlib import suppress

from wake_daemon.core.errors import Refused
from wake_daemon.core.names import BROADCAST
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import rows
from wake_daemon.store.graph.schema import IS_RECEIPT


def build_receipt(
    message_id: str, sender: str, to: str, agent: str, now: str, **properties: object
) -> rows.EdgeRow:
    kind = "broadcast" if to == BROADCAST else "role"
    properties = {"deliveredAt": now, "readAt": None, "deliveryKind": kind, **properties}
    return rows.build_edge(
        message_id, "DELIVERED_TO", agent, sender, **properties, sharedEntity=True
    )


async def delete_receipts(tx: Transaction, message_id: str, kept_agent: str = "") -> None:
    query = f"DELETE FROM Edges WHERE {IS_RECEIPT} AND source = ? AND target <> ?"
    await tx.run_query(query, message_id, kept_agent)


async def reissue_receipts(tx: Transaction, message_id: str, number: int, now: str) -> None:
    """Make a broadcast unread, and a new event, for each of its recipients."""
    query = f"SELECT id, data FROM Edges WHERE {IS_RECEIPT} AND source = ? FOR UPDATE"
    for edge_id, data in await tx.run_query(query, message_id):
        with suppress(Refused):  # another writer's malformed edge
            stored = rows.parse_row(edge_id, data)
            stored["properties"] |= {"deliveredAt": now, "readAt": None, "offerNumber": number}
            await rows.save_row(tx, "Edges", edge_id, stored)
