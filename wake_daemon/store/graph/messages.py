"""Inserting, loading and marking individual messages."""

from collections.abc import Collection, Iterable, Sequence

import msgspec

from wake_daemon.core import evaluator, mail, names, tasks
from wake_daemon.core.errors import NotFound, Refused, Unauthorized
from wake_daemon.core.json_models import Json, Malformed, Node, decode_json
from wake_daemon.core.offers import select_recipients
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, permissions, receipts, roles, rows

HEADERS = "$without(data, properties.bodyText)"
_NODE_DECODER = msgspec.json.Decoder(Node[mail.Message])
_IMPLICIT_NODE_LABELS = {"role": "ROLE", "human": "HUMAN"}
MAX_PREFIX_CANDIDATES = 500
_COPIED_PROPERTIES = (
    *("name", "subject", "bodyText", "priority", "from", "partOfThread", "taggedConcepts"),
    *("tagFormat", "relatedTickets"),
)
_COPIED_EDGE_TYPES = ("TAGGED_CONCEPT", "REFERENCES_TICKET", "ORIGINATES_IN", "RELATED_SESSION")


async def resolve_message_id(tx: Transaction, given_id: str, reader: str | None = None) -> str:
    """Return the id that `given_id` names: a whole id, or a prefix of one that `reader` may read.

    `MESSAGE:` is optional. With `reader` None, every message is a candidate.
    """
    message_id = names.normalize_message_id(given_id)
    if await tx.fetch_value("SELECT 1 FROM Nodes WHERE id = ?", message_id):
        return message_id
    if not (matches := await find_ids_by_prefix(tx, given_id, reader)):
        raise NotFound(f"no such message or Task: {message_id}")
    return names.get_unique_match("message", given_id, matches)


async def find_ids_by_prefix(
    tx: Transaction, given_id: str, reader: str | None = None
) -> list[str]:
    """Return the first ids that start with `given_id`, of messages that `reader` may read."""
    kind, _, id_start = names.normalize_message_id(given_id).partition(":")
    if f"{kind}:" != names.MESSAGE_PREFIX or not id_start:
        return []
    prefix = names.MESSAGE_PREFIX + id_start.lower()
    candidates = await tx.run_query(
        f"""SELECT id, $field(data, properties.from), $field(data, properties.to) FROM Nodes
        WHERE id >= ? AND id < ? ORDER BY id LIMIT {MAX_PREFIX_CANDIDATES}""",
        prefix,
        prefix + "~",
    )
    matches = []
    for message_id, sender, to in candidates:
        if reader is None or await _can_read_message(tx, message_id, sender, to, reader):
            matches.append(message_id)
        if len(matches) > names.MAX_LISTED_MATCHES:
            return matches
    if len(candidates) == MAX_PREFIX_CANDIDATES:
        raise Refused(f"the id prefix {given_id!r} is too short to search; give more characters")
    return matches


async def insert_message(
    tx: Transaction,
    message_id: str,
    fields: Json,
    links: Sequence[tuple[str, str]],
    is_reply_policy_open: bool,
) -> None:
    """Write the node, then its edges in Neo's order. `links` are (edge type, node id)."""
    sender, sent_at = fields["from"], fields["sentAt"]
    to = await _resolve_recipient(tx, sender, fields["to"], is_reply_policy_open)
    properties = {**fields, "to": to}
    if fields["inReplyTo"]:
        parent_id = await resolve_message_id(tx, fields["inReplyTo"], sender)
        properties["inReplyTo"] = parent_id
        properties["partOfThread"] = fields["partOfThread"] or await _get_thread(tx, parent_id)
    parents = {"IN_REPLY_TO": properties["inReplyTo"], "PART_OF_THREAD": properties["partOfThread"]}
    links = [*((kind, target) for kind, target in parents.items() if target), *links]
    if "state" in fields.get("task", ()):
        assignee = to if await agents.filter_agents(tx, [to]) else None
        properties["task"] = {**fields["task"], "assignee": assignee}
        properties["taskAssignmentAuthority"] = tasks.AUTHORITY
    concepts = [
        rows.build_node(tag, "CONCEPT", None, canonicalConceptId=tag)
        for tag in fields["taggedConcepts"]
    ]
    await rows.ensure_nodes(
        tx, *concepts, rows.build_node(message_id, "MESSAGE", sender, **properties)
    )

    def build_link(kind: str, target: str) -> rows.EdgeRow:
        return rows.build_edge(
            message_id, kind, target, sender, timestamp=sent_at, sharedEntity=True
        )

    edges = [build_link("SENT_BY", sender), build_link("SENT_TO", to)]
    edges += [
        receipts.build_receipt(message_id, sender, to, recipient, sent_at)
        for recipient in await _list_receipt_holders(tx, properties)
    ]
    if links:
        existing_ids = await tx.fetch_column(
            "SELECT id FROM Nodes WHERE id IN ?", [target for _, target in links]
        )
        edges += [build_link(kind, target) for kind, target in links if target in existing_ids]
    await rows.add_edges(tx, edges)


async def _list_receipt_holders(tx: Transaction, properties: Json) -> list[str]:
    """A role's Submitted Task starts with no receipt: each offer writes one."""
    sender, to = properties["from"], properties["to"]
    if names.is_role(to) and properties.get("task", {}).get("state") != "Submitted":
        return select_recipients(await roles.list_members(tx, to), sender)
    if to != names.BROADCAST:
        return []
    if recipients := [agent.id for agent in await agents.list_agents(tx) if agent.id != sender]:
        return recipients
    raise Refused(
        f"{names.BROADCAST} has no recipient, because {sender} is the only agent;"
        " add one with: wake-daemon agent add @NAME"
    )


async def insert_task_copy(
    tx: Transaction,
    task_id: str,
    original: Json,
    copy_id: str,
    to: str,
    now: str,
    is_reply_policy_open: bool,
) -> None:
    """Send `to` a Submitted copy of the Task `task_id`, whose properties are `original`."""
    edges = await tx.run_query("SELECT type, target FROM Edges WHERE source = ?", task_id)
    fields = {
        "partOfThread": None,
        "taggedConcepts": [],
        **{key: original[key] for key in _COPIED_PROPERTIES if original.get(key) is not None},
        # The edge, unlike the property, exists only as long as the parent does.
        "inReplyTo": next((target for kind, target in edges if kind == "IN_REPLY_TO"), None),
        "to": to,
        "sentAt": now,
        "readAt": None,
        "wakeSuppressed": False,
        "sharedEntity": True,
        "task": original["task"] | {"state": "Submitted"},
        "previousTaskIds": [*original.get("previousTaskIds", ()), task_id],
    }
    links = [(kind, target) for kind, target in edges if kind in _COPIED_EDGE_TYPES]
    await insert_message(tx, copy_id, fields, links, is_reply_policy_open)


async def _get_thread(tx: Transaction, message_id: str) -> str | None:
    thread = await tx.fetch_value(
        "SELECT $field(data, properties.partOfThread) FROM Nodes WHERE id = ?", message_id
    )
    return thread if isinstance(thread, str) else None


async def _resolve_recipient(
    tx: Transaction, sender: str, to: str, is_reply_policy_open: bool
) -> str:
    kind, _, name = to.partition(":")
    if kind in _IMPLICIT_NODE_LABELS and name:
        await rows.ensure_nodes(tx, rows.build_node(to, _IMPLICIT_NODE_LABELS[kind], None))
    elif kind == "AGENT" and to != names.BROADCAST:
        to = await agents.find_family_agent(tx, name.partition("/")[0])
    elif name and to != names.BROADCAST:
        raise Refused(
            f"cannot send to {to!r}: use @name, role:NAME, {names.BROADCAST} or human:NAME"
        )
    await agents.require_agents(tx, sender, to)
    if to.startswith("@") and to != sender:
        await permissions.require_send_permission(tx, sender, to, is_reply_policy_open)
    return to


async def load_messages(
    tx: Transaction, ids: Collection[str], body: bool = False
) -> dict[str, mail.Message | Malformed]:
    """Return the messages among `ids`, by id. Large bodies are omitted unless `body`."""
    query = f"SELECT id, {'data' if body else HEADERS} FROM Nodes WHERE id IN ?"
    return parse_messages(await tx.run_query(query, list(ids))) if ids else {}


async def find_message(tx: Transaction, message_id: str) -> mail.Message | None:
    """Return the message without a large body, or None if it is missing or malformed."""
    message = (await load_messages(tx, [message_id])).get(message_id)
    return message if isinstance(message, mail.Message) else None


def parse_messages(nodes: Iterable[tuple[str, str]]) -> dict[str, mail.Message | Malformed]:
    messages: dict[str, mail.Message | Malformed] = {}
    for message_id, text in nodes:
        try:
            if (node := decode_json(text, _NODE_DECODER)).label == "MESSAGE":
                messages[message_id] = node.properties
        except Malformed as error:
            messages[message_id] = error
    return messages


async def load_receipts(
    tx: Transaction, ids: Collection[str], agent: str
) -> dict[str, mail.ReceiptFlags]:
    flags = {}
    query = (
        "SELECT source, data FROM Edges WHERE type = 'DELIVERED_TO' AND source IN ? AND target = ?"
    )
    for message_id, data in await tx.run_query(query, list(ids), agent) if ids else ():
        try:
            flags[message_id] = evaluator.parse_receipt(data)
        except Malformed:
            flags[message_id] = mail.ReceiptFlags()
    return flags


async def filter_without_receipts(tx: Transaction, ids: Collection[str]) -> list[str]:
    return await tx.fetch_column(
        """SELECT id FROM Nodes n WHERE id IN ?
        AND NOT EXISTS (SELECT 1 FROM Edges WHERE type = 'DELIVERED_TO' AND source = n.id)""",
        list(ids),
    )


async def _is_addressed(tx: Transaction, message_id: str, to: object, agent: str) -> bool:
    """Return whether `agent` is a recipient that needs no receipt edge."""
    return to == agent or (
        to == names.BROADCAST and bool(await filter_without_receipts(tx, [message_id]))
    )


async def is_recipient(tx: Transaction, message_id: str, to: object, agent: str) -> bool:
    return await _is_addressed(tx, message_id, to, agent) or bool(
        await load_receipts(tx, [message_id], agent)
    )


async def _can_read_message(
    tx: Transaction, message_id: str, sender: object, to: object, reader: str
) -> bool:
    return (
        reader == sender
        or await is_recipient(tx, message_id, to, reader)
        or await _can_read_recipient_inbox(tx, message_id, reader)
        or await _is_task_of_own_role(tx, message_id, to, reader)
    )


async def _is_task_of_own_role(tx: Transaction, message_id: str, to: object, agent: str) -> bool:
    """Any member may claim a role's Task, so it may read one that it is not being offered."""
    message = await roles.is_member(tx, to, agent) and await find_message(tx, message_id)
    return bool(message and message.visible_task)


async def require_message(tx: Transaction, message_id: str) -> mail.Message:
    """Return the message with its body, whoever may read it."""
    message = (await load_messages(tx, [message_id], body=True)).get(message_id)
    if message is None:
        raise NotFound(f"no such message: {message_id}")
    if isinstance(message, Malformed):
        raise Refused(f"{message_id} is malformed: {message}")
    return message


async def get_message(tx: Transaction, given_id: str, reader: str) -> mail.Mail:
    await agents.require_agents(tx, reader)
    message_id = await resolve_message_id(tx, given_id, reader)
    message = await require_message(tx, message_id)
    receipt = (await load_receipts(tx, [message_id], reader)).get(message_id)
    if not receipt and not await _can_read_message(
        tx, message_id, message.sender, message.to, reader
    ):
        raise Unauthorized(f"{reader} may not read {message_id}")
    return mail.build_mail_view(message_id, message, receipt or message, body=True)


async def _can_read_recipient_inbox(tx: Transaction, message_id: str, reader: str) -> bool:
    edges = await tx.run_query(
        "SELECT type, target FROM Edges WHERE source IN ?", [message_id, reader]
    )
    recipients = {target for kind, target in edges if kind in ("SENT_TO", "DELIVERED_TO")}
    return any(kind == "CAN_READ_INBOX_OF" and target in recipients for kind, target in edges)


async def mark_messages(
    tx: Transaction, given_ids: Sequence[str], agent: str, key: str, now: str
) -> dict[str, str]:
    """Set `key`, `readAt` or `archivedAt`, where it is unset. Return its value by message id."""
    await agents.require_agents(tx, agent)
    message_ids = [await resolve_message_id(tx, given_id, agent) for given_id in given_ids]
    # Sorted, so that concurrent calls lock rows in the same order.
    times = {
        message_id: await mark_message(tx, message_id, agent, key, now)
        for message_id in sorted(message_ids)
    }
    return {message_id: times[message_id] for message_id in message_ids}


async def mark_event_read(tx: Transaction, source_id: str, agent: str, now: str) -> None:
    """Mark the message of the mail event `source_id` read, unless a later offer has replaced it."""
    message_id = names.strip_offer_number(source_id)
    receipt = (await load_receipts(tx, [message_id], agent)).get(message_id)
    if not receipt or names.format_offer_id(message_id, receipt.offer_number) == source_id:
        await mark_message(tx, message_id, agent, "readAt", now)


async def mark_message(tx: Transaction, message_id: str, agent: str, key: str, now: str) -> str:
    if receipt := await tx.fetch_row(
        """SELECT id, data FROM Edges WHERE type = 'DELIVERED_TO' AND source = ? AND target = ?
        FOR UPDATE""",
        message_id,
        agent,
    ):
        row_id, data = receipt
        table, stored = "Edges", rows.parse_row(row_id, data)
    else:
        table, row_id = "Nodes", message_id
        stored = await rows.lock_node(tx, message_id, "MESSAGE", "message")
        to = stored["properties"].get("to")
        if await _is_task_of_own_role(tx, message_id, to, agent):
            return now  # its offer has moved on, so it is no longer in this agent's inbox
        if not await _is_addressed(tx, message_id, to, agent):
            raise Unauthorized(f"{agent} is not a recipient of {message_id}")
    if not stored["properties"].get(key):
        stored["properties"][key] = now
        await rows.save_row(tx, table, row_id, stored)
    return str(stored["properties"][key])
