"""A position in the log, and detection of a log that was trimmed or rewound."""

from enum import Enum, auto

from msgspec import Struct, field


class LogPosition(Struct, frozen=True):
    log_id: int = 0
    # Of the row at `log_id` when it was read. The ledger stores it as "mark".
    fingerprint: str = field(name="mark", default="")
    forks: tuple[int, ...] = ()  # the last log id at each rewind


class LogSummary(Struct):
    fingerprint: str | None  # of the row that is now at the position
    first: int  # the oldest log id; in an empty log, the next one
    head: int
    head_fingerprint: str = ""
    has_subscription_change: bool = False  # a row after the position changes a subscription


class ReadProgress(Struct, frozen=True):
    """What the log source has yet to read. A route waits for its share, so it is woken once."""

    is_behind: bool = False  # the log has unread rows
    scanning_route_ids: frozenset[str] = frozenset()  # their unread mail is being loaded

    @property
    def is_complete(self) -> bool:
        return not self.is_behind and not self.scanning_route_ids


class LogChange(Enum):
    INTACT = auto()
    TRIMMED = auto()  # unread rows were deleted
    REWOUND = auto()  # restored, wiped or replaced


def detect_log_change(position: LogPosition, summary: LogSummary) -> tuple[LogChange, LogPosition]:
    """Return how the log changed since `position`, and the position to resume from."""
    start, forks = summary.first - 1, position.forks
    is_at_start = summary.fingerprint is None and position.log_id == start
    if is_at_start or summary.fingerprint == position.fingerprint:
        return LogChange.INTACT, position
    if position.log_id < start:
        return LogChange.TRIMMED, LogPosition(start, "", forks)
    if position.fingerprint or position.log_id > summary.head:  # else trimmed rows were restored
        forks += (min(summary.head, position.log_id),)
    # Rereading the whole log is safe: the ledger deduplicates events.
    return LogChange.REWOUND, LogPosition(start, "", forks)
