"""Commit to webhook and idle CPU without inotify, which is the path that macOS takes."""

import asyncio
import random
from collections import defaultdict
from contextlib import AsyncExitStack

from benchmarks import support, systems
from wake_daemon.config.loader import MACOS_NEO_POLL_SECONDS

ROUNDS = 5
SAMPLES_PER_ROUND = 60
IDLE_SECONDS = 15
SETTINGS = {
    "inotify": {},
    "datagrams": {"file_events": "false"},
    "datagrams, and the poll beside Neo": {"file_events": "false", "poll": MACOS_NEO_POLL_SECONDS},
}


async def run_benchmark(receiver):
    """Return each daemon's latencies, and its idle CPU as a percentage of one core."""
    latencies, url = defaultdict(list), f"{receiver.url}/wake"
    async with AsyncExitStack() as stack:
        daemons = {
            name: await stack.enter_async_context(systems.start_wake_daemon(url, settings=settings))
            for name, settings in SETTINGS.items()
        }
        for daemon in daemons.values():  # the first POST opens the connection
            await systems.measure_latencies(daemon, receiver, 1, lambda: 0)
        for _ in range(ROUNDS):
            for name, daemon in daemons.items():
                latencies[name] += await systems.measure_latencies(
                    daemon, receiver, SAMPLES_PER_ROUND, lambda: random.uniform(0.005, 0.03)
                )
        await asyncio.sleep(3)
        before = {name: support.get_cpu_seconds(each.process) for name, each in daemons.items()}
        await asyncio.sleep(IDLE_SECONDS)
        idle_percentages = {
            name: (support.get_cpu_seconds(daemon.process) - before[name]) / IDLE_SECONDS * 100
            for name, daemon in daemons.items()
        }
    return latencies, idle_percentages


def main():
    with support.start_receiver() as receiver:
        latencies, idle_percentages = asyncio.run(run_benchmark(receiver))
    inotify_p50 = support.get_percentile(latencies["inotify"], 0.5)
    rows = [
        (
            name,
            p50 := support.get_percentile(samples, 0.5),
            support.get_percentile(samples, 0.99),
            p50 / inotify_p50,
            idle_percentages[name],
        )
        for name, samples in latencies.items()
    ]
    support.print_table(["Commit to webhook", "p50 ms", "p99 ms", "p50 / inotify", "Idle %"], rows)


if __name__ == "__main__":
    main()
