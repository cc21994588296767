"""Creating, listing and canceling timers and watches."""

import uuid

from msgspec.structs import replace

from wake_daemon.config.settings import Settings
from wake_daemon.core import limits, names
from wake_daemon.core.drafts import Draft
from wake_daemon.core.mail import SendResult
from wake_daemon.core.schedules import (
    SCHEDULE_PREFIX,
    CancelResult,
    Schedule,
    ScheduleDetails,
    build_schedule_details,
    derive_message_id,
)
from wake_daemon.core.timers import Timing, build_timer
from wake_daemon.services import sending
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, messages, schedules
from wake_daemon.store.stores import Stores
from wake_daemon.system.timezone import find_local_zone_name


async def add_schedule(
    tx: Transaction, settings: Settings, schedule: Schedule, draft: Draft
) -> None:
    """Store `schedule`, unless its sender could not send `draft` now."""
    async with tx.open_savepoint(is_dry_run=True):
        await sending.insert_draft(tx, settings, schedule.sender, draft, schedule.created_at)
    if draft.reply_to:  # a prefix can become ambiguous before the run
        parent_id = await messages.resolve_message_id(tx, draft.reply_to, schedule.sender)
        draft = replace(draft, reply_to=parent_id)
    await schedules.insert_schedule(tx, schedule, draft)


async def finish_watch(
    tx: Transaction, settings: Settings, watch: Schedule, result: Draft, now: float
) -> SendResult | None:
    """Replace `watch` with the message `result`. Return None if its row no longer exists."""
    if not await schedules.delete_schedule(tx, watch.id):
        return None
    # The id of the watch's own message, which a restored graph would send.
    message_id = derive_message_id(watch.id)
    return await sending.insert_draft(tx, settings, watch.sender, result, now, message_id)


async def create_timer(
    stores: Stores, sender: str, draft: Draft, timing: Timing, key: str | None
) -> ScheduleDetails:
    schedule_id, local_zone = f"{SCHEDULE_PREFIX}{uuid.uuid4()}", find_local_zone_name()
    await stores.upgrade_graph()
    now = stores.clock.get_time()

    async def insert_timer(tx: Transaction) -> ScheduleDetails:
        # Validated after the key's lookup, so that a repeat succeeds once `at` has passed.
        timer = build_timer(schedule_id, sender, draft, timing, local_zone, now)
        await add_schedule(tx, stores.settings, timer, draft)
        return build_schedule_details(timer)

    timing_text = ascii(timing)  # not yet validated, so it may not be encodable as JSON
    return await sending.write_once(
        stores, sender, key, draft, timing_text, insert_timer, ScheduleDetails
    )


async def list_schedules(stores: Stores, sender: str | None) -> list[ScheduleDetails]:
    """Return the timers and watches of `sender`, or of all agents if it is None."""
    await stores.upgrade_graph()
    if sender:
        await stores.graph.run_short_read(agents.require_agents, sender)
    rows = await stores.graph.run_read(schedules.list_schedules, limits.MAX_LOG_ID, sender=sender)
    return list(map(build_schedule_details, rows))


async def cancel_schedule(stores: Stores, sender: str, given_id: str) -> CancelResult:
    given_id = limits.validate_name("schedule id", given_id.strip())

    async def delete_schedule(tx: Transaction) -> str:
        await agents.require_agents(tx, sender)
        matches = await schedules.find_ids_by_prefix(tx, given_id, sender)
        if len(matches) == 1 and not await schedules.delete_schedule(tx, matches[0]):
            matches = []  # on PostgreSQL, its run committed first
        return names.get_unique_match(f"pending timer or watch of {sender}", given_id, matches)

    await stores.upgrade_graph()
    return CancelResult(await stores.graph.run_write(delete_schedule), "canceled")
