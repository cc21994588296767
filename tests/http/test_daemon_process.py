"""The HTTP server in a daemon process, and the `token` and `dashboard` commands."""

import json
import signal
import socket
from urllib.request import Request, urlopen

import httpx2
import psutil
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support import wait_until
from wake_daemon.http import address


async def test_mcp_loads_lazily_and_shutdown_aborts_open_stream(program):
    program("agent", "add", "@alice", "@bob")
    alice, bob = (program("token", "create", name) for name in ("@alice", "@bob"))
    daemon = program.start_daemon("--listen", "127.0.0.1:0")
    url = address.read_url(program.state_dir)

    def is_sdk_loaded():
        return any("pydantic" in item.path for item in psutil.Process(daemon.pid).memory_maps())

    stream = urlopen(
        Request(f"{url}/v1/events", headers={"Authorization": f"Bearer {bob['token']}"})
    )
    assert not is_sdk_loaded()
    authenticated = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {alice['token']}"}, timeout=60
    )
    async with (
        authenticated,
        Client(streamable_http_client(f"{url}/mcp", http_client=authenticated)) as client,
    ):
        await client.call_tool("add_message", {"to": "@bob", "subject": "Over MCP", "body": ""})
    assert is_sdk_loaded()
    with stream:
        data = next(line for line in stream if line.startswith(b"data: "))
        assert json.loads(data[6:])["payload"]["from"] == "@alice"
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait() == 0
    log = daemon.log.read_text()
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}
    assert alice["token"] not in log + program.run_command("token", "list").stdout
    assert program("token", "revoke", alice["id"]) == {
        "revoked": [alice["id"]],
        "remainingRoutes": [],
    }
    assert [item["agent"] for item in program("token", "list")["tokens"]] == ["@bob"]


def test_dashboard_command_opens_link_without_api_access(program, monkeypatch):
    daemon = program.start_daemon("--listen", "127.0.0.1:0")
    browser, url_file = program.directory / "browser", program.directory / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > {url_file}.new && mv {url_file}.new {url_file}\n')
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    link = program.run_command("dashboard").stdout.split()[-1]
    wait_until(url_file.exists)
    assert url_file.read_text().strip() == link
    url, _, secret = link.partition("/#")
    authenticated = {"Authorization": f"Bearer {secret}"}
    assert httpx2.get(f"{url}/v1/status", headers=authenticated).status_code == 403
    assert httpx2.post(f"{url}/v1/session", headers=authenticated).status_code == 200
    daemon.kill()
    daemon.wait()
    assert "no daemon is running" in program.expect_refusal("dashboard")
    program.start_daemon("--listen", "off")
    assert "server is off" in program.expect_refusal("dashboard")


def test_run_and_token_commands_reject_invalid_arguments(program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listen = f"127.0.0.1:{listener.getsockname()[1]}"
        assert "already in use" in program.expect_refusal("run", "--listen", listen)
    assert "--operator" in program.expect_refusal("token", "create")
    assert "unknown agent" in program.expect_refusal("token", "create", "@nobody")
