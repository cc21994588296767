"""Receivers and commands that fail, through the real transports."""

import asyncio
import sys
import threading
import time
from contextlib import AsyncExitStack, suppress
from email.utils import formatdate

import psutil
import pytest

from tests.support import only_sqlite, wait_until
from tests.support.testbed import RecordingTransport
from wake_daemon.config import loader
from wake_daemon.core.delivery import OutcomeKind
from wake_daemon.core.digest_state import MAX_RETRY_AFTER_SECONDS
from wake_daemon.engine import attempts
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks
from wake_daemon.transport_registry import TransportRouter

pytestmark = only_sqlite  # these do not depend on the database


class RoutedTransport(RecordingTransport):
    """Delivers through the real router, and records each outcome."""

    def __init__(self, router):
        super().__init__()
        self.outcomes, self.response, self._router = [], self._send_through_router, router

    async def _send_through_router(self, wake):
        self.outcomes.append(await self._router.send_wake(wake))
        return self.outcomes[-1]


@pytest.fixture
async def use_router(testbed):
    """Return a function that restarts the daemon with `settings` and the real transports."""
    async with AsyncExitStack() as stack:

        async def restart_with_router(**settings):
            stores = Stores(loader.load_settings(**testbed.flags | settings), testbed.clock)
            stack.push_async_callback(stores.close)
            router = TransportRouter(stores)
            stack.push_async_callback(router.close)
            testbed.transport = RoutedTransport(router)
            await testbed.restart_daemon(**settings)

        yield restart_with_router
        await testbed.stop_daemon()


async def send_message(testbed, to="@bob", **options):
    return (await testbed.alice.send(to, "Hello", **options)).message_id


@pytest.mark.parametrize(
    ("header", "delay"), [("120", 120), ("date", 300), ("99999999", MAX_RETRY_AFTER_SECONDS)]
)
async def test_retry_after_delays_retry_up_to_limit(testbed, use_router, receiver, header, delay):
    await use_router()
    await testbed.subscribe_webhook("@bob", webhook=receiver.url)
    header = (
        formatdate(testbed.clock.get_time() + delay, usegmt=True) if header == "date" else header
    )
    receiver.responses.append((429, {"Retry-After": header}))
    await send_message(testbed)
    await testbed.advance_time(delay - 1, stride=600)
    assert len(receiver.posts) == 1
    await testbed.advance_time(1)
    assert [post.body for post in receiver.posts] == [receiver.posts[0].body] * 2


async def test_hanging_receivers_do_not_block_other_routes(
    testbed, use_router, receiver, monkeypatch
):
    monkeypatch.setattr(attempts, "SLOT_COUNTS", {False: 2, True: 1})
    await use_router(webhook_timeout=600)
    release, names = threading.Event(), await testbed.team.add_agents(*(f"@h{n}" for n in range(5)))
    receiver.responses += [lambda _: release.wait()] * len(names)
    for name in (*names, "@bob"):
        await testbed.subscribe_webhook(name, webhook=receiver.url)
    serve_task = asyncio.create_task(testbed.daemon.run_until_stopped())
    async with asyncio.timeout(60):
        for count, name in enumerate((*names, "@bob"), 1):
            message_id = await send_message(testbed, name)
            while len(receiver.posts) < count or (
                name == "@bob" and not testbed.list_delivered_ids(name)
            ):
                testbed.clock.advance(0.05)
                await asyncio.sleep(0.01)
    assert (
        testbed.list_delivered_ids("@bob") == [message_id] and len(testbed.transport.outcomes) == 1
    )
    release.set()
    testbed.daemon.stop()
    await serve_task


async def test_unrelated_writes_do_not_delay_urgent_message(testbed, use_router, receiver):
    await use_router()
    await testbed.subscribe_webhook("@bob", webhook=receiver.url)
    await testbed.run_until_idle()
    await asyncio.gather(*(send_message(testbed, "@carol") for _ in range(600)))
    urgent_id = await send_message(testbed, priority="high")
    await testbed.daemon.log_source.run_step()  # one step, without advancing the clock
    await testbed.daemon.attempts.wait_for_attempts()
    assert receiver.source_ids == [urgent_id]


@pytest.mark.parametrize("action", ["retry", "dismiss"])
async def test_dead_digest_is_unhealthy_until_resolved(testbed, use_router, receiver, action):
    await use_router(retry_for=10)
    await testbed.subscribe_webhook("@bob", webhook=receiver.url)
    receiver.responses += [500] * 100
    message_id = await send_message(testbed)
    with locks.lock_state_directory(testbed.team.stores.settings.state_dir):
        await testbed.advance_time(60)
        (dead_digest,) = await testbed.team.dead()
        assert dead_digest.reason == "HTTP 500" and not (await testbed.team.status()).healthy
        receiver.responses.clear()
        assert await getattr(testbed.team, action)() == [dead_digest.event_id]
        await testbed.run_until_idle()
        assert (await testbed.team.status()).healthy
    assert testbed.list_delivered_ids("@bob") == ([message_id] if action == "retry" else [])
    assert {post.json["eventId"] for post in receiver.posts} == {dead_digest.event_id}


def create_endless_response(prefix, chunk, interval, disconnected):
    def write_response(handler):
        with suppress(OSError):
            handler.wfile.write(prefix)
            while True:
                handler.wfile.write(chunk)
                time.sleep(interval)
        disconnected.set()

    return write_response


STATUS_LINE = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("prefix", "chunk", "interval", "expected_kind"),
    [
        pytest.param(b"HTTP/1.1 200 ", b"O", 0.02, OutcomeKind.UNKNOWN, id="slow status line"),
        pytest.param(STATUS_LINE, b"X-More: 1\r\n", 0, OutcomeKind.UNKNOWN, id="endless headers"),
        pytest.param(
            b"", b"HTTP/1.1 102 Wait\r\n\r\n", 0.001, OutcomeKind.UNKNOWN, id="endless 102"
        ),
        pytest.param(b"", b"\xff" * 1000, 0, OutcomeKind.UNKNOWN, id="invalid bytes"),
        pytest.param(
            STATUS_LINE + b"Content-Length: 9999\r\n\r\n",
            b".",
            0.02,
            OutcomeKind.SENT,
            id="slow body",
        ),
        pytest.param(STATUS_LINE + b"\r\n", b"." * 65536, 0, OutcomeKind.SENT, id="endless body"),
    ],
)
async def test_endless_response_is_disconnected(
    testbed, use_router, receiver, prefix, chunk, interval, expected_kind
):
    await use_router(webhook_timeout=60 if expected_kind is OutcomeKind.SENT else 1)
    await testbed.subscribe_webhook("@bob", webhook=receiver.url)
    disconnected = threading.Event()
    receiver.responses.append(create_endless_response(prefix, chunk, interval, disconnected))
    message_id = await send_message(testbed)
    await testbed.run_until_idle()
    assert testbed.transport.outcomes[0].kind is expected_kind
    assert await asyncio.to_thread(disconnected.wait, 30)  # the daemon closed the connection
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@bob") == [message_id]
    assert len({post.json["eventId"] for post in receiver.posts}) == 1


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


async def test_command_timeout_kills_children_and_retries_once(testbed, use_router, tmp_path):
    await use_router(command_timeout=0.5)
    script = 'trap "" TERM; sleep 600 & echo $$ $! >> "$0"; wait'
    await testbed.team.subscribe("@bob", command=["sh", "-c", script, str(tmp_path / "pids")])
    await send_message(testbed)
    await testbed.advance_time(120)
    (dead_digest,) = await testbed.team.dead()
    assert (dead_digest.attempts, dead_digest.reason) == (2, "killed after 0.5 s")
    wait_until(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))


async def test_command_exit_leaves_background_child_running(testbed, use_router, tmp_path):
    await use_router()
    child = 'until [ -e "$0/go" ]; do sleep 0.02; done; echo working >&2 && touch "$0/worked"'
    await testbed.team.subscribe("@bob", command=["sh", "-c", f"({child}) &", str(tmp_path)])
    message_id = await send_message(testbed)
    try:
        await testbed.run_until_idle()
    finally:
        (tmp_path / "go").touch()
    assert testbed.list_delivered_ids("@bob") == [message_id]
    await asyncio.to_thread(wait_until, (tmp_path / "worked").exists, 10)


async def test_command_with_large_output_reports_last_line(testbed, use_router):
    await use_router()
    script = "import sys; print('x' * 10**7); sys.exit('y' * 10**7 + '\\nlast line')"
    await testbed.team.subscribe("@bob", command=[sys.executable, "-c", script])
    await send_message(testbed)
    await testbed.run_until_idle()
    assert testbed.transport.outcomes[0].reason == 'exit status 1: "last line"'


@pytest.mark.parametrize(
    ("script", "expected_counts"),  # attempts in 20 s, failed turns, dead wakes
    [("exit 1", (3, 3, 0)), ("exit 75", (5, 0, 0)), ("kill -KILL $$", (2, 2, 1))],
)
async def test_late_command_failure_is_failed_turn_unless_tempfail(
    testbed, use_router, monkeypatch, script, expected_counts
):
    monkeypatch.setattr("wake_daemon.transports.process.MIN_TURN_SECONDS", 0)
    await use_router()
    await testbed.team.subscribe("@bob", command=["sh", "-c", script])
    await send_message(testbed)
    await testbed.advance_time(20, stride=1)
    status = await testbed.team.status()
    assert (len(testbed.transport.outcomes), status.failed, status.dead) == expected_counts
