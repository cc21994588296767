"""Short soak tests, and tests of the checks. `python -m tests.soak` runs the full soak test."""

import pytest

from tests.soak import checks
from tests.soak.plan import FAULT_KINDS, build_plan
from tests.soak.records import ModelRequest, Period, Post, Records, Task
from tests.soak.soak import Soak
from tests.soak.team import DRIVER_CLASSES

STALL_TEXT = (
    'Task "job-0" has stalled: it is Working and waits for @bob, who has been {} for 10 s'
    " as of Sat 03:12 CET. Reassign it with `wake-daemon task assign MESSAGE:a"
)
DIALOG_TEXT = "@bob has been waiting at a dialog since Sat 03:12 CET"


def build_tasks(*histories):
    """Return a Task of @bob and its copy for @carol, from the time of each state."""
    return {
        task_id: Task(task_id, "MESSAGE:a", "job-0", assignee, list(history.items()))
        for task_id, assignee, history in zip(
            ("MESSAGE:a", "MESSAGE:b"), ("@bob", "@carol"), histories, strict=False
        )
    }


def build_requests(actions):
    return [ModelRequest(at, "@bob", action, "MESSAGE:a", "") for at, action in actions.items()]


@pytest.mark.parametrize(
    ("state", "inbox_text", "job_count", "violation_count"),
    [
        ("Completed", "", 1, 0),
        ("Working", "MESSAGE:a", 1, 0),
        ("Working", "MESSAGE:b", 1, 1),
        ("Canceled", "MESSAGE:a", 1, 1),
        ("Completed", "", 2, 1),
    ],
)
def test_find_silent_tasks(state, inbox_text, job_count, violation_count):
    tasks, records = build_tasks({"Submitted": 0, state: 1}), Records(inbox=[Post(2, inbox_text)])
    assert len(checks.find_silent_tasks(tasks, records, job_count)) == violation_count


@pytest.mark.parametrize(
    ("end_state", "step_times", "violation_count"),
    [("Canceled", (9, 11), 0), ("Canceled", (11, 12), 1), ("Completed", (), 1)],
)
def test_find_concurrent_work(end_state, step_times, violation_count):
    tasks = build_tasks(
        {"Submitted": 0, "Working": 1, end_state: 5}, {"Submitted": 5, "Working": 10}
    )
    records = Records(build_requests(dict.fromkeys(step_times, "work")))
    assert len(checks.find_concurrent_work(tasks, records, ())) == violation_count


@pytest.mark.parametrize(
    ("text", "actions", "fault", "violation_count"),
    [
        (STALL_TEXT.format("idle"), {80: "claim", 85: "end"}, None, 0),
        (STALL_TEXT.format("idle"), {80: "claim", 95: "end"}, None, 1),
        (STALL_TEXT.format("idle"), {80: "dialog"}, None, 1),
        (STALL_TEXT.format("gone"), {}, Period("harness-kill", "@bob", 85), 0),
        (STALL_TEXT.format("gone"), {}, None, 1),
        (DIALOG_TEXT, {}, Period("dialog", "@bob", 85), 0),
        (DIALOG_TEXT, {}, Period("dialog", "@bob", 95), 1),
        (DIALOG_TEXT, {}, Period("dialog", "@bob", 10, 50), 1),
        (DIALOG_TEXT, {}, Period("dialog", "@carol", 85), 1),
        ("at least 2 turns of @bob", {80: "http-400", 90: "http-400"}, None, 0),
        ("at least 2 turns of @bob", {80: "http-400", 85: "end", 90: "http-400"}, None, 1),
        ("gave up on a wake for @bob", {}, None, 1),
    ],
)
def test_find_false_alerts(text, actions, fault, violation_count):
    tasks = build_tasks({"Submitted": 79, "Working": 81})
    inbox = [Post(100, f"ALERT\n{text}")]
    records = Records(build_requests(actions), [fault] if fault else [], inbox)
    assert len(checks.find_false_alerts(tasks, records)) == violation_count


def run_soak(plan, breakage=None, progress_timeout=150):
    """Return the figures, and the violations of the checks that have any."""
    soak = Soak(plan, breakage, progress_timeout)
    try:
        figures, violations = soak.run_soak()
    finally:
        print(soak.diagnostics)
    return figures, {name: found for name, found in violations.items() if found}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_soak_finds_no_violation():
    _, violations = run_soak(build_plan(1, 12, DRIVER_CLASSES, FAULT_KINDS))
    assert not violations


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("breakage", "fault_kind", "check_name", "expected_text"),
    [
        ("no-escalation", "abandoned", "silent Tasks", "is Working, and the operator was not told"),
        ("late-stop", "endless", "worked by two agents", "had claimed it"),
        ("blocked-as-idle", "dialog", "false alerts", "who has been idle"),
    ],
)
def test_soak_detects_injected_bug(breakage, fault_kind, check_name, expected_text):
    plan = build_plan(1, 3, ("claude", "codex"), [fault_kind])
    # Without a bug, the operator is told about 25 s after the last move.
    _, violations = run_soak(plan, breakage, 45 if check_name == "silent Tasks" else 150)
    assert any(expected_text in each for each in violations.get(check_name, ())), violations
