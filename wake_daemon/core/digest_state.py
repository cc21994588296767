"""The state machine of one digest. docs/architecture.md has the diagram of TRANSITIONS.

An input is first classified as a trigger. If TRANSITIONS has no entry for that trigger in the
digest's state, the input is late or repeated, and it changes nothing.
"""

from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from wake_daemon.core.delivery import (
    READY_STATES,
    AgentState,
    Handover,
    Outcome,
    OutcomeKind,
    TurnResult,
)
from wake_daemon.core.digest_inputs import (
    AttemptEnded,
    Claimed,
    ClearHold,
    CountDropped,
    CountTurn,
    CountWake,
    DigestInput,
    DismissalRequested,
    Effect,
    EventsRemoved,
    HandoverRecorded,
    MarkRead,
    RecordDecision,
    RefundBudget,
    ReleaseClaim,
    RequeueEvents,
    RetryRequested,
    TurnEnded,
    TurnJoined,
    TurnNotStarted,
    TurnSeen,
    TurnStarted,
)
from wake_daemon.core.reasons import Hold, HoldKind, Reason, ReasonCode

MAX_BACKOFF_SECONDS = 60.0
MAX_RETRY_AFTER_SECONDS = 3600.0
DEFAULT_HOLD_SECONDS = 1.0
FIRST_REPEAT_SECONDS = 5.0
MAX_REPEATS = 12  # of a failed turn, over about four hours
MAX_JOURNALED_ATTEMPTS = 10  # later attempts are journaled only when their reason changes


class DigestState(StrEnum):
    COALESCING = auto()  # its events are pending; the digest is first stored when it is claimed
    IN_FLIGHT = auto()
    HELD = auto()
    RETRY_SCHEDULED = auto()
    ACCEPTED = auto()  # a harness has it, and its turn has not started
    PROCESSING = auto()
    COMPLETED = auto()
    INTERRUPTED = auto()
    SENT = auto()  # to a destination whose turn cannot be observed
    DROPPED = auto()
    DEAD = auto()
    DISMISSED = auto()


class Trigger(StrEnum):
    CLAIMED = "claimed"
    PROGRESSED = "handover recorded, some events dropped or turn seen"
    SENT = "sent, with no turn to observe"
    ACCEPTED = "accepted by a harness"
    TURN_STARTED = "turn started"
    PIGGYBACKED = "added to a running turn"
    TURN_NOT_STARTED = "no turn started"
    COMPLETED = "turn completed"
    INTERRUPTED = "interrupted by a person"
    HELD = "held"
    FAILED = "failed"
    ABANDONED = "refused or out of retries"
    EMPTIED = "all events stale, deferred or requeued"
    RETRIED = "retried by the operator"
    DISMISSED = "dismissed by the operator"


_UNCLAIMED_TRANSITIONS = {
    Trigger.CLAIMED: DigestState.IN_FLIGHT,
    Trigger.PIGGYBACKED: DigestState.PROCESSING,
}
TRANSITIONS: dict[DigestState, dict[Trigger, DigestState]] = {
    DigestState.COALESCING: _UNCLAIMED_TRANSITIONS,
    DigestState.IN_FLIGHT: {
        Trigger.PROGRESSED: DigestState.IN_FLIGHT,
        Trigger.SENT: DigestState.SENT,
        Trigger.ACCEPTED: DigestState.ACCEPTED,
        Trigger.TURN_STARTED: DigestState.PROCESSING,
        Trigger.COMPLETED: DigestState.COMPLETED,
        Trigger.HELD: DigestState.HELD,
        Trigger.FAILED: DigestState.RETRY_SCHEDULED,
        Trigger.ABANDONED: DigestState.DEAD,
        Trigger.EMPTIED: DigestState.DROPPED,
    },
    DigestState.HELD: _UNCLAIMED_TRANSITIONS,
    DigestState.RETRY_SCHEDULED: _UNCLAIMED_TRANSITIONS,
    DigestState.ACCEPTED: {
        Trigger.PROGRESSED: DigestState.ACCEPTED,
        Trigger.TURN_STARTED: DigestState.PROCESSING,
        Trigger.TURN_NOT_STARTED: DigestState.HELD,
    },
    DigestState.PROCESSING: {
        Trigger.PROGRESSED: DigestState.PROCESSING,
        Trigger.PIGGYBACKED: DigestState.PROCESSING,
        Trigger.COMPLETED: DigestState.COMPLETED,
        Trigger.INTERRUPTED: DigestState.INTERRUPTED,
        Trigger.FAILED: DigestState.RETRY_SCHEDULED,
        Trigger.ABANDONED: DigestState.DEAD,
    },
    DigestState.COMPLETED: {},
    DigestState.INTERRUPTED: {},
    DigestState.SENT: {Trigger.PROGRESSED: DigestState.SENT},
    DigestState.DROPPED: {},
    DigestState.DEAD: {
        Trigger.RETRIED: DigestState.RETRY_SCHEDULED,
        Trigger.DISMISSED: DigestState.DISMISSED,
    },
    DigestState.DISMISSED: {},
}
# In these, the route's claim outlives the attempt and the daemon. It ends with the turn.
TURN_STATES = frozenset({DigestState.ACCEPTED, DigestState.PROCESSING})
OPEN_STATES = TURN_STATES | {DigestState.IN_FLIGHT, DigestState.HELD, DigestState.RETRY_SCHEDULED}
DELIVERED_STATES = frozenset({DigestState.SENT, DigestState.COMPLETED, DigestState.INTERRUPTED})


class Digest(Struct, frozen=True, array_like=True, gc=False):
    """A row of `digests`."""

    id: str  # the eventId
    route: str
    created_at: float
    state: DigestState = DigestState.COALESCING
    size: int = 0
    attempt_count: int = 0
    unknown_count: int = 0  # attempts that may have arrived
    backoff_seconds: float = 0.0  # summed, so that neither downtime nor a clock jump exhausts it
    reason: Reason | None = None
    ended_at: float | None = None
    seen_at: float | None = None
    handover: Handover | None = None
    repeat_count: int = 0  # turns that have failed, so mail that was read meanwhile stays
    failure_count: int = 0  # failed turns since the operator's last retry, except usage limits
    claimed_at: float | None = None  # the start of its last attempt

    @property
    def is_outstanding(self) -> bool:
        """Whether the destination may still have the text of an earlier attempt."""
        handover = self.handover or Handover()
        return bool(self.unknown_count or handover.is_typed or handover.failed_methods)

    @property
    def may_have_arrived(self) -> bool:
        """Whether an attempt had an unknown outcome, or started a turn that failed."""
        return bool(self.unknown_count or self.repeat_count)

    @property
    def may_have_failed_turn(self) -> bool:
        """A handover with an unknown outcome can start a turn that no claim records."""
        return self.repeat_count > 0 or (self.unknown_count > 0 and self.handover is not None)


class DigestTransition(Struct, frozen=True):
    digest: Digest
    effects: list[Effect]


def transition_digest(digest: Digest, digest_input: DigestInput, now: float) -> DigestTransition:
    """Return the digest after `digest_input`, and the effects on its route."""
    trigger, changed, effects = _classify_input(digest, digest_input, now)
    state = TRANSITIONS[digest.state].get(trigger)
    if state is None:
        return DigestTransition(digest, [])
    if state in OPEN_STATES:
        return DigestTransition(replace(changed, state=state, ended_at=None), effects)
    # The retry of a dead digest asks the harness about the handover.
    handover = changed.handover if state is DigestState.DEAD else None
    ended = replace(changed, state=state, ended_at=digest.ended_at or now, handover=handover)
    return DigestTransition(ended, effects)


_BY_OPERATOR = Reason(ReasonCode.OPERATOR)
_Step = tuple[Trigger, Digest, list[Effect]]


def _classify_input(digest: Digest, digest_input: DigestInput, now: float) -> _Step:
    match digest_input:
        case Claimed(size):
            return Trigger.CLAIMED, replace(digest, size=size, claimed_at=now), []
        case AttemptEnded(outcome):
            trigger, digest, effects = _end_attempt(digest, digest_input, now)
            if outcome.carried_ids and trigger in (Trigger.SENT, Trigger.COMPLETED):
                effects.append(MarkRead(outcome.carried_ids))
            return trigger, digest, effects
        case EventsRemoved() if digest.state is not DigestState.IN_FLIGHT:
            return Trigger.PROGRESSED, digest, []
        case EventsRemoved(removed_count, dropped_count, reason, saved_turn_count):
            digest = replace(digest, size=digest.size - removed_count)
            count_dropped = CountDropped(dropped_count, saved_turn_count)
            if digest.size > 0:
                return Trigger.PROGRESSED, digest, [count_dropped]
            return _drop_digest(digest, reason, count_dropped)
        case HandoverRecorded() if digest.state is DigestState.PROCESSING:
            return Trigger.PROGRESSED, digest, []  # late; a hook may have added to the stored one
        case HandoverRecorded(handover):
            digest = replace(digest, handover=handover)
            if handover.is_accepted and digest.state is DigestState.IN_FLIGHT:
                return _accept_digest(digest, Reason(ReasonCode.HANDED_OVER, handover.title))
            return Trigger.PROGRESSED, digest, []
        case TurnStarted(reason):
            return _start_turn(digest, reason, now)
        case TurnJoined():
            return _join_turn(digest, digest_input, now)
        case TurnNotStarted(reason, handover):
            digest = replace(digest, reason=reason, handover=handover, seen_at=None)
            release = ReleaseClaim(Hold(HoldKind.TRANSPORT, reason, now))
            return (
                Trigger.TURN_NOT_STARTED,
                digest,
                [RecordDecision("held", reason), RefundBudget(), release],
            )
        case TurnEnded() if digest.state is DigestState.PROCESSING:
            # No attempt is outstanding now, so a transport must not deduplicate the repeat.
            return _end_turn(replace(digest, unknown_count=0), digest_input, now)
        case TurnEnded():  # another turn than the digest's
            return Trigger.PROGRESSED, digest, []
        case TurnSeen():
            return Trigger.PROGRESSED, replace(digest, seen_at=digest.seen_at or now), []
        case RetryRequested():
            # One UNKNOWN is kept, so that the repeat is still identical and is tried only once.
            unknown_count = min(digest.unknown_count, 1)
            digest = replace(
                digest, backoff_seconds=0.0, unknown_count=unknown_count, failure_count=0
            )
            return (Trigger.RETRIED, digest, [RecordDecision("retried", _BY_OPERATOR)])
        case DismissalRequested():
            return Trigger.DISMISSED, digest, [RecordDecision("dismissed", _BY_OPERATOR)]


def _drop_digest(digest: Digest, reason: Reason, effect: Effect) -> _Step:
    effects = [effect, RecordDecision("dropped", reason), RefundBudget(), ReleaseClaim()]
    return Trigger.EMPTIED, replace(digest, size=0, reason=reason), effects


def _accept_digest(digest: Digest, reason: Reason, is_wake: bool = True) -> _Step:
    digest = replace(digest, attempt_count=digest.attempt_count + 1, reason=reason)
    return Trigger.ACCEPTED, digest, [RecordDecision("sent", reason), ClearHold(is_wake)]


def _start_turn(digest: Digest, reason: Reason, now: float) -> _Step:
    effects: list[Effect] = []
    if digest.state is DigestState.IN_FLIGHT:  # the turn started before the attempt returned
        title = digest.handover.title if digest.handover else "its command"
        _, digest, effects = _accept_digest(digest, Reason(ReasonCode.HANDED_OVER, title))
    digest = replace(digest, reason=reason, seen_at=now)
    return Trigger.TURN_STARTED, digest, [*effects, RecordDecision("processing", reason)]


def _join_turn(digest: Digest, joined: TurnJoined, now: float) -> _Step:
    effects: list[Effect] = []
    if digest.state is not DigestState.PROCESSING:
        _, digest, effects = _accept_digest(digest, joined.reason, is_wake=False)
        effects.append(RecordDecision("processing", joined.reason))
        digest = replace(digest, seen_at=now)
    elif joined.size > digest.size:
        effects = [RecordDecision("sent", joined.reason)]
    return Trigger.PIGGYBACKED, replace(digest, size=joined.size, handover=joined.handover), effects


def _end_turn(digest: Digest, turn: TurnEnded, now: float) -> _Step:
    result, reason, handover = turn.result, turn.reason, digest.handover or Handover()
    digest = replace(digest, reason=reason, handover=None)
    if result in (TurnResult.COMPLETED, TurnResult.INTERRUPTED):
        effects: list[Effect] = [RecordDecision(result, reason), CountTurn(result)]
        effects.append(CountWake(digest.size, is_piggybacked=handover.is_piggybacked))
        if result is TurnResult.COMPLETED and handover.carried_ids:
            effects.append(MarkRead(handover.carried_ids))
        effects.append(ReleaseClaim(is_failing=False))
        return Trigger[result.name], digest, effects
    digest, effects = _record_failed_turn(digest, reason)
    if result is TurnResult.LIMITED:  # it can last for days, so its repeats are not counted
        until = max(turn.retry_at, now + FIRST_REPEAT_SECONDS)  # `retry_at` can be in the past
        hold = Hold(HoldKind.LIMITED, Reason(ReasonCode.AGENT_STATE, f"limited: {reason}"), until)
        return Trigger.FAILED, digest, [*effects, RefundBudget(), ReleaseClaim(hold)]
    digest = replace(digest, failure_count=digest.failure_count + 1)
    if digest.failure_count > MAX_REPEATS:
        return _abandon_digest(digest, effects)
    delay = min(FIRST_REPEAT_SECONDS * 2 ** (digest.failure_count - 1), MAX_RETRY_AFTER_SECONDS)
    hold = Hold(HoldKind.FAILED, Reason(ReasonCode.TURN_FAILED, str(reason)), now + delay)
    return Trigger.FAILED, digest, [*effects, ReleaseClaim(hold, is_failing=True)]


def _record_failed_turn(digest: Digest, reason: Reason) -> tuple[Digest, list[Effect]]:
    digest = replace(digest, repeat_count=digest.repeat_count + 1, seen_at=None)
    return digest, [RecordDecision("failed", reason), CountTurn(TurnResult.FAILED)]


def _abandon_digest(digest: Digest, effects: list[Effect]) -> _Step:
    decision = RecordDecision("dead", Reason(ReasonCode.GAVE_UP, str(digest.attempt_count)))
    return Trigger.ABANDONED, digest, [*effects, decision, ReleaseClaim(is_failing=True)]


def _end_command(digest: Digest, outcome: Outcome, now: float) -> _Step:
    """End an attempt that was the turn itself."""
    effects: list[Effect] = []
    if digest.state is DigestState.IN_FLIGHT:  # it ended before its start was reported
        _, digest, effects = _start_turn(digest, Reason(ReasonCode.COMMAND_RUNNING), now)
    result = TurnResult.FAILED if outcome.is_failed_turn else TurnResult.COMPLETED
    ended = TurnEnded(result, Reason.from_text(outcome.reason))
    trigger, digest, end_effects = _end_turn(digest, ended, now)
    return trigger, digest, effects + end_effects


def _end_attempt(digest: Digest, attempt: AttemptEnded, now: float) -> _Step:
    outcome, reason = attempt.outcome, Reason.from_text(attempt.outcome.reason)
    if attempt.transport.runs_turn and (outcome.kind is OutcomeKind.SENT or outcome.is_failed_turn):
        return _end_command(digest, outcome, now)
    if attempt.transport.runs_turn and digest.state is DigestState.PROCESSING:
        return _fail_attempt(replace(digest, reason=reason), attempt, reason, now)
    if digest.state is not DigestState.IN_FLIGHT:  # a harness has accepted it
        return Trigger.PROGRESSED, digest, []
    if outcome.kind is OutcomeKind.HELD:
        until = now + (outcome.retry_after or DEFAULT_HOLD_SECONDS)
        hold = Hold(get_hold_kind(outcome.state), reason, until)
        effects: list[Effect] = [RecordDecision("held", reason, only_if_changed=True)]
        effects += [RefundBudget(), ReleaseClaim(hold)]
        return Trigger.HELD, replace(digest, reason=reason, seen_at=None), effects
    digest = replace(digest, attempt_count=digest.attempt_count + 1, reason=reason)
    if outcome.kind is OutcomeKind.SENT:
        awaits_turn = attempt.transport.starts_turn and digest.seen_at is None
        effects = [RecordDecision("sent", reason), ClearHold(), CountWake(digest.size, awaits_turn)]
        return Trigger.SENT, digest, [*effects, ReleaseClaim(is_failing=False)]
    if outcome.is_gone:
        return _disable_route(digest, Reason(ReasonCode.RECEIVER_GONE, outcome.reason))
    # A digest that may have arrived must keep its events under its eventId.
    if outcome.is_too_large and digest.size > 1 and not digest.unknown_count:
        reason = Reason(ReasonCode.SPLIT, str(digest.size))
        return _drop_digest(digest, reason, RequeueEvents(digest.size))
    return _fail_attempt(digest, attempt, reason, now)


def _disable_route(digest: Digest, reason: Reason) -> _Step:
    release = ReleaseClaim(Hold(HoldKind.DISABLED, reason, None), is_failing=True)
    effects: list[Effect] = [RecordDecision("held", reason), RefundBudget(), release]
    return Trigger.HELD, replace(digest, reason=reason, seen_at=None), effects


def _fail_attempt(digest: Digest, attempt: AttemptEnded, reason: Reason, now: float) -> _Step:
    result = attempt.outcome.kind
    if result is OutcomeKind.UNKNOWN:
        digest = replace(digest, unknown_count=digest.unknown_count + 1)
    else:
        digest = replace(digest, seen_at=None)
    may_have_cost_turn = result is OutcomeKind.UNKNOWN and not attempt.transport.deduplicates
    effects: list[Effect] = [] if may_have_cost_turn else [RefundBudget()]
    if may_have_cost_turn and attempt.transport.runs_turn:  # the command was killed
        digest, effects = _record_failed_turn(digest, reason)
    if (
        result is OutcomeKind.REFUSED
        or (may_have_cost_turn and digest.unknown_count > 1)
        or digest.backoff_seconds >= attempt.max_backoff_seconds
    ):
        return _abandon_digest(digest, [*effects, RecordDecision(result, reason)])
    delay = _compute_backoff(digest.attempt_count, attempt)
    effects += [
        RecordDecision(result, reason, digest.attempt_count > MAX_JOURNALED_ATTEMPTS),
        ReleaseClaim(Hold(HoldKind(result), reason, now + delay), is_failing=True),
    ]
    return Trigger.FAILED, replace(digest, backoff_seconds=digest.backoff_seconds + delay), effects


def _compute_backoff(attempt_count: int, attempt: AttemptEnded) -> float:
    retry_after = attempt.outcome.retry_after
    if retry_after == 0:  # the daemon was interrupted; the receiver did not fail
        return 0.0
    delay = min(2.0 ** min(attempt_count - 1, 10), MAX_BACKOFF_SECONDS) * (1 - attempt.jitter / 2)
    return max(delay, min(retry_after or 0.0, MAX_RETRY_AFTER_SECONDS))


def get_hold_kind(state: AgentState | None) -> HoldKind:
    if state is None or state in READY_STATES:
        return HoldKind.TRANSPORT
    return HoldKind(state)
