"""Simulate one history for each seed, and check the delivery invariants in each."""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from itertools import count

from tests.simulation.breakages import BREAKAGES
from tests.simulation.model import Violation
from tests.simulation.simulator import Simulation

SUMMARY_COUNTERS = (
    "steps",
    "actions",
    "crashes",
    "faults",
    "restores",
    "clock jumps",
    "wakes",
    "repeats",
    "turns",
)


def run_history(seed, prints_trace=False):
    """Return the seed, its counters, a fingerprint of the history, and its failure or None."""
    simulation, failure = Simulation(seed), None
    try:
        simulation.run_history()
    except Violation as error:
        failure = str(error)
    except Exception:
        failure = traceback.format_exc()
    for fields in simulation.trace if prints_trace else ():
        print(*fields)
    final_state = (
        simulation.counts["steps"],
        simulation.rng.random(),
        list(simulation.model.event_ids.items()),
    )
    return (
        seed,
        simulation.counts,
        hashlib.sha256(repr(final_state).encode()).hexdigest()[:12],
        failure,
    )


def run_histories(first_seed, job_count):
    if job_count == 1:
        yield from map(run_history, count(first_seed))
    with multiprocessing.get_context("fork").Pool(job_count) as pool:
        for start in count(first_seed, 1000):
            yield from pool.imap(run_history, range(start, start + 1000))


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--steps", type=int, default=2_000_000, help="run at least this many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this seed, and print each step")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--break", dest="breakage", choices=BREAKAGES, help="inject a bug")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":  # set iteration order affects a history
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    if options.breakage:
        BREAKAGES[options.breakage]()
    is_replay = options.seed is not None
    results = (
        [run_history(options.seed, prints_trace=True)]
        if is_replay
        else run_histories(options.first, options.jobs)
    )
    totals, fingerprints, started_at, reported_steps = Counter(), {}, time.monotonic(), 0
    for seed, counts, fingerprint, failure in results:
        if failure:
            flag = f" --break {options.breakage}" if options.breakage else ""
            sys.exit(f"seed {seed} failed: {failure}\nreplay: {parser.prog} --seed {seed}{flag}")
        totals.update(counts)
        fingerprints[seed] = fingerprint
        if totals["steps"] >= options.steps:
            break
        if totals["steps"] >= reported_steps + 100_000:
            reported_steps = totals["steps"]
            print(
                f"{reported_steps:,} steps in {time.monotonic() - started_at:.0f} s",
                file=sys.stderr,
            )
    if options.json:
        print(json.dumps({"counts": totals, "fingerprints": fingerprints}))
    else:
        summary = ", ".join(f"{totals[name]:,} {name}" for name in SUMMARY_COUNTERS)
        print(f"No invariant violated in {len(fingerprints):,} histories: {summary}")
        print(f"It took {time.monotonic() - started_at:.0f} s")


if __name__ == "__main__":
    main()
