"""The state machine of one agent: what it is doing, its pause and its budget."""

from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from wake_daemon.core.delivery import AgentState, TurnResult
from wake_daemon.core.reasons import BACKOFF_HOLDS, BUDGET_HOLDS, HoldKind

TEAM = "*"  # the row of `agents` that holds the team's pause and budget
BUDGET_PERIOD_SECONDS = 3600.0
# A report that is older than the stored one by more than this means that the clock was set back.
MAX_REORDER_SECONDS = 900.0
# A state that is reported again within this time of its lease's end counts as uninterrupted.
LEASE_GAP_SECONDS = 60.0


class AgentSignal(StrEnum):
    """What a harness's hook event means, or what a probe found in place of a hook."""

    SESSION_STARTED = auto()
    TURN_STARTED = auto()
    TOOL_FINISHED = auto()
    DIALOG_OPENED = auto()
    TURN_ENDED = auto()
    TURN_FAILED = auto()
    TURN_INTERRUPTED = auto()
    LIMIT_REACHED = auto()
    PROMPT_IDLE = auto()  # a notification, some time after the turn
    SESSION_ENDED = auto()
    SUBAGENT_DIALOG_OPENED = auto()
    SUBAGENT_ACTIVE = auto()  # its parent may be idle, so this only ends the subagent's dialog


SIGNAL_STATES = {
    AgentSignal.SESSION_STARTED: AgentState.IDLE,
    AgentSignal.TURN_STARTED: AgentState.BUSY,
    AgentSignal.TOOL_FINISHED: AgentState.BUSY,
    AgentSignal.DIALOG_OPENED: AgentState.BLOCKED,
    AgentSignal.TURN_ENDED: AgentState.IDLE,
    AgentSignal.TURN_FAILED: AgentState.IDLE,
    AgentSignal.TURN_INTERRUPTED: AgentState.IDLE,
    AgentSignal.LIMIT_REACHED: AgentState.LIMITED,
    AgentSignal.PROMPT_IDLE: AgentState.IDLE,
    AgentSignal.SESSION_ENDED: AgentState.GONE,
    AgentSignal.SUBAGENT_DIALOG_OPENED: AgentState.BLOCKED,
}
SIGNAL_TURN_RESULTS = {
    AgentSignal.TURN_ENDED: TurnResult.COMPLETED,
    AgentSignal.TURN_FAILED: TurnResult.FAILED,
    AgentSignal.TURN_INTERRUPTED: TurnResult.INTERRUPTED,
    AgentSignal.LIMIT_REACHED: TurnResult.LIMITED,
    AgentSignal.SESSION_ENDED: TurnResult.FAILED,
}
# These can follow a usage limit, and do not show that it has ended.
SIGNALS_WITHIN_LIMIT = frozenset({AgentSignal.PROMPT_IDLE, AgentSignal.TURN_FAILED})
# After these, the cause of a failed turn is probably over.
RECOVERY_SIGNALS = frozenset({AgentSignal.SESSION_STARTED, AgentSignal.TURN_ENDED})
TURN_SIGNALS = frozenset(SIGNAL_STATES) - {
    AgentSignal.SESSION_STARTED,
    AgentSignal.PROMPT_IDLE,
    AgentSignal.SESSION_ENDED,
}
# How long a hook's state applies, unless a probe renews it. LIMITED and GONE must expire, because
# no hook reports the end of a usage limit or the start of Codex.
HOOK_LEASE_SECONDS = {
    AgentState.IDLE: 3600,
    AgentState.BUSY: 600,
    AgentState.BLOCKED: 600,
    AgentState.LIMITED: 900,
    AgentState.GONE: 5,
}
_TEAM_HOLDS = frozenset({HoldKind.TEAM_BUDGET})
_STATE_HOLDS = frozenset(HoldKind) - BACKOFF_HOLDS - {HoldKind.PAUSED, HoldKind.DISABLED}


class AgentRecord(Struct, frozen=True, array_like=True, gc=False):
    """A row of `agents`."""

    agent: str
    state: AgentState = AgentState.UNKNOWN
    evidence: str = ""
    reported_at: float = 0.0
    expires_at: float = 0.0
    state_before_dialog: AgentState | None = None  # restored when a subagent's dialog closes
    last_turn_at: float | None = None
    is_paused: bool = False
    budget_started_at: float = 0.0
    budget_used: int = 0
    state_since: float = 0.0
    is_self_reported: bool = False  # by `agent report`, which no probe overrides

    def get_state(self, now: float) -> AgentState:
        return self.state if now < self.expires_at else AgentState.UNKNOWN

    def count_recent_wakes(self, now: float) -> int:
        """Return the wakes charged in the present budget period."""
        return self.budget_used if abs(now - self.budget_started_at) < BUDGET_PERIOD_SECONDS else 0


# Inputs


class HookFired(Struct, frozen=True):
    signal: AgentSignal
    evidence: str
    reset_at: float | None = None  # with LIMIT_REACHED, if the harness names the time


class StateReported(Struct, frozen=True):
    """The agent's own report."""

    state: AgentState
    evidence: str
    lease_seconds: float


class StateObserved(Struct, frozen=True):
    """What an attempt or a probe saw. It began at the transition's `now`."""

    state: AgentState
    evidence: str
    expires_at: float


class ClockSetBack(Struct, frozen=True):
    pass


class Paused(Struct, frozen=True):
    pass


class Resumed(Struct, frozen=True):
    keeps_pause: bool = False  # the team was resumed, which leaves an agent's own pause


class BudgetCharged(Struct, frozen=True):
    pass


class BudgetRefunded(Struct, frozen=True):
    pass


AgentInput = (
    HookFired
    | StateReported
    | StateObserved
    | ClockSetBack
    | Paused
    | Resumed
    | BudgetCharged
    | BudgetRefunded
)


class AgentTransition(Struct, frozen=True):
    agent: AgentRecord
    lifted_holds: frozenset[HoldKind] = frozenset()  # routes with these are planned again now
    saw_turn: bool = False
    turn_result: TurnResult | None = None  # it ends the digest that the harness is processing


def transition_agent(agent: AgentRecord, agent_input: AgentInput, now: float) -> AgentTransition:
    """Return the agent after `agent_input`, and the effects on its routes."""
    match agent_input:
        case HookFired():
            return _apply_signal(agent, agent_input, now)
        case StateReported(state, evidence, lease_seconds):
            agent = _set_state(agent, state, evidence, now, now + lease_seconds)
            agent = replace(agent, is_self_reported=True)
            return AgentTransition(agent, _STATE_HOLDS, saw_turn=state is AgentState.BUSY)
        case StateObserved(state, evidence, expires_at):
            agent = _set_state(agent, state, evidence, now, expires_at)
            return AgentTransition(agent, saw_turn=state is AgentState.BUSY)
        case ClockSetBack():
            if agent.reported_at > now:
                agent = replace(agent, reported_at=now, expires_at=now)
            return AgentTransition(agent)
        case Paused():
            return AgentTransition(replace(agent, is_paused=True))
        case Resumed(keeps_pause):
            agent = replace(agent, is_paused=agent.is_paused and keeps_pause, budget_used=0)
            if agent.state is AgentState.LIMITED:
                agent = replace(agent, state=AgentState.UNKNOWN, expires_at=now)
            return AgentTransition(agent, frozenset(HoldKind))
        case BudgetCharged():
            wake_count = agent.count_recent_wakes(now)
            started_at = agent.budget_started_at if wake_count else now
            agent = replace(agent, budget_started_at=started_at, budget_used=wake_count + 1)
            return AgentTransition(agent)
        case BudgetRefunded():
            agent = replace(agent, budget_used=max(agent.budget_used - 1, 0))
            return AgentTransition(agent, _TEAM_HOLDS if agent.agent == TEAM else BUDGET_HOLDS)


def _apply_signal(agent: AgentRecord, hook: HookFired, now: float) -> AgentTransition:
    signal, is_limited = hook.signal, agent.get_state(now) is AgentState.LIMITED
    state = SIGNAL_STATES.get(signal) or agent.state_before_dialog
    if state is None or (is_limited and signal in SIGNALS_WITHIN_LIMIT):
        return AgentTransition(agent, turn_result=SIGNAL_TURN_RESULTS.get(signal))
    if signal is AgentSignal.SUBAGENT_DIALOG_OPENED:
        agent = replace(agent, state_before_dialog=agent.state_before_dialog or agent.state)
    elif signal is not AgentSignal.DIALOG_OPENED:
        agent = replace(agent, state_before_dialog=None)
    expires_at = hook.reset_at or now + HOOK_LEASE_SECONDS.get(state, 0)
    agent = _set_state(agent, state, hook.evidence, now, expires_at)
    saw_turn = signal in TURN_SIGNALS
    if agent.reported_at != now:  # the report is late, so it is about an earlier turn
        return AgentTransition(agent, _STATE_HOLDS, saw_turn)
    if saw_turn:
        agent = replace(agent, last_turn_at=now)
    holds = _STATE_HOLDS | {HoldKind.FAILED} if signal in RECOVERY_SIGNALS else _STATE_HOLDS
    return AgentTransition(agent, holds, saw_turn, SIGNAL_TURN_RESULTS.get(signal))


def _set_state(
    agent: AgentRecord, state: AgentState, evidence: str, now: float, expires_at: float
) -> AgentRecord:
    """Record what was true at `now`, unless a newer report is stored."""
    if now + 0.001 <= agent.reported_at <= now + MAX_REORDER_SECONDS:
        return agent
    if state is AgentState.BUSY or (state is AgentState.IDLE and agent.state is AgentState.BUSY):
        agent = replace(agent, last_turn_at=now)
    # IDLE and GONE continue after their lease, so a repeated report keeps `state_since`.
    is_persistent = state in (AgentState.IDLE, AgentState.GONE)
    has_expired = now >= agent.expires_at + LEASE_GAP_SECONDS and not is_persistent
    if state is not agent.state or has_expired or now < agent.state_since:
        agent = replace(agent, state_since=now)
    return replace(
        agent,
        state=state,
        evidence=evidence,
        reported_at=now,
        expires_at=expires_at,
        is_self_reported=False,
    )
