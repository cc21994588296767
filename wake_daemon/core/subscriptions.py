"""Subscriptions, their filters, and an index of them by owner and by route."""

from bisect import insort
from collections.abc import Iterable
from typing import Any

import msgspec

from wake_daemon.core import limits, names
from wake_daemon.core.delivery import Destination, parse_destination
from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.events import TRIGGERS
from wake_daemon.core.json_models import Json, JsonModel, Malformed, Node, decode_json
from wake_daemon.core.mail import PRIORITIES

FILTERS = ("priority", "senderFilter", "inReplyToFilter", "taggedConcepts")


class Filters(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    priority: str | None = None
    sender_filter: tuple[str, ...] | None = None
    in_reply_to_filter: tuple[str, ...] | None = None
    tagged_concepts: tuple[str, ...] | None = None

    def find_failed_filter(self, payload: Json, has_neo_tags: bool = False) -> str | None:
        """Return the name of the first filter that rejects the mail event's `payload`, or None."""
        if self.priority and self.priority != payload["priority"]:
            return "priority"
        if self.sender_filter and payload["from"] not in self.sender_filter:
            return "senderFilter"
        if self.in_reply_to_filter and payload["isReplyTo"] not in self.in_reply_to_filter:
            return "inReplyToFilter"
        if self.tagged_concepts:
            tags = payload["taggedConcepts"]
            if has_neo_tags:
                tags = [*tags, *map(names.convert_to_neo_tag, tags)]
            if set(self.tagged_concepts).isdisjoint(tags):
                return "taggedConcepts"
        return None


NO_FILTERS = Filters()


def parse_filters(raw_filters: Json, neo_format: bool = False) -> Filters:
    """Validate `raw_filters`, and normalize their values to the form that messages store."""
    normalized = {parse_choice("filter", key, FILTERS): value for key, value in raw_filters.items()}
    if len(normalized) < len(raw_filters):
        raise Refused(f"each filter may be given once, got {', '.join(raw_filters)}")
    for key, value in normalized.items():  # before the conversion, which copies each list
        if isinstance(value, list) and len(value) > limits.MAX_LIST_ITEMS:
            raise Refused(
                f"the filter {key} has {len(value):,} entries; the limit is {limits.MAX_LIST_ITEMS}"
            )
    try:
        filters = msgspec.convert(normalized, Filters)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise Refused(f"invalid filters: {error}") from None
    senders = limits.validate_names("sender", filters.sender_filter or ())
    parent_ids = limits.validate_names("message id", filters.in_reply_to_filter or ())
    tags = names.normalize_tags(filters.tagged_concepts or (), neo_format)
    if filters.tagged_concepts and not tags:  # all are blank; an empty filter would match all mail
        raise Refused(
            "a tag needs at least one letter or digit; taggedConcepts has only blank tags"
        )
    priority = parse_choice("priority", filters.priority, PRIORITIES) if filters.priority else None
    return Filters(
        priority=priority,
        sender_filter=normalize_filter(map(names.normalize_address, senders)),
        in_reply_to_filter=normalize_filter(map(names.normalize_message_id, parent_ids)),
        tagged_concepts=normalize_filter(tags),
    )


def normalize_filter(values: Iterable[str]) -> tuple[str, ...] | None:
    """Return the stored form of a filter's `values`, in which equal filters compare equal."""
    return tuple(sorted(set(values))) or None


class Subscription(msgspec.Struct, gc=False):
    id: str
    owner: str
    trigger: str
    filters: Filters
    target: str
    destination: Destination | None
    route: str  # empty without a destination
    window: float | None
    created_at: str
    updated_at: str
    active: bool
    since: int = 0  # the log id at which it was created
    has_neo_tags: bool = False  # its tag filter was stored in Neo's format

    @property
    def is_routed(self) -> bool:
        """Whether it is active, and has a destination that the daemon can deliver to."""
        return self.active and self.destination is not None

    @property
    def is_for_model(self) -> bool:
        return self.destination is not None and self.destination.is_for_model

    @property
    def is_for_person(self) -> bool:
        destination = self.destination
        return bool(destination and (destination.text_format or destination.receives_alerts))


class _StoredSubscription(JsonModel):
    agent_identity: str
    trigger: str
    harness_target: str
    filters: Filters | None = None
    harness_target_metadata: Json | None = None
    status: str | None = None
    created_at: str | None = None
    updated_at: str | None = None
    tag_format: Any = None


_NODE_DECODER = msgspec.json.Decoder(Node[_StoredSubscription])


def parse_subscription(subscription_id: str, data: str) -> Subscription:
    stored = decode_json(data, _NODE_DECODER).properties
    if stored.trigger not in TRIGGERS:
        raise Malformed(f"unknown trigger {stored.trigger[:40]!r}")
    metadata = stored.harness_target_metadata or {}
    window = metadata.get("coalesceWindow")
    if not isinstance(window, int | float | None):
        raise Malformed(f"coalesceWindow is not a number: {window!r:.40}")
    destination = parse_destination(subscription_id, stored.harness_target, metadata)
    filters = stored.filters or NO_FILTERS
    if filters.in_reply_to_filter:  # stored ids may lack the prefix
        parent_ids = tuple(
            parent_id if ":" in parent_id else names.MESSAGE_PREFIX + parent_id
            for parent_id in filters.in_reply_to_filter
        )
        filters = msgspec.structs.replace(filters, in_reply_to_filter=parent_ids)
    return Subscription(
        id=subscription_id,
        owner=stored.agent_identity,
        trigger=stored.trigger,
        filters=filters,
        target=stored.harness_target,
        destination=destination,
        route=destination.get_route_id(stored.agent_identity) if destination else "",
        window=None if window is None else float(min(max(window, 0), limits.MAX_WINDOW_SECONDS)),
        created_at=stored.created_at or "",
        updated_at=stored.updated_at or stored.created_at or "",
        active=stored.status in (None, "active"),
        has_neo_tags=stored.tag_format is None,
    )


class SubscriptionIndex:
    """Subscriptions by id, owner and route, so that matching a log row needs no scan."""

    def __init__(self, subscriptions: Iterable[Subscription] = ()) -> None:
        self.by_id: dict[str, Subscription] = {}
        self.by_owner: dict[str, list[Subscription]] = {}
        self.by_route: dict[str, list[Subscription]] = {}  # in ascending order of `updated_at`
        self.model_ids: set[str] = set()  # of those on model routes
        self.alert_ids: set[str] = set()  # of those on routes that receive the team's alerts
        for subscription in subscriptions:
            self.add(subscription)

    def add(self, subscription: Subscription) -> None:
        self.by_id[subscription.id] = subscription
        if subscription.is_for_model:
            self.model_ids.add(subscription.id)
        if subscription.destination and subscription.destination.receives_alerts:
            self.alert_ids.add(subscription.id)
        self.by_owner.setdefault(subscription.owner, []).append(subscription)
        insort(
            self.by_route.setdefault(subscription.route, []),
            subscription,
            key=lambda member: (member.updated_at, member.id),
        )

    def discard(self, subscription_id: str) -> None:
        self.model_ids.discard(subscription_id)
        self.alert_ids.discard(subscription_id)
        if removed := self.by_id.pop(subscription_id, None):
            for index, key in ((self.by_owner, removed.owner), (self.by_route, removed.route)):
                index[key].remove(removed)
                if not index[key]:
                    del index[key]
