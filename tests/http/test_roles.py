"""Roles over HTTP: their members, and a member that follows the event stream and claims."""

from tests.http.conftest import read_next_event
from tests.support import only_sqlite


@only_sqlite
async def test_stream_announces_offer_again_after_lease_expires(http_client, testbed):
    await testbed.team.add_agents("@bob", role="worker")
    assert await http_client("@bob", "POST /v1/tasks/claim") == {"taskId": None}
    async with await http_client.send_request("@bob", "GET /v1/events") as response:
        task_id = (await testbed.alice.send("role:worker", "Job", task=True)).message_id
        await testbed.run_until_idle()
        assert (await read_next_event(response)).data["sourceEventId"] == task_id
        claimed = await http_client("@bob", "POST /v1/tasks/claim", lease="1m")
        assert (claimed["taskId"], claimed["message"]["subject"]) == (task_id, "Job")
        await http_client("@bob", f"POST /v1/tasks/{task_id}/renew")
        await testbed.advance_time(60)
        requeue, offer = [(await read_next_event(response)).data for _ in range(2)]
    assert requeue["payload"]["newState"] == "Submitted"
    assert offer["sourceEventId"] == f"{task_id}:offer:2"
    await http_client("@bob", f"POST /v1/tasks/{task_id}/renew", 403)


@only_sqlite
async def test_console_token_adds_and_removes_role_members(http_client):
    arguments = {"agents": ["@bob", "@dave"], "role": "worker"}
    await http_client("operator", "POST /v1/agents", 403, **arguments)
    assert await http_client("console", "POST /v1/agents", **arguments) == {"added": ["@dave"]}
    await http_client("console", "POST /v1/agents", 400, agents=[], role="worker")
    await http_client("console", "DELETE /v1/roles/worker/members/@bob")
    await http_client("console", "DELETE /v1/roles/role:worker/members/@bob", 404)
    (role,) = (await http_client("operator", "GET /v1/roles"))["roles"]
    assert (role["id"], role["members"]) == ("role:worker", ["@dave"])
