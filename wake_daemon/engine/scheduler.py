"""Sends the messages of due timers, and of watches whose lease has expired."""

import math
from contextlib import suppress

import structlog
from msgspec.structs import replace

from wake_daemon.config.settings import Settings
from wake_daemon.core import names, timers
from wake_daemon.core.drafts import Draft
from wake_daemon.core.errors import Refused
from wake_daemon.core.offers import DeliveryStage
from wake_daemon.core.prompt import quote_text
from wake_daemon.core.schedules import MAX_SCHEDULES, Schedule
from wake_daemon.services import sending
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import rows, schedules
from wake_daemon.store.ledger import activity, alerts
from wake_daemon.store.stores import Stores
from wake_daemon.system.clock import Clock, JumpDetector

BATCH_SIZE = 50
CLOCK_CORRECTION_SECONDS = 3 * 3600  # as in Debian's cron


class Scheduler:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._jump_detector = JumpDetector(stores.clock)
        self._needs_rewind = True  # the clock may have been set back before this start

    async def run_due_schedules(self) -> float:
        """Run one batch, and return the time at which to call again, or infinity."""
        stores, graph, now = self._stores, self._stores.graph, self._stores.clock.get_time()
        await self._handle_clock_jump(now)
        next_due_at = await graph.run_short_read(schedules.get_next_due_time)
        if next_due_at is None or next_due_at > now:
            return next_due_at or math.inf
        due = await graph.run_short_read(schedules.list_due_schedules, now, BATCH_SIZE)
        pending_ids = await self._filter_pending_messages(
            [schedule.last_message_id for schedule in due if schedule.last_message_id]
        )
        for schedule in await graph.run_write(_run_batch, stores.settings, due, pending_ids, now):
            text = _describe_refusal(schedule)
            structlog.get_logger().warning("a scheduled message was refused", cause=text)
            await stores.ledger.run_write(alerts.add_notice, "timer", schedule.sender, text, now)
        return now

    async def _handle_clock_jump(self, now: float) -> None:
        """Rewind timers that ran by a clock far ahead, or they would be silent until that time."""
        self._needs_rewind |= self._jump_detector.measure_jump() < 0
        if self._needs_rewind:
            graph, cutoff = self._stores.graph, now + CLOCK_CORRECTION_SECONDS
            if future_timers := await graph.run_read(schedules.list_timers_run_after, cutoff):
                await graph.run_write(_rewind_timers, future_timers, self._stores.clock)
            self._needs_rewind = False

    async def _filter_pending_messages(self, message_ids: list[str]) -> set[str]:
        """Return those of `message_ids` that are still pending for every recipient."""
        if not message_ids:
            return set()
        deliveries = await self._stores.ledger.run_short_read(activity.load_deliveries, message_ids)
        unread = await self._stores.graph.run_short_read(schedules.load_unread_flags, message_ids)

        def is_pending(message_id: str, agent: str) -> bool:
            stages = {each.stage for each in deliveries.get((message_id, agent), ())}
            if DeliveryStage.RUNNING in stages or DeliveryStage.FAILED in stages:
                return True
            # A queued wake for mail that has been read will be dropped.
            return unread[message_id][agent] and (not stages or DeliveryStage.QUEUED in stages)

        return {key for key in unread if all(is_pending(key, agent) for agent in unread[key])}


async def list_next_message_ids(tx: Transaction, sender: str, now: float) -> set[str]:
    """Return the ids of the messages that the next runs of `sender`'s schedules will send."""
    pending = await schedules.list_schedules(tx, MAX_SCHEDULES, sender=sender)
    return {timers.derive_run_id(schedule, now) for schedule in pending}


async def _rewind_timers(tx: Transaction, candidates: list[Schedule], clock: Clock) -> None:
    for timer in await schedules.lock_unchanged_schedules(tx, candidates):
        now = clock.get_time()  # it may have jumped forward since `candidates` were selected
        if (timer.last_run_at or timer.created_at) > now + CLOCK_CORRECTION_SECONDS:
            due_at = timers.find_next_due_time(timer, now) or math.inf
            await schedules.set_due_time(tx, timer.id, min(due_at, timer.due_at))


async def _run_batch(
    tx: Transaction, settings: Settings, due: list[Schedule], pending_ids: set[str], now: float
) -> list[Schedule]:
    """Run each of `due`, and return those that have begun to be refused."""
    newly_refused = []
    for schedule in await schedules.lock_unchanged_schedules(tx, due):
        had_error, message_id = bool(schedule.last_error), timers.derive_run_id(schedule, now)
        try:
            if schedule.last_message_id in pending_ids:
                schedule.skipped_count += 1
            else:
                draft = await schedules.load_draft(tx, schedule.id)
                await _send_once(tx, settings, schedule.sender, draft, message_id, now)
                schedule.last_message_id, schedule.last_error = message_id, None
                schedule.skipped_count = 0
        except Refused as error:
            schedule.last_error = str(error)
            if not had_error:
                newly_refused.append(schedule)
                await _notify_sender(tx, settings, schedule, message_id, now)
        if (next_due_at := timers.find_next_due_time(schedule, now)) is None:
            await schedules.delete_schedule(tx, schedule.id)
        else:
            await schedules.save_run(tx, replace(schedule, due_at=next_due_at, last_run_at=now))
    return newly_refused


async def _send_once(
    tx: Transaction, settings: Settings, sender: str, draft: Draft, message_id: str, now: float
) -> None:
    if not await rows.has_node(tx, message_id):  # a rewound timer repeats a due time
        async with tx.open_savepoint():
            await sending.insert_draft(tx, settings, sender, draft, now, message_id)


async def _notify_sender(
    tx: Transaction, settings: Settings, schedule: Schedule, message_id: str, now: float
) -> None:
    outcome = "It is tried again at each run." if schedule.is_recurring else "It has ended."
    subject = f"Not sent: {quote_text(schedule.description, 200)}"
    notice = Draft(schedule.sender, subject, f"{_describe_refusal(schedule)}. {outcome}")
    with suppress(Refused):  # the sender no longer exists, and only the operator is alerted
        open_settings = replace(settings, reply_policy="open")
        await _send_once(tx, open_settings, names.SYSTEM, notice, message_id, now)


def _describe_refusal(schedule: Schedule) -> str:
    return (
        f"{schedule.sender}'s {schedule.kind} {schedule.id} could not send to"
        f" {schedule.recipient}: {schedule.last_error}"
    )
