"""Escalates an open Task that nothing will move: to its agent, originator and operator."""

import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

import structlog

from wake_daemon.core.agent_state import TEAM
from wake_daemon.core.events import STALL, Event
from wake_daemon.core.log_position import LogPosition
from wake_daemon.core.prompt import quote_text, sanitize_line, sanitize_name
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.stalls import (
    Escalation,
    Inactivities,
    Notice,
    OpenTask,
    Stage,
    find_inactivities,
    plan_notice,
)
from wake_daemon.core.times import format_duration, format_iso, format_local_time, get_aligned_delay
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.engine.event_types import ClaimedEvent, EventType
from wake_daemon.engine.sources.base import EventSource
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import log, offers, open_tasks
from wake_daemon.store.graph.schedules import filter_waiting_agents
from wake_daemon.store.ledger import checkpoints, stalls
from wake_daemon.store.ledger.activity import load_activities
from wake_daemon.store.stores import Stores
from wake_daemon.system.clock import JumpDetector

MAX_INTERVAL_SECONDS = 10.0
MAX_PLAN_AGE_SECONDS = 600.0
CHECKS_PER_TIMEOUT = 5
WARMUP_CHECK_COUNT = 2  # after a start or a sleep, so that stored agent states are refreshed
MAX_LISTED_AGENTS = 3
MAX_PAYLOAD_AGENTS = 50
_REMINDERS = {  # by state: the instruction, and the move that its command makes
    "Submitted": ("Start it, or else move it to Rejected.", "Working"),
    "Working": ("Finish it, or else move it to Failed or InputRequired.", "Completed"),
    "InputRequired": ("Answer the question in its last note, or else cancel it.", "Working"),
}


async def _find_stale_notices(
    tx: Transaction, stores: Stores, events: Sequence[ClaimedEvent]
) -> dict[int, Reason]:
    tasks = await open_tasks.load_by_id(tx, {each.event.payload["taskId"] for each in events})
    prefixes = tuple(map(_format_id_prefix, tasks))
    return {
        claimed.id: Reason(ReasonCode.TASK_MOVED)
        for claimed in events
        if not claimed.event.source_id.startswith(prefixes)
    }


def _describe_notice(event: Event) -> str:
    return sanitize_line(event.payload["text"], 1000)


class StallSource(EventSource):
    name = "stalls"
    event_types = {STALL: EventType(_describe_notice, _find_stale_notices)}

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._jump_detector = JumpDetector(self.stores.clock)
        self._observing_since = self.stores.clock.get_monotonic_time()
        self._tasks: list[OpenTask] = []
        self._tasks_version: object = None
        self._agents = [TEAM]  # TEAM, and the responsible agents of `_tasks`
        self._delegation_times: dict[str, float] = {}  # `sent_at` of each one's newest open Task
        self._previous_delegation_times: dict[str, float] = {}
        # While these inputs stay the same, no notice is due before `_next_plan_at`.
        self._planned_inputs: tuple[object, Inactivities, float] | None = None
        self._next_plan_at = 0.0

    async def run_step(self) -> float:
        clock, timeout = self.stores.clock, self.stores.settings.stall_timeout
        interval = MAX_INTERVAL_SECONDS
        if timeout > 0:
            interval = min(interval, timeout / CHECKS_PER_TIMEOUT)
        if self._jump_detector.measure_jump():
            self._observing_since, self._planned_inputs = clock.get_monotonic_time(), None
        observed_seconds = clock.get_monotonic_time() - self._observing_since
        is_warmed_up = observed_seconds >= WARMUP_CHECK_COUNT * interval
        if is_warmed_up and self.dispatcher.read_progress.is_complete:
            await self._check_tasks(timeout)
        return get_aligned_delay(clock.get_time(), interval)

    async def _check_tasks(self, timeout: float) -> None:
        await self._refresh_tasks(is_enabled=timeout > 0)
        current_times = dict(self._delegation_times)
        if self._tasks:  # an own watch or one-shot timer counts as a subtask of every Task
            waiting = await self.stores.graph.run_short_read(filter_waiting_agents, self._agents)
            current_times |= dict.fromkeys(waiting, math.inf)
        # A subtask that has ended counts for one more check, since its wake may not be queued yet.
        delegation_times = {
            name: max(self._previous_delegation_times.get(name, 0.0), current_times.get(name, 0.0))
            for name in self._agents
        }
        self._previous_delegation_times = current_times
        ledger, now = self.stores.ledger, self.stores.clock.get_time()
        inactivities = await ledger.run_short_read(self._load_inactivities, delegation_times)
        inputs = self._tasks_version, inactivities, timeout
        if inputs == self._planned_inputs and now < self._next_plan_at:
            return
        stored = await ledger.run_read(stalls.load_escalations)
        notices = self._plan_notices(self._tasks, stored, inactivities, timeout)
        ended = stored.keys() - {(task.id, task.version) for task in self._tasks}
        due_tasks = [task for task, notice in notices if notice.due_at <= now]
        if due_tasks or ended:
            await self._escalate_tasks(due_tasks, ended, delegation_times, timeout)
        # Planning periodically also deletes a row that another daemon saved for an ended Task.
        due_times = [notice.due_at for _, notice in notices]
        self._next_plan_at = min([now + MAX_PLAN_AGE_SECONDS, *due_times])
        self._planned_inputs = inputs

    async def _refresh_tasks(self, is_enabled: bool) -> None:
        version = None
        if is_enabled:
            summary = await self.stores.graph.run_short_read(log.summarize_log)
            position = LogPosition(summary.head, summary.head_fingerprint)
            version = position, await self.stores.graph.run_short_read(offers.get_version)
        if version == self._tasks_version:
            return
        self._tasks = await self.stores.graph.run_read(open_tasks.load_all) if version else []
        self._tasks_version = version
        if self.stores.settings.neo:  # Neo's agents use roles that have no members here
            self._tasks = [
                task
                for task in self._tasks
                if not task.role or task.responsible or task.ended_offers
            ]
        self._agents = [TEAM, *{name for task in self._tasks for name in task.responsible}]
        oldest_first = sorted(self._tasks, key=lambda task: task.sent_at)
        self._delegation_times = {task.originator: task.sent_at for task in oldest_first}

    async def _load_inactivities(
        self, tx: Transaction, delegation_times: Mapping[str, float]
    ) -> Inactivities:
        if not self._tasks:
            return {}
        activities = await load_activities(tx, self._agents, self.subscriptions.by_route)
        for name, activity in activities.items():
            activity.last_delegated_at = delegation_times[name]
        return find_inactivities(activities, self.stores.clock.get_time())

    async def _escalate_tasks(
        self,
        due_tasks: Sequence[OpenTask],
        ended: set[stalls.TaskVersion],
        delegation_times: Mapping[str, float],
        timeout: float,
    ) -> None:
        # Another daemon may have loaded newer Tasks, and recorded their notices.
        ids = {task_id for task_id, _ in ended} if timeout else set()
        current = await self.stores.graph.run_read(open_tasks.load_by_id, ids)
        ended -= {(task.id, task.version) for task in current}

        async def save_notices(tx: Transaction) -> list[tuple[OpenTask, Notice]]:
            """Plan again under the cursor's lock, so that two daemons give each notice once."""
            await checkpoints.get_cursor(tx, lock=True)
            await stalls.delete_escalations(tx, ended)
            stored = await stalls.load_escalations(tx)
            inactivities = await self._load_inactivities(tx, delegation_times)
            now = self.stores.clock.get_time()
            planned = self._plan_notices(due_tasks, stored, inactivities, timeout)
            notices = [(task, notice) for task, notice in planned if notice.due_at <= now]
            rows, events = [], defaultdict(list)
            for task, notice in notices:
                is_alert = notice.stage is Stage.OPERATOR
                alert_text = _format_escalation(task, notice, now) if is_alert else None
                rows.append((task, Escalation(notice.stage, now), alert_text))
                for agent in _list_recipients(task, notice):
                    events[agent].append(_build_event(task, notice, agent, now))
            await stalls.save_escalations(tx, rows)
            for agent in sorted(events):
                await self.enqueue_events(tx, agent, events[agent])
            return notices

        for task, notice in await self.stores.ledger.run_write(save_notices):
            stage = notice.stage.name.lower()
            structlog.get_logger().info("a Task has stalled", task=task.id, stage=stage)

    def _plan_notices(
        self,
        tasks: Sequence[OpenTask],
        stored: Mapping[stalls.TaskVersion, Escalation],
        inactivities: Inactivities,
        timeout: float,
    ) -> list[tuple[OpenTask, Notice]]:
        index, notices = self.subscriptions, []
        operators = {  # each of their routes receives the alerts
            owner
            for owner in {index.by_id[key].owner for key in index.alert_ids}
            if index.alert_ids.issuperset(each.id for each in index.by_owner[owner])
        }
        for task in tasks:
            escalation = stored.get((task.id, task.version)) or Escalation()
            if notice := plan_notice(task, escalation, inactivities, timeout, operators):
                notices.append((task, notice))
        return notices


def _list_recipients(task: OpenTask, notice: Notice) -> list[str]:
    if notice.stage is Stage.REMINDER:
        return [each.agent for each in notice.inactive_agents if each.can_be_woken]
    return [task.originator] if notice.stage is Stage.ORIGINATOR else []


def _format_id_prefix(task: OpenTask) -> str:
    return f"STALL:{task.id}:{task.version}:"


def _build_event(task: OpenTask, notice: Notice, agent: str, now: float) -> Event:
    if notice.stage is Stage.REMINDER:
        instruction, next_state = _REMINDERS[task.state]
        text = (
            f"Task {quote_text(task.subject)} ({task.id}) is still {task.state} and waits for"
            f" {agent}, who {_describe_inactivity(notice, now)} with nothing pending."
            f" {instruction} Use transition_task, or `wake-daemon task move {task.id} {next_state}"
            f" --as {shlex.quote(agent)} --note TEXT`"
        )
    else:
        text = _format_escalation(task, notice, now)
    stage = notice.stage.name.lower()
    payload = {
        "taskId": task.id,
        "state": task.state,
        "originator": task.originator,
        "stalledOn": {
            each.agent: each.state.value for each in notice.inactive_agents[:MAX_PAYLOAD_AGENTS]
        },
        "since": format_iso(notice.since),
        "stage": stage,
        "text": text,
    }
    return Event(STALL, _format_id_prefix(task) + stage, 0, payload)


def _format_escalation(task: OpenTask, notice: Notice, now: float) -> str:
    names = [each.agent for each in notice.inactive_agents]
    agents = " or ".join(names[:MAX_LISTED_AGENTS])
    if len(names) > MAX_LISTED_AGENTS:
        agents += "…"
    flag = f"--as {shlex.quote(task.originator)}"
    if task.state == "InputRequired":
        remedy = (
            f"Read the question with `wake-daemon task show {task.id}` and answer it with"
            f" `wake-daemon task move {task.id} Working {flag} --note TEXT`"
        )
    else:
        remedy = f"Reassign it with `wake-daemon task assign {task.id} {flag} --to @NAME`"
    role = sanitize_name(task.role)
    if not role:
        cause = f"waits for {agents}, who {_describe_inactivity(notice, now)}"
    elif task.responsible:
        cause = f"no member of {role} ({agents}) has claimed it"
    else:
        cause = f"{role} has no member that can claim it"
    return (
        f"Task {quote_text(task.subject)} has stalled: it is {task.state} and {cause}"
        f" as of {format_local_time(now)}. {remedy},"
        f" or cancel it with `wake-daemon task move {task.id} Canceled {flag}`"
    )


def _describe_inactivity(notice: Notice, now: float) -> str:
    states = sorted({each.state for each in notice.inactive_agents})
    return f"has been {' or '.join(states)} for {format_duration(now - notice.since)}"
