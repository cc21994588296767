"""The subscriptions of one route: adding to them, and rotating their signing key.

Lookups use the index `wake_routes`, so adding a subscription does not read the agent's others.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from wake_daemon.core import limits, names, signing
from wake_daemon.core.delivery import Destination, parse_destination
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import Json, JsonModel, encode_json
from wake_daemon.core.redaction import SIGNING_KEY
from wake_daemon.core.subscriptions import Filters, Subscription
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, rows, subscriptions
from wake_daemon.store.graph.schema import FILTER_KEY, ROUTE_ADDRESS
from wake_daemon.store.graph.subscriptions import FROM_OWNED

MAX_OTHER_ADDRESSES = 5
# The index keys of the node ?2 come from the index's own expressions.
_FROM_PROBE = "FROM (SELECT CAST(?2 AS text) AS data) AS probe"
_HAS_ADDRESS = f"{ROUTE_ADDRESS} = (SELECT {ROUTE_ADDRESS} {_FROM_PROBE})"
_HAS_FILTERS = f"{FILTER_KEY} = (SELECT {FILTER_KEY} {_FROM_PROBE})"


class RouteSummary(JsonModel):
    id: str
    agent: str
    label: str
    subscription_ids: list[str]


class SubscribeResult(JsonModel):
    subscription_ids: dict[str, str]
    signing_key: str | None  # only if this call created it
    existing: bool = False
    secret: str | None = None  # `signing_key` for Standard Webhooks
    other_routes: list[RouteSummary] = []  # only if this call created the route


class RotatedKey(RouteSummary):
    signing_key: str
    secret: str  # `signing_key` for Standard Webhooks
    overlap_ends_at: str


def summarize_routes(members: Iterable[Subscription]) -> list[RouteSummary]:
    summaries: dict[str, RouteSummary] = {}
    for member in members:
        if member.active and member.destination:
            summary = RouteSummary(member.route, member.owner, member.destination.label, [])
            summaries.setdefault(member.route, summary).subscription_ids.append(member.id)
    return list(summaries.values())


def _get_route_key(target: str, metadata: Json) -> tuple[str, str]:
    """Subscriptions with equal keys share their options. Unlike a route id, it has no scope."""
    destination = parse_destination("", target, metadata)
    return target, destination.get_route_id("") if destination else ""


def _get_options(subscription: Subscription) -> Json:
    return subscription.destination.options if subscription.destination else {}


async def load_by_address(
    tx: Transaction,
    owner: str,
    metadata: Json,
    filters: Filters | None = None,
    limit: int = 2 * limits.MAX_SUBSCRIPTIONS,
) -> list[Subscription]:
    """Return a superset of the subscriptions with the destination `metadata` and `filters`."""
    probe = encode_json({"properties": {"harnessTargetMetadata": metadata, "filters": filters}})
    condition = _HAS_ADDRESS if filters is None else f"{_HAS_ADDRESS} AND {_HAS_FILTERS}"
    stored_rows = await tx.run_query(
        f"SELECT id, data {FROM_OWNED} AND {condition} LIMIT ?3", owner, probe, limit
    )
    return subscriptions.parse_rows(stored_rows)[0]


async def _load_members(
    tx: Transaction, owner: str, triggers: dict[str, Filters], target: str, metadata: Json
) -> list[Subscription]:
    """Return the route's subscriptions, or a sample if the call only adds and changes no option."""
    route_key = _get_route_key(target, metadata)

    def select_members(candidates: Sequence[Subscription]) -> list[Subscription]:
        return [
            candidate
            for candidate in candidates
            if candidate.active
            and _get_route_key(candidate.target, _get_options(candidate)) == route_key
        ]

    if not (candidates := await load_by_address(tx, owner, metadata, limit=1)):
        return []
    for filters in set(triggers.values()):
        candidates += await load_by_address(tx, owner, metadata, filters)
    sample = select_members(candidates)
    is_repeat = set(triggers.items()) <= {(member.trigger, member.filters) for member in sample}
    has_changes = any(not metadata.items() <= _get_options(member).items() for member in sample)
    if sample and not is_repeat and not has_changes:
        return sample
    return select_members(await load_by_address(tx, owner, metadata))


async def _list_first_routes(tx: Transaction, owner: str) -> list[RouteSummary]:
    stored_rows = await tx.run_query(
        f"""SELECT id, data {FROM_OWNED} AND {ROUTE_ADDRESS} IN
        (SELECT DISTINCT {ROUTE_ADDRESS} {FROM_OWNED} ORDER BY 1 LIMIT {MAX_OTHER_ADDRESSES})""",
        owner,
    )
    return summarize_routes(subscriptions.parse_rows(stored_rows)[0])


async def upsert_subscriptions(
    tx: Transaction, owner: str, triggers: dict[str, Filters], target: str, metadata: Json, now: str
) -> SubscribeResult:
    """Insert or update one subscription per trigger. A route has one key and one window."""
    await agents.lock_agent(tx, owner)
    members = await _load_members(tx, owner, triggers, target, metadata)
    result = SubscribeResult({}, None)
    destination = parse_destination("", target, metadata)
    if destination and not members:
        result.other_routes = await _list_first_routes(tx, owner)
    if destination and destination.adapter == "webhook":
        stored_keys = (_get_options(member).get(SIGNING_KEY) for member in members)
        if not (key := next(filter(None, stored_keys), None)):
            result.signing_key = key = _generate_key()
            result.secret = signing.format_secret(key)
        metadata = {**metadata, SIGNING_KEY: key}
    for member in members:
        if not metadata.items() <= _get_options(member).items():
            await subscriptions.update_subscription(tx, member.id, {}, metadata, now)
    ids = {(member.trigger, member.filters): member.id for member in members}
    new_triggers = [pair for pair in triggers.items() if pair not in ids]
    count = await tx.fetch_value(f"SELECT count(*) {FROM_OWNED}", owner)
    if new_triggers and count + len(new_triggers) > limits.MAX_SUBSCRIPTIONS:
        raise Refused(f"{owner} would pass the limit of {limits.MAX_SUBSCRIPTIONS:,} subscriptions")
    if members:
        metadata = _get_options(members[-1]) | metadata
    for trigger, filters in new_triggers:
        ids[trigger, filters] = await _insert_subscription(
            tx, owner, trigger, filters, target, metadata, now
        )
    result.subscription_ids = {
        trigger: ids[trigger, filters] for trigger, filters in triggers.items()
    }
    result.existing = not new_triggers
    return result


async def _insert_subscription(
    tx: Transaction,
    owner: str,
    trigger: str,
    filters: Filters,
    target: str,
    metadata: Json,
    now: str,
) -> str:
    subscription_id = f"WAKE_SUB:{rows.generate_id()}"
    node = rows.build_node(
        subscription_id,
        "WAKE_SUBSCRIPTION",
        owner,
        agentIdentity=owner,
        trigger=trigger,
        filters=filters,
        harnessTarget=target,
        harnessTargetMetadata=metadata,
        createdAt=now,
        updatedAt=now,
        sharedEntity=False,
        status="active",
        **({"tagFormat": names.TAG_FORMAT} if filters.tagged_concepts else {}),
    )
    await rows.ensure_nodes(tx, node)
    await rows.add_edges(tx, [rows.build_edge(owner, "SUBSCRIBES_TO", subscription_id, owner)])
    return subscription_id


async def rotate_keys(
    tx: Transaction,
    owner: str,
    subscription_id: str | None,
    is_allowed: Callable[[Destination], bool],
    overlap_seconds: float,
    now: float,
) -> list[RotatedKey]:
    """Give a new key to each signed webhook of `owner`, or to that of `subscription_id`."""
    await agents.lock_agent(tx, owner)
    if subscription_id is not None:
        subscription_id = (await subscriptions.get_subscription(tx, subscription_id, owner)).id
    members_by_route = defaultdict(list)
    for member in await subscriptions.list_owned(tx, owner):
        if member.destination and member.destination.adapter == "webhook":
            members_by_route[_get_route_key(member.target, _get_options(member))].append(member)
    rotated_keys = []
    for members in members_by_route.values():
        # The daemon signs with the options of the subscription that was updated last.
        latest = max(members, key=lambda member: (member.active, member.updated_at, member.id))
        member_ids, destination = [member.id for member in members], latest.destination
        assert destination
        is_selected = subscription_id is None or subscription_id in member_ids
        if not is_selected or destination.text_format or not is_allowed(destination):
            continue
        key, overlap_end = _generate_key(), now + overlap_seconds
        changes = signing.rotate_key(destination.options, key, overlap_end, now)
        for member_id in member_ids:
            await subscriptions.save_keys(tx, member_id, changes)
        rotated_keys.append(
            RotatedKey(
                id=latest.route,
                agent=owner,
                label=destination.label,
                subscription_ids=member_ids,
                signing_key=key,
                secret=signing.format_secret(key),
                overlap_ends_at=format_iso(overlap_end),
            )
        )
    return rotated_keys


def _generate_key() -> str:
    return os.urandom(32).hex()
