"""The steps of a trace entry: what the graph and the journal recorded, in the order of time."""

from math import inf, nextafter

from wake_daemon.core.digest_state import DELIVERED_STATES, DigestState
from wake_daemon.core.reasons import Reason, ReasonCode, render_reason
from wake_daemon.core.times import MAX_EPOCH_SECONDS, format_iso, parse_iso
from wake_daemon.diagnostics.trace.model import AgentEvent, TraceStep
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import traces

MAX_JOURNAL_LINES = 30


def build_steps(agent_event: AgentEvent, ledger_steps: list[TraceStep]) -> list[TraceStep]:
    """Add the graph's steps, and sort by time. A step without one stays after its predecessor."""
    event, receipt, reader = agent_event.event, agent_event.receipt, f"by {agent_event.agent}"
    timed_steps, timestamp = [], ""
    for step in (
        *_build_timed_steps(event.happened_at, "committed", event.source_id),
        *ledger_steps,
        *_build_timed_steps(receipt.read_at, "read", reader),
        *_build_timed_steps(receipt.archived_at, "archived", reader),
    ):
        timestamp = step.at or timestamp
        timed_steps.append((timestamp, step))
    return [step for _, step in sorted(timed_steps, key=lambda pair: pair[0])]


def _build_timed_steps(timestamp: object, kind: str, text: str) -> list[TraceStep]:
    """Return one step, or none if another writer left `timestamp` missing or invalid."""
    seconds = parse_iso(timestamp) or 0
    return [TraceStep(format_iso(seconds), kind, text)] if 0 < seconds < MAX_EPOCH_SECONDS else []


async def load_record_steps(tx: Transaction, record: traces.EventRecord) -> list[TraceStep]:
    steps = [TraceStep(format_iso(record.queued_at), "matched", record.subscription)]
    if record.is_deferred:
        return [*steps, TraceStep(None, "deferred", str(Reason(ReasonCode.DEFERRED)))]
    if record.digest or not record.dropped:
        steps += await _load_journal_steps(tx, record)
    if record.dropped:
        dropped_at = format_iso(record.dropped_at) if record.dropped_at else None
        steps.append(TraceStep(dropped_at, "dropped", render_reason(record.dropped)))
    elif record.seen_at and record.state == DigestState.SENT:
        text = "a turn started, or the mail was read"
        steps.append(TraceStep(format_iso(record.seen_at), "seen", text))
    return steps


async def _load_journal_steps(tx: Transaction, record: traces.EventRecord) -> list[TraceStep]:
    """Return the decisions on `record`'s route from when it was queued until it ended."""
    ended_at = record.dropped_at or record.ended_at
    end = nextafter(ended_at, inf) if ended_at else inf
    lines = await traces.list_journal_entries(
        tx, record.route, record.queued_at, end, MAX_JOURNAL_LINES
    )
    if len(lines) == MAX_JOURNAL_LINES:
        steps = [TraceStep(None, "omitted", f"all but the route's last {len(lines)} decisions")]
    else:  # a hold is journaled once, possibly before this event was queued
        steps = [
            TraceStep(format_iso(record.queued_at), "held", str(line.reason))
            for line in await traces.list_journal_entries(
                tx, record.route, -inf, record.queued_at, 1
            )
            if line.kind in traces.DELAY_KINDS
        ]
    attempts = _build_attempt_steps(record)
    for line in lines:
        timestamp = format_iso(line.at)
        if line.digest_id is None:
            steps.append(TraceStep(timestamp, line.kind, str(line.reason)))
        elif line.digest_id != record.digest:
            step = TraceStep(timestamp, "held", f"behind an earlier wake: {line.reason}")
            if line.kind in traces.DELAY_KINDS and step not in steps:  # a kill is journaled twice
                steps.append(step)
        # The rest of a digest may be sent without an event that was dropped from it.
        elif not record.dropped or line.kind in traces.DELAY_KINDS:
            while attempts and (attempts[0].at or "") <= timestamp:
                steps.append(attempts.pop(0))
            steps.append(TraceStep(timestamp, line.kind, str(line.reason)))
            if line.kind == record.state and record.state in DELIVERED_STATES:
                break
    return steps + attempts


def _build_attempt_steps(record: traces.EventRecord) -> list[TraceStep]:
    """Return the starts of a digest's first and last attempts. The ledger has no others."""
    if not record.first_claimed_at or not record.last_claimed_at:
        return []
    if record.dropped:
        texts = {record.first_claimed_at: "started"} if record.was_attempted else {}
    elif record.first_claimed_at == record.last_claimed_at:
        texts = {record.first_claimed_at: "started"}
    else:
        texts = {
            record.first_claimed_at: "the first one started",
            record.last_claimed_at: "the last one started",
        }
    return [
        TraceStep(format_iso(at), "attempt", text)
        for at, text in texts.items()
        if at >= record.queued_at
    ]
