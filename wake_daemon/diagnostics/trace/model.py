"""The parts of a delivery trace, and the state from which they are built."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from wake_daemon.core.agent_state import AgentRecord
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.mail import ReceiptFlags
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.diagnostics.availability import DaemonAvailability
from wake_daemon.store.ledger.traces import EventRecord

# In order of decreasing severity.
TraceOutcome = Literal[
    "dead",
    "waiting",
    "unmatched",
    "dismissed",
    "unknown",
    "woken",
    "deferred",
    "dropped",
    "pruned",
    "ready",
    "scheduled",
]


class TraceStep(JsonModel):
    at: str | None
    kind: str  # committed, matched, held, attempt, sent, retry, unknown, dropped, seen, read...
    text: str


class TraceEntry(JsonModel):
    about: str  # the event's description; empty in a route's entry
    agent: str
    route: str  # its label; empty if no route is involved
    outcome: TraceOutcome = field(name="fate")
    answer: str
    steps: list[TraceStep]
    source_event_id: str | None = None
    event_id: str | None = None
    subject: str | None = None  # of a message, as it was sent; `about` has it as a prompt does


class DeliveryTrace(JsonModel):
    id: str
    kind: str  # message, task, event, wake, agent, timer or watch
    answer: str  # a one-line summary
    entries: list[TraceEntry] = field(name="chapters")
    partial: bool = False  # truncated to MAX_ENTRIES


class AgentEvent(Struct):
    """An event, with one agent's ledger records and receipt."""

    event: Event
    agent: str
    records: Sequence[EventRecord]
    is_quiet: bool = False
    stale_reason: str = ""  # why the event no longer needs a wake for this agent
    receipt: ReceiptFlags = field(default_factory=ReceiptFlags)


class TraceContext(Struct):
    """The current state that all entries of a trace share."""

    now: float
    daemons: DaemonAvailability
    cursor_log_id: int
    history_start: float  # older history may have been pruned
    subscriptions: Mapping[str, Sequence[Subscription]]
    agents: Mapping[str, AgentRecord]  # includes TEAM


class Explanation(NamedTuple):
    """The outcome of an event on one route or stream, with the ledger's steps."""

    outcome: TraceOutcome
    answer: str
    steps: list[TraceStep]
