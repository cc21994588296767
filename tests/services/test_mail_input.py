"""Names, ids, tags, paging and retraction, through the Python API."""

import asyncio
import json

import pytest
from msgspec.structs import replace

import wake_daemon
from tests.http.conftest import run_http_server
from tests.support import only_sqlite
from wake_daemon import NotFound, Refused


async def replace_properties(testbed, node_id, **properties):
    """Rewrite a node as an earlier version stored it. None removes a property."""
    ((data,),) = await testbed.run_sql("SELECT data FROM Nodes WHERE id = ?", node_id)
    node = json.loads(data)
    merged = node["properties"] | properties
    node["properties"] = {key: value for key, value in merged.items() if value is not None}
    await testbed.run_sql("UPDATE Nodes SET data = ? WHERE id = ?", json.dumps(node), node_id)


async def list_subjects(mailbox, **options):
    return [mail.subject for mail in await mailbox.inbox(**options)]


@only_sqlite
async def test_add_agents_refuses_name_that_differs_only_in_case(testbed):
    with pytest.raises(Refused, match="@bob"):
        await testbed.team.add_agents("@Bob")
    with pytest.raises(Refused, match="@dave"):
        await testbed.team.add_agents("@dave", "@Dave")
    await testbed.run_sql(
        "INSERT INTO Nodes (id, data) SELECT '@Bob', replace(data, 'bob', 'Bob') FROM Nodes"
        " WHERE id = '@bob'"
    )
    assert await testbed.team.add_agents("@Bob", "@bob", "@erin") == ["@erin"]
    await testbed.alice.send("@Bob", "Hello")
    assert await list_subjects(testbed.team.mailbox("@Bob")) == ["Hello"]
    assert await list_subjects(testbed.bob) == []


@only_sqlite
async def test_choices_ignore_letter_case(testbed):
    sent = await testbed.alice.send("agent:*", "Fix", priority="High", task=True)
    assert sent.priority == "high"
    await testbed.bob.move(sent.message_id, "WORKING", expect="submitted")
    assert (await testbed.bob.move(sent.message_id, "input-required")).task[
        "state"
    ] == "InputRequired"
    await testbed.bob.grant("can_read_inbox_of", "@alice")
    assert await list_subjects(testbed.alice, of="@bob", box="Inbox", status="UNREAD") == ["Fix"]
    with pytest.raises(Refused, match="allowed to wake"):
        await testbed.alice.send("@bob", "Fix", priority="HIGH", quiet=True)


async def test_id_prefix_is_accepted_wherever_an_id_is(testbed):
    message_id = (await testbed.alice.send("@bob", "Fix", task=True)).message_id
    prefix = message_id.removeprefix("MESSAGE:")[:13]
    assert (await testbed.bob.get(prefix[:8])).message_id == message_id
    assert (await testbed.bob.mark_read(f"message:{prefix.upper()}")).message_id == message_id
    assert (await testbed.bob.move(prefix, "Working")).success
    reply = await testbed.bob.send("@alice", "Started", reply_to=prefix)
    assert (await testbed.alice.get(reply.message_id)).in_reply_to == message_id
    assert (await testbed.bob.archive(prefix)).message_id == message_id
    assert (await testbed.alice.retract(prefix)).message_id == message_id


@only_sqlite
async def test_ambiguous_id_prefix_names_only_readable_messages(testbed):
    ids = [(await testbed.alice.send(to, "Hello")).message_id for to in ("@bob", "@bob", "@carol")]
    renamed_ids = [f"MESSAGE:7cfa0052-{index}" for index in range(3)]
    for old_id, new_id in zip(ids, renamed_ids, strict=True):
        await testbed.run_sql(
            "INSERT INTO Nodes (id, data) SELECT ?, data FROM Nodes WHERE id = ?", new_id, old_id
        )
    with pytest.raises(Refused, match="ambiguous") as error:
        await testbed.bob.get("7cfa0052")
    assert [each in str(error.value) for each in renamed_ids] == [True, True, False]
    assert (await testbed.carol.get("7cfa0052")).message_id == renamed_ids[2]
    with pytest.raises(NotFound):
        await testbed.carol.get("MESSAGE:")


async def test_why_accepts_prefixes_and_hides_retracted_subject(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    message_id = (await testbed.alice.send("@bob", "Secret", task=True)).message_id
    await testbed.run_until_idle()
    event_id = testbed.list_wakes("@bob")[0].id
    await testbed.alice.retract(message_id)
    ((source_id, _),) = await testbed.list_task_moves()
    async with run_http_server(testbed) as http_client:
        for full_id in (message_id, event_id, source_id):
            prefix = full_id.removeprefix("MESSAGE:")[:17].lower()
            trace = await http_client("operator", f"GET /v1/why/{prefix}")
            assert trace["id"] == full_id and "Secret" not in json.dumps(trace)


@only_sqlite
async def test_reply_inherits_thread(testbed):
    first = await testbed.alice.send("@bob", "1", thread="release-7")
    second = await testbed.bob.send("@alice", "2", reply_to=first.message_id)
    await testbed.alice.send("@bob", "3", reply_to=second.message_id)
    await testbed.alice.send("@bob", "4", reply_to=second.message_id, thread="other")
    assert await list_subjects(testbed.alice, thread="release-7", box="all") == ["3", "2", "1"]


async def test_broadcast_without_recipient_is_refused(tmp_path):
    async with wake_daemon.connect(db=tmp_path / "g.sqlite", state_dir=tmp_path / "s") as team:
        await team.add_agents("@alice")
        with pytest.raises(Refused, match="no recipient"):
            await team.mailbox("@alice").send("AGENT:*", "Hello")
        assert await team.mailbox("@alice").inbox(box="outbox") == []


async def test_paging_by_id_skips_nothing_while_mail_is_read(testbed):
    for index in range(12):
        await testbed.alice.send("AGENT:*" if index < 3 else "@bob", str(index))
    subjects, before = [], None
    for _ in range(12):
        page = await testbed.bob.inbox(status="unread", limit=1, before=before)
        subjects.append(page[0].subject)
        await testbed.bob.mark_read(page[0].message_id)
        before = page.next_before
    assert not page.more and sorted(map(int, subjects)) == list(range(12))


@only_sqlite
async def test_open_tasks_is_not_truncated(testbed):
    await asyncio.gather(*(testbed.alice.send("@bob", "Fix", task=True) for _ in range(1_010)))
    assert len(await testbed.team.open_tasks()) == 1_010
    assert (await testbed.bob.inbox()).more


@only_sqlite
async def test_lost_broadcast_claim_with_expect_returns_failure(testbed):
    task_id = (await testbed.alice.send("AGENT:*", "Fix", task=True)).message_id
    claims = [
        each.move(task_id, "Working", expect="Submitted") for each in (testbed.bob, testbed.carol)
    ]
    assert sorted(moved.success for moved in await asyncio.gather(*claims)) == [False, True]
    canceled_id = (await testbed.alice.send("AGENT:*", "Fix", task=True)).message_id
    await testbed.alice.move(canceled_id, "Canceled")
    assert not (await testbed.bob.move(canceled_id, "Working", expect="Submitted")).success


@only_sqlite
@pytest.mark.parametrize("moves", [[], ["Working"], ["Working", "Completed"]])
async def test_retract_cancels_only_an_open_task_and_removes_its_fields(testbed, moves):
    task = {"state": "Submitted", "input": "Secret"}
    task_id = (await testbed.alice.send("@bob", "Fix", task=task)).message_id
    for state in moves:
        await testbed.bob.move(task_id, state)
    for _ in range(2):
        await testbed.alice.retract(task_id)
    expected = moves if "Completed" in moves else [*moves, "Canceled"]
    assert [row["newState"] for _, row in await testbed.list_task_moves()] == expected
    assert (await testbed.bob.get(task_id)).task == {"state": expected[-1], "assignee": "@bob"}
    assert await testbed.team.open_tasks() == []
    assert await testbed.run_sql("SELECT id FROM Nodes WHERE data LIKE '%Secret%'") == []


async def test_task_retracted_by_earlier_version_is_closed(testbed):
    task = {"state": "Submitted", "input": "Secret"}
    task_id = (await testbed.alice.send("@bob", "Fix", task=task)).message_id
    await replace_properties(testbed, task_id, retracted=True)
    assert await testbed.team.open_tasks() == []
    assert (await testbed.bob.get(task_id)).task == {"state": "Canceled", "assignee": "@bob"}
    with pytest.raises(Refused, match="retracted"):
        await testbed.bob.move(task_id, "Working")
    moved = await testbed.bob.move(task_id, "Working", expect="Submitted")
    assert not moved.success and "input" not in moved.task


@only_sqlite
async def test_tag_filter_distinguishes_tags_unless_stored_by_earlier_version(testbed):
    await testbed.subscribe_webhook("@bob", window=0, filters={"taggedConcepts": ["C++", "发布v2"]})
    await testbed.subscribe_webhook("@alice", window=0, filters={"taggedConcepts": ["C"]})
    old_ids = await testbed.subscribe_webhook(
        "@carol", window=0, filters={"taggedConcepts": ["c", "v2"]}
    )
    await replace_properties(testbed, old_ids["SENT_TO_ME"], tagFormat=None)
    await testbed.team.add_agents("@dave")
    ids = {}
    for tag in ("C#", "回滚v2", "c++", "发布v2", "c"):
        ids[tag] = (await testbed.team.mailbox("@dave").send("AGENT:*", tag, tags=[tag])).message_id
    await testbed.advance_time(10)
    assert testbed.list_delivered_ids("@bob") == [ids["c++"], ids["发布v2"]]
    assert testbed.list_delivered_ids("@alice") == [ids["c"]]
    assert testbed.list_delivered_ids("@carol") == list(ids.values())


async def test_listing_by_tag_distinguishes_tags_and_finds_earlier_mail(testbed):
    old_id = (await testbed.alice.send("@bob", "old", tags=["c"])).message_id
    await replace_properties(testbed, old_id, tagFormat=None)
    for tag in ("C++", "C#", "C", "設計", *["other"] * 9):
        await testbed.alice.send("@bob", tag, tags=[tag])
        testbed.clock.advance(1)
    for tag in ("C++", "C#", "C"):
        assert await list_subjects(testbed.bob, tags=[tag]) == [tag, "old"]
        assert await list_subjects(testbed.bob, tags=[tag], limit=1, offset=1) == ["old"]
    assert await list_subjects(testbed.bob, tags=["設計"], limit=1) == ["設計"]


@only_sqlite
async def test_tags_on_neo_graph_have_neo_format(testbed, tmp_path):
    testbed.team.stores.settings = replace(testbed.team.stores.settings, neo=str(tmp_path))
    sent = await testbed.alice.send("@bob", "Hello", tags=["C++", "发布v2"])
    assert (await testbed.bob.get(sent.message_id)).tagged_concepts == ["c", "v2"]
    assert (await testbed.alice.send("role:reviewer", "Hello")).warning


@only_sqlite
async def test_tag_limit_applies_to_stored_form(testbed):
    with pytest.raises(Refused, match="stored form"):
        await testbed.alice.send("@bob", "Hello", tags=["㎯&" * 127])
