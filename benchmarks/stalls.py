"""What one check for stalls costs as finished and open Tasks grow."""

import asyncio
import sys
import time

import structlog

from benchmarks import support
from tests.support.bulk import add_tasks
from tests.support.testbed import DaemonFixture

SIZES = ((1_000, 10), (1_000_000, 10), (1_000, 10_000))  # finished Tasks, open Tasks


async def time_step(source):
    started_at = time.perf_counter()
    await source.run_step()
    return (time.perf_counter() - started_at) * 1000


async def run_benchmark(home, finished_count, open_count):
    """The assignee is gone, so each open Task is escalated to the operator."""
    async with DaemonFixture(str(home / "graph.sqlite"), home / "state") as testbed:
        await testbed.team.add_agents("@alice", "@bob")
        await testbed.subscribe_webhook("@alice")
        await testbed.team.report("@bob", "gone")
        await add_tasks(testbed.team.stores, finished_count, "Completed")
        await add_tasks(testbed.team.stores, open_count, "Working")
        await testbed.run_until_idle()
        stalls, alerts = (testbed.daemon.sources[name] for name in ("stalls", "alarm"))
        testbed.clock.advance(600)
        notice_ms = await time_step(stalls)
        await testbed.advance_time(1_200, stride=600)
        query = "SELECT count(*) FROM stalls WHERE alert_text IS NOT NULL"
        assert await testbed.run_sql(query, store="ledger") == [(open_count,)]
        after_write_ms = []
        for _ in range(5):
            await testbed.alice.send("@bob", "Hello")
            after_write_ms.append(await time_step(stalls))
        return (
            f"{finished_count:,}",
            f"{open_count:,}",
            min([await time_step(stalls) for _ in range(5)]),
            min(after_write_ms),
            notice_ms,
            min([await time_step(alerts) for _ in range(5)]),
        )


def main(arguments):
    """`arguments` may give one pair of sizes in place of `SIZES`."""
    structlog.configure(processors=[], logger_factory=structlog.ReturnLoggerFactory())
    rows = []
    for sizes in [tuple(map(int, arguments))] if arguments else SIZES:
        with support.create_directory() as home:
            rows.append(asyncio.run(run_benchmark(home, *sizes)))
    header = ["Finished Tasks", "Open Tasks", "Idle check, ms", "After a write"]
    support.print_table([*header, "With a notice for each", "Idle check for alerts"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
