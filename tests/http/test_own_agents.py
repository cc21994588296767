"""What a program of the user's needs over HTTP: keys, state reports and the event stream."""

import asyncio

import httpx
import pytest
from httpx_sse import aconnect_sse
from standardwebhooks import Webhook

from tests.http.conftest import ALLOWED_WEBHOOK_URL, read_next_event, run_http_server
from tests.support import only_sqlite
from wake_daemon.http import event_stream
from wake_daemon.store.ledger import alerts, streams


async def list_route_labels(testbed, name):
    (agent,) = [agent for agent in (await testbed.team.status()).agents if agent.id == name]
    return [route.label for route in agent.routes]


async def wait_until_stream_is_closed(testbed):
    while await list_route_labels(testbed, "@bob"):
        await asyncio.sleep(0.01)


@only_sqlite
async def test_key_is_shown_only_to_its_creator(http_client, testbed):
    await testbed.team.subscribe("@bob", webhook=ALLOWED_WEBHOOK_URL)
    for filters in (None, {"priority": "high"}):
        repeated = await http_client(
            "@bob", "POST /v1/subscriptions", webhook=ALLOWED_WEBHOOK_URL, filters=filters
        )
        assert repeated["signingKey"] is None and "secret" not in repeated
    created = await http_client("@carol", "POST /v1/subscriptions", webhook=ALLOWED_WEBHOOK_URL)
    assert Webhook(created["secret"])
    assert (await testbed.team.subscribe("@carol", webhook=ALLOWED_WEBHOOK_URL)).secret is None
    (rotated,) = (await http_client("@carol", "POST /v1/subscriptions/rotate-key"))["keys"]
    assert rotated["secret"] != created["secret"]
    path = f"/v1/subscriptions/{created['subscriptionIds']['SENT_TO_ME']}"
    updated = await http_client("@carol", f"PATCH {path}", window=5)
    assert set(updated["harnessTargetMetadata"]) == {"adapter", "url", "coalesceWindow"}
    await http_client("@carol", f"PATCH {path}", 403, metadata={"previousSigningKeys": []})


@only_sqlite
async def test_subscription_takes_python_argument_names(http_client):
    arguments = {"webhook": ALLOWED_WEBHOOK_URL, "triggers": ["SENT_TO_ME"]}
    await http_client("@bob", "POST /v1/subscriptions", **arguments, window="2s", forModel=True)
    (stored,) = (await http_client("@bob", "GET /v1/subscriptions"))["subscriptions"]
    metadata = stored["harnessTargetMetadata"]
    assert (metadata["coalesceWindow"], metadata["forModel"]) == (2, True)
    for body, cause in (
        ({"window": 1}, "destination is required"),
        (arguments | {"window": 1, "metadata": {"coalesceWindow": 2}}, "metadata.coalesceWindow"),
    ):
        assert cause in (await http_client("@bob", "POST /v1/subscriptions", 400, **body))["error"]


async def test_second_route_and_revocation_name_remaining_routes(http_client, testbed):
    first = await http_client("@bob", "POST /v1/subscriptions", webhook=f"{ALLOWED_WEBHOOK_URL}/1")
    second = await http_client("@bob", "POST /v1/subscriptions", webhook=f"{ALLOWED_WEBHOOK_URL}/2")
    (other,) = second["otherRoutes"]
    assert "otherRoutes" not in first
    assert set(other["subscriptionIds"]) == set(first["subscriptionIds"].values())
    labels = await list_route_labels(testbed, "@bob")
    assert len(set(labels)) == 2 and f"webhook http://127.0.0.1:9 #{other['id'][:6]}" in labels
    await testbed.team.unsubscribe(*other["subscriptionIds"])
    (remaining,) = (await testbed.team.revoke_tokens("@bob")).remaining_routes
    assert set(remaining.subscription_ids) == set(second["subscriptionIds"].values())


@only_sqlite
async def test_stream_yields_no_empty_message_event(http_client, testbed, monkeypatch):
    monkeypatch.setattr(event_stream, "PING_INTERVAL_SECONDS", 0.005)
    headers = {"Authorization": f"Bearer {await http_client.get_token('@bob')}"}
    async with (
        httpx.AsyncClient(base_url=http_client.url, headers=headers) as client,
        aconnect_sse(client, "GET", "/v1/events") as source,
    ):
        events = source.aiter_sse()
        position = await anext(events)
        assert position.event == "position" and position.id.isdecimal()
        for _ in range(2):
            await asyncio.sleep(0.03)  # several heartbeats
            sent = await testbed.alice.send("@bob", "Subject")
            event = await anext(events)
            assert (event.event, event.json()["sourceEventId"]) == ("message", sent.message_id)


async def test_open_stream_counts_as_destination(http_client, testbed):
    team = testbed.team
    async with await http_client.send_request("@bob", "GET /v1/events") as response:
        sent = await testbed.alice.send("@bob", "Subject")
        await read_next_event(response)
        assert await list_route_labels(testbed, "@bob") == ["event stream"]
        assert (await team.explain_delivery("@bob")).answer == "@bob has an open event stream"
        findings = [
            (each.level, each.text) for each in await team.run_checks() if "@bob" in each.text
        ]
        assert findings == [("ok", "@bob by event stream")]
    await wait_until_stream_is_closed(testbed)
    (entry,) = (await team.explain_delivery(sent.message_id)).entries
    assert (entry.outcome, entry.route) == ("woken", "event stream")


@only_sqlite
async def test_stream_of_killed_process_expires(testbed):
    now = testbed.clock.get_time()
    await testbed.team.stores.ledger.run_write(streams.save_leases, "feed", {"@bob": True}, now)
    assert await list_route_labels(testbed, "@bob") == ["event stream"]
    testbed.clock.advance(streams.LEASE_SECONDS)
    assert await list_route_labels(testbed, "@bob") == []


@pytest.mark.parametrize("is_open_first", [True, False])
async def test_alert_agent_gets_alert_on_stream_once(testbed, is_open_first):
    async def raise_alert(text):
        testbed.clock.advance(1)
        now = testbed.clock.get_time()
        await testbed.team.stores.ledger.run_write(alerts.add_notice, "history", text, text, now)
        await testbed.run_until_idle()

    async with run_http_server(testbed, alert_agent="@bob", held_alert=1, poll=0.02) as http_client:
        if not is_open_first:
            await raise_alert("first")
        async with await http_client.send_request("@bob", "GET /v1/events") as response:
            await (raise_alert("first") if is_open_first else testbed.run_until_idle())
            event = (await read_next_event(response)).data
        assert (event["eventType"], event["payload"]["text"]) == ("wake/alert", "first")
        assert "was woken" in (await testbed.team.explain_delivery(event["sourceEventId"])).answer
        await wait_until_stream_is_closed(testbed)
        await raise_alert("second")  # between two connections
        async with await http_client.send_request("@bob", "GET /v1/events") as response:
            assert (await read_next_event(response)).data["payload"]["text"] == "second"


async def test_reported_state_makes_stalls_cover_agent(testbed):
    async with run_http_server(testbed, stall_timeout=10, poll=0.02) as http_client:
        task = await testbed.alice.send("@bob", "Subject", task=True)
        await testbed.alice.send("@carol", "Not for @bob", task=True)
        (listed,) = (await http_client("@bob", "GET /v1/agent/tasks"))["messages"]
        assert listed["messageId"] == task.message_id
        assert await http_client("@bob", "GET /v1/agent/tasks?state=Working") == {"messages": []}
        await http_client("@bob", "POST /v1/agent/state", 400, state="idle", agent="@carol")
        await http_client("@bob", "POST /v1/agent/state", state="idle")
        async with await http_client.send_request("@bob", "GET /v1/events") as response:
            await testbed.advance_time(14, stride=2)
            payload = (await read_next_event(response)).data["payload"]
        assert (payload["taskId"], payload["stalledOn"]) == (task.message_id, {"@bob": "idle"})


@only_sqlite
async def test_member_with_stream_is_offered_task_before_member_without(http_client, testbed):
    await testbed.team.add_agents("@bob", "@carol", role="reviewer")
    async with await http_client.send_request("@carol", "GET /v1/events") as response:
        task = await testbed.alice.send("role:reviewer", "Subject", task=True)
        await testbed.advance_time(1)
        (offer,) = (await testbed.team.get_task(task.message_id)).offers
        assert offer.agent == "@carol"
        assert (await read_next_event(response)).data["payload"]["role"] == "role:reviewer"
