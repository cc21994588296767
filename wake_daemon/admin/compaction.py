"""Trims the log rows that the daemon has read."""

import asyncio

from wake_daemon.core import limits, times
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.log_position import LogChange, LogPosition, detect_log_change
from wake_daemon.services.mail_indexing import update_index
from wake_daemon.store.db.snapshots import ProgressCallback, ignore_progress
from wake_daemon.store.graph import log
from wake_daemon.store.graph.schema import is_neo_graph
from wake_daemon.store.ledger import checkpoints
from wake_daemon.store.mail_index import entries
from wake_daemon.store.stores import Stores

TRIM_BATCH_SIZE = 10_000


class CompactResult(JsonModel):
    removed: int
    first_log_id: int
    cursor: int


async def compact_log(
    stores: Stores, keep: int = 0, progress: ProgressCallback = ignore_progress
) -> CompactResult:
    """Delete the log rows below the cursor, except the last `keep`. Mail and Tasks remain."""
    limits.validate_range("the number of rows to keep", keep, 0, limits.MAX_LOG_ID)
    settings = stores.settings
    if await stores.graph.run_short_read(is_neo_graph) or settings.neo:
        raise Refused(
            f"{stores.graph.name} is Neo's, whose log has other readers; compact it with Neo"
        )
    # The all-idle nudge reads Task state changes only from the log.
    recent_since = times.format_iso(
        stores.clock.get_time() - settings.idle_threshold - settings.idle_cooldown
    )
    first_kept_id = (
        await stores.graph.run_read(log.find_oldest_recent_move, recent_since) or limits.MAX_LOG_ID
    )
    # Removing rows that the mail index has not read would force its rebuild.
    if (await stores.mail_index.run_short_read(entries.get_state)).cursor:
        await update_index(stores)
    removed_count = 0
    while True:
        # Read for each batch, because a replay may move the cursor back.
        cursor = await stores.ledger.run_short_read(checkpoints.get_cursor) or LogPosition()
        summary = await stores.graph.run_short_read(log.summarize_log, cursor.log_id)
        if detect_log_change(cursor, summary)[0] is LogChange.REWOUND:
            raise Refused("the cursor belongs to another copy of this log; run the daemon first")
        # The cursor's own row stays, because it is the cursor's fingerprint.
        first_kept_id = min(first_kept_id, cursor.log_id - keep)
        if summary.first >= first_kept_id:
            return CompactResult(removed_count, summary.first, cursor.log_id)
        progress("log rows removed", removed_count, removed_count + first_kept_id - summary.first)
        removed_count += await stores.graph.run_write(log.trim_log, first_kept_id, TRIM_BATCH_SIZE)
        await asyncio.sleep(0.015)  # lets other writers acquire the write lock
