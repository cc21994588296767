"""The events of a digest.

They are assigned in the transaction that stores the digest's id, before its first attempt. That
is what lets a receiver recognise a repeat.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from msgspec import Struct

from wake_daemon.core.delivery import QueuedEvent
from wake_daemon.core.digest_body import count_fitting_events
from wake_daemon.core.digest_state import Digest
from wake_daemon.core.dispatch_plan import PlannedClaim
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import OBJECT_DECODER
from wake_daemon.core.reasons import Reason
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger.schema import IS_PENDING


class DigestEvents(NamedTuple):
    events: list[QueuedEvent]
    added_count: int  # the last this many were pending until now
    first_queued_at: float


class _EventRow(Struct, gc=False):
    route: str
    id: int
    subscription: str
    kind: str
    source_id: str
    log_id: int
    payload: str
    queued_at: float


async def load_digest_events(tx: Transaction, claims: Sequence[PlannedClaim]) -> list[DigestEvents]:
    """Return, for each claim, the digest's events and as many pending ones as fit."""
    rows_by_route: dict[str, list[_EventRow]] = defaultdict(list)

    async def load_rows(condition: str, *params: object) -> None:
        for row in await _load_rows(tx, condition, *params):
            rows_by_route[row.route].append(row)

    if digest_ids := [claim.digest.id for claim in claims if claim.digest]:
        await load_rows("digest IN ? AND dropped IS NULL ORDER BY digest, id", digest_ids)
    if route_ids := [c.route.id for c in claims if 0 < c.added_count == c.route.pending_count]:
        await load_rows(f"route IN ? AND {IS_PENDING} ORDER BY route, id", route_ids)
    for route, _, added_count in claims:
        if 0 < added_count < route.pending_count:
            await load_rows(
                f"route = ? AND {IS_PENDING} ORDER BY id LIMIT ?", route.id, added_count
            )
    return [_fit_events(claim, rows_by_route[claim.route.id]) for claim in claims]


def _fit_events(claim: PlannedClaim, rows: list[_EventRow]) -> DigestEvents:
    previous_size = claim.digest.size if claim.digest else 0
    if len(rows) > max(previous_size, 1) and not claim.route.starts_turn:
        name_size = len(claim.route.agent.encode())
        sizes = [len(row.payload.encode()) + 2 * len(row.source_id) + name_size for row in rows]
        rows = rows[: max(count_fitting_events(sizes, claim.route.is_for_model), previous_size)]
    return DigestEvents(list(map(_parse_row, rows)), len(rows) - previous_size, rows[0].queued_at)


def _parse_row(row: _EventRow) -> QueuedEvent:
    event = Event(row.kind, row.source_id, row.log_id, OBJECT_DECODER.decode(row.payload))
    return QueuedEvent(row.id, row.subscription, event)


async def _load_rows(tx: Transaction, condition: str, *params: object) -> list[_EventRow]:
    query = f"SELECT {', '.join(_EventRow.__struct_fields__)} FROM events WHERE {condition}"
    return list(starmap(_EventRow, await tx.run_query(query, *params)))


async def load_events(tx: Transaction, condition: str, *params: object) -> list[QueuedEvent]:
    return list(map(_parse_row, await _load_rows(tx, condition, *params)))


async def assign_events(tx: Transaction, contents: Mapping[Digest, DigestEvents]) -> None:
    await tx.run_for_each(
        f"UPDATE events SET digest = ? WHERE route = ? AND {IS_PENDING} AND id <= ?",
        [
            (digest.id, digest.route, content.events[-1].id)
            for digest, content in contents.items()
            if content.added_count
        ],
    )


async def requeue_events(tx: Transaction, digest_ids: Collection[str]) -> None:
    await tx.run_for_each(
        "UPDATE events SET digest = NULL WHERE digest = ? AND dropped IS NULL",
        [(digest_id,) for digest_id in digest_ids],
    )


async def defer_events(tx: Transaction, event_ids: Collection[int]) -> None:
    await tx.run_for_each(
        "UPDATE events SET digest = NULL, is_deferred = 1 WHERE id = ?",
        [(event_id,) for event_id in event_ids],
    )


async def release_deferred_events(tx: Transaction, route_ids: Sequence[str]) -> Counter[str]:
    """Make the deferred events of `route_ids` pending. Return their number by route."""
    query = "UPDATE events SET is_deferred = 0 WHERE route IN ? AND is_deferred = 1 RETURNING route"
    return Counter(await tx.fetch_column(query, route_ids) if route_ids else ())


async def drop_events(
    tx: Transaction, reasons: Mapping[int, Reason], attempted_ids: Collection[int], now: float
) -> None:
    await tx.run_for_each(
        """UPDATE events SET dropped = ?, dropped_at = ?, was_attempted = ?, is_deferred = 0
        WHERE id = ?""",
        [
            (reason.encode_column(), now, int(event_id in attempted_ids), event_id)
            for event_id, reason in reasons.items()
        ],
    )


async def set_subscriptions(tx: Transaction, subscription_ids: Mapping[int, str]) -> None:
    await tx.run_for_each(
        "UPDATE events SET subscription = ? WHERE id = ?",
        [(key, event_id) for event_id, key in subscription_ids.items()],
    )


async def delete_events(tx: Transaction, event_ids: Collection[int]) -> None:
    await tx.run_for_each(
        "DELETE FROM events WHERE id = ?", [(event_id,) for event_id in event_ids]
    )
