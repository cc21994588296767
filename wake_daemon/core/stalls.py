"""Decides when an open Task has stalled, and who is told next."""

from collections.abc import Container, Mapping
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from wake_daemon.core.agent_state import TEAM, AgentRecord
from wake_daemon.core.delivery import AgentState

MAX_GONE_SECONDS = 60.0


class Stage(IntEnum):
    """The last notice that was given. The values are stored."""

    NONE = 0
    REMINDER = 1
    ORIGINATOR = 2
    OPERATOR = 3


class EndedOffer(NamedTuple):
    """A member was offered a role's Task, and did not claim it."""

    ended_at: float
    is_declined: bool  # otherwise it was occupied, and gets another offer once it is free


class OpenTask(Struct, frozen=True):
    id: str
    subject: str
    state: str
    originator: str
    responsible: tuple[str, ...]  # one of these agents must make the next move
    sent_at: float
    moved_at: float  # `sent_at` until its first move
    role: str = ""  # set while it waits for a member's claim; `responsible` are the members
    ended_offers: Mapping[str, EndedOffer] = {}

    @property
    def version(self) -> str:
        """Changes with each move."""
        return f"{self.state}:{self.moved_at:.3f}"


class Escalation(NamedTuple):
    """The last notice for one version of a Task."""

    stage: Stage = Stage.NONE
    notified_at: float = 0.0


class AgentActivity(Struct):
    record: AgentRecord
    has_pending_wake: bool = False
    has_observable_turns: bool = False
    last_wake_ended_at: float = 0.0
    can_autostart: bool = False
    last_delegated_at: float = 0.0  # when it sent the newest of its open Tasks


class Inactivity(NamedTuple):
    agent: str
    is_gone: bool
    since: float
    can_be_woken: bool
    last_delegated_at: float = 0.0

    @property
    def state(self) -> AgentState:
        return AgentState.GONE if self.is_gone else AgentState.IDLE


# By agent, with None for one that is active. An agent that cannot be observed has no entry.
Inactivities = Mapping[str, Inactivity | None]


class Notice(NamedTuple):
    stage: Stage
    inactive_agents: list[Inactivity]
    since: float
    due_at: float


def find_inactivities(activities: Mapping[str, AgentActivity], now: float) -> Inactivities:
    """`activities` includes TEAM."""
    if activities[TEAM].record.is_paused:
        return {}
    return {
        name: _find_inactivity(activity, now)
        for name, activity in activities.items()
        if _is_observed(activity)
    }


def plan_notice(
    task: OpenTask,
    escalation: Escalation,
    inactivities: Inactivities,
    timeout: float,
    operators: Container[str] = (),
) -> Notice | None:
    """Return the next notice for `task`, which is given at its `due_at` if nothing changes.

    An originator among `operators` gets the alert in place of a notice with the same text.
    """
    if escalation.stage is Stage.OPERATOR:
        return None
    # For a question, only the Tasks that the originator sent after it count as subtasks.
    received_at = max(task.sent_at, task.moved_at if task.state == "InputRequired" else 0.0)
    inactive, due_at = [], 0.0
    for each in _list_inactivities(task, inactivities):
        if not each or each.last_delegated_at > received_at:
            return None
        required_seconds = min(timeout, MAX_GONE_SECONDS) if each.is_gone else timeout
        due_at = max(due_at, max(each.since, task.moved_at) + required_seconds)
        inactive.append(each)
    if not inactive:
        return None
    can_remind = any(each.can_be_woken for each in inactive)
    has_originator_stage = (
        task.responsible != (task.originator,) and task.originator not in operators
    )
    if escalation.stage is Stage.NONE and can_remind:
        stage = Stage.REMINDER
    elif escalation.stage < Stage.ORIGINATOR and has_originator_stage:
        stage = Stage.ORIGINATOR
    else:
        stage = Stage.OPERATOR
    if escalation.stage is Stage.ORIGINATOR or (escalation.stage is Stage.REMINDER and can_remind):
        due_at = max(due_at, escalation.notified_at + timeout)
    since = max(task.moved_at, *(each.since for each in inactive))
    return Notice(stage, inactive, since, due_at)


def _list_inactivities(task: OpenTask, inactivities: Inactivities) -> list[Inactivity | None]:
    if not task.role:
        return [inactivities[name] for name in task.responsible if name in inactivities]
    if not task.responsible:
        return [Inactivity(task.role, is_gone=True, since=task.moved_at, can_be_woken=False)]
    return [_find_member_inactivity(task, name, inactivities) for name in task.responsible]


def _find_member_inactivity(
    task: OpenTask, name: str, inactivities: Inactivities
) -> Inactivity | None:
    """A member is never reminded, because its offer has already cost a wake."""
    observed, offer = inactivities.get(name), task.ended_offers.get(name)
    if observed and observed.is_gone and not observed.can_be_woken:
        return observed
    if not offer:
        return None
    if offer.is_declined or name not in inactivities:
        return Inactivity(name, is_gone=False, since=offer.ended_at, can_be_woken=False)
    if not observed:
        return None
    return observed._replace(since=max(observed.since, offer.ended_at), can_be_woken=False)


def is_agent_gone(activity: AgentActivity, now: float) -> bool:
    """An expired GONE report applies only until the next wake, which may start the agent."""
    record = activity.record
    is_current = now < record.expires_at or activity.last_wake_ended_at <= record.reported_at
    return record.state is AgentState.GONE and is_current


def _is_observed(activity: AgentActivity) -> bool:
    record = activity.record
    is_known = record.is_self_reported or record.state is AgentState.GONE
    return is_known or activity.has_observable_turns


def _find_inactivity(activity: AgentActivity, now: float) -> Inactivity | None:
    record, is_gone = activity.record, is_agent_gone(activity, now)
    if record.is_paused:
        return None
    if is_gone and not activity.can_autostart:
        return Inactivity(record.agent, is_gone=True, since=record.state_since, can_be_woken=False)
    if activity.has_pending_wake:
        return None
    if record.state in (AgentState.IDLE, AgentState.GONE):
        since = record.state_since
    elif record.get_state(now) is AgentState.UNKNOWN:
        since = min(record.expires_at, now)
    else:
        return None
    since = max(since, activity.last_wake_ended_at)
    return Inactivity(
        record.agent,
        is_gone,
        since,
        can_be_woken=True,
        last_delegated_at=activity.last_delegated_at,
    )
