"""`why`: resolves an id to its events and agents, and summarizes their entries in one answer."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import get_args

from wake_daemon.core import limits, names
from wake_daemon.core.agent_state import TEAM
from wake_daemon.core.errors import NotFound, Refused
from wake_daemon.core.log_position import LogPosition
from wake_daemon.core.mail import RETRACTED_TEXT, Message
from wake_daemon.core.schedules import SCHEDULE_PREFIX, derive_message_id
from wake_daemon.diagnostics import availability
from wake_daemon.diagnostics.retractions import load_output_filter, redact_events
from wake_daemon.diagnostics.trace.entries import build_event_entries, build_route_entries
from wake_daemon.diagnostics.trace.events import MAX_ENTRIES, EventLoader
from wake_daemon.diagnostics.trace.model import (
    AgentEvent,
    DeliveryTrace,
    TraceContext,
    TraceEntry,
    TraceOutcome,
)
from wake_daemon.diagnostics.trace.schedule_entries import build_schedule_entry
from wake_daemon.diagnostics.trace.task_entries import build_offer_entry, build_stall_entry
from wake_daemon.store.graph import agents, listings, log, messages, schedules, subscriptions
from wake_daemon.store.graph import traces as graph_traces
from wake_daemon.store.graph.mail_queries import MailQuery
from wake_daemon.store.graph.rows import has_node
from wake_daemon.store.ledger import checkpoints, delivery_state, streams, traces
from wake_daemon.store.stores import Stores

RECENT_MESSAGE_COUNT = 3  # traced for an agent


async def build_trace(stores: Stores, id: str, agent: str | None = None) -> DeliveryTrace:
    """Trace an agent, message, Task, sourceEventId or eventId; only for `agent`, if given."""
    if not (key := limits.validate_name("id", id.strip())):
        raise Refused(f"id must name a message, Task, event or agent, got {id!r}")
    agent = names.normalize_address(agent) if agent else None
    if agent:
        await stores.graph.run_short_read(agents.require_agents, agent, allow_removed=True)
    head = (await stores.graph.run_short_read(log.summarize_log)).head
    cursor = await stores.ledger.run_short_read(checkpoints.get_cursor) or LogPosition()
    trace = await _trace_id(EventLoader(stores, head, cursor, agent), key)
    await _add_subjects(stores, trace.entries)
    await _redact_command_output(stores, trace)
    return trace


async def _trace_id(loader: EventLoader, key: str) -> DeliveryTrace:
    """Try each kind of id in turn, and last `key` as a prefix."""
    graph, ledger = loader.stores.graph, loader.stores.ledger
    message_id = names.normalize_message_id(key)
    if (events := await loader.load_mail_events(message_id)) is not None:
        return await _trace_message(loader, message_id, events)
    if row := await graph.run_short_read(graph_traces.find_row, key, loader.head):
        return await _trace_events(loader, key, "event", await loader.load_row_events(row))
    if records := await ledger.run_read(traces.find_by_source, key):
        return await _trace_events(loader, key, "event", await loader.load_ledger_events(records))
    if streamed := await ledger.run_read(streams.find_by_source, key):
        event = next(iter(streamed.values())).event
        await redact_events(graph, [event])
        events = await loader.load_agent_events(event, streamed)
        return await _trace_events(loader, key, "event", events)
    if records := await ledger.run_read(traces.find_by_wake, key.upper(), MAX_ENTRIES):
        loader.is_partial = len(records) == MAX_ENTRIES
        return await _trace_events(loader, key, "wake", await loader.load_ledger_events(records))
    if schedule := await graph.run_short_read(schedules.find_schedule, key):
        entry = build_schedule_entry(schedule, await _load_context(loader, []))
        return DeliveryTrace(key, schedule.kind, entry.answer, [entry])
    if key.startswith(SCHEDULE_PREFIX):
        message_id = derive_message_id(key)  # exists if it is a one-shot that has run
        if await graph.run_short_read(has_node, message_id):
            return await _trace_id(loader, message_id)
    named_agents = await graph.run_short_read(agents.filter_agents, [f"@{key}"])
    if key.startswith("@") or named_agents:
        return await _trace_agent(loader, names.normalize_address(key))
    return await _trace_id(loader, await _resolve_prefix(loader.stores, key))


async def _trace_events(
    loader: EventLoader, key: str, kind: str, events: Sequence[AgentEvent]
) -> DeliveryTrace:
    context = await _load_context(loader, {each.agent for each in events})
    entries = await loader.stores.ledger.run_read(build_event_entries, events, context)
    if entries:
        answer = _summarize_entries(_select_current(entries) if kind == "task" else entries)
    elif loader.agent_filter:
        answer = f"it does not concern {loader.agent_filter}"
    else:
        answer = "it concerns no agent"
    return DeliveryTrace(key, kind, answer, entries, loader.is_partial)


async def _trace_message(
    loader: EventLoader, message_id: str, mail_events: list[AgentEvent]
) -> DeliveryTrace:
    stores, task_events = loader.stores, await loader.load_task_events(message_id)
    is_task = task_events or any(each.event.payload.get("isTask") for each in mail_events)
    trace = await _trace_events(
        loader, message_id, "task" if is_task else "message", mail_events + task_events
    )
    daemons = await availability.get_daemon_availability(stores)
    offer = await stores.graph.run_read(build_offer_entry, message_id, daemons.halt_reason)
    if offer and not loader.agent_filter:
        trace.kind, trace.answer = "task", offer.answer
        trace.entries.append(offer)
    stall = await build_stall_entry(stores, message_id, trace.entries)
    if stall and loader.agent_filter in (None, stall.agent):
        trace.entries.append(stall)
        if stall.outcome == "waiting":
            trace.answer = f"{stall.answer}; {trace.answer}"
        else:
            trace.answer = f"{trace.answer}; {stall.answer}"
    return trace


async def _trace_agent(loader: EventLoader, name: str) -> DeliveryTrace:
    graph, ledger = loader.stores.graph, loader.stores.ledger
    await graph.run_short_read(agents.require_agents, name, allow_removed=True)
    loader.agent_filter = name
    context = await _load_context(loader, [name])
    query = MailQuery(owner=name, limit=RECENT_MESSAGE_COUNT)
    events = []
    for mail in reversed(await graph.run_read(listings.find_mail, query)):
        events += await loader.load_mail_events(mail.message_id) or []
    mail_entries = await ledger.run_read(build_event_entries, events, context)
    route_entries = await ledger.run_read(build_route_entries, name, context)
    pending = await graph.run_read(schedules.list_schedules, MAX_ENTRIES, recipient=name)
    schedule_entries = [build_schedule_entry(schedule, context) for schedule in pending]

    answer = _select_agent_answer(route_entries, mail_entries)
    if schedule_entries:
        answer += f"; {schedule_entries[0].answer}"
    if await graph.run_short_read(agents.filter_removed_agents, [name]):
        answer = f"{name} was removed; `wake-daemon agent add {name}` restores it"
    return DeliveryTrace(name, "agent", answer, mail_entries + schedule_entries + route_entries)


def _select_agent_answer(route_entries: list[TraceEntry], mail_entries: list[TraceEntry]) -> str:
    """Choose among the served routes, and the last message if none of them queued it."""
    candidates = [each for each in route_entries if each.outcome != "unmatched"]
    if not candidates:
        return route_entries[0].answer
    if mail_entries and not mail_entries[-1].route and mail_entries[-1].outcome != "dropped":
        candidates.append(mail_entries[-1])
    return _find_most_severe(candidates).answer


def _select_current(task_entries: list[TraceEntry]) -> list[TraceEntry]:
    """Return the entries of a Task's last event, and of earlier ones that are undelivered."""
    last_id = task_entries[-1].source_event_id
    return [
        each
        for each in task_entries
        if each.source_event_id == last_id or each.outcome in ("dead", "waiting")
    ]


def _summarize_entries(entries: list[TraceEntry]) -> str:
    if len(entries) == 1:
        return entries[0].answer
    counts = Counter(each.outcome for each in entries)
    totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    return f"{_find_most_severe(entries).answer} (of those shown: {totals})"


def _find_most_severe(entries: Sequence[TraceEntry]) -> TraceEntry:
    return min(entries, key=lambda entry: get_args(TraceOutcome).index(entry.outcome))


async def _resolve_prefix(stores: Stores, prefix: str) -> str:
    """Return the one message id, sourceEventId, eventId or schedule id that extends `prefix`."""
    matches = await stores.graph.run_read(messages.find_ids_by_prefix, prefix)
    matches += await stores.graph.run_read(graph_traces.find_source_ids_by_prefix, prefix)
    matches += await stores.ledger.run_read(traces.find_ids_by_prefix, prefix)
    matches += await stores.graph.run_read(schedules.find_ids_by_prefix, prefix)
    if not matches and prefix.upper().startswith(SCHEDULE_PREFIX):
        raise NotFound(
            f"no pending timer or watch has the id {prefix}; if it existed, it was canceled or"
            " has run, and `wake-daemon log` shows the mail that it sent"
        )
    if matches in ([], [prefix]):
        raise NotFound(
            f"no message, Task, event or agent has the id {prefix}; an eventId is deleted"
            " after keep_history, and neither one from resync nor a canceled timer is stored"
        )
    return names.get_unique_match("id", prefix, matches)


async def _load_context(loader: EventLoader, owners: Collection[str]) -> TraceContext:
    stores, by_owner = loader.stores, {}
    for name in owners:
        by_owner[name] = await stores.graph.run_short_read(subscriptions.list_owned, name)
    now = stores.clock.get_time()
    return TraceContext(
        now=now,
        daemons=await availability.get_daemon_availability(stores),
        cursor_log_id=loader.cursor.log_id,
        history_start=now - stores.settings.keep_history,
        subscriptions=by_owner,
        agents=await stores.ledger.run_read(delivery_state.load_agents, [TEAM, *owners]),
    )


async def _add_subjects(stores: Stores, entries: Sequence[TraceEntry]) -> None:
    source_ids = {entry.source_event_id or "" for entry in entries}
    mail = await stores.graph.run_short_read(messages.load_messages, source_ids)
    for entry in entries:
        if isinstance(message := mail.get(entry.source_event_id or ""), Message):
            entry.subject = RETRACTED_TEXT if message.retracted else message.subject


async def _redact_command_output(stores: Stores, trace: DeliveryTrace) -> None:
    texts = [(entry.agent, entry.answer) for entry in trace.entries]
    texts += [(entry.agent, step.text) for entry in trace.entries for step in entry.steps]
    output_filter = await load_output_filter(stores, texts)
    trace.answer = output_filter.redact_text(trace.answer)
    for entry in trace.entries:
        entry.answer = output_filter.redact_text(entry.answer)
        for step in entry.steps:
            step.text = output_filter.redact_text(step.text)
