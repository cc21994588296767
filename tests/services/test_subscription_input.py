"""Subscribing keeps omitted options, redacts URLs, enforces budgets and parses command lines."""

import json
import sys

import pytest

from tests.http.conftest import ALLOWED_WEBHOOK_URL, run_http_server
from tests.mcp.clients import connect_http, run_mcp_server
from tests.support import only_sqlite, wait_until
from wake_daemon import NotFound, Refused

WEBHOOK = {"adapter": "webhook", "url": f"{ALLOWED_WEBHOOK_URL}/TOKEN"}
NO_WINDOW = {"coalesceWindow": 0}


async def list_metadata(testbed):
    subscriptions = await testbed.team.subscriptions("@bob").stored()
    return [subscription["harnessTargetMetadata"] for subscription in subscriptions]


async def count_wakes_after_sends(testbed, send_count):
    for index in range(send_count):
        await testbed.alice.send("@bob", str(index))
        await testbed.advance_time(10)
    return len(testbed.list_wakes("@bob"))


@only_sqlite
async def test_resubscribe_keeps_omitted_options(testbed):
    await testbed.team.subscribe("@bob", command="cat", text=True, window=0)
    await testbed.team.subscribe("@bob", command="cat", filters={"priority": "high"})
    assert {
        (metadata["text"], metadata["coalesceWindow"]) for metadata in await list_metadata(testbed)
    } == {(True, 0)}
    await testbed.team.subscribe("@bob", command="cat", text=False, window="default")
    assert {
        (metadata["text"], metadata["coalesceWindow"]) for metadata in await list_metadata(testbed)
    } == {(False, None)}


@only_sqlite
async def test_webhook_path_is_redacted_and_survives_write_back(testbed):
    async with run_http_server(testbed) as http_client:
        await http_client(
            "@bob", "POST /v1/subscriptions", metadata=WEBHOOK, triggers=["SENT_TO_ME"]
        )
        (listed,) = (await http_client("@bob", "GET /v1/subscriptions"))["subscriptions"]
        metadata = listed["harnessTargetMetadata"] | {"coalesceWindow": "2s"}
        updated = await http_client(
            "@bob", f"PATCH /v1/subscriptions/{listed['id']}", metadata=metadata
        )
        async with run_mcp_server(testbed.team.stores) as url, connect_http(url, "@bob") as client:
            assert "TOKEN" not in json.dumps(
                [listed, updated, await client.manage_subscription("list")]
            )
        with pytest.raises(Refused, match="redacted"):
            await testbed.subscribe_webhook("@bob", webhook=metadata["url"])
        assert await count_wakes_after_sends(testbed, 1) == 1
    assert testbed.list_wakes("@bob")[0].destination.address == WEBHOOK["url"]


@only_sqlite
@pytest.mark.parametrize("method", ["add", "repeat", "patch", "move_exempt_subscription"])
async def test_agent_token_cannot_exempt_route_from_budget(testbed, method):
    async with run_http_server(testbed, agent_budget=3) as http_client:
        if method == "move_exempt_subscription":
            options, change = {"webhook": f"{ALLOWED_WEBHOOK_URL}/machine", "window": 0}, WEBHOOK
        else:
            options, change = {"webhook": WEBHOOK["url"]}, NO_WINDOW
        if method != "add":
            ids = await testbed.subscribe_webhook("@bob", triggers=["SENT_TO_ME"], **options)
        if method in ("add", "repeat"):
            await http_client("@bob", "POST /v1/subscriptions", metadata=WEBHOOK | NO_WINDOW)
        else:
            await http_client(
                "@bob", f"PATCH /v1/subscriptions/{ids['SENT_TO_ME']}", metadata=change
            )
        assert await count_wakes_after_sends(testbed, 5) == 3


@only_sqlite
async def test_agent_token_keeps_exemption_set_by_operator(testbed):
    async with run_http_server(testbed, agent_budget=3) as http_client:
        await testbed.subscribe_webhook("@bob", webhook=WEBHOOK["url"], window=0)
        await http_client("@bob", "POST /v1/subscriptions", metadata=WEBHOOK | NO_WINDOW)
        assert await count_wakes_after_sends(testbed, 5) == 5


async def test_subscription_is_selected_by_id_prefix(testbed):
    first_id, second_id, third_id, _ = (await testbed.subscribe_webhook("@bob")).values()
    assert (await testbed.team.resync(first_id[9:-4].upper())).subscription_id == first_id
    assert await testbed.team.unsubscribe(first_id[9:-4], second_id[:-4]) == [first_id, second_id]
    with pytest.raises(NotFound):
        await testbed.team.subscriptions("@alice").remove(third_id[:-4])
    await testbed.team.subscriptions("@bob").remove(third_id[:-4])
    with pytest.raises(NotFound):
        await testbed.team.unsubscribe("WAKE_SUB:")
    assert len(await testbed.team.unsubscribe("bob")) == 1


@only_sqlite
@pytest.mark.parametrize("form", ["bare", "prefix", "stored_bare"])
async def test_reply_filter_matches_id_without_type_prefix(testbed, form):
    parent_id = (await testbed.bob.send("@alice", "question")).message_id
    bare_id = parent_id.removeprefix("MESSAGE:")
    value = bare_id[:-4] if form == "prefix" else bare_id
    ids = await testbed.subscribe_webhook("@bob", filters={"inReplyToFilter": [value]})
    if form == "stored_bare":
        statement = "UPDATE Nodes SET data = replace(data, ?, ?) WHERE id = ?"
        await testbed.run_sql(statement, parent_id, bare_id, ids["SENT_TO_ME"])
    await testbed.alice.send("@bob", "unrelated")
    reply = await testbed.alice.send("@bob", "answer", reply_to=parent_id)
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [reply.message_id]


@only_sqlite
async def test_unsupported_shell_syntax_is_refused(testbed, tmp_path):
    (tmp_path / "a.txt").touch()
    for arguments in (
        *("a|cat", "a >log", "a 2>&1", "a &", "a; cat", "$(date)", "`date`", "$USER", "${USER}"),
        *("a # comment", "a\ncat b", f"{tmp_path}/*.txt"),
    ):
        with pytest.raises(Refused, match="sh -c"):
            await testbed.team.subscribe("@bob", command=f"cat {arguments}")


@pytest.mark.slow
def test_command_receives_expanded_home_and_literal_quoted_text(program, home):
    output = home / "argv.json"
    script = "import json, sys; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))"
    (home / "record_argv.py").write_text(script)
    arguments = r"""$HOME/argv.json "${HOME}/a b" '|' ";" '~' '$HOME' \> a~b a#b AGENT:* ''"""
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--exec", f"{sys.executable} ~/record_argv.py {arguments}")
    program.start_daemon()
    program("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")
    expected = [f"{home}/a b", "|", ";", "~", "$HOME", ">", "a~b", "a#b", "AGENT:*", ""]
    assert json.loads(wait_until(lambda: output.exists() and output.read_text())) == expected
