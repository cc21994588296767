"""Why a route waits or an event is dropped: a code with its data, rendered only for display."""

from enum import StrEnum, auto
from typing import Self

from msgspec import Struct


class ReasonCode(StrEnum):
    # A route waits.
    PAUSED = auto()
    AGENT_STATE = auto()
    AGENT_BUDGET = auto()
    TEAM_BUDGET = auto()
    BACKLOG = auto()
    WINDOW = auto()
    LOW_PRIORITY = auto()
    GAP = auto()
    OTHER_TURN = auto()
    TURN_FAILED = auto()
    RECEIVER_GONE = auto()
    # A subscription does not match an event.
    OTHER_TARGET = auto()
    OTHER_TRIGGER = auto()
    FILTERED = auto()
    NOT_FOR_PERSON = auto()
    # An event is dropped.
    ALREADY_READ = auto()
    ARCHIVED = auto()
    RETRACTED = auto()
    DELETED = auto()
    REVOKED = auto()
    SENDER_BLOCKED = auto()
    SELF_AUTHORED = auto()
    TASK_ENDED = auto()
    TASK_CLAIMED = auto()
    OFFER_MOVED = auto()
    TASK_UNANNOUNCED = auto()
    TASK_MOVED = auto()
    OLD_GRANT = auto()
    TEAM_ACTIVE = auto()
    NO_PENDING_WORK = auto()
    ALERT_ENDED = auto()
    UNSUBSCRIBED = auto()
    UNSUBSCRIBED_AFTER_ATTEMPT = auto()
    FORWARDED = auto()
    PRUNED = auto()
    # A digest changes state.
    HANDED_OVER = auto()
    COMMAND_RUNNING = auto()
    PIGGYBACKED = auto()
    DEFERRED = auto()
    SPLIT = auto()
    GAVE_UP = auto()
    OPERATOR = auto()
    # The data is a transport's or an event source's own description.
    DESCRIBED = auto()


_TEMPLATES = {
    ReasonCode.PAUSED: "paused by the operator",
    ReasonCode.AGENT_STATE: "{}",
    ReasonCode.AGENT_BUDGET: "over the agent budget of {} wakes an hour",
    ReasonCode.TEAM_BUDGET: "over the team budget of {} wakes an hour",
    ReasonCode.BACKLOG: "reading a backlog",
    ReasonCode.WINDOW: "the coalescing window is open",
    ReasonCode.LOW_PRIORITY: "low priority waits for other events",
    ReasonCode.GAP: "within the minimum gap after the last wake",
    ReasonCode.OTHER_TURN: "another route has the agent's turn",
    ReasonCode.TURN_FAILED: "its turn failed: {}",
    ReasonCode.RECEIVER_GONE: "disabled because its receiver is gone ({})",
    ReasonCode.COMMAND_RUNNING: "the command is running",
    ReasonCode.HANDED_OVER: "handed over to {}",
    ReasonCode.PIGGYBACKED: "added to a turn by {}",
    ReasonCode.DEFERRED: "a claim, a requeue or a result in an open Task group joins the next wake",
    ReasonCode.OTHER_TARGET: "pulses need a daemon route",
    ReasonCode.OTHER_TRIGGER: "another trigger",
    ReasonCode.FILTERED: "the {} filter rejects it",
    ReasonCode.NOT_FOR_PERSON: "a route with a text format gets no claims or pulses",
    ReasonCode.ALREADY_READ: "already read",
    ReasonCode.ARCHIVED: "archived",
    ReasonCode.RETRACTED: "retracted",
    ReasonCode.DELETED: "no longer in the graph",
    ReasonCode.REVOKED: "revoked",
    ReasonCode.SENDER_BLOCKED: "its sender is blocked",
    ReasonCode.SELF_AUTHORED: "the agent caused this event itself",
    ReasonCode.TASK_ENDED: "the Task has ended",
    ReasonCode.TASK_CLAIMED: "another agent has claimed the Task",
    ReasonCode.OFFER_MOVED: "its offer was withdrawn, or has moved to another member",
    ReasonCode.TASK_UNANNOUNCED: "the Task ended before it was announced",
    ReasonCode.TASK_MOVED: "the Task has moved since",
    ReasonCode.OLD_GRANT: "granted before this route existed",
    ReasonCode.TEAM_ACTIVE: "the team is no longer idle",
    ReasonCode.NO_PENDING_WORK: "no mail is unread and no Task is open",
    ReasonCode.ALERT_ENDED: "the alert ended before it was announced",
    ReasonCode.UNSUBSCRIBED: "unsubscribed",
    ReasonCode.UNSUBSCRIBED_AFTER_ATTEMPT: "unsubscribed before the retry",
    ReasonCode.FORWARDED: "forwarded to the subscription's new route",
    ReasonCode.PRUNED: "pruned",
    ReasonCode.SPLIT: "too large for the receiver; its {} events are sent in smaller digests",
    ReasonCode.GAVE_UP: "no retry follows attempt {}",
    ReasonCode.OPERATOR: "by the operator",
    ReasonCode.DESCRIBED: "{}",
}


class Reason(Struct, frozen=True):
    code: ReasonCode
    data: str = ""

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(ReasonCode.DESCRIBED, text)

    @classmethod
    def decode_column(cls, stored: str) -> Self:
        code, _, data = stored.partition(":")
        return cls(ReasonCode(code), data)

    def encode_column(self) -> str:
        """Return the form that the ledger stores: `code`, or `code:data`."""
        return f"{self.code}:{self.data}" if self.data else self.code.value

    def __str__(self) -> str:
        return _TEMPLATES[self.code].format(self.data)


def render_reason(stored: str | None) -> str:
    return str(Reason.decode_column(stored)) if stored else ""


class HoldKind(StrEnum):
    """The values are public: `hold` in `status --json`, and a metric label."""

    PAUSED = "paused"
    COALESCING = "gather"
    AGENT_BUDGET = "agent-budget"
    TEAM_BUDGET = "team-budget"
    BUSY = "busy"
    BLOCKED = "blocked"
    DRAFTING = "drafting"
    LIMITED = "limited"
    GONE = "gone"
    TRANSPORT = "held"  # the transport declined for now, and did not name an agent state
    RETRY = "retry"
    UNKNOWN_RESULT = "unknown"
    FAILED = "failed"  # its turn failed
    OTHER_TURN = "turn"  # another route has the agent's turn
    DISABLED = "disabled"  # its receiver is gone; new events do not make the route due


BUDGET_HOLDS = frozenset({HoldKind.AGENT_BUDGET, HoldKind.TEAM_BUDGET})
BACKOFF_HOLDS = frozenset({HoldKind.RETRY, HoldKind.UNKNOWN_RESULT, HoldKind.FAILED})


class Hold(Struct, frozen=True):
    kind: HoldKind
    reason: Reason
    until: float | None  # None only for a pause or a disabled route, which `resume` ends
