"""The events that can join a running turn. A hook looks for them on every tool call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from wake_daemon.config.settings import Settings
from wake_daemon.core.agent_state import TEAM, BudgetCharged
from wake_daemon.core.delivery import PiggybackRequest, QueuedEvent
from wake_daemon.core.digest_inputs import CountDropped, TurnJoined
from wake_daemon.core.digest_state import Digest, DigestState
from wake_daemon.core.dispatch_plan import find_budget_hold
from wake_daemon.core.mail import HIGH
from wake_daemon.core.reasons import Reason
from wake_daemon.core.routes import Route, count_dropped_events
from wake_daemon.core.stale_events import count_saved_turns, get_attempted_ids
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import delivery_state, digest_events
from wake_daemon.store.ledger.schema import IS_PENDING, IS_UNASSIGNED

MAX_CANDIDATES = 50


class Candidates(NamedTuple):
    route: Route
    digest: Digest | None  # the one that they join, unless a new one is needed
    assigned: list[QueuedEvent]  # its events, if the turn does not have their texts
    unassigned: list[QueuedEvent]


class Selection(NamedTuple):
    """What becomes of the candidates. Those that it omits stay queued."""

    digest: Digest | None  # None if no event joins the turn
    joined: TurnJoined
    added_ids: Sequence[int]
    drop_reasons: Mapping[int, Reason]
    text: str


async def find_candidates(
    tx: Transaction, settings: Settings, request: PiggybackRequest, now: float, lock: bool = False
) -> Candidates | None:
    route = await delivery_state.find_harness_route(
        tx, request.agent, request.harness_name, settings.hostname, lock
    )
    if not route:
        return None
    has_waiting_digest = route.open_digest_count and not route.claim_token
    if request.prompt is None and route.urgency < HIGH and not has_waiting_digest:
        return None
    digest, assigned, needs_texts = None, [], False
    if route.claim_token:
        digest = await delivery_state.load_digest(tx, route.digest_id)
        if digest.state is not DigestState.PROCESSING or not digest.handover:
            return None  # the daemon is handing it over
        needs_texts = digest.handover.carried_ids is None and digest.id in (request.prompt or "")
    elif has_waiting_digest:
        digest = (await delivery_state.load_oldest_open_digests(tx, [route]))[route.id]
        if digest.is_outstanding:
            return None
        needs_texts = request.prompt is not None or await tx.fetch_value(
            f"SELECT 1 FROM events WHERE digest = ? AND dropped IS NULL AND urgency = {HIGH}",
            digest.id,
        )
        digest = digest if needs_texts else None
    if digest and needs_texts:
        condition = "digest = ? AND dropped IS NULL ORDER BY id"
        assigned = await digest_events.load_events(tx, condition, digest.id)
    condition = f"{IS_PENDING} AND urgency = {HIGH}" if request.prompt is None else IS_UNASSIGNED
    unassigned = await digest_events.load_events(
        tx, f"route = ? AND {condition} ORDER BY id LIMIT {MAX_CANDIDATES}", route.id
    )
    if not (assigned or unassigned) or await _is_held(tx, settings, request, route, now):
        return None
    # The end of a turn is applied to one digest only.
    stored = await delivery_state.find_handover(tx, route.agent)
    if stored and stored.route.id != route.id:
        return None
    return Candidates(route, digest, assigned, unassigned)


async def _is_held(
    tx: Transaction, settings: Settings, request: PiggybackRequest, route: Route, now: float
) -> bool:
    """Urgent mail counts against the budgets, or two running turns could prolong each other."""
    records = await delivery_state.load_agents(tx, [route.agent, TEAM])
    agent, team = records[route.agent], records[TEAM]
    budget_hold = find_budget_hold(
        route, agent, team, delivery_state.build_team_policy(settings), now
    )
    return agent.is_paused or team.is_paused or (request.prompt is None and bool(budget_hold))


def _get_ids(events: Sequence[QueuedEvent]) -> set[int]:
    return {each.id for each in events}


async def save_selection(
    tx: Transaction,
    settings: Settings,
    request: PiggybackRequest,
    expected: Candidates,
    selection: Selection,
    now: float,
) -> bool:
    """Return False, and change nothing, if another claimant has taken any of `expected`."""
    current = await find_candidates(tx, settings, request, now, lock=True)
    if not current or current.digest != expected.digest:
        return False
    if _get_ids(expected.assigned) != _get_ids(current.assigned):
        return False
    if not _get_ids(expected.unassigned) <= _get_ids(current.unassigned):
        return False
    route, digest, drop_reasons = current.route, selection.digest, selection.drop_reasons
    attempted_ids = get_attempted_ids(current.assigned, digest, 0) if digest else ()
    await digest_events.drop_events(tx, drop_reasons, attempted_ids, now)
    if digest:
        was_announced = digest.state is DigestState.PROCESSING
        await tx.run_query(
            """UPDATE events SET digest = ?, is_deferred = 0, piggyback_repeat_count = ?
            WHERE id IN ?""",
            digest.id,
            digest.repeat_count,
            [*selection.added_ids, *(() if was_announced else _get_ids(current.assigned))],
        )
    pending_count, urgency = await tx.fetch_row(
        f"SELECT count(*), coalesce(max(urgency), 0) FROM events WHERE route = ? AND {IS_PENDING}",
        route.id,
    )
    dropped = CountDropped(len(drop_reasons), count_saved_turns(drop_reasons.values(), digest))
    route = count_dropped_events(
        replace(route, pending_count=pending_count, urgency=urgency), dropped
    )
    await delivery_state.join_turn(tx, route, digest, selection.joined, now)
    if digest and request.prompt is None and route.is_budgeted:
        charges = [
            delivery_state.AgentUpdate(name, BudgetCharged(), now) for name in (route.agent, TEAM)
        ]
        await delivery_state.update_agents(tx, charges)
    return True
