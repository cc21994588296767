"""The trace entries of pending timers and watches."""

from wake_daemon.core.prompt import quote_text
from wake_daemon.core.schedules import Schedule, build_schedule_details
from wake_daemon.core.times import format_iso
from wake_daemon.diagnostics.trace.model import TraceContext, TraceEntry, TraceStep


def build_schedule_entry(schedule: Schedule, context: TraceContext) -> TraceEntry:
    details = build_schedule_details(schedule)
    steps = [TraceStep(details.created_at, "scheduled", details.describe_rule())]
    note = details.describe_last_run()
    if schedule.last_run_at:
        text = note or f"sent {schedule.last_message_id}"
        steps.append(TraceStep(format_iso(schedule.last_run_at), "ran", text))
    preposition = "at " if details.next_run_at else ""
    answer = (
        f"a {schedule.kind} sends {schedule.recipient} a message"
        f" {preposition}{details.describe_next_run()}"
    )
    if schedule.due_at < context.now and context.daemons.halt_reason:
        note = f"it is overdue: {context.daemons.halt_reason}"
    return TraceEntry(
        f"{schedule.kind.title()} from {schedule.sender}:"
        f" {quote_text(schedule.description, 200)} ({schedule.id})",
        schedule.recipient,
        "",
        "scheduled",
        f"{answer} ({note})" if note else answer,
        steps,
    )
