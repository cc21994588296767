"""Calls every operation of the OpenAPI document through a generated client."""

import asyncio
import json
from importlib import import_module
from pathlib import Path

import attrs
import pytest

from tests.http.conftest import ALLOWED_WEBHOOK_URL, run_http_server
from tests.support import only_sqlite
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.core.digest_body import encode_digest
from wake_daemon.services import tokens
from wake_daemon.store.ledger import alerts

pytestmark = [pytest.mark.slow, only_sqlite]


def list_undeclared_keys(value):
    """Return each key that the document does not declare, in a model that has declared fields."""
    if isinstance(value, list):
        return [key for item in value for key in list_undeclared_keys(item)]
    if not attrs.has(type(value)):
        return []
    fields = attrs.asdict(value, recurse=False)
    extra = fields.pop("additional_properties", {})
    keys = [f"{type(value).__name__}.{key}" for key in extra] if fields else []
    return keys + list_undeclared_keys([*fields.values(), *extra.values()])


class GeneratedApi:
    def __init__(self, http_client, modules):
        self.package = import_module("wake_daemon_client")
        self.models = import_module("wake_daemon_client.models")
        self.http_client, self.called_names = http_client, set()
        self.modules = modules
        self.tokens = {}

    async def __call__(self, caller, name, /, *path, expected_status=200, **arguments):
        """Call the operation `name`, and check that its model holds the whole response."""
        token = self.tokens.get(caller) or await self.http_client.get_token(caller)
        async with self.package.AuthenticatedClient(self.http_client.url, token) as client:
            operation = import_module(self.modules[name])
            response = await operation.asyncio_detailed(*path, client=client, **arguments)
        assert response.status_code == expected_status, response.content
        if not isinstance(response.parsed, str):
            assert response.parsed.to_dict() == json.loads(response.content)
            assert list_undeclared_keys(response.parsed) == []
        if expected_status == 200:
            self.called_names.add(name)
        return response.parsed


@pytest.fixture
async def api(testbed, client_directory, monkeypatch):
    monkeypatch.syspath_prepend(client_directory)
    modules = {
        path.stem: f"wake_daemon_client.api.{path.parent.name}.{path.stem}"
        for path in Path(client_directory).glob("wake_daemon_client/api/*/[a-z]*.py")
    }
    settings = {"stall_timeout": 10, "alert_agent": "@bob", "nudge": True, "idle_threshold": 5}
    async with run_http_server(testbed, coordinator="@bob", **settings) as http_client:
        yield GeneratedApi(http_client, modules)


async def call_mail_operations(api, models):
    body = models.PostMessages("@bob", "Subject", "Body", thread="t", tags=["a"], tickets=["T-1"])
    sent = await api("@alice", "post_messages", body=body, idempotency_key="key")
    mail = await api("@bob", "get_messages_message", sent.message_id)
    assert (mail.from_, mail.part_of_thread, mail.related_tickets) == ("@alice", "t", ["T-1"])
    page = await api("@bob", "get_messages", status="unread", tags=["a"], include_bodies=True)
    assert [mail.body for mail in page.messages] == ["Body"]
    await api("@bob", "post_messages_message_read", sent.message_id)
    await api("@bob", "post_messages_message_archive", sent.message_id)
    assert (await api("@alice", "delete_messages_message", sent.message_id)).retracted
    assert (
        "no such"
        in (await api("@bob", "get_messages_message", "absent", expected_status=404)).error
    )
    await api(
        "@alice", "post_permissions_grant", body=models.PostPermissionsGrant("CAN_REPLY_TO", "@bob")
    )
    assert (await api("@bob", "get_permissions")).capabilities[0].target == "@alice"
    assert (await api("@alice", "get_permissions")).granted_to_others[0].granted_to == "@bob"
    await api(
        "@alice",
        "post_permissions_revoke",
        body=models.PostPermissionsRevoke("CAN_REPLY_TO", "@bob"),
    )
    timer = await api(
        "@bob", "post_schedules", body=models.PostSchedules("@bob", "Subject", delay="1h")
    )
    assert (await api("@bob", "get_schedules")).schedules == [timer]
    await api("@bob", "delete_schedules_schedule", timer.schedule_id)


async def call_task_operations(api, models):
    task = models.NewTask(ttl="1h", task_group="group")
    sent = await api(
        "@alice", "post_messages", body=models.PostMessages("role:r", "Subject", task=task)
    )
    claim = await api("@bob", "post_tasks_claim", body=models.PostTasksClaim(lease="1m"))
    assert (claim.task_id, claim.message.task.task_group) == (sent.message_id, "group")
    await api("@bob", "post_tasks_task_renew", claim.task_id)
    await api("@bob", "post_agent_state", body=models.PostAgentState("idle"))
    (listed,) = (await api("@bob", "get_agent_tasks", state="Working")).messages
    assert listed.task.assignee == "@bob"
    move = models.PostTasksTaskMove("InputRequired", note="Question")
    assert (
        await api("@bob", "post_tasks_task_move", claim.task_id, body=move)
    ).task.state == "InputRequired"
    assert (await api("console", "get_tasks_task", claim.task_id)).moves[-1].note == "Question"
    await api(
        "@alice", "post_tasks_task_assign", claim.task_id, body=models.PostTasksTaskAssign("@carol")
    )


async def call_subscription_operations(api, models):
    filters = models.MailFilters(sender_filter=["@alice"])
    body = models.PostSubscriptions(webhook=ALLOWED_WEBHOOK_URL, filters=filters, window=5)
    created = await api("@carol", "post_subscriptions", body=body)
    subscription_id = created.subscription_ids["SENT_TO_ME"]
    (rotated,) = (await api("@carol", "post_subscriptions_rotate_key")).keys
    assert rotated.secret != created.secret
    change = models.PatchSubscriptionsSubscription(metadata=models.RouteMetadata(for_model=True))
    updated = await api("@carol", "patch_subscriptions_subscription", subscription_id, body=change)
    assert updated.filters == filters and updated.harness_target_metadata.for_model
    assert updated in (await api("@carol", "get_subscriptions")).subscriptions
    resync = await api("@carol", "get_subscriptions_subscription_resync", subscription_id)
    assert resync.events[-1].payload.is_task
    for subscription_id in rotated.subscription_ids:
        await api("@carol", "delete_subscriptions_subscription", subscription_id)


async def call_operator_operations(api, models, testbed):
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 400")
    await testbed.subscribe_webhook("@carol", window=0)
    for name in ("post_dead_id_retry", "post_dead_id_dismiss"):
        await testbed.run_until_idle()
        await api("operator", name, (await api("operator", "get_dead")).dead[0].event_id)
    body = models.PostAlertsSubscriptions("@ops", ALLOWED_WEBHOOK_URL)
    assert (await api("operator", "post_alerts_subscriptions", body=body)).secret
    await api("operator", "post_pause", body=models.PostPause("@bob"))
    assert [agent.id for agent in (await api("operator", "get_status")).agents if agent.paused] == [
        "@bob"
    ]
    await api("operator", "post_resume", body=models.PostResume("@bob"))
    assert (await api("operator", "get_why_id", "@carol")).chapters
    for name in (
        "attention",
        "overview",
        "summary",
        "activity",
        "timeline",
        "tasks",
        "healthz",
        "readyz",
    ):
        await api("operator", f"get_{name}")
    assert "wake_ready" in await api("metrics", "get_metrics")


async def call_console_operations(api, models):
    assert (await api("console", "get_session")).agent == "@alice"
    assert (await api("console", "get_log", search="Question")).entries
    body = models.PostConsoleMessages("@bob", "Subject", task=True)
    task_id = (await api("console", "post_console_messages", body=body)).message_id
    for state in ("Working", "InputRequired"):
        await api("@bob", "post_tasks_task_move", task_id, body=models.PostTasksTaskMove(state))
    body = models.PostConsoleTasksTaskAnswer("Answer")
    await api("console", "post_console_tasks_task_answer", task_id, body=body)
    body = models.PostConsoleTasksTaskAssign("@carol")
    copy = await api("console", "post_console_tasks_task_assign", task_id, body=body)
    canceled = await api("console", "post_console_tasks_task_cancel", copy.task_id)
    assert canceled.task.state == "Canceled"
    await api("console", "post_agents", body=models.PostAgents(["@carol"], role="r"))
    assert (await api("operator", "get_roles")).roles[0].members == ["@bob", "@carol"]
    await api("console", "delete_roles_role_members_agent", "r", "@carol")
    await api("console", "delete_agents_agent", "@carol")
    await api("console", "delete_session")


async def call_stream_operation(api, testbed):
    """The generated call returns when the stream ends, as it does after a revocation."""
    sent = await testbed.alice.send("@bob", "Subject")
    call = asyncio.create_task(api("@bob", "get_events", since=0))
    while not call.done():
        await asyncio.sleep(0.05)
        trace = await testbed.team.explain_delivery(sent.message_id)
        if any(entry.route == "event stream" for entry in trace.entries):
            await asyncio.sleep(0.5)  # the event is recorded just before it is written
            await testbed.team.revoke_tokens("@bob")
            await testbed.alice.send("@bob", "Ends the stream")
            break
    assert sent.message_id in await call


async def test_generated_client_calls_every_operation(api, testbed):
    await testbed.team.add_agents("@bob", role="r")
    api.tokens["link"] = (
        await tokens.issue_token(testbed.team.stores, tokens.LINK, "@alice")
    ).token
    api.tokens["console"] = (await api("link", "post_session")).token
    await call_mail_operations(api, api.models)
    await call_task_operations(api, api.models)
    await call_subscription_operations(api, api.models)
    await call_operator_operations(api, api.models, testbed)
    await call_console_operations(api, api.models)
    await call_stream_operation(api, testbed)
    paths = (await api("operator", "get_openapi_json"))["paths"]
    assert len(api.modules) == sum(map(len, paths.values()))
    assert set(api.modules) - api.called_names == set()


async def test_generated_models_parse_digests(api, testbed):
    stores = testbed.team.stores
    await testbed.subscribe_webhook("@bob", window=0, for_model=True)
    await testbed.team.add_agents("@bob", role="r")
    await testbed.team.report("@bob", "idle")
    await testbed.alice.send("@bob", "Stalls", task=True)
    await testbed.alice.send("role:r", "Subject")
    await testbed.alice.grant("CAN_REPLY_TO", "@bob")
    task = await testbed.bob.send("@alice", "Subject", task=True)
    await testbed.alice.move(task.message_id, "Rejected")
    await stores.ledger.run_write(alerts.add_notice, "history", "", "Text", stores.clock.get_time())
    await testbed.advance_time(30, stride=2)
    event_types = set()
    for wake in testbed.list_wakes("@bob"):
        digest = api.models.Digest.from_dict(json.loads(encode_digest(wake)))
        assert list_undeclared_keys(digest) == []
        event_types |= {type(event).__name__ for event in digest.payload.events}
    assert event_types == {
        f"{kind}Event" for kind in ("Mail", "Task", "Grant", "Stall", "Idle", "Alert")
    }
