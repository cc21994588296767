"""What a route with a text format needs from the graph: the start of each body and note."""

from collections.abc import Sequence

from wake_daemon.core import prompt, text_formats
from wake_daemon.core.delivery import QueuedEvent, WakeContent
from wake_daemon.core.events import MAIL, TASK
from wake_daemon.core.mail import Message
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import messages, notes

MAX_TEXT_LENGTH = 2 * text_formats.EXCERPT_LENGTHS[0]  # longer, so that truncation is noticed


async def load_excerpts(tx: Transaction, queued: Sequence[QueuedEvent]) -> WakeContent:
    """Load one text at a time, since each can be a megabyte. Add its subject to each move."""
    texts = {}
    for event in text_formats.select_listed_events(each.event for each in queued):
        if event.kind not in (MAIL, TASK):
            continue
        message_id = event.payload["taskId"] if event.kind == TASK else event.message_id
        loaded = await messages.load_messages(tx, [message_id], body=event.kind == MAIL)
        if not isinstance(message := loaded.get(message_id), Message) or message.retracted:
            continue
        subject = message.subject or ""
        if event.kind == TASK:
            event.payload["subject"] = subject
            text = (await notes.load_note_texts(tx, [event.source_id])).get(event.source_id, "")
        elif prompt.is_quoted_whole(subject):
            text = message.body_text or ""
        else:  # the event's line shortens the subject, which may be the whole question
            text = f"{subject}\n{message.body_text or ''}"
        texts[event.source_id] = text.strip()[:MAX_TEXT_LENGTH]
    return WakeContent(texts)
