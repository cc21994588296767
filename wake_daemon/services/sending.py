"""Sends a draft, at most once for each idempotency key."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from wake_daemon.config.settings import Settings
from wake_daemon.core import limits, names
from wake_daemon.core.drafts import Draft, build_message
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.mail import SendResult
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import idempotency, messages, roles, rows
from wake_daemon.store.stores import Stores

T = TypeVar("T")


async def insert_draft(
    tx: Transaction,
    settings: Settings,
    sender: str,
    draft: Draft,
    now: float,
    message_id: str | None = None,
) -> SendResult:
    """Validate `draft` and the sender's permission, and write the message."""
    properties, links = build_message(draft, sender, now, bool(settings.neo))
    recipient = properties["to"]
    if names.is_role(recipient) and not settings.neo:  # Neo's agents use roles without members
        await roles.require_members(tx, recipient)
    message_id = message_id or names.MESSAGE_PREFIX + rows.generate_id()
    await messages.insert_message(
        tx, message_id, properties, links, settings.reply_policy == "open"
    )
    result = SendResult(message_id, properties["sentAt"], properties["priority"], "sent")
    if recipient.startswith("human:"):
        result.warning = f"{recipient} is not an agent, so no agent's inbox has this message"
    elif names.is_role(recipient) and settings.neo and not await roles.list_members(tx, recipient):
        result.warning = f"{recipient} has no member, so no agent's inbox has this message"
    return result


async def send_draft(stores: Stores, sender: str, draft: Draft, key: str | None) -> SendResult:
    now = stores.clock.get_time()

    async def insert_message(tx: Transaction) -> SendResult:
        return await insert_draft(tx, stores.settings, sender, draft, now)

    return await write_once(stores, sender, key, draft, None, insert_message, SendResult)


async def write_once(
    stores: Stores,
    sender: str,
    key: str | None,
    draft: Draft,
    timing: object,
    operation: Callable[[Transaction], Awaitable[T]],
    result_type: type[T],
) -> T:
    """Run `operation` on the graph, or return the result that it had for `sender` and `key`."""
    if key is None:
        if names.is_role(names.normalize_address(draft.to)):
            await stores.upgrade_graph()
        return await stores.graph.run_write(operation)
    # Only a valid draft has a fingerprint. The time is 0 because a repeat is valid even after its
    # Task's `expiresAt` has passed.
    build_message(draft, sender, 0, bool(stores.settings.neo))
    if not limits.validate_name("idempotency key", key).strip():
        raise Refused("the idempotency key is empty; expected at least one non-blank character")
    await stores.upgrade_graph()
    fingerprint, now = _compute_fingerprint(draft, timing), stores.clock.get_time()

    async def run_operation(tx: Transaction) -> T:
        if result_json := await idempotency.claim_key(tx, sender, key, fingerprint, now):
            return msgspec.json.decode(result_json, type=result_type)
        result = await operation(tx)
        await idempotency.save_result(tx, sender, key, encode_json(result))
        return result

    return await stores.graph.run_write(run_operation)


def _compute_fingerprint(draft: Draft, timing: object) -> str:
    arguments = msgspec.json.decode(encode_json(msgspec.structs.asdict(draft)))
    # Interfaces differ in how they pass an omitted argument.
    given = {key: value for key, value in arguments.items() if value not in (None, "", [])}
    return hashlib.sha256(msgspec.json.encode([given, timing], order="sorted")).hexdigest()
