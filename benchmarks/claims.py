"""Claims a second beside Huey's dequeue, and a claim's cost as the open Tasks grow.

Both sync every commit. A dequeue deletes one row. A claim also records the move, the lease and the
read mark, so that a crashed worker's Task is not lost. Each figure is the best of ROUNDS.
"""

import asyncio
import time

from benchmarks import support
from benchmarks.peers.huey_queue import open_queue
from tests.support.bulk import add_tasks

ROUNDS, BATCH_SIZE = 5, 200
WORKER_COUNTS = (1, 8, 64)
OPEN_TASK_COUNTS = (100, 100_000)
ROLE = "role:worker"


async def create_pool(team):
    await team.add_agents("@alice")
    await team.add_agents("@bob", role="worker")


async def time_claims(team, worker_count, claim_count):
    """Return the wall-clock and CPU seconds per claim, for new Tasks that are claimed first."""
    alice, bob = team.mailbox("@alice"), team.mailbox("@bob")
    await asyncio.gather(
        *(
            alice.send(ROLE, "Job", "Please.", task=True, priority="high")
            for _ in range(claim_count)
        )
    )
    remaining = iter(range(claim_count))

    async def run_worker():
        for _ in remaining:
            assert (await bob.claim_task(lease="1h")).task_id

    started_at, cpu_before = time.perf_counter(), time.process_time()
    await asyncio.gather(*(run_worker() for _ in range(worker_count)))
    seconds, cpu_seconds = time.perf_counter() - started_at, time.process_time() - cpu_before
    return seconds / claim_count, cpu_seconds / claim_count


def time_dequeues(home):
    huey, enqueue = open_queue(home / "huey.sqlite")
    for _ in range(BATCH_SIZE):
        enqueue("http://127.0.0.1/wake", "MESSAGE:1")
    started_at, cpu_before = time.perf_counter(), time.process_time()
    for _ in range(BATCH_SIZE):
        assert huey.dequeue()
    seconds, cpu_seconds = time.perf_counter() - started_at, time.process_time() - cpu_before
    huey.storage.close()
    return seconds / BATCH_SIZE, cpu_seconds / BATCH_SIZE


def summarize_timings(timings):
    """Return operations per second, and CPU milliseconds per operation."""
    seconds, cpu_seconds = map(min, zip(*timings, strict=True))
    return 1 / seconds, cpu_seconds * 1000


async def compare_rates(home):
    rows = [("Huey, dequeue", *summarize_timings([time_dequeues(home) for _ in range(ROUNDS)]))]
    async with support.connect_team(home) as team:
        await create_pool(team)
        for worker_count in WORKER_COUNTS:
            timings = [await time_claims(team, worker_count, BATCH_SIZE) for _ in range(ROUNDS)]
            rows.append(
                (f"Claim with a lease, {worker_count} at once", *summarize_timings(timings))
            )
    return rows


async def measure_queue(home, open_task_count, address):
    async with support.connect_team(home) as team:
        await create_pool(team)
        await add_tasks(team.stores, open_task_count, "Submitted", address)
        timings = [await time_claims(team, 1, 20) for _ in range(ROUNDS)]
    return f"{open_task_count:,}", address, *summarize_timings(timings)


def main():
    with support.create_directory() as home:
        support.print_table(["", "Per second", "CPU ms each"], asyncio.run(compare_rates(home)))
    rows = []
    for address in (ROLE, "role:other", "@alice"):
        for open_task_count in OPEN_TASK_COUNTS:
            with support.create_directory() as home:
                rows.append(asyncio.run(measure_queue(home, open_task_count, address)))
    support.print_table(["Open Tasks", "Sent to", "Claims per second", "CPU ms each"], rows)


if __name__ == "__main__":
    main()
