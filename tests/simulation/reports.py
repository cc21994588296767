"""Checks what `why` and `status` report against what the receivers got."""

import random
from collections import defaultdict

from tests.simulation.model import check_invariant
from wake_daemon.core.errors import NotFound
from wake_daemon.diagnostics.trace import build_trace

SAMPLED_EVENT_COUNT = 5  # at each check, since tracing every event would double the run time
NOT_WOKEN_OUTCOMES = ("dropped", "deferred", "unmatched")
# One wake for each event would have spent no turn on these either.
REASONS_WITHOUT_SAVING = ("self_authored", "unsubscribed", "old_grant", "pruned")


class ReportChecker:
    """It only reads, and has its own random generator, so it does not change a seed's history."""

    def __init__(self, simulation):
        self.simulation, self.rng = simulation, random.Random(simulation.seed)
        self.received = defaultdict(set)  # routes, by sourceEventId
        self.sizes = {}  # by eventId: the number of events when it last arrived
        self.wake_ids, self.piggybacked_ids = set(), set()
        self._traced_drops = set()
        # The product prunes finished digests, while its counters keep counting them.
        simulation.ledger.run_sql("CREATE TEMP TABLE pruned_digests (id, state)")
        simulation.ledger.run_sql(
            """CREATE TEMP TRIGGER copy_pruned_digest BEFORE DELETE ON digests
            BEGIN INSERT INTO pruned_digests VALUES (OLD.id, OLD.state); END"""
        )

    def record_receipt(self, route, event_id, events, is_piggybacked=False):
        for source_id, _ in events:
            self.received[source_id].add(route)
        self.sizes[event_id] = len(events)
        (self.piggybacked_ids if is_piggybacked else self.wake_ids).add(event_id)

    def check_reports(self, status):
        """Call this while no attempt or turn is in progress."""
        received_drops, unreceived_drop_count = set(), 0
        for source_id, agent, label, reason in self.simulation.ledger.run_sql(
            """SELECT source_id, agent, label, dropped FROM events JOIN routes r ON r.id = route
            WHERE dropped IS NOT NULL AND dropped <> 'pruned'"""
        ):
            if _get_route(agent, label) in self.received.get(source_id, ()):
                received_drops.add(source_id)
            elif reason not in REASONS_WITHOUT_SAVING:
                unreceived_drop_count += 1
        self._check_counters(status, unreceived_drop_count)
        keys = [event.key for event in self.simulation.model.events if isinstance(event.key, str)]
        sample = self.rng.sample(keys, min(len(keys), SAMPLED_EVENT_COUNT))
        for source_id in (*sample, *sorted(received_drops - self._traced_drops)):
            self._check_trace(source_id)
        self._traced_drops = received_drops

    def _check_counters(self, status, unreceived_drop_count):
        """A receiver cannot know whether its answer was recorded, so the ledger supplies that."""
        confirmed_ids = {
            event_id
            for (event_id,) in self.simulation.ledger.run_sql(
                """SELECT id FROM (SELECT id, state FROM digests
                    UNION ALL SELECT id, state FROM pruned_digests)
                WHERE state IN ('sent', 'completed', 'interrupted')"""
            )
        }
        unreceived_ids = confirmed_ids - self.sizes.keys()
        check_invariant("false counter", not unreceived_ids, "never received:", unreceived_ids)
        event_count = sum(self.sizes[event_id] for event_id in confirmed_ids)
        coalesced_count = event_count - status.wakes
        # A digest that was in both a wake and a piggyback counts as whichever ended it.
        ranges = {
            "wakes": (
                len(confirmed_ids - self.piggybacked_ids),
                len(confirmed_ids & self.wake_ids),
            ),
            "delivered": (event_count, event_count),
            "turns_saved": (coalesced_count, coalesced_count + unreceived_drop_count),
        }
        for name, (minimum, maximum) in ranges.items():
            value = getattr(status, name)
            details = f"{name} is {value}, expected {minimum} to {maximum}"
            check_invariant("false counter", minimum <= value <= maximum, details)
        self.simulation.counts["checked counters"] += 1

    def _check_trace(self, source_id):
        simulation = self.simulation
        try:
            trace = simulation.client_process.run_to_completion(
                build_trace(simulation.team.stores, source_id)
            )
            entries = [entry for entry in trace.entries if entry.source_event_id == source_id]
        except NotFound:  # such as a revoked grant that matched no route
            entries = []
        receivers, reported = self.received.get(source_id, set()), set()
        for entry in entries:
            route = _get_route(entry.agent, entry.route)
            is_false = entry.outcome == "woken" and route not in receivers
            check_invariant("false trace", not is_false, source_id, route, entry.answer)
            times = [step.at for step in entry.steps if step.at]
            check_invariant("false trace", times == sorted(times), source_id, entry.steps)
            if entry.outcome not in NOT_WOKEN_OUTCOMES:
                reported.add(route)
            simulation.counts[f"traced as {entry.outcome}"] += 1
        denied = receivers - reported
        answers = [entry.answer for entry in entries]
        check_invariant("false trace", not denied, source_id, "reached", sorted(denied), answers)


def _get_route(agent, label):
    return agent, label.rpartition(" ")[2]
