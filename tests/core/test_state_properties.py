"""Seeded random walks over the three state machines together, with no store."""

import random
from typing import get_args

import pytest
from msgspec.structs import replace

from wake_daemon.core import agent_state, digest_state
from wake_daemon.core.agent_state import TEAM, AgentRecord, AgentSignal, transition_agent
from wake_daemon.core.delivery import (
    TRANSPORT_TRAITS,
    AgentState,
    Handover,
    Outcome,
    OutcomeKind,
    TurnResult,
)
from wake_daemon.core.digest_inputs import (
    AttemptEnded,
    Claimed,
    DigestInput,
    DismissalRequested,
    EventsRemoved,
    HandoverRecorded,
    RetryRequested,
    TurnEnded,
    TurnJoined,
    TurnNotStarted,
    TurnSeen,
    TurnStarted,
)
from wake_daemon.core.digest_state import (
    OPEN_STATES,
    TURN_STATES,
    Digest,
    DigestState,
    transition_digest,
)
from wake_daemon.core.dispatch_plan import TeamPolicy, plan_dispatch
from wake_daemon.core.reasons import HoldKind, Reason, ReasonCode
from wake_daemon.core.routes import Route, apply_transition, claim_route, hold_route

POLICY = TeamPolicy(
    gap=5, urgent_gap=1, low_wait=120, agent_budget=6, team_budget=4, alert_agent=""
)
HOOK = Reason.from_text("its hook")
CLAIMED_STATES = TURN_STATES | {DigestState.IN_FLIGHT}


def draw_digest_inputs(rng, digest, transport_name):
    outcome = Outcome(
        rng.choice(list(OutcomeKind)),
        "text",
        rng.choice([None, 0, 30]),
        rng.choice([None, *AgentState]),
        is_too_large=rng.random() < 0.2,
        is_failed_turn=rng.random() < 0.2,
    )
    removed_count = rng.randint(0, digest.size)
    return [
        Claimed(digest.size),
        AttemptEnded(outcome, TRANSPORT_TRAITS[transport_name], 20, rng.random()),
        EventsRemoved(removed_count, removed_count, Reason(ReasonCode.ALREADY_READ)),
        HandoverRecorded(Handover("hook", is_accepted=rng.random() < 0.5)),
        TurnStarted(HOOK),
        TurnJoined(Handover("hook", is_accepted=True), digest.size, HOOK),
        TurnNotStarted(HOOK, Handover()),
        TurnEnded(rng.choice(list(TurnResult)), HOOK, rng.choice([0, 5000])),
        TurnSeen(),
        RetryRequested(),
        DismissalRequested(),
    ]


def draw_agent_inputs(rng, now):
    return [
        agent_state.HookFired(rng.choice(list(AgentSignal)), "hook"),
        agent_state.StateReported(rng.choice(list(AgentState)), "report", 60),
        agent_state.StateObserved(rng.choice(list(AgentState)), "screen", now + 2),
        agent_state.ClockSetBack(),
        agent_state.Paused(),
        agent_state.Resumed(),
        agent_state.BudgetCharged(),
        agent_state.BudgetRefunded(),
    ]


@pytest.mark.parametrize("state", DigestState)
def test_every_digest_state_accepts_every_input(state):
    rng, digest = random.Random(state.value), Digest("id", "route", 0, state, size=3)
    for _ in range(40):
        digest_inputs = draw_digest_inputs(rng, digest, rng.choice(list(TRANSPORT_TRAITS)))
        assert set(map(type, digest_inputs)) == set(get_args(DigestInput))
        for digest_input in digest_inputs:
            next_state = transition_digest(digest, digest_input, 1).digest.state
            assert next_state in (state, *digest_state.TRANSITIONS[state].values())


@pytest.mark.parametrize("state", AgentState)
def test_every_agent_state_accepts_every_input(state):
    rng, agent = random.Random(state.value), AgentRecord("@bob", state, expires_at=50)
    for _ in range(60):
        agent_inputs = draw_agent_inputs(rng, 10)
        assert set(map(type, agent_inputs)) == set(get_args(agent_state.AgentInput))
        for agent_input in agent_inputs:
            changed = transition_agent(agent, agent_input, 10).agent
            assert changed.state in set(AgentState) and 0 <= changed.expires_at <= 3610


class RouteModel:
    """One route in memory, changed only by the functions of `core`."""

    def __init__(self, rng):
        self.rng, self.now, self.digests, self.enqueued_count = rng, 1000.0, {}, 0
        self.agents = {name: AgentRecord(name) for name in ("@bob", TEAM)}
        transport_name = rng.choice(["webhook", "command", "tmux", "harness"])
        self.route = Route("route", "@bob", transport_name, rng.choice([None, 0, 10]))

    def enqueue_event(self):
        route = self.route
        self.enqueued_count += 1
        self.route = replace(
            route,
            pending_count=route.pending_count + 1,
            oldest_at=route.oldest_at if route.pending_count else self.now,
            due_at=None if route.claim_token else self.now,
        )

    def apply_digest_input(self, digest, digest_input):
        transition = transition_digest(digest, digest_input, self.now)
        self.digests[digest.id] = transition.digest
        self.route = apply_transition(self.route, digest, transition, self.now)

    def send_digest_input(self):
        if self.digests:
            digest = self.digests[self.rng.choice([self.route.digest_id, *self.digests])]
            _claimed, *digest_inputs = draw_digest_inputs(self.rng, digest, self.route.transport)
            digest_input = self.rng.choice(digest_inputs)
            is_waiting = digest.state in OPEN_STATES - CLAIMED_STATES
            if is_waiting and isinstance(digest_input, TurnJoined):
                if self.route.claim_token:
                    return
                self.route = claim_route(self.route, "hook", digest.id, 0)  # as `join_turn` does
            self.apply_digest_input(digest, digest_input)

    def send_agent_input(self, name=None, agent_input=None):
        name = name or self.rng.choice(list(self.agents))
        agent_input = agent_input or self.rng.choice(draw_agent_inputs(self.rng, self.now))
        transition = transition_agent(self.agents[name], agent_input, self.now)
        self.agents[name] = transition.agent
        if self.route.hold in transition.lifted_holds and not self.route.claim_token:
            self.route = replace(self.route, due_at=self.now)
        if transition.turn_result and self.route.claim_token:
            ended = TurnEnded(transition.turn_result, HOOK, transition.agent.expires_at)
            self.apply_digest_input(self.digests[self.route.digest_id], ended)

    def plan_route(self):
        if self.route.due_at is None:
            return
        self.now = max(self.now, self.route.due_at)
        oldest = next(
            (digest for digest in self.digests.values() if digest.state in OPEN_STATES), None
        )
        plan = plan_dispatch([(self.route, oldest)], self.agents, POLICY, self.now)
        self.agents |= plan.charged_agents
        for route, hold in plan.holds:
            assert hold is None or hold.until is None or hold.until > self.now
            self.route = hold_route(route, hold, self.now)
        for route, digest, added_count in plan.claims:
            digest = digest or Digest(f"digest{len(self.digests)}", route.id, self.now)
            self.route = claim_route(route, "token", digest.id, added_count)
            self.apply_digest_input(digest, Claimed(digest.size + added_count))

    def check_invariants(self):
        route, digests = self.route, self.digests.values()
        claimed_ids = [digest.id for digest in digests if digest.state in CLAIMED_STATES]
        assert claimed_ids == ([route.digest_id] if route.claim_token else [])
        assert route.open_digest_count == sum(digest.state in OPEN_STATES for digest in digests)
        digest_event_count = sum(digest.size for digest in digests)
        assert route.pending_count + digest_event_count + route.dropped_count == self.enqueued_count
        if route.has_work and route.due_at is None and not route.claim_token:
            assert route.hold is HoldKind.PAUSED
            assert any(agent.is_paused for agent in self.agents.values())


@pytest.mark.parametrize("seed", range(12))
def test_route_with_work_always_has_timer_or_pending_input(seed):
    model = RouteModel(random.Random(seed))
    actions = [model.enqueue_event, model.send_agent_input, model.plan_route, model.plan_route]
    for action in model.rng.choices([*actions, *[model.send_digest_input] * 4], k=800):
        action()
        model.check_invariants()
    sent = AttemptEnded(Outcome(OutcomeKind.SENT), TRANSPORT_TRAITS["webhook"], 20)
    for _ in range(1000):
        if any(agent.is_paused for agent in model.agents.values()):
            for name in list(model.agents):
                model.send_agent_input(name, agent_state.Resumed())
        for digest_input in (sent, TurnStarted(HOOK), TurnEnded(TurnResult.COMPLETED, HOOK)):
            if model.route.claim_token:
                model.apply_digest_input(model.digests[model.route.digest_id], digest_input)
        model.plan_route()
    assert model.route.wake_count > 0 and not model.route.has_work
