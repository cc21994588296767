"""What an event source declares about each type of event that it produces."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import structlog
from msgspec import Struct

from wake_daemon.core.errors import WakeError
from wake_daemon.core.events import Event
from wake_daemon.core.reasons import Reason
from wake_daemon.store.db import Transaction
from wake_daemon.store.stores import Stores

log = structlog.get_logger()


class ClaimedEvent(Struct, gc=False):
    id: int  # its row in the ledger
    event: Event
    route_id: str
    agent: str
    is_repeat: bool  # its turn failed, so the work may be unfinished although the mail was read


# The transaction is a read of the graph, just before the attempt.
FindStale = Callable[[Transaction, Stores, Sequence[ClaimedEvent]], Awaitable[Mapping[int, Reason]]]


class EventType(NamedTuple):
    # One line for a prompt. A user's text must pass through `quote_text` or `sanitize_line`.
    describe: Callable[[Event], str]
    # The reason, by `ClaimedEvent.id`, for each event that is no longer worth a turn.
    find_stale: FindStale | None = None


class EventTypes(dict[str, EventType]):
    """By `Event.kind`."""

    def describe_event(self, event: Event) -> str:
        """An event of a removed or faulty source must not block the others in its digest."""
        try:
            return self[event.kind].describe(event)
        except Exception:
            return event.kind

    async def find_stale_events(
        self, tx: Transaction, stores: Stores, events: Iterable[ClaimedEvent]
    ) -> dict[int, Reason]:
        events_by_kind: dict[str, list[ClaimedEvent]] = defaultdict(list)
        for claimed in events:
            events_by_kind[claimed.event.kind].append(claimed)
        reasons: dict[int, Reason] = {}
        for kind, event_type in self.items():
            try:
                if event_type.find_stale and kind in events_by_kind:
                    reasons |= await event_type.find_stale(tx, stores, events_by_kind[kind])
            except WakeError:
                raise
            except Exception:  # the event stays queued, so it would also stop each later daemon
                log.exception("find_stale failed, so its events count as current", kind=kind)
        return reasons
