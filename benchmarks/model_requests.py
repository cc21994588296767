"""Model requests spent on receiving, and time waited, in a day of an eight-agent team.

The day is a seeded script, the same for every policy: who sends what when, and who is at work.
Ours is the real daemon with its default settings, on a fake clock, so a wait leaves out the
milliseconds from commit to wake. A wake per event and Neo's window are models, with favourable
assumptions: no agent is woken by its own move, mail and Task moves share a window, and no turn is
interrupted. docs/performance.md lists the other assumptions.

A woken turn takes ten seconds if there is nothing new, and otherwise as long as Claude Code's
turns do: 45 s at the median and 45 minutes at the 99.9th percentile, by Anthropic's 2026 study of
agent autonomy. Harnesses differ on prompts that come during a turn: some run each as a turn of its
own, and some merge them into one. Both are shown.
"""

import argparse
import asyncio
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import cycle, islice
from math import inf, log
from statistics import NormalDist

from benchmarks import support
from tests.support.testbed import SENT, DaemonFixture
from wake_daemon.config import logging_setup
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Handover
from wake_daemon.core.digest_inputs import HandoverRecorded
from wake_daemon.core.events import STALL, TASK
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.core.names import BROADCAST
from wake_daemon.engine import read_marker
from wake_daemon.harnesses import claude
from wake_daemon.store.ledger import delivery_state

LEAD, *WORKERS = TEAM = ["@lead", *(f"@worker{n}" for n in range(7))]
DAY = 10 * 3600
TURN, SPREAD = 45, log(60) / NormalDist().inv_cdf(0.999)
EMPTY_TURN, WINDOW = 10, 30
MAX_PROMPT_BYTES = claude.RewakeMethod.max_prompt_bytes  # lower than that of Codex
FETCH_REQUEST_COUNTS = (4, 3)  # measured with Claude Code and with Codex


class TurnKind(Enum):
    COMPLETE = auto()  # its prompt has all that is new
    FETCHING = auto()  # it fetches a text and marks mail read
    EMPTY = auto()  # it lists the inbox and finds nothing new


@dataclass(eq=False)
class Action:
    """A message, a new Task, or the move of the Task `task` to the state `kind`."""

    at: float
    sender: str
    to: str
    kind: str = "message"
    priority: str = "normal"
    task: "Action | None" = None
    task_group: str | None = None

    @property
    def audience(self):
        return [name for name in TEAM if self.to in (name, BROADCAST) and name != self.sender]


class Day:
    """The lead hands out work in rounds. Each job is claimed, done, reviewed and perhaps merged."""

    def __init__(self, seed, pace=1):
        self._rng = rng = random.Random(seed)
        self.actions, self.turn_times = [], defaultdict(list)
        at = 0
        while at < DAY:
            self._plan_round(at)
            at += rng.uniform(15, 60) * 60 / pace
        for _ in range(4):  # the build breaks
            at, agent = rng.uniform(0, DAY), rng.choice(WORKERS)
            self.actions.append(Action(at, agent, BROADCAST, priority="high"))
        self.actions.sort(key=lambda action: action.at)

    def _schedule_turn(self, agent, earliest, minutes):
        """Schedule a turn of about `minutes` at the first time that `agent` is free."""
        length, start = min(self._rng.lognormvariate(log(minutes * 60), 0.8), 3600), earliest
        for begin, end in sorted(self.turn_times[agent]):
            if begin < start + length and start < end:
                start = end + 5
        self.turn_times[agent].append((start, start + length))
        return start, start + length

    def _schedule_burst(self, agent, at, actions):
        """One tool call after another, in a turn that lasts until the last is made."""
        start = at
        for action in actions:
            action.at = at = at + self._rng.uniform(3, 10)
        self.actions += actions
        self.turn_times[agent].append((start, at + 2))
        return at

    def _plan_round(self, at):
        rng, actions = self._rng, []
        for worker in rng.sample(WORKERS, rng.randint(3, 6)):
            actions.append(Action(0, LEAD, worker, "task", task_group=f"round-{at:.0f}"))
            actions += [Action(0, LEAD, worker) for _ in range(rng.choice((0, 0, 1, 2)))]  # context
        self._schedule_burst(LEAD, self._schedule_turn(LEAD, at, 3)[1], actions)
        for task in actions:
            if task.kind == "task":
                self._plan_job(task)

    def _plan_job(self, task):
        rng, agent = self._rng, task.to
        helper, reviewer = rng.sample([name for name in WORKERS if name != agent], 2)
        start, end = self._schedule_turn(agent, task.at + 60, 10)
        self.actions.append(Action(start, agent, LEAD, "Working", task=task))
        for _ in range(rng.randint(0, 2)):  # progress notes
            self.actions.append(Action(rng.uniform(start, end), agent, LEAD, priority="low"))
        if rng.random() < 0.4:  # a question, and its answer
            self.actions.append(Action(asked := rng.uniform(start, end), agent, helper))
            self._schedule_burst(
                helper, self._schedule_turn(helper, asked + 60, 1)[1], [Action(0, helper, agent)]
            )
        done = [
            Action(0, agent, LEAD, "Completed", task=task),
            Action(0, agent, LEAD),  # it also has the result, for a policy without notes
            Action(0, agent, reviewer),
        ]
        end = self._schedule_turn(reviewer, self._schedule_burst(agent, end, done) + 60, 3)[1]
        end = self._schedule_burst(
            reviewer, end, [Action(0, reviewer, agent) for _ in range(rng.randint(1, 5))]
        )
        end = self._schedule_turn(agent, end + 60, 3)[1]
        merged = [Action(0, agent, BROADCAST)] if rng.random() < 0.5 else []
        self._schedule_burst(agent, end, [Action(0, agent, reviewer), *merged])


class PerEventPolicy:
    """One prompt per event. Its methods are the interface of every policy."""

    def __init__(self):
        self._due = []

    async def record_action(self, action):
        self._due += action.audience

    async def start_turn(self, agent, unseen_actions):
        """Return the actions that the turn receives, and its kind."""
        mail = [action for action in unseen_actions if not action.task]
        await self.mark_read(agent, mail)
        if mail:
            return unseen_actions, TurnKind.FETCHING
        return unseen_actions, TurnKind.COMPLETE if unseen_actions else TurnKind.EMPTY

    async def mark_read(self, agent, mail):
        pass

    async def report_state(self, agent, busy):
        pass

    async def advance_time(self, now):
        pass

    async def collect_prompts(self):
        """Return the agents to prompt now, and the time of the next call."""
        due, self._due = self._due, []
        return due, inf


class FixedWindowPolicy(PerEventPolicy):
    """Neo 13.1: one digest 30 s after the first event, less the mail that was read meanwhile."""

    def __init__(self):
        self._windows = {}

    async def advance_time(self, now):
        self._now = now

    async def record_action(self, action):
        for agent in action.audience:
            self._windows.setdefault(agent, (action.at + WINDOW, set()))[1].add(action)

    async def mark_read(self, agent, mail):
        if agent in self._windows:
            self._windows[agent][1].difference_update(mail)

    async def collect_prompts(self):
        closed = [agent for agent, (end, _) in self._windows.items() if end <= self._now]
        due = [agent for agent in closed if self._windows.pop(agent)[1]]
        return due, min((end for end, _ in self._windows.values()), default=inf)


class PlainRoutePolicy(PerEventPolicy):
    """The daemon's wakes without bodies or notes."""

    def __init__(self, fixture, text):
        self._fixture, self._text = fixture, text
        self._ids, self._wakes, self._start = {}, {}, fixture.clock.get_time()
        self._note, self._has_task_groups = "", False

    async def subscribe_agent(self, agent):
        await self._fixture.subscribe_webhook(agent)

    async def advance_time(self, now):
        self._fixture.clock.advance(self._start + now - self._fixture.clock.get_time())

    async def record_action(self, action):
        mailbox = self._fixture.team.mailbox(action.sender)
        if action.task:
            note = self._note if action.kind == "Completed" else ""
            assert (await mailbox.move(self._ids[action.task], action.kind, note=note)).success
        else:
            sent = await mailbox.send(
                action.to,
                "…",
                self._text,
                priority=action.priority,
                task=action.kind == "task",
                task_group=action.task_group if self._has_task_groups else None,
            )
            self._ids[action] = sent.message_id

    async def mark_read(self, agent, mail):
        mark = self._fixture.team.mailbox(agent).mark_read
        await asyncio.gather(*(mark(self._ids[action]) for action in mail))

    async def report_state(self, agent, busy):
        await self._fixture.team.report(agent, "busy" if busy else "idle", lease=DAY)

    async def collect_prompts(self):
        await self._fixture.run_until_idle()
        wakes, self._fixture.transport.wakes = self._fixture.transport.wakes, []
        self._wakes |= {wake.agent: wake for wake in wakes}
        times = (
            await self._fixture.daemon.stores.ledger.run_short_read(
                delivery_state.get_next_due_times, ""
            )
        ).values()
        due = min((at for at in times if at is not None), default=inf)
        return [wake.agent for wake in wakes], due - self._start + 0.001


class ModelRoutePolicy(PlainRoutePolicy):
    """A connected harness, whose turn receives only the events of its wake. Nothing piggybacks."""

    def __init__(self, fixture, text, has_task_groups=False):
        super().__init__(fixture, text)
        self._note, self._has_task_groups = text, has_task_groups
        self._completed_tasks = set()

    async def record_action(self, action):
        await super().record_action(action)
        if action.kind == "Completed":
            self._completed_tasks.add(action.task)

    async def subscribe_agent(self, agent):
        await self._fixture.subscribe_harness(agent)
        self._fixture.transport.response = self._accept_wake

    async def _accept_wake(self, wake):
        carried_ids = render_wake(wake, MAX_PROMPT_BYTES).carried_ids
        handover = Handover(is_accepted=True, carried_ids=carried_ids)
        await self._fixture.report_digest(wake, HandoverRecorded(handover))
        return SENT

    async def start_turn(self, agent, unseen_actions):
        await self._fixture.start_turn(wake := self._wakes.pop(agent))
        complete_ids = render_wake(wake, MAX_PROMPT_BYTES).complete_ids
        by_key = {self._get_action_key(action): action for action in unseen_actions}
        received, omitted = [], []
        for event in (queued.event for queued in wake.events):
            if event.kind == STALL:  # no action of the script, but its turn is counted
                continue
            is_move, payload = event.kind == TASK, event.payload
            key = (payload["taskId"], payload["newState"]) if is_move else event.source_id
            received.append(by_key.pop(key))
            if event.source_id not in complete_ids:
                omitted.append(received[-1])
        # The script can complete a Task before its wake, which the daemon then drops. Its body must
        # still reach the model, so this turn fetches it, as a baseline's turn does.
        dropped_tasks = [action for action in by_key.values() if action in self._completed_tasks]
        omitted += dropped_tasks
        received = sorted(received + dropped_tasks, key=lambda action: action.at)
        await self.mark_read(agent, [action for action in omitted if not action.task])
        return received, TurnKind.FETCHING if omitted else TurnKind.COMPLETE

    def _get_action_key(self, action):
        return (self._ids[action.task], action.kind) if action.task else self._ids[action]

    async def report_state(self, agent, busy):
        if not busy:
            await self._fixture.report_signal(agent, AgentSignal.TURN_ENDED)
            await read_marker.apply_read_marks(
                self._fixture.team.stores, self._fixture.daemon.subscriptions
            )
        await super().report_state(agent, busy)  # a hook's lease is shorter than some turns


@dataclass
class Score:
    """Totals over every simulated day. A wait lasts until the turn that receives the event."""

    turn_counts: Counter = field(default_factory=Counter)  # by TurnKind
    idle_waits: list = field(default_factory=list)  # (action, seconds), if its recipient was idle
    waits: list = field(default_factory=list)  # (action, seconds)

    def count_requests(self, fetch_request_count):
        costs = {TurnKind.COMPLETE: 1, TurnKind.EMPTY: 2, TurnKind.FETCHING: fetch_request_count}
        return sum(costs[kind] * count for kind, count in self.turn_counts.items())


async def simulate_day(day, policy, merging, score):
    remaining_actions = day.actions[::-1]
    boundaries = sorted({at for turns in day.turn_times.values() for turn in turns for at in turn})[
        ::-1
    ]
    unseen, queued, awake_until = defaultdict(dict), Counter(), Counter()
    reported, now = {}, 0.0

    def is_busy(agent):
        return now < awake_until[agent] or any(a <= now < b for a, b in day.turn_times[agent])

    async def report_states():
        for agent in TEAM:
            if reported.get(agent) != is_busy(agent):
                reported[agent] = is_busy(agent)
                await policy.report_state(agent, reported[agent])

    async def run_turn(agent):
        actions, kind = await policy.start_turn(agent, list(unseen[agent]))
        queued[agent] = 0 if merging else queued[agent] - 1
        # Seeded by its first event, so that the same turn is as long for every policy.
        rng = actions and random.Random(f"{agent} {actions[0].at}")
        awake_until[agent] = now + (
            rng.lognormvariate(log(TURN), SPREAD) if actions else EMPTY_TURN
        )
        score.turn_counts[kind] += 1
        for action in actions:
            score.waits.append((action, now - action.at))
            if unseen[agent].pop(action):
                score.idle_waits.append(score.waits[-1])

    while now < inf:
        await policy.advance_time(now)
        await report_states()
        while remaining_actions and remaining_actions[-1].at <= now:
            for agent in (action := remaining_actions.pop()).audience:
                unseen[agent][action] = not is_busy(agent)
            await policy.record_action(action)
        prompted, due = await policy.collect_prompts()
        queued.update(prompted)
        for agent in TEAM:
            if queued[agent] and not is_busy(agent):
                await run_turn(agent)
        await report_states()
        while boundaries and boundaries[-1] <= now:
            boundaries.pop()
        upcoming = [
            due,
            *boundaries[-1:],
            *(action.at for action in remaining_actions[-1:]),
            *awake_until.values(),
        ]
        now = min(at for at in upcoming if at > now)
    missed = [action for actions in unseen.values() for action in actions]
    assert not missed, f"events that reached no turn: {missed}"


async def simulate_daemon(day, create_policy, merging, score, settings):
    with support.create_directory() as home:
        async with DaemonFixture(str(home / "graph.sqlite"), home / "state", **settings) as fixture:
            await fixture.team.add_agents(*TEAM)
            await fixture.restart_daemon()
            policy = create_policy(fixture)
            for agent in TEAM:
                await policy.subscribe_agent(agent)
            await simulate_day(day, policy, merging, score)
            for agent in TEAM:
                unread = await fixture.team.mailbox(agent).inbox(status="unread")
                assert not unread, f"{agent} has unread mail at the end of the day"


async def score_policies(days, text, **settings):
    """Return a Score by the policy's name, ours first."""
    scores = defaultdict(Score)
    model_route = partial(ModelRoutePolicy, text=text)
    plain_route = partial(PlainRoutePolicy, text=text)
    for day in days:
        for name, create_policy, merging in (
            ("wake-daemon", model_route, False),
            ("wake-daemon, `--task-group`", partial(model_route, has_task_groups=True), False),
            ("A plain route", plain_route, False),
            ("A plain route, merged", plain_route, True),
        ):
            await simulate_daemon(day, create_policy, merging, scores[name], settings)
        for name, policy, merging in (
            ("A wake per event", PerEventPolicy(), False),
            ("A wake per event, merged", PerEventPolicy(), True),
            ("Neo's 30 s window", FixedWindowPolicy(), False),
            ("Neo's 30 s window, merged", FixedWindowPolicy(), True),
        ):
            await simulate_day(day, policy, merging, scores[name])
    return scores


def format_percentiles(waits):
    return " / ".join(f"{support.get_percentile(waits, each):,.0f}" for each in (0.5, 0.9))


def print_scores(scores, day_count):
    ours, rows = scores["wake-daemon"], []
    for name, score in scores.items():
        row = [name, f"{score.turn_counts.total() // day_count:,}"]
        for count in FETCH_REQUEST_COUNTS:
            request_count = score.count_requests(count)
            ratio = ours.count_requests(count) / request_count
            row += [f"{request_count // day_count:,}", f"{ratio:.2f}"]
        waits = (
            [seconds for _, seconds in score.idle_waits],
            [seconds for action, seconds in score.idle_waits if action.kind != "Working"],
            [seconds for _, seconds in score.waits],
        )
        rows.append([*row, *map(format_percentiles, waits)])
    print(
        f"{len(ours.waits) // day_count:,} events a day, over {day_count} seeds."
        f" {ours.turn_counts[TurnKind.FETCHING]} of our {ours.turn_counts.total():,} turns fetched"
        " a text. Counts are for one day, and waits are p50 / p90 in seconds.\n"
    )
    header = ["Policy", "Turns"]
    for count in FETCH_REQUEST_COUNTS:
        header += [f"Requests at {count}", "Ours / this"]
    support.print_table([*header, "Idle wait", "Without claims", "Any wait"], rows)


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pace", type=float, default=1, help="2 hands out work twice as often")
    parser.add_argument("--text-length", type=int, default=2000, help="of each body and result")
    for setting in ("--gap", "--low-wait"):
        parser.add_argument(setting, type=float, help="our setting, if not its default")
    options = parser.parse_args(argv)
    logging_setup.configure_logging("error")
    days = [Day(seed, options.pace) for seed in range(options.seeds)]
    text = "".join(islice(cycle("x" * 79 + "\n"), options.text_length))
    scores = asyncio.run(score_policies(days, text, gap=options.gap, low_wait=options.low_wait))
    print_scores(scores, len(days))


if __name__ == "__main__":
    main(None)
