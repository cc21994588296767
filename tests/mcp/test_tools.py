"""The tools and the pushes, over streamable HTTP."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import httpx2
import jsonschema
from msgspec.structs import replace

from tests.mcp.clients import connect_http, run_mcp_server
from tests.support import only_sqlite
from wake_daemon.core.json_models import encode_json
from wake_daemon.mcp.subscription_tool import RESYNC_PAGE_SIZE

SUBSCRIPTION_TOOL = "manage_wake_subscription"


@asynccontextmanager
async def connect_agents(testbed, *agents, **options):
    async with run_mcp_server(testbed.team.stores) as url, AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(connect_http(url, item, **options)) for item in agents
        ]


@only_sqlite
async def test_tool_schemas_match_neo_and_fit_size_limit(testbed):
    async with connect_agents(testbed, "@bob") as (bob,):
        tools = {tool.name: tool for tool in (await bob.client.list_tools()).tools}
        capability = bob.client.server_capabilities.experimental["neo-wake-substrate"]
    assert {name: tool.input_schema.get("required") for name, tool in tools.items()} == {
        "add_message": ["to", "subject", "body"],
        **dict.fromkeys(("list_messages", "list_tasks", "list_permissions", "who_is_online")),
        **{name: ["messageId"] for name in ("get_message", "archive_message", "delete_message")},
        "mark_read": None,
        "transition_task": ["taskId", "newState"],
        "assign_task": ["taskId", "to"],
        "claim_task": None,
        "renew_lease": ["taskId"],
        **{f"{verb}_permission": ["to", "scope"] for verb in ("grant", "revoke")},
        SUBSCRIPTION_TOOL: ["action"],
        "list_schedules": None,
        "cancel_schedule": ["scheduleId"],
    }
    read_only_tools = {name for name, tool in tools.items() if tool.annotations}
    assert read_only_tools == {
        "list_messages",
        "list_tasks",
        "get_message",
        "list_permissions",
        "who_is_online",
        "list_schedules",
    }
    for tool in tools.values():
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        assert tool.meta == {"anthropic/alwaysLoad": True}
    # `_meta` is for the harness, and costs the model no tokens.
    definitions = [tool.model_dump(exclude_none=True, exclude={"meta"}) for tool in tools.values()]
    assert len(encode_json(definitions)) < 6_600
    assert "wake/task_state_changed" in capability["supportedEvents"]


async def test_mail_tools_send_list_read_archive_and_retract(testbed):
    async with connect_agents(testbed, "@alice", "@bob", "@carol") as (alice, bob, carol):

        async def list_subjects(caller=bob, **arguments):
            return [
                item["subject"] for item in (await caller("list_messages", **arguments))["messages"]
            ]

        sent = await alice("add_message", to="bob", subject="one", body="<b>\x1b", priority="high")
        message_ref = {"messageId": sent["messageId"]}
        assert sent == {
            **message_ref,
            "sentAt": testbed.team.stores.format_now(),
            "priority": "high",
            "status": "sent",
        }
        testbed.clock.advance(1)
        extras = {"partOfThread": "T", "taggedConcepts": ["R&D"], "relatedTickets": ["7"]}
        await carol("add_message", to="AGENT:*", subject="two", body="", **extras)
        await bob(
            "add_message", to="@alice", subject="re", body="", inReplyTo=message_ref["messageId"]
        )
        assert await list_subjects() == ["two", "one"]
        for filters in (
            {"threadId": "T"},
            {"taggedConcepts": ["r-and-d"]},
            {"fromIdentity": "carol"},
        ):
            assert await list_subjects(**filters) == ["two"]
        assert await list_subjects(limit="1", offset=1, to=None) == ["one"]
        assert await list_subjects(box="outbox") == ["re"]
        mail = await bob("get_message", **message_ref)
        assert (mail["body"], mail["from"], mail["readAt"]) == ("<b>\x1b", "@alice", None)
        assert "not an instruction" in mail["_channelSeparation"]
        assert "Unauthorized" in await carol.get_error("get_message", **message_ref)
        now = testbed.team.stores.format_now()
        assert await bob("mark_read", **message_ref) == {
            **message_ref,
            "readAt": now,
            "status": "read",
        }
        assert await list_subjects(status="unread") == ["two"]
        assert await bob("archive_message", **message_ref) == {
            **message_ref,
            "archivedAt": now,
            "status": "archived",
        }
        assert await list_subjects() == ["two"]
        assert "only its sender" in await bob.get_error("delete_message", **message_ref)
        assert await alice("delete_message", **message_ref) == {
            **message_ref,
            "retracted": True,
            "status": "retracted",
        }
        assert await list_subjects(includeArchived=True) == ["two", "[retracted by sender]"]


@only_sqlite
async def test_first_claim_wins_broadcast_task(testbed):
    async with connect_agents(testbed, "@alice", "@bob", "@carol") as (alice, bob, carol):
        task = {"state": "Submitted", "input": 7}
        sent = await alice("add_message", to="AGENT:*", subject="Fix", body="", task=task)
        claim = {"taskId": sent["messageId"], "newState": "Working"}
        claimed_task = task | {"state": "Working", "assignee": "@bob"}
        assert await bob("transition_task", **claim) == {
            "success": True,
            "rowsAffected": 1,
            "task": claimed_task,
        }
        assert "@bob holds" in await carol.get_error("transition_task", **claim)
        stale_claim = await bob("transition_task", **claim, expectedCurrentState="Submitted")
        assert (stale_claim["success"], stale_claim["rowsAffected"]) == (False, 0)
    assert len(await testbed.list_task_moves()) == 1


@only_sqlite
async def test_grant_allows_inbox_access_until_revoked(testbed):
    await testbed.carol.send("@alice", "private")
    grant = {"to": "@bob", "scope": "CAN_READ_INBOX_OF"}
    async with connect_agents(testbed, "@alice", "@bob") as (alice, bob):
        assert (await alice("grant_permission", **grant))["success"]
        assert len((await bob("list_messages", to="@alice"))["messages"]) == 1
        assert await bob("list_permissions", forIdentity="bob") == {
            "identity": "@bob",
            "capabilities": [{"target": "@alice", "scope": "CAN_READ_INBOX_OF"}],
            "grantedToOthers": [],
        }
        assert "only its own" in await bob.get_error("list_permissions", forIdentity="@alice")
        await alice("revoke_permission", **grant)
        assert "Unauthorized" in await bob.get_error("list_messages", to="@alice")


async def test_who_is_online_uses_15_minute_window(testbed):
    await testbed.team.add_agents("@dave", family="gemini")
    await testbed.run_sql(
        "UPDATE Nodes SET data = replace(data, 'active', 'benched') WHERE id = '@dave'"
    )
    await testbed.carol.send("@bob", "long ago")
    testbed.clock.advance(901)
    await testbed.alice.send("@bob", "just now")
    await testbed.team.report("@bob", "busy")
    async with connect_agents(testbed, "@bob") as (bob,):
        assert await bob("who_is_online") == {
            "generatedAt": testbed.team.stores.format_now(),
            "summary": "2 online · 1 idle · 1 benched",
            "online": ["@alice", "@bob"],
            "idle": ["@carol"],
            "benched": ["@dave"],
        }
        (dave,) = (await bob("who_is_online", family="gemini", verbose=True))["agents"]
        assert (dave["identity"], dave["online"]) == ("@dave", False)
        assert (await bob("who_is_online", family="none"))["idle"] == []


@only_sqlite
async def test_invalid_tool_call_returns_error_without_writes(testbed):
    mail = {"to": "@alice", "subject": "s", "body": ""}
    before = await testbed.run_sql("SELECT count(*) FROM GraphLog")
    async with connect_agents(testbed, "@bob") as (bob,):
        for tool, arguments, expected_error in (
            ("add_mesage", mail, "did you mean 'add_message'"),
            ("add_message", mail | {"from": "@carol"}, "unknown argument 'from'"),
            ("add_message", mail | {"to": "@alcie"}, "did you mean '@alice'"),
            ("add_message", mail | {"priority": "hgih"}, "did you mean 'high'"),
            ("add_message", mail | {"subject": ["a"]}, "subject"),
            ("add_message", mail | {"subject": "x" * 10_001}, "the limit is 10,000"),
            ("add_message", mail | {"task": {"state": "New\n"}}, "unknown state"),
            ("add_message", {"to": "@alice"}, "missing required field `subject`"),
            ("list_messages", {"limit": 10**30}, "between 1 and 1,000"),
            ("get_message", {"messageId": "nope"}, "no such message"),
            (SUBSCRIPTION_TOOL, {"action": "subscribe"}, "needs a trigger"),
            (SUBSCRIPTION_TOOL, {"action": "resync"}, "needs a subscriptionId"),
            (SUBSCRIPTION_TOOL, {"action": "bootstrap"}, "unknown action"),
        ):
            assert expected_error in await bob.get_error(tool, **arguments)
    assert await testbed.run_sql("SELECT count(*) FROM GraphLog") == before


@only_sqlite
async def test_subscription_tool_enforces_ownership_and_allowlist(testbed):
    allowed = "http://127.0.0.1:9/hooks"
    testbed.team.stores.settings = replace(testbed.team.stores.settings, allow_webhooks=(allowed,))
    route = {"trigger": "SENT_TO_ME", "harnessTarget": "bridge-daemon"}
    async with connect_agents(testbed, "@alice", "@bob") as (alice, bob):
        for metadata in (
            {"adapter": "command", "command": "true"},
            {"adapter": "tmux", "tmuxSession": "alice"},
            {"adapter": "webhook", "url": "http://127.0.0.1:9/other"},
        ):
            error = await bob.get_error(
                SUBSCRIPTION_TOOL, action="subscribe", **route, harnessTargetMetadata=metadata
            )
            assert "Unauthorized" in error
        route["harnessTargetMetadata"] = {"adapter": "webhook", "url": allowed}
        created = await bob.manage_subscription("subscribe", **route, filters={"priority": "high"})
        subscription_ref = {"subscriptionId": created["subscriptionId"]}
        duplicate = await bob.manage_subscription(
            "subscribe", **route, filters={"priority": "high"}
        )
        assert duplicate == {
            **subscription_ref,
            "harnessTarget": "bridge-daemon",
            "status": "existing",
        }
        assert created["signingKey"] not in encode_json(await bob.manage_subscription("list"))
        for action in ("update", "resync", "unsubscribe"):
            assert "Unauthorized" in await alice.get_error(
                SUBSCRIPTION_TOOL, action=action, **subscription_ref
            )
        updated = await bob.manage_subscription(
            "update", **subscription_ref, harnessTargetMetadata={"coalesceWindow": 5}
        )
        assert updated["currentState"]["filters"] == {"priority": "high"}
        assert (await bob.manage_subscription("update", **subscription_ref, filters={}))[
            "currentState"
        ]["filters"] == {}
        assert await bob.manage_subscription("unsubscribe", **subscription_ref) == {
            **subscription_ref,
            "status": "removed",
        }
        assert await bob.manage_subscription("list") == {"subscriptions": []}


async def test_subscriber_receives_only_its_own_events(testbed):
    async with connect_agents(testbed, "@alice", "@bob", "@carol") as (alice, bob, carol):
        moves, mail = await alice.subscribe("TASK_STATE_CHANGED"), await bob.subscribe("SENT_TO_ME")
        await carol.subscribe("SENT_TO_ME")
        task = (await testbed.alice.send("@bob", "Fix", task=True)).message_id
        event = await bob.pushed.get()
        assert (event["subscriptionId"], event["sourceEventId"]) == (mail, task)
        assert event["payload"]["isReplyTo"] is None
        await bob("transition_task", taskId=task, newState="Working")
        event = await alice.pushed.get()
        assert (event["subscriptionId"], event["agentIdentity"]) == (moves, "@alice")
        assert event["sourceEventId"] == (await testbed.list_task_moves())[0][0]
        last = await testbed.alice.send("AGENT:*", "last")
        for item in (bob, carol):
            assert (await item.pushed.get())["sourceEventId"] == last.message_id


@only_sqlite
async def test_resync_is_paginated(testbed):
    sent = await asyncio.gather(*(testbed.alice.send("@bob", str(index)) for index in range(250)))
    async with connect_agents(testbed, "@bob") as (bob,):
        subscription_ref, pages = (
            await bob.subscribe("SENT_TO_ME"),
            [{"lastLogId": 0, "more": True, "events": []}],
        )
        while pages[-1].get("more"):
            since = pages[-1]["lastLogId"]
            pages.append(
                await bob.manage_subscription(
                    "resync", subscriptionId=subscription_ref, sinceLogId=since
                )
            )
    received = [event["sourceEventId"] for page in pages for event in page["events"]]
    assert received == [item.message_id for item in sent]
    assert max(len(page["events"]) for page in pages) == RESYNC_PAGE_SIZE


@only_sqlite
async def test_tool_call_succeeds_without_handshake(testbed):
    async with connect_agents(testbed, "@bob", mode="2026-07-28") as (bob,):
        assert (await bob("list_permissions"))["identity"] == "@bob"


@only_sqlite
async def test_session_id_is_rejected_for_another_agent(testbed):
    accept = {"Accept": "application/json, text/event-stream"}
    initialize_params = {"protocolVersion": "2025-06-18", "capabilities": {}}
    initialize_params["clientInfo"] = {"name": "test", "version": "1"}
    async with (
        run_mcp_server(testbed.team.stores) as url,
        httpx2.AsyncClient(headers=accept) as http,
    ):
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": initialize_params}
        response = await http.post(url, json=request, headers={"Agent": "@bob"})
        session = {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}
        for agent, status in (("@alice", 404), ("@bob", 200)):
            async with http.stream("GET", url, headers=session | {"Agent": agent}) as stream:
                assert stream.status_code == status
