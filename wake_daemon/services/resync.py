"""Rereading of the log: resync returns events to a caller, and replay rewinds the daemon."""

from ulid import ULID

from wake_daemon.core import evaluator, limits
from wake_daemon.core.errors import Refused
from wake_daemon.core.events import build_envelope
from wake_daemon.core.json_models import EventJson, Json, JsonModel
from wake_daemon.core.log_position import LogChange, LogPosition, detect_log_change
from wake_daemon.core.subscriptions import SubscriptionIndex
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import log, subscriptions
from wake_daemon.store.ledger import checkpoints
from wake_daemon.store.stores import Stores

MAX_PAGE_ROWS = 10_000
MAX_EVENTS = 10_000


class ResyncResult(JsonModel):
    subscription_id: str
    events: list[EventJson]
    last_log_id: int
    events_replayed: int
    more: bool = False  # repeat the call with `since` set to `last_log_id`
    gap: bool = False  # some requested rows were trimmed from the log


class ReplayResult(JsonModel):
    previous_cursor: int
    cursor: int


async def resync_subscription(
    stores: Stores,
    subscription_id: str,
    since: int,
    owner: str | None = None,
    limit: int = MAX_EVENTS,
) -> ResyncResult:
    """Return at most `limit` events that the subscription matches after the log id `since`."""
    limits.validate_range("the log id", since, 0, limits.MAX_LOG_ID)
    subscription = await stores.graph.run_short_read(
        subscriptions.get_subscription, subscription_id, owner
    )
    index = SubscriptionIndex([subscription])
    cursor = await stores.ledger.run_short_read(checkpoints.get_cursor) or LogPosition()
    now, summary = stores.format_now(), await stores.graph.run_short_read(log.summarize_log)
    envelopes: dict[str, Json] = {}

    async def read_page(tx: Transaction, after_log_id: int) -> int:
        # The page grows while matches are sparse.
        row_count = min(MAX_PAGE_ROWS, max(4 * limit, after_log_id - since))
        end_log_id = (await log.find_page_end(tx, after_log_id, row_count, summary)).log_id
        page = await log.load_page(tx, after_log_id, end_log_id, index)
        for _, event in evaluator.evaluate_page(page, index, cursor.forks, now).matches:
            if event.source_id not in envelopes:
                envelopes[event.source_id] = build_envelope(
                    event, str(ULID()), subscription.owner, subscription.id, now
                )
                if len(envelopes) == limit:
                    return event.log_id
        return end_log_id

    last_log_id = since
    while last_log_id < summary.head and len(envelopes) < limit:
        last_log_id = await stores.graph.run_read(read_page, last_log_id)
    return ResyncResult(
        subscription.id,
        list(envelopes.values()),
        last_log_id,
        events_replayed=len(envelopes),
        more=last_log_id < summary.head,
        gap=since < summary.first - 1,
    )


async def replay_log(stores: Stores, start: int) -> ReplayResult:
    """Rewind the daemon's cursor to the log id `start`. The ledger deduplicates the events."""
    limits.validate_range("the log id", start, 0, limits.MAX_LOG_ID)
    cursor = await stores.ledger.run_short_read(checkpoints.get_cursor) or LogPosition()
    summary = await stores.graph.run_short_read(log.summarize_log, cursor.log_id)
    if detect_log_change(cursor, summary)[0] is LogChange.REWOUND:
        # The daemon will reread the whole log. A new cursor would prevent it detecting the rewind.
        return ReplayResult(cursor.log_id, summary.first - 1)
    position = await stores.graph.run_short_read(log.find_position, start - 1)
    target = position or LogPosition(summary.first - 1)

    async def rewind_cursor(tx: Transaction) -> ReplayResult:
        previous = await checkpoints.get_cursor(tx, lock=True) or LogPosition()
        if start > previous.log_id + 1:
            raise Refused(
                f"the cursor is at {previous.log_id}; a replay from {start} would skip rows"
            )
        if target.log_id < previous.log_id:
            await checkpoints.set_value(
                tx, "cursor", LogPosition(target.log_id, target.fingerprint, previous.forks)
            )
        return ReplayResult(previous.log_id, min(target.log_id, previous.log_id))

    return await stores.ledger.run_write(rewind_cursor)
