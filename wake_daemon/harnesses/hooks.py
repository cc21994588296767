"""Records what a hook reports about its agent."""

import re

from msgspec import Struct
from msgspec.structs import replace

from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import PIGGYBACK, Handover, PiggybackRequest, TurnResult
from wake_daemon.core.digest_inputs import DigestInput, TurnEnded, TurnJoined, TurnStarted
from wake_daemon.core.digest_state import DigestState
from wake_daemon.core.json_models import Json
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.harnesses import base, identity
from wake_daemon.harnesses.reset_time import parse_reset_time
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import delivery_state, sessions
from wake_daemon.system.processes import ProcessId

# A name without `@` must end its clause, or "You are reviewer for this diff" would match.
_NAMING_PROMPT = re.compile(
    r"\s*(?i:you are) +(?P<at>@)?(?P<name>[^\s@:,|*]+?)(?:[.,:;!](?!\S)|(?(at)(?!\S)|[ \t]*$))",
    re.MULTILINE,
)


class HookReport(Struct):
    hook: base.HookInput
    process: ProcessId | None  # of the harness
    inbox: str
    reported_at: float
    is_deferred: bool = False  # the harness no longer waits for the hook's output

    def get_session_info(self, harness: base.Harness) -> identity.SessionInfo:
        info = identity.SessionInfo.from_process(
            harness, self.hook.session_id, self.process, self.hook.cwd
        )
        is_prompt = harness.hook_signals.get(self.hook.hook_event_name) is AgentSignal.TURN_STARTED
        if is_prompt and (naming := _NAMING_PROMPT.match(self.hook.prompt or "")):
            info.assigned_name = f"@{naming['name']}"
        return info

    def build_piggyback_request(self, harness: base.Harness, agent: str) -> PiggybackRequest | None:
        """Return None unless a model request follows this hook and includes its output."""
        event = self.hook.hook_event_name
        signal = None if self.hook.agent_id else harness.hook_signals.get(event)
        if signal is AgentSignal.TURN_STARTED:
            max_bytes, prompt = harness.max_prompt_hook_bytes, self.hook.prompt or ""
        elif signal is AgentSignal.TOOL_FINISHED:
            max_bytes, prompt = base.MAX_HOOK_OUTPUT_BYTES, None
        else:
            return None
        key = identity.SessionInfo(harness, self.hook.session_id, self.process, "").key
        handover = Handover(key, PIGGYBACK, f"its {event} hook", offered_at=self.reported_at)
        return PiggybackRequest(agent, harness.name, handover, max_bytes, prompt)


async def record_report(
    tx: Transaction, host: str, harness: base.Harness, report: HookReport
) -> tuple[str | None, Json]:
    """Return the hook's agent, if it has one, and the hook's output."""
    event, signal = report.hook.hook_event_name, harness.get_signal(report.hook)
    info = report.get_session_info(harness)
    if report.is_deferred:
        for other in filter(info.is_bound_to, await sessions.list_bindings(tx, host, lock=True)):
            if other.session and other.session.last_hook_at >= report.reported_at:
                await _record_turn_transition(tx, other.agent, info, signal, report)
                return other.agent, {}  # a later hook has superseded it
    binding = await identity.bind_session(tx, host, info)
    is_start = harness.hook_signals.get(event) is AgentSignal.SESSION_STARTED
    if isinstance(binding, str):
        return None, {"systemMessage": binding} if binding and is_start else {}
    session = binding.session
    assert session
    output: Json = {}
    is_first_prompt = signal is AgentSignal.TURN_STARTED and not session.was_greeted
    if (is_start or is_first_prompt) and not report.is_deferred:
        session.was_greeted = True
        text = f"You are {binding.agent} in a team of agents. Your mail is in wake-daemon's tools."
        output["hookSpecificOutput"] = {"hookEventName": event, "additionalContext": text}
    session.inbox = report.inbox or session.inbox
    await _record_turn_transition(tx, binding.agent, info, signal, report)
    is_late_limit = signal is AgentSignal.LIMIT_REACHED and harness.has_limit_dialog
    if is_late_limit and await sessions.has_waiting_wake(tx, binding.agent):
        # The screen has reported this limit, and `resume` may have lifted it since. A failure
        # keeps a stored limit; otherwise the waiting wake finds out whether there is one.
        signal = AgentSignal.TURN_FAILED
    if signal and signal is not AgentSignal.SUBAGENT_ACTIVE:  # which says nothing of its parent
        session.last_hook_at = report.reported_at
        session.has_ended = signal is AgentSignal.SESSION_ENDED
    if signal:
        reset_at = None
        if signal is AgentSignal.LIMIT_REACHED:
            reset_at = parse_reset_time(
                report.hook.last_assistant_message or "", report.reported_at
            )
        fired = HookFired(signal, f"its {event} hook", reset_at)
        await delivery_state.report_agent(tx, binding.agent, fired, report.reported_at)
    await sessions.save_binding(tx, binding)
    return binding.agent, output


async def _record_turn_transition(
    tx: Transaction,
    agent: str,
    info: identity.SessionInfo,
    signal: AgentSignal | None,
    report: HookReport,
) -> None:
    """Record that the turn of the agent's wake has started, or that its session ended."""
    if not (stored := await delivery_state.find_handover(tx, agent, lock=True)):
        return
    digest_input: DigestInput
    if stored.handover.session_key != info.key:
        digest_input = TurnEnded(TurnResult.FAILED, Reason.from_text("its session has ended"))
    elif signal is AgentSignal.TURN_STARTED and stored.digest.id in (report.hook.prompt or ""):
        digest_input = TurnStarted(Reason.from_text(f"its {report.hook.hook_event_name} hook"))
    elif signal is AgentSignal.TURN_STARTED and stored.digest.state is DigestState.PROCESSING:
        # An interrupt that was not noticed yet may have removed the wake from the conversation.
        handover = replace(stored.handover, carried_ids=())
        digest_input = TurnJoined(handover, stored.digest.size, Reason(ReasonCode.PIGGYBACKED))
    else:
        return
    update = delivery_state.DigestUpdate.for_claim(stored.route, digest_input, report.reported_at)
    await delivery_state.update_digests(tx, [update])
