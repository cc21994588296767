"""The parts of a Task's trace that no event shows: its offers, its stall and its notes."""

from collections.abc import Sequence

from wake_daemon.core.alerts import split_alert_text
from wake_daemon.core.delivery import READY_STATES, AgentState
from wake_daemon.core.evaluator import build_mail_event
from wake_daemon.core.mail import Message
from wake_daemon.core.names import is_role
from wake_daemon.core.offers import OfferState, select_recipients
from wake_daemon.core.prompt import quote_text
from wake_daemon.core.stalls import OpenTask, is_agent_gone
from wake_daemon.core.times import format_iso
from wake_daemon.diagnostics.trace.model import DeliveryTrace, TraceEntry, TraceStep
from wake_daemon.engine.sources.registry import EVENT_TYPES
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import (
    messages,
    notes,
    offers,
    open_tasks,
    permissions,
    roles,
    schedules,
    subscriptions,
)
from wake_daemon.store.ledger import stalls
from wake_daemon.store.ledger.activity import load_activities
from wake_daemon.store.stores import Stores

MAX_NOTE_CHARACTERS = 200
_STOPPED_STATE_PHRASES = {
    AgentState.BLOCKED: "is waiting at a dialog",
    AgentState.LIMITED: "is at a usage limit",
}
_OFFER_TEXTS = {
    OfferState.OPEN: "{} has the offer",
    OfferState.DECLINED: "{} did not claim it",
    OfferState.MISSED: "{} has not claimed it, and can get another offer",
    OfferState.LEASE_EXPIRED: "the lease of {} expired",
}


async def build_offer_entry(
    tx: Transaction, task_id: str, halt_reason: str | None
) -> TraceEntry | None:
    """Return None unless `task_id` is a role's Submitted Task."""
    message = await messages.find_message(tx, task_id)
    if not message or not is_role(message.to) or not message.is_submitted_task:
        return None
    stored = (await offers.load_offers(tx, [task_id]))[task_id].values()
    steps = [
        TraceStep(format_iso(each.updated_at), "offer", _OFFER_TEXTS[each.state].format(each.agent))
        for each in stored
    ]
    states = {offer.agent: offer.state for offer in stored}
    members = select_recipients(await roles.list_members(tx, str(message.to)), message.sender)
    blocks = await permissions.load_blocks(tx, members)
    eligible_members = [name for name in members if (message.sender, name) not in blocks]
    if members and not eligible_members:
        answer = f"every member of {message.to} has blocked {message.sender}, so none is offered it"
    else:
        answer = _describe_offers(message, eligible_members, states, halt_reason)
    about = EVENT_TYPES.describe_event(build_mail_event(task_id, message, 0))
    return TraceEntry(about, str(message.to), "", "waiting", answer, steps, source_event_id=task_id)


def _describe_offers(
    message: Message, members: list[str], states: dict[str, OfferState], halt_reason: str | None
) -> str:
    if not members:
        return f"{message.to} has no member that could claim it"
    for agent, state in states.items():
        if state is OfferState.OPEN:
            return f"it is offered to {agent}, who has not claimed it yet"
    remaining = [name for name in members if states.get(name) is not OfferState.DECLINED]
    if not remaining:
        return f"every member of {message.to} was offered it, and none has claimed it"
    if halt_reason:
        return f"it has not been offered to a member of {message.to}: {halt_reason}"
    return f"it waits for a member of {message.to} to be free: {', '.join(remaining[:10])}"


async def build_stall_entry(
    stores: Stores, task_id: str, entries: Sequence[TraceEntry]
) -> TraceEntry | None:
    """Return what keeps an open Task from moving (`waiting`) or from stalling (`scheduled`).

    `entries` are those of the Task's events, which include its stall notices.
    """
    found = await stores.graph.run_read(open_tasks.load_by_id, [task_id])
    if not found or not (found[0].responsible or found[0].role):
        return None
    task, about = found[0], f"Stall detection for {task_id}"
    agent = task.responsible[0] if task.responsible else task.role
    if alert := await stores.ledger.run_short_read(stalls.find_alert, task.id, task.version):
        answer = f"the operator has an alert: {split_alert_text(alert.text)[0]}"
        steps = [TraceStep(format_iso(alert.raised_at), "alert", alert.text)]
        return TraceEntry(about, agent, "", "waiting", answer, steps)
    if problem := await _describe_inactive_agent(stores, task, entries):
        answer = f"the Task is {task.state} and waits for {agent}, who {problem}"
        return TraceEntry(about, agent, "", "waiting", answer, [TraceStep(None, "state", answer)])
    schedule = await stores.graph.run_read(schedules.find_own_one_shot, task.responsible)
    if not schedule or not stores.settings.stall_timeout:
        return None
    answer = (
        f"{schedule.sender} has a pending {schedule.kind} ({quote_text(schedule.description)},"
        f" {schedule.id}), so its idle time does not count as a stall"
    )
    steps = [TraceStep(format_iso(schedule.created_at), "postponed", answer)]
    return TraceEntry(about, schedule.sender, "", "scheduled", answer, steps)


async def _describe_inactive_agent(
    stores: Stores, task: OpenTask, entries: Sequence[TraceEntry]
) -> str | None:
    """Return why the one agent that must move `task` does not, if that is known."""
    if task.role or len(task.responsible) != 1:
        return None
    (agent,), now = task.responsible, stores.clock.get_time()
    owned = await stores.graph.run_short_read(subscriptions.list_owned, agent)
    route_ids = {each.route for each in owned}
    activity = (await stores.ledger.run_read(load_activities, [agent], route_ids))[agent]
    if is_agent_gone(activity, now):
        return "is gone"
    state = activity.record.get_state(now)
    notice_prefix = f"STALL:{task.id}:{task.version}:"
    has_notice = any((each.source_event_id or "").startswith(notice_prefix) for each in entries)
    if has_notice and state in READY_STATES:
        return "has left it stalled"
    return _STOPPED_STATE_PHRASES.get(state)


async def add_note_steps(stores: Stores, trace: DeliveryTrace) -> None:
    """Add each move's shortened note. `build_trace` omits notes, as it also serves HTTP."""
    event_ids = {entry.source_event_id for entry in trace.entries if entry.source_event_id}
    moves = await stores.graph.run_read(notes.load_notes, event_ids)
    for entry in trace.entries:
        if move := moves.get(entry.source_event_id or ""):
            text = quote_text(move.note, MAX_NOTE_CHARACTERS)
            step = TraceStep(move.at, "note", f"{text}; see `wake-daemon task show {move.task_id}`")
            entry.steps.insert(1, step)
