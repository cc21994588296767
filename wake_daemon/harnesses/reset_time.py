"""Reads the end of a usage limit from a harness's error message."""

import re
from datetime import datetime, timedelta

from wake_daemon.core.times import find_zone

RESET_TOLERANCE_SECONDS = 900
# Such as "resets 3pm (Europe/Berlin)" or "try again at Jan 8th, 2027 3:45 PM".
_RESET_TIME = re.compile(
    r"(?:resets|again at) .{0,30}?\b"
    r"(?P<hour>1[0-2]|0?\d)(?::(?P<minute>[0-5]\d))?\s?(?P<half>[ap])m\b"
    r"(?: \((?P<zone>[\w/+-]+)\))?",
    re.IGNORECASE,
)


def parse_reset_time(text: str, now: float) -> float | None:
    """Return the next occurrence of the time of day at which `text` says that a limit ends."""
    if not (match := _RESET_TIME.search(text)):
        return None
    zone = find_zone(match["zone"]) if match["zone"] else None  # None is the local zone
    hour = int(match["hour"]) % 12 + (12 if match["half"].lower() == "p" else 0)
    reset = datetime.fromtimestamp(now, zone).replace(
        hour=hour, minute=int(match["minute"] or 0), second=59
    )
    if reset.timestamp() > now:
        return reset.timestamp()
    if now - reset.timestamp() < RESET_TOLERANCE_SECONDS:
        return None  # the clocks differ, or the provider is late: this does not mean tomorrow
    return (reset + timedelta(days=1)).timestamp()
