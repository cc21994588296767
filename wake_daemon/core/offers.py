"""Decides which member of a role is offered each of its Tasks, and when an offer ends."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from wake_daemon.core.delivery import READY_STATES, AgentState
from wake_daemon.core.reasons import BUDGET_HOLDS, HoldKind
from wake_daemon.core.routes import Route
from wake_daemon.core.stalls import AgentActivity, is_agent_gone

OFFER_TIMEOUT_SECONDS = 60.0
# A member whose turns cannot be observed may run many Tasks at once. Any other gets one offer.
MAX_UNOBSERVED_OFFERS = 20
_LONG_HOLDS = BUDGET_HOLDS | {HoldKind.DISABLED}


class OfferState(StrEnum):
    """The values are stored, and public in `task show`."""

    OPEN = auto()
    DECLINED = auto()  # the member was free and did not claim, so it is not woken again
    MISSED = auto()  # it was occupied, so it can be offered the Task again once it is free
    LEASE_EXPIRED = auto()  # like MISSED, but every other member is preferred


class Offer(Struct, frozen=True):
    """A row of `WakeOffers`: the latest offer of one Task to one member."""

    task_id: str
    agent: str
    number: int  # counts the offers of this Task to this member
    state: OfferState
    updated_at: float


class DeliveryStage(IntEnum):
    """Of a member's several routes, the one with the highest value counts."""

    UNSENT = 0  # no route has the event, or it was dropped or is dead
    QUEUED = 1
    FAILED = 2  # and due for a retry
    SENT = 3  # with no turn to observe
    TURN_ENDED = 4
    RUNNING = 5


class Delivery(NamedTuple):
    stage: DeliveryStage
    since: float


class Availability(IntEnum):
    """In order of preference."""

    IDLE = 0
    UNCONFIRMED = 1  # it has no route, or a wake must start it first
    UNREACHABLE = 2  # an offer waits for it only until another member is available
    BUSY = 3


class Workload(Struct):
    """A member's Tasks, and the times of its last offer and claim."""

    working_count: int = 0
    open_task_count: int = 0  # assigned to it, in any open state
    last_offered_at: float = 0.0
    last_claimed_at: float = 0.0


class Member(Struct):
    name: str
    availability: Availability
    has_observable_turns: bool
    workload: Workload

    @property
    def can_be_successor(self) -> bool:
        """Whether an offer may move to it. Between unreachable members, it would move forever."""
        return self.availability < Availability.UNREACHABLE

    @property
    def max_offer_count(self) -> int:
        if self.availability is Availability.BUSY:
            return 0
        return 1 if self.has_observable_turns else MAX_UNOBSERVED_OFFERS


class OfferOutcome(NamedTuple):
    """How an open offer ends."""

    state: OfferState
    needs_successor: bool  # it stays open until another member can take it


class Candidate(Struct):
    """A Submitted Task that may need an offer."""

    task_id: str
    members: list[str]  # those that may be offered it
    offers: Mapping[str, Offer]  # the stored ones, by agent


class OfferChange(NamedTuple):
    task_id: str
    expected_offers: Mapping[str, Offer]  # the change is skipped if the stored ones differ
    previous_state: OfferState | None  # ends the open offer
    next_agent: str | None


def select_recipients(members: Sequence[str], sender: object) -> list[str]:
    """A sender gets its own mail to a role only if it is the role's one member."""
    return [name for name in members if name != sender] or list(members)


def get_availability(
    activity: AgentActivity,
    routes: Sequence[Route],
    is_team_paused: bool,
    now: float,
    has_stream: bool = False,
) -> Availability:
    """`routes` are those that receive the member's mail."""
    record = activity.record
    is_ready = record.get_state(now) in (*READY_STATES, AgentState.GONE)
    is_in_turn = any(route.claim_token and route.has_observable_turns for route in routes)
    if is_team_paused or record.is_paused or is_in_turn or not is_ready:
        return Availability.BUSY
    if has_stream and not is_agent_gone(activity, now):
        return Availability.IDLE
    if not routes:  # it may poll
        return Availability.UNCONFIRMED
    working_routes = [
        route for route in routes if not route.is_failing and route.hold not in _LONG_HOLDS
    ]
    if not is_agent_gone(activity, now):
        return Availability.IDLE if working_routes else Availability.UNREACHABLE
    can_start = any(activity.can_autostart or not route.starts_turn for route in working_routes)
    return Availability.UNCONFIRMED if can_start else Availability.UNREACHABLE


def evaluate_offer(
    offer: Offer, delivery: Delivery, member: Member, now: float
) -> OfferOutcome | None:
    """Return how the open `offer` ends, or None if it stays open."""
    # A time after `now` means that the clock was set back.
    has_claimed_another = offer.updated_at < member.workload.last_claimed_at <= now
    is_occupied = has_claimed_another or member.workload.working_count > 0
    has_timed_out = abs(now - delivery.since) >= OFFER_TIMEOUT_SECONDS
    unclaimed_state = OfferState.MISSED if is_occupied else OfferState.DECLINED
    match delivery.stage:
        case DeliveryStage.TURN_ENDED:
            return OfferOutcome(unclaimed_state, needs_successor=False)
        case DeliveryStage.SENT | DeliveryStage.UNSENT if has_timed_out:
            return OfferOutcome(unclaimed_state, needs_successor=False)
        case DeliveryStage.FAILED if member.has_observable_turns or has_timed_out:
            return OfferOutcome(OfferState.DECLINED, needs_successor=True)
        case DeliveryStage.RUNNING if has_claimed_another and has_timed_out:
            return OfferOutcome(OfferState.MISSED, needs_successor=True)
        case DeliveryStage.QUEUED if member.availability is Availability.UNREACHABLE or (
            member.availability is Availability.BUSY and has_timed_out
        ):
            return OfferOutcome(OfferState.MISSED, needs_successor=True)
    return None


def count_free_slots(members: Mapping[str, Member], open_offers: Sequence[Offer]) -> dict[str, int]:
    """Return how many more offers each member can get, for those that can get any."""
    offer_counts = Counter(offer.agent for offer in open_offers)
    return {
        name: slot_count
        for name, member in members.items()
        if (slot_count := member.max_offer_count - offer_counts[name]) > 0
    }


def plan_offers(
    candidates: Iterable[Candidate],
    members: Mapping[str, Member],
    open_offers: Sequence[Offer],
    outcomes: Mapping[str, OfferOutcome],
) -> list[OfferChange]:
    """Offer `candidates`, in their order. `outcomes` are by Task id."""
    offer_counts, changes = Counter(offer.agent for offer in open_offers), []
    for task in candidates:
        outcome = outcomes.get(task.task_id)
        stored_open = [offer for offer in task.offers.values() if offer.state is OfferState.OPEN]
        if stored_open and not (outcome and stored_open[0] in open_offers):
            continue  # another daemon has just offered it
        ranks = [
            (_rank_member(members[name], task.offers.get(name), offer_counts[name]), name)
            for name in task.members
            if offer_counts[name] < members[name].max_offer_count
        ]
        if ranks:
            _, name = min(ranks)
            offer_counts[name] += 1
            previous_state = outcome.state if outcome else None
            changes.append(OfferChange(task.task_id, task.offers, previous_state, name))
    return changes


def list_excluded_states(member: Member) -> list[OfferState]:
    """Return the states of an earlier offer that rule out another one to `member`."""
    if member.workload.working_count:
        return list(OfferState)
    return [OfferState.OPEN, OfferState.DECLINED]


def _rank_member(member: Member, previous: Offer | None, offer_count: int) -> tuple[float, ...]:
    """The member with the lowest rank gets the offer."""
    return (
        member.availability,
        previous is not None and previous.state is OfferState.LEASE_EXPIRED,
        member.workload.open_task_count + offer_count,
        member.workload.last_offered_at,
    )
