"""wake-daemon and PgQueuer on one durable server, and the throughput limit of the log's lock.

Each round is one event for each of 1,000 routes, so both systems make the same POSTs. A rate is
the median of the rounds. The latency is that of routes with the default settings.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from random import uniform
from statistics import median_low
from types import SimpleNamespace

import aiohttp
import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks import support
from benchmarks.systems import measure_latencies
from tests.support.postgres import PostgresServer

ROUTES = 1_000
SAMPLES = 300
ROUNDS = 9


@asynccontextmanager
async def start_wake_daemon(db, url):
    with support.create_directory() as home:
        async with support.connect_team(home, db=db) as team:
            names = await support.add_routes(team, ROUTES, url, window=0)
            recipients = cycle(await support.add_routes(team, ROUTES, url, "idle"))
            sender = team.mailbox("@sender")
            with support.start_daemon(home, db=db) as process:
                yield SimpleNamespace(
                    process=process,
                    send=lambda: sender.send(next(recipients), "Review the change", "Please."),
                    send_many=lambda count: support.send_messages(team, names, count),
                )


@asynccontextmanager
async def start_pgqueuer(db, url, batch):
    connection = await asyncpg.connect(db)
    queue = Queries(AsyncpgDriver(connection))
    await queue.install()
    body = json.dumps({"sourceEventId": "MESSAGE:1", "subject": "Review the change"}).encode()

    def send_many(count):
        return queue.enqueue(["wake"] * count, [body] * count, [0] * count)

    worker = sys.executable, "-m", "benchmarks.postgres", "--worker", db, url, batch
    with (
        support.create_directory() as home,
        support.start_process(*worker, env=support.build_environment(home)) as process,
    ):
        yield SimpleNamespace(process=process, send=lambda: send_many(1), send_many=send_many)
    await connection.close()


async def run_worker(db, url, batch):
    """Run PgQueuer's worker, with the event loop and the HTTP client that we use."""
    async with asyncpg.create_pool(db) as pool, aiohttp.ClientSession() as session:
        manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))

        @manager.entrypoint("wake")
        async def post_job(job):
            async with session.post(url, data=job.payload) as response:
                response.raise_for_status()

        await manager.run(batch_size=int(batch))


async def drain_backlog(system, db, receiver):
    """Return the events per second from a backlog, and the number of POSTs."""
    await system.send()
    receiver.wait_for_events(1)
    support.wait_until_idle(system.process)
    with support.suspend_process(system.process):
        await system.send_many(ROUTES)
        await run_sql(db, "VACUUM ANALYZE")  # or autovacuum would, in the middle of the timing
        start = time.monotonic()
    posts = receiver.wait_for_events(ROUTES)
    support.wait_until_idle(system.process)
    return ROUTES / (posts[-1][0] - start), f"{len(posts):,}"


async def run_sql(db, statement):
    connection = await asyncpg.connect(db)
    await connection.execute(statement)
    await connection.close()


async def measure_log_rate(db, writers, rows, ordered, seconds=2):
    """A row with an explicit id is not numbered at commit, and takes no lock."""
    log_id = "-nextval('wake_pending_id')" if ordered else "nextval('wake_log_id')"
    append = f"""INSERT INTO GraphLog (log_id, entity_id, entity_type)
        SELECT {log_id}, 'bench', 'nodes' FROM generate_series(1, {rows})"""
    connections = [await asyncpg.connect(db) for _ in range(writers)]
    end = time.monotonic() + seconds

    async def append_rows(connection):
        commits = 0
        while time.monotonic() < end:
            await connection.fetch(append)
            commits += 1
        await connection.close()
        return commits

    return sum(await asyncio.gather(*map(append_rows, connections))) * rows / seconds


async def compare_systems(server, receiver):
    url, systems, drains = f"{receiver.url}/wake", {}, defaultdict(list)
    async with AsyncExitStack() as stack:
        for name, start, *options in (
            ("wake-daemon", start_wake_daemon),
            ("PgQueuer, batches of 10 (its default)", start_pgqueuer, 10),
            ("PgQueuer, batches of 100", start_pgqueuer, 100),
            ("PgQueuer, batches of 1,000", start_pgqueuer, 1_000),
        ):
            db = server.create_database()
            systems[name] = await stack.enter_async_context(start(db, url, *options)), db
        for _ in range(ROUNDS):  # interleaved, so that noise affects all systems equally
            for name, (system, db) in systems.items():
                drains[name].append(await drain_backlog(system, db, receiver))
        rows = [[name, *median_low(results)] for name, results in drains.items()]
        latency_lists = [[] for _ in systems]
        for _ in range(SAMPLES):
            for (system, _), results in zip(systems.values(), latency_lists, strict=True):
                results += await measure_latencies(system, receiver, 1, lambda: uniform(0.01, 0.02))
    for row, results in zip(rows, latency_lists, strict=True):
        row += [support.get_percentile(results, 0.5), support.get_percentile(results, 0.99)]
    rate, p50 = max(row[1] for row in rows[1:]), min(row[3] for row in rows[1:])
    rows.append(("Ours over PgQueuer's best", rows[0][1] / rate, "", rows[0][3] / p50, ""))
    title = f"One event for each of {ROUTES:,} routes"
    support.print_table([title, "Events/s", "POSTs", "Commit to webhook p50, ms", "p99"], rows)


async def measure_lock_limit(server):
    db, table = server.create_database(), []
    with support.create_directory() as home:
        async with support.connect_team(home, db=db) as team:
            await team.add_agents("@sender")  # creates the tables
    for writers, rows in ((1, 3), (16, 3), (16, 300)):
        rates = [await measure_log_rate(db, writers, rows, lock) for lock in (True, False)]
        table.append((writers, rows, rates[0] / rows, *rates))
    support.print_table(
        ["Writers", "Rows a commit", "Commits/s", "Log rows/s", "Without the lock"], table
    )


def main():
    with PostgresServer(durable=True) as server, support.start_receiver() as receiver:
        uvloop.run(compare_systems(server, receiver))
        uvloop.run(measure_lock_limit(server))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        uvloop.run(run_worker(*sys.argv[2:]))
    else:
        main()
