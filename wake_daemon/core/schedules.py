"""A schedule is a message that is sent at its due time. These are its stored and API forms."""

import uuid
from datetime import UTC, datetime, tzinfo
from enum import StrEnum

from msgspec import Struct, field

from wake_daemon.core import names, times
from wake_daemon.core.json_models import JsonModel

SCHEDULE_PREFIX = "SCHEDULE:"
MAX_SCHEDULES = 1_000  # per sender
_MESSAGE_NAMESPACE = uuid.UUID("6f1d3c52-8a47-4b0e-9c1f-2d5e7a90b364")


class ScheduleKind(StrEnum):
    TIMER = "timer"
    WATCH = "watch"  # a one-shot that is due only if no result has come by its timeout


class Schedule(Struct):
    """A row of WakeSchedules, without its draft. Times are epoch seconds."""

    id: str
    kind: str
    sender: str
    recipient: str
    description: str  # one line for listings: a timer's subject, or a watch's command
    created_at: float
    due_at: float
    interval_seconds: float | None = None
    cron: str | None = None
    timezone: str = "UTC"
    last_run_at: float | None = None
    last_message_id: str | None = None
    skipped_count: int = 0  # runs since that message
    last_error: str | None = None  # why the last run was refused

    @property
    def is_recurring(self) -> bool:
        return bool(self.interval_seconds or self.cron)

    def get_zone(self) -> tzinfo:
        """A name that only another host knows falls back to UTC, which listings then show."""
        return times.find_zone(self.timezone) or UTC


def derive_message_id(schedule_id: str, due_at: float | None = None) -> str:
    """Return the message id of the run at `due_at`, which is None for a one-shot.

    A restored graph repeats the run under the same id, so the ledger does not wake for it again.
    """
    name = schedule_id if due_at is None else f"{schedule_id} {due_at:.3f}"
    return f"{names.MESSAGE_PREFIX}{uuid.uuid5(_MESSAGE_NAMESPACE, name)}"


class ScheduleDetails(JsonModel):
    schedule_id: str
    kind: str  # timer or watch
    sender: str = field(name="from")
    to: str
    description: str  # a timer's subject, or a watch's command
    created_at: str
    next_run_at: str | None = None  # with the offset of `timezone`; a watch has none
    timezone: str | None = None
    interval_seconds: float | None = None
    cron: str | None = None
    last_message_id: str | None = None
    skipped_count: int = 0  # runs since that message, skipped because it was still pending
    last_error: str | None = None  # why the last run was refused

    def describe_next_run(self) -> str:
        if self.next_run_at is None:
            return "when its command ends"
        return f"{self.next_run_at.replace('T', ' ')} {self.timezone}"

    def describe_rule(self) -> str:
        if self.kind == ScheduleKind.WATCH:
            return "watch"
        if not (seconds := self.interval_seconds):
            return f"cron {self.cron}" if self.cron else "once"
        for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60)):
            if seconds % unit_seconds == 0:
                return f"every {seconds / unit_seconds:.0f}{unit}"
        return f"every {seconds:.12g}s"

    def describe_last_run(self) -> str:
        """Return why the last run sent nothing, or an empty string."""
        if self.last_error:
            return f"refused: {self.last_error}"
        if self.skipped_count:
            return f"{self.skipped_count:,} skipped while {self.last_message_id} was pending"
        return ""


class CancelResult(JsonModel):
    schedule_id: str
    status: str


def build_schedule_details(schedule: Schedule) -> ScheduleDetails:
    details = ScheduleDetails(
        schedule.id,
        str(schedule.kind),
        schedule.sender,
        schedule.recipient,
        schedule.description,
        times.format_iso(schedule.created_at),
        interval_seconds=schedule.interval_seconds,
        cron=schedule.cron,
        last_message_id=schedule.last_message_id,
        skipped_count=schedule.skipped_count,
        last_error=schedule.last_error,
    )
    if schedule.kind == ScheduleKind.TIMER:
        zone = schedule.get_zone()
        due_time = datetime.fromtimestamp(schedule.due_at, zone)
        details.next_run_at = due_time.isoformat(timespec="seconds")
        details.timezone = str(zone)
    return details
