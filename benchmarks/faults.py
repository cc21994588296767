"""Five faults, provoked by one script in Neo's daemon and in ours.

Neo's own mailbox does the writing, and both daemons serve the same subscriptions. Each trial
returns the number of faulty events and the total.
"""

import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

from benchmarks import support
from tests.support import wait_until
from tests.support.neo import Neo, install_neo
from tests.support.receiver import Receiver

DAEMONS = {
    "Neo 13.1.0": Neo.start_daemon,
    # Without a time limit, as Neo's has none: giving up on the hung receiver must not count.
    "wake-daemon": partial(Neo.start_replacement, webhook_timeout=600),
}
# Each daemon's text for a Task's new state.
MOVE = re.compile(r"latest: (\w+) on task|moved from \w+ to (\w+)")
TASK = {"state": "Submitted", "assignee": "@bob"}


class Trial:
    def __init__(self, neo, receiver, start):
        self.neo, self.receiver, self.start = neo, receiver, partial(start, neo)
        self._markers = count()
        neo.add_agents("@alice", "@bob", "@carol")

    def subscribe_agent(self, agent, *triggers, **metadata):
        for trigger in ("SENT_TO_ME", *triggers):
            self.neo.subscribe_agent(agent, trigger, self.receiver.url, **metadata)

    def send_messages(self, message_count):
        for _ in range(message_count):
            self.neo.send_message("@alice", "@bob", "Work")

    def collect_digests(self, *agents):
        """Return the digests since the last call. A marker follows them, so none is in flight."""
        for agent in agents:
            marker = f"marker {next(self._markers)}."
            self.neo.send_message("@carol", agent, marker, priority="high")
            wait_until(
                lambda m=marker: any(m in p.json["digest"] for p in self.receiver.posts), 150
            )
        posts, self.receiver.posts = self.receiver.posts, []
        return [post.json["digest"] for post in posts]

    def count_events(self, agent):
        return (
            sum(int(re.search(r"(\d+) event", text)[1]) for text in self.collect_digests(agent)) - 1
        )


def read_finished_task(trial):
    """Repeated wakes when a finished Task is marked read"""
    neo = trial.neo
    trial.subscribe_agent("@alice", "TASK_STATE_CHANGED")
    trial.start()
    tasks = [neo.send_message("@alice", "@bob", "Work", task=TASK) for _ in range(10)]
    for task in tasks:
        neo.move_task("@bob", task, "Working", "Completed")
    assert trial.count_events("@alice") >= 10
    neo.run_calls(("@bob", "Mailbox.markRead", {"messageId": task}) for task in tasks)
    return trial.count_events("@alice"), 10


def move_tasks_quickly(trial):
    """Quick Task moves lost"""
    moves = [("@bob", "Working"), ("@bob", "InputRequired"), ("@alice", "Working")]
    moves.append(("@bob", "Completed"))
    for agent in ("@alice", "@bob"):
        trial.subscribe_agent(agent, "TASK_STATE_CHANGED")
    trial.start()
    lost_count = 0
    for _ in range(6):
        task = trial.neo.send_message("@alice", "@bob", "Work", task=TASK)
        for agent, state in moves:
            trial.neo.move_task(agent, task, state)
        delivered = Counter(
            map("".join, MOVE.findall("\n".join(trial.collect_digests("@alice", "@bob"))))
        )
        lost_count += (Counter(state for _, state in moves) - delivered).total()
    return lost_count, 6 * len(moves)


def stop_daemon_in_window(trial):
    """Wakes lost to a kill or a plain stop inside the window"""
    trial.subscribe_agent("@bob", coalesceWindow=10)
    daemon, lost_count = trial.start(), 0
    for stop in ("kill", "terminate"):
        trial.send_messages(10)
        trial.neo.wait_until_consumed()
        getattr(daemon, stop)()
        daemon.wait()
        daemon = trial.start()
        lost_count += abs(10 - trial.count_events("@bob"))
    return lost_count, 20


def fail_receiver(trial):
    """Wakes lost in a 60 s outage of the receiver"""

    def reject_request(request):
        trial.receiver.posts.pop()
        request.send_error(503)

    trial.subscribe_agent("@bob")
    trial.start()
    trial.receiver.responses = [reject_request] * 1000
    trial.send_messages(10)
    time.sleep(60)
    trial.receiver.responses = []
    return abs(10 - trial.count_events("@bob")), 10


def hang_one_receiver(trial):
    """Healthy agents not woken while one receiver hangs"""
    neo, receiver, release = trial.neo, trial.receiver, threading.Event()
    healthy = [f"@agent{n}" for n in range(9)]
    neo.add_agents(*healthy)
    for agent in ("@bob", *healthy):
        trial.subscribe_agent(agent)
    trial.start()
    receiver.responses = [lambda _: release.wait()]
    try:
        trial.send_messages(1)
        wait_until(lambda: not receiver.responses)
        for agent in healthy:
            neo.send_message("@alice", agent, "Work")
        with suppress(AssertionError):
            wait_until(lambda: len(receiver.posts) == 10, 45)
        return 10 - len(receiver.posts), 9
    finally:
        release.set()


FAULTS = (
    read_finished_task,
    move_tasks_quickly,
    stop_daemon_in_window,
    fail_receiver,
    hang_one_receiver,
)


def run_trials():
    """Return each daemon's results for FAULTS. The trials mostly wait, so they run concurrently."""

    def run_trial(fault, start):
        with support.create_directory() as directory, Receiver() as receiver, Neo(directory) as neo:
            return fault(Trial(neo, receiver, start))

    install_neo()
    with ThreadPoolExecutor(len(FAULTS) * len(DAEMONS)) as pool:
        running = {
            name: [pool.submit(run_trial, fault, start) for fault in FAULTS]
            for name, start in DAEMONS.items()
        }
        return {name: [each.result() for each in trials] for name, trials in running.items()}


def main():
    columns = [
        [f"{faulty_count} of {total}" for faulty_count, total in each]
        for each in run_trials().values()
    ]
    support.print_table(
        ["Fault", *DAEMONS], zip([each.__doc__ for each in FAULTS], *columns, strict=True)
    )


if __name__ == "__main__":
    main()
