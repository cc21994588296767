"""Commit to webhook for an idle agent, alone and while another route drains a backlog."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack

from benchmarks import support, systems

ROUNDS = 5
BACKLOG = 100_000
# Each system's start function, samples per round, and maximum delay before a sample. A poller's
# delays span its poll interval, so that a commit can fall anywhere in it.
SYSTEMS = {
    "wake-daemon": (systems.start_wake_daemon, 100, 0.03),
    "floor": (systems.start_floor, 100, 0.03),
    "Huey, 1 ms poll": (lambda url: systems.start_huey(url, poll=0.001), 100, 0.03),
    "Huey, defaults": (systems.start_huey, 10, 0.1),
    "Neo, no window": (systems.start_neo, 2, 3),
}


async def measure_idle(receiver):
    results = defaultdict(list)
    async with AsyncExitStack() as stack:
        running = {
            name: await stack.enter_async_context(start(f"{receiver.url}/wake"))
            for name, (start, _, _) in SYSTEMS.items()
        }
        for system in running.values():  # the first POST opens the connection
            await systems.measure_latencies(system, receiver, 1, lambda: 0)
        for _ in range(ROUNDS):
            for name, (_, samples, max_delay) in SYSTEMS.items():
                results[name] += await systems.measure_latencies(
                    running[name], receiver, samples, lambda p=max_delay: random.uniform(0.005, p)
                )
    return results


async def measure_with_backlog(receiver):
    """Return the sample whose mail follows the backlog in the log, and the later samples."""
    async with systems.start_wake_daemon(f"{receiver.url}/wake") as daemon:
        busy = await support.add_routes(daemon.team, 1, f"{receiver.url}/bulk", "bulk", window=0)
        with support.suspend_process(daemon.process):
            await support.send_messages(daemon.team, busy, BACKLOG)
        first_samples = await systems.measure_latencies(daemon, receiver, 1, lambda: 0)
        drained = asyncio.create_task(asyncio.to_thread(receiver.wait_for_events, BACKLOG, "bulk"))
        samples = []
        while not drained.done():
            samples += await systems.measure_latencies(
                daemon, receiver, 1, lambda: random.random() / 200
            )
        return first_samples, samples


def main():
    random.seed(time.time())
    with support.start_receiver() as receiver:
        results = asyncio.run(measure_idle(receiver))
        behind, beside = asyncio.run(measure_with_backlog(receiver))
    results["wake-daemon, beside a backlog"] = beside
    results["wake-daemon, behind a backlog"] = behind
    daemon_p50 = support.get_percentile(results["wake-daemon"], 0.5)
    rows = [
        (
            name,
            len(latencies),
            p50 := support.get_percentile(latencies, 0.5),
            support.get_percentile(latencies, 0.99),
            p50 / daemon_p50,
        )
        for name, latencies in results.items()
    ]
    support.print_table(["Commit to webhook", "Samples", "p50 ms", "p99 ms", "p50 / ours"], rows)


if __name__ == "__main__":
    main()
