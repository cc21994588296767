from tests.support import only_sqlite
from wake_daemon.services import tokens


async def redeem_link(http_client, person):
    """Return the headers of the token that a new link for `person` is exchanged for."""
    link = await tokens.issue_token(http_client.testbed.team.stores, tokens.LINK, person)
    headers = {"Authorization": f"Bearer {link.token}"}
    async with await http_client.send_request(None, "POST /v1/session", headers) as response:
        return {"Authorization": f"Bearer {(await response.json())['token']}"}


@only_sqlite
async def test_only_link_with_person_grants_access_to_mail(http_client):
    headers = await redeem_link(http_client, "dana")
    async with await http_client.send_request(None, "GET /v1/session", headers) as response:
        session = await response.json()
    assert (session["role"], session["agent"]) == ("console", "@dana")
    assert await http_client.get_status(None, "GET /v1/log", headers=headers) == 200
    assert await http_client.get_status(None, "GET /v1/status", headers=headers) == 200

    headers = await redeem_link(http_client, None)
    assert await http_client.get_status(None, "GET /v1/status", headers=headers) == 200
    assert await http_client.get_status(None, "GET /v1/log", headers=headers) == 403
    for caller in ("operator", "browser", "metrics", "@bob"):
        for request_line in ("GET /v1/log", "GET /v1/tasks/x"):
            assert await http_client.get_status(caller, request_line) == 403


async def test_console_reads_bodies_and_notes_without_marking(http_client, testbed):
    task_id = (await testbed.alice.send("@bob", "Fix it", "In parse_url", task=True)).message_id
    testbed.clock.advance(1)
    await testbed.bob.move(task_id, "Working", note="Looking")
    sent, moved = (await http_client("console", "GET /v1/log"))["entries"]
    assert (sent["kind"], sent["message"]["body"]) == ("task", "In parse_url")
    assert (moved["kind"], moved["move"]["note"]) == ("move", "Looking")
    found = await http_client("console", "GET /v1/log?search=PARSE_URL&agent=bob&kind=task")
    assert found == {"entries": [sent], "more": False, "nextBefore": None, "nextAfter": moved["id"]}
    assert (await http_client("console", f"GET /v1/log?after={task_id}"))["entries"] == [moved]
    task = await http_client("console", f"GET /v1/tasks/{task_id}")
    assert (task["body"], task["moves"], task["readAt"]) == ("In parse_url", [moved["move"]], None)
    await http_client("console", "GET /v1/log?limit=0", 400)
    await http_client("console", "GET /v1/log?conversation=ffff", 404)
