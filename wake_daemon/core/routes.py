"""A route's stored state, and how a plan or a digest's effects change it."""

from msgspec import Struct
from msgspec.structs import replace

from wake_daemon.core.delivery import TransportTraits, TurnResult, get_transport_traits
from wake_daemon.core.digest_inputs import (
    ClearHold,
    CountDropped,
    CountTurn,
    CountWake,
    ReleaseClaim,
    RequeueEvents,
)
from wake_daemon.core.digest_state import OPEN_STATES, Digest, DigestState, DigestTransition
from wake_daemon.core.reasons import Hold, HoldKind, Reason

OBSERVABLE_TRANSPORTS = ("harness", "command")  # the end of their turns is reported


class Route(Struct, frozen=True, array_like=True, gc=False):
    """A row of `routes`. Its counters let every decision be made without reading the queue."""

    id: str
    agent: str
    transport: str
    window_seconds: float | None = None  # 0 exempts the route from gaps and budgets
    pending_count: int = 0  # events that are in no digest yet, except deferred ones
    urgency: int = 0  # the highest among them
    oldest_at: float | None = None
    is_overflowing: bool = False  # the last digest was full, so the rest follows at once
    max_digest_size: int | None = None  # set while a backlog is sent in parts, after a 413
    open_digest_count: int = 0
    due_at: float | None = None  # of its next plan; None if claimed, paused, disabled or empty
    is_failing: bool = False
    claim_token: str | None = None
    digest_id: str | None = None  # of the last claim
    hold: HoldKind | None = None
    reason: Reason | None = None
    held_since: float | None = None
    last_wake_at: float | None = None
    unseen_since: float | None = None  # a wake was sent, and no turn has been seen since
    wake_count: int = 0
    delivered_count: int = 0
    dropped_count: int = 0
    completed_turn_count: int = 0
    failed_turn_count: int = 0
    interrupted_turn_count: int = 0
    saved_turn_count: int = 0  # compared with one wake for each event
    is_for_model: bool = False
    has_text_format: bool = False
    receives_alerts: bool = False  # it is exempt from the budgets and from the team's pause

    @property
    def has_work(self) -> bool:
        return self.pending_count > 0 or self.open_digest_count > 0

    @property
    def traits(self) -> TransportTraits:
        """A chat or push service shows every request, whatever its eventId."""
        traits = get_transport_traits(self.transport)
        return replace(traits, deduplicates=False) if self.has_text_format else traits

    @property
    def starts_turn(self) -> bool:
        return get_transport_traits(self.transport).starts_turn

    @property
    def has_observable_turns(self) -> bool:
        return self.transport in OBSERVABLE_TRANSPORTS

    @property
    def is_exclusive(self) -> bool:
        """Of an agent's exclusive routes, only one is claimed at a time."""
        return self.is_for_model or self.starts_turn

    @property
    def is_budgeted(self) -> bool:
        return self.window_seconds != 0 and not self.receives_alerts


def hold_route(route: Route, hold: Hold | None, now: float) -> Route:
    """Make `route` wait for `hold`. With None, it is due now if it has work."""
    if hold is None:
        due_at = now if route.has_work else None
        return replace(route, due_at=due_at, hold=None, reason=None, held_since=None)
    return replace(
        route,
        due_at=hold.until,
        hold=hold.kind,
        reason=hold.reason,
        held_since=route.held_since or now,
    )


def claim_route(route: Route, claim_token: str, digest_id: str, added_count: int) -> Route:
    """Claim `route` for a digest that takes `added_count` of its pending events."""
    route = replace(route, claim_token=claim_token, digest_id=digest_id, due_at=None)
    if added_count >= route.pending_count:
        return replace(
            route, pending_count=0, urgency=0, is_overflowing=False, max_digest_size=None
        )
    if added_count:
        return replace(route, pending_count=route.pending_count - added_count, is_overflowing=True)
    return route


def _add_saved_turns(route: Route, turn_count: int) -> int:
    """Return the new `saved_turn_count`. A route for a person has no turns to save."""
    is_for_person = route.has_text_format or route.receives_alerts
    return route.saved_turn_count + (0 if is_for_person else turn_count)


def count_dropped_events(route: Route, dropped: CountDropped) -> Route:
    return replace(
        route,
        dropped_count=route.dropped_count + dropped.event_count,
        saved_turn_count=_add_saved_turns(route, dropped.saved_turn_count),
    )


def apply_transition(
    route: Route, previous: Digest, transition: DigestTransition, now: float
) -> Route:
    is_open = transition.digest.state in OPEN_STATES
    if is_open != (previous.state in OPEN_STATES):
        route = replace(route, open_digest_count=route.open_digest_count + (1 if is_open else -1))
    if is_open and previous.state is DigestState.DEAD and route.claim_token is None:
        route = replace(route, due_at=now)
    for effect in transition.effects:
        match effect:
            case ReleaseClaim(hold, is_failing):
                is_failing = route.is_failing if is_failing is None else is_failing
                route = replace(route, claim_token=None, is_failing=is_failing)
                route = hold_route(route, hold, now)
            case CountWake(event_count, awaits_turn, is_piggybacked):
                wake_count = 0 if is_piggybacked else 1
                route = replace(
                    route,
                    wake_count=route.wake_count + wake_count,
                    saved_turn_count=_add_saved_turns(route, event_count - wake_count),
                    delivered_count=route.delivered_count + event_count,
                    unseen_since=route.unseen_since or (now if awaits_turn else None),
                )
            case ClearHold(is_wake):
                woken_at = now if is_wake else route.last_wake_at
                route = replace(
                    route, hold=None, reason=None, held_since=None, last_wake_at=woken_at
                )
            case CountTurn(TurnResult.COMPLETED):
                route = replace(route, completed_turn_count=route.completed_turn_count + 1)
            case CountTurn(TurnResult.INTERRUPTED):
                route = replace(route, interrupted_turn_count=route.interrupted_turn_count + 1)
            case CountTurn():
                route = replace(route, failed_turn_count=route.failed_turn_count + 1)
            case CountDropped():
                route = count_dropped_events(route, effect)
            case RequeueEvents(event_count):
                route = replace(
                    route,
                    pending_count=route.pending_count + event_count,
                    is_overflowing=True,
                    max_digest_size=event_count // 2,
                )
    return route
