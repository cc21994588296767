"""Deletes from the ledger what is older than `keep_history`."""

from collections.abc import Iterable

from wake_daemon.core.subscriptions import Subscription, SubscriptionIndex
from wake_daemon.store.graph import subscriptions
from wake_daemon.store.ledger import pruning
from wake_daemon.store.stores import Stores

BATCH_DELAY_SECONDS = 0.02  # lets other writers acquire the lock between batches
MAX_INTERVAL_SECONDS = 3600


async def prune_ledger(stores: Stores, served: SubscriptionIndex) -> float:
    """Prune one batch, and return the seconds until the next call."""
    retention_seconds, now = stores.settings.keep_history, stores.clock.get_time()
    if await stores.ledger.run_write(pruning.prune_history, now - retention_seconds):
        return BATCH_DELAY_SECONDS
    unused = await stores.ledger.run_read(pruning.list_candidates)
    _discard_used_keys(unused, served.by_id.values())
    if unused.route_ids or unused.command_names:
        # Only the graph has the subscriptions that are disabled.
        stored, _ = await stores.graph.run_read(subscriptions.load_subscriptions)
        _discard_used_keys(unused, stored)
        await stores.ledger.run_write(
            pruning.prune_unused_rows, unused, now - retention_seconds, now
        )
    return min(retention_seconds / 4, MAX_INTERVAL_SECONDS)


def _discard_used_keys(keys: pruning.RowKeys, stored: Iterable[Subscription]) -> None:
    for subscription in stored:
        keys.route_ids.discard(subscription.route)
        if subscription.destination:
            keys.command_names.discard(subscription.destination.address)
