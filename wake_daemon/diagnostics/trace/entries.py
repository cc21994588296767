"""The entries of a trace: the outcome of an event for an agent, or the state of a route."""

from collections.abc import Sequence
from math import inf

from wake_daemon.core.agent_state import TEAM
from wake_daemon.core.digest_state import DigestState
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.reasons import HoldKind, Reason, ReasonCode, render_reason
from wake_daemon.core.subscriptions import NO_FILTERS, Subscription
from wake_daemon.core.times import format_duration, format_iso, parse_iso
from wake_daemon.diagnostics import availability
from wake_daemon.diagnostics.trace.model import (
    AgentEvent,
    Explanation,
    TraceContext,
    TraceEntry,
    TraceOutcome,
    TraceStep,
)
from wake_daemon.diagnostics.trace.steps import build_steps, load_record_steps
from wake_daemon.diagnostics.trace.unmatched import explain_unqueued_event
from wake_daemon.engine.sources.registry import EVENT_TYPES
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import route_status, streams, traces

MAX_ROUTE_JOURNAL_LINES = 5
NO_TURN_SUFFIX = ", but no turn has been seen"
_TURN_PHRASES: dict[str | None, str] = {
    DigestState.PROCESSING: "its turn is processing the wake",
    DigestState.COMPLETED: "its turn completed",
    DigestState.INTERRUPTED: "a person interrupted its turn, so the wake is not repeated",
}
_PIGGYBACK_PHRASES: dict[str | None, str] = {
    DigestState.PROCESSING: "that turn has not ended",
    DigestState.COMPLETED: "that turn completed",
    DigestState.INTERRUPTED: "a person interrupted that turn, so it is not repeated",
}


async def build_event_entries(
    tx: Transaction, events: Sequence[AgentEvent], context: TraceContext
) -> list[TraceEntry]:
    """Return an entry for each stream or route that had an event, or one that says why none did."""
    entries = []
    for each in events:
        stream_records = await streams.find_by_source(tx, each.event.source_id)
        if stream_record := stream_records.get(each.agent):
            explanation = _explain_stream_record(stream_record, context)
            entries.append(_build_event_entry(each, availability.STREAM_LABEL, explanation))
        elif not each.records:
            explanation = await explain_unqueued_event(tx, each, context)
            entries.append(_build_event_entry(each, "", explanation))
        if not each.records:
            continue
        routes = await route_status.load_route_statuses(tx, each.agent)
        routes |= availability.list_current_routes(
            context.subscriptions[each.agent], routes, context.daemons
        )
        for record in each.records:
            route = routes[record.route]
            outcome, answer = _describe_outcome(record, route, context)
            explanation = Explanation(outcome, answer, await load_record_steps(tx, record))
            entries.append(_build_event_entry(each, route.label, explanation, record.digest))
    return entries


def _build_event_entry(
    agent_event: AgentEvent, label: str, explanation: Explanation, digest_id: str | None = None
) -> TraceEntry:
    event = agent_event.event
    about = f"{event.kind} {event.source_id}"
    if event.payload:  # pruning empties it
        about = EVENT_TYPES.describe_event(event)
    return TraceEntry(
        about=about,
        agent=agent_event.agent,
        route=label,
        outcome=explanation.outcome,
        answer=explanation.answer,
        steps=build_steps(agent_event, explanation.steps),
        source_event_id=event.source_id,
        event_id=digest_id,
    )


async def build_route_entries(
    tx: Transaction, agent: str, context: TraceContext
) -> list[TraceEntry]:
    """Return an entry for each of `agent`'s routes, or one that says that it has none."""
    state, subscriptions, entries = context.agents[agent], context.subscriptions[agent], []
    stored_routes = await route_status.load_route_statuses(tx, agent)
    routes = availability.list_current_routes(subscriptions, stored_routes, context.daemons)
    # Among routes with the same outcome, the first supplies the trace's answer.
    for route in sorted(routes.values(), key=lambda each: each.last_wake_at or "", reverse=True):
        lines = await traces.list_journal_entries(tx, route.id, -inf, inf, MAX_ROUTE_JOURNAL_LINES)
        steps = [TraceStep(format_iso(line.at), line.kind, str(line.reason)) for line in lines]
        if triggers := [_format_trigger(each) for each in subscriptions if each.route == route.id]:
            steps.insert(0, TraceStep(None, "triggers", ", ".join(sorted(triggers))))
        if context.now < state.expires_at:
            steps.append(TraceStep(None, "state", f"{state.state} ({state.evidence})"))
        outcome, answer = await _describe_route(tx, route, context)
        entries.append(TraceEntry("", agent, route.label, outcome, answer, steps))
    if agent in context.daemons.stream_agents:
        answer = f"{agent} has an open event stream"
        entries.append(TraceEntry("", agent, availability.STREAM_LABEL, "ready", answer, []))
    answer = f"nothing can wake {agent}; {availability.suggest_route(agent)}"
    return entries or [TraceEntry("", agent, "", "unmatched", answer, [])]


def _explain_stream_record(record: streams.StreamRecord, context: TraceContext) -> Explanation:
    if record.sent_at is None:
        return Explanation("waiting", f"it waits for {record.agent} to read its event stream", [])
    age = format_duration(context.now - record.sent_at)
    step = TraceStep(format_iso(record.sent_at), "sent", "written to the stream")
    return Explanation("woken", f"{record.agent} was woken {age} ago by its event stream", [step])


def _format_trigger(subscription: Subscription) -> str:
    if subscription.filters == NO_FILTERS:
        return subscription.trigger
    return f"{subscription.trigger} {encode_json(subscription.filters)}"


async def _describe_route(
    tx: Transaction, route: route_status.RouteStatus, context: TraceContext
) -> tuple[TraceOutcome, str]:
    if route.unserved:
        return "unmatched", f"{route.label} cannot wake {route.agent}: {route.unserved}"
    if context.daemons.halt_reason:
        return "waiting", f"nothing can wake {route.agent}: {context.daemons.halt_reason}"
    if pause := _describe_pause(route, context):
        return "waiting", pause
    if route.processing:
        return "woken", f"{route.agent} is processing a wake from {route.label}"
    if route.waiting:
        return "waiting", f"a wake for {route.agent} is waiting: {_describe_wait(route, context)}"
    if route.dead:
        return "dead", _describe_dead_wake(
            route, context, *await traces.find_oldest_dead(tx, route.id)
        )
    history = "has never been woken"
    if last_wake_at := parse_iso(route.last_wake_at):
        history = f"was last woken {format_duration(context.now - last_wake_at)} ago"
    answer = f"nothing waits for {route.agent}, who {history} by {route.label}"
    return ("woken", answer + NO_TURN_SUFFIX) if route.unseen else ("ready", answer)


def _describe_outcome(
    record: traces.EventRecord, route: route_status.RouteStatus, context: TraceContext
) -> tuple[TraceOutcome, str]:
    agent, reason = record.agent, render_reason(record.reason)
    if record.dropped:
        return _describe_drop(record, route)
    if record.is_deferred:
        return "deferred", f"{agent} was not woken for it: {Reason(ReasonCode.DEFERRED)}"
    if record.state in _TURN_PHRASES and record.is_piggybacked:
        answer = f"{agent} got it in a running turn of {route.label}, with no wake"
        return "woken", f"{answer}, and {_PIGGYBACK_PHRASES[record.state]}"
    if record.state in _TURN_PHRASES:
        return "woken", f"{agent} was woken by {route.label}, and {_TURN_PHRASES[record.state]}"
    if record.state == DigestState.SENT:
        age = format_duration(context.now - (record.ended_at or 0))
        answer = f"{agent} was woken {age} ago by {route.label}"
        if record.seen_at:
            return "woken", f"{answer}, and it was seen"
        return "woken", answer + NO_TURN_SUFFIX if route.unseen else answer
    if record.state == DigestState.ACCEPTED:
        return "waiting", f"{route.label} accepted the wake of {agent}; its turn has not started"
    if record.unknown_count and not record.repeat_count:
        reason += ", and an attempt may have arrived"
    if record.state == DigestState.DEAD:
        return "dead", _describe_dead_wake(route, context, record.digest, reason)
    if record.state == DigestState.DISMISSED:
        return "dismissed", f"{agent}'s wake failed ({reason}), and was dismissed"
    is_in_flight = record.state == DigestState.IN_FLIGHT and not context.daemons.halt_reason
    wait = "an attempt is in progress" if is_in_flight else _describe_wait(route, context)
    if record.repeat_count:
        return "waiting", f"{agent}'s wake will be repeated: {wait}"
    if record.unknown_count or record.state == DigestState.IN_FLIGHT:
        return "waiting", f"{agent} may have been woken, but no attempt is confirmed: {wait}"
    return "waiting", f"{agent} has not been woken yet: {wait}"


def _describe_drop(
    record: traces.EventRecord, route: route_status.RouteStatus
) -> tuple[TraceOutcome, str]:
    agent, reason = record.agent, render_reason(record.dropped)
    if record.dropped == ReasonCode.PRUNED:
        return "pruned", f"{agent}'s wake has ended, and its details are older than keep_history"
    if record.was_attempted and record.repeat_count:
        return "unknown", f"{agent}'s failed turn was not repeated for this event: {reason}"
    if record.was_attempted:
        return "unknown", (
            f"{agent} may have been woken by {route.label}: an attempt had an unknown result,"
            f" and was not repeated ({reason})"
        )
    return "dropped", f"{agent} was not woken: {reason}"


def _describe_dead_wake(
    route: route_status.RouteStatus, context: TraceContext, digest_id: str | None, reason: str
) -> str:
    subscriptions = context.subscriptions[route.agent]
    has_route = not all(map(availability.get_unserved_reason, subscriptions))
    first_step = "correct the cause" if has_route else availability.suggest_route(route.agent)
    return (
        f"{route.agent}'s wake is dead: {reason};"
        f" {first_step}, and run `wake-daemon dead retry {digest_id}`"
    )


def _describe_pause(route: route_status.RouteStatus, context: TraceContext) -> str | None:
    """The team's pause and the agent's own are independent, and each has its own command."""
    agent = route.agent
    receives_alerts = any(
        each.route == route.id and each.destination and each.destination.receives_alerts
        for each in context.subscriptions[agent]
    )
    is_team_paused = context.agents[TEAM].is_paused and not receives_alerts
    if is_team_paused and context.agents[agent].is_paused:
        return (
            f"the team and {agent} are both paused;"
            f" run `wake-daemon resume` and `wake-daemon resume {agent}`"
        )
    if is_team_paused:
        return "the team is paused; run `wake-daemon resume`"
    if context.agents[agent].is_paused:
        return f"{agent} is paused; run `wake-daemon resume {agent}`"
    return None


def _describe_wait(route: route_status.RouteStatus, context: TraceContext) -> str:
    if blocker := context.daemons.halt_reason or route.unserved or _describe_pause(route, context):
        return blocker
    if route.processing:
        return "a turn is processing an earlier wake"
    if route.sending:
        return "an earlier wake is being sent"
    if not route.reason or route.hold == HoldKind.PAUSED:  # resumed, and not yet planned again
        return "it is due now"
    if route.hold == HoldKind.TEAM_BUDGET:
        return f"{route.reason}; `wake-daemon resume` resets the budget"
    if route.hold == HoldKind.AGENT_BUDGET:
        return f"{route.reason}; `wake-daemon resume {route.agent}` resets the budget"
    if due_at := parse_iso(route.next_try_at):
        return f"{route.reason}; the next check is in {format_duration(due_at - context.now)}"
    return route.reason
