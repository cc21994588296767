"""A backlog of mail: our time to the last wake, beside Neo's time just to scan it."""

import asyncio
import time

from benchmarks import support, systems

ROWS = 100_000  # three to a message


async def measure_wake_daemon(receiver, route_count, rows):
    daemon_context = systems.start_wake_daemon(
        f"{receiver.url}/wake", route_count, triggers=["SENT_TO_ME"]
    )
    async with daemon_context as daemon:
        with support.suspend_process(daemon.process):
            await support.send_messages(daemon.team, daemon.names, rows // 3)
            started_at = time.monotonic()
        return receiver.wait_for_events(rows // 3)[-1][0] - started_at, support.get_peak_megabytes(
            daemon.process
        )


async def measure_neo(receiver, route_count, rows):
    async with systems.start_neo(f"{receiver.url}/neo", route_count) as neo_daemon:
        async with support.connect_team(neo_daemon.home) as team:
            await team.agents()
            with support.suspend_process(neo_daemon.process):
                await support.send_messages(team, neo_daemon.names, rows // 3)
                head = (await team.status()).head
                await asyncio.sleep(3)  # so that its poll is due at once
                started_at = time.monotonic()
        cursor = neo_daemon.neo.state_directory / "lastSyncId"
        while not cursor.exists() or int(cursor.read_text() or 0) < head:
            await asyncio.sleep(0.02)
        return time.monotonic() - started_at, support.get_peak_megabytes(neo_daemon.process)


async def run_benchmark(receiver):
    rows = []
    for route_count in (10, 1000):
        (daemon, daemon_peak), (neo_daemon, neo_peak) = [
            await measure(receiver, route_count, ROWS)
            for measure in (measure_wake_daemon, measure_neo)
        ]
        rows.append(
            (
                f"{ROWS:,}",
                route_count,
                daemon,
                neo_daemon,
                neo_daemon / daemon,
                daemon_peak,
                neo_peak,
            )
        )
    seconds, peak = await measure_wake_daemon(receiver, 1000, 10 * ROWS)
    return [*rows, (f"{10 * ROWS:,}", 1000, seconds, "", "", peak, "")]


def main():
    with support.start_receiver() as receiver:
        rows = asyncio.run(run_benchmark(receiver))
    header = "Log rows", "Subscriptions", "Our last wake, s", "Neo's scan, s", "Neo / ours"
    support.print_table([*header, "Our peak MB", "Neo's peak MB"], rows)


if __name__ == "__main__":
    main()
