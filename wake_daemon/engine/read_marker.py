"""Marks read the messages that a completed turn got in full."""

import asyncio
from contextlib import suppress

from wake_daemon.core.errors import Refused
from wake_daemon.core.subscriptions import SubscriptionIndex
from wake_daemon.core.times import get_aligned_delay
from wake_daemon.store.graph import messages
from wake_daemon.store.ledger import read_marks
from wake_daemon.store.stores import Stores

BATCH_SIZE = 200
INTERVAL_SECONDS = 1.0
UNSUBSCRIBED_INTERVAL_SECONDS = 5.0  # while there is no model route


async def apply_read_marks(stores: Stores, subscriptions: SubscriptionIndex) -> float:
    """Return the seconds until the next call. Marking twice, as after a crash, changes nothing."""

    async def apply_mark(mark: read_marks.ReadMark) -> None:
        with suppress(Refused):  # the message or the agent is no longer in the graph
            await stores.graph.run_write(
                messages.mark_event_read, mark.message_id, mark.agent, stores.format_now()
            )

    if not (marks := await stores.ledger.run_short_read(read_marks.list_marks, BATCH_SIZE)):
        interval = INTERVAL_SECONDS if subscriptions.model_ids else UNSUBSCRIBED_INTERVAL_SECONDS
        return get_aligned_delay(stores.clock.get_time(), interval)
    await asyncio.gather(*map(apply_mark, marks))  # they share commits
    await stores.ledger.run_write(read_marks.delete_marks, marks)
    return 0
