"""CPU and memory when idle, all measured over the same seconds."""

import asyncio
from contextlib import AsyncExitStack

import psutil

from benchmarks import support, systems

SECONDS = 30
URL = "http://127.0.0.1:9/wake"  # never called
SYSTEMS = {
    "wake-daemon": lambda: systems.start_wake_daemon(URL, 10),
    "wake-daemon, listen off": lambda: systems.start_wake_daemon(URL, 10, {"listen": "off"}),
    "wake-daemon, 10,000 routes": lambda: systems.start_wake_daemon(URL, 10_000),
    "floor": lambda: systems.start_floor(URL, 10),
    "Huey, 1 ms poll": lambda: systems.start_huey(URL, poll=0.001),
    "Neo": lambda: systems.start_neo(URL, 10),
}


async def run_benchmark():
    async with AsyncExitStack() as stack:
        running = {
            n: (await stack.enter_async_context(start())).process for n, start in SYSTEMS.items()
        }
        await asyncio.sleep(5)
        before = {name: support.get_cpu_seconds(process) for name, process in running.items()}
        await asyncio.sleep(SECONDS)
        return {
            name: (
                (support.get_cpu_seconds(process) - before[name]) / SECONDS * 100,
                psutil.Process(process.pid).memory_info().rss / 2**20,
            )
            for name, process in running.items()
        }


def main():
    results = asyncio.run(run_benchmark())
    huey_cpu = results["Huey, 1 ms poll"][0]
    rows = [(name, cpu, huey_cpu / max(cpu, 1e-4), rss) for name, (cpu, rss) in results.items()]
    support.print_table(["Idle", "% of a core", "Huey / this", "MB"], rows)


if __name__ == "__main__":
    main()
