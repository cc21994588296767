"""The three claims of the soak test. Each function returns a description of each violation."""

import math
import re
from collections import defaultdict
from itertools import pairwise, permutations
from typing import NamedTuple

from .plan import HELD_ALERT_SECONDS, PROVIDER_FAULTS, STALL_TIMEOUT_SECONDS
from .records import DAEMON, OPEN_STATES, Period
from .script import ESCALATION, REMINDER

# An alert or a notice may arrive this long after its cause has ended, plus the daemon's outages.
MAX_LAG_SECONDS = 15
# A turn's hooks and a harness's start lie outside the period that the model's requests show.
MARGIN_SECONDS = 5
DOWN = ("stopped", "harness-kill")
WAITING = ("turn", *DOWN, "usage-limit", "unclaimed")


class AlertRule(NamedTuple):
    pattern: str  # its first group is the agent
    causes: tuple[str, ...]  # the kinds of period that justify the alert,
    seconds: float = 0  # if they have lasted this long


ALERT_RULES = {
    "blocked": AlertRule(r"(@\w+) has been waiting at a dialog", ("dialog",), HELD_ALERT_SECONDS),
    "limited": AlertRule(r"(@\w+) .* limit since", ("usage-limit",)),
    "gone": AlertRule(r"(@\w+) is not running", DOWN, 90),
    "autostart": AlertRule(r".* was started for (@\w+) but is not ready", DOWN, 45),
    "failing": AlertRule(r"at least 2 turns of (@\w+)", ("failing",)),
    "held": AlertRule(r"a wake for (@\w+) .* has waited", WAITING, HELD_ALERT_SECONDS),
    # A harness's first turn initializes it before the first request.
    "long_turn": AlertRule(r"(@\w+) .* in one turn", ("turn", "stopped"), 4 * HELD_ALERT_SECONDS),
    "stalled": AlertRule(r"Task .* has stalled: .*? waits for (@\w+)", ()),  # see `list_notices`
}


class Alert(NamedTuple):
    at: float
    kind: str
    agent: str
    text: str


class Notice(NamedTuple):
    at: float
    stage: str
    match: re.Match


def parse_alerts(posts):
    alerts = []
    for post in posts:
        for text in re.findall(r"^ALERT.*\n(.*)", post.text, re.MULTILINE):
            matches = {kind: re.match(rule.pattern, text) for kind, rule in ALERT_RULES.items()}
            known = [(kind, match[1]) for kind, match in matches.items() if match]
            alerts.append(Alert(post.at, *(known[0] if known else ("unknown", "")), text))
    return alerts


def list_notices(records):
    """Return each stall notice, with the time of its first arrival."""
    notices = {}
    for stage, pattern, arrivals in (
        ("reminder", REMINDER, records.requests),
        ("originator", ESCALATION, records.requests),
        ("operator", ESCALATION, records.inbox),
    ):
        for arrival in arrivals:
            for match in pattern.finditer(arrival.text):
                notices.setdefault((stage, match[0]), Notice(arrival.at, stage, match))
    return list(notices.values())


def find_silent_tasks(tasks, records, job_count):
    """Claim 1: each job was sent, and its Task is Completed or was named to the operator."""
    inbox_text = "\n".join(post.text for post in records.inbox)
    violations = [
        f"{last.subject} ({last.id}) is {last.state}, and the operator was not told"
        for *_, last in group_copies(tasks)
        if last.state != "Completed" and not (last.state in OPEN_STATES and last.id in inbox_text)
    ]
    unsent = {f"job-{job}" for job in range(job_count)} - {task.subject for task in tasks.values()}
    return violations + [f"{subject} was never sent" for subject in sorted(unsent)]


def group_copies(tasks):
    """Return one list for each original Task: itself, and then its copies in order."""
    groups = defaultdict(list)
    for task in sorted(tasks.values(), key=lambda task: task.states[0][1]):
        groups[task.original_id].append(task)
    return list(groups.values())


def find_concurrent_work(tasks, records, hookless_agents):
    """Claim 2: no Task and its copy were open together, or were worked on together."""
    violations = [
        f"{request.agent} worked on {request.task_id}, which was not sent to it"
        for request in records.requests
        if request.action in ("claim", "work", "complete")
        and request.task_id in tasks
        and tasks[request.task_id].assignee != request.agent
    ]
    for group in group_copies(tasks):
        for task, copy in pairwise(group):
            if task.state != "Canceled" or task.states[-1][1] > copy.states[0][1]:
                violations.append(f"{task.id} was not Canceled before its copy {copy.id} was sent")
        for task, other in permutations(group, 2):
            late_steps = list_late_steps(task, other, records)
            if task.assignee in hookless_agents:  # only a running daemon can tell it to stop
                late_steps = [at for at in late_steps if not measure_outages(records, at, at)]
            if len(late_steps) > 1:  # one request can be in flight when the stop is queued
                violations.append(
                    f"{task.assignee} began {len(late_steps)} steps of {task.subject}"
                    f" after {other.assignee} had claimed it"
                )
    return violations


def list_late_steps(task, other, records):
    """Return the times at which work on `task` continued after the later `other` was claimed."""
    claim = other.find_period("Working")
    if not claim or other.states[0][1] < task.states[0][1]:
        return []
    return [
        request.at
        for request in records.requests
        if request.task_id == task.id
        and request.action in ("work", "complete")
        and request.at > claim[0]
    ]


def find_false_alerts(tasks, records):
    """Claim 3: each alert and each stall notice states what was true."""
    periods = [*records.faults, *derive_periods(records.requests)]
    periods += [
        Period("unclaimed", task.assignee, *task.find_period("Submitted"))
        for task in tasks.values()
    ]
    violations = [
        alert.text
        for alert in parse_alerts(records.inbox)
        if not _is_alert_justified(alert, periods, records)
    ]
    return violations + [
        f"{notice.stage}: {notice.match[0]}"
        for notice in list_notices(records)
        if not _is_notice_justified(notice, tasks, periods, records)
    ]


def derive_periods(requests):
    """Return each `turn`, with its repeats, and its `failing` part from the second failure on."""
    periods, open_periods, failure_counts = [], defaultdict(dict), defaultdict(int)
    for at, agent, action, *_ in requests:
        failure_counts[agent] += action in (*PROVIDER_FAULTS, "harness-kill")
        for kind in ("turn", "failing") if failure_counts[agent] >= 2 else ("turn",):
            if kind not in open_periods[agent]:
                periods.append(open_periods[agent].setdefault(kind, Period(kind, agent, at)))
        if action == "harness-kill":
            open_periods[agent].pop("turn").end = at
        elif action == "end":
            del failure_counts[agent]
            for period in open_periods.pop(agent).values():
                period.end = at
    return periods


def measure_outages(records, start, end):
    """Return the total length of the daemon's outages, with its start, that touch the interval."""
    return sum(
        fault.end + MARGIN_SECONDS - fault.start
        for fault in records.faults
        if fault.agent == DAEMON and fault.start <= end and start <= fault.end + MARGIN_SECONDS
    )


def _get_earliest_cause_end(records, arrived_at):
    earliest = arrived_at - MAX_LAG_SECONDS
    return earliest - measure_outages(records, earliest, arrived_at)


def _merge_periods(periods, agent, kinds, margin=0):
    """Return the union of the matching periods, each widened by `margin`, as [start, end]."""
    merged = []
    for period in sorted(periods, key=lambda period: period.start):
        if period.agent == agent and period.kind in kinds:
            if merged and period.start - margin <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], period.end + margin)
            else:
                merged.append([period.start - margin, period.end + margin])
    return merged


def _is_alert_justified(alert, periods, records):
    if alert.kind in ("stalled", "unknown"):
        return bool(ESCALATION.match(alert.text))
    rule, earliest_end = ALERT_RULES[alert.kind], _get_earliest_cause_end(records, alert.at)
    margin = MARGIN_SECONDS if "turn" in rule.causes else 0
    return any(
        end >= earliest_end and min(end, alert.at) - start >= rule.seconds
        for start, end in _merge_periods(periods, alert.agent, rule.causes, margin)
    )


def _is_notice_justified(notice, tasks, periods, records):
    """The agent was idle or gone for as long as the notice says, with the Task in that state."""
    match, task = notice.match, tasks[notice.match["id"]]
    agent, state_period = match["agent"], task.find_period(match["state"])
    if agent != task.assignee or not state_period:
        return False
    entered_at, left_at = state_period
    if left_at < _get_earliest_cause_end(records, notice.at):
        return False
    if match["inactivity"] == "gone":
        inactive = _merge_periods(periods, agent, DOWN)
    else:
        turns = _merge_periods(periods, agent, ("turn",))
        boundaries = [(0, 0), *turns, (math.inf, math.inf)]
        inactive = [(previous[1], following[0]) for previous, following in pairwise(boundaries)]
    stated_seconds = (int(match["amount"]) - 0.5) * (60 if match["unit"] == "min" else 1)
    return any(
        min(end, left_at, notice.at) - max(start, entered_at)
        >= max(stated_seconds, STALL_TIMEOUT_SECONDS)
        for start, end in inactive
    )
