"""Each agent's turns, waits and failures over time, derived from the journal of decisions."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from wake_daemon.core import limits, names, times
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.reasons import render_reason
from wake_daemon.diagnostics.retractions import load_output_filter
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import journal_window
from wake_daemon.store.ledger.journal_window import Decision, RouteWindow
from wake_daemon.store.stores import Stores

MAX_DECISIONS = 5_000
MAX_DURATION_SECONDS = 366 * 86400
# `wake` and `failure` are instants: a wake whose turn cannot be observed, and a failed attempt.
SpanKind = Literal["turn", "failed_turn", "wait", "wake", "failure"]
_FAILED_ATTEMPTS = ("retry", "unknown", "refused")
_WAIT_STARTS = ("held", "failed", "retry", "unknown")
_render_reason = lru_cache(maxsize=1024)(render_reason)


class Span(JsonModel, gc=False):
    kind: SpanKind
    start: float  # epoch seconds, like `end`
    end: float
    text: str
    event_id: str | None = None
    ongoing: bool = False  # it had not ended at the end of the period


class Lane(JsonModel):
    agent: str
    spans: list[Span]  # by start


class Activity(JsonModel):
    since: str
    until: str
    complete_since: str  # later than `since` if older decisions were omitted or may be pruned
    lanes: list[Lane]  # of the agents that have a span, by name


async def get_activity(
    stores: Stores, duration: times.Duration, until: str | None, agent: str | None
) -> Activity:
    """Return the spans in the `duration` before the time `until`, which defaults to now."""
    seconds = times.parse_duration("duration", duration)
    limits.validate_range("duration in seconds", seconds, 1, MAX_DURATION_SECONDS)
    now = stores.clock.get_time()
    end = min(times.parse_time("until", until), now) if until else now
    agent = names.normalize_address(agent) if agent else None
    start = max(end - seconds, 0)

    async def read_activity(tx: Transaction) -> Activity:
        exclusive_end = end + 0.001
        decisions = await journal_window.list_decisions(
            tx, start, exclusive_end, agent, MAX_DECISIONS
        )
        first_at = decisions[0].at if len(decisions) == MAX_DECISIONS else start
        routes = await journal_window.load_route_windows(tx, first_at, exclusive_end, agent)
        complete_since = min(max(first_at, now - stores.settings.keep_history), end)
        lanes = _build_lanes(routes, decisions, first_at, end)
        return Activity(
            times.format_iso(start), times.format_iso(end), times.format_iso(complete_since), lanes
        )

    activity = await stores.ledger.run_read(read_activity)
    texts = {(lane.agent, span.text) for lane in activity.lanes for span in lane.spans}
    output_filter = await load_output_filter(stores, texts)
    for lane in activity.lanes:
        for span in lane.spans:
            span.text = output_filter.redact_text(span.text)
    return activity


def _build_lanes(
    routes: dict[str, RouteWindow], decisions: Sequence[Decision], start: float, end: float
) -> list[Lane]:
    by_route = {key: [route.previous] if route.previous else [] for key, route in routes.items()}
    for decision in decisions:
        if decision.route_id in by_route:
            by_route[decision.route_id].append(decision)
    spans_by_agent = defaultdict(list)
    for route_id, route in routes.items():
        for span in _build_spans(by_route[route_id], end, route.is_active_at_end):
            if span.end >= start:
                spans_by_agent[route.agent].append(span)
    return [
        Lane(agent, sorted(spans, key=lambda span: span.start))
        for agent, spans in sorted(spans_by_agent.items())
    ]


def _build_spans(decisions: Sequence[Decision], end: float, is_active_at_end: bool) -> list[Span]:
    """Return the spans of one route. Each lasts until the decision that ends it."""
    spans: list[Span] = []
    open_span: Span | None = None
    for decision in decisions:
        at, kind, digest_id = decision.at, decision.kind, decision.digest_id
        reason = _render_reason(decision.reason)
        is_in_turn = open_span is not None and open_span.kind == "turn"
        if kind in ("retried", "dismissed") or (kind == "sent" and is_in_turn):
            continue  # about a dead wake, or about mail that joined the turn
        if open_span:
            open_span.end = max(at, open_span.start)
            if is_in_turn and kind in ("completed", "interrupted"):
                open_span.text = f"{kind}: {reason}"
            elif is_in_turn and kind in ("failed", *_FAILED_ATTEMPTS):
                open_span.kind, open_span.text = "failed_turn", reason
        open_span = None
        last = spans[-1] if spans else None
        if kind == "sent":
            spans.append(Span("wake", at, at, reason, digest_id))
        elif kind == "processing":
            if last and last.kind == "wake" and last.event_id == digest_id:
                spans.pop()  # the turn replaces the wake that started it
            open_span = Span("turn", at, at, reason, digest_id)
        elif kind == "dead" and last and last.event_id == digest_id:
            last.text += f"; {reason}"
        elif kind in _FAILED_ATTEMPTS:
            is_shown_as_turn = last and last.kind == "failed_turn" and last.end == at
            if not is_shown_as_turn:
                spans.append(Span("failure", at, at, reason, digest_id))
        if kind in _WAIT_STARTS:
            text = reason if kind == "held" else f"backoff after: {reason}"
            open_span = Span("wait", at, at, text, digest_id)
        if open_span:
            spans.append(open_span)
    if open_span and is_active_at_end:
        open_span.end, open_span.ongoing = max(end, open_span.start), True
    return [span for span in spans if span.kind != "wait" or span.ongoing or span.end > span.start]
