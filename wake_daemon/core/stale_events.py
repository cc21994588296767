"""The rules by which a matched event stops being worth a turn."""

from collections.abc import Collection, Mapping, Sequence

from wake_daemon.core.delivery import QueuedEvent
from wake_daemon.core.digest_state import Digest
from wake_daemon.core.evaluator import get_mismatch_reason
from wake_daemon.core.events import GRANT, TASK, TRIGGERS, Event
from wake_daemon.core.mail import Message, ReceiptFlags
from wake_daemon.core.names import format_offer_id
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.core.tasks import OPEN_TASK_STATES

# An unsubscribed or deleted message can be queued again, and then costs its turn after all.
_REASONS_WITHOUT_SAVING = (ReasonCode.SELF_AUTHORED, ReasonCode.UNSUBSCRIBED, ReasonCode.DELETED)


def is_self_authored(event: Event, agent: str) -> bool:
    key = {TASK: "actor", GRANT: "grantedBy"}.get(event.kind)
    return key is not None and event.payload.get(key) == agent


def is_unsubscribed(event: Event, subscriptions: Sequence[Subscription]) -> bool:
    """Return whether none of a route's `subscriptions` matches `event` any more."""
    if event.kind not in TRIGGERS.values():
        return not subscriptions
    return all(get_mismatch_reason(subscription, event) for subscription in subscriptions)


def get_stale_mail_reason(message: Message | None, receipt: ReceiptFlags | None) -> Reason | None:
    if message is None:
        return Reason(ReasonCode.DELETED)
    if message.retracted:
        return Reason(ReasonCode.RETRACTED)
    if (receipt or message).read_at:
        return Reason(ReasonCode.ALREADY_READ)
    if (receipt or message).archived_at:
        return Reason(ReasonCode.ARCHIVED)
    return None


def get_stale_task_reason(message: Message, agent: str) -> Reason | None:
    """Return why `agent` can no longer act on the Task that `message` announces, if so."""
    if not isinstance(message.task, dict) or not message.last_modified_at:
        return None
    if message.task.get("state") not in OPEN_TASK_STATES:
        return Reason(ReasonCode.TASK_ENDED)
    if message.is_shared and message.task.get("assignee") not in (None, agent):
        return Reason(ReasonCode.TASK_CLAIMED)
    return None


def get_stale_offer_reason(
    event: Event, message: Message, receipt: ReceiptFlags | None
) -> Reason | None:
    """Return a reason if `event` announced a shared Task by a receipt that no longer exists."""
    if not event.payload.get("isTask") or not message.is_shared:
        return None
    if receipt:
        is_current = format_offer_id(event.message_id, receipt.offer_number) == event.source_id
    else:  # Neo writes a broadcast's receipts after the message, or not at all
        is_current = message.is_broadcast
    return None if is_current else Reason(ReasonCode.OFFER_MOVED)


def is_requeue(move: Event) -> bool:
    return (move.payload["previousState"], move.payload["newState"]) == ("Working", "Submitted")


def is_task_withdrawal(move: Event, agent: str) -> bool:
    """Return whether `move` ends a Task that `agent` was sent and never started."""
    return bool(
        move.payload["previousState"] == "Submitted"
        and move.payload["newState"] not in OPEN_TASK_STATES
        and move.payload["originator"] != agent
    )


def count_saved_turns(drop_reasons: Collection[Reason], digest: Digest | None) -> int:
    """Return how many dropped events of `digest` would each have cost a turn, and cost none."""
    if digest and digest.may_have_arrived:
        return 0
    return sum(reason.code not in _REASONS_WITHOUT_SAVING for reason in drop_reasons)


def has_unsubscribed_move(events: Sequence[QueuedEvent], stale: Mapping[int, Reason]) -> bool:
    """A new subscription gets the unread mail, but no move from before it existed."""
    unsubscribed = Reason(ReasonCode.UNSUBSCRIBED)
    return any(each.event.kind == TASK and stale.get(each.id) == unsubscribed for each in events)


def get_attempted_ids(events: Sequence[QueuedEvent], digest: Digest, added_count: int) -> set[int]:
    """Return the `events` of `digest` that may have arrived. The last `added_count` are new."""
    earlier_events = events[: len(events) - added_count] if digest.may_have_arrived else ()
    return {queued.id for queued in earlier_events}


def select_events_to_remove(
    events: Sequence[QueuedEvent], stale: Mapping[int, Reason], digest: Digest, added_count: int
) -> dict[int, Reason]:
    """Return the `stale` events that leave `digest` before its next attempt.

    The last `added_count` of `events` were in no earlier attempt.
    """
    removed = {queued.id: stale[queued.id] for queued in events if queued.id in stale}
    if not digest.may_have_arrived:
        return removed
    if digest.unknown_count and len(removed) < len(events):
        # The receiver may have the first copy, so the second must equal it. Neither has own moves.
        return {key: each for key, each in removed.items() if each.code is ReasonCode.SELF_AUTHORED}
    # A new subscription enqueues UNSUBSCRIBED mail again, which would announce these twice.
    final = Reason(ReasonCode.UNSUBSCRIBED_AFTER_ATTEMPT)
    attempted_ids = get_attempted_ids(events, digest, added_count)
    return {
        key: final if reason.code is ReasonCode.UNSUBSCRIBED and key in attempted_ids else reason
        for key, reason in removed.items()
    }
