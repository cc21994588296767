"""Detection of an idle team, and of new activity since the last nudge."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from msgspec import Struct, field

from wake_daemon.core.json_models import Json
from wake_daemon.core.times import format_iso

NEVER = float("-inf")


class Activity(Struct):
    worked_at: float = NEVER  # the last send or Task move
    turn_at: float = NEVER  # the last reported turn or Neo memory; an empty turn also sets it

    @property
    def last(self) -> float:
        return max(self.worked_at, self.turn_at)


class IdleSignal(Struct, rename={"all_idle": "allIdle"}):
    all_idle: bool
    cycle_id: str
    identities: list[str]
    coordinator_recommendation: str | None
    details: dict[str, Json]


class Nudge(Struct):
    cycle_id: str
    coordinator: str
    at: float
    # Each member's `worked_at` and `turn_at` at the time of the nudge.
    activity_times: dict[str, tuple[str | None, str | None]] = field(name="seen")


def format_activity_time(seconds: float) -> str | None:
    return None if seconds == NEVER else format_iso(seconds)


def compute_cycle_id(identities: Iterable[str], idle_since: str | None) -> str:
    # JavaScript sorts by UTF-16 code unit.
    team = ",".join(sorted(identities, key=lambda name: name.encode("utf-16-be")))
    return sha256(f"{team}|{idle_since or 'never'}".encode()).hexdigest()[:16]


def get_idle_since(team: Mapping[str, Activity]) -> float:
    return max((activity.last for activity in team.values()), default=NEVER)


def build_idle_signal(team: Mapping[str, Activity], now: float, threshold: float) -> IdleSignal:
    idle_since = get_idle_since(team)
    return IdleSignal(
        now - idle_since > threshold,
        compute_cycle_id(team, format_activity_time(idle_since)),
        list(team),
        min(team, key=lambda name: team[name].last, default=None),
        {
            name: {
                "lastMemTime": format_activity_time(activity.last),
                "ageMs": None if activity.last == NEVER else round((now - activity.last) * 1000),
                "inFlightNudge": False,
                "abandonedCount": 0,
            }
            for name, activity in team.items()
        },
    )


def has_new_activity(team: Mapping[str, Activity], last_nudge: Nudge | None) -> bool:
    """Return whether a member was active after `last_nudge`, ignoring its coordinator's turns."""
    if last_nudge is None:
        return True
    for name, activity in team.items():
        worked_at, turn_at = last_nudge.activity_times.get(name, (None, None))
        if is_later(activity.worked_at, worked_at):
            return True
        if name != last_nudge.coordinator and is_later(activity.turn_at, turn_at):
            return True
    return False


def is_later(seconds: float, iso_time: str | None) -> bool:
    return (format_activity_time(seconds) or "") > (iso_time or "")
