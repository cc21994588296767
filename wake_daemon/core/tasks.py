"""The Task state machine, and the snapshot that each state change leaves in the log."""

from collections.abc import Collection
from typing import Annotated, Literal

import msgspec

from wake_daemon.core import limits, names, times
from wake_daemon.core.errors import (
    InvalidTransition,
    Refused,
    Unauthorized,
    fold_name,
    parse_choice,
)
from wake_daemon.core.json_models import Json, JsonModel, Malformed, TaskJson, decode_json

OPEN_TASK_STATES = ("Submitted", "Working", "InputRequired")
TASK_STATES = (
    *OPEN_TASK_STATES,
    *("Completed", "Canceled", "Failed", "Rejected", "AuthRequired", "Unknown", "Expired"),
    "Blocked",
)
AUTHORITY = "memory-core.v1"

# The role that may make each move. Expiry, a lease and retraction cause the only others.
_NEO_MOVES = {
    ("Submitted", "Working"): "assignee",
    ("Submitted", "Canceled"): "originator",
    ("Working", "InputRequired"): "assignee",
    ("Working", "Completed"): "assignee",
    ("Working", "Failed"): "assignee",
    ("InputRequired", "Working"): "originator",
}
MOVES = _NEO_MOVES | {
    ("Submitted", "Rejected"): "assignee",
    ("Working", "Canceled"): "originator",
    ("InputRequired", "Canceled"): "originator",
}

# The keys of a new Task that are interpreted, by their folded names. Others are the sender's.
_INPUT_KEYS = {fold_name(key): key for key in ("state", "ttl", "expiresAt", "taskGroup")}
_KEYS_KEPT_ON_RETRACTION = ("state", "assignee", "expiresAt")

NonEmptyText = Annotated[str, msgspec.Meta(min_length=1)]


class TaskSnapshot(JsonModel):
    """The payload of a `task_state_changed` row, in its stored key order."""

    schema_version: Literal["task-state-change.v1"]
    task_id: NonEmptyText
    previous_state: str
    new_state: str
    originator: NonEmptyText
    assignee: NonEmptyText | None
    assignment_authority: str | None
    last_modified_at: str
    actor: object = None

    @property
    def parties(self) -> set[str]:
        trusted_assignee = self.assignee if self.assignment_authority == AUTHORITY else None
        return {self.originator, trusted_assignee or self.originator}

    @property
    def inferred_actor(self) -> object:
        """The agent that made the move. Neo omits `actor`, so the move's role supplies it."""
        role = _NEO_MOVES.get((self.previous_state, self.new_state))
        return self.actor or (getattr(self, role) if role else None)


class TaskMove(JsonModel):
    """One state change in a Task's history."""

    source_event_id: str
    task_id: str
    previous_state: str
    new_state: str
    actor: str | None
    at: str
    note: str | None = None


class MoveResult(JsonModel):
    success: bool
    rows_affected: int
    task: TaskJson
    reason: str | None = None


class AssignResult(JsonModel):
    task_id: str  # of the copy
    warning: str | None = None


_SNAPSHOT_DECODER = msgspec.json.Decoder(TaskSnapshot)


def build_task(
    task_argument: Json | bool | None,
    ttl: times.Duration | None,
    task_group: str | None,
    now: float,
) -> Json | None:
    """Return the stored form of a message's Task arguments, or None for no Task."""
    if not task_argument and not isinstance(task_argument, dict):
        if ttl is not None:
            raise Refused(f"ttl applies only to a Task, got ttl {ttl!r:.64} without task")
        if task_group is not None:
            raise Refused(f"taskGroup applies only to a Task, got {task_group!r:.64} without task")
        return None
    fields = task_argument if isinstance(task_argument, dict) else {}
    limits.validate_document("Task", fields)
    task: Json = {"state": "Submitted"}
    for key, value in fields.items():
        if (input_key := _INPUT_KEYS.get(fold_name(str(key)))) is None:
            task[key] = value
        elif value not in (None, ""):
            task[input_key] = value
    task["state"] = parse_choice("state", str(task["state"]), TASK_STATES)
    if task_group is not None or "taskGroup" in task:
        task["taskGroup"] = _parse_task_group(task_group, task.get("taskGroup"))
    ttl_values = [value for value in (ttl, task.pop("ttl", None)) if value is not None]
    ttl_seconds = {times.parse_duration("ttl", value) for value in ttl_values}
    if len(ttl_seconds) > 1 or (ttl_seconds and "expiresAt" in task):
        raise Refused("a Task takes one expiry: pass only one of ttl, task.ttl and task.expiresAt")
    if ttl_seconds:
        (seconds,) = ttl_seconds
        limits.validate_range("ttl in seconds", seconds, 0, limits.MAX_TTL_SECONDS)
        task["expiresAt"] = times.format_iso(now + seconds)
    elif "expiresAt" in task:
        task["expiresAt"] = times.format_iso(
            times.parse_future_time("expiresAt", task["expiresAt"], now)
        )
    return task


def _parse_task_group(*values: object) -> str:
    """Return the one group name among `values`, ignoring None."""
    group_names = set()
    for value in values:
        if value is None:
            continue
        if type(value) not in (str, int) or not (name := str(value).strip()):
            raise Refused(f"taskGroup must be a name such as review-1, got {value!r:.64}")
        group_names.add(limits.validate_name("taskGroup", name))
    if len(group_names) > 1:
        raise Refused("a Task takes one group: pass only one of taskGroup and task.taskGroup")
    return group_names.pop()


def redact_task(task: Json) -> Json:
    """Return a retracted `task`: without the sender's fields, and Canceled if it was open."""
    redacted = {key: task[key] for key in _KEYS_KEPT_ON_RETRACTION if key in task}
    if redacted.get("state") in OPEN_TASK_STATES:
        redacted["state"] = "Canceled"
    return redacted


def parse_snapshot(task_id: str, payload: str) -> TaskSnapshot:
    snapshot = decode_json(payload, _SNAPSHOT_DECODER)
    if snapshot.task_id != task_id:
        raise Malformed("taskId is not the row's entity_id")
    if snapshot.previous_state not in TASK_STATES or snapshot.new_state not in TASK_STATES:
        raise Malformed("previousState or newState is an unknown state")
    if not times.is_canonical_iso(snapshot.last_modified_at):
        raise Malformed("lastModifiedAt is not an ISO time")
    return snapshot


def resolve_assignee(
    caller: str,
    properties: Json,
    recipient: str,
    agents: Collection[str],
    may_claim: bool,
    new_state: str,
) -> str | None:
    """Return the Task's assignee if `caller` moves it. A move claims an unclaimed shared Task."""
    if recipient != names.BROADCAST and not names.is_role(recipient):
        return recipient if recipient in agents else None
    task, kind = properties["task"], "role" if names.is_role(recipient) else "broadcast"
    stored_assignee = (
        task.get("assignee") if properties.get("taskAssignmentAuthority") == AUTHORITY else None
    )
    if task["state"] not in OPEN_TASK_STATES and stored_assignee is None:  # it ended unclaimed
        return None
    if task["state"] == "Submitted":
        if stored_assignee is not None:
            raise Refused(
                f"this {kind} Task is Submitted, but has the assignee {stored_assignee!r:.64}"
            )
        if may_claim and new_state == "Rejected":
            raise Refused(
                f"a {kind} Task cannot be Rejected, because another recipient may claim it;"
                " leave it Submitted"
            )
        if kind == "role" and new_state == "Working" and not may_claim:
            raise Unauthorized(f"only a member of {recipient} may claim this Task, not {caller}")
        return caller if may_claim and new_state != "Canceled" else None
    if isinstance(stored_assignee, str) and stored_assignee in agents:
        return stored_assignee
    if new_state == "Canceled":  # Neo 13.1.0 does not store which agent claimed a broadcast
        return None
    raise Refused(f"this {kind} Task is {task['state']}, but its assignee is not an agent")


def check_move(
    caller: str,
    originator: str,
    assignee: str | None,
    state: str,
    new_state: str,
    expected_state: str | None,
    may_claim: bool = False,
) -> str | None:
    """Return the reason if `state` is not `expected_state`, or None if the move is valid.

    Raise Unauthorized if `caller` may not move the Task to `new_state`.
    """
    roles = {"originator": originator, "assignee": assignee}
    is_party = caller in roles.values()
    # A recipient of a shared Task is not a party once another agent has claimed it.
    if expected_state not in (None, state) and (is_party or may_claim):
        return f"State mismatch: expected {expected_state}, found {state}"
    if not is_party:
        assignee_hint = f", which {assignee} holds" if assignee else ""
        raise Unauthorized(
            f"{caller} is neither originator nor assignee of this Task{assignee_hint}"
        )
    allowed_states = [
        target
        for (source, target), role in MOVES.items()
        if source == state and roles[role] == caller
    ]
    if new_state not in allowed_states:
        alternatives = (
            f"only to {' or '.join(allowed_states)}" if allowed_states else "nor to any other state"
        )
        raise InvalidTransition(
            f"{caller} cannot move this Task from {state} to {new_state}, {alternatives}"
        )
    return None
