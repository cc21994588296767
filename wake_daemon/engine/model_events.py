"""What a model route needs from the graph: the texts of events, and which ones can be deferred."""

from collections.abc import Sequence

from wake_daemon.core import model_prompt, prompt
from wake_daemon.core.delivery import QueuedEvent, WakeContent
from wake_daemon.core.events import MAIL, TASK, Event
from wake_daemon.core.mail import Message
from wake_daemon.core.reasons import ReasonCode
from wake_daemon.core.stale_events import is_requeue
from wake_daemon.core.tasks import OPEN_TASK_STATES
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import listings, messages, notes, tasks
from wake_daemon.store.graph.mail_queries import MailQuery
from wake_daemon.store.ledger.event_queue import QueueEntry

TEXT_BATCH_SIZE = 10  # each text can be a megabyte
MAX_QUIET_MAIL_SCAN = 50
MAX_SUBJECT_LENGTH = 80


async def load_content(tx: Transaction, agent: str, queued: Sequence[QueuedEvent]) -> WakeContent:
    """Load the texts that one prompt can hold, and add its Task's subject to each move."""
    events = prompt.select_most_urgent(
        [each.event for each in queued], model_prompt.MAX_LISTED_EVENTS
    )
    moves = [event for event in events if event.kind == TASK]
    task_messages = await messages.load_messages(tx, {move.payload["taskId"] for move in moves})
    for move in moves:
        if isinstance(message := task_messages.get(move.payload["taskId"]), Message):
            move.payload["subject"] = prompt.sanitize_line(
                message.subject or "", MAX_SUBJECT_LENGTH
            )
    texts: dict[str, str] = {}
    for start in range(0, len(events), TEXT_BATCH_SIZE):
        if sum(map(len, texts.values())) < 2 * model_prompt.MAX_PROMPT_BYTES:
            texts |= await _load_texts(tx, events[start : start + TEXT_BATCH_SIZE])
    query = MailQuery(owner=agent, status="unread", limit=MAX_QUIET_MAIL_SCAN)
    unread_ids = {key.message_id for key in await listings.find_mail(tx, query)}
    other_mail = await messages.load_messages(tx, unread_ids - {each.message_id for each in events})
    quiet_mail = [
        message
        for message in other_mail.values()
        if isinstance(message, Message) and message.wake_suppressed and not message.retracted
    ]
    return WakeContent(texts, len(quiet_mail))


async def _load_texts(tx: Transaction, events: Sequence[Event]) -> dict[str, str]:
    move_ids = [event.source_id for event in events if event.kind == TASK]
    texts = dict.fromkeys(move_ids, "") | await notes.load_note_texts(tx, move_ids)
    mail_events = [event for event in events if event.kind == MAIL]
    mail = await messages.load_messages(tx, [each.message_id for each in mail_events], body=True)
    for event in mail_events:
        if isinstance(message := mail.get(event.message_id), Message):
            noted_moves = await notes.list_task_notes(
                tx, None if message.retracted else message.previous_task_ids
            )
            texts[event.source_id] = model_prompt.format_message_text(message, noted_moves)
    return {key: text for key, text in texts.items() if len(text) < model_prompt.MAX_PROMPT_BYTES}


async def classify_moves(tx: Transaction, entries: list[QueueEntry]) -> None:
    """Replace each of `entries` whose move is deferred or urgent on its model route."""
    for index, entry in enumerate(entries):
        subscription, event, drop_reason, *_ = entry
        if event.kind != TASK or not subscription.is_for_model:
            continue
        has_ended = event.payload["newState"] not in OPEN_TASK_STATES
        if drop_reason:
            # Cancelling a group's last Task must release its deferred results, even those
            # that an attempt is about to defer. The attempt that this entry causes drops it.
            is_own = drop_reason.code is ReasonCode.SELF_AUTHORED
            is_originator = event.payload["originator"] == subscription.owner
            task_group = is_own and is_originator and has_ended and await _get_task_group(tx, event)
            if task_group and not await tasks.has_open_task_in_group(
                tx, subscription.owner, task_group
            ):
                entries[index] = entry._replace(drop_reason=None)
        elif await are_all_deferrable(tx, subscription.owner, [event]):
            entries[index] = entry._replace(is_deferred=True)
        elif has_ended and event.payload["assignee"] == subscription.owner:
            entries[index] = entry._replace(is_urgent=True)  # it may be working on that Task


async def are_all_deferrable(tx: Transaction, agent: str, events: Sequence[Event]) -> bool:
    """Return whether each is a claim, a requeue, or a result in an open group of `agent`."""
    if not all(event.kind == TASK for event in events):
        return False
    for event in events:
        if is_requeue(event):
            # A shared Task is announced again as mail. A direct one has only this event.
            message = await messages.find_message(tx, event.payload["taskId"])
            if message and message.to != agent:
                continue
        if event.payload["originator"] != agent:
            return False
        previous_state, new_state = event.payload["previousState"], event.payload["newState"]
        if (previous_state, new_state) == ("Submitted", "Working"):
            continue
        task_group = new_state == "Completed" and await _get_task_group(tx, event)
        if not task_group or not await tasks.has_open_task_in_group(tx, agent, task_group):
            return False
    return True


async def _get_task_group(tx: Transaction, move: Event) -> str | None:
    task_id = move.payload["taskId"]
    message = (await messages.load_messages(tx, [task_id])).get(task_id)
    task = message.task if isinstance(message, Message) else None
    task_group = task.get("taskGroup") if isinstance(task, dict) else None
    return task_group if isinstance(task_group, str) else None
