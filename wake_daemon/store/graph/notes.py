"""The notes of Task moves. They are outside GraphLog, so they survive compaction.

A note is stored as a JSON string, because PostgreSQL's text type cannot hold NUL.
"""

from collections.abc import Collection

import msgspec

from wake_daemon.core.json_models import encode_json
from wake_daemon.core.mail import Mail
from wake_daemon.core.tasks import TaskMove, TaskSnapshot
from wake_daemon.store.db import Transaction

_TEXT_DECODER = msgspec.json.Decoder(str)


async def insert_note(tx: Transaction, event_id: str, move: TaskSnapshot, text: str) -> None:
    await tx.run_query(
        """INSERT INTO WakeNotes (event_id, task_id, actor, previous_state, new_state, moved_at,
        text_json) VALUES (?, ?, ?, ?, ?, ?, ?)""",
        event_id,
        move.task_id,
        move.actor,
        move.previous_state,
        move.new_state,
        move.last_modified_at,
        encode_json(text),
    )


async def delete_notes(tx: Transaction, task_id: str, actor: str) -> None:
    await tx.run_query("DELETE FROM WakeNotes WHERE task_id = ? AND actor = ?", task_id, actor)


async def _select_notes(tx: Transaction, condition: str, value: object) -> list[TaskMove]:
    rows = await tx.run_query(
        f"""SELECT event_id, task_id, previous_state, new_state, actor, moved_at, text_json
        FROM WakeNotes WHERE {condition} ORDER BY id""",
        value,
    )
    return [
        TaskMove(event_id, task_id, previous, new, actor, at, _TEXT_DECODER.decode(text_json))
        for event_id, task_id, previous, new, actor, at, text_json in rows
    ]


async def list_task_notes(tx: Transaction, task_ids: list[str] | None) -> list[TaskMove]:
    return await _select_notes(tx, "task_id IN ?", task_ids) if task_ids else []


async def list_notes(tx: Transaction, task: Mail) -> list[TaskMove]:
    """Return the moves of `task` and its previous Tasks that have a note, oldest first."""
    moves = await list_task_notes(tx, [*(task.previous_task_ids or ()), task.message_id])
    # Neo retracts a Task without deleting its sender's notes.
    return [move for move in moves if not (task.retracted and move.actor == task.sender)]


async def load_notes(tx: Transaction, event_ids: Collection[str]) -> dict[str, TaskMove]:
    """Return the moves among `event_ids` that have a note, by event id."""
    moves = await _select_notes(tx, "event_id IN ?", list(event_ids)) if event_ids else ()
    return {move.source_event_id: move for move in moves}


async def load_note_texts(tx: Transaction, event_ids: Collection[str]) -> dict[str, str]:
    return {key: move.note or "" for key, move in (await load_notes(tx, event_ids)).items()}
