"""The users' timers, and their invariants: one message for each due time or missed stretch."""

import json
from dataclasses import dataclass, field

from tests.simulation.model import MAIL, ModelEvent, check_invariant
from wake_daemon.core.times import parse_iso

MAX_RECURRING_TIMERS = 4
PERIODS_SECONDS = (60, 120)


@dataclass
class ModelTimer:
    """Run `index` is due at `origin + index * period`. A one-shot has only run 1."""

    sender: str
    recipients: tuple
    origin: float
    period: float
    is_recurring: bool
    id: str = ""
    may_be_rewound: bool = False  # the clock was set back by over three hours
    ids_by_index: dict = field(default_factory=dict)  # also of runs that a restore has undone

    def get_run_index(self, time):
        index = int((time - self.origin) // self.period)
        return index if self.is_recurring else min(index, 1)


class SimulatedTimers:
    def __init__(self, simulation, agents):
        self.simulation, self.model, self.agents = simulation, simulation.model, agents
        self.choose = simulation.rng.choice
        self.timers = {}  # by subject
        self.events = {}  # by message id
        self.stored_ids = set()  # of the timers that exist in the graph, or ran to their end in it
        self.latest_time = 0  # that the clock has shown before a jump

    def _list_pending_timers(self):
        return [timer for timer in self.timers.values() if timer.id in self.stored_ids]

    async def set_timer(self):
        sender, to = self.choose(self.agents), self.choose([*self.agents, "AGENT:*"])
        recipients = (to,) if to in self.agents else tuple(sorted(set(self.agents) - {sender}))
        now, period = self.simulation.clock.get_time(), self.choose(PERIODS_SECONDS)
        delay = self.choose([0.5, 3, 100])
        timing, *rule = self.choose(
            [
                ({"delay": delay}, now, delay, False),
                ({"interval": period}, now, period, True),
                ({"cron": f"*/{period // 60} * * * *"}, now - now % period, period, True),
            ]
        )
        timer, subject = ModelTimer(sender, recipients, *rule), f"Timer {len(self.timers)}"
        recurring_count = sum(each.is_recurring for each in self._list_pending_timers())
        if timer.is_recurring and recurring_count >= MAX_RECURRING_TIMERS:
            return None
        mailbox = self.simulation.team.mailbox(sender)
        result = await mailbox.schedule_message(
            to, subject, f"[{subject}]", timezone="UTC", **timing
        )
        timer.id, self.timers[subject] = result.schedule_id, timer
        self.stored_ids.add(timer.id)
        return subject, to, timing

    async def cancel_timer(self):
        if timer := self.choose(self._list_pending_timers() or [None]):
            await self.simulation.team.mailbox(timer.sender).cancel_schedule(timer.id)
            self.stored_ids.remove(timer.id)
        return timer

    async def cancel_recurring_timers(self):
        """An agent that they wake more often than `stall_timeout` is never idle for that long."""
        for timer in self._list_pending_timers():
            if timer.is_recurring:
                await self.simulation.team.mailbox(timer.sender).cancel_schedule(timer.id)
                self.stored_ids.remove(timer.id)

    def observe_clock_jump(self, seconds):
        now = self.simulation.clock.get_time()
        self.latest_time = max(self.latest_time, now - seconds)
        for timer in self.timers.values():
            timer.may_be_rewound |= timer.is_recurring and self.latest_time > now + 3 * 3600

    def observe_restore(self):
        rows = self.simulation.graph.run_sql("SELECT id FROM WakeSchedules")
        self.stored_ids = {schedule_id for (schedule_id,) in rows}

    def observe_node(self, node_id):
        """Check a timer's new message, and add it to the model."""
        if self.events.get(node_id) in self.model.events:
            return
        rows = self.simulation.graph.run_sql(
            "SELECT data -> 'properties' FROM Nodes WHERE id = ?", node_id
        )
        message = json.loads(rows[0][0]) if rows else {}
        if not (timer := self.timers.get(message.get("subject"))):
            return
        with self.simulation.capture_violation():
            self._check_run(timer, node_id, parse_iso(message["sentAt"]))
        if not timer.is_recurring:
            self.stored_ids.discard(timer.id)
        self.simulation.counts["timer runs"] += 1
        self.model.message_bodies[node_id] = message["bodyText"]
        if event := self.events.get(node_id):  # the same event, so a second wake is a duplicate
            self.simulation.counts["restored runs"] += 1
            self.model.events_by_key[node_id].remove(event)
        event = self.events.setdefault(
            node_id, ModelEvent(MAIL, node_id, timer.recipients, "normal")
        )
        is_repeat = bool(event.step)
        self.model.record_event(event)
        if is_repeat:  # it keeps its first position in the queues
            self.model.ordered = {pair for pair in self.model.ordered if pair[1] is not event}

    def _check_run(self, timer, message_id, sent_at):
        index = timer.get_run_index(sent_at + 0.001)  # `sentAt` is truncated to milliseconds
        check_invariant("run too early", index >= 1 or timer.may_be_rewound, timer)
        check_invariant("run of a canceled timer", timer.id in self.stored_ids, timer)
        if index == timer.get_run_index(sent_at - 0.001) or not timer.is_recurring:
            self.simulation.counts["coalesced runs"] += index > max([0, *timer.ids_by_index]) + 1
            first_id = timer.ids_by_index.setdefault(index, message_id)
            check_invariant("run repeated", first_id == message_id, timer, index)

    def restore_before_run(self):
        """Restore a backup from before a run, which random restores rarely do."""
        simulation, users = self.simulation, self.simulation.users
        for action in (self.set_timer, users.back_up_graph):
            simulation.client_process.run_to_completion(action())
        simulation.clock.advance(self.choose([3, 60]))
        for _ in range(self.choose([20, 60, 150])):
            simulation.advance_task()
        return users.restore_graph()

    def verify_timers(self):
        """With no message pending, each timer must send one at its next due time."""
        simulation, clock = self.simulation, self.simulation.clock
        simulation.verify_recovery()
        for event in [event for event in self.model.events if event.key in self.events]:
            self.model.mark_stale(event.key, None, is_read=True)
            for agent in event.recipients:
                mailbox = simulation.team.mailbox(agent)
                simulation.client_process.run_to_completion(mailbox.mark_read(event.key))
        timers, event_count = self._list_pending_timers(), len(self.model.events)
        clock.advance(max(self.latest_time - clock.get_time(), 0) + 2 * max(PERIODS_SECONDS))
        simulation.verify_recovery()
        bodies = {self.model.message_bodies.get(e.key) for e in self.model.events[event_count:]}
        for subject, timer in self.timers.items():
            if timer in timers:
                check_invariant("run missing", f"[{subject}]" in bodies, subject, timer)
                simulation.counts["verified timers"] += 1
