"""The simulation runs in a subprocess, because it needs a fixed PYTHONHASHSEED."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def run_simulation(*args):
    command = [sys.executable, "-m", "tests.simulation", "--jobs", "1", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def run_passing_simulation(*args):
    result = run_simulation("--json", *args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.integration
def test_invariants_hold_and_seed_replays_its_history():
    seed, fingerprint = run_passing_simulation("--steps", 4_000)["fingerprints"].popitem()
    assert run_passing_simulation("--seed", seed)["fingerprints"] == {seed: fingerprint}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_invariants_hold_under_every_kind_of_step():
    report = run_passing_simulation("--first", 1_000, "--steps", 150_000)
    boundaries = [
        f"crash {side} a {operation}"
        for side in ("before", "after")
        for operation in ("commit", "send")
    ]
    for counter_name in (
        *boundaries,
        "repeats",
        "restores",
        "replay_log",
        "trim_log",
        "clock jumps",
        *("move_task", "assign_task"),
        *("stall notices 1", "stall notices 2", "stall notices 3", "escalated Tasks"),
        *("starts", "exits before a session", "abandoned starts"),
        *("turn_ended", "turn_failed", "turn_interrupted", "limit_reached"),
        *("hung turns", "killed sessions", "reads in a turn"),
        *("piggybacks", "urgent piggybacks", "marks", "deferred events"),
        *("timer runs", "coalesced runs", "restored runs", "verified timers"),
        *("checked counters", "traced as woken", "traced as unknown", "traced as dropped"),
    ):
        assert report["counts"].get(counter_name), counter_name
    assert report["counts"].get("wrong graph") and report["counts"].get("second ledger")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("breakage", "violation_pattern"),
    [
        ("forget-notices", "notice repeated"),
        ("stall-despite-wake", "false notice"),
        ("second-instance", "second instance"),
        ("dedup-key", "duplicate"),
        ("split-cursor", "lost|out of order"),
        ("late-event-id", "duplicate"),
        ("failed-as-completed", "lost|marked without its body"),
        ("drop-read-repeat", "lost"),
        ("repeat-interrupted", "finished wake repeated"),
        ("concurrent-turns", "two turns"),
        ("mark-cut-body", "marked without its body"),
        ("keep-deferred", "lost|out of order"),
        ("random-run-id", "run repeated"),
        ("skip-runs", "run missing"),
        ("deny-attempt", "false trace"),
        ("inflate-savings", "false counter"),
    ],
)
def test_injected_bug_is_detected_and_its_seed_reproduces_it(breakage, violation_pattern):
    failed = run_simulation("--break", breakage, "--steps", 300_000)
    seed = re.search(rf"seed (\d+) failed: ({violation_pattern}):", failed.stderr)
    assert seed, failed.stderr
    replayed = run_simulation("--break", breakage, "--seed", seed[1])
    assert replayed.returncode and replayed.stderr.splitlines() == failed.stderr.splitlines()[-2:]
