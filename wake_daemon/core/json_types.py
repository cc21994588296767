"""The fields of the JSON objects that the code passes as dictionaries.

They type the Python API and the OpenAPI document. Nothing is decoded with them, because other
writers of the graph may add keys.
"""

from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict

from wake_daemon.core.json_models import EventJson, Json, refer_to_schema


class Task(TypedDict, total=False):
    """A message's Task. Any other key is the sender's."""

    state: str
    assignee: str | None
    expiresAt: str | None
    taskGroup: str


class NewTask(TypedDict, total=False):
    """The Task of a send. Any other key is stored as it is."""

    state: str
    ttl: float | str
    expiresAt: str
    taskGroup: str


class MailFilters(TypedDict, total=False):
    """The mail that a subscription matches. A message must pass every filter."""

    priority: str | None
    senderFilter: list[str] | None
    inReplyToFilter: list[str] | None
    taggedConcepts: list[str] | None


class RouteMetadata(TypedDict, total=False):
    """A subscription's destination and options. Adapters other than `webhook` add keys."""

    adapter: str
    url: str
    coalesceWindow: float | str | None
    forModel: bool | None
    format: str | None
    alerts: bool | None


class StoredSubscription(TypedDict):
    """A subscription, without its signing keys and with its URL redacted."""

    id: str
    agentIdentity: str
    trigger: NotRequired[str]
    harnessTarget: NotRequired[str]
    harnessTargetMetadata: NotRequired[RouteMetadata | None]
    filters: NotRequired[MailFilters | None]
    status: NotRequired[str | None]
    createdAt: NotRequired[str | None]
    updatedAt: NotRequired[str | None]
    tagFormat: NotRequired[int]
    # The properties of every node in Neo's graph:
    name: NotRequired[str]
    description: NotRequired[str]
    userId: NotRequired[str | None]
    sharedEntity: NotRequired[bool]


class HeldPermission(TypedDict):
    target: str
    scope: str


class GivenPermission(TypedDict):
    grantedTo: str
    scope: str


_Sender = TypedDict("_Sender", {"from": str | None})


class MailPayload(_Sender):
    messageId: str
    subject: str
    priority: str
    sentAt: str | None
    taggedConcepts: list[str]
    isReplyTo: str | None
    isBroadcast: bool
    isTask: NotRequired[bool]
    role: NotRequired[str]


class TaskPayload(TypedDict):
    taskId: str
    previousState: str
    newState: str
    originator: str
    assignee: str | None
    assignmentAuthority: str | None
    lastModifiedAt: str
    actor: NotRequired[str | None]
    subject: NotRequired[str]  # on a model route


class GrantPayload(TypedDict):
    scope: str
    grantedBy: str
    grantedAt: str


class PulsePayload(TypedDict):
    targetIdentity: str
    pulseId: str


class StallPayload(TypedDict):
    taskId: str
    state: str
    originator: str
    stalledOn: dict[str, str]
    since: str
    stage: str
    text: str


class OpenTaskSummary(TypedDict):
    taskId: str
    state: str
    assignee: str | None


class IdlePayload(TypedDict):
    cycleId: str
    idleSince: str | None
    teamSize: int
    summary: str
    unread: dict[str, int]
    openTasks: list[OpenTaskSummary]


class AlertPayload(TypedDict):
    kind: str
    text: str
    raisedAt: NotRequired[str]
    resolvedAt: NotRequired[str]


class _Envelope(TypedDict):
    schemaVersion: str
    eventId: str
    logId: int
    agentIdentity: str
    subscriptionId: str
    emittedAt: str


class _EventEnvelope(_Envelope):
    sourceEventId: str


class MailEvent(_EventEnvelope):
    """A message or a Task has arrived."""

    eventType: Literal["wake/sent_to_me"]
    payload: MailPayload


class TaskEvent(_EventEnvelope):
    """A Task has moved to another state."""

    eventType: Literal["wake/task_state_changed"]
    payload: TaskPayload


class GrantEvent(_EventEnvelope):
    """The agent was granted a permission."""

    eventType: Literal["wake/permission_granted"]
    payload: GrantPayload


class PulseEvent(_EventEnvelope):
    """Neo has sent a heartbeat pulse."""

    eventType: Literal["wake/heartbeat_pulse"]
    payload: PulsePayload


class StallEvent(_EventEnvelope):
    """An open Task has stalled."""

    eventType: Literal["wake/task_stalled"]
    payload: StallPayload


class IdleEvent(_EventEnvelope):
    """Every agent is idle while work is pending."""

    eventType: Literal["wake/all_idle"]
    payload: IdlePayload


class AlertEvent(_EventEnvelope):
    """An alert was raised or resolved."""

    eventType: Literal["wake/alert"]
    payload: AlertPayload


Event = MailEvent | TaskEvent | GrantEvent | PulseEvent | StallEvent | IdleEvent | AlertEvent


class Gap(TypedDict):
    """Log rows up to `logId` were trimmed or lost in a restore. List unread mail to catch up."""

    eventType: Literal["gap"]
    logId: int


EventPayload = (
    MailPayload
    | TaskPayload
    | GrantPayload
    | PulsePayload
    | StallPayload
    | IdlePayload
    | AlertPayload
)

if TYPE_CHECKING:
    _Event = Event
    _EventPayload = EventPayload
else:  # msgspec cannot generate the schema of a union of TypedDicts
    _Event = EventJson
    _EventPayload = Annotated[Json, refer_to_schema("EventPayload")]


class DigestBucket(TypedDict):
    """The events of one kind in a digest. `latest` is the payload of the newest."""

    count: int
    latest: _EventPayload | None
    latestTs: int | None
    highestPriority: NotRequired[str]
    sources: NotRequired[dict[str, int]]


class DigestPayload(TypedDict):
    totalEvents: int
    prompt: str
    breakdown: dict[str, DigestBucket]
    sourceEventIds: list[str]
    windowMs: int
    events: list[_Event]


class Digest(_Envelope):
    """The body of a wake, as a webhook or a command receives it."""

    eventType: Literal["wake/digest"]
    payload: DigestPayload
