"""Answers each model request from the script, and injects the planned faults at those requests."""

import threading
import time

from tests.real_harnesses.model import Failure

from . import script
from .checks import measure_outages
from .plan import LEAD, PROVIDER_FAULTS, TASK_FAULTS
from .records import DAEMON, ModelRequest, Period

WORK_STEP_SECONDS = 3
FAILURES = {
    "http-400": Failure.BAD_REQUEST,
    "http-503": Failure.UNAVAILABLE,
    "cut-stream": Failure.CUT_STREAM,
    "usage-limit": Failure.USAGE_LIMIT,
}


class Provider:
    def __init__(self, plan, team, records):
        self._plan, self._team, self._records = plan, team, records
        self._pending_faults = {agent: list(faults) for agent, faults in plan.faults.items()}
        self._task_faults = {}
        self._faulted_jobs = set()
        self._lock = threading.Lock()

    def build_reply(self, request):
        self._team.model.requests.clear()  # each holds a whole conversation
        agent, records = script.find_agent(request.conversation), self._records
        with self._lock:
            received_at = time.time()
            records.end_faults(agent, "stopped", "harness-kill")
            action = self._select_action(agent, request.conversation)
            if outages := records.list_open_faults(agent, *PROVIDER_FAULTS):
                action = action._replace(kind=outages[0].kind, reply=FAILURES[outages[0].kind])
            elif fault := self._take_fault(agent, action):
                action = self._inject_fault(agent, fault, action, request.conversation)
            records.requests.append(
                ModelRequest(received_at, agent, action.kind, action.task_id, request.new_text)
            )
        # A harness rejects calls at once until its MCP server has started.
        if action.kind == "work" or "No such tool" in request.new_text:
            time.sleep(WORK_STEP_SECONDS)
        return action.reply

    def is_job_planned(self, job):
        """A worker gets further jobs until it has met its faults, so that timing omits none."""
        worker = self._plan.workers[job % len(self._plan.workers)]
        pending = self._pending_faults
        return job < self._plan.job_count or bool(pending[worker] or pending[LEAD])

    def _select_action(self, agent, conversation):
        if agent != LEAD:
            return script.select_worker_action(conversation, self._task_faults)
        return script.select_lead_action(
            conversation, self._task_faults, self._plan.workers, self.is_job_planned
        )

    def _take_fault(self, agent, action):
        """A fault replaces the lead's send of a job, or its first assignee's completion."""
        pending, key = self._pending_faults[agent], (action.kind, action.job)
        is_opportunity = action.kind in ("send", "complete") and not action.is_copy
        is_due = pending and pending[0].first_job <= action.job
        if not (is_opportunity and is_due) or key in self._faulted_jobs:
            return None
        now = time.time()
        if pending[0].kind == "daemon-kill" and measure_outages(self._records, now, now):
            return None  # there may be no process to kill
        self._faulted_jobs.add(key)
        return pending.pop(0)

    def _inject_fault(self, agent, fault, action, conversation):
        period = Period(fault.kind, DAEMON if fault.kind == "daemon-kill" else agent)
        self._records.faults.append(period)
        if fault.kind in TASK_FAULTS:
            period.end = period.start
            self._task_faults[action.task_id] = fault.kind
            return self._select_action(agent, conversation)
        if fault.kind == "daemon-kill":
            self._team.kill_daemon(fault.seconds)
            return action
        if fault.kind == "harness-kill":
            self._team.kill_harness(agent)
            return action._replace(kind=fault.kind, reply=Failure.CUT_STREAM)
        if fault.kind == "dialog":
            reply = self._team.harnesses[agent].build_shell_call(f"touch approved-{action.job}")
            return action._replace(kind=fault.kind, reply=reply)
        if fault.kind != "usage-limit":  # which lasts until the operator raises it
            period.end = period.start + fault.seconds
        return action._replace(kind=fault.kind, reply=FAILURES[fault.kind])
