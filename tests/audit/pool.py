"""The crash audit of a role: eight workers with leases, while they and the daemon are killed."""

import asyncio
import json
import random
import time
from collections import Counter
from typing import NamedTuple

from tests.audit import children, pool_workers
from tests.audit.audit import Audit
from tests.support import wait_until
from tests.support.postgres import find_free_port

WORKERS = [f"@worker{number}" for number in range(8)]
TASKS_PER_ROUND = 25
ROUND_TIMEOUT_SECONDS = 20
PROGRESS_TIMEOUT_SECONDS = 120
# In place of a minute. A killed worker loses the offers that it had acknowledged.
FAULT_OFFER_TIMEOUT_SECONDS = 5
_MOVES_QUERY = """SELECT entity_id, event_payload FROM GraphLog
    WHERE entity_type = 'task_state_changed' ORDER BY log_id"""


class Move(NamedTuple):
    state: str
    actor: str


class Record(NamedTuple):
    """A line that a worker wrote, after the call that it describes had returned."""

    kind: str
    agent: str
    task_id: str


def check_histories(histories, records):
    """Return the violation counts. `histories` has the moves of each Task, in log order."""
    violations = Counter(
        dict.fromkeys(("not ended", "ended twice", "held by two workers", "wrong expiry count"), 0)
    )
    for moves in histories.values():
        states, holder, has_conflict = [move.state for move in moves], None, False
        for state, actor in moves:
            if state == "Working":
                has_conflict |= holder is not None
            elif state == "Completed":
                has_conflict |= holder != actor
            holder = actor if state == "Working" else None
        end_count = states.count("Completed") + states.count("Failed")
        violations["not ended"] += end_count == 0 or states[-1] in ("Submitted", "Working")
        violations["ended twice"] += end_count > 1
        violations["held by two workers"] += has_conflict
        requeue_counts = [2] if "Failed" in states else [0, 1, 2]
        violations["wrong expiry count"] += states.count("Submitted") not in requeue_counts
    states_by_kind = {"claimed": "Working", "completed": "Completed"}
    confirmed = Counter(
        (record.task_id, Move(states_by_kind[record.kind], record.agent))
        for record in records
        if record.kind in states_by_kind
    )
    logged = Counter((task_id, move) for task_id, moves in histories.items() for move in moves)
    return {**violations, "confirmed but not logged": (confirmed - logged).total()}


class PoolAudit(Audit):
    def __init__(self, directory, db, breakage, has_faults):
        super().__init__(directory, None, breakage, db)
        self.has_faults, self.task_ids, self.workers = has_faults, [], {}
        self.ports = {name: find_free_port() for name in WORKERS}

    def run_pool(self, task_count):
        """Return the metrics, and the violation counts, which must be zero."""
        self.call_team(self._subscribe_workers)
        try:
            self.workers = {name: self.start_worker(name) for name in WORKERS}
            wait_until(lambda: self._count_records()["ready"] == len(WORKERS), 120)
            self.daemons = [self.start_daemon(0)]
            for round_index, sent_count in enumerate(range(0, task_count, TASKS_PER_ROUND)):
                self._send_tasks(min(TASKS_PER_ROUND, task_count - sent_count))
                if self.has_faults:
                    self._kill_during_work(sent_count, kills_daemon=round_index % 2 == 0)
            self._wait_until_ended()
        finally:
            for process in [*self.daemons, *self.workers.values()]:
                process.kill()
                process.join()
        histories, records = self._load_histories(), self._count_records()
        states = Counter(move.state for moves in histories.values() for move in moves)
        metrics = {
            "Tasks": task_count,
            "completed": states["Completed"],
            "failed at the third expiry": states["Failed"],
            "lease expiries": states["Submitted"] + states["Failed"],
            "late moves refused": records["refused"],
            "offers received": records["offer"],
            "wakes": records["wake"],
            **self.counts,
        }
        violations = check_histories(histories, self._load_records())
        if not self.has_faults:
            violations["wakes above one per Task"] = max(records["wake"] - task_count, 0)
        return metrics, violations | ({} if self.settings.is_clustered else self.check_integrity())

    def start_daemon(self, index):
        if not self.has_faults:
            return self._start_child("daemon", index, children.run_daemon, None)
        return self._start_child(
            "daemon", index, children.run_pool_daemon, FAULT_OFFER_TIMEOUT_SECONDS
        )

    def start_worker(self, name):
        arguments = name, self.ports[name], self.receipts_path, self.has_faults, self.breakage
        return self._start_child(name, 0, pool_workers.run_worker, *arguments)

    def _kill_during_work(self, min_claim_count, kills_daemon):
        """Kill the worker of a new claim, which probably still holds it.

        The delay is measured in claims, so that the pool also makes progress on a slow machine.
        """

        def list_claimants():
            return [record.agent for record in self._load_records() if record.kind == "claimed"]

        claim_count = max(len(list_claimants()), min_claim_count) + random.randint(1, 10)
        deadline = time.monotonic() + ROUND_TIMEOUT_SECONDS
        wait_until(lambda: len(list_claimants()) >= claim_count or time.monotonic() > deadline)
        name = (list_claimants() or WORKERS)[-1]
        self.kill_process(self.workers[name], "worker kills")
        self.workers[name] = self.start_worker(name)
        if kills_daemon:
            self.kill_process(self.daemons[0], "daemon kills")
            self.daemons[0] = self.start_daemon(0)

    async def _subscribe_workers(self, team):
        await team.add_agents("@lead")
        await team.add_agents(*WORKERS, role="worker")
        for name, port in self.ports.items():
            url = f"http://127.0.0.1:{port}/wake"
            await team.subscribe(name, webhook=url, window=0, triggers=["SENT_TO_ME"])

    def _send_tasks(self, task_count):
        async def send_tasks(team):
            lead = team.mailbox("@lead")
            sends = (lead.send("role:worker", "Job", task=True) for _ in range(task_count))
            return await asyncio.gather(*sends)

        self.task_ids += [sent.message_id for sent in self.call_team(send_tasks)]

    def _wait_until_ended(self):
        """Wait until no Task is open, or until none ends for `PROGRESS_TIMEOUT_SECONDS`."""
        previous_count, deadline = None, float("inf")
        while time.monotonic() < deadline:
            for process in [*self.daemons, *self.workers.values()]:
                assert process.is_alive(), process.log.read_text()[-3000:]
            if not (open_count := len(self.call_team(lambda team: team.open_tasks()))):
                break
            if open_count != previous_count:
                previous_count, deadline = open_count, time.monotonic() + PROGRESS_TIMEOUT_SECONDS
            time.sleep(0.5)
        if self.has_faults:  # a suspended worker may still attempt its late move
            time.sleep(pool_workers.MAX_SUSPENSION_SECONDS - pool_workers.LEASE_SECONDS)

    def _load_records(self):
        lines = self.receipts_path.read_text().split("\n")[:-1]
        return [Record(*line.split()) for line in lines]

    def _count_records(self):
        return Counter(record.kind for record in self._load_records())

    def _load_histories(self):
        histories = {task_id: [] for task_id in self.task_ids}
        for task_id, payload in self._query_graph(_MOVES_QUERY):
            snapshot = json.loads(payload)
            histories[task_id].append(Move(snapshot["newState"], snapshot["actor"]))
        return histories
