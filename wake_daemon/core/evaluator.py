"""Matching of log rows against subscriptions, shared by the daemon, resync and MCP push."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from zlib import crc32

import msgspec

from wake_daemon.core import limits, names, tasks
from wake_daemon.core.delivery import A2A_TARGET, DAEMON_TARGET
from wake_daemon.core.events import GRANT, MAIL, PULSE, TASK, TRIGGERS, Event
from wake_daemon.core.json_models import OBJECT_DECODER, JsonModel, Malformed, decode_json
from wake_daemon.core.mail import WAKING_SCOPES, Message, ReceiptFlags
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.subscriptions import Subscription, SubscriptionIndex

MAIL_EDGES = ("SENT_TO", "DELIVERED_TO")
MAX_SNAPSHOT_LENGTH = 16_384


class LogRow(msgspec.Struct, gc=False):
    """A log row. An `edges` row includes the current state of its edge."""

    log_id: int
    entity_id: str
    kind: str  # the edge's type, or the row's entity_type
    source: str  # the edge's source, or the row's event_id
    target: str
    data: str  # the JSON of a receipt or a sent message, or the row's event_payload


class LogPage(msgspec.Struct):
    """A range of log rows, with the graph data that is needed to evaluate them."""

    rows: Sequence[LogRow]
    messages: Mapping[str, Message | Malformed]
    audiences: Mapping[str, Collection[str]]  # recipients of broadcasts that have no receipt yet


class Evaluation(msgspec.Struct):
    matches: list[tuple[Subscription, Event]]
    malformed: list[str]


class _Receipt(JsonModel):
    properties: ReceiptFlags


_RECEIPT_DECODER = msgspec.json.Decoder(_Receipt)


def parse_receipt(data: str) -> ReceiptFlags:
    return decode_json(data, _RECEIPT_DECODER).properties


def evaluate_page(
    page: LogPage, index: SubscriptionIndex, forks: Sequence[int], now: str
) -> Evaluation:
    """Match `page` in log order. `forks` are the log ids at which the log was restored."""
    evaluation = Evaluation([], [])
    for row in page.rows:
        try:
            parsed = parse_event(row, page, forks, now)
        except Malformed as error:
            evaluation.malformed.append(f"log row {row.log_id} ({row.entity_id[:80]}): {error}")
            continue
        if parsed:
            event, owners = parsed
            for owner in owners:
                for subscription in select_subscriptions(index.by_owner.get(owner, ()), event):
                    evaluation.matches.append((subscription, event))
    return evaluation


def select_subscriptions(
    subscriptions: Iterable[Subscription], event: Event
) -> Collection[Subscription]:
    """Return those that match `event`. A route gets an event once, so it has one of them."""
    selected: dict[str, Subscription] = {}
    for subscription in subscriptions:
        key = subscription.route or subscription.id
        is_needed = key not in selected or predates_subscription(event, selected[key])
        if is_needed and not get_mismatch_reason(subscription, event):
            selected[key] = subscription
    return selected.values()


def get_mismatch_reason(subscription: Subscription, event: Event) -> Reason | None:
    """Return why `subscription` does not match an `event` of its owner, or None if it matches."""
    is_routine = event.kind == PULSE or (
        event.kind == TASK
        and (event.payload["previousState"], event.payload["newState"]) == ("Submitted", "Working")
    )
    if is_routine and subscription.destination and subscription.destination.text_format:
        return Reason(ReasonCode.NOT_FOR_PERSON)
    if event.kind == PULSE:
        is_daemon_route = subscription.target in (DAEMON_TARGET, A2A_TARGET)
        return None if is_daemon_route else Reason(ReasonCode.OTHER_TARGET)
    if TRIGGERS[subscription.trigger] != event.kind:
        return Reason(ReasonCode.OTHER_TRIGGER)
    if event.kind == MAIL and (
        name := subscription.filters.find_failed_filter(event.payload, subscription.has_neo_tags)
    ):
        return Reason(ReasonCode.FILTERED, name)
    return None


def predates_subscription(event: Event, subscription: Subscription) -> bool:
    """Return whether `event` is older than `subscription`. Unread mail matches at any age."""
    if event.kind == MAIL or event.log_id > subscription.since:
        return False
    # Compaction can remove a subscription's first log row, so compare the timestamps as well.
    return not (event.kind == TASK and "" < subscription.created_at < str(event.happened_at))


def parse_event(
    row: LogRow, page: LogPage, forks: Sequence[int], now: str
) -> tuple[Event, Collection[str]] | None:
    """Return the event of `row` and the agents that it concerns, or None if it is no event."""
    if row.kind in MAIL_EDGES:
        return _parse_mail_row(row, page)
    if row.kind in WAKING_SCOPES:
        # The edge's source is the grantee and its target the granter. Neo assumes the reverse.
        payload = {"scope": row.kind, "grantedBy": row.target, "grantedAt": now}
        return Event(GRANT, row.entity_id, row.log_id, payload), (row.source,)
    if row.kind == TASK:
        return _parse_task_row(row)
    if row.kind == PULSE:
        return _parse_pulse_row(row, forks)
    return None


def build_mail_event(
    message_id: str, message: Message, log_id: int, offer_number: int = 1
) -> Event:
    subject = (message.subject or "")[:200]
    if len(subject) > 100 and not subject.isascii():
        subject = subject.encode("utf-16-le")[:400].decode("utf-16-le", "ignore")
    payload = {
        "messageId": message_id,
        "from": message.sender,
        "subject": subject,
        "priority": message.priority or "normal",
        "sentAt": message.sent_at,
        "taggedConcepts": (message.tagged_concepts or [])[: limits.MAX_LIST_ITEMS],
        "isReplyTo": message.in_reply_to,
        "isBroadcast": message.is_broadcast,
    }
    if isinstance(message.task, dict) and "state" in message.task:
        payload["isTask"] = True
    if names.is_role(message.to):
        payload["role"] = message.to
    return Event(MAIL, names.format_offer_id(message_id, offer_number), log_id, payload)


def get_suppression_reason(message: Message, flags: ReceiptFlags) -> str | None:
    """Return why `message` is no event for the recipient with `flags`, or None if it is one."""
    if message.wake_suppressed:
        return "it was sent as quiet mail"
    return "it was read before the daemon processed it" if flags.read_at else None


def _parse_mail_row(row: LogRow, page: LogPage) -> tuple[Event, Collection[str]] | None:
    message = page.messages.get(row.source)
    if isinstance(message, Malformed):
        raise Malformed(f"{row.source[:80]}: {message}")
    if message is None:
        return None
    flags = parse_receipt(row.data) if row.kind == "DELIVERED_TO" else message
    if get_suppression_reason(message, flags):
        return None
    owners = page.audiences.get(row.source, ()) if row.target == names.BROADCAST else (row.target,)
    return build_mail_event(row.source, message, row.log_id, flags.offer_number), owners


def _parse_task_row(row: LogRow) -> tuple[Event, Collection[str]]:
    if not isinstance(row.source, str) or not 0 < len(row.source) <= limits.MAX_NAME_LENGTH:
        raise Malformed(f"event_id must be text of 1 to {limits.MAX_NAME_LENGTH} characters")
    snapshot = tasks.parse_snapshot(row.entity_id, row.data)
    if len(row.data) > MAX_SNAPSHOT_LENGTH:
        raise Malformed(f"the payload is larger than {MAX_SNAPSHOT_LENGTH} characters")
    payload = decode_json(row.data, OBJECT_DECODER)  # unknown keys are preserved
    del payload["schemaVersion"]
    if actor := snapshot.inferred_actor:
        payload["actor"] = actor
    return Event(TASK, row.source, row.log_id, payload), sorted(snapshot.parties)


def _parse_pulse_row(row: LogRow, forks: Sequence[int]) -> tuple[Event, Collection[str]]:
    prefix, _, suffix = row.entity_id.partition(":")
    identity, _, pulse_id = suffix.rpartition(":")
    if prefix != "HEARTBEAT_PULSE" or not identity or not 0 < len(pulse_id) <= MAX_SNAPSHOT_LENGTH:
        raise Malformed("entity_id is not HEARTBEAT_PULSE:<identity>:<pulseId>")
    # Neo reuses pulse ids and a restored log reuses log ids, so the id includes the fork index.
    fork_index = max(
        (number for number, fork_log_id in enumerate(forks, 1) if fork_log_id < row.log_id),
        default=0,
    )
    source_id = f"PULSE:{fork_index}:{row.log_id}:{crc32(suffix.encode()):08x}"
    payload = {"targetIdentity": identity, "pulseId": pulse_id}
    return Event(PULSE, source_id, row.log_id, payload), (identity,)
