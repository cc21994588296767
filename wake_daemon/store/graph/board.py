"""Summaries of the team's work: the Task board, and what an all-idle nudge reports."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import field

from wake_daemon.core.json_models import Json, JsonModel
from wake_daemon.core.mail import Message
from wake_daemon.core.tasks import OPEN_TASK_STATES, TASK_STATES
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import listings, messages, tasks
from wake_daemon.store.graph.schema import EXPIRY, IS_MOVE, TASK_STATE, select_property

MAX_OPEN_TASKS, MAX_RECENT_MOVES = 100, 50
MAX_SCANNED_MOVES = 1_000
MAX_ENDED_TASKS = 50
MAX_LISTED = 20
MAX_UNREAD_COUNT = 1_000


class TaskCard(JsonModel):
    id: str
    subject: str
    state: str
    priority: str
    sender: str | None = field(name="from")
    to: str | None  # the assignee, or else the recipient
    sent_at: str | None
    moved_at: str | None = None


class TaskBoard(JsonModel):
    tasks: list[TaskCard]  # by latest state change, then newest first
    more: bool  # whether open Tasks were omitted


class EndedTasks(NamedTuple):
    cards: list[TaskCard]  # the latest MAX_ENDED_TASKS, newest first
    counts_by_state: dict[str, int]
    is_partial: bool


async def load_board(tx: Transaction) -> TaskBoard:
    moved_ids = await _list_moved_ids(tx, MAX_RECENT_MOVES)
    open_ids = await tx.fetch_column(  # ordered by the index key, to prevent a table scan
        f"""SELECT id FROM Nodes WHERE {tasks.IS_OPEN_TASK}
        ORDER BY {EXPIRY} LIMIT {MAX_OPEN_TASKS + 1}"""
    )
    cards = list((await _load_cards(tx, {*moved_ids, *open_ids[:MAX_OPEN_TASKS]})).values())
    cards.sort(key=lambda card: card.sent_at or "", reverse=True)
    cards.sort(
        key=lambda card: moved_ids.index(card.id) if card.id in moved_ids else MAX_RECENT_MOVES
    )
    return TaskBoard(cards, len(open_ids) > MAX_OPEN_TASKS)


async def _list_moved_ids(tx: Transaction, move_count: int) -> list[str]:
    return await tx.fetch_column(
        f"SELECT entity_id FROM GraphLog WHERE {IS_MOVE} ORDER BY log_id DESC LIMIT {move_count:d}"
    )


async def _load_cards(tx: Transaction, task_ids: Collection[str]) -> dict[str, TaskCard]:
    """Other writers do not validate a Task's fields, so each is converted to text."""
    return {
        task_id: TaskCard(
            task_id,
            message.subject or "",
            str(task.get("state")),
            message.priority or "normal",
            message.sender,
            str(task.get("assignee") or message.to or ""),
            message.sent_at,
            str(message.last_modified_at or "") or None,
        )
        for task_id, message in (await messages.load_messages(tx, task_ids)).items()
        if isinstance(message, Message) and (task := message.visible_task) is not None
    }


async def list_question_ids(tx: Transaction, limit: int) -> list[str]:
    """Return up to `limit` Tasks in InputRequired."""
    return await tx.fetch_column(  # ordered by the index key, to prevent a table scan
        f"""SELECT id FROM Nodes WHERE {tasks.IS_OPEN_TASK} AND {TASK_STATE} = 'InputRequired'
        ORDER BY {select_property("to")} LIMIT {limit:d}"""
    )


async def load_ended_tasks(tx: Transaction, since: str) -> EndedTasks:
    """Return the Tasks that ended at or after the canonical ISO time `since`."""
    states_by_id: dict[str, str] = {}
    before_id, scanned_count = 2**62, 0
    while scanned_count < MAX_SCANNED_MOVES:
        moves = await tx.run_query(
            f"""SELECT log_id, entity_id, $field(event_payload, newState),
                $field(event_payload, lastModifiedAt)
            FROM GraphLog WHERE {IS_MOVE} AND log_id < ?
            ORDER BY log_id DESC LIMIT {MAX_RECENT_MOVES}""",
            before_id,
        )
        recent = [(key, state) for _, key, state, at in moves if str(at or "") >= since]
        for task_id, state in recent:
            if state in TASK_STATES and state not in OPEN_TASK_STATES:
                states_by_id.setdefault(task_id, state)
        if len(recent) < len(moves):
            is_partial = False
            break
        if len(moves) < MAX_RECENT_MOVES:  # compaction removes the start of the log
            is_partial = (await tx.fetch_value("SELECT min(log_id) FROM GraphLog") or 1) > 1
            break
        before_id, scanned_count = moves[-1][0], scanned_count + len(moves)
    else:
        is_partial = True
    listed_ids = list(states_by_id)[:MAX_ENDED_TASKS]
    cards = await _load_cards(tx, listed_ids)
    listed_cards = [cards[task_id] for task_id in listed_ids if task_id in cards]
    return EndedTasks(listed_cards, dict(Counter(states_by_id.values())), is_partial)


async def find_pending_work(tx: Transaction, team: Sequence[str]) -> Json | None:
    """Return the nudge's payload fields, or None if no mail is unread and no Task is open."""
    counts = await listings.count_unread(tx, team, MAX_UNREAD_COUNT)
    unread = dict([(name, counts[name]) for name in team if counts.get(name)][:MAX_LISTED])
    open_tasks = [
        {"taskId": mail.message_id, "state": task["state"], "assignee": task.get("assignee")}
        for mail in await tasks.list_open_tasks(tx, MAX_LISTED)
        if (task := mail.task) and not mail.retracted
    ]
    lines = [f"{name} has {count} unread" for name, count in unread.items()]
    lines += [
        f"{task['taskId']} is {task['state']} with {task['assignee'] or 'nobody'}"
        for task in open_tasks
    ]
    return (
        {"summary": "; ".join(lines), "unread": unread, "openTasks": open_tasks} if lines else None
    )
