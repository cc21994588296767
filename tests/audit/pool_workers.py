"""The workers of the pool audit. Each claims Tasks only when its webhook is called."""

import asyncio
import contextlib
import os
import random

import uvloop

import wake_daemon
from tests.audit.breakages import POOL_BREAKAGES

LEASE_SECONDS = 3
MAX_WORK_SECONDS = 0.05
MAX_SUSPENSION_SECONDS = LEASE_SECONDS + 1.5
SUSPENSION_PROBABILITY = 0.03  # with faults: the worker outlasts its lease, then tries to complete


def run_worker(agent, port, records_path, has_faults, breakage):
    if breakage:
        POOL_BREAKAGES[breakage]()
    records_fd = os.open(records_path, os.O_WRONLY | os.O_APPEND)
    uvloop.run(_Worker(agent, records_fd, has_faults).serve_wakes(port))


async def call_with_retry(function, *args, **kwargs):
    """Repeat the call after a lock timeout, which a loaded machine can cause."""
    while True:
        with contextlib.suppress(wake_daemon.Unavailable):
            return await function(*args, **kwargs)
        await asyncio.sleep(0.1)


class _Worker:
    def __init__(self, agent, records_fd, has_faults):
        self.mailbox = wake_daemon.connect().mailbox(agent)
        self.records_fd, self.has_faults = records_fd, has_faults
        self.offers = asyncio.Semaphore(0)

    def write_record(self, kind, task_id="-"):
        os.write(self.records_fd, f"{kind} {self.mailbox.agent} {task_id}\n".encode())

    async def serve_wakes(self, port):
        """Claim one Task for each offer, so that every Task depends on a wake.

        A killed worker loses the offers that it had acknowledged, and the daemon must repeat them.
        """
        await asyncio.start_server(self.handle_connection, "127.0.0.1", port)
        self.write_record("ready")
        while await self.offers.acquire():
            await self.process_task()

    async def handle_connection(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while header := (await reader.readuntil(b"\r\n\r\n")).lower():
                body = await reader.readexactly(int(header.split(b"content-length:")[1].split()[0]))
                self.write_record("wake")
                for _ in range(body.count(b'"eventType":"wake/sent_to_me"')):
                    self.write_record("offer")
                    self.offers.release()
                writer.write(b"HTTP/1.1 204 -\r\n\r\n")

    async def process_task(self):
        lease = LEASE_SECONDS if self.has_faults else 600
        claimed = await call_with_retry(self.mailbox.claim_task, lease=lease)
        if not (task_id := claimed.task_id):
            return
        self.write_record("claimed", task_id)
        try:
            await asyncio.sleep(random.random() * MAX_WORK_SECONDS)
            await call_with_retry(self.mailbox.renew_lease, task_id)
            if self.has_faults and random.random() < SUSPENSION_PROBABILITY:
                await asyncio.sleep(random.uniform(LEASE_SECONDS, MAX_SUSPENSION_SECONDS))
            await call_with_retry(self.mailbox.move, task_id, "Completed")
            self.write_record("completed", task_id)
        except wake_daemon.Unauthorized:
            self.write_record("refused", task_id)
