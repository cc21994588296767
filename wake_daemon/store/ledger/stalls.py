"""How far each stalled Task has been escalated."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from wake_daemon.core.stalls import Escalation, OpenTask, Stage
from wake_daemon.store.db import Transaction

TaskVersion = tuple[str, str]  # a Task's id, and its `OpenTask.version`


class StallAlert(NamedTuple):
    """A stall that has been escalated to the operator."""

    task_id: str
    version: str
    raised_at: float
    text: str


async def load_escalations(tx: Transaction) -> dict[TaskVersion, Escalation]:
    rows = await tx.run_query("SELECT task_id, version, stage, notified_at FROM stalls")
    return {
        (task_id, version): Escalation(Stage(stage), notified_at)
        for task_id, version, stage, notified_at in rows
    }


async def save_escalations(
    tx: Transaction, rows: Sequence[tuple[OpenTask, Escalation, str | None]]
) -> None:
    """Each row ends with the text of its alert, if it has one."""
    await tx.run_for_each(
        """INSERT INTO stalls (task_id, version, stage, notified_at, alert_text)
        VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (task_id, version)
        DO UPDATE SET stage = ?3, notified_at = ?4, alert_text = ?5""",
        [(task.id, task.version, int(stage), at, text) for task, (stage, at), text in rows],
    )


async def _select_alerts(tx: Transaction, clauses: str, *params: object) -> list[StallAlert]:
    query = f"""SELECT task_id, version, notified_at, alert_text FROM stalls
        WHERE alert_text IS NOT NULL {clauses}"""
    return list(map(StallAlert._make, await tx.run_query(query, *params)))


async def list_alerts(tx: Transaction, limit: int) -> list[StallAlert]:
    """Return the `limit` oldest."""
    return await _select_alerts(tx, f"ORDER BY notified_at, task_id LIMIT {limit:d}")


async def find_alert(tx: Transaction, task_id: str, version: str) -> StallAlert | None:
    matches = await _select_alerts(tx, "AND task_id = ? AND version = ?", task_id, version)
    return matches[0] if matches else None


async def delete_escalations(tx: Transaction, keys: Collection[TaskVersion]) -> None:
    await tx.run_for_each("DELETE FROM stalls WHERE task_id = ? AND version = ?", list(keys))
