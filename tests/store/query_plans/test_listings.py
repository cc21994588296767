"""A page of mail is correct, and its cost is independent of the store's size."""

import asyncio
import json
import random

import pytest

from benchmarks import stores
from benchmarks.stores import COMMON_TAG, RARE_SENDER, RARE_TAG, RARE_THREAD
from wake_daemon.store.db import open_database
from wake_daemon.store.graph import filter_index, listings
from wake_daemon.store.graph.mail_queries import BOXES, STATUSES, MailKey, MailQuery
from wake_daemon.store.graph.schema import GRAPH

QUERIES = [
    {},
    {"status": "unread"},
    {"status": "unread", "after": MailKey("", "", 0)},
    {"box": "all", "archived": True},
    {"sender": "@alice"},
    {"sender": RARE_SENDER},
    {"tags": [COMMON_TAG]},
    {"tags": [COMMON_TAG, RARE_TAG]},
    {"tags": ["unused"]},
    {"tags": [COMMON_TAG], "status": "unread"},
    {"sender": "@alice", "status": "unread"},
    {"sender": "@bob", "tags": [COMMON_TAG], "box": "all"},
    {"owner": "@carol", "box": "outbox", "tags": [COMMON_TAG], "status": "unread", "limit": 5},
    {"thread": RARE_THREAD},
    {"owner": "@alice", "box": "outbox"},
    {"owner": "@alice", "box": "outbox", "status": "unread"},
]


async def count_vm_steps(tx, query):
    """Return how many SQLite instructions `query` executes, in units of 20."""
    samples = []
    tx.raw.set_progress_handler(lambda: samples.append(1) or False, 20)
    await listings.find_mail(tx, query)
    return len(samples)


async def count_visited_rows(tx, query):
    """Return how many rows PostgreSQL's plans for `query` visit."""
    run_query, plans = tx.run_query, []

    async def explain_and_run(sql, *params):
        (row,) = await run_query(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", *params)
        plans.append(json.loads(row[0])[0]["Plan"])
        return await run_query(sql, *params)

    def count_plan_rows(plan):
        row_count = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan[
            "Actual Loops"
        ]
        return row_count + sum(map(count_plan_rows, plan.get("Plans", ())))

    tx.run_query = explain_and_run
    await listings.find_mail(tx, query)
    del tx.run_query  # the connection is used again
    return sum(map(count_plan_rows, plans))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("sqlite", "inbox"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("sqlite", "broadcast"), ("postgres", "inbox"), ("postgres", "broadcast"))
        ),
    ],
)
async def test_page_cost_is_independent_of_store_size(kind, shape, request, tmp_path):
    costs = []
    for size in (1_000, 8_000):
        if kind == "sqlite":
            location = await stores.create_sqlite_store(shape, size, tmp_path)
        else:
            url = request.getfixturevalue("postgres_server").create_database()
            location = await stores.create_postgres_store(shape, size, url)
        graph = await open_database(str(location), GRAPH)
        measure_cost = count_vm_steps if kind == "sqlite" else count_visited_rows
        queries = [MailQuery(**{"owner": "@bob", "limit": 10} | query) for query in QUERIES]
        try:
            costs.append([await graph.run_short_read(measure_cost, query) for query in queries])
        finally:
            await graph.close()
    assert max(costs[0]) > 0
    regressions = [
        (query, small_cost, large_cost)
        for query, small_cost, large_cost in zip(QUERIES, *costs, strict=True)
        if large_cost > 2 * small_cost + 50
    ]
    assert not regressions


@pytest.mark.parametrize("is_neo", [False, True])
async def test_filter_index_is_omitted_only_from_neo_graph(tmp_path, is_neo):
    graph = await open_database(str(tmp_path / "graph.sqlite"), GRAPH)
    try:
        await graph.migrate_schema()
        statements = ["DROP INDEX wake_filters", "DELETE FROM SchemaVersion"]
        if is_neo:
            statements.append("CREATE TABLE SummarizationJobs (id TEXT)")
        await graph.run_write(lambda tx: tx.run_query(";".join(statements)))
        await graph.migrate_schema()
        assert await graph.run_read(lambda tx: tx.has_index("wake_filters")) is not is_neo
    finally:
        await graph.close()


async def test_every_query_plan_matches_filtering_whole_mailbox(testbed):
    rng, sent = random.Random(1), []
    for n in range(120):
        testbed.clock.advance(rng.choice((0, 0, 1)))  # with ties
        sender = rng.choices((testbed.alice, testbed.bob, testbed.carol), (12, 6, 1))[0]
        to = rng.choice(("@alice", "@bob", "@bob", "AGENT:*"))
        tags = [tag for tag, probability in (("a", 0.6), ("b", 0.05)) if rng.random() < probability]
        thread = rng.choices((None, "long", "short"), (10, 10, 1))[0]
        message_id = (await sender.send(to, str(n), tags=tags, thread=thread)).message_id
        sent.append((message_id, sender.agent, thread, tags))
        if to == "@bob" or (to == "AGENT:*" and sender is not testbed.bob):
            for mark, probability in ((testbed.bob.mark_read, 0.7), (testbed.bob.archive, 0.2)):
                if rng.random() < probability:
                    await mark(message_id)
    fields_by_id, full_page_count = {message_id: fields for message_id, *fields in sent}, 0
    for _ in range(80):
        view = {
            "box": rng.choice(BOXES),
            "status": rng.choice(list(STATUSES)),
            "archived": rng.random() < 0.5,
        }
        sender = rng.choice((None, None, "@alice", "@carol"))
        thread = rng.choice((None, None, "long", "short"))
        tags = rng.sample("ab", rng.choice((0, 1, 1)))
        limit, offset = rng.randint(1, 3), rng.randint(0, 1)
        expected = [
            mail.message_id
            for mail in await testbed.bob.inbox(**view, limit=1_000)
            for mail_sender, mail_thread, mail_tags in [fields_by_id[mail.message_id]]
            if sender in (None, mail_sender)
            and thread in (None, mail_thread)
            and set(tags) <= set(mail_tags)
        ]
        page = await testbed.bob.inbox(
            **view, sender=sender, thread=thread, tags=tags, limit=limit, offset=offset
        )
        assert [mail.message_id for mail in page] == expected[offset : offset + limit]
        if len(page) == limit:
            full_page_count += 1
    assert full_page_count > 15


async def test_filter_index_finds_old_matches_of_broad_filters(testbed, monkeypatch):
    long_tags = [f"long-tag-{index}" for index in range(20)]  # a truncated index key
    tag_lists = [["red"], ["red", "größe"], [*long_tags, "red"], ["red-alert"]]
    sent = [
        (await testbed.alice.send(to, "old", tags=tags, thread="general")).message_id
        for tags in tag_lists
        for to in ("@bob", "AGENT:*")
    ]
    await testbed.bob.mark_messages_read(sent[:2])
    await testbed.bob.archive(sent[2])
    testbed.clock.advance(1)
    await asyncio.gather(  # each filter matches many later messages, but no two match the same
        *(
            sender.send(to, "new", **options)
            for sender, options in (
                (testbed.alice, {}),
                (testbed.carol, {"tags": ["red", "größe"]}),
                (testbed.carol, {"thread": "general"}),
            )
            for to in ("@bob", "AGENT:*") * 30
        )
    )
    expected_indexes = [
        ({"tags": ["red"], "sender": "@alice"}, [0, 1, 3, 4, 5]),
        ({"tags": ["red"], "thread": "general", "archived": True}, [0, 1, 2, 3, 4, 5]),
        ({"tags": ["red", "größe"], "thread": "general", "box": "all"}, [3]),
        ({"tags": ["red"], "sender": "@alice", "status": "unread"}, [3, 4, 5]),
        ({"thread": "general", "sender": "@alice", "status": "unread"}, [3, 4, 5, 6, 7]),
    ]

    async def verify_pages():
        for query, indexes in expected_indexes:
            expected = [
                mail.message_id
                for mail in await testbed.bob.inbox(archived=True, limit=1_000)
                if mail.message_id in [sent[index] for index in indexes]
            ]
            page = await testbed.bob.inbox(**query, limit=3)
            ids = [mail.message_id for mail in page]
            while page.more:
                page = await testbed.bob.inbox(**query, limit=3, before=page.next_before)
                ids += [mail.message_id for mail in page]
            assert ids == expected, query
        page = await testbed.alice.inbox(box="outbox", tags=["red"], limit=2, offset=1)
        assert [mail.message_id for mail in page] == [sent[4], sent[3]]

    await verify_pages()
    find_direct_ids, found_ids = filter_index.find_direct_ids, set()

    async def record_ids(*arguments):
        ids = await find_direct_ids(*arguments)
        found_ids.update(ids or ())
        return ids

    monkeypatch.setattr(filter_index, "find_direct_ids", record_ids)
    monkeypatch.setattr(listings, "MAX_THREAD_IDS", 0)
    await verify_pages()
    assert found_ids >= set(sent[::2])
    with monkeypatch.context() as patch:
        patch.setattr(listings, "MIN_ENTRY_LIMIT", 3)
        await verify_pages()
    await testbed.run_sql("DROP INDEX wake_filters")
    await verify_pages()
