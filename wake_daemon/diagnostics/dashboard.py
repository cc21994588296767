"""The dashboard's own data: its overview, the latest decisions and the Task board."""

from functools import partial

from wake_daemon.config.loader import format_store_flags
from wake_daemon.core.json_models import JsonModel
from wake_daemon.diagnostics.attention import Attention, build_attention
from wake_daemon.diagnostics.retractions import (
    load_output_filter,
    redact_events,
)
from wake_daemon.diagnostics.status import Status, get_status
from wake_daemon.engine.sources.registry import EVENT_TYPES
from wake_daemon.store.graph import board
from wake_daemon.store.ledger import timeline
from wake_daemon.store.stores import Stores


class Overview(JsonModel):
    """What every view of the dashboard polls, so that its header and its lists agree."""

    status: Status
    attention: Attention
    store_flags: str  # what a command needs to open the daemon's stores


async def load_overview(stores: Stores) -> Overview:
    status = await get_status(stores)
    attention = await build_attention(stores, status)
    return Overview(status, attention, format_store_flags(stores.settings))


async def load_timeline(stores: Stores) -> list[timeline.TimelineEntry]:
    entries = await stores.ledger.run_read(
        timeline.load_timeline, partial(redact_events, stores.graph), EVENT_TYPES.describe_event
    )
    output_filter = await load_output_filter(stores, ((each.agent, each.text) for each in entries))
    for entry in entries:
        entry.text = output_filter.redact_text(entry.text)
    return entries


async def load_task_board(stores: Stores) -> board.TaskBoard:
    return await stores.graph.run_read(board.load_board)
