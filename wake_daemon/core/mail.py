"""The stored form and the API form of messages."""

from typing import Any

from msgspec import field

from wake_daemon.core.json_models import Json, JsonModel, TaskJson
from wake_daemon.core.names import BROADCAST, is_role
from wake_daemon.core.tasks import OPEN_TASK_STATES, TaskMove, redact_task

LOW, NORMAL, HIGH = range(3)
PRIORITIES = {"low": LOW, "normal": NORMAL, "high": HIGH}
RETRACTED_TEXT = "[retracted by sender]"

WAKING_SCOPES = ("CAN_REPLY_TO", "CAN_READ_INBOX_OF", "CAN_READ_MEMORIES_OF")
SCOPES = (*WAKING_SCOPES, "CAN_READ_SESSIONS_OF", "BLOCKED_BY")


class ReceiptFlags(JsonModel):
    """A recipient's flags, stored on its receipt if it has one and otherwise on the message."""

    read_at: str | None = None
    archived_at: str | None = None
    offer_number: int = 1  # above 1 on the receipt of a Task that is offered to its agent again


class Message(ReceiptFlags):
    """The properties of a MESSAGE node. Other writers may omit any of them."""

    subject: str | None = None
    body_text: str | None = None
    priority: str | None = None
    sent_at: str | None = None
    sender: str | None = field(name="from", default=None)
    to: str | None = None
    in_reply_to: str | None = None
    part_of_thread: Any = None
    tagged_concepts: list[str] | None = None
    related_tickets: list[Any] | None = None
    wake_suppressed: Any = None
    retracted: Any = None
    task: Any = None
    last_modified_at: Any = None
    # Set by `task assign`. They grant access to notes, so they are outside the sender's `task`.
    previous_task_ids: list[str] | None = None  # oldest first
    next_task_id: str | None = None

    @property
    def is_broadcast(self) -> bool:
        return self.to == BROADCAST

    @property
    def is_shared(self) -> bool:
        """Whether it is for several agents, each of which then has a receipt."""
        return self.is_broadcast or is_role(self.to)

    @property
    def is_open_task(self) -> bool:
        return (self.visible_task or {}).get("state") in OPEN_TASK_STATES

    @property
    def is_submitted_task(self) -> bool:
        return (self.visible_task or {}).get("state") == "Submitted"

    @property
    def visible_task(self) -> Json | None:
        """The Task as readers see it. Neo and earlier versions retract without changing it."""
        if not isinstance(self.task, dict):
            return None
        return redact_task(self.task) if self.retracted else self.task


class SendResult(JsonModel):
    message_id: str
    sent_at: str
    priority: str
    status: str
    warning: str | None = None


class Mail(JsonModel):
    """A message with one reader's flags. Listings omit the notes, and by default the body."""

    message_id: str
    subject: str
    priority: str
    sent_at: str | None
    read_at: str | None
    sender: str | None = field(name="from")
    to: str | None
    body: str | None = None
    in_reply_to: str | None = None
    part_of_thread: str | None = None
    tagged_concepts: list[str] | None = None
    task: TaskJson | None = None
    wake_suppressed: bool = False
    related_tickets: list[str] | None = None
    archived_at: str | None = None
    retracted: bool = False
    previous_task_ids: list[str] | None = None
    next_task_id: str | None = None
    notes: list[TaskMove] | None = None  # the moves that have one, oldest first


class OfferDetails(JsonModel):
    """The latest offer of a role's Task to one member."""

    agent: str
    state: str  # open, declined, missed or lease_expired
    at: str


class TaskDetails(Mail, kw_only=True):
    """The operator's view of a Task. Its notes are in `moves`."""

    moves: list[TaskMove]
    lease_expires_at: str | None = None
    offers: list[OfferDetails] = []  # while it is Submitted, oldest first


class MailPage(JsonModel):
    """One page of a listing, as the command line, HTTP and MCP return it."""

    messages: list[Mail]
    more: bool = False  # older messages match too
    next_before: str | None = None  # the `before` argument for the next page
    skipped: int = 0  # newer matching messages that `offset` left out


class MailList(list[Mail]):
    """A `MailPage` as a list, which the Python API returns."""

    next_before: str | None = None
    skipped: int = 0

    @property
    def more(self) -> bool:
        return self.next_before is not None

    def truncate(self, count: int) -> None:
        """Keep the first `count` messages, and leave the others to the next page."""
        del self[count:]
        self.next_before = self[-1].message_id

    def to_page(self) -> MailPage:
        return MailPage(list(self), self.more, self.next_before, self.skipped)


class MarkResult(JsonModel):
    message_id: str
    status: str
    read_at: str | None = None
    archived_at: str | None = None
    retracted: bool = False


def build_mail_view(message_id: str, message: Message, flags: ReceiptFlags, *, body: bool) -> Mail:
    return Mail(
        message_id,
        message.subject or "",
        message.priority or "normal",
        message.sent_at,
        flags.read_at,
        message.sender,
        message.to,
        body=(message.body_text or "") if body else None,
        in_reply_to=message.in_reply_to,
        part_of_thread=message.part_of_thread if isinstance(message.part_of_thread, str) else None,
        tagged_concepts=message.tagged_concepts or None,
        task=message.visible_task,
        wake_suppressed=bool(message.wake_suppressed),
        related_tickets=message.related_tickets,
        archived_at=flags.archived_at,
        retracted=bool(message.retracted),
        previous_task_ids=message.previous_task_ids,
        next_task_id=message.next_task_id,
    )
