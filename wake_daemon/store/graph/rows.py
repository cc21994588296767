"""Node and edge rows in Neo's format."""

import time
import uuid
from collections.abc import Sequence

from wake_daemon.core.errors import NotFound, Refused
from wake_daemon.core.json_models import OBJECT_DECODER, Json, Malformed, decode_json, encode_json
from wake_daemon.store.db import Transaction

NodeRow = tuple[str, str | None, str]
EdgeRow = tuple[str, str, str, str, str, str]


def generate_id() -> str:
    """Return a uuid4 whose first 32 bits are a timestamp, so that new rows share index pages."""
    return f"{time.time_ns() >> 20 & 0xFFFFFFFF:08x}{str(uuid.uuid4())[8:]}"


def build_node(node_id: str, label: str, owner: str | None, /, **properties: object) -> NodeRow:
    user = owner and owner.removeprefix("@")
    properties = {"name": node_id, "description": "", **properties, "userId": user}
    return node_id, user, encode_json({"id": node_id, "label": label, "properties": properties})


def build_edge(source: str, kind: str, target: str, owner: str, /, **properties: object) -> EdgeRow:
    edge_id, user = generate_id(), owner.removeprefix("@")
    data = {
        "id": edge_id,
        "source": source,
        "target": target,
        "type": kind,
        "properties": {"weight": 1, **properties, "userId": user},
    }
    return edge_id, user, source, target, kind, encode_json(data)


async def has_node(tx: Transaction, node_id: str) -> bool:
    return bool(await tx.fetch_value("SELECT 1 FROM Nodes WHERE id = ?", node_id))


async def ensure_nodes(tx: Transaction, *nodes: NodeRow) -> None:
    await tx.run_for_each(
        "INSERT INTO Nodes (id, user_id, data) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", nodes
    )


async def add_edges(tx: Transaction, edges: Sequence[EdgeRow]) -> None:
    await tx.run_for_each(
        "INSERT INTO Edges (id, user_id, source, target, type, data) VALUES (?, ?, ?, ?, ?, ?)",
        edges,
    )


def parse_row(row_id: str, data: str) -> Json:
    """Decode `data`, preserving unknown keys so that the row can be saved again."""
    try:
        stored = decode_json(data, OBJECT_DECODER)
    except Malformed as error:
        raise Refused(f"{row_id} is malformed: {error}") from None
    if not isinstance(stored.get("properties"), dict):
        raise Refused(f"{row_id} is malformed: no properties")
    return stored


async def lock_node(tx: Transaction, node_id: str, label: str, description: str) -> Json:
    data = await tx.fetch_value("SELECT data FROM Nodes WHERE id = ? FOR UPDATE", node_id)
    if data is None or (stored := parse_row(node_id, data)).get("label") != label:
        raise NotFound(f"no such {description}: {node_id}")
    return stored


async def save_row(tx: Transaction, table: str, row_id: str, stored: Json) -> None:
    await tx.run_query(f"UPDATE {table} SET data = ? WHERE id = ?", encode_json(stored), row_id)
