"""The inputs and the effects of a digest's state machine."""

from msgspec import Struct

from wake_daemon.core.delivery import Handover, Outcome, TransportTraits, TurnResult
from wake_daemon.core.reasons import Hold, Reason


class Claimed(Struct, frozen=True):
    size: int


class AttemptEnded(Struct, frozen=True):
    outcome: Outcome
    transport: TransportTraits
    max_backoff_seconds: float  # the `retry_for` setting
    jitter: float = 0.0  # in [0, 1)


class EventsRemoved(Struct, frozen=True):
    """Events left before the attempt, some as dropped. The rest were forwarded or deferred."""

    removed_count: int
    dropped_count: int
    reason: Reason
    saved_turn_count: int = 0


class HandoverRecorded(Struct, frozen=True):
    handover: Handover


class TurnSeen(Struct, frozen=True):
    """The agent was active after the wake, in a turn that may or may not be the wake's."""


class TurnStarted(Struct, frozen=True):
    """The turn that has this digest began."""

    reason: Reason


class TurnJoined(Struct, frozen=True):
    """The digest, which now has `size` events, was added to a running turn."""

    handover: Handover
    size: int
    reason: Reason


class TurnNotStarted(Struct, frozen=True):
    """The harness accepted the digest, and started no turn."""

    reason: Reason
    handover: Handover  # excludes the delivery method from the next attempt


class TurnEnded(Struct, frozen=True):
    result: TurnResult
    reason: Reason
    retry_at: float = 0.0  # with LIMITED: when the limit is expected to end


class RetryRequested(Struct, frozen=True):
    pass


class DismissalRequested(Struct, frozen=True):
    pass


DigestInput = (
    Claimed
    | AttemptEnded
    | EventsRemoved
    | HandoverRecorded
    | TurnSeen
    | TurnStarted
    | TurnJoined
    | TurnNotStarted
    | TurnEnded
    | RetryRequested
    | DismissalRequested
)


class ReleaseClaim(Struct, frozen=True):
    """Free the route. Without `hold`, its next digest may follow at once."""

    hold: Hold | None = None
    is_failing: bool | None = None  # None leaves `Route.is_failing` unchanged


class CountWake(Struct, frozen=True):
    event_count: int
    awaits_turn: bool = False
    is_piggybacked: bool = False  # it started no turn


class MarkRead(Struct, frozen=True):
    message_ids: tuple[str, ...]


class ClearHold(Struct, frozen=True):
    """The destination has the digest."""

    is_wake: bool = True  # if so, the gap before the route's next wake begins


class CountTurn(Struct, frozen=True):
    result: TurnResult


class CountDropped(Struct, frozen=True):
    event_count: int
    saved_turn_count: int = 0


class RequeueEvents(Struct, frozen=True):
    """Return the digest's events to the queue, to be sent in digests of half its size."""

    event_count: int


class RefundBudget(Struct, frozen=True):
    pass


class RecordDecision(Struct, frozen=True):
    kind: str
    reason: Reason
    only_if_changed: bool = False


Effect = (
    ReleaseClaim
    | ClearHold
    | CountTurn
    | CountWake
    | CountDropped
    | MarkRead
    | RequeueEvents
    | RefundBudget
    | RecordDecision
)
