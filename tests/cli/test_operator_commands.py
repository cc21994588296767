"""The operator's commands apply their input or refuse it, and list every row."""

import asyncio
import json
import subprocess

import pytest

from tests.http.conftest import run_http_server
from tests.support import only_sqlite
from tests.support.program import COMMAND
from tests.support.testbed import RETRY
from wake_daemon import NotFound, Refused

SEND = ("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")


def test_repeated_flag_is_refused(program):
    error = program.expect_refusal(*SEND, "--to", "@carol")
    assert all(text in error for text in ("--to", "@bob", "@carol"))


@pytest.mark.slow
def test_repeated_flag_is_detected_in_subcommands_and_across_levels(program):
    program("agent", "add", "@alice", "@bob")
    assert "--for" in program.expect_refusal(
        "agent", "report", "@bob", "busy", "--for=1", "--for", "2"
    )
    assert "--db" in program.expect_refusal(
        "--db", "one.sqlite", "agent", "list", "--db", "two.sqlite"
    )
    filters = ("--filter", "priority=high", "--filter", "priority=low")
    assert "priority" in program.expect_refusal("subscribe", "@bob", "--stdout", *filters)
    program(*SEND, "--to", "@bob", "--tag", "a", "--tag", "b", "--body", "--to")


@pytest.mark.slow
def test_flags_accept_durations(program):
    program("agent", "add", "@bob")
    program("agent", "report", "@bob", "busy", "--for", "10m")
    program("subscribe", "@bob", "--stdout", "--window", "2m")
    subscription = program("agent", "show", "@bob")["subscriptions"][0]
    assert subscription["harnessTargetMetadata"]["coalesceWindow"] == 120
    assert "no daemon" in program.expect_refusal("doctor", "--wake", "@bob", "--wait", "1m")
    assert "--for" in program.expect_refusal("agent", "report", "@bob", "busy", "--for", "1 2m")


@pytest.mark.slow
def test_unencodable_output_is_escaped(program):
    program("agent", "add", "@alice", "@bob")
    message_id = program(*SEND[:-1], "\u201cquoted\u201d")["messageId"]
    environment = program.build_environment(**{"as": "@bob"}) | {"PYTHONIOENCODING": "iso-8859-1"}
    for arguments in (["inbox"], ["why", message_id], ["read", message_id]):
        result = subprocess.run([COMMAND, *arguments], env=environment, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
        assert b"quoted" in result.stdout


@pytest.mark.slow
def test_doctor_reports_unknown_agents_in_settings(program):
    program("agent", "add", "@alice")
    settings = {"alert_agent": "@alcie", "coordinator": "AGENT:*", "team": "@alice,@dave"}
    findings = json.loads(program.run_command("doctor", "--json", **settings).stdout)["findings"]
    texts = [finding["text"] for finding in findings]
    for setting, name in (settings | {"team": "@dave"}).items():
        assert any(setting in text and name in text for text in texts), texts


@pytest.mark.slow
def test_team_resume_lists_agents_that_stay_paused(program):
    program("agent", "add", "@alice", "@bob")
    program("pause", "@bob")
    assert program.run_command("pause", "AGENT:*").stdout == "Paused everyone\n"
    assert "@bob" in program.run_command("resume").stdout
    assert program("resume")["pausedAgents"] == ["@bob"]


@only_sqlite
async def test_broadcast_address_pauses_and_resumes_team(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.team.pause("AGENT:*")
    sent = await testbed.alice.send("@bob", "hi")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == []
    await testbed.team.resume("AGENT:*")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]


@only_sqlite
async def test_node_that_is_not_an_agent_is_refused(testbed):
    message_id = (await testbed.alice.send("AGENT:*", "hi")).message_id
    for name in ("AGENT:*", message_id):
        with pytest.raises(Refused, match="@alice"):
            await testbed.team.report(name, "busy")
        with pytest.raises(Refused, match="@alice"):
            await testbed.subscribe_webhook(name)
        with pytest.raises(Refused, match="@alice"):
            await testbed.subscribe_webhook("@bob", filters={"senderFilter": [name]})
        with pytest.raises(Refused, match="@alice"):
            await testbed.team.idle([name])
    for operation in (testbed.team.pause, testbed.team.resume):
        with pytest.raises(Refused, match="@alice"):
            await operation(message_id)


@only_sqlite
async def test_family_for_existing_agent_is_not_ignored(testbed):
    assert await testbed.team.add_agents("@dave", family="claude") == ["@dave"]
    assert await testbed.team.add_agents("@dave", family="claude") == []
    with pytest.raises(Refused, match="family"):
        await testbed.team.add_agents("@dave", family="gemini")


async def create_dead_wakes(testbed, send_count, route_count=1):
    await testbed.restart_daemon(retry_for=0)
    testbed.transport.response = RETRY
    for index in range(route_count):
        url = f"http://127.0.0.1:9/{index}"
        await testbed.subscribe_webhook("@bob", webhook=url, triggers=["SENT_TO_ME"], window=0)
    for index in range(send_count):
        await testbed.alice.send("@bob", str(index))
        await testbed.advance_time(1)
    return [wake.event_id for wake in await testbed.team.dead()]


async def test_dead_wake_is_selected_by_unambiguous_prefix_in_any_case(testbed):
    first_id, second_id = await create_dead_wakes(testbed, 2)
    with pytest.raises(Refused, match="ambiguous"):
        await testbed.team.dismiss([first_id[:2]])
    assert await testbed.team.dismiss([first_id[:-1].lower()]) == [first_id]
    with pytest.raises(NotFound):
        await testbed.team.dismiss([""])
    with pytest.raises(Refused, match="list"):
        await testbed.team.dismiss(second_id[:1])
    assert await testbed.team.retry([f" {second_id.lower()} "]) == [second_id]


async def test_nul_in_id_is_a_client_error(testbed):
    async with run_http_server(testbed) as http_client:
        for caller, request in (
            ("operator", "POST /v1/dead/%00/retry"),
            ("operator", "POST /v1/dead/%00/dismiss"),
            ("operator", "POST /v1/pause?agent=%00"),
            ("@bob", "DELETE /v1/subscriptions/%00"),
            ("@bob", "GET /v1/subscriptions/%00/resync"),
        ):
            assert await http_client.get_status(caller, request) in (400, 404), request


@pytest.mark.slow
@only_sqlite
async def test_listings_include_rows_beyond_first_thousand(testbed):
    assert len(await create_dead_wakes(testbed, send_count=11, route_count=91)) == 1001
    await asyncio.gather(*(testbed.alice.send("@carol", "job", task=True) for _ in range(1001)))
    assert len(await testbed.team.open_tasks()) == 1001
