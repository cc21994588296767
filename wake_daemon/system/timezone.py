"""The name of the local time zone, which a cron timer needs in order to follow DST."""

import os
import time

from wake_daemon.core.times import find_zone


def find_local_zone_name() -> str | None:
    """Return the IANA name, or None if the zone is a POSIX rule or a copied file."""
    source = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if os.path.isabs(source):
        source = os.path.realpath(source).partition("/zoneinfo")[2].partition("/")[2]
    if zone := find_zone(source):
        return zone.key
    return "UTC" if time.timezone == time.altzone == 0 else None
