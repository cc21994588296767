"""The table of timers and watches. It is in the graph, so a run and its message commit together."""

from collections.abc import Collection

import msgspec

from wake_daemon.core import names
from wake_daemon.core.drafts import Draft
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import OBJECT_DECODER, encode_json
from wake_daemon.core.mail import Message
from wake_daemon.core.schedules import MAX_SCHEDULES, SCHEDULE_PREFIX, Schedule
from wake_daemon.core.stale_events import get_stale_mail_reason
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, messages, traces
from wake_daemon.store.graph.schema import IS_OWN_ONE_SHOT, IS_WATCH

_COLUMNS = ", ".join(Schedule.__struct_fields__)


async def insert_schedule(tx: Transaction, schedule: Schedule, draft: Draft) -> None:
    await agents.lock_agent(tx, schedule.sender)
    query = "SELECT count(*) FROM WakeSchedules WHERE sender = ?"
    if await tx.fetch_value(query, schedule.sender) >= MAX_SCHEDULES:
        raise Refused(
            f"{schedule.sender} has {MAX_SCHEDULES:,} timers and watches, which is the limit;"
            f" cancel one with: wake-daemon schedule cancel ID --as {schedule.sender}"
        )
    values = (*msgspec.structs.astuple(schedule), encode_json(msgspec.structs.asdict(draft)))
    placeholders = ", ".join("?" * len(values))
    await tx.run_query(
        f"INSERT INTO WakeSchedules ({_COLUMNS}, draft_json) VALUES ({placeholders})", *values
    )


async def _select_schedules(tx: Transaction, clauses: str, *params: object) -> list[Schedule]:
    rows = await tx.run_query(f"SELECT {_COLUMNS} FROM WakeSchedules {clauses}", *params)
    return [Schedule(*row) for row in rows]


async def find_schedule(tx: Transaction, schedule_id: str) -> Schedule | None:
    return next(iter(await _select_schedules(tx, "WHERE id = ?", schedule_id)), None)


async def list_schedules(
    tx: Transaction, limit: int, *, sender: str | None = None, recipient: str | None = None
) -> list[Schedule]:
    """Return the schedules that are due first: all, or those of `sender` or to `recipient`."""
    order = "ORDER BY due_at LIMIT ?"
    if sender:
        return await _select_schedules(tx, f"WHERE sender = ? {order}", sender, limit)
    if recipient:
        return await _select_schedules(tx, f"WHERE recipient = ? {order}", recipient, limit)
    return await _select_schedules(tx, order, limit)


async def count_schedules(tx: Transaction) -> tuple[int, int]:
    """Return the numbers of timers and of watches."""
    watch_count = await tx.fetch_value(f"SELECT count(*) FROM WakeSchedules WHERE {IS_WATCH}")
    return await tx.fetch_value("SELECT count(*) FROM WakeSchedules") - watch_count, watch_count


async def find_ids_by_prefix(
    tx: Transaction, given_id: str, sender: str | None = None
) -> list[str]:
    """Return the first ids that start with `given_id`, in which `SCHEDULE:` is optional."""
    if not (id_start := names.strip_type_prefix(given_id, SCHEDULE_PREFIX).lower()):
        return []
    return await tx.fetch_column(
        f"""SELECT id FROM WakeSchedules WHERE id >= ? AND id < ? AND sender = coalesce(?, sender)
        ORDER BY id LIMIT {names.MAX_LISTED_MATCHES + 1}""",
        SCHEDULE_PREFIX + id_start,
        f"{SCHEDULE_PREFIX}{id_start}~",
        sender,
    )


async def list_timers_run_after(tx: Transaction, time: float) -> list[Schedule]:
    """Return the recurring timers whose last run, or else whose creation, is after `time`."""
    return await _select_schedules(
        tx,
        """WHERE due_at > ?1 AND coalesce(last_run_at, created_at) > ?1
        AND (interval_seconds IS NOT NULL OR cron IS NOT NULL)""",
        time,
    )


async def get_next_due_time(tx: Transaction) -> float | None:
    due_at: float | None = await tx.fetch_value(
        "SELECT due_at FROM WakeSchedules ORDER BY due_at LIMIT 1"
    )
    return due_at


async def list_due_schedules(tx: Transaction, now: float, limit: int) -> list[Schedule]:
    return await _select_schedules(tx, "WHERE due_at <= ? ORDER BY due_at LIMIT ?", now, limit)


async def lock_unchanged_schedules(tx: Transaction, schedules: list[Schedule]) -> list[Schedule]:
    """Return those of `schedules` that have not been run, renewed or canceled since their read."""
    by_id = {schedule.id: schedule for schedule in schedules}
    locked = await _select_schedules(tx, "WHERE id IN ? ORDER BY id FOR UPDATE", list(by_id))
    unchanged = [schedule for schedule in locked if schedule == by_id[schedule.id]]
    return sorted(unchanged, key=lambda schedule: schedule.due_at)


async def save_run(tx: Transaction, schedule: Schedule) -> None:
    await tx.run_query(
        """UPDATE WakeSchedules SET due_at = ?, last_run_at = ?, last_message_id = ?,
        skipped_count = ?, last_error = ? WHERE id = ?""",
        schedule.due_at,
        schedule.last_run_at,
        schedule.last_message_id,
        schedule.skipped_count,
        schedule.last_error,
        schedule.id,
    )


async def set_due_time(tx: Transaction, schedule_id: str, due_at: float) -> None:
    await tx.run_query("UPDATE WakeSchedules SET due_at = ? WHERE id = ?", due_at, schedule_id)


async def delete_schedule(tx: Transaction, schedule_id: str) -> bool:
    """Return whether the schedule existed."""
    query = "DELETE FROM WakeSchedules WHERE id = ? RETURNING 1"
    return bool(await tx.run_query(query, schedule_id))


async def delete_agent_schedules(tx: Transaction, agent: str) -> list[str]:
    """Delete the schedules from and to `agent`, and return their ids."""
    query = "DELETE FROM WakeSchedules WHERE sender = ?1 OR recipient = ?1 RETURNING id"
    return await tx.fetch_column(query, agent)


async def load_draft(tx: Transaction, schedule_id: str) -> Draft:
    query = "SELECT draft_json FROM WakeSchedules WHERE id = ?"
    return Draft(**OBJECT_DECODER.decode(await tx.fetch_value(query, schedule_id)))


async def filter_waiting_agents(tx: Transaction, agent_ids: Collection[str]) -> set[str]:
    """Return those of `agent_ids` that have a watch or a one-shot timer addressed to themselves."""
    query = f"SELECT DISTINCT sender FROM WakeSchedules WHERE {IS_OWN_ONE_SHOT} AND sender IN ?"
    return set(await tx.fetch_column(query, list(agent_ids)))


async def find_own_one_shot(tx: Transaction, agent_ids: Collection[str]) -> Schedule | None:
    """Return a schedule for which `filter_waiting_agents` selects one of `agent_ids`."""
    clauses = f"WHERE {IS_OWN_ONE_SHOT} AND sender IN ? LIMIT 1"
    return next(iter(await _select_schedules(tx, clauses, list(agent_ids))), None)


async def load_unread_flags(
    tx: Transaction, message_ids: Collection[str]
) -> dict[str, dict[str, bool]]:
    """Return, by message id and recipient, whether the message is unread and in the inbox."""
    flags: dict[str, dict[str, bool]] = {}
    for message_id, message in (await messages.load_messages(tx, message_ids)).items():
        if isinstance(message, Message):
            if names.is_role(message.to) and message.is_submitted_task:  # it may have no offer yet
                flags[message_id] = {str(message.to): True}
            for agent in await traces.list_recipients(tx, message_id):
                receipt = (await messages.load_receipts(tx, [message_id], agent)).get(message_id)
                is_unread = not get_stale_mail_reason(message, receipt)
                flags.setdefault(message_id, {})[agent] = is_unread
    return flags
