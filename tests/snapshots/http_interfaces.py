"""The OpenAPI document, the metrics and the MCP server of a running daemon."""

import json
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.snapshots.shapes import ShapeRecorder


class HttpClient:
    def __init__(self, base_url, token):
        self.base_url = base_url
        self.headers = {
            "Authorization": f"Bearer {token}",
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }

    def send_request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.base_url + path, data, self.headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            if session_id := response.headers["Mcp-Session-Id"]:
                self.headers["Mcp-Session-Id"] = session_id
            return response.read().decode()

    def get_json(self, path):
        return json.loads(self.send_request(path))

    def call_rpc(self, method, **parameters):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
        return json.loads(self.send_request("/mcp", request))["result"]


def describe_openapi(client):
    document = client.get_json("/openapi.json")
    del document["info"]["version"]
    for schema in document["components"]["schemas"].values():
        schema.pop("description", None)  # a class's docstring
    return document


def describe_metrics(client):
    return {
        family.name: {
            "type": family.type,
            "samples": {sample.name: sorted(sample.labels) for sample in family.samples},
        }
        for family in text_string_to_metric_families(client.send_request("/metrics"))
        if not family.name.startswith("process_")  # the library's, and platform-dependent
    }


def describe_mcp(client, received_task_id):
    """`client` acts as @alice, who is the assignee of `received_task_id`."""
    server = client.call_rpc(
        "initialize",
        protocolVersion="2025-06-18",
        capabilities={},
        clientInfo={"name": "snapshots", "version": "1"},
    )
    del server["serverInfo"]["version"]
    client.send_request("/mcp", {"jsonrpc": "2.0", "method": "notifications/initialized"})
    tools = {tool["name"]: tool for tool in client.call_rpc("tools/list")["tools"]}
    recorder = ShapeRecorder()

    def call_tool(name, **arguments):
        result = client.call_rpc("tools/call", name=name, arguments=arguments)
        assert not result.get("isError"), f"{name} failed with {arguments}: {result}"
        label = f"{name} {arguments.get('action', '')}".strip()
        return recorder.record_value(label, result)["structuredContent"]

    def manage_subscription(action, **arguments):
        return call_tool("manage_wake_subscription", action=action, **arguments)

    subscription = {"trigger": "SENT_TO_ME", "harnessTarget": "mcp-notifications"}
    subscription_id = manage_subscription("subscribe", **subscription)["subscriptionId"]
    manage_subscription("subscribe", **subscription)
    manage_subscription("resync", subscriptionId=subscription_id)
    manage_subscription("update", subscriptionId=subscription_id, filters={"priority": "high"})
    manage_subscription("list")
    manage_subscription("unsubscribe", subscriptionId=subscription_id)
    sent = call_tool("add_message", to="@bob", subject="Long", body="x" * 50_000)
    call_tool("add_message", to="human:dana", subject="No inbox", body="")
    call_tool("get_message", messageId=sent["messageId"])
    call_tool("list_messages", box="outbox", includeBodies=True)
    call_tool("delete_message", messageId=sent["messageId"])
    call_tool("transition_task", taskId=received_task_id, newState="Working", note="Note")
    call_tool(
        "transition_task", taskId=received_task_id, newState="InputRequired", note="x" * 50_000
    )
    call_tool("get_message", messageId=received_task_id, noteNumber=2)
    call_tool("list_tasks")
    sent = call_tool("add_message", to="@alice", subject="Subject", body="Body", task=True)
    call_tool("assign_task", taskId=sent["messageId"], to="@bob", note="Note")
    call_tool("add_message", to="@alice", subject="Subject", body="Body", task=True)
    call_tool("renew_lease", taskId=call_tool("claim_task", lease="1h")["taskId"])
    call_tool("mark_read", messageIds=[received_task_id])
    for name in ("mark_read", "archive_message", "get_message"):
        call_tool(name, messageId=received_task_id)
    call_tool("list_messages", box="all", includeArchived=True)
    call_tool("list_messages", box="all", limit=1, offset=1)
    call_tool("grant_permission", to="@carol", scope="CAN_REPLY_TO")
    call_tool("list_permissions")
    call_tool("revoke_permission", to="@carol", scope="CAN_REPLY_TO")
    timer = call_tool("add_message", to="@me", subject="Timer", body="", delay="1h")
    call_tool("list_schedules")
    call_tool("cancel_schedule", scheduleId=timer["scheduleId"])
    call_tool("who_is_online")
    call_tool("who_is_online", verbose=True)
    results = recorder.get_shapes()
    uncalled_tools = tools.keys() - {label.split()[0] for label in results}
    assert not uncalled_tools, f"the scenario must call every tool, and omits {uncalled_tools}"
    return {"server": server, "tools": tools, "results": results}
