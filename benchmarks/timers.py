"""Idle CPU, and how late a due timer is, with and without 100,000 other schedules."""

import asyncio
import random
import time
from contextlib import AsyncExitStack

from benchmarks import support
from wake_daemon.core.schedules import MAX_SCHEDULES
from wake_daemon.core.times import format_iso, parse_iso

SCHEDULE_COUNTS = (0, 100_000)
IDLE_SECONDS = 30
SAMPLE_COUNT = 100
TIMINGS = ({"delay": "30d"}, {"interval": "7d"}, {"cron": "0 0 29 2 *", "timezone": "UTC"})


async def add_schedules(team, count):
    names = [f"@owner{index}" for index in range(count // MAX_SCHEDULES)]
    await team.add_agents(*names)
    for mailbox in map(team.mailbox, names):
        await asyncio.gather(
            *(
                mailbox.schedule_message("@me", "Later", **TIMINGS[index % len(TIMINGS)])
                for index in range(MAX_SCHEDULES)
            )
        )


async def measure_lateness(team, receiver, prefix):
    """Return the milliseconds from each due time to its message, and to its webhook."""
    (agent,) = await support.add_routes(team, 1, f"{receiver.url}/{prefix}", window=0)
    due_times = [time.time() + 5]
    for _ in range(SAMPLE_COUNT - 1):  # random, so that they fall anywhere between two polls
        due_times.append(due_times[-1] + random.uniform(0.15, 0.35))
    due_times = [parse_iso(format_iso(due_at)) for due_at in due_times]
    sender = team.mailbox("@sender")
    await asyncio.gather(
        *(sender.schedule_message(agent, "Due", at=format_iso(due_at)) for due_at in due_times)
    )
    posts = await asyncio.to_thread(receiver.wait_for_events, SAMPLE_COUNT, prefix)
    clock_offset = time.time() - time.monotonic()
    arrival_times = [at + clock_offset for at, event_count in posts for _ in range(event_count)]
    messages = await team.mailbox(agent).inbox(limit=SAMPLE_COUNT)
    sent_times = sorted(parse_iso(message.sent_at) for message in messages)
    return [
        [(at - due_at) * 1000 for at, due_at in zip(times, due_times, strict=True)]
        for times in (sent_times, arrival_times)
    ]


async def run_benchmark(receiver):
    async with AsyncExitStack() as stack:
        teams, daemons = {}, {}
        for count in SCHEDULE_COUNTS:
            home = stack.enter_context(support.create_directory())
            teams[count] = await stack.enter_async_context(support.connect_team(home))
            await add_schedules(teams[count], count)
            daemon = support.start_daemon(home, gap=0, agent_budget=0, team_budget=0)
            daemons[count] = stack.enter_context(daemon)
        await asyncio.sleep(5)
        before = {count: support.get_cpu_seconds(daemon) for count, daemon in daemons.items()}
        await asyncio.sleep(IDLE_SECONDS)
        rows = [
            [f"{count:,}", (support.get_cpu_seconds(daemon) - before[count]) / IDLE_SECONDS * 100]
            for count, daemon in daemons.items()
        ]
        for index, (row, team) in enumerate(zip(rows, teams.values(), strict=True)):
            for samples in await measure_lateness(team, receiver, f"team{index}"):
                row += [support.get_percentile(samples, fraction) for fraction in (0.5, 0.99)]
        return rows


def main():
    with support.start_receiver() as receiver:
        rows = asyncio.run(run_benchmark(receiver))
    lateness = [f"{end} {name} ms" for end in ("Run", "Webhook") for name in ("p50", "p99")]
    support.print_table(["Schedules", "Idle, % of a core", *lateness], rows)


if __name__ == "__main__":
    main()
