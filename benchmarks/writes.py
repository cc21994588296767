"""Sends and Task moves a second: ours synced to disk, Neo's not."""

import asyncio
import time
from collections import defaultdict
from statistics import median

from benchmarks import support
from tests.support.neo import Neo

ROUNDS = 3


async def measure_wake_daemon(team, callers, count):
    alice, bob = team.mailbox("@alice"), team.mailbox("@bob")

    async def measure_rate(call, arguments):
        results, pending, started_at = [], iter(arguments), time.monotonic()

        async def run_caller():
            for each in pending:
                results.append(await call(each))

        await asyncio.gather(*(run_caller() for _ in range(callers)))
        return count / (time.monotonic() - started_at), results

    sends, tasks = await measure_rate(
        lambda n: alice.send("@bob", f"Review change {n}", "Please.", task=True), range(count)
    )
    moves, _ = await measure_rate(lambda task: bob.move(task.message_id, "Working"), tasks)
    return sends, moves


def measure_neo(installation, count):
    task = {"to": "@bob", "body": "Please.", "task": {"state": "Submitted"}}
    tasks = installation.run_calls(
        ("@alice", "Mailbox.addMessage", {"subject": f"Review change {n}", **task})
        for n in range(count)
    )
    sends = count / installation.elapsed_seconds
    installation.run_calls(
        ("@bob", "Mailbox.transitionTask", {"taskId": each["messageId"], "newState": "Working"})
        for each in tasks
    )
    return sends, count / installation.elapsed_seconds


async def run_benchmark():
    rates = defaultdict(list)
    for _ in range(ROUNDS):
        with support.create_directory() as home, Neo(home / "neo") as installation:
            installation.add_agents("@alice", "@bob")
            rates["Neo"].append(measure_neo(installation, 1000))
            for name, callers, count in (("one at a time", 1, 1000), ("64 callers", 64, 5000)):
                async with support.connect_team(home / name) as team:
                    await team.add_agents("@alice", "@bob")
                    rates[f"wake-daemon, {name}"].append(
                        await measure_wake_daemon(team, callers, count)
                    )
    return {name: list(map(median, zip(*runs, strict=True))) for name, runs in rates.items()}


def main():
    rates = asyncio.run(run_benchmark())
    neo_rates = rates["Neo"]
    rows = [
        (name, sends, sends / neo_rates[0], moves, moves / neo_rates[1])
        for name, (sends, moves) in rates.items()
    ]
    support.print_table(["Python API", "Sends a second", "/ Neo", "Moves a second", "/ Neo"], rows)


if __name__ == "__main__":
    main()
