"""`plan_dispatch`, case by case."""

import pytest
from msgspec.structs import replace

from wake_daemon.core.agent_state import TEAM, AgentRecord
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.digest_state import Digest, DigestState
from wake_daemon.core.dispatch_plan import TeamPolicy, plan_dispatch
from wake_daemon.core.log_position import ReadProgress
from wake_daemon.core.mail import HIGH, LOW, NORMAL
from wake_daemon.core.routes import Route

NOW = 10_000.0
POLICY = TeamPolicy(
    gap=5, urgent_gap=1, low_wait=120, agent_budget=60, team_budget=None, alert_agent=""
)
ROUTE = Route("route", "@bob", "webhook", pending_count=3, urgency=NORMAL, oldest_at=NOW)
BUSY = {"state": AgentState.BUSY, "expires_at": NOW + 60}
IN_TURN = {"agents_in_turn": frozenset({"@bob"})}
FAILED = Digest("id", "route", 0, DigestState.RETRY_SCHEDULED, 1, attempt_count=1, repeat_count=1)
GONE = {"state": AgentState.GONE, "expires_at": NOW + 60}


def build_budget_fields(wake_count):
    return {"budget_started_at": NOW - 600, "budget_used": wake_count}


def build_plan(route=(), agent=(), team=(), policy=(), digest=None, route_count=1):
    agents = {"@bob": AgentRecord("@bob", **dict(agent)), TEAM: AgentRecord(TEAM, **dict(team))}
    routes = [(replace(ROUTE, **dict(route)), digest)] * route_count
    return plan_dispatch(routes, agents, replace(POLICY, **dict(policy)), NOW)


@pytest.mark.parametrize(
    ("case", "expected_code", "expected_delay"),
    [
        ({"agent": {"is_paused": True}}, "paused", None),
        ({"team": {"is_paused": True}, "route": {"window_seconds": 0}}, "paused", None),
        ({"agent": BUSY}, "agent_state", 60),
        ({"agent": BUSY, "route": {"transport": "tmux", "window_seconds": 0}}, "agent_state", 60),
        ({"agent": GONE, "route": {"transport": "tmux"}}, "agent_state", 60),
        ({"agent": build_budget_fields(60)}, "agent_budget", 3000),
        ({"agent": build_budget_fields(10), "team": build_budget_fields(300)}, "team_budget", 3000),
        ({"policy": IN_TURN, "route": {"transport": "harness"}}, "other_turn", 10),
        ({"policy": {"read_progress": ReadProgress(is_behind=True)}}, "backlog", 10),
        ({"route": {"window_seconds": 30}}, "window", 30),
        ({"route": {"urgency": LOW}}, "low_priority", 120),
        ({"route": {"last_wake_at": NOW - 2}}, "gap", 3),
        ({"route": {"last_wake_at": NOW, "urgency": HIGH}}, "gap", 1),
    ],
)
def test_route_is_held(case, expected_code, expected_delay):
    plan = build_plan(**case)
    ((_, hold),) = plan.holds
    assert (hold.reason.code, hold.until) == (
        expected_code,
        expected_delay and NOW + expected_delay,
    )
    assert not plan.claims and not plan.charged_agents


@pytest.mark.parametrize(
    ("case", "expected_count"),
    [
        ({}, 3),
        ({"agent": GONE}, 3),
        ({"policy": IN_TURN}, 3),
        ({"digest": FAILED, "route": {"transport": "harness"}}, 3),
        ({"digest": FAILED, "route": {"transport": "command"}}, 0),
        ({"digest": replace(FAILED, unknown_count=1), "route": {"transport": "harness"}}, 0),
        ({"agent": BUSY | {"expires_at": NOW}}, 3),
        ({"agent": BUSY | build_budget_fields(60), "route": {"window_seconds": 0}}, 3),
        ({"agent": build_budget_fields(9), "team": build_budget_fields(300)}, 3),
        (
            {
                "agent": build_budget_fields(50),
                "team": build_budget_fields(300),
                "policy": {"alert_agent": "@bob"},
            },
            3,
        ),
        ({"route": {"last_wake_at": NOW + 3600}}, 3),
        ({"route": {"last_wake_at": NOW, "is_overflowing": True, "max_digest_size": 2}}, 2),
        ({"route": {"pending_count": 900}}, 500),
        ({"route": {"pending_count": 900, "transport": "tmux"}}, 900),
        ({"route": {"pending_count": 900}, "policy": {"is_congested": True}}, 10),
        ({"digest": Digest("id", "route", 0, DigestState.HELD, size=499)}, 1),
        ({"digest": Digest("id", "route", 0, DigestState.RETRY_SCHEDULED, 1, attempt_count=1)}, 0),
    ],
)
def test_route_is_claimed(case, expected_count):
    (claim,) = build_plan(**case).claims
    assert claim.added_count == expected_count


def test_one_plan_gives_an_agent_one_turn():
    plan = build_plan(route={"transport": "harness"}, route_count=2)
    assert (len(plan.claims), [hold.reason.code for _, hold in plan.holds]) == (1, ["other_turn"])


def test_claims_of_one_plan_share_the_budget():
    plan = build_plan(agent=build_budget_fields(58), route_count=4)
    assert (len(plan.claims), len(plan.holds)) == (2, 2)
    assert {name: agent.budget_used for name, agent in plan.charged_agents.items()} == {
        "@bob": 60,
        TEAM: 2,
    }
