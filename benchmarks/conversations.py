"""The history that `benchmarks.mail_log` searches: 27 agents who write to each other.

A body has 40 words of a 50,000-word vocabulary with Zipf's distribution, a file name and a unique
commit hash. Messages form reply chains of five. One in twenty is a Task with two moves and a note.
"""

import random
from functools import cache
from itertools import accumulate

from benchmarks import stores, support
from tests.support.postgres import PostgresServer
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.tasks import AUTHORITY, TaskSnapshot
from wake_daemon.core.times import format_iso
from wake_daemon.store.graph import rows

SHAPE = "conversations"
AGENTS = [agent for agent in stores.list_agents(SHAPE) if agent != stores.RARE_SENDER]
CHAIN_LENGTH, TASK_INTERVAL = 5, 20
COMMON_WORD, RARE_WORD, EARLY_WORD = "the", "heisenbug", "legacy"  # the last: in the older half
DISJOINT_WORDS = ("passed", "failed")  # each message has exactly one
_LETTER_POOL = "eeeetttaaaooiinnsshrrdlcumwfgypbvk"


@cache
def _create_vocabulary():
    """Return the words, and their cumulative weights."""
    rng = random.Random(0)
    words = ["".join(rng.choices(_LETTER_POOL, k=rng.randint(3, 9))) for _ in range(50_000)]
    return [COMMON_WORD, *words], list(accumulate(1 / rank for rank in range(1, len(words) + 2)))


def _generate_text(rng, word_count):
    words, weights = _create_vocabulary()
    return " ".join(rng.choices(words, cum_weights=weights, k=word_count))


def build_message(shape, index, total):
    """Return a message's nodes, its edges, the log rows that follow theirs, and its notes."""
    rng, key = random.Random(index), stores.get_message_id(index)
    timestamp, is_reply = format_iso(stores.START + index), index % CHAIN_LENGTH > 0
    pair = random.Random(index // CHAIN_LENGTH).sample(AGENTS, 2)
    sender, recipient = pair if index % 2 else reversed(pair)
    subject = f"Build {index} {DISJOINT_WORDS[index % 2]}: {_generate_text(rng, 4)}"
    body = f"{_generate_text(rng, 40)}. See src/{_generate_text(rng, 1)}.py"
    body += f" at {rng.getrandbits(40):010x}. {EARLY_WORD if index < total // 2 else ''}"
    rare_index = index % max(total // stores.RARE_COUNT, 4)
    if rare_index == 0:
        sender = stores.RARE_SENDER
    elif rare_index == 1:
        body += f" A {RARE_WORD} in parse_url: 数据库迁移"
    properties = {
        **dict.fromkeys(("name", "subject"), subject),
        **dict.fromkeys(("sentAt", "readAt"), timestamp),
        "bodyText": body,
        "priority": "normal",
        "from": sender,
        "to": recipient,
        "inReplyTo": stores.get_message_id(index - 1) if is_reply else None,
    }
    log_rows, notes = [], []
    if index % TASK_INTERVAL == 0:
        properties["task"] = {"state": "Completed", "assignee": recipient}
        properties["taskAssignmentAuthority"] = AUTHORITY
        for move in (("Submitted", "Working"), ("Working", "Completed")):
            event_id = rows.generate_id()
            snapshot = TaskSnapshot(
                "task-state-change.v1",
                key,
                *move,
                sender,
                recipient,
                AUTHORITY,
                timestamp,
                recipient,
            )
            log_rows += [
                (key, "nodes"),
                (key, "task_state_changed", event_id, encode_json(snapshot)),
            ]
        notes.append(
            (event_id, key, recipient, *move, timestamp, encode_json(_generate_text(rng, 20)))
        )
    edges = [
        rows.build_edge(key, kind, target, sender, timestamp=timestamp, sharedEntity=True)
        for kind, target in (("SENT_BY", sender), ("SENT_TO", recipient))
    ]
    return [rows.build_node(key, "MESSAGE", sender, **properties)], edges, log_rows, notes


async def run_on_new_stores(size, measure):
    """Fill each database with `size` messages, and await `measure(size, db, state_dir)` on it."""
    with support.create_directory() as home:
        path = await stores.create_sqlite_store(SHAPE, size, home, build_message)
        await measure(size, path, home / "sqlite")
        with PostgresServer(durable=True) as server:
            url = await stores.create_postgres_store(
                SHAPE, size, server.create_database(), build_message
            )
            await measure(size, url, home / "postgres")
