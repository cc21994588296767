"""The Prometheus metrics: this process's counters, and those that are read from the stores."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from wake_daemon.core.delivery import TRANSPORT_TRAITS, Outcome, OutcomeKind, Wake
from wake_daemon.core.times import parse_iso
from wake_daemon.diagnostics.status import Status
from wake_daemon.system.clock import Clock

LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)
MAX_SERIES = 200


@dataclass
class StatusCollector(Collector):
    is_ready: bool
    status: Status | None  # None while a store is unavailable

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("wake_ready", "Whether /readyz passes.", self.is_ready)
        if self.status:
            yield from _collect_totals(self.status)
            yield from _collect_queues(self.status)


def _collect_totals(status: Status) -> Iterator[Metric]:
    yield GaugeMetricFamily("wake_lag_rows", "Log rows still to be read.", status.behind)
    yield GaugeMetricFamily("wake_paused", "Whether the whole team is paused.", status.paused)
    yield GaugeMetricFamily(
        "wake_turns_saved", "Turns saved, compared with one wake per event.", status.turns_saved
    )
    yield CounterMetricFamily("wake_sent", "Wakes sent.", status.wakes)
    yield CounterMetricFamily("wake_events_delivered", "Events in sent wakes.", status.delivered)
    yield CounterMetricFamily("wake_events_dropped", "Events dropped as stale.", status.dropped)
    yield GaugeMetricFamily("wake_turns_processing", "Turns that have a wake.", status.processing)
    turns = CounterMetricFamily("wake_turns", "Woken turns that have ended.", labels=("result",))
    for result in ("completed", "failed", "interrupted"):
        turns.add_metric((result,), getattr(status, result))
    yield turns
    alerts = GaugeMetricFamily("wake_alerts", "The alerts that `status` shows.", labels=("kind",))
    for kind, count in collections.Counter(alert.kind for alert in status.alerts).items():
        alerts.add_metric((kind,), count)
    yield alerts


def _collect_queues(status: Status) -> Iterator[Metric]:
    now, labels = parse_iso(status.at) or 0, ("agent", "route", "hold")
    depth = GaugeMetricFamily("wake_queue_depth", "Pending events.", labels=labels)
    age = GaugeMetricFamily(
        "wake_queue_age_seconds", "Age of the oldest pending event.", labels=labels
    )
    dead = GaugeMetricFamily("wake_dead", "Dead wakes.", labels=labels[:2])
    for route in (route for agent in status.agents for route in agent.routes):
        label_values = route.agent, route.id, "processing" if route.processing else route.hold or ""
        depth.add_metric(label_values, route.waiting)
        age.add_metric(label_values, max(now - (parse_iso(route.waiting_since) or now), 0))
        dead.add_metric(label_values[:2], route.dead)
    yield from (depth, age, dead)


class DeliveryCounters:
    def __init__(self, clock: Clock) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._clock, self.registry = clock, CollectorRegistry()
        self._label_sets: set[tuple[str, str, str]] = set()
        ProcessCollector(registry=self.registry)
        self._attempts = Counter(
            "wake_attempts",
            "Delivery attempts by this daemon.",
            ("adapter", "result", "reason"),
            registry=self.registry,
        )
        self._latency = Histogram(
            "wake_latency_seconds",
            "Time from the commit of a wake's first event until the wake was sent.",
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )

    def record_attempt(self, wake: Wake, outcome: Outcome) -> None:
        adapter = (
            wake.destination.adapter if wake.destination.adapter in TRANSPORT_TRAITS else "other"
        )
        # Never `outcome.reason`, which can contain a command's output or a peer's text.
        labels = adapter, outcome.kind.value, str(outcome.label or outcome.state or "other")
        if labels not in self._label_sets and len(self._label_sets) >= MAX_SERIES:
            labels = "other", outcome.kind.value, "other"
        self._label_sets.add(labels)
        self._attempts.labels(*labels).inc()
        if outcome.kind is OutcomeKind.SENT:
            committed_at = parse_iso(wake.events[0].event.happened_at) or wake.first_queued_at
            self._latency.observe(max(self._clock.get_time() - committed_at, 0))
