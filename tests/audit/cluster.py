"""The crash audit with three daemons on PostgreSQL, and cluster faults."""

import os
import random
import signal
import time
from contextlib import contextmanager

import psutil

from tests.audit.audit import Audit
from tests.support import wait_until
from wake_daemon.store.ledger.cluster import LEASE_SECONDS

_TERMINATE_CONNECTIONS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()"""


class ClusterAudit(Audit):
    DAEMON_COUNT = 3
    ROUND_SECONDS = 4

    def __init__(self, directory, receiver, breakage, server):
        super().__init__(directory, receiver, breakage, server.create_database())
        self.server = server

    def inject_fault(self, round_index):
        for daemon in self.daemons:
            self.wait_until_running(daemon)
        self.restart_producer()
        time.sleep(random.random())
        faults = (
            self.kill_daemon,
            self.suspend_daemon,
            self.terminate_connections,
            self.restart_server,
        )
        faults[round_index % len(faults)]()

    def kill_daemon(self):
        with self._measure_takeover() as index:
            self.kill_process(self.daemons[index], "daemon kills")
        self.daemons[index] = self.start_daemon(index)

    def suspend_daemon(self):
        with self._measure_takeover() as index:
            os.kill(pid := self.daemons[index].pid, signal.SIGSTOP)
            resume_at = time.monotonic() + LEASE_SECONDS + 1
        time.sleep(max(resume_at - time.monotonic(), 0))
        os.kill(pid, signal.SIGCONT)
        self.counts["suspensions"] += 1

    def terminate_connections(self):
        for _ in range(5):
            self.server.run_tool("psql", "-c", _TERMINATE_CONNECTIONS, self.settings.db)
            self.counts["connection terminations"] += 1
            time.sleep(random.random())

    def restart_server(self):
        self.server.stop(random.choice(["immediate", "immediate", "fast"]))
        time.sleep(random.choice([0, 1, LEASE_SECONDS + 1]))
        self.server.start()
        self.counts["server restarts"] += 1

    @contextmanager
    def _measure_takeover(self):
        """Yield the index of a daemon with an attempt in flight, then wait for a peer's repeat."""
        posts = self.receiver.posts
        while True:
            held_post, port, release_request = self.receiver.hold_next_request()
            index, post_count = self._find_sender(port), len(posts)
            event_ids = [post.event_id for post in posts[:post_count]]
            # If another copy has arrived, the claim of this one may have ended.
            if index is not None and event_ids.count(held_post.event_id) == 1:
                break
            release_request()
        started_at = time.monotonic()
        yield index
        repeats = wait_until(
            lambda: [post for post in posts[post_count:] if post.event_id == held_post.event_id],
            120,
        )
        release_request()
        name = "slowest takeover, s"
        self.counts[name] = max(self.counts[name], round(repeats[0].at - started_at, 1))

    def _find_sender(self, port):
        for index, daemon in enumerate(self.daemons):
            if any(
                connection.laddr.port == port
                for connection in psutil.Process(daemon.pid).net_connections()
            ):
                return index
        return None

    def check_integrity(self):
        return {}
