"""`transition_digest`, case by case."""

import pytest
from msgspec.structs import replace

from tests.support import ROOT
from tests.support.state_diagram import render_diagram
from wake_daemon.core.delivery import (
    TRANSPORT_TRAITS,
    AgentState,
    Handover,
    Outcome,
    OutcomeKind,
    TransportTraits,
    TurnResult,
)
from wake_daemon.core.digest_inputs import (
    AttemptEnded,
    Claimed,
    CountTurn,
    CountWake,
    DismissalRequested,
    EventsRemoved,
    HandoverRecorded,
    RefundBudget,
    ReleaseClaim,
    RequeueEvents,
    RetryRequested,
    TurnEnded,
    TurnNotStarted,
    TurnSeen,
    TurnStarted,
)
from wake_daemon.core.digest_state import OPEN_STATES, Digest, DigestState, transition_digest
from wake_daemon.core.reasons import HoldKind, Reason, ReasonCode

NOW = 1000.0
IN_FLIGHT = Digest("id", "route", 0.0, DigestState.IN_FLIGHT, size=4)
ALREADY_READ = Reason(ReasonCode.ALREADY_READ)
HOOK = Reason.from_text("its hook")
ACCEPTED = {"state": DigestState.ACCEPTED, "handover": Handover(is_accepted=True)}
PROCESSING = ACCEPTED | {"state": DigestState.PROCESSING}


def end_attempt(kind, transport_name="webhook", **outcome_fields):
    return AttemptEnded(
        Outcome(kind, "text", **outcome_fields), TRANSPORT_TRAITS[transport_name], 100
    )


def find_effect(transition, effect_type):
    return next((effect for effect in transition.effects if type(effect) is effect_type), None)


@pytest.mark.parametrize(
    ("fields", "digest_input", "expected_state", "is_refunded"),
    [
        ({"state": DigestState.COALESCING}, Claimed(4), "in_flight", False),
        ({"state": DigestState.HELD}, Claimed(5), "in_flight", False),
        ({}, end_attempt(OutcomeKind.SENT), "sent", False),
        ({}, end_attempt(OutcomeKind.HELD), "held", True),
        ({}, end_attempt(OutcomeKind.RETRY), "retry_scheduled", True),
        ({}, end_attempt(OutcomeKind.REFUSED), "dead", True),
        ({"backoff_seconds": 100}, end_attempt(OutcomeKind.RETRY), "dead", True),
        ({"unknown_count": 5}, end_attempt(OutcomeKind.UNKNOWN), "retry_scheduled", True),
        ({}, end_attempt(OutcomeKind.UNKNOWN, "command"), "retry_scheduled", False),
        ({"unknown_count": 1}, end_attempt(OutcomeKind.UNKNOWN, "command"), "dead", False),
        ({}, end_attempt(OutcomeKind.REFUSED, is_too_large=True), "dropped", True),
        ({"size": 1}, end_attempt(OutcomeKind.REFUSED, is_too_large=True), "dead", True),
        ({"unknown_count": 1}, end_attempt(OutcomeKind.REFUSED, is_too_large=True), "dead", True),
        ({}, EventsRemoved(3, 3, ALREADY_READ), "in_flight", False),
        ({}, EventsRemoved(4, 4, ALREADY_READ), "dropped", True),
        ({}, HandoverRecorded(Handover("hook")), "in_flight", False),
        ({}, HandoverRecorded(Handover(is_accepted=True)), "accepted", False),
        ({}, TurnStarted(HOOK), "processing", False),
        (ACCEPTED, TurnStarted(HOOK), "processing", False),
        (ACCEPTED, TurnNotStarted(HOOK, Handover()), "held", True),
        (PROCESSING, TurnEnded(TurnResult.COMPLETED, HOOK), "completed", False),
        (PROCESSING, TurnEnded(TurnResult.INTERRUPTED, HOOK), "interrupted", False),
        (PROCESSING, TurnEnded(TurnResult.FAILED, HOOK), "retry_scheduled", False),
        (PROCESSING | {"failure_count": 12}, TurnEnded(TurnResult.FAILED, HOOK), "dead", False),
        (
            PROCESSING | {"failure_count": 12},
            TurnEnded(TurnResult.LIMITED, HOOK),
            "retry_scheduled",
            True,
        ),
        ({}, end_attempt(OutcomeKind.SENT, "command"), "completed", False),
        (PROCESSING, end_attempt(OutcomeKind.SENT, "command"), "completed", False),
        (PROCESSING, end_attempt(OutcomeKind.RETRY, "command"), "retry_scheduled", True),
        (
            PROCESSING | {"unknown_count": 1},
            end_attempt(OutcomeKind.UNKNOWN, "command"),
            "dead",
            False,
        ),
        (
            {"unknown_count": 1, "failure_count": 5},
            end_attempt(OutcomeKind.UNKNOWN, "command", is_failed_turn=True),
            "retry_scheduled",
            False,
        ),
        ({"state": DigestState.DEAD}, RetryRequested(), "retry_scheduled", False),
        ({"state": DigestState.DEAD}, DismissalRequested(), "dismissed", False),
    ],
)
def test_input_leads_to_state(fields, digest_input, expected_state, is_refunded):
    transition = transition_digest(replace(IN_FLIGHT, **fields), digest_input, NOW)
    assert transition.digest.state == expected_state
    assert (RefundBudget() in transition.effects) is is_refunded


@pytest.mark.parametrize(
    ("state", "digest_input"),
    [
        (DigestState.IN_FLIGHT, Claimed(9)),
        (DigestState.SENT, end_attempt(OutcomeKind.RETRY)),
        (DigestState.SENT, RetryRequested()),
        (DigestState.HELD, TurnSeen()),
        (DigestState.IN_FLIGHT, TurnEnded(TurnResult.COMPLETED, HOOK)),
        (DigestState.ACCEPTED, TurnEnded(TurnResult.COMPLETED, HOOK)),
        (DigestState.ACCEPTED, end_attempt(OutcomeKind.UNKNOWN, "harness")),
        (DigestState.PROCESSING, end_attempt(OutcomeKind.SENT, "harness")),
        (DigestState.PROCESSING, TurnStarted(HOOK)),
        (DigestState.PROCESSING, EventsRemoved(1, 1, ALREADY_READ)),
        (DigestState.PROCESSING, TurnNotStarted(HOOK, Handover())),
        (DigestState.COMPLETED, TurnEnded(TurnResult.FAILED, HOOK)),
        (DigestState.INTERRUPTED, RetryRequested()),
        (DigestState.DISMISSED, RetryRequested()),
    ],
)
def test_late_input_changes_nothing(state, digest_input):
    digest = replace(IN_FLIGHT, state=state, ended_at=None if state in OPEN_STATES else NOW - 1)
    transition = transition_digest(digest, digest_input, NOW)
    assert (transition.digest, transition.effects) == (digest, [])


@pytest.mark.parametrize(
    ("attempt_count", "attempt", "expected_kind", "expected_delay"),
    [
        (0, end_attempt(OutcomeKind.RETRY), HoldKind.RETRY, 1),
        (3, end_attempt(OutcomeKind.RETRY), HoldKind.RETRY, 8),
        (3, replace(end_attempt(OutcomeKind.RETRY), jitter=0.5), HoldKind.RETRY, 6),
        (5000, end_attempt(OutcomeKind.RETRY), HoldKind.RETRY, 60),
        (0, end_attempt(OutcomeKind.RETRY, retry_after=90), HoldKind.RETRY, 90),
        (0, end_attempt(OutcomeKind.RETRY, retry_after=1e9), HoldKind.RETRY, 3600),
        (3, end_attempt(OutcomeKind.UNKNOWN, retry_after=0), HoldKind.UNKNOWN_RESULT, 0),
        (3, end_attempt(OutcomeKind.HELD, retry_after=2, state=AgentState.BUSY), HoldKind.BUSY, 2),
        (3, end_attempt(OutcomeKind.HELD, state=AgentState.UNKNOWN), HoldKind.TRANSPORT, 1),
    ],
)
def test_delay_before_next_attempt(attempt_count, attempt, expected_kind, expected_delay):
    transition = transition_digest(replace(IN_FLIGHT, attempt_count=attempt_count), attempt, NOW)
    hold = find_effect(transition, ReleaseClaim).hold
    assert (hold.kind, hold.until) == (expected_kind, NOW + expected_delay)


@pytest.mark.parametrize(
    ("transport_name", "seen_at", "awaits_turn"),
    [("webhook", None, False), ("tmux", None, True), ("tmux", 999.0, False)],
)
def test_prompt_awaits_turn_unless_one_was_seen(transport_name, seen_at, awaits_turn):
    digest = replace(IN_FLIGHT, seen_at=seen_at)
    transition = transition_digest(digest, end_attempt(OutcomeKind.SENT, transport_name), NOW)
    assert find_effect(transition, CountWake) == CountWake(4, awaits_turn)


@pytest.mark.parametrize(
    ("failure_count", "turn", "expected_kind", "expected_delay"),
    [
        (0, TurnEnded(TurnResult.FAILED, HOOK), HoldKind.FAILED, 5),
        (3, TurnEnded(TurnResult.FAILED, HOOK), HoldKind.FAILED, 40),
        (11, TurnEnded(TurnResult.FAILED, HOOK), HoldKind.FAILED, 3600),
        (0, TurnEnded(TurnResult.LIMITED, HOOK, NOW + 9000), HoldKind.LIMITED, 9000),
        (0, TurnEnded(TurnResult.LIMITED, HOOK, NOW - 1), HoldKind.LIMITED, 5),
    ],
)
def test_delay_before_repeated_turn(failure_count, turn, expected_kind, expected_delay):
    digest = replace(IN_FLIGHT, failure_count=failure_count, **PROCESSING)
    transition = transition_digest(digest, turn, NOW)
    hold = find_effect(transition, ReleaseClaim).hold
    assert (hold.kind, hold.until) == (expected_kind, NOW + expected_delay)
    assert find_effect(transition, CountTurn) == CountTurn(TurnResult.FAILED)
    assert not find_effect(transition, CountWake)


def test_failed_turn_leaves_no_outstanding_attempt():
    digest = replace(IN_FLIGHT, unknown_count=1, **PROCESSING)
    failed = transition_digest(digest, TurnEnded(TurnResult.FAILED, HOOK), NOW).digest
    assert (failed.unknown_count, failed.handover, failed.repeat_count) == (0, None, 1)


def test_digest_that_is_too_large_requeues_its_events():
    transition = transition_digest(
        IN_FLIGHT, end_attempt(OutcomeKind.REFUSED, is_too_large=True), NOW
    )
    assert find_effect(transition, RequeueEvents) == RequeueEvents(4)


def test_documented_diagram_is_generated_from_transition_table():
    documented = (ROOT / "docs/architecture.md").read_text()
    assert render_diagram() in documented, "paste in `python -m tests.support.state_diagram`"


def test_dead_digest_keeps_handover_for_its_retry():
    handover = Handover(method="queue", key="KEY", is_accepted=True)
    digest = Digest("id", "route", 0, DigestState.IN_FLIGHT, unknown_count=1, handover=handover)
    ended = AttemptEnded(Outcome(OutcomeKind.UNKNOWN), TransportTraits(starts_turn=True), 100)
    dead = transition_digest(digest, ended, 1).digest
    assert (dead.state, dead.handover) == (DigestState.DEAD, handover)
    assert transition_digest(dead, RetryRequested(), 2).digest.handover == handover
    assert transition_digest(dead, DismissalRequested(), 2).digest.handover is None
