"""When the operator is notified of an alert's start and end. The rules hold for every kind."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from wake_daemon.core.events import ALERT, Event
from wake_daemon.core.times import format_iso

# These alerts last until their cause is resolved. Other kinds are notices, visible for a day.
_RESOLUTIONS = {
    "budget": "wakes are within the budget again",
    "limited": "the agent no longer reports the limit",
    "blocked": "the agent no longer reports the dialog",
    "gone": "the agent is running or no wake is waiting",
    "held": "the wake is no longer held",
    "unseen": "a turn started or the mail was read",
    "failing": "the wake's turn ended without a failure or the wake was dropped",
    "long_turn": "that turn has ended",
    "dead": "the wake was retried or dismissed",
    "stalled": "fewer Tasks are stalled",
    "autostart": "the agent is running or its autostart was reset",
    "disabled": "the route was resumed or unsubscribed",
}
CONDITION_KINDS = tuple(_RESOLUTIONS)
BATCH_SECONDS = 30.0  # after a notification, later ones wait this long and are sent together
END_DELAY_SECONDS = 60.0  # a cause that returns sooner continues its alert
# A message loop spends its budget again each hour, and that is one alert.
_END_DELAY_SECONDS_BY_KIND = {"budget": 3600.0}
RETENTION_SECONDS = 7200.0  # an alert whose cause returns sooner after its end is flapping
REPEAT_DELAY_SECONDS = 600.0  # a flapping alert is notified again only if it lasts this long
END_SUFFIX = ":resolved"  # appended to the `source_id` of the alert's start
# The fix follows the first "; " or ". " that is outside quoted text.
_FIX = re.compile(r'^((?:"[^"]*"|[^"])*?)[;.] .*', re.DOTALL)
AlertKey = tuple[str, str]  # kind, subject


class Alert(Struct, frozen=True):
    """A row of `alerts`."""

    kind: str
    subject: str
    text: str  # "problem; fix"
    raised_at: float
    is_notified: int = 0  # of its start, and not yet of its end
    resolved_at: float | None = None  # a notice has its expiry here
    notified_at: float | None = None  # of the last start or end

    @property
    def key(self) -> AlertKey:
        return self.kind, self.subject

    @property
    def source_id(self) -> str:
        return f"ALERT:{self.kind}:{self.subject}:{self.raised_at:.3f}"

    def is_visible(self, now: float) -> bool:
        return self.resolved_at is None or (
            self.kind not in CONDITION_KINDS and now < self.resolved_at
        )


class AlertPlan(NamedTuple):
    alerts: dict[AlertKey, Alert]  # every row that remains
    started: list[Alert]
    ended: list[Alert]


def plan_alerts(
    stored: Sequence[Alert], causes: Mapping[AlertKey, str], now: float, max_delay: float
) -> AlertPlan:
    """Match `stored` to `causes`, and select the notifications. `max_delay` caps the delays."""

    def has_elapsed(since: float | None, seconds: float) -> bool:
        # `since` is in the future if the clock was set back.
        return since is None or abs(now - since) >= seconds

    batch_seconds = min(BATCH_SECONDS, max_delay)
    end_delay = min(END_DELAY_SECONDS, max_delay)
    repeat_delay = min(REPEAT_DELAY_SECONDS, max_delay)
    plan = AlertPlan({}, [], [])
    can_notify = all(has_elapsed(alert.notified_at, batch_seconds) for alert in stored)
    # An end waits while its subject has another alert, as when failing turns lead to a dead wake.
    affected_subjects = {subject for _, subject in causes}
    new_alerts = {key: Alert(*key, text, now) for key, text in causes.items()}
    for key, previous in (new_alerts | {alert.key: alert for alert in stored}).items():
        if not (alert := _apply_cause(previous, causes.get(key), now)):
            continue
        if can_notify and alert.is_visible(now) and not alert.is_notified:
            if alert.notified_at is None or has_elapsed(alert.raised_at, repeat_delay):
                text = causes.get(key, alert.text)
                alert = replace(alert, text=text, is_notified=1, notified_at=now)
                plan.started.append(alert)
        elif can_notify and alert.is_notified and not alert.is_visible(now):
            delay = _END_DELAY_SECONDS_BY_KIND.get(alert.kind, end_delay)
            if alert.subject not in affected_subjects and has_elapsed(alert.resolved_at, delay):
                alert = replace(alert, is_notified=0, notified_at=now)
                plan.ended.append(alert)
        plan.alerts[key] = alert
    return plan


def _apply_cause(alert: Alert, cause: str | None, now: float) -> Alert | None:
    """Return `alert` with its `cause` present or absent, or None to delete it."""
    if alert.resolved_at is None:
        return alert if cause else replace(alert, resolved_at=now)
    if alert.kind not in CONDITION_KINDS:
        return alert if alert.is_visible(now) else None
    is_recent = now < alert.resolved_at + RETENTION_SECONDS
    if not cause:
        return alert if alert.is_notified or is_recent else None
    if alert.is_notified and is_recent:
        return replace(alert, resolved_at=None)
    return Alert(*alert.key, cause, now, notified_at=alert.notified_at if is_recent else None)


def split_alert_text(text: str) -> tuple[str, str]:
    """Return the problem and the fix in an alert's `text`. The fix may be empty."""
    problem = _FIX.sub(r"\1", text)
    return problem, text[len(problem) + 2 :]


def build_start_event(alert: Alert) -> Event:
    payload = {"kind": alert.kind, "text": alert.text, "raisedAt": format_iso(alert.raised_at)}
    return Event(ALERT, alert.source_id, 0, payload)


def build_end_event(alert: Alert, now: float, resolution: str | None = None) -> Event:
    """`resolution` says why the alert ended, if more is known than its kind implies."""
    resolution = resolution or _RESOLUTIONS.get(alert.kind, "its cause has ended")
    payload = build_start_event(alert).payload | {
        "text": f"no longer applies, because {resolution}: {split_alert_text(alert.text)[0]}",
        "resolvedAt": format_iso(alert.resolved_at or now),
    }
    return Event(ALERT, alert.source_id + END_SUFFIX, 0, payload)
