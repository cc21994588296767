"""Runs the HTTP server on the testbed's daemon, whose loops the tests step manually."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp
import pytest

from tests.support.testbed import SENT
from wake_daemon.core.agent_state import HookFired
from wake_daemon.core.delivery import Handover
from wake_daemon.core.digest_inputs import HandoverRecorded, TurnStarted
from wake_daemon.core.reasons import Reason
from wake_daemon.http import address, server
from wake_daemon.services import tokens
from wake_daemon.services.connect import connect_agent
from wake_daemon.store.ledger import delivery_state
from wake_daemon.system import locks

ALLOWED_WEBHOOK_URL = "http://127.0.0.1:9/hooks"


class StreamEvent(NamedTuple):
    id: str | None
    type: str | None
    data: dict


class HttpClient:
    def __init__(self, testbed, url, session):
        self.testbed, self.url, self.session, self._tokens = testbed, url, session, {}

    async def get_token(self, caller):
        """Return a token for `caller`, which is an agent name or a role."""
        if caller not in self._tokens:
            role = ("agent", caller) if caller.startswith("@") else (caller,)
            if caller == tokens.CONSOLE:
                role = (caller, tokens.DEFAULT_PERSON)
            self._tokens[caller] = (await tokens.issue_token(self.testbed.team.stores, *role)).token
        return self._tokens[caller]

    async def build_request_head(self, caller, request_line):
        """Return the request line and headers, for a raw socket."""
        token = await self.get_token(caller)
        return f"{request_line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"

    async def send_request(self, caller, request_line, headers=None, **options):
        method, path = request_line.split()
        auth_headers = {"Authorization": f"Bearer {await self.get_token(caller)}"} if caller else {}
        headers = auth_headers | (headers or {})
        return await self.session.request(method, self.url + path, headers=headers, **options)

    async def get_status(self, caller, request_line, **options):
        async with await self.send_request(caller, request_line, **options) as response:
            return response.status

    async def __call__(self, caller, request_line, status=200, /, **body):
        async with await self.send_request(caller, request_line, json=body or None) as response:
            assert response.status == status, await response.text()
            return await response.json()


async def read_next_event(response):
    """Return the stream's next event, or None at EOF."""
    while frame := await response.content.readuntil(b"\n\n"):
        fields = dict(line.split(": ", 1) for line in frame.decode().split("\n") if ": " in line)
        if "data" in fields:
            return StreamEvent(fields.get("id"), fields.get("event"), json.loads(fields["data"]))
    return None


@asynccontextmanager
async def run_http_server(testbed, **settings):
    await testbed.restart_daemon(
        listen="127.0.0.1:0", allow_webhooks=[ALLOWED_WEBHOOK_URL], **settings
    )
    state_dir = testbed.daemon.stores.settings.state_dir
    with locks.lock_state_directory(state_dir):
        task = asyncio.create_task(server.start_server(testbed.daemon))
        try:
            async with aiohttp.ClientSession(read_bufsize=2**20) as session:
                yield HttpClient(testbed, address.read_url(state_dir), session)
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


@pytest.fixture
async def http_client(testbed):
    async with run_http_server(testbed) as http_client:
        yield http_client


@pytest.fixture
async def end_turn(testbed, tmp_path):
    """Connect @bob, whose every wake starts a turn. Return a function that ends it by a signal."""
    ledger = testbed.team.stores.ledger

    async def start_turn(wake):
        accepted = HandoverRecorded(Handover(title="its rewake hook", is_accepted=True))
        for digest_input in (accepted, TurnStarted(Reason.from_text("its UserPromptSubmit hook"))):
            now = testbed.clock.get_time()
            await ledger.run_write(delivery_state.report_digest, wake, digest_input, now)
        return SENT

    async def report_signal(signal):
        fired, now = HookFired(signal, "its hook"), testbed.clock.get_time()
        await ledger.run_write(delivery_state.report_agent, "@bob", fired, now)
        await testbed.run_until_idle()

    await connect_agent(testbed.team.stores, "claude", "@bob", str(tmp_path))
    testbed.transport.response = start_turn
    return report_signal
