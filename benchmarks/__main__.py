"""`python -m benchmarks [NAME...]`. Each runs in a process of its own, and prints its tables."""

import subprocess
import sys
from importlib import import_module

PEER_BENCHMARKS = ("latency", "idle", "throughput", "backlog", "writes", "shell")
OTHER_BENCHMARKS = (
    "postgres",
    "faults",
    "neo_writes",
    "model_requests",
    "hook",
    "dashboard",
    "diagnostics",
    "stalls",
    "load",
    "wide",
    "timers",
    "claims",
    "no_inotify",
    "mail_log",
)


def main(names):
    if unknown := set(names) - {*PEER_BENCHMARKS, *OTHER_BENCHMARKS}:
        choices = ", ".join(PEER_BENCHMARKS + OTHER_BENCHMARKS)
        sys.exit(f"no benchmark {min(unknown)!r}; choose from {choices}")
    for name in names or PEER_BENCHMARKS:
        module = import_module(f"benchmarks.{name}")
        print(f"## {name}\n\n{module.__doc__.splitlines()[0]}\n", flush=True)
        if subprocess.run([sys.executable, "-m", module.__name__]).returncode:
            sys.exit(f"the benchmark {name} failed")


if __name__ == "__main__":
    main(sys.argv[1:])
