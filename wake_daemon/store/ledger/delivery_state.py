"""Loads, transitions and saves routes, digests and agents. No other module updates their state.

The decisions are made in `core`. Each function locks in one order: the cursor, routes by id, then
agents by name. A route's lock also covers its digests. A transaction that calls several can still
deadlock; PostgreSQL then aborts it, and `run_write` runs it again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from wake_daemon.config.settings import Settings
from wake_daemon.core.agent_state import (
    TEAM,
    AgentInput,
    AgentRecord,
    BudgetRefunded,
    ClockSetBack,
    Resumed,
    transition_agent,
)
from wake_daemon.core.delivery import Destination, Handover, TurnResult, Wake
from wake_daemon.core.digest_inputs import (
    Claimed,
    DigestInput,
    MarkRead,
    RecordDecision,
    RefundBudget,
    ReleaseClaim,
    RequeueEvents,
    TurnEnded,
    TurnJoined,
    TurnSeen,
)
from wake_daemon.core.digest_state import Digest, DigestState, transition_digest
from wake_daemon.core.dispatch_plan import TeamPolicy, plan_dispatch
from wake_daemon.core.mail import NORMAL
from wake_daemon.core.reasons import HoldKind, Reason
from wake_daemon.core.routes import Route, apply_transition, claim_route, hold_route
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import (
    alerts,
    autostarts,
    digest_events,
    history,
    read_marks,
    state_rows,
)
from wake_daemon.store.ledger.schema import IS_REACHABLE

_GOOD_TURN_RESULTS = (TurnResult.COMPLETED, TurnResult.INTERRUPTED)


class DigestUpdate(NamedTuple):
    route_id: str
    digest_id: str
    claim_token: str | None  # None for an input that needs no claim, such as the operator's
    digest_input: DigestInput
    at: float

    @classmethod
    def for_claim(cls, route: Route, digest_input: DigestInput, at: float) -> "DigestUpdate":
        assert route.digest_id and route.claim_token
        return cls(route.id, route.digest_id, route.claim_token, digest_input, at)


class AgentUpdate(NamedTuple):
    agent: str
    agent_input: AgentInput
    at: float


class StoredHandover(NamedTuple):
    route: Route
    digest: Digest
    handover: Handover


class Claim(NamedTuple):
    route: Route
    digest: Digest
    content: digest_events.DigestEvents


def build_team_policy(settings: Settings) -> TeamPolicy:
    return TeamPolicy(
        gap=settings.gap,
        urgent_gap=settings.urgent_gap,
        low_wait=settings.low_wait,
        agent_budget=settings.agent_budget,
        team_budget=settings.team_budget,
        alert_agent=settings.alert_agent,
    )


async def claim_due_routes(
    tx: Transaction,
    claim_token: str,
    host: str,
    free_slots: Mapping[bool, int],
    team: TeamPolicy,
    generate_digest_id: Callable[[], str],
    now: float,
) -> list[Claim]:
    routes: list[Route] = []
    for is_failing, slot_count in free_slots.items():
        if slot_count > 0:
            routes += await state_rows.load_rows(
                tx,
                Route,
                f"""{IS_REACHABLE} AND is_failing = ?2 AND due_at <= ?3
                ORDER BY r.due_at LIMIT ?4 FOR UPDATE SKIP LOCKED""",
                host,
                is_failing,
                now,
                slot_count,
            )
    if not routes:
        return []
    stored_routes = {route.id: route for route in routes}
    released_counts = await digest_events.release_deferred_events(
        tx, [route.id for route in routes if route.is_for_model and route.pending_count]
    )
    if released_counts:  # they join the wake that the other pending events cause
        routes = [replace(r, pending_count=r.pending_count + released_counts[r.id]) for r in routes]
    digests = await load_oldest_open_digests(tx, routes)
    agents = await load_agents(tx, [TEAM, *(route.agent for route in routes)], lock=True)
    if names := [route.agent for route in routes if route.is_exclusive]:
        # Read under the agents' locks, so that two hosts cannot both give an agent a turn.
        claimed = await state_rows.load_rows(
            tx, Route, "agent IN ? AND claim_token IS NOT NULL", names
        )
        team = replace(team, agents_in_turn=frozenset(r.agent for r in claimed if r.is_exclusive))
    plan = plan_dispatch([(r, digests.get(r.id)) for r in routes], agents, team, now)
    changes, claims = _Changes(stored_routes, digests.values()), []
    for route, hold in plan.holds:
        if hold and hold.reason != route.reason:
            changes.entries.append(history.JournalEntry(now, route.id, None, "held", hold.reason))
        changes.routes[route.id] = hold_route(route, hold, now)
    contents = await digest_events.load_digest_events(tx, plan.claims)
    # A route that is neither held nor claimed stays due, and keeps its released events.
    for route in routes:
        if released_counts[route.id]:
            changes.routes.setdefault(route.id, route)
    for (route, digest, _), content in zip(plan.claims, contents, strict=True):
        digest = digest or Digest(generate_digest_id(), route.id, now)
        route = claim_route(route, claim_token, digest.id, content.added_count)
        changes.apply_input(route, digest, Claimed(len(content.events)), now)
        claims.append(Claim(changes.routes[route.id], changes.digests[digest.id], content))
    await digest_events.assign_events(tx, {claim.digest: claim.content for claim in claims})
    await state_rows.save_rows(tx, plan.charged_agents, agents)
    await changes.save_all(tx)
    return claims


async def release_unsubscribed_events(tx: Transaction, now: float) -> None:
    """Make deferred events pending where their subscription no longer has that model route.

    Nothing else would release them, and only an attempt sends, forwards or drops them.
    """
    routes = await _lock_routes(
        tx,
        """id IN (SELECT route FROM events e WHERE is_deferred = 1 AND NOT EXISTS
            (SELECT 1 FROM admitted a JOIN routes m ON m.id = a.route
            WHERE a.id = e.subscription AND a.route = e.route AND m.is_for_model = 1))""",
    )
    released_counts = await digest_events.release_deferred_events(tx, list(routes))
    for route in routes.values():
        pending_count = route.pending_count + released_counts[route.id]
        route = replace(route, pending_count=pending_count, urgency=max(route.urgency, NORMAL))
        await state_rows.save_rows(
            tx, {route.id: route if route.claim_token else replace(route, due_at=now)}
        )


async def update_digests(tx: Transaction, updates: Sequence[DigestUpdate]) -> bool:
    """Apply each update whose claim token is still the route's. Return whether all were."""
    if not updates:
        return True
    routes = await _lock_routes(tx, "id IN ?", [update.route_id for update in updates])
    rows = await state_rows.load_rows(
        tx, Digest, "id IN ?", [update.digest_id for update in updates]
    )
    digests, changes, is_complete = {each.id: each for each in rows}, _Changes(routes, rows), True
    for update in updates:
        route = changes.routes.get(update.route_id) or routes[update.route_id]
        digest = changes.digests.get(update.digest_id) or digests.get(update.digest_id)
        if digest and update.claim_token in (None, route.claim_token):
            changes.apply_input(route, digest, update.digest_input, update.at)
        else:
            is_complete = False
    await changes.save_all(tx)
    return is_complete


async def join_turn(
    tx: Transaction, route: Route, digest: Digest | None, joined: TurnJoined, now: float
) -> None:
    """Save the locked `route`, and claim it for `digest`, if that is given, until the turn ends."""
    is_stored = digest and digest.state is not DigestState.COALESCING
    changes = _Changes(None, [digest] if digest and is_stored else [])
    if digest:
        route = claim_route(route, route.claim_token or f"hook:{digest.id}:{now}", digest.id, 0)
        changes.apply_input(route, digest, joined, now)
    elif route.has_work or route.claim_token:
        changes.routes[route.id] = route
    else:
        changes.routes[route.id] = hold_route(route, None, now)
    await changes.save_all(tx)


async def find_harness_route(
    tx: Transaction, agent: str, harness_name: str, host: str, lock: bool = False
) -> Route | None:
    condition = f"{IS_REACHABLE} AND agent = ?2 AND transport = 'harness' AND label = ?3"
    label = Destination("harness", harness_name, {}).label
    routes = await state_rows.load_rows(
        tx, Route, f"{condition} FOR UPDATE" if lock else condition, host, agent, label
    )
    return routes[0] if routes else None


async def load_digest(tx: Transaction, digest_id: str | None) -> Digest:
    return (await state_rows.load_rows(tx, Digest, "id = ?", digest_id))[0]


async def report_digest(tx: Transaction, wake: Wake, digest_input: DigestInput, now: float) -> bool:
    """Apply an input from the attempt of `wake`. Return False if its claim has ended."""
    update = DigestUpdate(wake.route, wake.id, wake.claim_token, digest_input, now)
    return await update_digests(tx, [update])


async def is_attempt_in_flight(tx: Transaction, route: Route) -> bool:
    """Lock `route`. Return False if its claim has ended, or a turn has its digest."""
    stored = (await _lock_routes(tx, "id = ?", route.id))[route.id]
    state = await tx.fetch_value("SELECT state FROM digests WHERE id = ?", route.digest_id)
    return bool(stored.claim_token == route.claim_token and state == DigestState.IN_FLIGHT)


async def report_agent(tx: Transaction, agent: str, agent_input: AgentInput, now: float) -> None:
    """Apply an input from outside the dispatcher: a hook, the agent or the operator."""
    await add_agents(tx, [agent])
    # The lock waits for a daemon that is recording a hold, which this input may have to lift.
    await tx.run_query(
        f"SELECT 1 FROM routes WHERE {_match_owners([agent])} ORDER BY id FOR UPDATE", [agent]
    )
    updates = [AgentUpdate(agent, agent_input, now)]
    if isinstance(agent_input, Resumed):  # if the budget is spent again, that is a new alert
        await alerts.clear_budget_alerts(tx, agent)
    if isinstance(agent_input, Resumed) and agent == TEAM:
        updates += [
            AgentUpdate(name, Resumed(keeps_pause=True), now)
            for name in await tx.fetch_column("SELECT agent FROM agents WHERE agent <> ?", TEAM)
        ]
    await update_agents(tx, updates)


async def update_agents(tx: Transaction, updates: Sequence[AgentUpdate]) -> None:
    if not updates:
        return
    agents = await load_agents(tx, [update.agent for update in updates], lock=True)
    changed: dict[str, AgentRecord] = {}
    lifted: dict[frozenset[HoldKind], list[str]] = {}
    ended_turns = []
    for name, agent_input, at in updates:
        transition = transition_agent(changed.get(name) or agents[name], agent_input, at)
        changed[name] = transition.agent
        if transition.lifted_holds:
            lifted.setdefault(transition.lifted_holds, []).append(name)
        if transition.saw_turn:
            await record_turn_seen(tx, "agent = ?", name, at)
        if isinstance(agent_input, Resumed) or transition.turn_result in _GOOD_TURN_RESULTS:
            await autostarts.reset_starts(tx, name)
        if transition.turn_result and (stored := await find_handover(tx, name)):
            reason = Reason.from_text(transition.agent.evidence)
            ended = TurnEnded(transition.turn_result, reason, transition.agent.expires_at)
            ended_turns.append(DigestUpdate.for_claim(stored.route, ended, at))
    await state_rows.save_rows(tx, changed, agents)
    # Waiting for a route while holding agents would invert the lock order. Whoever has locked
    # one waits for these agents, and then plans it or lifts its hold.
    for holds, names in lifted.items():
        await expedite_routes(tx, updates[-1].at, holds, names, skip_locked=True)
    await update_digests(tx, ended_turns)  # last, so that the hold of a failed turn is not lifted


async def record_turn_seen(tx: Transaction, condition: str, value: object, now: float) -> None:
    """Record that the last wake of each route that meets the SQL `condition` was noticed."""
    is_unseen = """unseen_since IS NOT NULL OR EXISTS (SELECT 1 FROM digests d
        WHERE d.id = r.digest_id AND d.seen_at IS NULL AND d.state IN ('in_flight', 'sent'))"""
    routes = (await _lock_routes(tx, f"{condition} AND ({is_unseen})", value)).values()
    await state_rows.save_rows(
        tx, {route.id: replace(route, unseen_since=None) for route in routes}
    )
    await update_digests(
        tx, [DigestUpdate(r.id, r.digest_id, None, TurnSeen(), now) for r in routes if r.digest_id]
    )


async def expedite_routes(
    tx: Transaction,
    now: float,
    holds: Collection[HoldKind],
    agents: Sequence[str] = (TEAM,),
    skip_locked: bool = False,
) -> None:
    """Make the routes of `agents` that have one of `holds` due now, to be planned again."""
    await tx.run_query(
        f"""UPDATE routes SET due_at = ?3 WHERE id IN (SELECT id FROM routes
            WHERE {_match_owners(agents)} AND held_since IS NOT NULL AND hold IN ?2
            AND (due_at IS NULL OR due_at > ?3)
            {"FOR UPDATE SKIP LOCKED" if skip_locked else ""}) AND claim_token IS NULL""",
        list(agents),
        list(holds),
        now,
    )


async def expedite_unsubscribed_routes(tx: Transaction, now: float) -> None:
    """Make the disabled routes that have no subscription due, so that their events are dropped."""
    await tx.run_query(
        f"""UPDATE routes SET due_at = ? WHERE held_since IS NOT NULL
        AND hold = '{HoldKind.DISABLED}' AND claim_token IS NULL
        AND NOT EXISTS (SELECT 1 FROM admitted a WHERE a.route = routes.id)""",
        now,
    )


async def reset_timers(tx: Transaction, now: float) -> None:
    """Discard every time that was computed before the clock was set back."""
    await tx.run_query("UPDATE routes SET due_at = ?1 WHERE due_at > ?1", now)
    names = await tx.fetch_column("SELECT agent FROM agents WHERE reported_at > ?", now)
    await update_agents(tx, [AgentUpdate(name, ClockSetBack(), now) for name in names])


async def add_agents(tx: Transaction, names: Iterable[str]) -> None:
    """Create the rows that `load_agents` locks."""
    await tx.run_for_each(
        "INSERT INTO agents (agent) VALUES (?) ON CONFLICT DO NOTHING",
        [(name,) for name in sorted(set(names))],
    )


async def load_agents(
    tx: Transaction, names: Sequence[str], lock: bool = False
) -> dict[str, AgentRecord]:
    condition = "agent IN ? ORDER BY agent FOR UPDATE" if lock else "agent IN ?"
    stored = {
        row.agent: row for row in await state_rows.load_rows(tx, AgentRecord, condition, names)
    }
    return {name: stored.get(name) or AgentRecord(name) for name in names}


async def load_last_turn_times(tx: Transaction) -> dict[str, float]:
    return dict(await tx.run_query("SELECT agent, last_turn_at FROM agents WHERE last_turn_at > 0"))


async def load_claimed_routes(tx: Transaction, host: str) -> list[Route]:
    """Return the claimed routes that `host` could serve. Only it can recover its local ones."""
    return await state_rows.load_rows(
        tx, Route, f"claim_token IS NOT NULL AND {IS_REACHABLE}", host
    )


async def find_handover(tx: Transaction, agent: str, lock: bool = False) -> StoredHandover | None:
    """Return the claimed route of `agent` whose digest is being handed to a harness."""
    condition = "agent = ? AND claim_token IS NOT NULL ORDER BY id"
    for route in await state_rows.load_rows(
        tx, Route, f"{condition} FOR UPDATE" if lock else condition, agent
    ):
        digest = await load_digest(tx, route.digest_id)
        if digest.handover:
            return StoredHandover(route, digest, digest.handover)
    return None


async def get_next_due_times(tx: Transaction, host: str) -> dict[bool, float | None]:
    """Return the earliest `due_at` by `Route.is_failing`."""
    earliest = f"""(SELECT due_at FROM routes r WHERE is_failing = {{}} AND due_at IS NOT NULL
        AND {IS_REACHABLE} ORDER BY due_at LIMIT 1)"""
    healthy, failing = await tx.fetch_row(
        f"SELECT {earliest.format(0)}, {earliest.format(1)}", host
    )
    return {False: healthy, True: failing}


class _Changes:
    """The rows that a transaction's transitions have changed, saved with one statement a table."""

    def __init__(self, routes: Mapping[str, Route] | None, digests: Iterable[Digest]) -> None:
        """`routes` and `digests` are the rows as they are stored. Any other digest is new."""
        self._stored_routes, self._stored_digests = routes, {each.id: each for each in digests}
        self.routes: dict[str, Route] = {}
        self.digests: dict[str, Digest] = {}
        self.entries: list[history.JournalEntry] = []
        self._refunds: list[AgentUpdate] = []
        self._requeued_digest_ids: list[str] = []
        self._read_marks: list[read_marks.ReadMark] = []
        self._released_at: dict[str, float] = {}  # by agent whose turn is free again

    def apply_input(
        self, route: Route, digest: Digest, digest_input: DigestInput, now: float
    ) -> None:
        transition = transition_digest(digest, digest_input, now)
        self.digests[digest.id] = transition.digest
        self.routes[route.id] = apply_transition(route, digest, transition, now)
        for effect in transition.effects:
            match effect:
                case RecordDecision(kind, reason, only_if_changed):
                    if not only_if_changed or reason != route.reason:
                        self.entries.append(
                            history.JournalEntry(now, route.id, digest.id, kind, reason)
                        )
                case RefundBudget() if route.is_budgeted:
                    self._refunds += [
                        AgentUpdate(name, BudgetRefunded(), now) for name in (route.agent, TEAM)
                    ]
                case ReleaseClaim(None) if route.is_exclusive:
                    self._released_at[route.agent] = now
                case MarkRead(message_ids):
                    self._read_marks += [read_marks.ReadMark(route.agent, i) for i in message_ids]
                case RequeueEvents():
                    self._requeued_digest_ids.append(digest.id)

    async def save_all(self, tx: Transaction) -> None:
        stored = self._stored_digests
        await state_rows.insert_digests(
            tx, [each for each in self.digests.values() if each.id not in stored]
        )
        await state_rows.save_rows(
            tx, {key: row for key, row in self.digests.items() if key in stored}, stored
        )
        await state_rows.save_rows(tx, self.routes, self._stored_routes)
        await history.add_journal_entries(tx, self.entries)
        await digest_events.requeue_events(tx, self._requeued_digest_ids)
        await read_marks.add_marks(tx, self._read_marks)
        for agent, now in self._released_at.items():
            await expedite_routes(tx, now, [HoldKind.OTHER_TURN], [agent], skip_locked=True)
        await update_agents(tx, self._refunds)


def _match_owners(agents: Collection[str]) -> str:
    """Return the condition for the routes of `agents`, bound as ?1. TEAM owns every route."""
    return f"'{TEAM}' IN ?1" if TEAM in agents else "agent IN ?1"


async def _lock_routes(tx: Transaction, condition: str, *params: object) -> dict[str, Route]:
    return {
        route.id: route
        for route in await state_rows.load_rows(
            tx, Route, f"{condition} ORDER BY id FOR UPDATE", *params
        )
    }


async def load_oldest_open_digests(tx: Transaction, routes: Sequence[Route]) -> dict[str, Digest]:
    route_ids = [route.id for route in routes if route.open_digest_count]
    if not route_ids:
        return {}
    condition = """id IN (SELECT (SELECT id FROM digests WHERE route = r.id AND ended_at IS NULL
        ORDER BY id LIMIT 1) FROM routes r WHERE r.id IN ?)"""
    return {row.route: row for row in await state_rows.load_rows(tx, Digest, condition, route_ids)}
