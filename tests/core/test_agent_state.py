"""`transition_agent`, case by case."""

import pytest

from wake_daemon.core.agent_state import (
    TEAM,
    AgentRecord,
    AgentSignal,
    BudgetCharged,
    BudgetRefunded,
    ClockSetBack,
    HookFired,
    Paused,
    Resumed,
    StateObserved,
    StateReported,
    transition_agent,
)
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.reasons import HoldKind

NOW = 10_000.0


def apply_inputs(*timed_inputs):
    agent = AgentRecord("@bob")
    for offset, agent_input in timed_inputs:
        agent = transition_agent(agent, agent_input, NOW + offset).agent
    return agent


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        ("session_started", "idle"),
        ("session_started turn_started tool_finished", "busy"),
        ("turn_started dialog_opened", "blocked"),
        ("turn_started dialog_opened tool_finished turn_ended", "idle"),
        ("turn_started prompt_idle", "idle"),
        ("limit_reached prompt_idle", "limited"),
        ("limit_reached turn_started", "busy"),
        ("turn_ended subagent_active", "idle"),
        ("turn_ended subagent_dialog_opened", "blocked"),
        ("turn_ended subagent_dialog_opened dialog_opened subagent_active", "idle"),
        ("turn_started subagent_dialog_opened subagent_dialog_opened subagent_active", "busy"),
        ("turn_started session_ended", "gone"),
        ("turn_started turn_failed", "idle"),
        ("turn_started dialog_opened turn_interrupted", "idle"),
        ("limit_reached turn_failed", "limited"),
    ],
)
def test_hook_signals_lead_to_state(signals, expected):
    agent = apply_inputs(*((0, HookFired(AgentSignal(name), "hook")) for name in signals.split()))
    assert agent.get_state(NOW) == expected


@pytest.mark.parametrize(
    ("offset", "agent_input", "expected"),
    [
        (1, StateObserved(AgentState.IDLE, "screen", NOW + 5), "idle"),
        (-1, StateObserved(AgentState.IDLE, "screen", NOW + 5), "busy"),
        (-3600, StateReported(AgentState.IDLE, "after the clock was set back", 60), "idle"),
        (-30, ClockSetBack(), "unknown"),
        (1, ClockSetBack(), "busy"),
        (601, Paused(), "unknown"),
    ],
)
def test_report_holds_until_newer_report_or_expiry(offset, agent_input, expected):
    agent = apply_inputs((0, StateReported(AgentState.BUSY, "", 600)), (offset, agent_input))
    assert agent.get_state(NOW + offset) == expected


@pytest.mark.parametrize(
    ("timed_inputs", "expected_count"),
    [
        ([(0, BudgetCharged()), (3599, BudgetCharged())], 2),
        ([(0, BudgetCharged()), (3600, BudgetCharged())], 1),
        ([(0, BudgetCharged()), (1, BudgetCharged()), (2, BudgetRefunded())], 1),
        ([(0, BudgetCharged()), (1, Resumed()), (2, BudgetRefunded()), (3, BudgetCharged())], 1),
    ],
)
def test_budget_counts_wakes_of_one_hour(timed_inputs, expected_count):
    last_offset, _ = timed_inputs[-1]
    assert apply_inputs(*timed_inputs).count_recent_wakes(NOW + last_offset) == expected_count


@pytest.mark.parametrize("keeps_pause", [False, True])
def test_team_resume_keeps_pause(keeps_pause):
    assert apply_inputs((0, Paused()), (1, Resumed(keeps_pause))).is_paused is keeps_pause


@pytest.mark.parametrize(
    ("agent_input", "hold_kind", "is_lifted"),
    [
        (StateReported(AgentState.IDLE, "", 60), HoldKind.BUSY, True),
        (StateReported(AgentState.IDLE, "", 60), HoldKind.RETRY, False),
        (StateObserved(AgentState.BUSY, "", NOW), HoldKind.BUSY, False),
        (HookFired(AgentSignal.TURN_FAILED, ""), HoldKind.FAILED, False),
        (HookFired(AgentSignal.PROMPT_IDLE, ""), HoldKind.FAILED, False),
        (HookFired(AgentSignal.SESSION_STARTED, ""), HoldKind.FAILED, True),
        (Resumed(), HoldKind.PAUSED, True),
        (Resumed(), HoldKind.RETRY, True),
        (BudgetRefunded(), HoldKind.TEAM_BUDGET, True),
    ],
)
def test_input_lifts_hold(agent_input, hold_kind, is_lifted):
    transition = transition_agent(AgentRecord("@bob"), agent_input, NOW)
    assert (hold_kind in transition.lifted_holds) is is_lifted


@pytest.mark.parametrize(
    ("signal", "expected_result"),
    [
        ("turn_ended", "completed"),
        ("turn_failed", "failed"),
        ("session_ended", "failed"),
        ("turn_interrupted", "interrupted"),
        ("limit_reached", "limited"),
        ("tool_finished", None),
        ("prompt_idle", None),
    ],
)
def test_signal_gives_turn_result(signal, expected_result):
    transition = transition_agent(AgentRecord("@bob"), HookFired(AgentSignal(signal), ""), NOW)
    assert transition.turn_result == expected_result


def test_team_refund_lifts_no_agent_budget_hold():
    transition = transition_agent(AgentRecord(TEAM), BudgetRefunded(), NOW)
    assert transition.lifted_holds == {HoldKind.TEAM_BUDGET}


def test_late_hook_does_not_move_last_turn_backwards():
    agent = apply_inputs(
        (20, HookFired(AgentSignal.TURN_STARTED, "")), (10, HookFired(AgentSignal.TURN_ENDED, ""))
    )
    assert agent.last_turn_at == NOW + 20


def test_idle_prompt_does_not_renew_expired_limit():
    agent = apply_inputs(
        (0, StateObserved(AgentState.LIMITED, "screen", NOW + 3)),
        (60, HookFired(AgentSignal.PROMPT_IDLE, "")),
    )
    assert agent.get_state(NOW + 60) == "idle"
