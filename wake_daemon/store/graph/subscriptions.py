"""WAKE_SUBSCRIPTION nodes."""

from collections.abc import Sequence

import msgspec

from wake_daemon.core import delivery, limits, names, redaction
from wake_daemon.core.errors import NotFound, Refused, Unauthorized
from wake_daemon.core.json_models import Json, Malformed
from wake_daemon.core.subscriptions import Subscription, parse_subscription
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, rows
from wake_daemon.store.graph.schema import IS_SUBSCRIPTION, select_property

FROM_OWNED = f"FROM Nodes WHERE {IS_SUBSCRIPTION} AND {select_property('agentIdentity')} = ?1"


async def load_subscriptions(
    tx: Transaction, *, ids: Sequence[str] | None = None
) -> tuple[list[Subscription], list[str]]:
    """Return the valid subscriptions, and an error message for each malformed one."""
    if ids is not None:
        stored_rows = await tx.run_query("SELECT id, data FROM Nodes WHERE id IN ?", list(ids))
    else:
        stored_rows = await tx.run_query(f"SELECT id, data FROM Nodes WHERE {IS_SUBSCRIPTION}")
    return parse_rows(stored_rows)


async def list_owned(tx: Transaction, owner: str) -> list[Subscription]:
    """Return the valid subscriptions of `owner`."""
    subscriptions, _errors = parse_rows(await _load_owned_rows(tx, owner))
    return subscriptions


def parse_rows(stored_rows: Sequence[tuple[str, str]]) -> tuple[list[Subscription], list[str]]:
    subscriptions, errors = [], []
    for subscription_id, data in stored_rows:
        try:
            subscriptions.append(parse_subscription(subscription_id, data))
        except Malformed as error:
            errors.append(f"subscription {subscription_id[:80]}: {error}")
    return subscriptions, errors


async def _load_owned_rows(tx: Transaction, owner: str) -> Sequence[tuple[str, str]]:
    return await tx.run_query(f"SELECT id, data {FROM_OWNED}", owner)


async def list_people(tx: Transaction) -> set[str]:
    """Return the agents whose every route has a text format or receives the alerts."""
    candidates = await tx.fetch_column(
        f"""SELECT DISTINCT {select_property("agentIdentity")} FROM Nodes WHERE {IS_SUBSCRIPTION}
        AND ({select_property("harnessTargetMetadata.format")} IS NOT NULL
            OR {select_property("harnessTargetMetadata.alerts")} IS NOT NULL)"""
    )
    people = set()
    for owner in filter(None, candidates):
        owned = await list_owned(tx, owner)
        if {each.is_for_person for each in owned if each.is_routed} == {True}:
            people.add(owner)
    return people


async def resolve_id(tx: Transaction, value: str, owner: str | None = None) -> str:
    """Return the id that `value` is a prefix of. With `owner`, only its own match a prefix."""
    value = limits.validate_name("subscription id", value.strip())
    if await tx.fetch_value(f"SELECT 1 FROM Nodes WHERE id = ? AND {IS_SUBSCRIPTION}", value):
        return value
    ids = await list_ids(tx, owner)
    return names.resolve_id_prefix("subscription", value, ids, "WAKE_SUB:")


async def get_subscription(
    tx: Transaction, subscription_id: str, owner: str | None
) -> Subscription:
    """Return the subscription. Raise `Unauthorized` if `owner` is given and does not own it."""
    subscription_id = await resolve_id(tx, subscription_id, owner)
    subscriptions, errors = await load_subscriptions(tx, ids=[subscription_id])
    if errors:
        raise Refused(f"malformed {errors[0]}")
    if not subscriptions:
        raise NotFound(f"no such subscription: {subscription_id}")
    if owner not in (None, subscriptions[0].owner):
        raise Unauthorized(f"{subscription_id} is not {owner}'s")
    return subscriptions[0]


async def list_redacted(tx: Transaction, owner: str) -> list[Json]:
    """Return the subscriptions of `owner` as `{id, ...properties}`, with secrets redacted."""
    await agents.require_agents(tx, owner)
    return [
        {"id": key, **redact_subscription(rows.parse_row(key, data))}
        for key, data in await _load_owned_rows(tx, owner)
    ]


async def _lock_subscription(tx: Transaction, subscription_id: str) -> Json:
    return await rows.lock_node(tx, subscription_id, "WAKE_SUBSCRIPTION", "subscription")


async def get_metadata(tx: Transaction, subscription_id: str) -> Json:
    """Lock the subscription and return its metadata, including secrets."""
    node = await _lock_subscription(tx, subscription_id)
    return node["properties"].get("harnessTargetMetadata") or {}


def redact_subscription(node: Json) -> Json:
    properties: Json = node["properties"]
    metadata = properties.get("harnessTargetMetadata")
    if isinstance(metadata, dict):
        return {**properties, "harnessTargetMetadata": redaction.redact_metadata(metadata)}
    return properties


async def update_subscription(
    tx: Transaction, subscription_id: str, replacements: Json, metadata: Json, now: str
) -> Json:
    """Apply `replacements` and merge `metadata`. Return the redacted subscription."""
    node = await _lock_subscription(tx, subscription_id)
    before = node["properties"]
    merged = (before.get("harnessTargetMetadata") or {}) | metadata
    after = before | msgspec.to_builtins(replacements) | {"harnessTargetMetadata": merged}
    destination = "harnessTarget" in replacements and delivery.parse_destination(
        "", after["harnessTarget"], merged
    )
    if destination and destination.adapter == "webhook" and not merged.get(redaction.SIGNING_KEY):
        raise Refused("a webhook needs a signing key; subscribe to it, instead of updating")
    if after != before:
        node["properties"] = after | {"updatedAt": now}
        await rows.save_row(tx, "Nodes", subscription_id, node)
    return {"id": subscription_id, **redact_subscription(node)}


async def save_keys(tx: Transaction, subscription_id: str, keys: Json) -> None:
    """Keep `updatedAt`, which decides whose options the route has."""
    node = await _lock_subscription(tx, subscription_id)
    metadata = node["properties"].get("harnessTargetMetadata") or {}
    node["properties"]["harnessTargetMetadata"] = metadata | keys
    await rows.save_row(tx, "Nodes", subscription_id, node)


async def remove_subscriptions(tx: Transaction, ids: Sequence[str]) -> list[str]:
    """Delete the subscriptions among `ids`, and return the ids that existed."""
    return await tx.fetch_column(
        "DELETE FROM Nodes WHERE id IN ? RETURNING id",
        [node_id for node_id in ids if node_id.startswith("WAKE_SUB:")],
    )


async def remove_owned_subscriptions(tx: Transaction, owner: str) -> list[str]:
    return await remove_subscriptions(tx, await list_ids(tx, owner))


async def list_ids(tx: Transaction, owner: str | None = None) -> list[str]:
    if owner is not None:
        return await tx.fetch_column(f"SELECT id {FROM_OWNED}", owner)
    return await tx.fetch_column(f"SELECT id FROM Nodes WHERE {IS_SUBSCRIPTION}")
