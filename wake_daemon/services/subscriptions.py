"""One agent's use cases for subscriptions."""

from collections.abc import Sequence

import msgspec

from wake_daemon.core import limits, names, redaction, times, trust
from wake_daemon.core.argument_types import check_argument_types
from wake_daemon.core.delivery import (
    DAEMON_TARGET,
    TARGETS,
    TEXT_FORMATS,
    TRANSPORT_TRAITS,
    Destination,
    parse_destination,
    validate_url,
)
from wake_daemon.core.errors import NotFound, Refused, build_unknown_name_error, parse_choice
from wake_daemon.core.events import TRIGGERS
from wake_daemon.core.json_models import (
    FiltersJson,
    Json,
    Malformed,
    MetadataJson,
    SubscriptionJson,
)
from wake_daemon.core.subscriptions import NO_FILTERS, Filters, normalize_filter, parse_filters
from wake_daemon.services import resync
from wake_daemon.services.resync import ResyncResult
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, messages, routes, subscriptions
from wake_daemon.store.stores import Stores

# A window of 0 exempts a route from the budgets, so an agent gets this minimum instead.
MIN_AGENT_WINDOW_SECONDS = 0.001
MAX_URL_LENGTH = 8192
DEFAULT_OVERLAP = "24h"
MAX_OVERLAP_SECONDS = 30 * 86400


@check_argument_types
class Subscriptions:
    """Performs every operation as `agent`. Unless `trusted`, destinations are restricted."""

    def __init__(self, stores: Stores, agent: str, *, trusted: bool) -> None:
        self._stores = stores
        self._trusted = trusted
        self.agent = names.normalize_address(agent)

    async def add(
        self,
        metadata: MetadataJson | None = None,
        triggers: Sequence[str] = (),
        filters: FiltersJson | None = None,
        target: str = DAEMON_TARGET,
        *,
        webhook: str | None = None,
        window: times.Duration | None = None,
        for_model: bool | None = None,
        format: str | None = None,
    ) -> routes.SubscribeResult:
        """Subscribe to `triggers`, or to all four. The filters apply to SENT_TO_ME.

        The keyword arguments are those of `Team.subscribe`, and set keys of `metadata`.
        """
        target = parse_choice("target", target, TARGETS)
        if metadata is None and webhook is None and target == DAEMON_TARGET:
            raise Refused("a destination is required: pass webhook, or metadata with an adapter")
        metadata = merge_options(metadata, webhook, window, for_model, format)
        filters_by_trigger, metadata = self.check(metadata, triggers, filters, target)

        async def create_subscriptions(tx: Transaction) -> routes.SubscribeResult:
            owner = await agents.resolve_agent(tx, self.agent)
            await agents.lock_agent(tx, owner)
            triggers = {
                trigger: await _resolve_filters(tx, trigger_filters, owner)
                for trigger, trigger_filters in filters_by_trigger.items()
            }
            limited_metadata = metadata | await self._limit_window(tx, target, metadata)
            result = await routes.upsert_subscriptions(
                tx, owner, triggers, target, limited_metadata, self._stores.format_now()
            )
            # An existing route keeps the options that `metadata` omits.
            merged = await subscriptions.get_metadata(tx, min(result.subscription_ids.values()))
            _check_person_options(parse_destination("", target, merged), merged)
            if merged.get("format"):  # text is not signed
                result.signing_key = result.secret = None
            return result

        return await self._stores.graph.run_write(create_subscriptions)

    def check(
        self,
        metadata: Json,
        triggers: Sequence[str],
        filters: Json | None,
        target: str = DAEMON_TARGET,
    ) -> tuple[dict[str, Filters], Json]:
        """Validate the arguments of `add`. Return the filters by trigger and the metadata."""
        filters_by_trigger = {
            parse_choice("trigger", name, TRIGGERS): NO_FILTERS for name in triggers or TRIGGERS
        }
        if (parsed_filters := self._parse_filters(filters or {})) != NO_FILTERS:
            if "SENT_TO_ME" not in filters_by_trigger:
                raise Refused("filters apply only to the trigger SENT_TO_ME")
            filters_by_trigger["SENT_TO_ME"] = parsed_filters
        return filters_by_trigger, self._validate_metadata(
            target, _normalize_metadata(metadata, {})
        )

    def _parse_filters(self, filters: Json) -> Filters:
        return parse_filters(filters, neo_format=bool(self._stores.settings.neo))

    def _validate_metadata(self, target: str, metadata: Json) -> Json:
        """Return `metadata` as it is stored, with `host` added for a local route in a cluster."""
        limits.validate_document("metadata", metadata)
        try:
            destination = parse_destination("", parse_choice("target", target, TARGETS), metadata)
        except Malformed as error:
            raise Refused(f"invalid metadata: {error}") from None
        if metadata.get("forModel") and not (
            destination and destination.adapter in ("webhook", "command")
        ):
            raise Refused("forModel applies only to a webhook or a command")
        _check_person_options(destination, metadata)
        if destination is None:
            if metadata.keys() - {"appName", "coalesceWindow"} and not self._trusted:
                raise Refused(f"the target {target} takes no destination")
            return metadata
        if destination.adapter not in TRANSPORT_TRAITS:
            unknown_name = build_unknown_name_error(
                "adapter", destination.adapter, TRANSPORT_TRAITS
            )
            raise Refused(str(unknown_name))
        if destination.adapter in ("webhook", "webhookUrl"):
            validate_url(destination.address)
        if not self._trusted:
            trust.check_destination(destination, self._stores.settings.allow_webhooks)
        host = self._stores.settings.hostname
        if host and TRANSPORT_TRAITS[destination.adapter].is_local:
            return {"host": host, **metadata}
        return metadata

    async def _limit_window(self, tx: Transaction, target: str, metadata: Json) -> Json:
        """Return the metadata override that keeps an untrusted caller within the budgets."""
        window = metadata.get("coalesceWindow")
        if self._trusted or window is None or window >= MIN_AGENT_WINDOW_SECONDS:
            return {}
        existing = await routes.load_by_address(tx, self.agent, metadata, limit=1)
        if existing and existing[0].window == 0:
            existing = await routes.load_by_address(tx, self.agent, metadata)
        route_windows = {
            subscription.window
            for subscription in existing
            if subscription.active
            and (requested := parse_destination(subscription.id, target, metadata))
            and requested.get_route_id(self.agent) == subscription.route
        }
        is_exempt = route_windows == {0}  # by the operator's earlier decision
        return {"coalesceWindow": 0 if is_exempt else MIN_AGENT_WINDOW_SECONDS}

    async def update(
        self,
        subscription: str,
        *,
        filters: FiltersJson | None = None,
        target: str | None = None,
        metadata: MetadataJson | None = None,
        webhook: str | None = None,
        window: times.Duration | None = None,
        for_model: bool | None = None,
        format: str | None = None,
    ) -> SubscriptionJson:
        """Replace the filters or the target, and merge the metadata and the options of `add`."""
        metadata = merge_options(metadata, webhook, window, for_model, format)
        target = target and parse_choice("target", target, TARGETS)

        async def update_subscription(tx: Transaction) -> Json:
            current = await subscriptions.get_subscription(tx, subscription, self.agent)
            properties: Json = {}
            if filters is not None:
                properties["filters"] = await _resolve_filters(
                    tx, self._parse_filters(filters), self.agent
                )
                if properties["filters"].tagged_concepts:
                    properties["tagFormat"] = names.TAG_FORMAT
            metadata_changes: Json = {}
            if metadata or target not in (None, current.target):
                properties["harnessTarget"] = new_target = target or current.target
                stored_metadata = await subscriptions.get_metadata(tx, current.id)
                metadata_changes = _normalize_metadata(metadata, stored_metadata)
                stored_metadata = redaction.remove_keys(stored_metadata)
                self._validate_metadata(new_target, stored_metadata | metadata_changes)
                metadata_changes |= await self._limit_window(
                    tx, new_target, stored_metadata | metadata_changes
                )
            return await subscriptions.update_subscription(
                tx, current.id, properties, metadata_changes, self._stores.format_now()
            )

        return await self._stores.graph.run_write(update_subscription)

    async def rotate_key(
        self, *, overlap: times.Duration = DEFAULT_OVERLAP, subscription: str | None = None
    ) -> list[routes.RotatedKey]:
        """Give a new key to each signed webhook, or only to that of `subscription`.

        Wakes are also signed with the old key for the duration `overlap`.
        """
        seconds = times.parse_duration("overlap", overlap)
        limits.validate_range("overlap in seconds", seconds, 0, MAX_OVERLAP_SECONDS)
        allowed_urls = self._stores.settings.allow_webhooks

        def is_allowed(destination: Destination) -> bool:
            return self._trusted or trust.is_url_allowed(destination.address, allowed_urls)

        async def rotate_keys(tx: Transaction) -> list[routes.RotatedKey]:
            owner, now = await agents.resolve_agent(tx, self.agent), self._stores.clock.get_time()
            return await routes.rotate_keys(tx, owner, subscription, is_allowed, seconds, now)

        if rotated_keys := await self._stores.graph.run_write(rotate_keys):
            return rotated_keys
        selector = self.agent if subscription is None else f"the subscription {subscription}"
        restriction = "" if self._trusted else " whose URL is in the allow_webhooks setting"
        raise NotFound(f"{selector} has no signed webhook{restriction}, so it has no key to rotate")

    async def remove(self, subscription: str) -> None:
        async def delete_subscription(tx: Transaction) -> None:
            current = await subscriptions.get_subscription(tx, subscription, self.agent)
            await subscriptions.remove_subscriptions(tx, [current.id])

        await self._stores.graph.run_write(delete_subscription)

    async def stored(self) -> list[SubscriptionJson]:
        """Return each subscription as `{id, ...properties}`, without its secrets."""
        return await self._stores.graph.run_read(subscriptions.list_redacted, self.agent)

    async def resync(
        self, subscription: str, since: int = 0, most: int = resync.MAX_EVENTS
    ) -> ResyncResult:
        return await resync.resync_subscription(self._stores, subscription, since, self.agent, most)


def merge_options(
    metadata: Json | None,
    webhook: str | None,
    window: times.Duration | None,
    for_model: bool | None,
    format: str | None,
) -> Json:
    """Return `metadata` with each option that is not None."""
    metadata = {} if metadata is None else metadata
    options: Json = {}
    if webhook is not None:
        url = limits.validate_text("URL", webhook, MAX_URL_LENGTH).strip()
        options |= {"adapter": "webhook", "url": url}
    if window is not None:
        options["coalesceWindow"] = None if window == "default" else window
    if for_model is not None:
        options["forModel"] = for_model
    if format is not None:
        options["format"] = format
    for key, value in options.items():
        if metadata.get(key, value) != value:
            raise Refused(f"metadata.{key} contradicts another argument; pass only one of them")
    return metadata | options


def _normalize_metadata(metadata: Json, stored_metadata: Json) -> Json:
    """Return a caller's `metadata` with its values converted and without redacted URLs."""
    limits.validate_document("metadata", metadata)
    metadata = redaction.drop_redacted_urls(metadata, stored_metadata)
    if (window := metadata.get("coalesceWindow")) is not None:
        seconds = times.parse_duration("the window", window)
        limits.validate_range("the window in seconds", seconds, 0, limits.MAX_WINDOW_SECONDS)
        if isinstance(window, str):
            metadata["coalesceWindow"] = seconds
    for key in ("forModel", "alerts"):
        if (value := metadata.get(key)) is not None:
            try:
                metadata[key] = msgspec.convert(value, bool, strict=False)
            except (msgspec.ValidationError, UnicodeEncodeError):
                raise Refused(f"{key} must be true or false, got {value!r:.64}") from None
    if (name := metadata.get("format")) is not None:
        name = parse_choice("format", str(name), (*TEXT_FORMATS, "json"))
        metadata["format"] = None if name == "json" else name
    return metadata


def _check_person_options(destination: Destination | None, metadata: Json) -> None:
    """Refuse `format` and `alerts` on a route that no person reads."""
    if metadata.get("format") and not (destination and destination.text_format):
        raise Refused("format applies only to a webhook")
    if metadata.get("format") and metadata.get("forModel"):
        raise Refused("a route takes a text format or forModel, not both; reset one of them")
    if metadata.get("alerts") and (
        not destination
        or destination.is_for_model
        or destination.adapter not in ("webhook", "command", "stdout")
    ):
        raise Refused(
            "alerts applies only to a webhook, a command or stdout, without forModel;"
            " to send alerts to a model, name its agent in the alert_agent setting"
        )


async def _resolve_filters(tx: Transaction, filters: Filters, owner: str) -> Filters:
    """Refuse a sender that no message can have, and expand message id prefixes."""
    for sender in filters.sender_filter or ():
        if sender != names.SYSTEM:
            await agents.resolve_agent(tx, sender)
    parent_ids = {
        await messages.resolve_message_id(tx, parent_id, owner)
        for parent_id in filters.in_reply_to_filter or ()
    }
    return msgspec.structs.replace(filters, in_reply_to_filter=normalize_filter(parent_ids))
