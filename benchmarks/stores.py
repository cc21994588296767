"""Large graphs, loaded in bulk: `python -m benchmarks.stores SHAPE SIZE` prints the file's path.

Every shape is a history of mail to @bob. Nine in ten messages are read, one in twenty is a
finished Task, and `RARE_COUNT` each, spread over the whole history,
have the rare sender, tag or thread.
"""

import argparse
import asyncio
import fcntl
import hashlib
import inspect
import random
import sys
import uuid
from itertools import islice
from pathlib import Path

import apsw
import asyncpg

from wake_daemon.core.json_models import encode_json
from wake_daemon.core.names import BROADCAST
from wake_daemon.core.tasks import AUTHORITY, TaskSnapshot
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import open_database, sqlite
from wake_daemon.store.db.postgres import dialect
from wake_daemon.store.graph import agents, rows
from wake_daemon.store.graph.schema import GRAPH, INDEXES

CACHE_DIRECTORY = Path(__file__).parents[1] / ".cache" / "stores"
SHAPES = {
    "inbox": "one inbox holds every message",
    "broadcast": "1,000 agents; one message in 1,000 (at least 60) goes to all of them",
    "noise": "99% of the log is not mail; 1/100 of the messages (at least 1,000)",
    "subjects": "5,000-character subjects; 1/20 of the messages (at least 1,000)",
    "mixed": "30 more tags, a long thread, archived mail, 5% broadcasts, one open Task in 500",
}
RARE_COUNT = 60
SENDERS = ["@alice", "@carol", "@dave", "@erin", "@frank", "@grace"]
RARE_SENDER, RARE_TAG, COMMON_TAG, RARE_THREAD = "@heidi", "incident", "build", "THREAD:rare"
LONG_THREAD, OLD_TAG = "THREAD:general", "legacy"  # only in the shape `mixed`
TOPIC_TAGS = [f"topic-{index}" for index in range(30)]
START = 1_700_000_000
COLUMNS = {
    "nodes": ["id", "user_id", "data"],
    "edges": ["id", "user_id", "source", "target", "type", "data"],
    "graphlog": ["log_id", "entity_id", "entity_type", "event_id", "event_payload"],
    "wakenotes": [
        "event_id",
        "task_id",
        "actor",
        "previous_state",
        "new_state",
        "moved_at",
        "text_json",
    ],
}


def count_messages(shape, size):
    """Return the store's message count. At full size, the last two shapes would fill a disk."""
    return max(min(size, 1_000), size // {"noise": 100, "subjects": 20}.get(shape, 1))


def get_message_id(index):
    return f"MESSAGE:{uuid.UUID(bytes=hashlib.md5(b'%d' % index).digest(), version=4)}"


def list_agents(shape):
    extra_count = {"broadcast": 992, "conversations": 19}.get(shape, 0)
    extra_agents = [f"@agent{index:03}" for index in range(extra_count)]
    return ["@bob", RARE_SENDER, *SENDERS, *extra_agents]


def _generate_mixed_properties(index, total, sender):
    """Return the properties in which the shape `mixed` differs from `inbox`."""
    rng = random.Random(index)
    tags = rng.sample(TOPIC_TAGS, rng.randint(0, 2))
    properties = {"taggedConcepts": tags}
    if index < total // 2:
        if sender != "@alice" and rng.random() < 0.3:
            tags.append(OLD_TAG)
        if index % 10 < 3:
            properties["archivedAt"] = format_iso(START + index)
    if sender == "@carol":
        properties["partOfThread"] = LONG_THREAD
    if index % 500 == 7:
        state = rng.choice(("Submitted", "Working", "InputRequired"))
        assignee = rng.choice([name for name in SENDERS if name != sender])
        properties |= {"to": assignee, "task": {"state": state, "assignee": assignee}}
        properties["taskAssignmentAuthority"] = AUTHORITY
    elif index % 20 != 4 and rng.random() < 0.05:
        properties |= {"to": BROADCAST, "readAt": None, "archivedAt": None}
    return properties


def _build_message(shape, index, total):
    """Return a message's nodes, its edges, the log rows that follow theirs, and its notes."""
    key, timestamp, cycle_index = (
        get_message_id(index),
        format_iso(START + index),
        index % max(total // RARE_COUNT, 4),
    )
    sender = RARE_SENDER if cycle_index == 0 else SENDERS[index % len(SENDERS)]
    is_broadcast = shape == "broadcast" and index % max(min(total // RARE_COUNT, 1_000), 4) == 3
    read_at = None if index % 10 == 9 else timestamp
    subject, tags = f"Build {index} is red", []
    if shape == "subjects":
        subject += " and stays red" * 356
    if cycle_index == 1:
        tags.append(RARE_TAG)
    if index % 5 == 0:
        tags.append(COMMON_TAG)
    properties = {
        **dict.fromkeys(("name", "subject"), subject),
        "bodyText": "The linker ran out of memory. Please look at the last commit.",
        "priority": "normal",
        "sentAt": timestamp,
        "readAt": None if is_broadcast else read_at,
        "from": sender,
        "to": BROADCAST if is_broadcast else "@bob",
        "inReplyTo": None,
        "partOfThread": RARE_THREAD
        if cycle_index == 2
        else f"THREAD:{index // 5}"
        if index % 2
        else None,
        "taggedConcepts": tags,
        "wakeSuppressed": False,
        "sharedEntity": True,
    }
    if shape == "mixed":
        properties |= _generate_mixed_properties(index, total, sender)
        tags = properties["taggedConcepts"] = tags + properties["taggedConcepts"]
        is_broadcast = properties["to"] == BROADCAST
    links = [("SENT_BY", sender), ("SENT_TO", properties["to"])]
    edges = [
        rows.build_edge(key, kind, target, sender, timestamp=timestamp, sharedEntity=True)
        for kind, target in links + [("TAGGED_CONCEPT", tag) for tag in tags]
    ]
    extra_log_rows = []
    if is_broadcast:
        receipt = {"deliveredAt": timestamp, "readAt": read_at, "deliveryKind": "broadcast"}
        edges += [
            rows.build_edge(key, "DELIVERED_TO", name, sender, **receipt, sharedEntity=True)
            for name in list_agents(shape)
            if name != sender
        ]
    elif index % 20 == 4:
        properties["task"] = {"state": "Completed", "assignee": "@bob"}
        properties["taskAssignmentAuthority"] = AUTHORITY
        for move in (("Submitted", "Working"), ("Working", "Completed")):
            snapshot = TaskSnapshot(
                "task-state-change.v1", key, *move, sender, "@bob", AUTHORITY, timestamp, "@bob"
            )
            extra_log_rows += [
                (key, "nodes"),
                (key, "task_state_changed", rows.generate_id(), encode_json(snapshot)),
            ]
    nodes = [rows.build_node(key, "MESSAGE", sender, **properties)]
    if shape == "noise":  # a memory, whose edge is rewritten repeatedly, as by Neo's decay
        memory = rows.generate_id()
        nodes.append(
            rows.build_node(
                memory, "AGENT_MEMORY", sender, agentIdentity=sender, timestamp=timestamp
            )
        )
        edges.append(rows.build_edge(memory, "RELATES_TO", COMMON_TAG, sender))
        extra_log_rows += [(edges[-1][0], "edges")] * 340
    return nodes, edges, extra_log_rows, []


def _generate_chunks(shape, size, log_id, build_message):
    """Yield the rows of each table, 2,000 messages at a time."""
    total = count_messages(shape, size)
    tags = RARE_TAG, COMMON_TAG, OLD_TAG, *TOPIC_TAGS
    yield {"nodes": [rows.build_node(tag, "CONCEPT", None) for tag in tags]}
    messages = (build_message(shape, index, total) for index in range(total))
    while chunk := list(islice(messages, 2_000)):
        tables = {table: [] for table in COLUMNS}
        for nodes, edges, extra_log_rows, notes in chunk:
            tables["wakenotes"] += notes
            tables["nodes"] += nodes
            tables["edges"] += edges
            logged = [(row[0], "nodes") for row in nodes] + [(row[0], "edges") for row in edges]
            for entry in logged + extra_log_rows:
                log_id += 1
                tables["graphlog"].append((log_id, *entry, None, None)[:5])
        yield tables


async def _create_graph(location, shape):
    """Create a graph that has the agents, and return its last log id."""
    graph = await open_database(str(location), GRAPH)
    try:
        await graph.migrate_schema()
        await graph.run_write(agents.add_agents, list_agents(shape), format_iso(START - 1), None)
        return await graph.run_read(lambda tx: tx.get_last_id("GraphLog"))
    finally:
        await graph.close()


def get_source_hash():
    """Return a part of a cached store's name, so that a change to this module outdates it."""
    return hashlib.sha256(inspect.getsource(sys.modules[__name__]).encode()).hexdigest()[:8]


async def create_sqlite_store(shape, size, directory=CACHE_DIRECTORY, build_message=_build_message):
    """Return the path of the cached file. Copy it before writing to it."""
    path = directory / f"{shape}-{size}-{get_source_hash()}.sqlite"
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / f"{shape}-{size}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            for outdated in directory.glob(f"{shape}-{size}-*"):
                outdated.unlink()
            partial_path = path.with_suffix(".draft")
            _fill_file(
                partial_path,
                _generate_chunks(
                    shape, size, await _create_graph(partial_path, shape), build_message
                ),
            )
            partial_path.rename(path)
        _update_indexes(path)
    return path


def _connect_file(path):
    raw = apsw.Connection(str(path))
    raw.execute("PRAGMA synchronous = OFF; PRAGMA cache_size = -1000000")
    return raw


def _fill_file(path, chunks):
    raw = _connect_file(path)
    raw.execute("PRAGMA journal_mode = OFF")
    raw.execute("BEGIN")
    triggers = raw.execute("SELECT name, sql FROM sqlite_schema WHERE type = 'trigger'").fetchall()
    for name, _ in triggers:
        raw.execute(f"DROP TRIGGER {name}")
    for name in INDEXES:
        raw.execute(f"DROP INDEX {name}")
    for tables in chunks:
        for table, table_rows in tables.items():
            names, placeholders = ", ".join(COLUMNS[table]), ", ".join("?" * len(COLUMNS[table]))
            raw.executemany(f"INSERT INTO {table} ({names}) VALUES ({placeholders})", table_rows)
    raw.execute(";".join([*(sql for _, sql in triggers), "COMMIT", "PRAGMA journal_mode = WAL"]))
    raw.close()


def _update_indexes(path):
    """Recreate the indexes that have changed, so that the store need not be rebuilt."""
    raw = _connect_file(path)
    present = dict(raw.execute("SELECT name, sql FROM sqlite_schema WHERE name GLOB 'wake_*'"))
    for name in present.keys() - INDEXES.keys():
        raw.execute(f"DROP INDEX {name}")
    for name, definition in INDEXES.items():
        statement = sqlite.translate_sql(f"{name} ON {definition}")
        if name in present and present[name] != f"CREATE INDEX {statement}":
            raw.execute(f"DROP INDEX {name}")
        raw.execute(f"CREATE INDEX IF NOT EXISTS {statement}")
    raw.close()


async def create_postgres_store(shape, size, url, build_message=_build_message):
    """Load the empty database at `url`, as its superuser."""
    log_id = await _create_graph(url, shape)
    raw = await asyncpg.connect(url)
    await raw.execute("SET session_replication_role = replica")  # no triggers
    await raw.execute(f"SET maintenance_work_mem = '512MB'; DROP INDEX {', '.join(INDEXES)}")
    for tables in _generate_chunks(shape, size, log_id, build_message):
        for table, table_rows in tables.items():
            await raw.copy_records_to_table(table, records=table_rows, columns=COLUMNS[table])
    await raw.execute("SELECT setval('wake_log_id', max(log_id)) FROM GraphLog")
    for name, definition in INDEXES.items():
        await raw.execute(dialect.translate_sql(f"CREATE INDEX {name} ON {definition}"))
    await raw.execute("VACUUM ANALYZE")  # as autovacuum would have by now
    await raw.close()
    return url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("size", type=int)
    print(asyncio.run(create_sqlite_store(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
