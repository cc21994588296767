"""The mail log: the team's messages and Task moves in one sequence, as the operator reads them."""

from typing import Literal, get_args

from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.mail import Mail
from wake_daemon.core.tasks import TaskMove

EntryKind = Literal["message", "task", "move"]
ENTRY_KINDS: tuple[str, ...] = get_args(EntryKind)
MOVE_SEPARATOR = "/"  # a move's entry id is its Task's id, this, and its sourceEventId


class MailLogEntry(JsonModel):
    id: str
    kind: EntryKind
    at: str | None
    message: Mail  # for a move, its Task in the current state and without the body
    move: TaskMove | None = None
    thread: str | None = None

    @property
    def assignee(self) -> str | None:
        assignee = (self.message.task or {}).get("assignee")
        return assignee if isinstance(assignee, str) else None

    @property
    def sender(self) -> str | None:
        return self.move.actor if self.move else self.message.sender

    @property
    def recipient(self) -> str | None:
        """The address of a message, or the party of a Task that did not make the move."""
        if not self.move:
            return self.message.to
        if self.move.actor != self.message.sender:
            return self.message.sender
        return self.assignee or self.message.to

    @property
    def searchable_text(self) -> str:
        if self.move:
            texts = [self.move.note]
        else:
            texts = [] if self.message.retracted else [self.message.subject, self.message.body]
        return "\n".join(filter(None, [self.sender, self.recipient, *texts]))


class MailLogPage(JsonModel):
    entries: list[MailLogEntry]  # oldest first
    more: bool  # older entries match too; newer ones, if the page was requested with `after`
    next_before: str | None  # the `before` argument for the older entries, if there are any
    next_after: str  # the `after` argument for the entries that follow this page


def build_move_id(task_id: str, source_event_id: str) -> str:
    return f"{task_id}{MOVE_SEPARATOR}{source_event_id}"


def split_entry_id(entry_id: str) -> tuple[str, str]:
    """Return the message id, and the move's sourceEventId or an empty string."""
    message_id, _, source_event_id = entry_id.partition(MOVE_SEPARATOR)
    return message_id, source_event_id
