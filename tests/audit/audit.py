"""Kills producers and daemons while they run, then compares the graph with the deliveries."""

import asyncio
import random
import sys
import time
from collections import Counter

from tests.audit import children, comparison
from tests.support import wait_until
from tests.support.sqlite import open_sqlite
from wake_daemon.config.settings import Settings
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team

PRODUCER_COUNT = 3


class Audit:
    DAEMON_COUNT = 1
    ROUND_SECONDS = 0.2  # the approximate duration of `inject_fault`

    def __init__(self, directory, receiver, breakage=None, db=None):
        self.directory, self.receiver, self.breakage = directory, receiver, breakage
        self.settings = Settings(
            db=db or str(directory / "graph.sqlite"), state_dir=str(directory / "0")
        )
        self.receipts_path, self.counts = directory / "receipts", Counter()
        self.daemons, self.producers = [], []
        self.receipts_path.touch()

    def run_audit(self, round_count, event_count):
        """Return the metrics, and the violation counts, which must be zero."""
        self.write_rate = event_count / (round_count * self.ROUND_SECONDS) / PRODUCER_COUNT
        self.call_team(self._subscribe_agents)
        try:
            self.daemons = [self.start_daemon(index) for index in range(self.DAEMON_COUNT)]
            self.producers = [self.start_producer(index) for index in range(PRODUCER_COUNT)]
            round_index = write_count = reported_at = 0
            with self.receipts_path.open() as receipts:
                while round_index < round_count or write_count < event_count:
                    self.inject_fault(round_index)
                    round_index += 1
                    write_count += receipts.read().count("\n")
                    if time.monotonic() > reported_at + 10:
                        reported_at = time.monotonic()
                        print(f"{round_index:,} rounds, {write_count:,} writes", file=sys.stderr)
            for process in self.producers:
                self.kill_process(process)
            # A producer killed during its sync leaves a commit in the WAL that is not visible.
            # The next write overwrites it; otherwise recovery would apply it after the audit.
            self.call_team(lambda team: team.add_agents("@last"))
            self._wait_until_drained()
        finally:
            for process in self.daemons + self.producers:
                process.kill()
                process.join()
        routes, writes = comparison.list_expected_events(
            self._query_graph(comparison.LOG_QUERY), self._query_graph(comparison.MAIL_QUERY)
        )
        confirmed = set(self.receipts_path.read_text().splitlines())
        counts, violations = comparison.compare_records(
            routes, writes, confirmed, self.receiver.posts
        )
        return {**self.counts, **counts}, violations | self.check_integrity()

    def inject_fault(self, _round_index):
        daemon, posts = self.daemons[0], self.receiver.posts
        if random.random() < 0.9:  # otherwise it is killed during startup
            self.wait_until_running(daemon)
            # Measured in POSTs, so that the daemon also makes progress on a slow machine.
            target_post_count, deadline = len(posts) + random.randrange(50), time.monotonic() + 2
            wait_until(lambda: len(posts) >= target_post_count or time.monotonic() > deadline)
        time.sleep(random.random() * 0.03)
        self.kill_process(daemon, "daemon kills")
        self.daemons[0] = self.start_daemon(0)
        if random.random() < 0.3:
            self.restart_producer()

    def restart_producer(self):
        index = random.randrange(PRODUCER_COUNT)
        self.kill_process(self.producers[index], "producer kills")
        self.producers[index] = self.start_producer(index)

    def check_integrity(self):
        results = []
        for path in (self.settings.db, self.settings.ledger_location):
            with open_sqlite(path) as connection:
                results += connection.execute("PRAGMA integrity_check").fetchall()
        return {"integrity_check errors": len(results) - results.count(("ok",))}

    def start_daemon(self, index):
        return self._start_child(f"daemon{index}", index, children.run_daemon, self.breakage)

    def start_producer(self, index):
        return self._start_child(
            f"producer{index}", 0, children.run_producer, self.receipts_path, self.write_rate
        )

    def _start_child(self, name, index, *call):
        settings = {
            "db": self.settings.db,
            "state_dir": self.directory / str(index),
            "host": f"host{index}",
            "listen": "off",
            "agent_budget": 0,
            "nudge": False,
            "gap": 0.3,
            "urgent_gap": 0.1,
            "low_wait": 1,
        }
        env = {f"WAKE_DAEMON_{key.upper()}": str(value) for key, value in settings.items()}
        return children.start_child(
            self.directory / f"{name}.log", env | {"HOME": str(self.directory)}, *call
        )

    def wait_until_running(self, daemon):
        wait_until(lambda: '"running"' in daemon.log.read_text() or not daemon.is_alive(), 120)

    def kill_process(self, process, counter_name=None):
        assert process.is_alive(), (
            f"{process.log.stem} exited unexpectedly:\n{_read_log_tail(process)}"
        )
        process.kill()
        process.join()
        if counter_name:
            self.counts[counter_name] += 1

    def call_team(self, function):
        async def call_with_team():
            async with Team(Stores(self.settings)) as team:
                return await function(team)

        return asyncio.run(call_with_team())

    def _query_graph(self, query):
        async def run_query(team):
            return await team.stores.graph.run_read(lambda tx: tx.run_query(query))

        return self.call_team(run_query)

    async def _subscribe_agents(self, team):
        """Give half of the routes a zero window, and half the default coalescing."""
        await team.add_agents(*children.AGENTS)
        for number, agent in enumerate(children.AGENTS):
            await team.subscribe(agent, webhook=self.receiver.url, window=(0, None)[number % 2])

    def _wait_until_drained(self):
        """Wait until no event is pending, or until there is no progress for two minutes."""
        self.receiver.is_flaky, last_progress, progressed_at = False, None, time.monotonic()
        while time.monotonic() < progressed_at + 120:
            for daemon in self.daemons:
                assert daemon.is_alive(), _read_log_tail(daemon)
            status = self.call_team(Team.status)
            if status.cursor == status.head and not status.waiting:
                return
            if last_progress != (last_progress := (status.cursor, status.waiting)):
                progressed_at = time.monotonic()
            time.sleep(0.3)


def _read_log_tail(process):
    return process.log.read_text()[-3000:]
