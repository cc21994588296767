"""What needs the operator now, each item with the actions that resolve it.

Unlike an alert, an item has no delay: it is listed for as long as its cause is recorded.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import field

from wake_daemon.core.alerts import AlertKey, split_alert_text
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.mail import Message
from wake_daemon.core.reasons import BACKOFF_HOLDS
from wake_daemon.core.stalls import OpenTask
from wake_daemon.core.times import format_iso
from wake_daemon.diagnostics import availability
from wake_daemon.diagnostics.retractions import load_output_filter, redact_events
from wake_daemon.diagnostics.status import SETTING_ALERT, AgentStatus, Status, get_status
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import board, messages, open_tasks
from wake_daemon.store.ledger import alerts, dead_letters, stalls
from wake_daemon.store.stores import Stores

MAX_ITEMS_PER_KIND = 50
MAX_EVENTS_PER_WAKE = 3
# In display order. Alerts of any other kind follow these.
_KINDS = (
    "daemon",
    "question",
    "blocked",
    "stalled",
    "budget",
    "limited",
    "failing",
    "dead",
    "disabled",
    "autostart",
    "gone",
    "unrouted",
    "paused",
)
_KINDS_WITHOUT_RESUME = ("blocked", "gone", "unseen", "long_turn")  # resolved in a terminal
Action = Literal["answer", "assign", "cancel", "resume", "retry", "dismiss"]


class MessageHeader(JsonModel):
    id: str
    subject: str
    sender: str | None = field(name="from")


class AttentionItem(JsonModel):
    id: str  # the same in every call, for as long as the cause lasts
    kind: str
    problem: str
    remedy: str  # commands are in backticks
    actions: list[Action] = []  # `resume` without `agent` is for the team
    agent: str | None = None
    since: str | None = None
    task_id: str | None = None
    event_id: str | None = None  # of a dead wake
    messages: list[MessageHeader] = []  # the Task, or the first messages and Tasks of a dead wake


class Attention(JsonModel):
    items: list[AttentionItem]
    more: bool  # questions, stalls or dead wakes past MAX_ITEMS_PER_KIND were omitted


async def get_attention(stores: Stores) -> Attention:
    return await build_attention(stores, await get_status(stores))


async def build_attention(stores: Stores, status: Status) -> Attention:
    """Like `get_attention`, for a caller that already has the `status`."""
    settings = stores.settings
    causes = await stores.ledger.run_read(
        alerts.find_causes, stores.clock.get_time(), settings.held_alert, settings.unseen_alert
    )
    stall_alerts = await stores.ledger.run_read(stalls.list_alerts, MAX_ITEMS_PER_KIND + 1)
    stalled_versions = {alert.task_id: alert.version for alert in stall_alerts}
    task_items, has_more_tasks = await stores.graph.run_read(_build_task_items, stalled_versions)
    dead_wakes = await stores.ledger.run_read(_load_dead_wakes)
    await redact_events(stores.graph, [event for each in dead_wakes.values() for event in each])
    items = [
        *await _build_daemon_items(stores, status),
        *task_items,
        *await stores.graph.run_read(_build_dead_items, dead_wakes),
        *(item for agent in status.agents for item in _build_agent_items(agent)),
    ]
    items += _build_alert_items(causes, status, {item.id for item in items})
    output_filter = await load_output_filter(stores, ((item.agent, item.problem) for item in items))
    for item in items:
        item.problem = output_filter.redact_text(item.problem)
    items.sort(key=lambda item: _KINDS.index(item.kind) if item.kind in _KINDS else len(_KINDS))
    return Attention(items, has_more_tasks or status.dead > len(dead_wakes))


async def _build_daemon_items(stores: Stores, status: Status) -> list[AttentionItem]:
    daemons = await availability.get_daemon_availability(stores)
    texts = [alert.text for alert in status.alerts if alert.kind == SETTING_ALERT]
    items = [
        AttentionItem(f"{SETTING_ALERT}:{index}", SETTING_ALERT, *split_alert_text(text))
        for index, text in enumerate(texts)
    ]
    if text := daemons.halt_reason or daemons.health_error:
        items.append(AttentionItem("daemon", "daemon", *split_alert_text(text)))
    return items


async def _build_task_items(
    tx: Transaction, stalled_versions: Mapping[str, str]
) -> tuple[list[AttentionItem], bool]:
    """Return the questions and the stalled Tasks, and whether some were omitted."""
    question_ids = await board.list_question_ids(tx, MAX_ITEMS_PER_KIND + 1)
    stalled_ids = list(stalled_versions)
    task_ids = {*question_ids[:MAX_ITEMS_PER_KIND], *stalled_ids[:MAX_ITEMS_PER_KIND]}
    tasks = await open_tasks.load_by_id(tx, task_ids)
    task_messages = await messages.load_messages(tx, [task.id for task in tasks])
    items = []
    for task in sorted(tasks, key=lambda task: (task.moved_at, task.id)):
        message = task_messages[task.id]
        assert isinstance(message, Message)
        if task.state == "InputRequired":
            item = _build_question_item(task, message)
        elif stalled_versions.get(task.id) == task.version:  # otherwise it has moved since
            item = _build_stall_item(task)
        else:
            continue
        item.since, item.task_id = format_iso(task.moved_at), task.id
        item.messages = [MessageHeader(task.id, message.subject or "", message.sender)]
        items.append(item)
    return items, max(len(question_ids), len(stalled_ids)) > MAX_ITEMS_PER_KIND


def _build_question_item(task: OpenTask, message: Message) -> AttentionItem:
    assignee = message.task.get("assignee")
    agent = assignee if isinstance(assignee, str) else None
    return AttentionItem(
        f"question:{task.id}",
        "question",
        f"{agent or 'its assignee'} needs input for a Task from {task.originator}",
        f"answer it with `wake-daemon task move {task.id} Working"
        f" --as {shlex.quote(task.originator)} --note TEXT`",
        actions=["answer", "assign", "cancel"],
        agent=agent,
    )


def _build_stall_item(task: OpenTask) -> AttentionItem:
    agent = task.responsible[0] if len(task.responsible) == 1 else None
    return AttentionItem(
        f"stalled:{task.id}",
        "stalled",
        f"the Task is still {task.state}, and {agent or 'every recipient'} has left it waiting",
        f"reassign it with `wake-daemon task assign {task.id}"
        f" --as {shlex.quote(task.originator)} --to @NAME`",
        actions=["assign", "cancel"],
        agent=agent,
    )


def _get_message_id(event: Event) -> str:
    """Return the id of the message or Task that `event` is about, or "" if there is none."""
    return event.payload.get("messageId") or event.payload.get("taskId") or ""


async def _load_dead_wakes(tx: Transaction) -> dict[dead_letters.DeadWake, list[Event]]:
    """Return each dead wake with its first events, oldest wake first."""
    events_by_wake = {}
    for wake in sorted(await dead_letters.list_dead_wakes(tx, MAX_ITEMS_PER_KIND)):
        queued = await dead_letters.load_events(tx, wake.id, MAX_EVENTS_PER_WAKE)
        events_by_wake[wake] = [each.event for each in queued]
    return events_by_wake


async def _build_dead_items(
    tx: Transaction, dead_wakes: Mapping[dead_letters.DeadWake, Sequence[Event]]
) -> list[AttentionItem]:
    message_ids = {_get_message_id(event) for events in dead_wakes.values() for event in events}
    headers = {
        message_id: MessageHeader(message_id, message.subject or "", message.sender)
        for message_id, message in (await messages.load_messages(tx, message_ids)).items()
        if isinstance(message, Message)
    }
    items = []
    for wake, events in dead_wakes.items():
        wake_ids = dict.fromkeys(_get_message_id(event) for event in events)
        wake_headers = [headers[key] for key in wake_ids if key in headers]
        content = f"{wake.event_count} events" if wake.event_count != 1 else "1 event"
        if events and not _get_message_id(events[0]):
            from wake_daemon.engine.sources.registry import EVENT_TYPES  # slow to import

            content += f" ({EVENT_TYPES.describe_event(events[0])})"
        items.append(
            AttentionItem(
                f"dead:{wake.id}",
                "dead",
                f"gave up on {content} for {wake.agent} by {wake.route_label}: {wake.reason}",
                f"correct the cause, and run `wake-daemon dead retry {wake.id}`",
                actions=["retry", "dismiss"],
                agent=wake.agent,
                since=format_iso(wake.died_at),
                event_id=wake.id,
                messages=wake_headers,
            )
        )
    return items


def _build_agent_items(agent: AgentStatus) -> Iterator[AttentionItem]:
    """Each item has the id of the alert for the same cause, so that the two are listed once."""
    name = agent.id
    resume_command = f"`wake-daemon resume {shlex.quote(name)}`"
    waiting_routes = [route for route in agent.routes if route.waiting]
    waiting_since = min(filter(None, (r.waiting_since for r in waiting_routes)), default=None)

    def build_item(kind: str, problem: str, remedy: str, *actions: Action) -> AttentionItem:
        return AttentionItem(
            f"{kind}:{name}",
            kind,
            problem,
            remedy,
            actions=list(actions),
            agent=name,
            since=waiting_since,
        )

    if agent.state == AgentState.BLOCKED:
        problem = f"{name} is waiting at a dialog ({agent.evidence})"
        yield build_item("blocked", problem, "answer it in the agent's terminal")
    elif agent.state == AgentState.LIMITED:
        problem = f"{name} is at a usage limit ({agent.evidence})"
        remedy = f"wait for the reset, or raise the limit and run {resume_command}"
        yield build_item("limited", problem, remedy, "resume")
    elif any(route.hold == AgentState.GONE for route in waiting_routes):
        yield build_item("gone", f"{name} is not running, and has a wake waiting", "start it again")
    if agent.paused and waiting_routes:
        problem = f"{name} is paused, and has a wake waiting"
        yield build_item("paused", problem, f"run {resume_command}", "resume")
    if (agent.unread or waiting_routes) and all(route.unserved for route in agent.routes):
        reason = agent.routes[0].unserved if agent.routes else "it has no route"
        problem = f"{name} has mail, and nothing can wake it: {reason}"
        yield build_item("unrouted", problem, availability.suggest_route(name))
    for route in waiting_routes:
        if route.hold in BACKOFF_HOLDS:  # a disabled route has an alert at once
            yield AttentionItem(
                f"failing:{route.id}",
                "failing",
                f"a wake for {name} by {route.label} is failing: {route.reason}",
                f"it is repeated after a delay, or at once with {resume_command}",
                actions=["resume"],
                agent=name,
                since=route.waiting_since,
            )


def _build_alert_items(
    causes: Mapping[AlertKey, str], status: Status, item_ids: set[str]
) -> Iterator[AttentionItem]:
    """Yield the alerts that no item covers. Their subject is an agent, a route or empty."""
    agents_by_subject = {route.id: route.agent for each in status.agents for route in each.routes}
    agents_by_subject |= {agent.id: agent.id for agent in status.agents}
    for (kind, subject), text in causes.items():
        is_covered = f"{kind}:{subject}" in item_ids or f"failing:{subject}" in item_ids
        if is_covered or kind in ("dead", "stalled"):
            continue
        agent = agents_by_subject.get(subject)
        is_about_team = not subject
        can_resume = is_about_team or (agent and kind not in _KINDS_WITHOUT_RESUME)
        yield AttentionItem(
            f"{kind}:{subject}",
            kind,
            *split_alert_text(text),
            actions=["resume"] if can_resume else [],
            agent=agent,
        )
