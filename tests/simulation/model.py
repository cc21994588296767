"""The delivery invariants, computed from the users' actions. It shares no code with the product.

A route is (agent, address). An event's key is its sourceEventId. A pulse's key is its log id,
agent and pulse id, because its sourceEventId is an implementation detail.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

MAIL, TASK, GRANT, PULSE = "SENT_TO_ME", "TASK_STATE_CHANGED", "PERMISSION_GRANTED", "pulse"


class Violation(AssertionError):
    pass


def check_invariant(name, is_satisfied, *details):
    if not is_satisfied:
        raise Violation(f"{name}: {' '.join(map(str, details))}")


class Subscription(NamedTuple):
    route: tuple
    trigger: str
    priority: str | None
    created_at: float

    def matches_event(self, event):
        if self.route[0] not in event.recipients:
            return False
        if event.kind == MAIL and self.priority not in (None, event.priority):
            return False
        return event.kind in (self.trigger, PULSE)


@dataclass(eq=False)
class ModelEvent:
    kind: str
    key: object
    recipients: tuple
    priority: str | None = None
    at: float = 0
    step: int = 0
    subscription_ids: tuple = ()  # the subscriptions that matched when it occurred


class Model:
    def __init__(self):
        self.step = 0
        # The graph's state. A restore rolls these three back.
        self.subscriptions, self.events, self.stale_since = {}, [], {}
        self.events_by_key = defaultdict(list)
        self.allowed = set()  # (route, event) pairs that may be delivered
        self.required = {}  # pairs that must be delivered, with the matching subscription ids
        # (agent, event, is_read), like the keys of `stale_since`, with what a restore has undone
        self.ever_stale = set()
        self.caught_up_routes = set()  # they have no backlog, so their delivery order is defined
        self.ordered, self.last_delivered_step = set(), {}
        self.is_log_trimmed = False
        self.unaware_agents = {}  # by each move that ended a Submitted Task
        self.delivered, self.event_ids, self.bodies = set(), {}, {}
        # Of the delivered pairs, those that a webhook or a pane has received, or whose turn has
        # completed or was interrupted. The others were only in turns that failed or still run.
        self.finished = set()
        self.started_event_ids, self.finished_event_ids = set(), set()  # of turns
        self.delivery_counts = Counter()
        self.unflagged_counts = Counter()
        self.retry_counts = Counter()
        self.message_bodies, self.retracted_ids = {}, set()
        self.markable = set()  # (agent, message id) pairs that a completed turn got whole
        # By move: its originator, with None for a claim, or with the group of a result.
        self.deferrable = {}

    def record_event(self, event):
        self.step += 1
        event.step = self.step
        self.events.append(event)
        self.events_by_key[event.key].append(event)
        for key, subscription in self.subscriptions.items():
            if subscription.matches_event(event):
                event.subscription_ids += (key,)
                self.allowed.add((subscription.route, event))
                if subscription.route in self.caught_up_routes:
                    self.ordered.add((subscription.route, event))
                elif (
                    self.is_log_trimmed
                    and event.kind != MAIL
                    and event.at < subscription.created_at + 0.002
                ):
                    continue  # after a trim, only timestamps order it and the subscription
                self.required.setdefault((subscription.route, event), set()).add(key)

    def mark_stale(self, key, agents, is_read=False):
        """Record that the event `key` was read or archived (`is_read`), or else withdrawn."""
        self.step += 1
        for event in self.events_by_key[key]:
            for agent in agents or event.recipients:
                self.stale_since.setdefault((agent, event, is_read), self.step)
                self.ever_stale.add((agent, event, is_read))

    def record_task_move(self, event, move, task_group):
        """An ended Task is stale, and a claimed broadcast is stale for the other recipients."""
        if (move["previousState"], move["newState"]) == ("Submitted", "Working"):
            self.deferrable[event] = move["originator"], None
        elif move["newState"] == "Completed" and task_group:
            self.deferrable[event] = move["originator"], task_group
        is_over = move["newState"] not in ("Submitted", "Working", "InputRequired")
        for mail in self.events_by_key[move["taskId"]]:
            if agents := [name for name in mail.recipients if is_over or name != move["assignee"]]:
                self.mark_stale(mail.key, agents)
            if is_over and move["previousState"] == "Submitted":
                notified = {route[0] for route, delivered in self.delivered if delivered is mail}
                self.unaware_agents[event] = set(mail.recipients) - notified

    def _is_unknown_withdrawal(self, agent, event):
        """The end of a Task need not reach an agent that had not received the Task by then."""
        return agent in self.unaware_agents.get(event, ())

    def update_subscription(self, key, new):
        """Create or change the subscription `key`, or remove it if `new` is None."""
        if old := self.subscriptions.pop(key, None):
            self._mark_catching_up(old.route)
            for (route, event), keys in self.required.items():
                if not new or new.route != route or not new.matches_event(event):
                    keys.discard(key)
        if new:
            self.subscriptions[key] = new
            self._mark_catching_up(new.route)
            if not old or old.route != new.route:
                # Pending events follow their subscription, even those that a restore has undone.
                self.allowed |= {
                    (new.route, event) for _, event in self.allowed if key in event.subscription_ids
                }
            for event in filter(new.matches_event, self.events):
                if event.kind == MAIL:  # required while it is unread
                    self.required.setdefault((new.route, event), set()).add(key)
                # Neither a rewritten grant nor a move before a clock jump has a reliable time.
                is_undated = event.kind == GRANT or (
                    event.kind == TASK and event.at > new.created_at
                )
                if event.kind == MAIL or key in event.subscription_ids or is_undated:
                    self.allowed.add((new.route, event))

    def record_retry(self, agent, event):
        """A retried event may go to any route that matches it now. Return whether one does."""
        matching = {
            key: subscription.route
            for key, subscription in self.subscriptions.items()
            if subscription.route[0] == agent and subscription.matches_event(event)
        }
        event.subscription_ids += tuple(matching)
        self.allowed |= {(route, event) for route in matching.values()}
        return bool(matching)

    def _mark_catching_up(self, route):
        self.caught_up_routes.discard(route)
        self.ordered = {pair for pair in self.ordered if pair[0] != route}

    def take_snapshot(self):
        return dict(self.subscriptions), list(self.events), dict(self.stale_since)

    def restore_snapshot(self, snapshot):
        subscriptions, events, stale_since = snapshot
        self.events, self.stale_since = list(events), dict(stale_since)
        restored_events = set(self.events)
        self.required = {
            pair: keys for pair, keys in self.required.items() if pair[1] in restored_events
        }
        for key in self.subscriptions | subscriptions:
            self.update_subscription(key, subscriptions.get(key))
        if self.is_log_trimmed:
            # A subscription admitted without its log rows has no start position. The restore may
            # bring back older pulses, which have no timestamp to compare either.
            for subscription in self.subscriptions.values():
                events = filter(subscription.matches_event, self.events)
                self.allowed |= {(subscription.route, e) for e in events if e.kind in (PULSE, TASK)}

    def exempt_events(self, *kinds):
        """Stop requiring the events of `kinds`: losing their log rows is a documented limit."""
        self.required = {
            pair: keys for pair, keys in self.required.items() if pair[1].kind not in kinds
        }
        self.caught_up_routes, self.ordered = set(), set()

    def mark_caught_up(self):
        self.caught_up_routes = {subscription.route for subscription in self.subscriptions.values()}

    def check_attempt(self, route, event_id, events, may_have_arrived, idle_at):
        """Reject an event that was already stale at step `idle_at`, when the daemon was idle."""
        is_repeat = event_id in self.started_event_ids  # it keeps mail that has been read
        for _, key in () if may_have_arrived else events:
            for event in self.events_by_key.get(key, ()):
                for is_read in (False,) if is_repeat else (False, True):
                    stale_since = self.stale_since.get((route[0], event, is_read), inf)
                    check_invariant("stale event sent", stale_since > idle_at, route, key)

    def check_turn_start(self, route, event_id, events, may_be_reordered):
        is_finished = event_id in self.finished_event_ids
        check_invariant("finished wake repeated", not is_finished, route, event_id)
        self.started_event_ids.add(event_id)
        self._check_events(route, event_id, events, may_be_reordered)

    def finish_turn(self, route, event_id, events):
        """Record that the turn completed, or that a person interrupted it."""
        self.finished_event_ids.add(event_id)
        self.finish_events(route, events)

    def finish_events(self, route, events):
        pairs = {(route, event) for _, key in events for event in self.events_by_key.get(key, ())}
        self.finished |= pairs & self.delivered

    def allow_marks(self, agent, events, text):
        """Record that a turn completed with `text`. A retraction replaces a message's body."""
        for event in (each for _, key in events for each in self.events_by_key.get(key, ())):
            if event.kind == MAIL and (
                self.message_bodies[event.key] in text or event.key in self.retracted_ids
            ):
                self.markable.add((agent, event.key))
                self.ever_stale.add((agent, event, True))

    def is_overtaken(self, route, event):
        """Return whether a wake has brought `route` a later event."""
        return (route, event) in self.ordered and self.last_delivered_step.get(
            route, 0
        ) > event.step

    def allow_repeat(self, event_id):
        self.finished_event_ids.discard(event_id)

    def record_failed_command(self, event_id):
        """The next attempt is a new turn, and not a copy of an attempt that may have arrived."""
        self.started_event_ids.add(event_id)
        del self.bodies[event_id], self.delivery_counts[event_id], self.unflagged_counts[event_id]

    def check_delivery(self, route, event_id, events, body, may_have_arrived, may_be_reordered):
        """`may_be_reordered`: a peer may have recovered the sender's claim during the attempt."""
        check_invariant(
            "changed on a repeat", self.bodies.setdefault(event_id, body) == body, event_id
        )
        self.delivery_counts[event_id] += 1
        if not may_have_arrived:
            self.unflagged_counts[event_id] += 1
        check_invariant("repeat not flagged", self.unflagged_counts[event_id] <= 1, route, event_id)
        if not route[1].startswith("http"):
            max_count = 2 + self.retry_counts[event_id]
            check_invariant(
                "repeated too often", self.delivery_counts[event_id] <= max_count, route, event_id
            )
        self._check_events(route, event_id, events, may_be_reordered)

    def _check_events(self, route, event_id, events, may_be_reordered):
        check_invariant(
            "duplicate", len(set(events)) == len(events), route, "in one digest:", events
        )
        for source_id, key in events:
            if first_event_id := self.event_ids.get((route, source_id)):
                details = f"{route} {source_id} as {first_event_id} and {event_id}"
                check_invariant("duplicate", first_event_id == event_id, details)
            elif key:  # nudges, alerts and stall notices have none
                self._check_first_delivery(
                    route, key, may_be_reordered or event_id in self.retry_counts
                )
            self.event_ids[route, source_id] = event_id

    def _check_first_delivery(self, route, key, may_be_reordered):
        events = [event for event in self.events_by_key[key] if (route, event) in self.allowed]
        check_invariant("unexpected", events, route, key)
        events = [event for event in events if (route, event) not in self.delivered]
        check_invariant("duplicate", events, route, key, "under another sourceEventId")
        self.delivered.add(pair := (route, events[-1]))
        if pair in self.ordered and len(self.events_by_key[key]) == 1 and not may_be_reordered:
            check_invariant(
                "out of order", self.last_delivered_step.get(route, 0) < pair[1].step, route, key
            )
            self.last_delivered_step[route] = pair[1].step

    def pop_missing_events(self):
        """Return the required events that are not finished. Only deferrable ones stay required."""
        required = self.required
        self.required = {
            pair: keys
            for pair, keys in required.items()
            if pair[1] in self.deferrable and pair not in self.finished
        }
        return [
            (route, event)
            for (route, event), keys in required.items()
            if keys and (route, event) not in self.finished
            if (route[0], event, False) not in self.ever_stale
            if (route[0], event, True) not in self.ever_stale or (route, event) in self.delivered
            if not self._is_unknown_withdrawal(route[0], event)
        ]
