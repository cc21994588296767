"""Loads the events that a trace explains, each with one agent's records."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from wake_daemon.core import evaluator, log_position, names, stale_events
from wake_daemon.core.digest_state import DELIVERED_STATES
from wake_daemon.core.errors import Refused
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import OBJECT_DECODER, Malformed
from wake_daemon.core.mail import Message
from wake_daemon.core.times import parse_iso
from wake_daemon.diagnostics.retractions import (
    redact_events,
)
from wake_daemon.diagnostics.trace.model import (
    AgentEvent,
)
from wake_daemon.store.graph import messages
from wake_daemon.store.graph import traces as graph_traces
from wake_daemon.store.ledger import traces
from wake_daemon.store.stores import Stores

MAX_ENTRIES = 20  # recipients of a broadcast, moves of a Task, events of a wake
MAX_MOVE_RECORDS = 4 * MAX_ENTRIES  # a move has a record on each route of both parties


@dataclass
class EventLoader:
    stores: Stores
    head: int
    cursor: log_position.LogPosition
    agent_filter: str | None
    is_partial: bool = False  # some events were omitted, because of MAX_ENTRIES

    async def load_agent_events(self, event: Event, owners: Collection[str]) -> list[AgentEvent]:
        """Return `event` for up to `MAX_ENTRIES` agents, preferring those who did not get it."""
        records = await self.stores.ledger.run_read(traces.find_by_source, event.source_id)
        recorded = {each.agent for each in records}
        finished = recorded - {
            each.agent
            for each in records
            if each.state not in DELIVERED_STATES and not each.dropped
        }
        ranked = sorted({*owners, *recorded} - finished) + sorted(finished)
        selected = [name for name in ranked if self.agent_filter in (None, name)]
        self.is_partial |= len(selected) > MAX_ENTRIES
        return [
            AgentEvent(event, name, [each for each in records if each.agent == name])
            for name in sorted(selected[:MAX_ENTRIES])
        ]

    async def load_mail_events(self, key: str) -> list[AgentEvent] | None:
        """Return the message's event for each recipient, or None if `key` is not a message."""
        message = (await self.stores.graph.run_short_read(messages.load_messages, [key])).get(key)
        if isinstance(message, Malformed):
            raise Refused(f"{key} wakes nobody, as it is malformed: {message}")
        if not isinstance(message, Message):
            return None
        events = await self.load_agent_events(
            evaluator.build_mail_event(key, message, self.head),
            await self.stores.graph.run_read(graph_traces.list_recipients, key),
        )
        for each in events:
            receipts = await self.stores.graph.run_short_read(
                messages.load_receipts, [key], each.agent
            )
            each.receipt = receipts.get(key) or message
            each.is_quiet = bool(message.wake_suppressed)
            reason = evaluator.get_suppression_reason(message, each.receipt)
            reason_at_attempt = stale_events.get_stale_mail_reason(message, receipts.get(key))
            each.stale_reason = str(reason or reason_at_attempt or "")
        return events

    async def load_row_events(self, row: evaluator.LogRow) -> list[AgentEvent]:
        if row.kind in evaluator.MAIL_EDGES:
            return await self.load_mail_events(row.source) or []
        try:
            parsed = evaluator.parse_event(
                row, evaluator.LogPage((), {}, {}), self.cursor.forks, ""
            )
        except Malformed as error:
            raise Refused(f"log row {row.log_id} wakes nobody; it is malformed: {error}") from None
        return await self.load_agent_events(*parsed) if parsed else []

    async def load_task_events(self, task_id: str) -> list[AgentEvent]:
        """Return the moves, repeated offers, stall notices and alerts of a Task, oldest first."""
        rows = await self.stores.graph.run_read(graph_traces.list_moves, task_id, MAX_ENTRIES)
        events = []
        if len(rows) < MAX_ENTRIES:  # compaction removes log rows, but not the ledger's events
            logged_ids = {row.source for row in rows}
            records = await self.stores.ledger.run_read(
                traces.find_moves, task_id, MAX_MOVE_RECORDS
            )
            compacted = [each for each in records if each.source_id not in logged_ids]
            events = await self.load_ledger_events(compacted)
            self.is_partial |= bool(compacted) and len(records) == MAX_MOVE_RECORDS
        self.is_partial |= len(rows) == MAX_ENTRIES
        for row in rows:
            events += await self.load_row_events(row)
        for prefix in (
            task_id + names.OFFER_SEPARATOR,
            f"STALL:{task_id}:",
            f"ALERT:stalled:{task_id}:",
        ):
            notices = await self.stores.ledger.run_read(
                traces.find_by_source_prefix, prefix, MAX_ENTRIES
            )
            self.is_partial |= len(notices) == MAX_ENTRIES
            for notice in await self.load_ledger_events(notices):
                _insert_by_time(events, notice)
        return events

    async def load_ledger_events(self, records: Sequence[traces.EventRecord]) -> list[AgentEvent]:
        """Build events from the ledger's payloads, without subjects that were retracted since."""
        events = []
        for record in records:
            if self.agent_filter in (None, record.agent):
                payload = OBJECT_DECODER.decode(record.payload or "{}")
                event = Event(record.kind, record.source_id, record.log_id, payload)
                events.append(AgentEvent(event, record.agent, [record]))
        await redact_events(self.stores.graph, [each.event for each in events])
        return events


def _insert_by_time(events: list[AgentEvent], notice: AgentEvent) -> None:
    """Keep the order of the other `events`, which is the log's and need not be that of time."""
    time = _get_time(notice)
    later_indexes = (index for index, each in enumerate(events) if _get_time(each) > time)
    events.insert(next(later_indexes, len(events)), notice)


def _get_time(agent_event: AgentEvent) -> float:
    """Return when the event happened. A notice's payload has no time, so use that of its record."""
    queued_at = agent_event.records[0].queued_at if agent_event.records else 0
    return parse_iso(agent_event.event.happened_at) or queued_at
