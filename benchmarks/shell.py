"""Commands from the shell, beside starting Python with asyncio, sqlite3 and json."""

import asyncio
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

from benchmarks import support

SEND = "send", "--as", "@sender", "--to", "@agent0", "--subject", "Hello"
COMMANDS = {
    "python": (sys.executable, "-c", "import asyncio, sqlite3, json"),
    "send": (support.COMMAND, *SEND),
    "inbox": (support.COMMAND, "inbox", "--as", "@agent0"),
    "status": (support.COMMAND, "status"),
}


async def fill_stores(home):
    async with support.connect_team(home) as team:
        await support.send_messages(
            team, await support.add_routes(team, 8, "http://127.0.0.1:9/wake"), 1000
        )


def main():
    results = defaultdict(list)
    with support.create_directory() as home:
        asyncio.run(fill_stores(home))
        env = support.build_environment(home, **support.get_store_paths(home))
        for _ in range(31):
            for name, argv in COMMANDS.items():
                started_at = time.monotonic()
                subprocess.run(argv, env=env, check=True, stdout=subprocess.DEVNULL)
                results[name].append((time.monotonic() - started_at) * 1000)
    rows = [
        (name, median(durations), median(durations) / median(results["python"]))
        for name, durations in results.items()
    ]
    support.print_table(["Shell", "ms", "/ Python"], rows)


if __name__ == "__main__":
    main()
