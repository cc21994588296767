"""MCP tool calls and HTTP requests, with arguments as models write them."""

import json
import time
from contextlib import asynccontextmanager
from datetime import datetime, timedelta, timezone

import pytest

from tests.http.conftest import run_http_server
from tests.mcp.clients import connect_http, run_mcp_server
from tests.support import only_sqlite

pytestmark = only_sqlite
MESSAGE = {"to": "@alice", "subject": "Fix", "body": ""}
ONE_HOUR_LATER = "2030-03-17T18:46:40.000Z"  # than the testbed's clock


async def send_and_get(caller, **arguments):
    sent = await caller("add_message", **MESSAGE | arguments)
    return await caller("get_message", messageId=sent["messageId"])


@pytest.fixture
def utc_minus_8(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "PST8")
        time.tzset()
        yield timezone(timedelta(hours=-8))
    time.tzset()


@asynccontextmanager
async def connect_alice(testbed):
    async with run_mcp_server(testbed.team.stores) as url, connect_http(url, "@alice") as caller:
        yield caller


async def test_harness_argument_is_ignored_and_misspelt_argument_is_refused(testbed):
    async with connect_alice(testbed) as alice:
        await alice("add_message", **MESSAGE, wait_for_previous=True)
        assert len((await alice("list_messages", wait_for_previous=True))["messages"]) == 1
        assert "'priority'" in await alice.get_error("add_message", **MESSAGE, priorty="high")


async def test_encoded_and_empty_arguments_are_converted(testbed):
    async with connect_alice(testbed) as alice:
        for tags in ('["ci", "release"]', "ci, release"):
            mail = await send_and_get(alice, task='{"state":"submitted"}', taggedConcepts=tags)
            assert mail["task"]["state"] == "Submitted"
            assert mail["taggedConcepts"] == ["ci", "release"]
        empty = dict.fromkeys(("priority", "task", "ttl", "taggedConcepts", "wakeSuppressed"), "")
        mail = await send_and_get(alice, **empty)
        assert mail["priority"] == "normal" and "task" not in mail
        assert len((await alice("list_messages", box="", status="", limit=""))["messages"]) == 3
        mail = await send_and_get(alice, priority="HIGH", related_tickets=[7], task="false")
        assert (mail["priority"], mail["relatedTickets"]) == ("high", ["7"])
        assert "'task' is not valid JSON" in await alice.get_error(
            "add_message", **MESSAGE, task="{"
        )


async def test_task_without_state_is_submitted(testbed):
    async with connect_alice(testbed) as alice:
        for task in (True, "true", {}, {"title": "Fix the test"}):
            mail = await send_and_get(alice, task=task)
            moved = await alice("transition_task", taskId=mail["messageId"], newState="working")
            assert moved["task"]["state"] == "Working"
        assert moved["task"]["title"] == "Fix the test"


async def test_ttl_is_accepted_as_argument_or_task_field(testbed):
    async with connect_alice(testbed) as alice:
        for arguments in (
            {"task": {"state": "Submitted"}, "ttl": 3600},
            {"task": {"state": "Submitted", "ttl": 3600}},
            {"task": True, "ttl": "1h"},
        ):
            assert (await send_and_get(alice, **arguments))["task"]["expiresAt"] == ONE_HOUR_LATER
        task = {"expiresAt": ONE_HOUR_LATER}
        assert "one expiry" in await alice.get_error("add_message", **MESSAGE, task=task, ttl=60)


async def test_expiry_without_offset_is_local_and_past_expiry_is_refused(testbed, utc_minus_8):
    local_time = datetime.fromtimestamp(testbed.clock.get_time() + 3600, utc_minus_8).replace(
        tzinfo=None
    )
    async with connect_alice(testbed) as alice:
        task = {"state": "Submitted", "expiresAt": local_time.isoformat()}
        assert (await send_and_get(alice, task=task))["task"]["expiresAt"] == ONE_HOUR_LATER
        task["expiresAt"] = "2020-01-01T00:00:00Z"
        assert "2030-03-17T09:46:40-08:00" in await alice.get_error(
            "add_message", **MESSAGE, task=task
        )


@pytest.mark.parametrize("body", ["abcde" * 40_000, '\x01"' * 30_000], ids=["plain", "escaped"])
async def test_get_message_returns_long_body_in_parts(testbed, body):
    message_id = (await testbed.bob.send("@alice", "Log", body)).message_id
    async with connect_alice(testbed) as alice:
        parts = [await alice("get_message", messageId=message_id)]
        assert "bodyOffset" in parts[0]["note"]
        while offset := parts[-1].get("nextBodyOffset"):
            parts.append(await alice("get_message", messageId=message_id, bodyOffset=offset))
    assert "".join(part["body"] for part in parts) == body
    assert max(len(json.dumps(part)) for part in parts) < 50_000


async def test_message_that_no_agent_receives_is_refused_or_flagged(testbed):
    async with connect_alice(testbed) as alice:
        assert "no agent" in await alice.get_error(
            "add_message", **MESSAGE | {"to": "role:reviewer"}
        )
        assert (
            "no agent" in (await alice("add_message", **MESSAGE | {"to": "human:sam"}))["warning"]
        )


async def test_mark_read_marks_all_ids_or_none(testbed):
    ids = [(await testbed.bob.send("@alice", subject)).message_id for subject in "ab"]
    async with connect_alice(testbed) as alice:
        assert "no such message" in await alice.get_error("mark_read", messageIds=[*ids, "unknown"])
        assert len(await testbed.alice.inbox(status="unread")) == 2
        marked = await alice("mark_read", messageIds=ids)
    assert [each["messageId"] for each in marked["messages"]] == ids
    assert await testbed.alice.inbox(status="unread") == []


@pytest.mark.parametrize(("subject", "limit"), [("short", 3), ("x" * 10_000, 50)], ids=["3", "50"])
async def test_list_messages_reports_more_messages(testbed, subject, limit):
    ids = [(await testbed.bob.send("@alice", subject)).message_id for _ in range(4)]
    async with connect_alice(testbed) as alice:
        first_page = await alice("list_messages", status="unread", limit=limit)
        last_page = await alice("list_messages", before=first_page["nextBefore"])
    assert first_page["more"] and "more" not in last_page
    listed = first_page["messages"] + last_page["messages"]
    assert [each["messageId"] for each in listed] == ids[::-1]


async def test_subscription_action_refuses_argument_that_it_does_not_read(testbed):
    async with connect_alice(testbed) as alice:
        made = await alice.manage_subscription(
            "Subscribe", trigger="sent_to_me", harnessTarget="MCP-notifications"
        )
        arguments = {"subscriptionId": made["subscriptionId"], "filters": {"priority": "high"}}
        refusal = await alice.get_error("manage_wake_subscription", action="resync", **arguments)
    assert "resync takes no filters" in refusal


async def test_http_reads_arguments_like_mcp(testbed):
    async with run_http_server(testbed) as http_client:
        arguments = {"task": "{}", "ttl": "1h", "priority": "", "tags": '["ci"]'}
        for _ in range(2):
            await http_client("@bob", "POST /v1/messages", **MESSAGE, **arguments)
        page = await http_client("@alice", "GET /v1/messages?limit=1&status=Unread&box=&tags=ci")
        assert page["more"] and page["messages"][0]["task"]["expiresAt"] == ONE_HOUR_LATER
        refusal = await http_client("@bob", "POST /v1/messages?to=@carol", 400, **MESSAGE)
        assert "'to' takes one value" in refusal["error"]
        await http_client("@alice", "GET /v1/messages?status=read&status=unread", 400)
        assert await http_client.get_status("operator", "POST /v1/pause", json={"agent": ""}) in (
            400,
            404,
        )
