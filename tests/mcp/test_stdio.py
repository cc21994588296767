"""`wake-daemon mcp`, the real command."""

import json
import subprocess

import pytest

import wake_daemon
from tests.mcp.clients import connect_stdio
from tests.support.program import COMMAND


@pytest.fixture
async def team(program):
    async with wake_daemon.connect(db=program.db, state_dir=program.state_dir) as team:
        await team.add_agents("@alice", "@bob")
        yield team


async def test_stdio_pushes_without_daemon_and_resyncs_after_reconnect(program, team):
    async def send_message(subject):
        return (await team.mailbox("@alice").send("@bob", subject)).message_id

    async with connect_stdio(program, "--as", "@bob") as bob:
        subscription_id = await bob.subscribe("SENT_TO_ME")
        await bob("add_message", to="@alice", subject="not his", body="")
        first = await send_message("pushed")
        last = await bob.pushed.get()
        assert (last["sourceEventId"], last["subscriptionId"]) == (first, subscription_id)
    missed = [await send_message("missed"), await send_message("missed too")]
    async with connect_stdio(program, "--as", "bob", mode="legacy") as bob:
        resync_result = await bob.manage_subscription(
            "resync", subscriptionId=subscription_id, sinceLogId=last["logId"]
        )
        assert [event["sourceEventId"] for event in resync_result["events"]] == missed
        live = await send_message("live")
        assert (await bob.pushed.get())["sourceEventId"] == live
        replayed = (await bob.manage_subscription("resync", subscriptionId=subscription_id))[
            "events"
        ][0]
        assert replayed["sourceEventId"] == first and replayed["eventId"] != last["eventId"]


async def test_stdio_notification_has_neo_format_and_server_exits_at_eof(program, team):
    await team.subscriptions("@bob").add({}, ["SENT_TO_ME"], None, "mcp-notifications")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    server = subprocess.Popen(
        [COMMAND, "mcp", "--as", "@bob"], env=program.build_environment(), text=True, **pipes
    )
    program.processes.append(server)

    def send_rpc(method, params, **request):
        line = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **request})
        print(line, file=server.stdin, flush=True)
        return request and json.loads(server.stdout.readline())

    initialize_params = {"protocolVersion": "2025-06-18", "capabilities": {}}
    send_rpc(
        "initialize", initialize_params | {"clientInfo": {"name": "test", "version": "1"}}, id=1
    )
    send_rpc("notifications/initialized", {})
    assert send_rpc("logging/setLevel", {"level": "info"}, id=2)["result"] == {}
    send_rpc("tools/call", {"name": "list_messages"}, id=3)
    sent = await team.mailbox("@alice").send("@bob", "Hello")
    push = json.loads(server.stdout.readline())
    assert push["method"] == "notifications/message"
    assert push["params"]["sourceEventId"] == sent.message_id
    assert push["params"]["data"].items() < push["params"].items()
    assert server.communicate() == ("", "")
    assert server.returncode == 0


async def test_stdio_rejects_unknown_agent_at_startup(program, team):
    assert "did you mean '@bob'" in program.expect_refusal("mcp", "--as", "@bobb")


async def test_unidentified_session_lists_tools_and_calls_suggest_as_flag(program, team):
    async with connect_stdio(program) as anonymous_client:
        assert (await anonymous_client.client.list_tools()).tools
        for meta in (None, {"threadId": "a Codex thread"}):
            line = await anonymous_client.get_error(
                "add_message", meta, to="@bob", subject="Hi", body=""
            )
            assert "--as @name" in line
    assert await team.mailbox("@bob").inbox() == []
