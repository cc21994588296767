"""Hides the ledger's copies of retracted mail: subjects, and output that may repeat them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from wake_daemon.core import names
from wake_daemon.core.events import ALERT, Event
from wake_daemon.core.mail import RETRACTED_TEXT, Message
from wake_daemon.store.db import Database
from wake_daemon.store.graph import messages
from wake_daemon.store.ledger import traces
from wake_daemon.store.stores import Stores

# A failed command's reason quotes its last line of output, which may repeat a subject.
_COMMAND_OUTPUT = re.compile(r'(exit status \d+): "[^"]*"')
# A stall's notices and alert have the Task's id in their sourceEventId, and quote its subject.
_STALL_SOURCE_ID = re.compile(r"(?:STALL|ALERT:stalled):(MESSAGE:[^:]+):")
_STALLED_SUBJECT = re.compile(r'Task "[^"]*"')


class OutputFilter(NamedTuple):
    replacements: Mapping[str, str]

    def redact_text(self, text: str) -> str:
        return _COMMAND_OUTPUT.sub(lambda match: self.replacements.get(match[0], match[0]), text)


async def load_output_filter(
    stores: Stores, texts_by_agent: Iterable[tuple[str | None, str | None]]
) -> OutputFilter:
    """Return the filter for these texts. It reads no store unless one of them quotes output."""
    quoted = {
        (agent, match[0])
        for agent, text in texts_by_agent
        for match in _COMMAND_OUTPUT.finditer(text or "")
        if agent
    }
    if not quoted:
        return OutputFilter({})
    sources = await stores.ledger.run_read(
        traces.find_sources_by_reason,
        list({agent for agent, _ in quoted}),
        list({reason for _, reason in quoted}),
    )
    retracted_ids = await find_retracted_ids(stores.graph, {key for _, key in sources})
    return OutputFilter(
        {
            reason: _COMMAND_OUTPUT.sub(r"\1 (output hidden: mail was retracted)", reason)
            for reason, message_id in sources
            if message_id in retracted_ids
        }
    )


async def find_retracted_ids(graph: Database, source_ids: Collection[str]) -> set[str]:
    """Return those of `source_ids` that are about retracted mail."""
    message_ids = {source_id: _parse_message_id(source_id) for source_id in source_ids}
    if not message_ids:
        return set()
    mail = await graph.run_read(messages.load_messages, set(message_ids.values()))
    return {
        source_id
        for source_id, message_id in message_ids.items()
        if isinstance(message := mail.get(message_id), Message) and message.retracted
    }


def _parse_message_id(source_id: str) -> str:
    if match := _STALL_SOURCE_ID.match(source_id):
        return match[1]
    return names.strip_offer_number(source_id)


async def redact_events(graph: Database, events: Collection[Event]) -> None:
    """Edit the payloads of `events`, which were loaded from the ledger, for display."""
    retracted_ids = await find_retracted_ids(graph, [event.source_id for event in events])
    for event in events:
        payload, is_retracted = event.payload, event.source_id in retracted_ids
        if is_retracted and "subject" in payload:
            payload["subject"] = RETRACTED_TEXT
        if is_retracted and "text" in payload:
            payload["text"] = _STALLED_SUBJECT.sub(f'Task "{RETRACTED_TEXT}"', payload["text"])
        # An alert does not record the wake that failed, so its mail cannot be checked.
        if event.kind == ALERT and "text" in payload:
            payload["text"] = _COMMAND_OUTPUT.sub(r"\1", payload["text"])
