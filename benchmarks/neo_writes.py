"""How much of their rate Neo's own writes lose to our triggers, our indexes and our daemon.

Four Neo processes alternate on the same work: on a file of its own, on one with the two triggers
that typed Task rows need, on one with our indexes too, and on one that `wake-daemon run --neo` also
serves. The daemon reads to the end before the next round.
The result is the median over the rounds, of wall-clock time.
"""

import statistics
import subprocess
from contextlib import ExitStack

from benchmarks import support
from tests.support.neo import Neo

ROUNDS, BATCH = 20, 50
SIZES = (0, 5000)  # Neo's sends slow down as its mailbox grows, and our share shrinks
MESSAGE = {"to": "@bob", "subject": "Review the change", "body": "Please. " * 40}
OUR_INDEXES = """SELECT name FROM sqlite_schema WHERE type = 'index'
    AND (name GLOB 'wake_*' OR tbl_name = 'GraphLog')"""


def time_round(neo):
    """Return the seconds for each kind of write, over the lifecycle of BATCH Tasks."""
    task = {**MESSAGE, "task": {"state": "Submitted"}}
    ids = [
        sent["messageId"]
        for sent in neo.run_calls([("@alice", "Mailbox.addMessage", task)] * BATCH)
    ]
    seconds = [neo.elapsed_seconds]
    neo.run_calls(("@bob", "Mailbox.markRead", {"messageId": each}) for each in ids)
    seconds.append(neo.elapsed_seconds)
    moves = [{"taskId": each, "newState": to} for each in ids for to in ("Working", "Completed")]
    neo.run_calls(("@bob", "Mailbox.transitionTask", move) for move in moves)
    return [*seconds, neo.elapsed_seconds, sum(seconds) + neo.elapsed_seconds]


def run_benchmark(size, url):
    with support.create_directory() as directory, ExitStack() as stack:
        installations = [stack.enter_context(Neo(directory / name)) for name in "abcd"]
        _, triggered, indexed, served = installations
        for neo in installations:
            neo.add_agents("@alice", "@bob", "@carol")
            neo.run_calls([("@alice", "Mailbox.addMessage", {**MESSAGE, "to": "@carol"})] * size)
            neo.subscribe_agent("@bob", "SENT_TO_ME", url)
            neo.subscribe_agent("@alice", "TASK_STATE_CHANGED", url)
        for neo in (triggered, indexed):
            attach = support.COMMAND, "neo", "attach", "--db", neo.db
            subprocess.run(
                attach, env=support.build_environment(directory), check=True, capture_output=True
            )
        for (name,) in triggered.run_sql(OUR_INDEXES):
            triggered.run_sql(f"DROP INDEX {name}")
        served.start_replacement()
        rounds = []
        for _ in range(ROUNDS):
            served.wait_until_consumed()
            rounds.append(list(map(time_round, installations)))
    kinds = {"Sends": BATCH, "Marks as read": BATCH, "Task moves": 2 * BATCH, "All": 4 * BATCH}
    for index, (kind, writes) in enumerate(kinds.items()):
        rate = writes / statistics.median(each[0][index] for each in rounds)
        rate_ratios = [
            statistics.median(r[0][index] / r[variant][index] for r in rounds)
            for variant in (1, 2, 3)
        ]
        yield f"{size:,}", kind, rate, *(f"{1 - ratio:.0%}" for ratio in rate_ratios)


def main():
    with support.start_receiver() as receiver:
        rows = [row for size in SIZES for row in run_benchmark(size, f"{receiver.url}/wake")]
    losses = "Lost to the triggers", "With the indexes", "With the daemon"
    support.print_table(["Messages before", "Neo's writes", "Alone, per s", *losses], rows)


if __name__ == "__main__":
    main()
