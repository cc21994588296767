"""What a run records outside the product, and the graph's Tasks. Times are Unix times."""

import json
import math
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from tests.support.sqlite import open_sqlite

DAEMON = "daemon"  # the `agent` of the daemon's outages
OPEN_STATES = ("Submitted", "Working", "InputRequired")


class ModelRequest(NamedTuple):
    at: float
    agent: str
    action: str  # an `Action.kind`, or the fault that replaced the reply
    task_id: str
    text: str  # what is new in the conversation


class Post(NamedTuple):
    at: float
    text: str


@dataclass
class Period:
    kind: str  # a fault, `stopped` before an agent's first request, or one that `checks` derives
    agent: str
    start: float = field(default_factory=time.time)
    end: float = math.inf


@dataclass
class Records:
    requests: list[ModelRequest] = field(default_factory=list)
    faults: list[Period] = field(default_factory=list)
    inbox: list[Post] = field(default_factory=list)

    def list_open_faults(self, agent, *kinds):
        return [
            fault
            for fault in self.faults
            if fault.agent == agent and fault.kind in kinds and fault.end > time.time()
        ]

    def end_faults(self, agent, *kinds):
        for fault in self.list_open_faults(agent, *kinds):
            fault.end = time.time()


class Task(NamedTuple):
    id: str
    original_id: str  # shared by a Task and the copies that `task assign` made of it
    subject: str
    assignee: str
    states: list[tuple[str, float]]  # each state, and when the Task entered it

    @property
    def state(self):
        return self.states[-1][0]

    def find_period(self, state):
        """Return the start and the end of `state`, or None. No Task here enters a state twice."""
        times = [*(at for _, at in self.states), math.inf]
        indexes = [index for index, (each, _) in enumerate(self.states) if each == state]
        return (times[indexes[0]], times[indexes[0] + 1]) if indexes else None


def load_tasks(graph_path):
    """Return every Task by its id, with plain SQL."""
    with open_sqlite(graph_path, timeout_seconds=30) as connection:
        connection.execute("BEGIN")
        nodes = connection.execute(
            """SELECT id, json_extract(data, '$.properties') FROM Nodes
            WHERE json_extract(data, '$.properties.task.state') IS NOT NULL"""
        ).fetchall()
        moves = connection.execute(
            """SELECT entity_id, json_extract(event_payload, '$.newState'),
            json_extract(event_payload, '$.lastModifiedAt') FROM GraphLog
            WHERE entity_type = 'task_state_changed' ORDER BY log_id"""
        ).fetchall()
    tasks = {}
    for task_id, text in nodes:
        node = json.loads(text)
        original_id = node.get("previousTaskIds", [task_id])[0]
        states = [("Submitted", datetime.fromisoformat(node["sentAt"]).timestamp())]
        tasks[task_id] = Task(task_id, original_id, node["subject"], node["to"], states)
    for task_id, state, moved_at in moves:
        tasks[task_id].states.append((state, datetime.fromisoformat(moved_at).timestamp()))
    return tasks
