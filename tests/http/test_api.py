import re

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.http.conftest import ALLOWED_WEBHOOK_URL
from tests.support import ROOT, only_sqlite
from tests.support.testbed import SENT
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.http.endpoints import ENDPOINTS
from wake_daemon.http.use_case import UseCaseHandler
from wake_daemon.store.graph import board
from wake_daemon.store.ledger import timeline
from wake_daemon.transports import create_outcome


@pytest.fixture
async def validated_request(http_client):
    """Like `http_client`, but validates each request and response against the OpenAPI document."""
    document = await http_client("@bob", "GET /openapi.json")

    async def send_request(caller, request_line, /, **body):
        result = await http_client(caller, request_line, **body)
        method, path = request_line.partition("?")[0].split()
        (item,) = (
            path_item
            for path_template, path_item in document["paths"].items()
            if re.fullmatch(re.sub("{.*}", "[^/]+", path_template), path)
        )
        operation = item[method.lower()]
        for value, part in (
            (result, operation["responses"]["200"]),
            (body, operation.get("requestBody")),
        ):
            if value:
                jsonschema.Draft202012Validator(
                    document | part["content"]["application/json"]["schema"]
                ).validate(value)
        return result

    return send_request


async def test_mail_and_task_endpoints_match_openapi_document(validated_request, http_client):
    sent = await validated_request(
        "@alice", "POST /v1/messages", to="@bob", subject="Ré", body="B", task=True, tags=["a", "b"]
    )
    message_id = sent["messageId"]
    (mail,) = (
        await validated_request("@bob", "GET /v1/messages?status=unread&tags=a&tags=b&limit=5")
    )["messages"]
    assert (mail["messageId"], mail["from"], mail["subject"]) == (message_id, "@alice", "Ré")
    assert await validated_request("@bob", "GET /v1/messages?tags=a&tags=c") == {"messages": []}
    assert (await validated_request("@bob", f"GET /v1/messages/{message_id}"))["body"] == "B"
    for request_line in (
        f"GET /v1/messages/{message_id}",
        f"DELETE /v1/messages/{message_id}",
        "GET /v1/messages?of=@bob",
    ):
        await http_client("@carol", request_line, 403)
    await validated_request(
        "@bob", "POST /v1/permissions/grant", scope="CAN_READ_INBOX_OF", to="@carol"
    )
    assert (await validated_request("@carol", "GET /v1/permissions"))["capabilities"]
    assert (await validated_request("@carol", "GET /v1/messages?of=@bob"))["messages"] == [mail]
    await http_client("@carol", f"POST /v1/tasks/{message_id}/move", 403, state="Working")
    assert not (
        await validated_request(
            "@bob", f"POST /v1/tasks/{message_id}/move", state="Completed", expect="Working"
        )
    )["success"]
    assert (await validated_request("@bob", f"POST /v1/tasks/{message_id}/move", state="Working"))[
        "success"
    ]
    (card,) = (await validated_request("operator", "GET /v1/tasks"))["tasks"]
    assert (card["id"], card["state"], card["to"]) == (message_id, "Working", "@bob")
    assert (await validated_request("@bob", f"POST /v1/messages/{message_id}/read"))[
        "status"
    ] == "read"
    assert (await validated_request("@bob", f"POST /v1/messages/{message_id}/archive"))[
        "status"
    ] == "archived"
    assert (await validated_request("@alice", f"DELETE /v1/messages/{message_id}"))["retracted"]


@only_sqlite
async def test_subscription_endpoints_enforce_webhook_allowlist(
    validated_request, http_client, testbed
):
    for metadata in ({"adapter": "stdout"}, {"adapter": "webhook", "url": "http://127.0.0.1:9/x"}):
        await http_client("@bob", "POST /v1/subscriptions", 403, metadata=metadata)
    webhook = {"adapter": "webhook", "url": f"{ALLOWED_WEBHOOK_URL}/bob"}
    created = await validated_request(
        "@bob", "POST /v1/subscriptions", metadata=webhook, triggers=["SENT_TO_ME"]
    )
    path = f"/v1/subscriptions/{created['subscriptionIds']['SENT_TO_ME']}"
    await http_client("@bob", f"PATCH {path}", 403, metadata={"url": "http://127.0.0.1:9/x"})
    await validated_request("@bob", f"PATCH {path}", filters={"priority": "high"})
    assert created["signingKey"] not in str(
        await validated_request("@bob", "GET /v1/subscriptions")
    )
    await testbed.alice.send("@bob", "Later")
    urgent = await testbed.alice.send("@bob", "Now", priority="high")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [urgent.message_id]
    assert (await validated_request("@bob", f"GET {path}/resync?since=0"))["eventsReplayed"] == 1
    await http_client("@carol", f"DELETE {path}", 403)
    await validated_request("@bob", f"DELETE {path}")
    assert await validated_request("@bob", "GET /v1/subscriptions") == {"subscriptions": []}


async def test_operator_endpoints_pause_resume_and_retry(validated_request, http_client, testbed):
    await testbed.subscribe_webhook("@bob")
    await validated_request("operator", "POST /v1/pause", agent="@bob")
    message_id = (await testbed.alice.send("@bob", "Hello")).message_id
    await testbed.run_until_idle()
    assert (await validated_request("operator", "GET /v1/status"))["waiting"] == 1
    assert "paused" in (await validated_request("operator", f"GET /v1/why/{message_id}"))["answer"]
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 410")
    await validated_request("operator", "POST /v1/resume", agent="@bob")
    await testbed.run_until_idle()
    (dead,) = (await validated_request("operator", "GET /v1/dead"))["dead"]
    testbed.transport.response = SENT
    await validated_request("operator", f"POST /v1/dead/{dead['eventId']}/retry")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [message_id]
    await http_client("operator", f"POST /v1/dead/{dead['eventId']}/dismiss", 404)
    entries = (await validated_request("operator", "GET /v1/timeline"))["entries"]
    kinds = ["sent", "retried", "dead", "refused", "held", "sent_to_me"]
    assert [item["kind"] for item in entries] == kinds
    for item in entries:
        await http_client("operator", f"GET /v1/why/{item['about']}")


@only_sqlite
async def test_timeline_and_board_limit_row_count(http_client, testbed, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_ENTRIES", 3)
    monkeypatch.setattr(board, "MAX_OPEN_TASKS", 2)
    await testbed.subscribe_webhook("@bob")
    message_ids = [
        (await testbed.alice.send("@bob", str(index), task=True)).message_id for index in range(6)
    ]
    await testbed.alice.move(message_ids[4], "Canceled")
    await testbed.run_until_idle()
    entries = (await http_client("operator", "GET /v1/timeline"))["entries"]
    assert [item["kind"] for item in entries] == ["sent", "task_state_changed", "sent_to_me"]
    task_board = await http_client("operator", "GET /v1/tasks")
    assert (len(task_board["tasks"]), task_board["tasks"][0]["id"], task_board["more"]) == (
        3,
        message_ids[4],
        True,
    )


@only_sqlite
async def test_invalid_request_returns_400_without_side_effects(http_client, testbed):
    for caller, request_line, body, expected_error in [
        ("@bob", "POST /v1/messages", b"{", "JSON"),
        ("@bob", "POST /v1/messages", b"[]", "object"),
        ("@bob", "POST /v1/messages", b"\xff", "UTF-8"),
        ("@bob", "POST /v1/messages", b'{"task":' + b"[" * 100_000, "JSON"),
        ("@bob", "POST /v1/messages", b'{"to":"@alice"}', "subject"),
        ("@bob", "POST /v1/messages", b'{"to":"@bob","subject":"s","from":"@alice"}', "from"),
        ("@bob", "POST /v1/messages", b'{"to":"@bob","subject":"s","priority":"hi"}', "high"),
        ("@bob", "GET /v1/messages?limit=many", None, "limit"),
        ("@bob", "GET /v1/messages?limit=99999999999999999", None, "page size"),
        ("@bob", "GET /v1/messages/a%00b", None, "control character"),
        ("@bob", "GET /v1/events?since=-1", None, "log id"),
        ("@bob", "GET /v1/events?since=9999999999999999999", None, "log id"),
        ("operator", "POST /v1/pause", b'{"agnet":"@bob"}', "agnet"),
    ]:
        async with await http_client.send_request(caller, request_line, data=body) as response:
            assert response.status == 400, (request_line, body)
            assert expected_error in (await response.json())["error"]
    await http_client("@bob", "GET /v1/nothing", 404)
    await http_client("@bob", "PUT /v1/messages", 405)
    assert not (await testbed.team.status()).paused
    assert not await testbed.bob.inbox(box="all")
    body_with_bom = '\ufeff {"to": "bob",\r\n "subject": "s"}\r\n'.encode()
    assert await http_client.get_status("@alice", "POST /v1/messages", data=body_with_bom) == 200


async def scrape_metrics(http_client):
    """Return each sample's value, by its name and label values."""
    async with await http_client.send_request("metrics", "GET /metrics") as response:
        families = text_string_to_metric_families(await response.text())
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }


async def test_metrics_count_turns_by_result(http_client, testbed, end_turn):
    async def scrape_turn_counts():
        samples = await scrape_metrics(http_client)
        results = ("completed", "failed", "interrupted")
        return samples["wake_turns_processing",], *(samples["wake_turns_total", r] for r in results)

    assert await scrape_turn_counts() == (0, 0, 0, 0)
    await testbed.alice.send("@bob", "Hello")
    for failure_count in (0, 1):
        await testbed.advance_time(10)
        assert await scrape_turn_counts() == (1, 0, failure_count, 0)
        route_id = testbed.transport.attempts[0].route
        assert (await scrape_metrics(http_client))[
            "wake_queue_depth", "@bob", "processing", route_id
        ]
        await end_turn(AgentSignal.TURN_FAILED)
    assert await scrape_turn_counts() == (0, 0, 2, 0)
    assert (await scrape_metrics(http_client))["wake_alerts", "failing"] == 1
    await testbed.advance_time(10)
    await end_turn(AgentSignal.TURN_ENDED)
    await testbed.alice.send("@bob", "Again")
    await testbed.advance_time(10)
    await end_turn(AgentSignal.TURN_INTERRUPTED)
    assert await scrape_turn_counts() == (0, 1, 2, 1)
    samples = await scrape_metrics(http_client)
    assert samples["wake_sent_total",] == 2 and ("wake_alerts", "failing") not in samples


@only_sqlite
async def test_metrics_and_health_endpoints_report_daemon_state(http_client, testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.alice.send("@bob", "Hello")
    testbed.transport.response = create_outcome(OutcomeKind.RETRY, "connection refused")
    await testbed.advance_time(5)
    route, failing_samples = testbed.transport.attempts[0].route, await scrape_metrics(http_client)
    assert failing_samples["wake_attempts_total", "webhook", "connection refused", "retry"] == 3
    assert failing_samples["wake_queue_depth", "@bob", "retry", route] == 1
    assert failing_samples["wake_queue_age_seconds", "@bob", "retry", route] == 5
    testbed.transport.response = SENT
    await testbed.advance_time(5)
    await testbed.alice.send("@bob", "Unread by the daemon")
    samples = await scrape_metrics(http_client)
    assert (
        samples["wake_latency_seconds_bucket", "2.5"],
        samples["wake_latency_seconds_bucket", "10.0"],
    ) == (0, 1)
    assert (
        samples["wake_latency_seconds_sum",],
        samples["wake_sent_total",],
        samples["wake_lag_rows",],
    ) == (
        7,
        1,
        3,
    )
    assert await http_client(None, "GET /readyz") == {"ok": True}

    testbed.daemon.log_source.error_message = "/a/private/path is locked"
    assert await http_client(None, "GET /readyz", 503) == {"ok": False, "troubled": ["tail"]}
    assert (samples["wake_ready",], (await scrape_metrics(http_client))["wake_ready",]) == (1, 0)
    await http_client(None, "GET /healthz")
    testbed.daemon.log_source.step_started_at = -1e9
    await http_client(None, "GET /healthz", 503)

    rules = (ROOT / "config/alerts.yml").read_text()
    referenced_metrics = set(re.findall(r"\bwake_[a-z_]+", rules))
    assert referenced_metrics and referenced_metrics - {
        message_id[0] for message_id in samples
    } <= {"wake_alerts"}  # this test raises no alert


def test_docs_list_every_use_case_endpoint():
    docs = (ROOT / "docs/http.md").read_text()
    for endpoint in ENDPOINTS:
        if isinstance(endpoint.handler, UseCaseHandler):
            assert f"`{endpoint.method} {endpoint.route.path_format}`" in docs


@only_sqlite
async def test_notes_reach_parties_and_no_operator_token(validated_request, http_client):
    message = {"to": "@bob", "subject": "Job", "body": "Body", "task": True, "taskGroup": "g"}
    task = (await validated_request("@alice", "POST /v1/messages", **message))["messageId"]
    await validated_request("@bob", f"POST /v1/tasks/{task}/move", state="Working", note="secret")
    mail = await validated_request("@alice", f"GET /v1/messages/{task}")
    assert (mail["notes"][0]["note"], mail["task"]["taskGroup"]) == ("secret", "g")
    page = await validated_request("@bob", "GET /v1/messages?includeBodies=true")
    assert page["messages"][0]["body"] == "Body"
    for path in (f"why/{task}", "tasks", "timeline"):
        assert "secret" not in str(await http_client("operator", f"GET /v1/{path}"))


@only_sqlite
async def test_agent_sets_for_model_on_its_webhook(http_client):
    metadata = {"adapter": "webhook", "url": ALLOWED_WEBHOOK_URL}
    for value in ("maybe", 2, [True]):
        invalid = metadata | {"forModel": value}
        refusal = await http_client("@bob", "POST /v1/subscriptions", 400, metadata=invalid)
        assert "forModel must be true or false" in refusal["error"]
    await http_client("@bob", "POST /v1/subscriptions", metadata=metadata | {"forModel": "true"})
    stored = (await http_client("@bob", "GET /v1/subscriptions"))["subscriptions"]
    assert stored[0]["harnessTargetMetadata"]["forModel"] is True


@only_sqlite
async def test_only_the_operator_subscribes_to_alerts(validated_request, http_client):
    request_line, url = "POST /v1/alerts/subscriptions", ALLOWED_WEBHOOK_URL
    metadata = {"adapter": "webhook", "url": url}
    await http_client("@bob", "POST /v1/subscriptions", 403, metadata=metadata | {"alerts": True})
    await http_client("@bob", request_line, 403, agent="@bob", webhook=url)
    created = await http_client("@bob", "POST /v1/subscriptions", metadata=metadata)
    update_line = f"PATCH /v1/subscriptions/{created['subscriptionIds']['SENT_TO_ME']}"
    await http_client("@bob", update_line, 403, metadata={"alerts": "true"})
    await http_client("operator", request_line, 403, agent="@bob", webhook=url, format="text")
    # @carol has no route, like a worker that polls. A text route would get its bodies.
    await http_client("operator", request_line, 403, agent="@carol", webhook=url, format="text")
    await http_client("@bob", update_line, metadata={"format": "text"})
    await http_client("operator", request_line, 403, agent="@ops", webhook="http://127.0.0.1:9/x")
    await validated_request("operator", request_line, agent="@ops", webhook=url, format="slack")
    stored = await http_client.testbed.team.subscriptions("@ops").stored()
    assert stored[0]["harnessTargetMetadata"]["alerts"] is True
    testbed = http_client.testbed
    await testbed.alice.send("@ops", "Private", "The body")
    await testbed.team.report("@carol", "blocked", "a dialog", 3600)
    await testbed.advance_time(1200)
    wakes = testbed.list_wakes("@ops")
    assert {queued.event.kind for wake in wakes for queued in wake.events} == {"alert"}


@only_sqlite
async def test_only_console_token_acts_on_any_task(validated_request, http_client, testbed):
    task = (await testbed.alice.send("@bob", "Job", task=True)).message_id
    await testbed.bob.move(task, "Working")
    await testbed.bob.move(task, "InputRequired")
    for role in ("operator", "browser", "@alice"):
        await http_client(role, f"POST /v1/console/tasks/{task}/answer", 403, note="Yes")
    await validated_request("console", f"POST /v1/console/tasks/{task}/answer", note="Yes")
    copy = await validated_request("console", f"POST /v1/console/tasks/{task}/assign", to="@carol")
    await validated_request("console", f"POST /v1/console/tasks/{copy['taskId']}/cancel")
    await validated_request("console", "POST /v1/console/messages", to="@bob", subject="Hello")
    assert (await testbed.team.get_task(task)).moves[-1].actor == "@operator"
    for path in ("attention", "overview", "summary", "activity"):
        await validated_request("operator", f"GET /v1/{path}")
    await http_client(None, "GET /assets/missing.js", 404)
