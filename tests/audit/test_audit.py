"""Short crash audits. `python -m tests.audit` runs the full ones."""

import json
import subprocess
import sys

import pytest

from tests.audit.comparison import compare_records
from tests.audit.pool import Move, check_histories
from tests.audit.receiver import Post
from tests.support import ROOT


def run_audit(*args):
    command = [sys.executable, "-m", "tests.audit", "--json", *map(str, args)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("digests", "violation"),
    [
        ({"1": "a"}, "lost"),
        ({"1": "ab", "2": "b"}, "under two eventIds"),
        ({"1": "abb"}, "under two eventIds"),
        ({"1": "b", "2": "a"}, "out of order"),
        ({"1": "abc"}, "unexpected"),
    ],
)
def test_compare_records_reports_each_violation_and_allows_repeat(digests, violation):
    posts = [Post(0, "@bob", key, list(ids)) for key, ids in digests.items()]
    counts, violations = compare_records({"@bob": ["a", "b"]}, {"a"}, {"a"}, [*posts, posts[0]])
    assert {name: count for name, count in violations.items() if count} == {violation: 1}
    assert counts["transport repeats"] == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_crash_audit_finds_no_loss_or_duplicate():
    exit_code, metrics = run_audit("--rounds", 60, "--events", 6_000)
    assert not exit_code, str(metrics)
    assert metrics["producer kills"] and metrics["transport repeats"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_cluster_audit_finds_no_loss_or_duplicate():
    exit_code, metrics = run_audit("--cluster", "--rounds", 4, "--events", 1_000)
    assert not exit_code, str(metrics)
    assert metrics["suspensions"] and metrics["server restarts"] and metrics["slowest takeover, s"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("breakage", "violation"),
    [
        ("dedup-key", "under two eventIds"),
        ("split-cursor", "lost"),
        ("late-event-id", "under two eventIds"),
    ],
)
def test_audit_detects_injected_bug(breakage, violation):
    # A kill must hit a window of about a millisecond, so several runs may be needed.
    results = (run_audit("--break", breakage, "--rounds", 30, "--events", 3_000) for _ in range(15))
    assert any(exit_code and metrics[violation] for exit_code, metrics in results)


@pytest.mark.parametrize(
    ("history", "violation"),
    [
        (["Working @a"], "not ended"),
        (["Working @a", "Completed @a", "Completed @a"], "ended twice"),
        (["Working @a", "Working @b", "Completed @b"], "held by two workers"),
        (["Working @a", "Submitted @system", "Working @b", "Completed @a"], "held by two workers"),
    ],
)
def test_check_histories_reports_each_violation(history, violation):
    moves = [Move(*each.split()) for each in history]
    assert check_histories({"task": moves}, [])[violation] == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_pool_audit_ends_each_task_once(database):
    exit_code, metrics = run_audit("--pool", database, "--tasks", 150)
    assert not exit_code, str(metrics)
    assert metrics["daemon kills"] and metrics["worker kills"] and metrics["lease expiries"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pool_without_faults_costs_at_most_one_wake_per_task():
    exit_code, metrics = run_audit("--pool", "sqlite", "--tasks", 300, "--no-faults")
    assert not exit_code, str(metrics)
    assert metrics["completed"] == 300 and 0 < metrics["wakes"] <= 300


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pool_audit_detects_injected_bug():
    # A worker must outlast its lease and not be killed meanwhile, so a second run may be needed.
    arguments = "--pool", "sqlite", "--tasks", 150, "--break", "late-completion"
    results = (run_audit(*arguments) for _ in range(5))
    assert any(exit_code and metrics["held by two workers"] for exit_code, metrics in results)
