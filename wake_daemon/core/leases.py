"""The lease of a claimed Task, and the results of claiming and renewing."""

from typing import NamedTuple

from wake_daemon.core import limits, times
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.mail import Mail

MIN_LEASE_SECONDS = 1  # leases are checked once a second
MAX_LEASE_SECONDS = 7 * 86400
MAX_EXPIRY_COUNT = 3  # the last expiry fails the Task


class Lease(NamedTuple):
    """A row of `WakeLeases`. It applies only while its Task is Working."""

    task_id: str
    assignee: str
    seconds: float
    expires_at: float | None  # None once it has expired, when the row only keeps `expiry_count`
    expiry_count: int

    def get_deadline(self, moved_at: object) -> float:
        """The move back from InputRequired, at the ISO time `moved_at`, renews the lease."""
        return max(self.expires_at or 0, (times.parse_iso(moved_at) or 0) + self.seconds)


class ClaimResult(JsonModel):
    task_id: str | None  # None if there is no Task to claim
    lease_expires_at: str | None = None
    message: Mail | None = None  # the Task, with its body and notes


class RenewResult(JsonModel):
    task_id: str
    lease_expires_at: str


def parse_lease(value: times.Duration) -> float:
    seconds = times.parse_duration("lease", value)
    limits.validate_range("lease in seconds", seconds, MIN_LEASE_SECONDS, MAX_LEASE_SECONDS)
    return seconds


def format_expiry_note(assignee: str, expiry_count: int) -> str:
    text = f"The lease of {assignee} expired ({expiry_count} of {MAX_EXPIRY_COUNT} times)."
    if expiry_count < MAX_EXPIRY_COUNT:
        return f"{text} The Task must be claimed again."
    return f"{text} The Task has therefore failed."
