"""Checks each stall notice, when it is committed, against what the users and harnesses did."""

import json
import re
from typing import NamedTuple

from tests.simulation.model import Violation, check_invariant

OPEN_STATES = ("Submitted", "Working", "InputRequired")
REMINDER, ORIGINATOR, OPERATOR = 1, 2, 3
MAX_GONE_SECONDS = 60
TOLERANCE_SECONDS = 0.002  # the graph's timestamps are in milliseconds
MAX_ESCALATION_ROUNDS = 40


class TaskVersion(NamedTuple):
    """A Task from one move until the next."""

    id: str
    state: str
    originator: str
    recipients: tuple
    responsible: tuple
    sent_at: float
    moved_at: float


class StallChecker:
    def __init__(self, simulation):
        self.simulation, self.model, self.clock = simulation, simulation.model, simulation.clock
        self.timeout = simulation.settings.stall_timeout
        self._versions = {}  # by the model's event, also if a restore has undone it
        self._tasks = {}  # the first version, by id
        self._rows = {}
        self._active_at = {}  # by (agent, address), with None for a report or a hook
        self._gone_at = {}  # when each agent was first gone
        self._max_wall_time = 0

    def record_task(self, event, originator, recipients):
        now, recipients = self.clock.get_time(), tuple(recipients)
        version = TaskVersion(event.key, "Submitted", originator, recipients, recipients, now, now)
        self._versions[event] = self._tasks[event.key] = version

    def record_move(self, event, move):
        agent = move["originator" if move["newState"] == "InputRequired" else "assignee"]
        self._versions[event] = self._tasks[move["taskId"]]._replace(
            state=move["newState"], responsible=(agent,), moved_at=event.at
        )

    def record_activity(self, agent, address=None):
        """Record a wake at `address`, or else that `agent` has said that it is busy."""
        if self.clock.get_time() > self._max_wall_time:  # or else the report counts as late
            self._active_at[agent, address] = self.clock.get_time()

    def record_gone(self, agent):
        self._gone_at.setdefault(agent, self.clock.get_time())

    def prepare_clock_jump(self):
        self._max_wall_time = max(self._max_wall_time, self.clock.get_time())
        self._active_at.clear()
        self._gone_at = dict.fromkeys(self._gone_at, 0)

    def _list_open_tasks(self, max_step):
        events = (each for each in self.model.events if each.step <= max_step)
        versions = {task.id: task for each in events if (task := self._versions.get(each))}
        return [task for task in versions.values() if task.state in OPEN_STATES]

    def _has_subtask(self, agent, task, open_tasks):
        received_at = task.moved_at if task.state == "InputRequired" else task.sent_at
        received_at = max(received_at, task.sent_at) + TOLERANCE_SECONDS / 2
        return any(each.originator == agent and each.sent_at > received_at for each in open_tasks)

    def check_commit(self, writer):
        """Check the notices in the ledger commit that the connection `writer` has just made."""
        query = "SELECT task_id, version, stage, notified_at, alert_text FROM stalls"
        rows = {row[:2]: row[2:] for row in self.simulation.ledger.run_sql(query)}
        previous_rows, self._rows = self._rows, rows
        for key, row in rows.items():
            if row != previous_rows.get(key):
                processes = filter(None, self.simulation.processes)
                process = next(each for each in processes if each.daemon.stores.ledger is writer)
                self._check_notice(key, row, previous_rows.get(key, (0, 0, None)), process.idle_at)

    def _check_notice(self, key, row, previous_row, idle_at):
        """The daemon must know of all that had happened at step `idle_at`, when it was idle."""
        (stage, now, alert_text), (previous_stage, previous_at, _) = row, previous_row
        task = self._find_version(*key)
        self.simulation.counts[f"stall notices {stage}"] += 1
        self.simulation.add_trace_line("  notice", task, stage, now, alert_text)
        check_invariant("notice repeated", stage > previous_stage, key, stage)
        is_own_task = task.responsible == (task.originator,)
        if stage == OPERATOR and not is_own_task:
            is_next = previous_stage == ORIGINATOR and now >= previous_at + self.timeout
            check_invariant("notice out of order", is_next, key, previous_row)
        known_tasks = self._list_open_tasks(idle_at)
        was_open = self.simulation.counts["restores"] or any(
            task in self._list_open_tasks(step) for step in range(idle_at, self.model.step + 1)
        )
        check_invariant("false notice", was_open, key, "the Task had moved")
        open_tasks = set(known_tasks) & set(self._list_open_tasks(self.model.step))
        states = self._check_recipients(task, key, stage) or _parse_agent_states(alert_text)
        for agent, state in states.items():
            check_invariant("false notice", agent in task.responsible, key, agent)
            if reason := self._find_activity(agent, state, task, open_tasks, now):
                raise Violation(f"false notice: {key} {agent} is not {state}: {reason}")
            if state == "idle" and stage > REMINDER:
                is_next = previous_stage and now >= previous_at + self.timeout
                check_invariant("notice out of order", is_next, key, previous_row)

    def _find_version(self, task_id, version):
        state, _, moved_at = version.partition(":")
        for task in self._versions.values():
            is_same_time = abs(task.moved_at - float(moved_at)) < TOLERANCE_SECONDS
            if (task.id, task.state) == (task_id, state) and is_same_time:
                return task
        raise Violation(f"false notice: {task_id} never was {version}")

    def _check_recipients(self, task, key, stage):
        """Return the agents' states as the notice's events give them, if it has new events."""
        if stage == OPERATOR:
            return {}
        rows = self.simulation.ledger.run_sql(
            """SELECT r.agent, r.label, e.payload, e.queued_at FROM events e
            JOIN routes r ON r.id = route WHERE source_id = ?""",
            ":".join(["STALL", *key, "reminder" if stage == REMINDER else "originator"]),
        )
        recipients = task.responsible if stage == REMINDER else (task.originator,)
        routes = {(agent, label.split()[-1]) for agent, label, *_ in rows}
        check_invariant("unexpected", all(each[0] in recipients for each in routes), key, routes)
        expected = {each for each in self.model.caught_up_routes if (each[0],) == recipients}
        check_invariant("lost", expected <= routes, key, expected - routes)
        payloads = [row[2] for row in rows if row[2] and row[3] == self.clock.get_time()]
        return json.loads(payloads[0])["stalledOn"] if payloads else {}

    def _find_activity(self, agent, state, task, open_tasks, now):
        """Return why `task` has not stalled on `agent`, or None."""
        seconds = self.timeout if state == "idle" else min(self.timeout, MAX_GONE_SECONDS)
        cutoff = now - seconds + TOLERANCE_SECONDS
        if agent in self.simulation.users.paused:
            return "it is paused"
        if max(task.moved_at, self._active_at.get((agent, None), 0)) > cutoff:
            return "it was busy, or the Task moved, within the timeout"
        if state == "gone" and self._gone_at.get(agent, now) > cutoff:
            return "it was not gone"
        if state != "idle":
            return None
        routes = [each for each in self.model.caught_up_routes if each[0] == agent]
        if any(self._active_at.get(route, 0) > cutoff for route in routes):
            return "it was woken within the timeout"
        turns = self.simulation.harnesses[agent].open_turns
        if any(turn.is_recorded and turn.route in routes for turn in turns):
            return "the turn of its wake is open"
        if not self.simulation.counts["restores"] and self._has_subtask(agent, task, open_tasks):
            return "it waits for a subtask"
        return None

    def verify_escalation(self, run_until_idle):
        """Run without faults until the operator's alerts name each Task that nothing will move."""
        run_to_completion = self.simulation.client_process.run_to_completion
        self.clock.advance(max(self._max_wall_time - self.clock.get_time(), 0))
        for _ in range(MAX_ESCALATION_ROUNDS):
            run_until_idle()
            alerts = run_to_completion(self.simulation.team.status()).alerts
            if any(alert.kind == "budget" for alert in alerts):
                run_to_completion(self.simulation.users.resume_team())
            texts = " ".join(alert.text for alert in alerts if alert.kind == "stalled")
            alerted_ids = set(re.findall(r"wake-daemon task move (\S+) Canceled", texts))
            open_tasks = self._list_open_tasks(self.model.step)
            stalled_ids = {task.id for task in open_tasks if self._must_stall(task, open_tasks)}
            missed_ids = stalled_ids - alerted_ids
            ended_ids = alerted_ids - {task.id for task in open_tasks}
            if not missed_ids and not ended_ids:
                self.simulation.counts["escalated Tasks"] += len(stalled_ids)
                return
            self.clock.advance(self.timeout + 1)
        check_invariant("stall missed", not missed_ids, *sorted(missed_ids))
        raise Violation(f"false notice: an alert outlasts {sorted(ended_ids)}")

    def _must_stall(self, task, open_tasks):
        routes = {each.route for each in self.model.subscriptions.values()}
        is_observable = any(
            (agent, address) in routes
            for agent in task.responsible
            for address in ("claude", "script")
        )
        return is_observable and not any(
            self._has_subtask(agent, task, open_tasks) for agent in task.responsible
        )


def _parse_agent_states(alert_text):
    if not (match := re.search(r"waits for (.*), who has been (.*?) for ", alert_text or "")):
        return {}
    return dict.fromkeys(match[1].split(" or "), match[2])
