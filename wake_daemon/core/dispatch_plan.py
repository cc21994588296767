"""Which due routes to claim, and why each other one waits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from wake_daemon.core.agent_state import (
    BUDGET_PERIOD_SECONDS,
    TEAM,
    AgentRecord,
    BudgetCharged,
    transition_agent,
)
from wake_daemon.core.delivery import READY_STATES, AgentState
from wake_daemon.core.digest_state import Digest, get_hold_kind
from wake_daemon.core.log_position import ReadProgress
from wake_daemon.core.mail import HIGH, LOW
from wake_daemon.core.reasons import Hold, HoldKind, Reason, ReasonCode
from wake_daemon.core.routes import Route

MAX_BACKLOG_WAIT_SECONDS = 10.0
MAX_BODY_EVENTS = 500
MAX_CONGESTED_BODY_EVENTS = 10
MAX_PROMPT_EVENTS = 10_000
MAX_PLANNED_EVENTS = 4_000  # in one transaction; the remaining routes stay due
MIN_TEAM_SIZE = 10
OTHER_TURN_HOLD_SECONDS = 10.0  # the end of that turn lifts the hold sooner


class TeamPolicy(Struct, frozen=True, kw_only=True):
    """The settings that a plan depends on, and the daemon's present load."""

    gap: float
    urgent_gap: float
    low_wait: float
    agent_budget: int
    team_budget: int | None
    alert_agent: str  # exempt from the team budget, so that it can be told that it is spent
    subscribed_agent_count: int = 0
    read_progress: ReadProgress = ReadProgress()
    is_congested: bool = False  # many events are in flight, so new digests stay small
    agents_in_turn: frozenset[str] = frozenset()  # each has a claimed exclusive route

    @property
    def team_size(self) -> int:
        return max(self.subscribed_agent_count, MIN_TEAM_SIZE)

    @property
    def effective_team_budget(self) -> int:
        if self.team_budget is None:
            return self.agent_budget * self.team_size // 2
        return self.team_budget

    @property
    def agent_allowance(self) -> int:
        """Wakes an hour that an agent gets even when others have spent the team budget."""
        return max(self.effective_team_budget // (3 * self.team_size), 1)


class PlannedClaim(NamedTuple):
    route: Route
    digest: Digest | None
    added_count: int  # at most this many pending events join the digest


class DispatchPlan(Struct):
    claims: list[PlannedClaim] = []
    holds: list[tuple[Route, Hold | None]] = []  # None: the route has no work
    charged_agents: dict[str, AgentRecord] = {}


def plan_dispatch(
    routes: Sequence[tuple[Route, Digest | None]],
    agents: Mapping[str, AgentRecord],
    team: TeamPolicy,
    now: float,
) -> DispatchPlan:
    """Plan `routes`, each with its oldest open digest. `agents` has their owners and TEAM."""
    plan, records, planned_count = DispatchPlan(), dict(agents), 0
    agents_in_turn = set(team.agents_in_turn)
    for route, digest in routes:
        if not route.has_work:
            plan.holds.append((route, None))
            continue
        hold = _find_agent_hold(route, records[route.agent], records[TEAM], team, now)
        if not hold and route.is_exclusive and route.agent in agents_in_turn:
            hold = Hold(
                HoldKind.OTHER_TURN, Reason(ReasonCode.OTHER_TURN), now + OTHER_TURN_HOLD_SECONDS
            )
        if not hold and not digest:
            hold = _find_coalescing_hold(route, team, now)
        if hold:
            plan.holds.append((route, hold))
        elif planned_count < MAX_PLANNED_EVENTS:
            added_count = _count_events_to_add(route, digest, team)
            plan.claims.append(PlannedClaim(route, digest, added_count))
            planned_count += added_count + (digest.size if digest else 0)
            if route.is_exclusive:
                agents_in_turn.add(route.agent)
            # Charged now, so that attempts in flight count. One that starts no turn is refunded.
            for name in (route.agent, TEAM) if route.is_budgeted else ():
                records[name] = transition_agent(records[name], BudgetCharged(), now).agent
                plan.charged_agents[name] = records[name]
    return plan


def _find_agent_hold(
    route: Route, agent: AgentRecord, team_record: AgentRecord, team: TeamPolicy, now: float
) -> Hold | None:
    """Return why nothing may go to `route` now, not even a retry."""
    if agent.is_paused or (team_record.is_paused and not route.receives_alerts):
        return Hold(HoldKind.PAUSED, Reason(ReasonCode.PAUSED), None)
    state = agent.get_state(now)
    # A webhook or a command may be what starts an agent that is gone.
    is_ready = state in READY_STATES or (state is AgentState.GONE and not route.starts_turn)
    if not is_ready and (route.starts_turn or route.is_budgeted):
        reason = Reason(ReasonCode.AGENT_STATE, f"{state}: {agent.evidence}")
        return Hold(get_hold_kind(state), reason, agent.expires_at)
    return find_budget_hold(route, agent, team_record, team, now)


def find_budget_hold(
    route: Route, agent: AgentRecord, team_record: AgentRecord, team: TeamPolicy, now: float
) -> Hold | None:
    if not route.is_budgeted:
        return None
    wake_count = agent.count_recent_wakes(now)
    if 0 < team.agent_budget <= wake_count:
        reason = Reason(ReasonCode.AGENT_BUDGET, str(team.agent_budget))
        return Hold(HoldKind.AGENT_BUDGET, reason, agent.budget_started_at + BUDGET_PERIOD_SECONDS)
    is_exempt = wake_count < team.agent_allowance or route.agent == team.alert_agent
    if not is_exempt and 0 < team.effective_team_budget <= team_record.count_recent_wakes(now):
        reason = Reason(ReasonCode.TEAM_BUDGET, str(team.effective_team_budget))
        until = team_record.budget_started_at + BUDGET_PERIOD_SECONDS
        return Hold(HoldKind.TEAM_BUDGET, reason, until)
    return None


def _find_coalescing_hold(route: Route, team: TeamPolicy, now: float) -> Hold | None:
    """Return why a new digest should wait for more events. An idle agent's first never does."""
    if route.window_seconds == 0 or route.is_overflowing:
        return None
    periods: list[tuple[ReasonCode, float | None, float]] = []
    if team.read_progress.is_behind or route.id in team.read_progress.scanning_route_ids:
        periods.append((ReasonCode.BACKLOG, route.oldest_at, MAX_BACKLOG_WAIT_SECONDS))
    if route.window_seconds is not None:
        periods.append((ReasonCode.WINDOW, route.oldest_at, route.window_seconds))
    else:
        if route.urgency == LOW:
            periods.append((ReasonCode.LOW_PRIORITY, route.oldest_at, team.low_wait))
        gap = min(team.urgent_gap, team.gap) if route.urgency == HIGH else team.gap
        periods.append((ReasonCode.GAP, route.last_wake_at, gap))
    for code, started_at, seconds in periods:
        # A start in the future means that the clock was set back.
        if started_at is not None and started_at <= now < started_at + seconds:
            return Hold(HoldKind.COALESCING, Reason(code), started_at + seconds)
    return None


def _count_events_to_add(route: Route, digest: Digest | None, team: TeamPolicy) -> int:
    # The receiver may have an earlier attempt's text, which must be complete. After a failed turn
    # a harness has none, so one turn serves the old events and the new ones.
    if digest and digest.attempt_count:
        is_outstanding = digest.handover or digest.unknown_count
        if is_outstanding or not (route.starts_turn and digest.repeat_count):
            return 0
    if route.starts_turn:
        max_size = MAX_PROMPT_EVENTS
    elif team.is_congested:
        max_size = MAX_CONGESTED_BODY_EVENTS
    else:
        max_size = MAX_BODY_EVENTS
    free_count = min(max_size, route.max_digest_size or max_size) - (digest.size if digest else 0)
    return max(min(route.pending_count, free_count), 0)
