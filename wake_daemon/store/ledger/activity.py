"""What agents are doing and how far their wakes have progressed, for stalls, offers and timers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from wake_daemon.core.agent_state import TEAM
from wake_daemon.core.digest_state import DigestState
from wake_daemon.core.names import format_offer_id
from wake_daemon.core.offers import (
    Delivery,
    DeliveryStage,
    Member,
    Offer,
    Workload,
    get_availability,
)
from wake_daemon.core.routes import OBSERVABLE_TRANSPORTS, Route
from wake_daemon.core.stalls import AgentActivity
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import autostarts, delivery_state, state_rows, streams

_STAGES = {  # by the state of an event's digest
    None: DeliveryStage.QUEUED,
    DigestState.HELD: DeliveryStage.QUEUED,
    DigestState.RETRY_SCHEDULED: DeliveryStage.FAILED,
    DigestState.IN_FLIGHT: DeliveryStage.RUNNING,
    DigestState.ACCEPTED: DeliveryStage.RUNNING,
    DigestState.PROCESSING: DeliveryStage.RUNNING,
    DigestState.SENT: DeliveryStage.SENT,
    DigestState.COMPLETED: DeliveryStage.TURN_ENDED,
    DigestState.INTERRUPTED: DeliveryStage.TURN_ENDED,
}


async def load_activities(
    tx: Transaction, agents: Sequence[str], route_ids: Collection[str]
) -> dict[str, AgentActivity]:
    """Only the routes among `route_ids` still have a subscription."""
    records = await delivery_state.load_agents(tx, agents)
    activities = {name: AgentActivity(record) for name, record in records.items()}
    for route_id, agent, transport, has_work, ended_at in await tx.run_query(
        """SELECT id, agent, transport, pending_count + open_digest_count > 0,
            coalesce((SELECT ended_at FROM digests WHERE id = r.digest_id AND attempt_count > 0),
                last_wake_at, 0)
        FROM routes r WHERE agent IN ?""",
        agents,
    ):
        if route_id in route_ids:
            activity = activities[agent]
            activity.has_pending_wake |= bool(has_work)
            activity.has_observable_turns |= transport in OBSERVABLE_TRANSPORTS
            activity.last_wake_ended_at = max(activity.last_wake_ended_at, ended_at)
    for agent in await autostarts.filter_startable_agents(tx, agents):
        activities[agent].can_autostart = True
    return activities


async def load_members(
    tx: Transaction, workloads: Mapping[str, Workload], route_ids: Collection[str], now: float
) -> dict[str, Member]:
    """Return the agents in `workloads`. `route_ids` are their routes that receive mail."""
    activities = await load_activities(tx, [TEAM, *workloads], route_ids)
    all_routes = await state_rows.load_rows(tx, Route, "id IN ?", list(route_ids))
    stream_agents = await streams.list_open_agents(tx, now)
    is_team_paused, members = activities[TEAM].record.is_paused, {}
    for name, workload in workloads.items():
        activity, routes = activities[name], [each for each in all_routes if each.agent == name]
        availability = get_availability(
            activity, routes, is_team_paused, now, name in stream_agents
        )
        members[name] = Member(name, availability, activity.has_observable_turns, workload)
    return members


async def load_deliveries(
    tx: Transaction, source_ids: Collection[str]
) -> dict[tuple[str, str], list[Delivery]]:
    """Return, by (source id, agent), a delivery for each route that has matched the event.

    `Delivery.since` is the end of the digest, or 0 while it is open.
    """
    deliveries = defaultdict(list)
    for source_id, agent, drop_reason, state, ended_at in await tx.run_query(
        """SELECT e.source_id, r.agent, e.dropped, d.state, d.ended_at
        FROM events e JOIN routes r ON r.id = e.route LEFT JOIN digests d ON d.id = e.digest
        WHERE e.source_id IN ?""",
        list(source_ids),
    ):
        stage = DeliveryStage.UNSENT if drop_reason else _STAGES.get(state, DeliveryStage.UNSENT)
        deliveries[source_id, agent].append(Delivery(stage, ended_at or 0.0))
    return dict(deliveries)


async def load_offer_deliveries(tx: Transaction, offers: Sequence[Offer]) -> dict[Offer, Delivery]:
    """Return the most advanced delivery of each of `offers` that has one."""
    source_ids = {offer: format_offer_id(offer.task_id, offer.number) for offer in offers}
    stored, deliveries = await load_deliveries(tx, source_ids.values()), {}
    for offer, source_id in source_ids.items():
        delivery = max(stored.get((source_id, offer.agent), ()), default=None)
        if delivery and delivery.stage is not DeliveryStage.UNSENT:
            deliveries[offer] = Delivery(delivery.stage, delivery.since or offer.updated_at)
    return deliveries
