"""Kill the real program repeatedly, and compare the written events with the delivered ones."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.audit.audit import Audit
from tests.audit.breakages import BREAKAGES, POOL_BREAKAGES
from tests.audit.cluster import ClusterAudit
from tests.audit.pool import PoolAudit
from tests.audit.receiver import Receiver
from tests.support import postgres


def run_delivery_audit(options, directory, stack):
    audit_arguments = directory, stack.enter_context(Receiver()), options.breakage
    if options.cluster:
        audit = ClusterAudit(
            *audit_arguments, stack.enter_context(postgres.PostgresServer(durable=True))
        )
    else:
        audit = Audit(*audit_arguments)
    return audit.run_audit(options.rounds or (40 if options.cluster else 1_000), options.events)


def run_pool_audit(options, directory, stack):
    db = None
    if options.pool == "postgres":
        db = stack.enter_context(postgres.PostgresServer(durable=True)).create_database()
    audit = PoolAudit(directory, db, options.breakage, has_faults=not options.no_faults)
    return audit.run_pool(options.tasks)


def main():
    parser = argparse.ArgumentParser("python -m tests.audit", description=__doc__)
    parser.add_argument("--cluster", action="store_true", help="three daemons on PostgreSQL")
    parser.add_argument(
        "--rounds", type=int, help="fault rounds; default 1,000, or 40 in a cluster"
    )
    parser.add_argument("--events", type=int, default=100_000, help="write at least this many")
    parser.add_argument("--pool", choices=("sqlite", "postgres"), help="a role with eight workers")
    parser.add_argument("--tasks", type=int, default=1_000, help="for the pool")
    parser.add_argument("--no-faults", action="store_true", help="count the pool's wakes")
    parser.add_argument(
        "--break", dest="breakage", choices=BREAKAGES | POOL_BREAKAGES, help="inject a bug"
    )
    parser.add_argument("--json", action="store_true")
    options, started_at = parser.parse_args(), time.monotonic()
    if options.breakage and (options.breakage in POOL_BREAKAGES) != bool(options.pool):
        parser.error(f"--pool takes --break {', '.join(POOL_BREAKAGES)}, and only --pool does")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wake-audit")))
        run_audit = run_pool_audit if options.pool else run_delivery_audit
        metrics, violations = run_audit(options, directory, stack)
    metrics = metrics | violations | {"seconds": round(time.monotonic() - started_at)}
    if options.json:
        print(json.dumps(metrics))
    else:
        print("| Measure | Result |\n|---|---:|")
        print("\n".join(f"| {name} | {value:,} |" for name, value in metrics.items()))
    if failed_checks := [name for name, count in violations.items() if count]:
        sys.exit(f"the audit failed: {', '.join(failed_checks)}")


if __name__ == "__main__":
    main()
