"""The scripted model. It knows of a Task, a stop or a stall only from the request's conversation.

`task_faults` maps a Task's id to the way in which the model mishandles it:

    forgotten  the worker ends its turn after the claim, and continues when it is reminded
    ignored    the worker ignores the reminder too, so the lead must reassign the Task
    abandoned  the lead also leaves the Task open, so the operator must be told
    endless    the worker asks the lead to reassign it, and works on it until it is told to stop
"""

import json
import re
from itertools import pairwise
from typing import NamedTuple

from tests.real_harnesses.model import McpCall, Text

from .plan import LEAD

END_OF_TURN = Text("turn-finished")
TASK_ID = r"MESSAGE:[\w-]+"
_TASK = rf'"job-(?P<job>\d+)" \((?P<id>{TASK_ID})\)'
_WORK = re.compile(rf"Task (?:from {LEAD}: )?{_TASK}(?! moved)")  # a new Task or a reminder
_STOP = re.compile(rf"{_TASK} moved from \w+ to Canceled by \S+ stop working on it")
_RESULT = re.compile(rf"{_TASK} moved from Working to Completed")
_HELP_REQUEST = re.compile(rf'from (?P<agent>@\w+): "reassign (?P<id>{TASK_ID})"')
_STATE = r"(?P<state>\w+) and waits for (?P<agent>@\w+), who has been (?P<inactivity>\w+) for"
_STATE += r" (?P<amount>\d+) (?P<unit>s|min)"
REMINDER = re.compile(rf"Task {_TASK} is still {_STATE}")
ESCALATION = re.compile(
    rf'Task "job-(?P<job>\d+)" has stalled: it is {_STATE} as of [^.]+\. Reassign it with'
    rf" `wake-daemon task assign (?P<id>{TASK_ID})"
)


class Action(NamedTuple):
    kind: str  # send, assign, claim, ask, work, complete or end
    reply: McpCall | Text
    task_id: str = ""
    job: int = -1
    is_copy: bool = False


def find_agent(conversation):
    return re.search(r"events? for (@\w+)", join_input(conversation))[1]


def join_input(entries):
    return "\n".join(entry.text for entry in entries if entry.role != "assistant")


def select_current_turn(conversation):
    """Return the entries after the last finished turn, which include those of failed turns."""
    ends = [index for index, entry in enumerate(conversation) if END_OF_TURN.text in entry.text]
    return conversation[ends[-1] + 1 :] if ends else conversation


def list_calls(entries):
    """Return the arguments and the result of each tool call that has a result."""
    return [
        (json.loads(call.text), result.text)
        for call, result in pairwise(entries)
        if call.role == "assistant" and call.text.startswith("{") and result.role == "tool"
    ]


def select_worker_action(conversation, task_faults):
    turn = select_current_turn(conversation)
    text, calls = join_input(turn), list_calls(turn)
    stopped_ids = {match["id"] for match in _STOP.finditer(text)}
    reminded_ids = {match["id"] for match in REMINDER.finditer(text)}
    for match in _WORK.finditer(text):
        task_id, fault = match["id"], task_faults.get(match["id"])
        is_forgotten = fault == "forgotten" and task_id not in reminded_ids
        if task_id in stopped_ids or is_forgotten or fault in ("ignored", "abandoned"):
            continue
        if step := _select_task_step(task_id, match["job"], calls, fault == "endless"):
            is_copy = bool(re.search(rf"{task_id}\)\n.*\n.*Earlier note", text))
            return Action(*step, task_id, int(match["job"]), is_copy)
    return Action("end", END_OF_TURN)


def _select_task_step(task_id, job, calls, is_endless):
    def build_move(state, new_state, **arguments):
        arguments |= {"taskId": task_id, "expectedCurrentState": state, "newState": new_state}
        return McpCall("transition_task", arguments)

    states = [
        match[1]
        for arguments, result in calls
        if arguments.get("taskId") == task_id
        and (match := re.search(r'"state\\?": ?\\?"(\w+)', result))
    ]
    if not states:  # if the Task is not Submitted, the result names its state
        return "claim", build_move("Submitted", "Working")
    if states[-1] != "Working":
        return None
    if not is_endless:
        return "complete", build_move("Working", "Completed", note=f"result of job-{job}")
    help_request = {"to": LEAD, "subject": f"reassign {task_id}", "body": "This takes too long."}
    if help_request not in (arguments for arguments, _ in calls):
        return "ask", McpCall("add_message", help_request)
    # The result does not show the Task's state, and `offset` avoids the harnesses' loop detection.
    return "work", McpCall("list_messages", {"threadId": task_id, "offset": len(calls)})


def select_lead_action(conversation, task_faults, workers, is_job_planned):
    """Give each worker one job at a time, and reassign each Task that stalls."""
    text = join_input(select_current_turn(conversation))
    # A call that a kill interrupted has no id in its result, and is repeated.
    calls = [arguments for arguments, result in list_calls(conversation) if "MESSAGE:" in result]
    assigned_ids = {arguments.get("taskId") for arguments in calls}
    subjects = {arguments.get("subject") for arguments in calls}
    ended_jobs = [int(match["job"]) for match in _RESULT.finditer(text)]
    for match in (*_HELP_REQUEST.finditer(text), *ESCALATION.finditer(text)):
        if task_faults.get(match["id"]) == "abandoned":
            ended_jobs.append(int(match["job"]))
        elif match["id"] not in assigned_ids:
            worker = workers[(workers.index(match["agent"]) + 1) % len(workers)]
            arguments = {"taskId": match["id"], "to": worker, "note": "Please take this over."}
            return Action("assign", McpCall("assign_task", arguments), match["id"])
    first_jobs = range(len(workers)) if '"begin"' in text else ()
    for job in (*first_jobs, *(each + len(workers) for each in ended_jobs)):
        if (subject := f"job-{job}") not in subjects and is_job_planned(job):
            arguments = {"to": workers[job % len(workers)], "subject": subject, "body": "Do it."}
            arguments["task"] = {"state": "Submitted"}
            return Action("send", McpCall("add_message", arguments), job=job)
    return Action("end", END_OF_TURN)
