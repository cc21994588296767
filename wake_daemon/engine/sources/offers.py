"""Offers each Submitted Task of a role to one member at a time.

An offer is written to the graph, and reaches its member as mail through the log source.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wake_daemon.core.events import MAIL, TRIGGERS
from wake_daemon.core.log_position import LogChange, LogPosition, detect_log_change
from wake_daemon.core.offers import (
    Candidate,
    Delivery,
    DeliveryStage,
    Offer,
    OfferChange,
    OfferOutcome,
    Workload,
    count_free_slots,
    evaluate_offer,
    plan_offers,
)
from wake_daemon.core.times import get_aligned_delay
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.engine.sources.base import EventSource
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import log, offers, queues, roles
from wake_daemon.store.ledger import activity

DEBOUNCE_SECONDS = 0.02
INTERVAL_SECONDS = 1.0  # while a role has a Submitted Task
IDLE_INTERVAL_SECONDS = 60.0
MAX_CHECKED_LOG_ROWS = 10_000


class _Pools(NamedTuple):
    members_by_role: dict[str, list[str]]  # of the roles that have a Submitted Task
    open_offers: list[Offer]
    workloads: dict[str, Workload]  # of those members, and of the agents with an open offer


class _CandidateLoader:
    """Skips the searches that found nothing, until a Task enters a queue.

    Otherwise each step would read all the Tasks that a member has declined.
    """

    def __init__(self) -> None:
        self._empty_searches: set[queues.QueueSearch] = set()
        self._position = LogPosition()  # at which they were empty

    async def load_candidates(
        self, tx: Transaction, searches: Sequence[queues.QueueSearch], limit: int
    ) -> list[Candidate]:
        summary = await log.summarize_log(tx, self._position.log_id)
        if self._empty_searches and (
            detect_log_change(self._position, summary)[0] is not LogChange.INTACT
            or summary.head - self._position.log_id > MAX_CHECKED_LOG_ROWS
            or await queues.has_queue_changes(tx, self._position.log_id)
        ):
            self._empty_searches.clear()
        pending = [search for search in searches if search not in self._empty_searches]
        candidates = await queues.load_candidates(tx, pending, limit)
        matched_members = {name for candidate in candidates for name in candidate.members}
        self._empty_searches = {each for each in searches if each.member not in matched_members}
        self._position = LogPosition(summary.head, summary.head_fingerprint)
        return candidates


class OfferSource(EventSource):
    name = "offers"

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._started_at = self.stores.clock.get_time()
        self._is_step_scheduled = False
        self._candidate_loader = _CandidateLoader()
        dispatcher.attempts.observers.append(lambda *_: self.schedule_step())

    def schedule_step(self) -> None:
        """Start a step shortly, so that a burst of commits causes one."""

        def start_step() -> None:
            self._is_step_scheduled = False
            self.notifier.notify_waiter()

        if not self._is_step_scheduled:
            self._is_step_scheduled = True
            asyncio.get_running_loop().call_later(DEBOUNCE_SECONDS, start_step)

    async def run_step(self) -> float:
        if not await self.stores.graph.run_short_read(queues.has_pool_work):
            return IDLE_INTERVAL_SECONDS
        # Until the log has been read, the members' routes and wakes are not known.
        is_ready = self.dispatcher.read_progress.is_complete and not self.dispatcher.is_suspended
        if is_ready and (changes := await self._plan_changes()):
            now = self.stores.clock.get_time()
            if await self.stores.graph.run_write(_apply_changes, changes, now):
                return 0
        return get_aligned_delay(self.stores.clock.get_time(), INTERVAL_SECONDS)

    async def _plan_changes(self) -> list[OfferChange]:
        graph, ledger, now = self.stores.graph, self.stores.ledger, self.stores.clock.get_time()
        # Before the workloads, or a member that claims another Task and then ends its turn would
        # appear to have declined.
        deliveries = await ledger.run_short_read(
            activity.load_offer_deliveries, await graph.run_short_read(offers.list_open_offers)
        )
        pools = await graph.run_read(_load_pools)
        route_ids = {
            subscription.route
            for name in pools.workloads
            for subscription in self.subscriptions.by_owner.get(name, ())
            if TRIGGERS[subscription.trigger] == MAIL
        }
        members = await ledger.run_short_read(
            activity.load_members, pools.workloads, route_ids, now
        )
        outcomes = {}
        for offer in pools.open_offers:
            # The previous daemon may have stopped before it read this offer from the log.
            unsent = Delivery(DeliveryStage.UNSENT, max(offer.updated_at, self._started_at))
            if outcome := evaluate_offer(
                offer, deliveries.get(offer, unsent), members[offer.agent], now
            ):
                outcomes[offer.task_id] = outcome
        if not all(outcome.needs_successor for outcome in outcomes.values()):
            return await graph.run_read(_list_endings, pools.open_offers, outcomes)
        free_slots = count_free_slots(members, pools.open_offers)
        if not free_slots:
            return []
        searches = await graph.run_short_read(
            queues.list_searches,
            pools.members_by_role,
            [members[name] for name in free_slots],
            pools.open_offers,
            outcomes,
        )
        candidates = await graph.run_read(
            self._candidate_loader.load_candidates, searches, sum(free_slots.values())
        )
        return plan_offers(candidates, members, pools.open_offers, outcomes)


async def _load_pools(tx: Transaction) -> _Pools:
    members_by_role = {
        role: members
        for role, members in (await roles.load_roles(tx)).items()
        if await queues.count_submitted(tx, role, limit=1)
    }
    open_offers = await offers.list_open_offers(tx)
    agents = {offer.agent for offer in open_offers}.union(*members_by_role.values())
    return _Pools(members_by_role, open_offers, await queues.load_workloads(tx, agents))


async def _list_endings(
    tx: Transaction, open_offers: Sequence[Offer], outcomes: Mapping[str, OfferOutcome]
) -> list[OfferChange]:
    """Return a change for each of `open_offers` that ends whether or not it has a successor."""
    stored = await offers.load_offers(tx, outcomes)
    return [
        OfferChange(offer.task_id, stored[offer.task_id], outcome.state, None)
        for offer in open_offers
        if (outcome := outcomes.get(offer.task_id))
        and not outcome.needs_successor
        and stored[offer.task_id].get(offer.agent) == offer
    ]


async def _apply_changes(tx: Transaction, changes: Sequence[OfferChange], now: float) -> int:
    """Return how many of `changes` applied."""
    await offers.lock_tasks(tx, [change.task_id for change in changes])
    return sum([await offers.apply_change(tx, change, now) for change in changes])
