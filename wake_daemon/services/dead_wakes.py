"""Retries dead wakes. A wake whose route was unsubscribed goes to the agent's present route."""

from collections.abc import Sequence

from wake_daemon.core.delivery import QueuedEvent
from wake_daemon.core.digest_inputs import RetryRequested
from wake_daemon.core.errors import Refused
from wake_daemon.core.stale_events import is_unsubscribed
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import subscriptions
from wake_daemon.store.ledger import dead_letters, digest_events
from wake_daemon.store.stores import Stores


async def retry_dead_wakes(stores: Stores, ids: Sequence[str] | None) -> list[str]:
    """Return the retried eventIds. A wake that no subscription matches stays dead.

    Such a wake is refused if `ids` names it, and skipped if `ids` is None.
    """
    dead_wakes = await stores.ledger.run_read(dead_letters.select_dead_wakes, ids)
    subscriptions_by_agent = {
        agent: await stores.graph.run_read(subscriptions.list_owned, agent)
        for agent in sorted({wake.agent for wake in dead_wakes})
    }

    async def retry_wakes(tx: Transaction) -> list[str]:
        routable = []
        for wake in dead_wakes:
            events = await dead_letters.load_events(tx, wake.id, wake.event_count)
            routed = [each for each in subscriptions_by_agent[wake.agent] if each.is_routed]
            if subscription_ids := _choose_subscriptions(events, wake.route_id, routed):
                await digest_events.set_subscriptions(tx, subscription_ids)
                routable.append(wake)
            elif ids is not None:
                raise Refused(
                    f"{wake.agent} has no subscription that matches the wake {wake.id}, so it"
                    f" stays dead; subscribe {wake.agent} and retry it, or dismiss it"
                )
        now = stores.clock.get_time()
        return await dead_letters.apply_request(tx, routable, RetryRequested(), now)

    return await stores.ledger.run_write(retry_wakes)


def _choose_subscriptions(
    events: Sequence[QueuedEvent], route_id: str, routed: Sequence[Subscription]
) -> dict[int, str]:
    """Return a subscription id by event id. The attempt forwards an event to that one's route."""
    subscription_ids = {}
    for queued in events:
        if matching := [each for each in routed if not is_unsubscribed(queued.event, [each])]:
            subscription_ids[queued.id] = max(
                matching,
                key=lambda each: (
                    each.route == route_id,
                    each.id == queued.subscription_id,
                    each.updated_at,
                ),
            ).id
    return subscription_ids
