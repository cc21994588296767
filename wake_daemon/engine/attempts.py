"""Runs attempts: the check for stale events, then the transport.

Only recent attempts occupy a slot, so receivers that hang cannot use the slots up. Failing
routes have slots of their own, so that retries never delay a first attempt.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from wake_daemon.config import loader
from wake_daemon.core.delivery import (
    Outcome,
    OutcomeKind,
    QueuedEvent,
    Wake,
    WakeContent,
)
from wake_daemon.core.digest_inputs import AttemptEnded, EventsRemoved
from wake_daemon.core.errors import Unavailable
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.core.reasons import HoldKind, Reason, ReasonCode
from wake_daemon.core.routes import Route
from wake_daemon.core.stale_events import (
    count_saved_turns,
    get_attempted_ids,
    has_unsubscribed_move,
    is_unsubscribed,
    select_events_to_remove,
)
from wake_daemon.engine import excerpts, model_events
from wake_daemon.engine.event_types import ClaimedEvent, EventTypes
from wake_daemon.engine.live_subscriptions import LiveSubscriptions
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import (
    checkpoints,
    delivery_state,
    digest_events,
    event_queue,
    read_marks,
)
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport

log = structlog.get_logger()
SLOT_HOLD_SECONDS = 0.25
SLOT_COUNTS = {False: 128, True: 16}  # by `Route.is_failing`
MAX_IN_FLIGHT = 2_048
MAX_FAILING_IN_FLIGHT = 256
MAX_EVENTS_IN_FLIGHT = 20_000
INTERRUPTED = Outcome(OutcomeKind.UNKNOWN, "the daemon stopped during the attempt", retry_after=0)
NOT_STARTED = Outcome(OutcomeKind.HELD, "the daemon stopped before the attempt", retry_after=0.001)
DISABLED_ROUTE_REMOVED = Outcome(OutcomeKind.REFUSED, "its route was disabled, then unsubscribed")


class _Attempt(NamedTuple):
    claim: delivery_state.Claim
    task: asyncio.Task[None]
    started_at: float  # monotonic


class AttemptResult(NamedTuple):
    route: Route  # as claimed
    outcome: Outcome
    duration_seconds: float
    ended_at: float


class AttemptRunner:
    def __init__(
        self,
        stores: Stores,
        subscriptions: LiveSubscriptions,
        transport: Transport,
        event_types: EventTypes,
    ) -> None:
        self._stores, self._subscriptions = stores, subscriptions
        self._transport, self._event_types = transport, event_types
        self._in_flight: dict[tuple[str, str | None], _Attempt] = {}  # oldest first
        self._stale_check: asyncio.Task[dict[int, Reason]] | None = None
        self.results: list[AttemptResult] = []  # for the dispatcher to save
        self._store_flags = loader.format_store_flags(stores.settings)
        self.fatal_error: Exception | None = None
        self.on_finished: Callable[[], None] = lambda: None
        self.observers: list[Callable[[Wake, Outcome], None]] = []
        self.draw_jitter: Callable[[], float] = random.random

    @property
    def is_congested(self) -> bool:
        return (
            sum(each.claim.digest.size for each in self._in_flight.values()) > MAX_EVENTS_IN_FLIGHT
        )

    def get_free_slots(self) -> dict[bool, int]:
        """Return how many attempts may start now, by `Route.is_failing`."""
        slots, now = dict(SLOT_COUNTS), self._stores.clock.get_monotonic_time()
        newest_first = reversed(self._in_flight.values())
        for attempt in takewhile(
            lambda each: now - each.started_at < SLOT_HOLD_SECONDS, newest_first
        ):
            slots[attempt.claim.route.is_failing] -= 1
        failing = [each for each in self._in_flight.values() if each.claim.route.is_failing]
        failing_limit = 0 if self.is_congested else MAX_FAILING_IN_FLIGHT - len(failing)
        return {
            False: min(slots[False], MAX_IN_FLIGHT - len(self._in_flight)),
            True: min(slots[True], failing_limit),
        }

    def list_held_claims(self) -> set[tuple[str, str | None]]:
        """Return (route id, claim token) for each attempt that is running or not yet saved."""
        return self._in_flight.keys() | {
            (result.route.id, result.route.claim_token) for result in self.results
        }

    def build_update(self, result: AttemptResult) -> delivery_state.DigestUpdate:
        route, retry_for = result.route, self._stores.settings.retry_for
        ended = AttemptEnded(result.outcome, route.traits, retry_for, self.draw_jitter())
        return delivery_state.DigestUpdate.for_claim(route, ended, result.ended_at)

    async def start_attempts(self, claims: Sequence[delivery_state.Claim]) -> None:
        """Start one attempt for each claim. They share one check for stale events."""
        previous_check = self._stale_check
        self._stale_check = asyncio.create_task(self._check_claims(claims))
        started_at = self._stores.clock.get_monotonic_time()
        for claim in claims:
            task = asyncio.create_task(self._run_attempt(claim, self._stale_check, started_at))
            self._in_flight[claim.route.id, claim.route.claim_token] = _Attempt(
                claim, task, started_at
            )
        if previous_check and not previous_check.done():  # limits the claims that wait for it
            await asyncio.wait([previous_check])

    async def wait_for_attempts(self, timeout: float | None = None) -> None:
        """Wait for the attempts in flight, and cancel those that run longer than `timeout`."""
        if tasks := [attempt.task for attempt in self._in_flight.values()]:
            _, unfinished = await asyncio.wait(tasks, timeout=timeout)
            for task in unfinished:
                task.cancel()
            await asyncio.wait(tasks)

    async def _check_claims(self, claims: Sequence[delivery_state.Claim]) -> dict[int, Reason]:
        """Mail counts as read once its mark is in the outbox, which is read before the graph."""
        exclusive = [claim for claim in claims if claim.route.is_exclusive]
        marks: set[read_marks.ReadMark] = set()
        if agents := [claim.route.agent for claim in exclusive]:
            marks = await self._stores.ledger.run_short_read(read_marks.find_marks, agents)
        marked = {
            queued.id: Reason(ReasonCode.ALREADY_READ)
            for route, digest, content in exclusive
            for queued in content.events
            if (route.agent, queued.event.source_id) in marks and not digest.may_have_failed_turn
        }
        return marked | await self._subscriptions.run_exclusive_read(
            self._stores.graph, lambda tx: self._find_stale_events(tx, claims)
        )

    async def _find_stale_events(
        self, tx: Transaction, claims: Sequence[delivery_state.Claim]
    ) -> dict[int, Reason]:
        await self._subscriptions.refresh_index(tx)
        claimed_events, reasons = [], {}
        for route, digest, content in claims:
            subscriptions = self._subscriptions.by_route.get(route.id, ())
            for queued in content.events:
                claimed_events.append(
                    ClaimedEvent(
                        queued.id, queued.event, route.id, route.agent, digest.may_have_failed_turn
                    )
                )
                if is_unsubscribed(queued.event, subscriptions):
                    reasons[queued.id] = Reason(ReasonCode.UNSUBSCRIBED)
        return reasons | await self._event_types.find_stale_events(tx, self._stores, claimed_events)

    async def _run_attempt(
        self,
        claim: delivery_state.Claim,
        stale_check: Awaitable[Mapping[int, Reason]],
        started_at: float,
    ) -> None:
        outcome: Outcome | None = NOT_STARTED
        try:
            stale = await stale_check
            if self._is_disabled_route_removed(claim, stale):
                outcome = DISABLED_ROUTE_REMOVED
                return
            events = await self._remove_stale_events(claim, stale)
            if events and claim.route.is_for_model and await self._defer_events(claim, events):
                events = []
            content = None
            if events and claim.route.is_for_model:
                content = await self._stores.graph.run_read(
                    model_events.load_content, claim.route.agent, events
                )
            elif events and claim.route.has_text_format:
                content = await self._stores.graph.run_read(excerpts.load_excerpts, events)
            outcome = INTERRUPTED
            outcome = await self._deliver_events(claim, events, content) if events else None
        except Unavailable as error:
            outcome = Outcome(OutcomeKind.HELD, str(error))
        except Exception as error:
            self.fatal_error = error
        finally:
            del self._in_flight[claim.route.id, claim.route.claim_token]
            if outcome:
                clock = self._stores.clock
                duration = clock.get_monotonic_time() - started_at
                self.results.append(AttemptResult(claim.route, outcome, duration, clock.get_time()))
            self.on_finished()

    def _is_disabled_route_removed(
        self, claim: delivery_state.Claim, stale: Mapping[int, Reason]
    ) -> bool:
        """Such a route is usually being replaced, so its moves are kept for `dead retry`."""
        if claim.route.hold is not HoldKind.DISABLED:
            return False
        by_id = self._subscriptions.by_id  # an event whose subscription exists is forwarded
        orphans = [each for each in claim.content.events if each.subscription_id not in by_id]
        return has_unsubscribed_move(orphans, stale)

    async def _remove_stale_events(
        self, claim: delivery_state.Claim, stale: Mapping[int, Reason]
    ) -> list[QueuedEvent]:
        """Return the events that remain. With none, the attempt has ended."""
        route, digest, content = claim
        removed = select_events_to_remove(content.events, stale, digest, content.added_count)
        if not removed:
            return content.events
        forwarded = {
            queued.id: event_queue.QueueEntry(subscription, queued.event)
            for queued in content.events
            if queued.id in removed
            and stale[queued.id].code is ReasonCode.UNSUBSCRIBED
            and (subscription := self._subscriptions.by_id.get(queued.subscription_id))
            and not is_unsubscribed(queued.event, [subscription])
        }
        # An event that cannot have arrived leaves no key, so it can follow its subscription back.
        deleted_ids = {key for key in forwarded if removed[key].code is ReasonCode.UNSUBSCRIBED}
        dropped = {key: reason for key, reason in removed.items() if key not in deleted_ids}
        reason = next(iter(dropped.values()), Reason(ReasonCode.FORWARDED))

        async def remove_events(tx: Transaction) -> bool:
            now = self._stores.clock.get_time()
            if forwarded:
                await checkpoints.get_cursor(tx, lock=True)
            saved_turn_count = count_saved_turns(dropped.values(), digest)
            update = delivery_state.DigestUpdate.for_claim(
                route, EventsRemoved(len(removed), len(dropped), reason, saved_turn_count), now
            )
            # The turn of an earlier attempt's handover may have started since the claim.
            if is_in_flight := await delivery_state.is_attempt_in_flight(tx, route):
                await delivery_state.update_digests(tx, [update])
                attempted_ids = get_attempted_ids(content.events, digest, content.added_count)
                await digest_events.drop_events(tx, dropped, attempted_ids, now)
                await digest_events.delete_events(tx, deleted_ids)
            if is_in_flight and forwarded:
                moved = [entry.subscription for entry in forwarded.values()]
                await event_queue.invalidate_admissions(tx, [each.id for each in moved], route.id)
                await event_queue.add_routes(tx, moved)
                await event_queue.enqueue_entries(tx, list(forwarded.values()), now)
            return is_in_flight

        if not await self._stores.ledger.run_write(remove_events):
            return []
        return [queued for queued in content.events if queued.id not in removed]

    async def _defer_events(self, claim: delivery_state.Claim, events: list[QueuedEvent]) -> bool:
        """If none of `events` is worth a turn by itself, defer them, which ends the attempt."""
        route, digest, _ = claim
        # Events that were announced keep their eventId. Those that did not fit this digest may
        # be what released the deferred ones.
        if digest.is_outstanding or digest.repeat_count or route.pending_count:
            return False
        if not await self._stores.graph.run_short_read(
            model_events.are_all_deferrable, route.agent, [queued.event for queued in events]
        ):
            return False

        async def defer_events(tx: Transaction) -> bool:
            subscriptions = self._subscriptions.by_route.get(route.id, ())
            if any(is_unsubscribed(queued.event, subscriptions) for queued in events):
                return False  # since the stale check, so nothing else would release them
            if await delivery_state.is_attempt_in_flight(tx, route):
                removed = EventsRemoved(len(events), 0, Reason(ReasonCode.DEFERRED))
                now = self._stores.clock.get_time()
                update = delivery_state.DigestUpdate.for_claim(route, removed, now)
                await delivery_state.update_digests(tx, [update])
                await digest_events.defer_events(tx, [queued.id for queued in events])
            return True

        return await self._stores.ledger.run_write(defer_events)

    async def _deliver_events(
        self, claim: delivery_state.Claim, events: list[QueuedEvent], content: WakeContent | None
    ) -> Outcome:
        route, digest, _ = claim
        subscriptions = self._subscriptions.by_route.get(route.id)
        if not subscriptions or not (destination := subscriptions[-1].destination):
            return Outcome(OutcomeKind.HELD, "the route has just been unsubscribed", 0.001)
        # The subscription may have changed since `content` was loaded.
        uses_content = destination.is_for_model if route.is_for_model else destination.text_format
        wake = Wake(
            id=digest.id,
            route=route.id,
            agent=route.agent,
            subscription_id=events[0].subscription_id,
            destination=destination,
            events=events,
            created_at=digest.created_at,
            first_queued_at=claim.content.first_queued_at,
            describe_event=self._event_types.describe_event,
            may_have_arrived=digest.unknown_count > 0,
            claim_token=route.claim_token,
            handover=digest.handover,
            content=content if uses_content else None,
        )
        if route.starts_turn or route.has_text_format:
            wake.repeat_count, wake.store_flags = digest.repeat_count, self._store_flags
        try:
            outcome = await self._transport.send_wake(wake)
        except Exception as error:  # one route's failure must not stop the others
            log.exception("an adapter failed", agent=wake.agent, route=destination.label)
            outcome = Outcome(
                OutcomeKind.UNKNOWN,
                f"the adapter failed ({type(error).__name__})",
                label="the adapter failed",
            )
        is_read = wake.content and route.is_for_model and outcome.kind is OutcomeKind.SENT
        if is_read and not route.starts_turn:
            outcome = replace(outcome, carried_ids=render_wake(wake).carried_ids or ())
        if outcome.kind is OutcomeKind.SENT or Reason.from_text(outcome.reason) != route.reason:
            _log_outcome(wake, outcome)
        for observer in self.observers:
            observer(wake, outcome)
        return outcome


def _log_outcome(wake: Wake, outcome: Outcome) -> None:
    write_log = log.info if outcome.kind in (OutcomeKind.SENT, OutcomeKind.HELD) else log.warning
    write_log(
        f"wake {outcome.kind}",
        agent=wake.agent,
        route=wake.destination.label,
        events=len(wake.events),
        reason=outcome.reason,
        eventId=wake.id,
    )
