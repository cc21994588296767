"""What the operator reads. No daemon runs unless a test starts one."""

import asyncio
import random
from contextlib import aclosing

import pytest

import wake_daemon
from tests.support import only_sqlite
from wake_daemon import NotFound, Refused
from wake_daemon.core.mail import RETRACTED_TEXT
from wake_daemon.services import mail_log
from wake_daemon.store.mail_index import postings


async def send_message(testbed, sender, to, subject, body="", **options):
    testbed.clock.advance(1)
    return (await testbed.team.mailbox(sender).send(to, subject, body, **options)).message_id


async def move_task(testbed, actor, task_id, state, note=""):
    testbed.clock.advance(1)
    await testbed.team.mailbox(actor).move(task_id, state, note=note)


def describe_entry(entry):
    return entry.move.note or entry.move.new_state if entry.move else entry.message.subject


async def read_texts(testbed, agent=None, **options):
    """Return each entry's subject, or for a move its note or else its state."""
    return list(map(describe_entry, (await testbed.team.read_log(agent, **options)).entries))


async def test_log_interleaves_messages_and_moves_and_changes_nothing(testbed):
    task_id = await send_message(testbed, "@alice", "@bob", "Fix it", "Body", task=True)
    await move_task(testbed, "@bob", task_id, "Working")
    await send_message(testbed, "@carol", "@alice", "Quiet", quiet=True)
    await move_task(testbed, "@bob", task_id, "InputRequired", "Which one?")
    await send_message(testbed, "@carol", "AGENT:*", "Everyone")
    log_rows = await testbed.run_sql("SELECT * FROM GraphLog")

    assert await read_texts(testbed) == ["Fix it", "Working", "Quiet", "Which one?", "Everyone"]
    assert await read_texts(testbed, "bob") == ["Fix it", "Working", "Which one?", "Everyone"]
    assert await read_texts(testbed, "@alice", peer="@carol") == ["Quiet", "Everyone"]
    assert await read_texts(testbed, "@alice", peer="@bob") == ["Fix it", "Working", "Which one?"]
    assert await read_texts(testbed, kind="task") == ["Fix it"]
    assert await read_texts(testbed, kind="move") == ["Working", "Which one?"]
    assert await testbed.run_sql("SELECT * FROM GraphLog") == log_rows
    await testbed.team.add_agents("@dave")
    assert await read_texts(testbed, "@dave") == []


async def test_role_mail_is_in_log_of_its_members_and_claimant(testbed):
    await testbed.team.add_agents("@bob", "@carol", role="reviewers")
    await send_message(testbed, "@alice", "role:reviewers", "Notice")
    await send_message(testbed, "@alice", "role:reviewers", "Review", task=True)
    assert await read_texts(testbed, "@bob") == ["Notice"]
    await testbed.bob.claim_task()
    await testbed.team.remove_agent("@carol")
    assert await read_texts(testbed, "@bob") == ["Notice", "Review", "Working"]
    assert await read_texts(testbed, "@carol") == ["Notice"]
    assert await read_texts(testbed, "@carol", search="absent") == []


async def test_search_finds_subjects_bodies_notes_agents_and_id_prefixes(testbed):
    task_id = await send_message(testbed, "@alice", "@bob", "Größe", "a\0b parse_url", task=True)
    await move_task(testbed, "@bob", task_id, "Working", "数据库迁移 100%")
    await send_message(testbed, "@carol", "@alice", "Mention", f"parse_x y_url {task_id}")
    for search, expected in {
        "GRÖSSE": ["Größe"],
        "parse_url": ["Größe"],
        "PARS": ["Größe", "Mention"],
        "迁移 %": ["数据库迁移 100%"],
        "@carol": ["Mention"],
        "bob parse": ["Größe"],
        "'; --": [],
        task_id: ["Größe", "数据库迁移 100%", "Mention"],
        task_id[8:21].upper(): ["Größe", "数据库迁移 100%", "Mention"],
    }.items():
        assert await read_texts(testbed, search=search) == expected, search
    assert await read_texts(testbed, "@carol", search=task_id) == ["Mention"]


async def test_conversation_is_thread_or_reply_chain_with_moves_and_copies(testbed):
    task_id = await send_message(testbed, "@alice", "@bob", "Task", task=True)
    await send_message(testbed, "@alice", "@bob", "Threaded", thread="release")
    reply_id = await send_message(testbed, "@bob", "@alice", "Reply", reply_to=task_id)
    await testbed.team.read_log()  # so that the next reply finds its parent in the index
    await send_message(testbed, "@alice", "@carol", "Second reply", reply_to=reply_id)
    threaded_id = await send_message(testbed, "@carol", "@bob", "Also threaded", thread="release")
    copy_id = (await testbed.alice.assign_task(task_id, "@carol")).task_id
    await move_task(testbed, "@carol", copy_id, "Working")
    expected = ["Task", "Reply", "Second reply", "Canceled", "Task", "Working"]
    for message_id in (task_id, reply_id[8:30], copy_id):
        assert await read_texts(testbed, conversation=message_id) == expected
    assert await read_texts(testbed, conversation=threaded_id) == ["Threaded", "Also threaded"]


@pytest.mark.parametrize("is_retracted_by_neo", [False, True])
async def test_retracted_text_is_neither_shown_nor_indexed(testbed, is_retracted_by_neo):
    task_id = await send_message(testbed, "@alice", "@bob", "secret1", "secret2", task=True)
    await move_task(testbed, "@bob", task_id, "Working", "Started")
    await move_task(testbed, "@alice", task_id, "Canceled", "secret3")
    assert len(await read_texts(testbed, search="secret")) == 2
    if is_retracted_by_neo:
        update = (
            """UPDATE Nodes SET data = replace(data, '"readAt"', '"retracted":true,"readAt"')"""
        )
        await testbed.run_sql(f"{update} WHERE id = ?", task_id)
    else:
        await testbed.alice.retract(task_id)
    page = await testbed.team.read_log("@bob")
    assert list(map(describe_entry, page.entries)) == [RETRACTED_TEXT, "Started", "Canceled"]
    assert "secret" not in repr(page)
    assert await read_texts(testbed, search="secret") == []
    assert await read_texts(testbed, search="started") == ["Started"]
    query = "SELECT term FROM mail_index_postings WHERE term LIKE 'secret%'"
    assert await testbed.run_sql(query, store="mail_index") == []


async def test_pages_in_both_directions_match_filtering_whole_log(testbed, monkeypatch):
    monkeypatch.setattr(postings, "SEGMENT_SIZE", 4)
    rng, sent = random.Random(1), []
    for index in range(40):
        sender, to = rng.sample(["@alice", "@bob", "@carol"], 2)
        body = " ".join(rng.sample(["red", "green", "a_b", "a_x y_b"], 2))
        await send_message(testbed, sender, to, str(index), body)
        sent.append((str(index), {sender, to}, body))
        if index % 15 == 0:
            await testbed.team.read_log()
    for agent, search in ((None, ""), ("@bob", ""), (None, "a_b"), ("@carol", "red green")):
        expected = [
            subject
            for subject, parties, body in sent
            if agent in (None, *parties) and set(search.split()) <= set(body.split())
        ]
        backward, forward, before, after, has_more = [], [], "", mail_log.START, True
        while before is not None:
            page = await testbed.team.read_log(agent, search=search, limit=3, before=before)
            backward[:0], before = map(describe_entry, page.entries), page.next_before
        while has_more:
            page = await testbed.team.read_log(agent, search=search, limit=3, after=after)
            forward += map(describe_entry, page.entries)
            after, has_more = page.next_after, page.more
        assert backward == forward == expected != []


@only_sqlite
async def test_page_ends_before_its_bodies_exceed_limit(testbed, monkeypatch):
    monkeypatch.setattr(mail_log, "MAX_PAGE_CHARACTERS", 100)
    for subject, length in (("a", 10), ("b", 200), ("c", 10)):
        await send_message(testbed, "@alice", "@bob", subject, "x" * length)
    page = await testbed.team.read_log()
    assert (list(map(describe_entry, page.entries)), page.more) == (["c"], True)
    assert await read_texts(testbed, before=page.next_before) == ["b"]


@only_sqlite
async def test_invalid_arguments_are_refused(testbed):
    message_id = await send_message(testbed, "@alice", "@bob", "Hello")
    for options, error in (
        ({"agent": "@bobb"}, "did you mean '@bob'"),
        ({"agent": "@bobb", "search": "hello"}, "did you mean '@bob'"),
        ({"limit": 0}, "between 1 and 1,000, got 0"),
        ({"kind": "tusk"}, "did you mean 'task'"),
        ({"search": "x" * 1_001}, "the limit is 1,000"),
        ({"search": "\ud800"}, "not valid Unicode"),
        ({"before": message_id, "after": message_id}, "only one of before and after"),
        ({"before": "none"}, "no such message"),
        ({"conversation": "none"}, "no such message"),
    ):
        with pytest.raises(Refused, match=error):
            await testbed.team.read_log(**options)


async def test_log_of_absent_graph_creates_no_file(home):
    async with wake_daemon.connect() as team:
        assert (await team.read_log(search="x")).entries == []
        with pytest.raises(NotFound):
            await team.read_log("@bob")
    assert not list(home.iterdir())


@only_sqlite
async def test_wrong_state_directory_is_refused_and_gets_no_index(testbed, db, tmp_path):
    await send_message(testbed, "@alice", "@bob", "Hello")
    await testbed.team.pause()  # creates the ledger
    async with wake_daemon.connect(db=db, state_dir=tmp_path / "typo") as team:
        with pytest.raises(wake_daemon.Broken, match=f"pass --state-dir {tmp_path}/state"):
            await team.read_log()
    assert not (tmp_path / "typo").exists()


async def test_follow_yields_latest_page_then_each_new_match_once(testbed):
    for subject in ("Old", "Recent"):
        await send_message(testbed, "@alice", "@bob", subject)
    async with aclosing(testbed.team.follow_log("@bob", limit=1)) as entries, asyncio.timeout(30):
        assert describe_entry(await anext(entries)) == "Recent"
        await send_message(testbed, "@alice", "@carol", "Other")
        task_id = await send_message(testbed, "@alice", "@bob", "New", task=True)
        assert describe_entry(await anext(entries)) == "New"
        await testbed.bob.mark_read(task_id)
        await move_task(testbed, "@bob", task_id, "Working")
        assert describe_entry(await anext(entries)) == "Working"
