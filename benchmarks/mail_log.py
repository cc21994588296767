"""How long `log`, search and the dashboard's mail views take in a long history.

`python -m benchmarks.mail_log [SIZE]` builds SIZE messages in each database, and their index.
With `--db` and `--state-dir`, it measures one that `benchmarks.conversations` has filled before.
"""

import argparse
import asyncio
import os
import statistics
import time

import wake_daemon
from benchmarks import conversations, stores, support
from benchmarks.conversations import COMMON_WORD, DISJOINT_WORDS, EARLY_WORD, RARE_WORD
from wake_daemon.core.json_models import encode_json
from wake_daemon.services.mail_indexing import update_index

SAMPLE_COUNT = 15


def list_queries(size):
    """Return the arguments of `read_log`, by description. Each but "no match" has results."""
    middle_id, rare_agent = stores.get_message_id(size // 2), stores.RARE_SENDER
    return {
        "the latest page": {},
        "a page in the middle": {"before": middle_id},
        "one agent": {"agent": "@bob"},
        "a rare agent": {"agent": rare_agent},
        "a pair of agents": {"agent": "@alice", "peer": "@bob"},
        "a conversation": {"conversation": middle_id},
        "Tasks": {"kind": "task"},
        "a common word": {"search": COMMON_WORD},
        "one letter": {"search": "e"},
        "a rare word": {"search": RARE_WORD},
        "an identifier": {"search": "parse_url"},
        "Chinese": {"search": "据库迁"},
        "a word of the older half": {"search": EARLY_WORD},
        "a common and a rare word": {"search": f"{COMMON_WORD} {RARE_WORD}"},
        "a common word, one agent": {"search": COMMON_WORD, "agent": "@bob"},
        "a common word, a rare agent": {"search": COMMON_WORD, "agent": rare_agent},
        "an id prefix": {"search": middle_id[8:16]},
        "no match": {"search": "xyzzy"},
        "no match, one agent": {"search": "xyzzy", "agent": "@bob"},
        "no match, two common words": {"search": " ".join(DISJOINT_WORDS)},
    }


async def measure_call(connect_team, call):
    """Time `call` with new connections, as the command has, and with open ones, as the daemon."""
    command_times, request_times = [], []
    for _ in range(SAMPLE_COUNT):
        async with connect_team() as team:
            for durations in (command_times, request_times):
                started_at = time.perf_counter()
                encode_json(await call(team))
                durations.append((time.perf_counter() - started_at) * 1000)
    return [
        pick(each) for each in (command_times, request_times) for pick in (min, statistics.median)
    ]


async def run_benchmark(size, db, state_dir):
    def connect_team():
        return wake_daemon.connect(os.devnull, db=str(db), state_dir=str(state_dir))

    queries, rows = list_queries(size), []
    async with connect_team() as team:
        started_at, started_cpu = time.perf_counter(), time.process_time()
        await update_index(team.stores)
        print(
            f"{team.stores.graph.name}, {size:,} messages:"
            f" indexed in {time.perf_counter() - started_at:.0f} s,"
            f" with {time.process_time() - started_cpu:.0f} s of this process's CPU\n"
        )
        for name, query in queries.items():
            entry_count = len((await team.read_log(**query)).entries)
            assert (entry_count == 0) == name.startswith("no match"), name
            durations = await measure_call(
                connect_team, lambda team, query=query: team.read_log(**query)
            )
            rows.append((name, entry_count, *durations))
    durations = await measure_call(
        connect_team, lambda team: team.get_task(stores.get_message_id(0))
    )
    rows.append(("one Task with its notes", 1, *durations))
    header = ["View", "Entries", "Command, best ms", "Median", "Request, best ms", "Median"]
    support.print_table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--db")
    parser.add_argument("--state-dir")
    arguments = parser.parse_args()
    if bool(arguments.db) != bool(arguments.state_dir):
        parser.error("pass both --db and --state-dir, or neither")
    asyncio.run(
        run_benchmark(**vars(arguments))
        if arguments.db
        else conversations.run_on_new_stores(arguments.size, run_benchmark)
    )


if __name__ == "__main__":
    main()
