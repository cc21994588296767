"""Digests that failed permanently. They remain until the operator retries or dismisses them."""

from collections.abc import Sequence
from typing import NamedTuple

from wake_daemon.core import limits, names, reasons, times
from wake_daemon.core.delivery import QueuedEvent
from wake_daemon.core.digest_inputs import DigestInput, DismissalRequested
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import JsonModel
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import delivery_state, digest_events


class DeadLetter(JsonModel):
    """The API form of a `DeadWake`."""

    event_id: str
    agent: str
    route: str
    events: int
    attempts: int
    reason: str
    died_at: str


class DeadWake(NamedTuple):
    id: str
    route_id: str
    agent: str
    route_label: str
    event_count: int
    attempt_count: int
    died_at: float
    reason: str


async def list_dead_wakes(tx: Transaction, limit: int = limits.MAX_LOG_ID) -> list[DeadWake]:
    rows = await tx.run_query(
        f"""SELECT d.id, d.route, r.agent, r.label, d.size, d.attempt_count, d.ended_at, d.reason
        FROM (SELECT id, route, size, attempt_count, ended_at, reason FROM digests
            WHERE state = 'dead' ORDER BY route, id LIMIT {limit:d}) AS d
        JOIN routes r ON r.id = d.route ORDER BY d.route, d.id"""
    )
    wakes = map(DeadWake._make, rows)
    return [wake._replace(reason=reasons.render_reason(wake.reason)) for wake in wakes]


async def list_dead_letters(tx: Transaction) -> list[DeadLetter]:
    return [
        DeadLetter(
            event_id=wake.id,
            agent=wake.agent,
            route=wake.route_label,
            events=wake.event_count,
            attempts=wake.attempt_count,
            reason=wake.reason,
            died_at=times.format_iso(wake.died_at),
        )
        for wake in await list_dead_wakes(tx)
    ]


async def select_dead_wakes(tx: Transaction, ids: Sequence[str] | None) -> list[DeadWake]:
    """Return the dead wakes with these id prefixes, or all of them if `ids` is None."""
    if isinstance(ids, str):
        raise Refused(f"ids must be a list of eventIds, got the string {ids!r}")
    by_id = {wake.id: wake for wake in await list_dead_wakes(tx)}
    if ids is None:
        return list(by_id.values())
    event_ids = [names.resolve_id_prefix("dead wake", value, by_id.keys()) for value in ids]
    return [by_id[key] for key in dict.fromkeys(event_ids)]


async def load_events(tx: Transaction, wake_id: str, limit: int) -> list[QueuedEvent]:
    """Return the first `limit` events of the wake."""
    condition = "digest = ? AND dropped IS NULL ORDER BY id LIMIT ?"
    return await digest_events.load_events(tx, condition, wake_id, limit)


async def apply_request(
    tx: Transaction, wakes: Sequence[DeadWake], request: DigestInput, now: float
) -> list[str]:
    """Apply the operator's `request` to `wakes`, and return their eventIds."""
    await delivery_state.update_digests(
        tx,
        [delivery_state.DigestUpdate(wake.route_id, wake.id, None, request, now) for wake in wakes],
    )
    return [wake.id for wake in wakes]


async def dismiss_dead_wakes(tx: Transaction, ids: Sequence[str] | None, now: float) -> list[str]:
    return await apply_request(tx, await select_dead_wakes(tx, ids), DismissalRequested(), now)
