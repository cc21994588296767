"""Signed webhooks a second, one event each, over 1,000 routes."""

import asyncio
import time
from statistics import median

from benchmarks import support, systems

ROUTES, ROUNDS = 1000, 11


async def measure_rounds(start, receiver):
    """Send one event per route in each round: a deeper backlog would share its POSTs."""
    rates = []
    async with start as system:
        for _ in range(ROUNDS):
            with support.suspend_process(system.process):
                await support.send_messages(system.team, system.names, ROUTES)
                started_at = time.monotonic()
            posts = receiver.wait_for_events(ROUTES)
            assert len(posts) == ROUTES
            rates.append(ROUTES / (posts[-1][0] - started_at))
            await asyncio.sleep(0.2)
    return median(rates)


async def measure_huey(receiver, **options):
    async with systems.start_huey(f"{receiver.url}/wake", 0.001, backlog=5 * ROUTES, **options):
        posts = receiver.wait_for_events(5 * ROUTES)
    return len(posts) / (posts[-1][0] - posts[0][0])


async def run_benchmark(receiver):
    url = f"{receiver.url}/wake"
    return {
        "wake-daemon": await measure_rounds(
            systems.start_wake_daemon(url, ROUTES, window=0), receiver
        ),
        "floor": await measure_rounds(systems.start_floor(url, ROUTES), receiver),
        "Huey, 1 thread": await measure_huey(receiver),
        "Huey, 4 threads": await measure_huey(receiver, workers=4),
        "Huey, 2 processes": await measure_huey(receiver, workers=2, kind="process"),
    }


def main():
    with support.start_receiver() as receiver:
        results = asyncio.run(run_benchmark(receiver))
    rows = [(name, rate, results["wake-daemon"] / rate) for name, rate in results.items()]
    support.print_table(["Signed webhooks", "A second", "Ours / this"], rows)


if __name__ == "__main__":
    main()
