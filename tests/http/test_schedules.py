"""Timers and the Idempotency-Key header."""

from tests.support import only_sqlite


@only_sqlite
async def test_idempotency_key_header_and_schedule_endpoints(http_client):
    async def post_message(key, subject):
        async with await http_client.send_request(
            "@alice",
            "POST /v1/messages",
            headers={"Idempotency-Key": key},
            json={"to": "@bob", "subject": subject},
        ) as response:
            return response.status, await response.json()

    first = await post_message("run-1", "Built")
    assert first[0] == 200 and await post_message('"run-1"', "Built") == first
    assert (await post_message("run-1", "Failed"))[0] == 422
    assert (await post_message("", "Built"))[0] == 400

    timer = await http_client("@alice", "POST /v1/schedules", to="@bob", subject="Hi", delay="1h")
    assert await http_client("@alice", "GET /v1/schedules") == {"schedules": [timer]}
    assert await http_client("@bob", "GET /v1/schedules") == {"schedules": []}
    assert (await http_client("operator", "GET /v1/status"))["schedules"] == [timer]
    await http_client("@bob", f"DELETE /v1/schedules/{timer['scheduleId']}", 404)
    await http_client("@alice", f"DELETE /v1/schedules/{timer['scheduleId']}")
