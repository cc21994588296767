"""10,000 dead routes with a million events waiting: memory, a healthy route's latency, a soak.

python -m benchmarks.load [SOAK_SECONDS [EVENTS [ROUTES]]]
"""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import cycle
from random import uniform
from types import SimpleNamespace

import psutil

from benchmarks import support
from benchmarks.systems import measure_latencies
from wake_daemon.store.graph import log
from wake_daemon.store.ledger import checkpoints

HEALTHY_COUNT = 200
HANGING_FRACTION = 0.1  # of the dead routes; the others refuse the connection
SOAK_RATE = 50  # messages a second, to routes that work


@contextmanager
def bind_dead_receiver(hangs):
    """Yield the URL of a port that refuses connections, or accepts them and never responds."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if hangs:
            port.listen(4096)
        yield f"http://127.0.0.1:{port.getsockname()[1]}/wake"


async def wait_for_cursor(team, process):
    graph, ledger = team.stores.graph, team.stores.ledger
    head = (await graph.run_short_read(log.summarize_log)).head
    while (
        not (cursor := await ledger.run_short_read(checkpoints.get_cursor)) or cursor.log_id < head
    ):
        assert process.poll() is None, "the daemon has stopped"
        await asyncio.sleep(0.2)


async def measure_urgent_wakes(team, names, receiver):
    """Return the p50 and p99, in milliseconds. Each agent gets one message, so each is idle."""
    sender, recipients = team.mailbox("@sender"), iter(names)
    urgent = SimpleNamespace(send=lambda: sender.send(next(recipients), "Now", priority="high"))
    results = await measure_latencies(urgent, receiver, len(names), lambda: uniform(0.05, 0.15))
    return support.get_percentile(results, 0.5), support.get_percentile(results, 0.99)


def time_status_command(home):
    start, env = time.monotonic(), support.build_environment(home, **support.get_store_paths(home))
    subprocess.run([support.COMMAND, "status"], env=env, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


async def run_soak(team, names, receiver, home, process, seconds):
    """Yield the maximum of each reading for each tenth of `seconds`."""
    daemon, sender, recipients = psutil.Process(process.pid), team.mailbox("@sender"), cycle(names)
    wals = home / "graph.sqlite-wal", home / "state/ledger.sqlite-wal"
    for tenth in range(1, 11):
        end, cpu, readings = time.monotonic() + seconds / 10, support.get_cpu_seconds(process), []
        while time.monotonic() < end:
            await asyncio.gather(
                asyncio.sleep(1 / SOAK_RATE), sender.send(next(recipients), "Go on")
            )
            sizes = daemon.memory_info().rss, *(wal.stat().st_size for wal in wals)
            readings.append([*(size / 2**20 for size in sizes), daemon.num_fds()])
        busy = (support.get_cpu_seconds(process) - cpu) / (seconds / 10)
        posts = receiver.wait_for_events(len(readings), "soak", seconds=60)
        assert sum(events for _, events in posts) == len(readings)
        peaks = map(max, zip(*readings, strict=True))
        yield f"{seconds * tenth / 10:.0f} s", *peaks, f"{busy:.0%}"


async def run_benchmark(home, receiver, refusing, hanging, seconds, events, routes):
    async with support.connect_team(home) as team:
        healthy = await support.add_routes(
            team, 2 * HEALTHY_COUNT, f"{receiver.url}/wake", "healthy"
        )
        busy = await support.add_routes(
            team, HEALTHY_COUNT, f"{receiver.url}/soak", "busy", window=0
        )
        with support.start_daemon(home) as process:
            support.wait_until_idle(process)
            baseline_latencies = await measure_urgent_wakes(team, healthy[:HEALTHY_COUNT], receiver)
        dead = await support.add_routes(team, int(routes * HANGING_FRACTION), hanging, "hanging")
        dead += await support.add_routes(team, routes - len(dead), refusing, "refusing")
        print(f"Writing {events:,} messages", file=sys.stderr)
        await support.send_messages(team, dead, events)
    async with support.connect_team(home) as team:
        with support.start_daemon(home) as process:
            start = time.monotonic()
            await wait_for_cursor(team, process)
            read_seconds = time.monotonic() - start
            loaded_latencies = await measure_urgent_wakes(team, healthy[HEALTHY_COUNT:], receiver)
            status = time_status_command(home)
            rows = [row async for row in run_soak(team, busy, receiver, home, process, seconds)]
            waiting = (await team.status()).waiting
            peak = support.get_peak_megabytes(process)
    support.print_table(
        [f"{routes:,} dead routes, {events:,} messages", ""],
        [
            ("Events waiting at the end", f"{waiting:,}"),
            ("Peak memory, MB", peak),
            ("Reading the backlog, s", read_seconds),
            (
                "Urgent wake on a healthy route, p50 and p99, ms",
                "{:.1f}, {:.1f}".format(*loaded_latencies),
            ),
            (
                "The same before the dead routes were added",
                "{:.1f}, {:.1f}".format(*baseline_latencies),
            ),
            ("`wake-daemon status`, s", status),
        ],
    )
    support.print_table(
        ["Soak", "Memory, MB", "Graph WAL, MB", "Ledger WAL, MB", "Open files", "CPU"], rows
    )


def main(seconds=600, events=1_000_000, routes=10_000):
    with (
        support.create_directory() as home,
        support.start_receiver() as receiver,
        bind_dead_receiver(hangs=False) as refusing,
        bind_dead_receiver(hangs=True) as hanging,
    ):
        asyncio.run(run_benchmark(home, receiver, refusing, hanging, seconds, events, routes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
