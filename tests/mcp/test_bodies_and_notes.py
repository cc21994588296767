"""Bodies, notes and open Tasks in bounded tool results."""

from tests.mcp.test_tools import connect_agents
from tests.support import only_sqlite
from wake_daemon.core.json_models import encode_json
from wake_daemon.mcp.results import MAX_CONTENT_CHARACTERS

pytestmark = only_sqlite


async def call_bounded(caller, tool, **arguments):
    result = await caller(tool, **arguments)
    assert len(encode_json(result)) <= MAX_CONTENT_CHARACTERS
    return result


async def read_remainder(caller, offset, **arguments):
    text = ""
    while offset is not None:
        page = await call_bounded(caller, "get_message", bodyOffset=offset, **arguments)
        text, offset = text + page["body"], page.get("nextBodyOffset")
    return text


async def test_long_body_and_notes_can_be_read_in_full(testbed):
    body, long_note = "b" * 50_000, '"é\n' * 20_000
    async with connect_agents(testbed, "@alice", "@bob") as (alice, bob):
        sent = await alice(
            "add_message", to="@bob", subject="Job", body=body, task=True, taskGroup="g"
        )
        task = sent["messageId"]
        (listed,) = (await bob("list_tasks"))["messages"]
        assert (listed["messageId"], listed["task"]["taskGroup"]) == (task, "g")
        await bob("transition_task", taskId=task, newState="Working", note="Started")
        result = await call_bounded(alice, "get_message", messageId=task)
        assert [move["note"] for move in result["notes"]] == ["Started"]
        await bob("transition_task", taskId=task, newState="InputRequired", note="q" * 1_000)
        await alice("transition_task", taskId=task, newState="Working")
        await bob("transition_task", taskId=task, newState="Completed", note=long_note)
        assert (await bob("list_tasks"))["messages"] == []

        result = await call_bounded(alice, "get_message", messageId=task)
        assert (
            result["body"] + await read_remainder(alice, result["nextBodyOffset"], messageId=task)
            == body
        )
        start = result["notes"][-1]["note"]
        assert f"noteNumber 3 and bodyOffset {len(start)}." in result["notes"][-1]["truncated"]
        assert (
            start + await read_remainder(alice, len(start), messageId=task, noteNumber=3)
            == long_note
        )
        assert await read_remainder(alice, 0, messageId=task, noteNumber=1) == "Started"
        assert "noteNumber" in await alice.get_error("get_message", messageId=task, noteNumber=4)


async def test_oldest_notes_are_omitted_with_a_hint(testbed):
    task = (await testbed.alice.send("@bob", "Job", task=True)).message_id
    await testbed.bob.move(task, "Working", note="a" * 30_000)
    await testbed.bob.move(task, "Completed", note="b" * 38_000)
    async with connect_agents(testbed, "@alice") as (alice,):
        result = await call_bounded(alice, "get_message", messageId=task)
    assert [move["note"] for move in result["notes"]] == ["b" * 38_000]
    assert "noteNumber 1 to 1" in result["omittedNotes"]


async def test_listing_truncates_long_bodies_and_continues(testbed):
    for body in [*["x" * 15_000] * 4, "short"]:
        await testbed.alice.send("@bob", "Hello", body)
    async with connect_agents(testbed, "@bob") as (bob,):
        first = await call_bounded(bob, "list_messages", includeBodies=True)
        second = await bob("list_messages", includeBodies=True, before=first["nextBefore"])
        short, *truncated = first["messages"] + second["messages"]
        assert (short["body"], "note" in short, len(truncated)) == ("short", False, 4)
        mail = truncated[0]
        remainder = await read_remainder(bob, mail["nextBodyOffset"], messageId=mail["messageId"])
        assert mail["body"] + remainder == "x" * 15_000 and "get_message" in mail["note"]
