"""Timers: their arguments and their due times. cronsim follows Debian's cron across DST changes."""

import math
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct
from msgspec.structs import asdict

from wake_daemon.core import limits, names, times
from wake_daemon.core.drafts import Draft
from wake_daemon.core.errors import Refused, fold_name
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.core.schedules import Schedule, ScheduleKind, derive_message_id

MIN_INTERVAL_SECONDS = 60
MAX_DESCRIPTION_LENGTH = 200
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])")
_AT_FORMATS = "a 24-hour time such as 09:00, or a date and time such as 2030-01-02T09:00"
_CRON_FIELDS = "minute hour day month weekday"


class Timing(Struct):
    delay: times.Duration | None = None
    at: str | None = None
    interval: times.Duration | None = None
    cron: str | None = None
    timezone: str | None = None


def build_timer(
    schedule_id: str, sender: str, draft: Draft, timing: Timing, local_zone: str | None, now: float
) -> Schedule:
    """`local_zone` is the name of the sender's time zone, or None if it has none."""
    given = [key for key, value in asdict(timing).items() if value is not None]
    if given == ["timezone"]:
        raise Refused(
            f"timezone {timing.timezone!r:.100} applies only to a timer;"
            " add at or cron, or omit timezone to send now"
        )
    given = [key for key in given if key != "timezone"]
    if len(given) != 1:
        raise Refused(
            "a timer takes exactly one of delay, at, interval and cron,"
            f" got {' and '.join(given) or 'none'}"
        )
    if isinstance(draft.task, dict) and any(
        fold_name(str(key)) == "expiresat" and value for key, value in draft.task.items()
    ):
        raise Refused("a timer's Task cannot have expiresAt; pass ttl, which counts from each run")
    zone = None if timing.timezone is None else _parse_timezone(timing.timezone)
    timer = Schedule(
        schedule_id,
        ScheduleKind.TIMER,
        sender,
        names.normalize_address(draft.to, sender),
        sanitize_line(draft.subject, MAX_DESCRIPTION_LENGTH),
        created_at=now,
        due_at=now,
        timezone=zone.key if zone else local_zone or "UTC",
    )
    if timing.delay is not None:
        timer.due_at += _parse_seconds("delay", timing.delay)
    elif timing.at is not None:
        timer.due_at = _parse_time(timing.at, now, zone)
    elif timing.interval is not None:
        timer.interval_seconds = _parse_interval(timing.interval)
        timer.due_at += timer.interval_seconds
    else:
        if not zone and not local_zone:
            raise Refused("the local time zone has no name; pass a timezone such as Europe/Berlin")
        timer.cron = _parse_cron(str(timing.cron))
        if (due_at := find_next_due_time(timer, now)) is None:
            raise Refused(f"cron {timer.cron!r} matches no future time")
        timer.due_at = due_at
    return timer


def _parse_seconds(parameter: str, value: times.Duration) -> float:
    if (seconds := times.parse_duration(parameter, value)) > limits.MAX_TTL_SECONDS:
        raise Refused(
            f"{parameter} must be at most {limits.MAX_TTL_SECONDS // 86400}d, got {value!r}"
        )
    return seconds


def _parse_interval(value: times.Duration) -> float:
    if (seconds := _parse_seconds("interval", value)) < MIN_INTERVAL_SECONDS:
        raise Refused(
            f"interval must be at least {MIN_INTERVAL_SECONDS}s, got {value!r}, which is"
            f" {seconds:g}s; for minutes, hours or days, write 30m, 2h or 1d"
        )
    return seconds


def _parse_time(value: str, now: float, zone: ZoneInfo | None) -> float:
    """Read an ISO 8601 time, or a time of day such as `09:00` as its next occurrence."""
    if not (match := _TIME_OF_DAY.fullmatch(str(value).strip())):
        return times.parse_future_time("at", value, now, zone, _AT_FORMATS)
    today = datetime.fromtimestamp(now, zone).replace(
        hour=int(match[1]), minute=int(match[2]), second=0, microsecond=0
    )
    return (today if today.timestamp() > now else today + timedelta(days=1)).timestamp()


def _parse_cron(expression: str) -> str:
    fields = limits.validate_name("cron expression", " ".join(expression.split())).split()
    cause = f"it has {len(fields)}"
    if len(fields) == len(_CRON_FIELDS.split()):  # cronsim would read a sixth field as seconds
        try:
            CronSim(" ".join(fields), datetime.fromtimestamp(0, ZoneInfo("UTC")))
            return " ".join(fields)
        except (CronSimError, ValueError) as error:
            cause = str(error).lower()
    raise Refused(
        f"cron must have 5 valid fields ({_CRON_FIELDS}), such as '0 9 * * 1-5',"
        f" got {expression!r:.100}: {cause}"
    )


def _parse_timezone(name: str) -> ZoneInfo:
    if zone := times.find_zone(name.strip()):
        return zone
    raise Refused(f"timezone must be a name such as Europe/Berlin or UTC, got {name!r:.100}")


def find_next_due_time(schedule: Schedule, after: float) -> float | None:
    """Return the first due time later than `after`, or None if there is none."""
    if interval := schedule.interval_seconds:
        return schedule.created_at + (_count_intervals(schedule, interval, after) + 1) * interval
    if not schedule.cron:
        return None
    matches = CronSim(schedule.cron, datetime.fromtimestamp(after, schedule.get_zone()))
    # In an hour that DST repeats, cronsim starts from the first occurrence of that hour.
    return next((time for time in map(datetime.timestamp, matches) if time > after), None)


def derive_run_id(schedule: Schedule, now: float) -> str:
    """Return the message id of the next run. Missed runs share the id of the last of them."""
    due_at = _find_last_due_time(schedule, now) if schedule.is_recurring else None
    return derive_message_id(schedule.id, due_at)


def _find_last_due_time(schedule: Schedule, now: float) -> float:
    # Searching forward from a growing distance gives the same times as `find_next_due_time`.
    distance = 60.0
    while (start := now - distance) > schedule.due_at:
        if (find_next_due_time(schedule, start) or math.inf) <= now:
            break
        distance *= 2
    due_at = max(start, schedule.due_at)
    while (next_due_at := find_next_due_time(schedule, due_at) or math.inf) <= now:
        due_at = next_due_at
    return due_at


def _count_intervals(schedule: Schedule, interval: float, time: float) -> int:
    count = round((time - schedule.created_at) / interval)
    # Compared in the form of a due time, because the division has a rounding error.
    return count if schedule.created_at + count * interval <= time else count - 1
