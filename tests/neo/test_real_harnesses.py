"""Neo's routes into the real Codex and the real OpenCode, with a mock model."""

import asyncio
import json
import threading

import pytest

from tests.support import wait_until
from tests.support.harnesses import BIN_DIRECTORY, Codex, OpenCode, run_in_network_namespace
from tests.support.model import Model
from wake_daemon.core.delivery import Outcome, OutcomeKind

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@run_in_network_namespace
async def test_codex_app_server_starts_turn(routed_testbed, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_CLI_PATH", str(BIN_DIRECTORY / "codex"))
    with Model() as model, Codex(model, tmp_path / "project") as codex:
        monkeypatch.chdir(codex.project)
        await routed_testbed.add_subscription("@bob", adapter="codex-app-server", appName="Codex")
        message_id = await routed_testbed.send_mail()
        await routed_testbed.run_until_idle()
        assert routed_testbed.list_delivered_ids("@bob") == [message_id]
        assert [message_id in text for text in model.list_turn_prompts("codex")] == [True]


@run_in_network_namespace
async def test_opencode_server_waits_for_turn_and_delivers_once(routed_testbed, tmp_path, home):
    testbed, release = routed_testbed, threading.Event()
    with (
        Model(lambda _: release.wait() and "ok") as model,
        OpenCode(model, tmp_path / "project") as opencode,
    ):
        opencode.start_server("secret")
        session = opencode.send_request("/session", {})["id"]
        envelope = {"hostname": "127.0.0.1", "port": opencode.port, "sessionId": session}
        envelope |= {
            "directory": str(opencode.project),
            "username": "opencode",
            "password": "secret",
        }
        (home / ".local/share/opencode/wake-envelope.json").write_text(json.dumps(envelope))
        opencode.send_prompt(session, "Work on something")
        wait_until(lambda: model.requests, 120)
        await testbed.add_subscription("@bob", adapter="opencode-server")
        message_id = await testbed.send_mail()
        await testbed.run_until_idle()
        assert "busy" in (await testbed.team.status()).agents[1].routes[0].reason
        release.set()
        wait_until(lambda: not opencode.send_request("/session/status"))
        send_wake = testbed.transport.response

        async def drop_response(wake):
            testbed.transport.response = send_wake
            assert (await send_wake(wake)).kind is OutcomeKind.SENT
            await asyncio.to_thread(
                wait_until, lambda: len(model.list_turn_prompts("opencode")) == 2
            )
            return Outcome(OutcomeKind.UNKNOWN, "no answer")

        testbed.transport.response = drop_response
        await testbed.advance_time(30)
        assert testbed.list_delivered_ids("@bob") == [message_id]
        assert [message_id in text for text in model.list_turn_prompts("opencode")] == [False, True]
