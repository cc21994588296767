"""Times and durations: epoch seconds, Neo's ISO 8601 format, and durations such as `10m`."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import durationpy

from wake_daemon.core.errors import Refused

MAX_EPOCH_SECONDS = 2.5e11  # before the year 10000, which `format_iso` cannot format
Duration = float | str
MAX_TEXT_LENGTH = 64
# Stricter than durationpy, which reads `mm` as a month. `M` is refused: it may mean a month too.
_WITH_UNITS = re.compile(r"(?:(?:\d+(?:\.\d+)?|\.\d+) *(?:ms|[smhdwSHDW]) *)+", re.ASCII)


def format_iso(seconds: float) -> str:
    """Return `seconds` as a UTC time with exactly three fraction digits and `Z`."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def format_local_time(seconds: float) -> str:
    """Return `seconds` for a person, in this host's time zone, such as `Sat 03:12 CET`."""
    return datetime.fromtimestamp(seconds, UTC).astimezone().strftime("%a %H:%M %Z")


def find_zone(name: str) -> ZoneInfo | None:
    """Return the IANA time zone `name`, or None if this host has no such zone."""
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None


def parse_iso(text: object) -> float | None:
    """Return `text` in epoch seconds, or None if invalid. The default zone is UTC, as in SQLite."""
    try:
        parsed = datetime.fromisoformat(text if isinstance(text, str) else "")
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        return None


def parse_time(parameter: str, value: str) -> float:
    """Return a caller's ISO 8601 `value` in epoch seconds. The default zone is UTC."""
    seconds = parse_iso(value)
    if seconds is None or not 0 <= seconds < MAX_EPOCH_SECONDS:
        raise Refused(
            f"{parameter} must be a time such as 2030-01-02T03:04:05Z, got {value!r:.100}"
        )
    return seconds


def parse_future_time(
    parameter: str,
    value: object,
    now: float,
    zone: tzinfo | None = None,
    accepted_formats: str = "a time such as 2030-01-02T03:04:05Z",
) -> float:
    """Return a caller's ISO 8601 `value` in epoch seconds. The default `zone` is the local one."""
    try:
        parsed = datetime.fromisoformat(str(value).strip().upper())
        seconds = parsed.replace(tzinfo=parsed.tzinfo or zone).timestamp()
    except (ValueError, OverflowError, OSError):
        seconds = MAX_EPOCH_SECONDS
    if not isinstance(value, str) or seconds >= MAX_EPOCH_SECONDS:
        raise Refused(f"{parameter} must be {accepted_formats}, got {value!r:.100}")
    if seconds < now:
        local_now = datetime.fromtimestamp(now).astimezone(zone).isoformat(timespec="seconds")
        raise Refused(
            f"{parameter} must be in the future, got {value!r:.100};"
            f" the current time is {local_now} ({format_iso(now)})"
        )
    return seconds


def is_canonical_iso(text: str) -> bool:
    return (
        len(text) == 24 and text[10] + text[19] + text[23] == "T.Z" and parse_iso(text) is not None
    )


def format_duration(seconds: float) -> str:
    """Return `seconds` as a rounded duration, such as `45 s`, `12 min` or `3 h`."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def parse_duration(parameter: str, value: Duration) -> float:
    """Return `value` in seconds. It is a number of seconds, or text such as `90s` or `1h30m`."""
    with suppress(ValueError, OverflowError):
        if 0 <= (seconds := _convert_to_seconds(value)) < math.inf:
            return seconds
    raise Refused(
        f"{parameter} must be a duration such as 90, 90s, 10m, 2h or 1d,"
        f" got {str(value)[:MAX_TEXT_LENGTH]!r}"
    )


def _convert_to_seconds(value: object) -> float:
    """Return NaN if `value` has an unsupported type or length."""
    if isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH:
        if _WITH_UNITS.fullmatch(value.strip()):
            return durationpy.from_str("".join(value.lower().split())).total_seconds()
        return float(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    return math.nan


def get_aligned_delay(now: float, interval: float) -> float:
    """Return the delay until just after the next multiple of `interval`.

    Polls that use this coincide, so an idle process wakes once for all of them.
    """
    return interval + 0.002 - now % interval
