"""wake-daemon and each peer behind one interface: a `process`, and `send` for one event."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from itertools import count, cycle
from types import SimpleNamespace

from benchmarks import support
from benchmarks.peers.huey_queue import open_queue
from tests.support.neo import Neo


def _create_sender(team, names):
    # Rotate the recipients, so that each is idle when its mail arrives.
    sender, recipients = team.mailbox("@sender"), cycle(names)
    return lambda: sender.send(next(recipients), "Review the change", "Please.")


@asynccontextmanager
async def start_wake_daemon(url, route_count=1000, settings=None, **options):
    with support.create_directory() as home:
        async with support.connect_team(home) as team:
            names = await support.add_routes(team, route_count, url, **options)
            with support.start_daemon(home, **settings or {}) as process:
                support.wait_until_idle(process)
                yield SimpleNamespace(
                    process=process,
                    send=_create_sender(team, names),
                    team=team,
                    names=names,
                    home=home,
                )


@asynccontextmanager
async def start_floor(url, route_count=1000):
    with support.create_directory() as home:
        async with support.connect_team(home) as team:
            names = await support.add_routes(team, route_count, url)
            argv = (
                sys.executable,
                "-m",
                "benchmarks.peers.floor",
                support.get_store_paths(home)["db"],
                url,
            )
            with support.start_process(*argv, env=support.build_environment(home)) as process:
                support.wait_until_idle(process)
                yield SimpleNamespace(
                    process=process, send=_create_sender(team, names), team=team, names=names
                )


@asynccontextmanager
async def start_huey(url, poll=None, workers=1, kind="thread", backlog=0):
    with support.create_directory() as home:
        _, enqueue = open_queue(home / "huey.sqlite")
        numbers = count()

        async def send():
            enqueue(url, f"MESSAGE:{next(numbers)}")

        for _ in range(backlog):
            await send()
        argv = sys.executable, "-m", "benchmarks.peers.huey_queue", home / "huey.sqlite"
        options = workers, kind, *filter(None, [poll])
        with support.start_process(*argv, *options, env=support.build_environment(home)) as process:
            await asyncio.sleep(1)
            yield SimpleNamespace(process=process, send=send)


@asynccontextmanager
async def start_neo(url, route_count=1):
    """Start Neo's daemon with no window, its fastest setting. Neo's mailbox does the writes."""
    with support.create_directory() as home, Neo(home) as installation:
        names = [f"@agent{index}" for index in range(route_count)]
        installation.add_agents("@sender", *names)
        for name in names:
            installation.subscribe_agent(name, url=url)
        recipients = cycle(names)

        async def send():
            installation.send_message("@sender", next(recipients), "Review the change")

        process = installation.start_daemon()
        support.wait_until_idle(process)
        yield SimpleNamespace(process=process, send=send, neo=installation, names=names, home=home)


async def measure_latencies(system, receiver, sample_count, get_delay, prefix="wake"):
    """Return the milliseconds from the return of the writer's call to the arrival of the POST."""
    latencies = []
    for _ in range(sample_count):
        await asyncio.sleep(get_delay())
        await system.send()
        committed_at = time.monotonic()
        time.sleep(0.004)  # querying the receiver uses a core, and there may be only two
        latencies.append((receiver.wait_for_events(1, prefix)[0][0] - committed_at) * 1000)
    return latencies
