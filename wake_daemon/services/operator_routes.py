"""The operator's rules for routes. `subscriptions` has those for an agent's own."""

import re
from collections.abc import Sequence

from wake_daemon.core import names, trust
from wake_daemon.core.delivery import Destination
from wake_daemon.core.errors import NotFound, Unauthorized
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, rows, subscriptions
from wake_daemon.store.stores import Stores

MIN_BARE_PREFIX_LENGTH = 4  # so that a mistyped agent name does not select a subscription


async def remove_subscriptions(stores: Stores, selectors: Sequence[str]) -> list[str]:
    """Remove the subscriptions that `selectors` name by id or by agent. Return their ids."""

    async def delete_subscriptions(tx: Transaction) -> list[str]:
        ids = []
        for selector in selectors:
            ids += await _select_subscriptions(tx, selector)
        await subscriptions.remove_subscriptions(tx, ids)
        return list(dict.fromkeys(ids))

    return await stores.graph.run_write(delete_subscriptions)


async def _select_subscriptions(tx: Transaction, value: str) -> list[str]:
    """Return the subscription ids that `value` selects: an agent's, or one by id prefix."""
    if names.strip_type_prefix(value.strip(), "WAKE_SUB:") != value.strip():
        return [await subscriptions.resolve_id(tx, value)]
    try:
        owner = await agents.resolve_agent(tx, value)
    except NotFound:
        if not re.fullmatch(rf"[0-9a-fA-F-]{{{MIN_BARE_PREFIX_LENGTH},}}", value.strip()):
            raise
        return [await subscriptions.resolve_id(tx, value)]
    return [entry["id"] for entry in await subscriptions.list_redacted(tx, owner)]


async def check_alert_route(stores: Stores, agent: str, webhook: str) -> None:
    """An operator's token may neither choose any URL nor divert a working agent's mail."""
    trust.check_destination(Destination("webhook", webhook, {}), stores.settings.allow_webhooks)
    name = names.normalize_address(agent)
    owned = await stores.graph.run_read(subscriptions.list_owned, name)
    if not all(subscription.is_for_person for subscription in owned):
        raise Unauthorized(f"{name} has other routes; name a person's agent, such as @ops")
    if not owned and await stores.graph.run_short_read(rows.has_node, name):
        raise Unauthorized(
            f"{name} exists and has no route, so it may be a worker that polls; pass a new name,"
            " or run `wake-daemon subscribe --alerts`"
        )
