"""Notes on moves, Task groups, and the listings that save a model requests."""

import pytest

from tests.support import only_sqlite
from wake_daemon import NotFound, Refused, Unauthorized
from wake_daemon.admin import backups, compaction
from wake_daemon.core.limits import MAX_BODY_LENGTH
from wake_daemon.store.graph import notes, tasks

NOTE = 'secret result: nul \0, emoji 🎉, quote ", \\N'


async def send_task(sender, to="@bob", **options):
    return (await sender.send(to, "Job", "Body", task=True, **options)).message_id


def list_notes(moves):
    return [(move.actor, move.new_state, move.note) for move in moves or ()]


async def test_note_is_shown_only_to_originator_and_assignee(testbed):
    task = await send_task(testbed.alice, "AGENT:*")
    await testbed.bob.grant("CAN_READ_INBOX_OF", "@carol")
    await testbed.bob.move(task, "Working", note=" \n")
    assert not (await testbed.bob.move(task, "Failed", expect="Submitted", note="no")).success
    await testbed.bob.move(task, "Completed", note=NOTE)
    for party in (testbed.alice, testbed.bob):
        assert list_notes((await party.get(task)).notes) == [("@bob", "Completed", NOTE)]
    assert (await testbed.carol.get(task)).notes is None
    for table in ("Nodes", "Edges", "GraphLog"):
        rows = await testbed.run_sql(f"SELECT * FROM {table}")
        assert "secret" not in repr([tuple(row) for row in rows])
    event_ids = [move.source_event_id for move in (await testbed.team.get_task(task)).moves]
    texts = await testbed.team.stores.graph.run_read(notes.load_note_texts, event_ids)
    assert texts == {event_ids[1]: NOTE}


async def test_moves_with_notes_survive_compaction_in_order(testbed):
    await testbed.subscribe_webhook("@bob")
    task = await send_task(testbed.alice)
    await testbed.bob.move(task, "Working")
    await testbed.bob.move(task, "InputRequired", note="Which?")
    await testbed.alice.move(task, "Working", note="That")
    await testbed.alice.send("@bob", "The cursor's row")
    await testbed.run_until_idle()
    testbed.clock.advance(86_400)
    await compaction.compact_log(testbed.team.stores)
    await testbed.bob.move(task, "Completed")
    details = await testbed.team.get_task(task.removeprefix("MESSAGE:")[:-1])
    assert (details.body, details.read_at) == ("Body", None)
    assert list_notes(details.moves) == [
        ("@bob", "InputRequired", "Which?"),
        ("@alice", "Working", "That"),
        ("@bob", "Completed", None),
    ]


async def test_retraction_deletes_only_senders_notes(testbed):
    task = await send_task(testbed.alice)
    await testbed.bob.move(task, "Working", note="Mine")
    await testbed.bob.move(task, "InputRequired")
    await testbed.alice.move(task, "Working", note=NOTE)
    await testbed.alice.retract(task)
    assert list_notes((await testbed.bob.get(task)).notes) == [("@bob", "Working", "Mine")]
    assert len(await testbed.run_sql("SELECT 1 FROM WakeNotes")) == 1


@only_sqlite
async def test_invalid_or_blocked_note_moves_nothing(testbed):
    task = await send_task(testbed.alice)
    for note in ("x" * (MAX_BODY_LENGTH + 1), "\ud800"):
        with pytest.raises(Refused, match="the note"):
            await testbed.bob.move(task, "Working", note=note)
    await testbed.alice.grant("BLOCKED_BY", "@bob")
    await testbed.bob.grant("BLOCKED_BY", "@alice")
    for actor, state in ((testbed.bob, "Working"), (testbed.alice, "Canceled")):
        with pytest.raises(Unauthorized, match="omit the note"):
            await actor.move(task, state, note="Hello")
    assert (await testbed.team.get_task(task)).moves == []
    assert (await testbed.bob.move(task, "Working")).success


@only_sqlite
async def test_get_task_refuses_plain_message_and_unknown_id(testbed):
    with pytest.raises(Refused, match="without a Task"):
        await testbed.team.get_task((await testbed.alice.send("@bob", "Hello")).message_id)
    with pytest.raises(NotFound):
        await testbed.team.get_task("unknown")


async def test_group_is_open_until_its_last_task_ends(testbed):
    async def is_open(originator, task_group):
        graph = testbed.team.stores.graph
        return await graph.run_read(tasks.has_open_task_in_group, originator, task_group)

    first = await send_task(testbed.alice, task_group=" 7 ")
    second = await testbed.alice.send("@carol", "two", task={"task_group": 7})
    assert (await testbed.bob.get(first)).task["taskGroup"] == "7"
    assert not await is_open("@bob", "7")
    assert not await is_open("@alice", "8")
    await testbed.bob.move(first, "Working")
    await testbed.bob.move(first, "Completed")
    assert await is_open("@alice", "7")
    await testbed.alice.retract(second.message_id)
    assert not await is_open("@alice", "7")


@only_sqlite
async def test_invalid_task_group_is_refused(testbed):
    for options, error in (
        ({"task_group": "a"}, "only to a Task"),
        ({"task": {"taskGroup": "b"}, "task_group": "a"}, "one group"),
        ({"task": {"taskGroup": ["a"]}}, "must be a name"),
        ({"task": True, "task_group": " "}, "must be a name"),
        ({"task": True, "task_group": "a\x1b"}, "control character"),
        ({"task": True, "task_group": "a" * 257}, "the limit is 256"),
    ):
        with pytest.raises(Refused, match=error):
            await testbed.alice.send("@bob", "Job", **options)


async def test_open_tasks_are_those_sent_assigned_or_claimable(testbed):
    async def send(sender, to):
        testbed.clock.advance(1)
        return await send_task(sender, to)

    expected_ids = [
        await send(testbed.alice, "@bob"),
        await send(testbed.bob, "@carol"),
        await send(testbed.alice, "AGENT:*"),
        await send(testbed.alice, "AGENT:*"),
    ][::-1]
    await testbed.bob.move(expected_ids[0], "Working")
    await testbed.carol.move(await send(testbed.alice, "AGENT:*"), "Working")
    await testbed.alice.move(await send(testbed.alice, "@bob"), "Canceled")
    await send(testbed.alice, "@carol")
    await testbed.team.add_agents("@dave")
    assert await testbed.team.mailbox("@dave").list_open_tasks() == []
    first = await testbed.bob.list_open_tasks(limit=3)
    second = await testbed.bob.list_open_tasks(limit=3, before=first.next_before)
    assert [mail.message_id for mail in first + second] == expected_ids
    assert first.more and not second.more


async def test_page_with_bodies_ends_at_size_limit(testbed):
    bodies = ["a" * 600_000, "b" * 600_000, "c"]
    for body in bodies:
        await testbed.alice.send("@bob", "Hello", body)
    first = await testbed.bob.inbox(include_bodies=True)
    second = await testbed.bob.inbox(include_bodies=True, before=first.next_before)
    assert (len(first), second.more) == (2, False)
    assert [mail.body for mail in first + second] == bodies[::-1]
    assert [mail.body for mail in await testbed.bob.inbox(status="unread")] == [None] * 3


@only_sqlite
async def test_for_model_is_kept_when_omitted_and_needs_webhook_or_command(testbed):
    async def list_stored_values():
        stored = await testbed.team.subscriptions("@bob").stored()
        return {each["harnessTargetMetadata"]["forModel"] for each in stored}

    for for_model, expected in ((True, True), (None, True), (False, False)):
        await testbed.team.subscribe("@bob", command="true", for_model=for_model)
        assert await list_stored_values() == {expected}
    with pytest.raises(Refused, match="only to a webhook or a command"):
        await testbed.team.subscribe("@bob", stdout=True, for_model=True)


@only_sqlite
async def test_backup_restores_notes(testbed, tmp_path):
    task = await send_task(testbed.alice)
    await testbed.bob.move(task, "Working", note="Before")
    await backups.create_backup(testbed.team.stores, str(tmp_path / "backup"))
    await testbed.bob.move(task, "Completed", note="After")
    await backups.restore_backup(testbed.team.stores, str(tmp_path / "backup"))
    assert list_notes((await testbed.alice.get(task)).notes) == [("@bob", "Working", "Before")]


@only_sqlite
async def test_schema_wipe_deletes_notes(testbed):
    await testbed.bob.move(await send_task(testbed.alice), "Working", note=NOTE)
    await testbed.run_sql("DELETE FROM Nodes WHERE id LIKE 'MESSAGE:%'")
    await testbed.run_sql("DROP TABLE SchemaVersion")
    await testbed.restart_daemon()
    assert not await testbed.run_sql("SELECT 1 FROM WakeNotes")
