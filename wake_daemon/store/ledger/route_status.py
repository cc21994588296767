"""Each route's counters, for `status` and `why`."""

from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.reasons import BACKOFF_HOLDS, HoldKind, render_reason
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import Transaction


class RouteStatus(JsonModel, gc=False):
    id: str
    agent: str
    label: str
    host: str = ""
    waiting: int = 0  # events whose wake has not ended, including those that a turn is processing
    hold: str | None = None
    reason: str | None = None
    sending: bool = False
    dead: int = 0
    wakes: int = 0
    delivered: int = 0
    dropped: int = 0
    completed: int = 0  # turns, like the next two
    failed: int = 0
    interrupted: int = 0
    turns_saved: int = 0
    processing: bool = False  # a turn has its wake now
    waiting_since: str | None = None
    last_wake_at: str | None = None
    next_try_at: str | None = None
    unseen: bool = False  # its last wake was accepted, but no turn has been seen
    unserved: str | None = None  # why no daemon can deliver here

    @property
    def failing(self) -> bool:
        return self.hold in BACKOFF_HOLDS or self.is_disabled

    @property
    def is_disabled(self) -> bool:
        return self.hold == HoldKind.DISABLED


# One column for each field of RouteStatus, in order, except `unserved`.
_SELECT_ROUTES = """SELECT id, agent, label, host,
        pending_count + coalesce((SELECT CAST(sum(size) AS INTEGER) FROM digests
            WHERE route = r.id AND ended_at IS NULL), 0),
        hold, reason, claim_token IS NOT NULL,
        (SELECT count(*) FROM digests WHERE route = r.id AND state = 'dead'),
        wake_count, delivered_count, dropped_count,
        completed_turn_count, failed_turn_count, interrupted_turn_count, saved_turn_count,
        EXISTS (SELECT 1 FROM digests WHERE id = r.digest_id AND state = 'processing'),
        coalesce(held_since, oldest_at), last_wake_at,
        due_at, unseen_since IS NOT NULL
    FROM routes r"""


async def load_route_statuses(tx: Transaction, agent: str | None = None) -> dict[str, RouteStatus]:
    """Return every route that has ever existed, or those of `agent`, by id."""
    rows = await (
        tx.run_query(f"{_SELECT_ROUTES} WHERE agent = ?", agent)
        if agent
        else tx.run_query(_SELECT_ROUTES)
    )
    statuses = {}
    for *counters, waiting_since, last_wake_at, due_at, is_unseen in rows:
        route = RouteStatus(*counters)
        route.reason = render_reason(route.reason) or None
        if route.is_disabled and due_at is None and not route.sending:
            route.reason = f"{route.reason}; `wake-daemon resume {route.agent}` turns it back on"
        route.processing, route.unseen = bool(route.processing), bool(is_unseen)
        route.sending = bool(route.sending) and not route.processing
        route.waiting_since = format_iso(waiting_since) if route.waiting and waiting_since else None
        route.last_wake_at = format_iso(last_wake_at) if last_wake_at else None
        route.next_try_at = format_iso(due_at) if due_at else None
        statuses[route.id] = route
    return statuses
