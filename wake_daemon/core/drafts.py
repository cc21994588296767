"""A message before it is sent: the arguments of a send, and their validation."""

from collections.abc import Sequence
from typing import NamedTuple

from wake_daemon.core import limits, names, times
from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.json_models import Json, JsonModel
from wake_daemon.core.mail import PRIORITIES
from wake_daemon.core.tasks import build_task


class Draft(JsonModel):
    """Holds nothing that depends on the time of the send, so it can be stored and compared."""

    to: str
    subject: str
    body: str = ""
    priority: str = "normal"
    task: Json | bool = False
    ttl: times.Duration | None = None
    task_group: str | None = None
    reply_to: str | None = None
    thread: str | None = None
    tags: Sequence[str] = ()
    quiet: bool = False
    tickets: Sequence[str] = ()
    origin_session: str | None = None
    sessions: Sequence[str] = ()


class NewMessage(NamedTuple):
    properties: Json
    links: list[tuple[str, str]]  # (edge type, node id)


def build_message(draft: Draft, sender: str, now: float, is_neo: bool) -> NewMessage:
    """Validate `draft`, and return its stored form for a send at `now`."""
    subject, thread, session = draft.subject, draft.thread, draft.origin_session
    if not limits.validate_text("subject", subject, limits.MAX_SUBJECT_LENGTH).strip():
        raise Refused("the subject is empty; expected at least one non-blank character")
    priority = parse_choice("priority", draft.priority, PRIORITIES)
    recipient = names.normalize_address(draft.to, sender)
    properties: Json = {
        "name": subject,
        "subject": subject,
        "bodyText": limits.validate_text("body", draft.body, limits.MAX_BODY_LENGTH),
        "priority": priority,
        "sentAt": times.format_iso(now),
        "readAt": None,
        "from": sender,
        "to": recipient,
        "inReplyTo": draft.reply_to or None,
        "partOfThread": limits.validate_name("thread", thread) if thread else None,
        "taggedConcepts": names.normalize_tags(draft.tags or (), is_neo),
        "wakeSuppressed": draft.quiet,
        "sharedEntity": True,
    }
    if properties["taggedConcepts"] and not is_neo:
        properties["tagFormat"] = names.TAG_FORMAT
    if new_task := build_task(draft.task, draft.ttl, draft.task_group or None, now):
        properties["task"] = new_task
    is_direct = recipient.startswith(("@", "AGENT:")) and recipient != names.BROADCAST
    if draft.quiet and is_direct and (priority == "high" or new_task):
        raise Refused("a direct Task or high-priority message must be allowed to wake; omit quiet")
    if draft.quiet and new_task and names.is_role(recipient) and not is_neo:
        raise Refused(f"a Task for {recipient} must be allowed to wake a member; omit quiet")
    if draft.tickets:
        properties["relatedTickets"] = sorted(set(limits.validate_names("ticket", draft.tickets)))
    targets_by_edge_type = {
        "TAGGED_CONCEPT": properties["taggedConcepts"],
        "REFERENCES_TICKET": properties.get("relatedTickets", ()),
        "ORIGINATES_IN": [session and limits.validate_name("session", session)],
        "RELATED_SESSION": dict.fromkeys(limits.validate_names("session", draft.sessions)),
    }
    links = [
        (edge_type, target)
        for edge_type, targets in targets_by_edge_type.items()
        for target in targets
        if target
    ]
    return NewMessage(properties, links)
