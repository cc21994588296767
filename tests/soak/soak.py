"""One run: start the team, wait until its work has ended, and evaluate the records."""

import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

from tests.real_harnesses.model import MockModel
from tests.real_harnesses.sandbox import Sandbox

from . import checks
from .provider import Provider
from .records import Records, load_tasks
from .scripted_operator import Operator
from .team import Team

POLL_SECONDS = 1
# The evidence that a fault has had its effect, as names of figures.
EXPECTED_FIGURES = {
    "usage-limit": ["alerts: limited"],
    "dialog": ["alerts: blocked"],
    "harness-kill": ["autostarts after a kill", "notices: originator, gone"],
    "forgotten": ["notices: reminder, idle"],
    "ignored": ["notices: originator, idle", "reassignments"],
    "abandoned": ["Tasks named to the operator"],
    "endless": ["stops during a turn"],
}


class Soak:
    def __init__(self, plan, breakage, progress_timeout):
        self._plan, self._breakage, self._progress_timeout = plan, breakage, progress_timeout
        self._records, self._tasks = Records(), {}
        self.diagnostics = ""

    def run_soak(self):
        """Return the figures, and the violations by check."""
        with ExitStack() as stack:
            sandbox = stack.enter_context(Sandbox())
            model = stack.enter_context(MockModel(sandbox.create_listener()))
            team = Team(sandbox, model, self._plan, self._records, self._breakage)
            model.build_default_reply = Provider(self._plan, team, self._records).build_reply
            operator = stack.enter_context(Operator(team, self._records))
            team.connect_agents(operator.url)
            try:
                team.start_work()
                violations = self._wait_for_end(team, operator)
            finally:
                self.diagnostics = f"{self._format_timeline()}\n{team.format_diagnostics()}"
        return self._count_figures(), violations

    def _wait_for_end(self, team, operator):
        """Return at success, at a violation that is final, or when no Task moves any more."""
        graph_path = team.product.run_command("status")["db"]
        hookless_agents = [agent for agent, each in team.harnesses.items() if not each.has_hooks]
        while True:
            time.sleep(POLL_SECONDS)
            team.supervise_daemon()
            operator.raise_action_errors()
            live = self._records  # copied first, so that the graph has every Task that it names
            records = Records(list(live.requests), live.faults, list(live.inbox))
            tasks = self._tasks = load_tasks(graph_path)
            final = {
                "worked by two agents": checks.find_concurrent_work(
                    tasks, records, hookless_agents
                ),
                "false alerts": checks.find_false_alerts(tasks, records),
            }
            pending = {
                "silent Tasks": checks.find_silent_tasks(tasks, records, self._plan.job_count),
                "missing coverage": self._find_missing_coverage(),
            }
            if any(final.values()):  # the unfinished work is then no violation
                return {name: [] for name in pending} | final
            if not any(pending.values()) or self._has_timed_out():
                return pending | final

    def _has_timed_out(self):
        times = [task.states[-1][1] for task in self._tasks.values()]
        times += [fault.end for fault in self._records.faults if fault.kind == "stopped"]
        return time.time() > max(times) + self._progress_timeout

    def _find_missing_coverage(self):
        figures = self._count_figures()
        planned = Counter(fault.kind for faults in self._plan.faults.values() for fault in faults)
        expected = {name: 1 for kind in planned for name in EXPECTED_FIGURES.get(kind, ())}
        expected |= {f"faults: {kind}": count for kind, count in planned.items()}
        expected |= {f"completed by {worker}": 1 for worker in self._plan.workers}
        return [
            f"{name} is {figures[name]}, expected {count}"
            for name, count in expected.items()
            if figures[name] < count
        ]

    def _count_figures(self):
        records, groups = self._records, checks.group_copies(self._tasks)
        notices = checks.list_notices(records)
        named_ids = {notice.match["id"] for notice in notices if notice.stage == "operator"}
        figures = Counter(
            {
                "Tasks": len(groups),
                "Tasks named to the operator": sum(
                    last.state != "Completed" and last.id in named_ids for *_, last in groups
                ),
                "reassignments": len(self._tasks) - len(groups),
                "model requests": len(records.requests),
                "steps after another agent's claim": sum(
                    len(checks.list_late_steps(task, copy, records))
                    for group in groups
                    for task, copy in pairwise(group)
                ),
            }
        )
        names = [
            f"completed by {last.assignee}" for *_, last in groups if last.state == "Completed"
        ]
        names += [f"alerts: {alert.kind}" for alert in checks.parse_alerts(records.inbox)]
        names += [f"notices: {each.stage}, {each.match['inactivity']}" for each in notices]
        for fault in records.faults:
            if fault.kind != "stopped":
                names.append(f"faults: {fault.kind}")
            if fault.kind == "harness-kill" and fault.end <= time.time():
                is_manual = fault.agent == self._plan.manual_worker
                names.append("restarts by the operator" if is_manual else "autostarts after a kill")
        for worker in self._plan.workers:
            requests = [request for request in records.requests if request.agent == worker]
            names += [
                "stops during a turn"
                for previous, request in pairwise(requests)
                if previous.action in ("ask", "work") and "stop working on it" in request.text
            ]
        figures.update(sorted(names))
        return figures

    def _format_timeline(self):
        records = self._records
        lines = [(post.at, f"inbox {post.text!r}") for post in records.inbox]
        lines += [
            (fault.start, f"fault {fault.agent} {fault.kind} for {fault.end - fault.start:.1f} s")
            for fault in records.faults
        ]
        lines += [
            (at, f"request {agent} {action} {task_id} {text[-600:]!r}")
            for at, agent, action, task_id, text in records.requests
        ]
        return "\n".join(
            f"{time.strftime('%X', time.localtime(at))}.{int(at % 1 * 10)} {line}"
            for at, line in sorted(lines)
        )
