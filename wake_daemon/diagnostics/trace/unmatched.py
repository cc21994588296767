"""Explains an event that no route queued, from the subscriptions that its agent had at the time."""

from collections.abc import Sequence

from wake_daemon.core.delivery import A2A_TARGET, DAEMON_TARGET, Destination
from wake_daemon.core.evaluator import get_mismatch_reason, predates_subscription
from wake_daemon.core.events import MAIL, TRIGGERS, Event
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.stale_events import is_self_authored
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.core.times import format_iso, parse_iso
from wake_daemon.diagnostics import availability
from wake_daemon.diagnostics.trace.model import (
    AgentEvent,
    Explanation,
    TraceContext,
    TraceOutcome,
    TraceStep,
)
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import event_queue, subscription_history


async def explain_unqueued_event(
    tx: Transaction, agent_event: AgentEvent, context: TraceContext
) -> Explanation:
    agent, event = agent_event.agent, agent_event.event

    def build_explanation(outcome: TraceOutcome, reason: str) -> Explanation:
        verb = "has not been woken yet" if outcome == "waiting" else "was not woken"
        return Explanation(outcome, f"{agent} {verb}: {reason}", [TraceStep(None, outcome, reason)])

    if agent_event.is_quiet:
        return build_explanation("dropped", "it was sent as quiet mail")
    if is_self_authored(event, agent):
        return build_explanation("dropped", str(Reason(ReasonCode.SELF_AUTHORED)))
    current = _filter_by_trigger(context.subscriptions[agent], event)
    admissions = await event_queue.load_admissions(tx, [each.id for each in current])
    for each in current:
        _, _, each.since = admissions.get(each.id, ("", "", 0))
    matching = [each for each in current if not _get_unmatched_reason(each, event)]
    new = [each for each in matching if each.id not in admissions]
    is_unread_row = event.log_id > context.cursor_log_id
    if matching and not agent_event.stale_reason:
        halt_reason = context.daemons.halt_reason
        if not (halt_reason or is_unread_row) and any(each.target == A2A_TARGET for each in new):
            answer = f"{agent}'s {A2A_TARGET} route is left to Neo's server; see its log"
            return Explanation("unmatched", answer, [])
        if is_unread_row or (new and event.kind == MAIL):  # a new one gets the unread mail
            return build_explanation("waiting", halt_reason or "the daemon has not read that far")

    happened_at = min(parse_iso(event.happened_at) or context.now, context.now)
    past = await _load_subscriptions_at(tx, agent, happened_at, context)
    candidates = _filter_by_trigger(past, event)
    was_updated = any(each.updated_at > format_iso(happened_at) for each in current)
    is_unchanged = bool(current) and candidates == current and not was_updated
    if happened_at < context.history_start and not is_unchanged:
        return build_explanation("pruned", "the cause is older than keep_history")
    if not candidates and agent in context.daemons.stream_agents:
        reason = "it had no route at the time, and its open event stream has not sent it"
        return build_explanation("unmatched", reason)
    if not candidates:
        reason = f"it had no route at the time (no subscription to {event.kind.upper()})"
        explanation = build_explanation("unmatched", reason)
        if current:
            return explanation
        fix = availability.suggest_route(agent)
        return explanation._replace(answer=f"{explanation.answer}; {fix}")
    reasons = {each.id: _get_unmatched_reason(each, event) for each in candidates}
    if all(reasons.values()):
        answer = "; ".join(dict.fromkeys(filter(None, reasons.values())))
        if not is_unchanged:
            answer += "; its subscriptions have changed since"
        steps = [TraceStep(None, "unmatched", f"{key}: {text}") for key, text in reasons.items()]
        return Explanation("unmatched", f"{agent} was not woken: {answer}", steps)
    if agent_event.stale_reason and (matching or agent_event.receipt.read_at):
        return build_explanation("dropped", agent_event.stale_reason)
    if not matching:
        reason = "its subscription was changed or removed before the daemon read the event"
        return build_explanation("unmatched", reason)
    return build_explanation("unmatched", "the daemon has no record of reading that log row")


def _filter_by_trigger(subscriptions: Sequence[Subscription], event: Event) -> list[Subscription]:
    matches = [each for each in subscriptions if TRIGGERS[each.trigger] == event.kind]
    return sorted(matches, key=lambda each: each.id)


async def _load_subscriptions_at(
    tx: Transaction, agent: str, time: float, context: TraceContext
) -> list[Subscription]:
    """Return the version that each subscription of `agent` had at `time`."""
    timestamp = format_iso(time)
    past = [
        _build_subscription(agent, version)
        for version in await subscription_history.list_versions(tx, agent, time)
    ]
    current = [each for each in context.subscriptions[agent] if each.created_at <= timestamp]
    # Use the current version if the daemon did not record the one of that time.
    by_id = {each.id: each for each in current}
    for version in sorted(past + current, key=lambda each: each.updated_at):
        if version.updated_at <= timestamp:
            by_id[version.id] = version
    return list(by_id.values())


def _build_subscription(
    agent: str, version: subscription_history.SubscriptionVersion
) -> Subscription:
    """The destination is a placeholder: a match depends only on whether it has a text format."""
    options = {"format": "text"} if version.has_text_format else {}
    return Subscription(
        id=version.id,
        owner=agent,
        trigger=version.trigger,
        filters=version.filters,
        target=DAEMON_TARGET,
        destination=Destination("webhook", "", options),
        route="",
        window=None,
        created_at=version.updated_at,
        updated_at=version.updated_at,
        active=True,
        since=-1,
    )


def _get_unmatched_reason(subscription: Subscription, event: Event) -> str | None:
    """Return why `subscription`, whose trigger matches `event`, does not queue it."""
    if reason := availability.get_unserved_reason(subscription):
        return reason
    if mismatch := get_mismatch_reason(subscription, event):
        detail = f" (filters: {encode_json(subscription.filters)})"
        return f"{mismatch}{detail}" if mismatch.code is ReasonCode.FILTERED else str(mismatch)
    if predates_subscription(event, subscription):
        return "it happened before the subscription was made"
    return None
