"""Run a lead and its workers on the real harnesses through faults, and check that no Task stalls
silently, none is worked by two agents at once, and no alert is false."""

import argparse
import json
import sys
import time
from pathlib import Path

from tests.soak.breakages import BREAKAGES
from tests.soak.plan import FAULT_KINDS, build_plan
from tests.soak.soak import Soak
from tests.soak.team import DRIVER_CLASSES


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--tasks", type=int, default=200, help="hand out at least this many")
    parser.add_argument("--seed", type=int, default=1, help="selects the plan of faults")
    parser.add_argument("--break", dest="breakage", choices=BREAKAGES, help="inject a bug")
    parser.add_argument("--harnesses", nargs="+", choices=DRIVER_CLASSES, default=DRIVER_CLASSES)
    parser.add_argument("--faults", nargs="+", choices=FAULT_KINDS, default=FAULT_KINDS)
    parser.add_argument(
        "--timeout", type=float, default=150, help="give up after this many seconds without a move"
    )
    parser.add_argument("--log", type=Path, help="write the timeline and the daemon's log here")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not 2 <= len(set(options.harnesses)) == len(options.harnesses) <= options.tasks:
        parser.error("--harnesses needs 2 or more distinct names, and --tasks at least as many")
    return options


def main():
    options, started_at = parse_options(), time.monotonic()
    plan = build_plan(options.seed, options.tasks, options.harnesses, options.faults)
    soak = Soak(plan, options.breakage, options.timeout)
    try:
        figures, violations = soak.run_soak()
    finally:
        if options.log:
            options.log.write_text(soak.diagnostics)
    metrics = dict(figures) | {name: len(found) for name, found in violations.items()}
    metrics["seconds"] = round(time.monotonic() - started_at)
    if options.json:
        print(json.dumps(metrics))
    else:
        print("| Measure | Result |\n|---|---:|")
        print("\n".join(f"| {name} | {value:,} |" for name, value in metrics.items()))
    if lines := [f"{name}: {each}" for name, found in violations.items() for each in found]:
        sys.exit("\n".join(["the soak test failed:", *lines]))


if __name__ == "__main__":
    main()
