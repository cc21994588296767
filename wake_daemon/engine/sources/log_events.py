"""The four event types of GraphLog: the text of each, and when it is stale."""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence

from wake_daemon.core import limits, stale_events
from wake_daemon.core.events import GRANT, MAIL, PULSE, TASK, Event
from wake_daemon.core.json_models import Json, Malformed
from wake_daemon.core.mail import HIGH, RETRACTED_TEXT, Message
from wake_daemon.core.prompt import quote_text, sanitize_line
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.engine.event_types import ClaimedEvent, EventType
from wake_daemon.engine.scheduler import list_next_message_ids
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import messages, permissions
from wake_daemon.store.ledger import traces
from wake_daemon.store.stores import Stores

_CODES_OF_SEEN_MAIL = (ReasonCode.ALREADY_READ, ReasonCode.ARCHIVED)


def _format_field(event: Event, key: str) -> str:
    return sanitize_line(event.payload.get(key), limits.MAX_NAME_LENGTH)


def _describe_mail(event: Event) -> str:
    payload = event.payload
    noun = "reply" if payload["isReplyTo"] else "message"
    if payload.get("isTask"):
        noun = "Task"
    if payload["isBroadcast"]:
        noun = f"broadcast {noun}"
    if "role" in payload:
        noun = f"{noun} for {_format_field(event, 'role')}"
    if event.urgency == HIGH:
        noun = f"urgent {noun}"
    sender, message_id = _format_field(event, "from"), _format_field(event, "messageId")
    return f"{noun} from {sender}: {quote_text(payload['subject'])} ({message_id})"


async def _find_stale_mail(
    tx: Transaction, stores: Stores, events: Sequence[ClaimedEvent]
) -> dict[int, Reason]:
    message_ids = [claimed.event.message_id for claimed in events]
    mail = await messages.load_messages(tx, message_ids)
    shared_ids: dict[str, list[str]] = defaultdict(list)
    for claimed in events:
        if claimed.event.payload["isBroadcast"] or "role" in claimed.event.payload:
            shared_ids[claimed.agent].append(claimed.event.message_id)
    receipts = {
        name: await messages.load_receipts(tx, ids, name) for name, ids in shared_ids.items()
    }
    blocks = await permissions.load_blocks(tx, shared_ids)
    # After a restore, a schedule sends its message again, and this event is its only wake.
    returning_ids = set()
    missing = [each for each, key in zip(events, message_ids, strict=True) if key not in mail]
    for sender in {str(claimed.event.payload.get("from")) for claimed in missing}:
        returning_ids |= await list_next_message_ids(tx, sender, stores.clock.get_time())
    reasons = {}
    for claimed, message_id in zip(events, message_ids, strict=True):
        event, agent, message = claimed.event, claimed.agent, mail.get(message_id)
        if isinstance(message, Malformed) or message_id in returning_ids:
            continue
        receipt = receipts.get(agent, {}).get(message_id)
        reason = stale_events.get_stale_mail_reason(message, receipt)
        if claimed.is_repeat and reason and reason.code in _CODES_OF_SEEN_MAIL:
            reason = None
        if message and message.retracted:  # a repeated attempt still carries the event
            event.payload["subject"] = RETRACTED_TEXT
        if message and (message.sender, agent) in blocks and message.is_shared:
            reason = reason or Reason(ReasonCode.SENDER_BLOCKED)
        if message and not reason:
            reason = stale_events.get_stale_task_reason(message, agent)
            reason = reason or stale_events.get_stale_offer_reason(event, message, receipt)
        if reason:
            reasons[claimed.id] = reason
    return reasons


def _describe_move(event: Event) -> str:
    task_id, previous_state, new_state, actor = (
        _format_field(event, key) for key in ("taskId", "previousState", "newState", "actor")
    )
    if "subject" in event.payload:  # only on a model route
        task_id = f"{quote_text(event.payload['subject'])} ({task_id})"
    text = f"Task {task_id} moved from {previous_state} to {new_state}"
    if stale_events.is_requeue(event):
        return f"{text}, because the lease of {_format_field(event, 'assignee')} expired"
    return f"{text} by {actor}" if event.payload.get("actor") else text


async def _find_stale_moves(
    tx: Transaction, stores: Stores, events: Sequence[ClaimedEvent]
) -> dict[int, Reason]:
    """The end of a Task is stale for an agent that has never been told of the Task."""
    reasons = {}
    for claimed in events:
        event, agent = claimed.event, claimed.agent
        if stale_events.is_self_authored(event, agent):  # see `model_events.classify_moves`
            reasons[claimed.id] = Reason(ReasonCode.SELF_AUTHORED)
        if not stale_events.is_task_withdrawal(event, agent):
            continue
        task_id = event.payload["taskId"]
        message = (await messages.load_messages(tx, [task_id])).get(task_id)
        is_unread = isinstance(message, Message) and not (message.read_at or message.archived_at)
        if is_unread and await stores.ledger.run_short_read(
            traces.is_unannounced, task_id, claimed.route_id, agent
        ):
            reasons[claimed.id] = Reason(ReasonCode.TASK_UNANNOUNCED)
    return reasons


def _describe_grant(event: Event) -> str:
    return f"{_format_field(event, 'grantedBy')} granted you {_format_field(event, 'scope')}"


async def _find_stale_grants(
    tx: Transaction, stores: Stores, events: Sequence[ClaimedEvent]
) -> dict[int, Reason]:
    existing_ids = set(
        await permissions.filter_existing_grants(
            tx, [claimed.event.source_id for claimed in events]
        )
    )
    blocks = await permissions.load_blocks(tx, {claimed.agent for claimed in events})
    reasons = {}
    for claimed in events:
        if claimed.event.source_id not in existing_ids:
            reasons[claimed.id] = Reason(ReasonCode.REVOKED)
        elif (claimed.event.payload["grantedBy"], claimed.agent) in blocks:
            reasons[claimed.id] = Reason(ReasonCode.SENDER_BLOCKED)
    return reasons


def _describe_pulse(event: Event) -> str:
    """Neo encodes a note in some pulse ids: `<source>.<base64url JSON>`."""
    source, _, encoded = event.payload["pulseId"].partition(".")
    try:
        note: Json = json.loads(base64.urlsafe_b64decode(encoded + "=="))
        if note.pop("source") != source:
            return "heartbeat"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "heartbeat"
    details = ", ".join(f"{key}: {value}" for key, value in note.items())
    return f"heartbeat ({sanitize_line(source, 30)}): {quote_text(details, 300)}"


LOG_EVENT_TYPES = {
    MAIL: EventType(_describe_mail, _find_stale_mail),
    TASK: EventType(_describe_move, _find_stale_moves),
    GRANT: EventType(_describe_grant, _find_stale_grants),
    PULSE: EventType(_describe_pulse),
}
