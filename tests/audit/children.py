"""The audit's child processes.

Each is forked from a server that has only imported the program, so 1,000 starts take seconds.
"""

import asyncio
import contextlib
import multiprocessing
import os
import random
import sys
import time

import uvloop

import wake_daemon
from tests.audit.breakages import BREAKAGES
from wake_daemon.__main__ import main
from wake_daemon.core import offers

AGENTS = [f"@agent{n}" for n in range(20)]
_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload(
    [
        *(__name__, "asyncinotify", "asyncpg", "platformdirs", "wake_daemon.app"),
        *("wake_daemon.cli.main", "wake_daemon.cli.run", "wake_daemon.transports.webhook"),
        "tests.audit.pool_workers",
    ]
)


def start_child(log_path, env, function, *args):
    log_path.write_text("")
    process = _FORKSERVER.Process(
        target=_run_child, args=(log_path, env, function, *args), daemon=True
    )
    process.start()
    process.log = log_path
    return process


def _run_child(log_path, env, function, *args):
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), 2)
    random.seed()
    function(*args)


def run_daemon(breakage):
    if breakage:
        BREAKAGES[breakage]()
    sys.argv = ["wake-daemon", "run"]
    main()


def run_pool_daemon(offer_timeout):
    offers.OFFER_TIMEOUT_SECONDS = offer_timeout
    run_daemon(None)


def run_producer(receipts_path, write_rate):
    uvloop.run(_produce_writes(os.open(receipts_path, os.O_WRONLY | os.O_APPEND), write_rate))


async def _produce_writes(receipts_fd, write_rate):
    """Write at about `write_rate` per second, and record each confirmed write in `receipts_fd`."""
    team, write_count, due_at = wake_daemon.connect(), 0, time.monotonic()

    def record_receipt(description):
        nonlocal write_count
        os.write(receipts_fd, f"{description}\n".encode())
        write_count += 1

    async def perform_write():
        sender, recipient = map(team.mailbox, random.sample(AGENTS, 2))
        random_value, priority = random.random(), random.choice(["low", "normal", "normal", "high"])
        address = "AGENT:*" if random_value > 0.995 else recipient.agent
        sent = await sender.send(address, "Hello", priority=priority, task=random_value < 0.2)
        record_receipt(mail := sent.message_id)
        if random_value < 0.2:
            for state in ("Working", "Completed"):
                await recipient.move(mail, state)
                record_receipt(f"{mail} {state}")
        elif random_value < 0.3:  # as Neo's decay does
            rewrite = "UPDATE Edges SET data = data WHERE source = ?"
            await team.stores.graph.run_write(lambda tx: tx.run_query(rewrite, mail))
        elif random_value < 0.302:
            with contextlib.suppress(wake_daemon.Refused):  # a concurrent replay moved the cursor
                await team.replay(max((await team.status()).cursor - 200, 0))

    while True:
        previous_count = write_count
        burst = [perform_write() for _ in range(random.randint(1, 8))]
        for result in await asyncio.gather(*burst, return_exceptions=True):
            if result and not isinstance(result, wake_daemon.Unavailable):
                raise result
        due_at = max(
            due_at + max(write_count - previous_count, 1) / write_rate, time.monotonic() - 0.1
        )
        await asyncio.sleep(due_at - time.monotonic())
