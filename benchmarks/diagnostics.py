"""What `status` and `why` cost as the history and the team grow."""

import asyncio
import subprocess
import time

from benchmarks import support
from tests.support.bulk import add_history, add_routes
from wake_daemon.diagnostics.trace import build_trace

SIZES = ((1_000, 10), (1_000_000, 10), (1_000, 10_000))  # events, routes


async def time_fastest_run(action):
    """Return the minimum of five runs, in milliseconds."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        await action()
        times.append((time.perf_counter() - start) * 1000)
    return min(times)


async def run_benchmark(home, events, routes):
    async with support.connect_team(home) as team:
        await team.add_agents("@alice", "@bob")
        await team.subscribe("@bob", command=["true"])
        await add_routes(team, routes - 1)
        task = (await team.mailbox("@alice").send("@bob", "Review", task=True)).message_id
        with support.start_daemon(home):
            while not (await team.status()).wakes:
                await asyncio.sleep(0.5)
        await add_history(team.stores, events)
        env = support.build_environment(home, **support.get_store_paths(home))

        async def run_status_command():
            subprocess.run([support.COMMAND, "status"], env=env, check=True, capture_output=True)

        return (
            f"{events:,}",
            f"{routes:,}",
            await time_fastest_run(team.status),
            await time_fastest_run(lambda: build_trace(team.stores, task)),
            await time_fastest_run(lambda: build_trace(team.stores, "@bob")),
            await time_fastest_run(run_status_command),
        )


def main():
    rows = []
    for events, routes in SIZES:
        with support.create_directory() as home:
            rows.append(asyncio.run(run_benchmark(home, events, routes)))
    header = ["Events", "Routes", "status, ms", "why TASK", "why @NAME", "The status command"]
    support.print_table(header, rows)


if __name__ == "__main__":
    main()
