"""A simulated harness. Its turns continue while no daemon runs, and its hooks write the ledger.

Like the harnesses that have a server, it ignores a repeated handover key, and it can be queried
for the progress of a handover.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from tests.simulation.model import MAIL, check_invariant
from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import (
    AgentState,
    Handover,
    Outcome,
    OutcomeKind,
    PiggybackRequest,
    TurnResult,
)
from wake_daemon.core.digest_inputs import (
    HandoverRecorded,
    TurnEnded,
    TurnJoined,
    TurnNotStarted,
    TurnStarted,
)
from wake_daemon.core.digest_state import TURN_STATES, DigestState
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.core.reasons import Reason
from wake_daemon.engine import piggyback
from wake_daemon.store.ledger import delivery_state, digest_events

EVIDENCE = "reported by the harness"
REASON = Reason.from_text(EVIDENCE)
FINAL_SIGNALS = (AgentSignal.TURN_ENDED, AgentSignal.TURN_INTERRUPTED)
SIGNAL_WEIGHTS = {
    AgentSignal.TURN_ENDED: 4,
    AgentSignal.TURN_FAILED: 3,
    AgentSignal.TURN_INTERRUPTED: 1,
    AgentSignal.LIMIT_REACHED: 1,
    None: 1,  # the turn hangs
}
MISSED_HOOK_PROBABILITY = 0.2  # at the end of a wake's turn
MAX_HOOK_BYTES = 9_000


def get_event_key(event):
    if event.kind == "heartbeat_pulse":
        return event.log_id, event.payload["targetIdentity"], event.payload["pulseId"]
    return None if event.kind in ("all_idle", "alert", "task_stalled") else event.source_id


def list_event_keys(queued_events):
    return [(queued.event.source_id, get_event_key(queued.event)) for queued in queued_events]


@dataclass(eq=False)
class Turn:
    route: tuple | None = None  # None for a person's prompt
    event_id: str = ""
    events: list = field(default_factory=list)
    text: str = ""
    joined: list = field(default_factory=list)  # a `Turn` for each text that a hook has added
    is_recorded: bool = False  # the ledger has stored its acceptance or its start
    has_started: bool = False
    is_hung: bool = False
    is_start_recorded: bool = False
    is_end_recorded: bool = False  # by its own hook
    end: HookFired | None = None


class SimulatedHarness:
    def __init__(self, simulation, agent):
        self.simulation, self.agent = simulation, agent
        self.model, self.rng = simulation.model, simulation.rng
        self.session_number, self.is_alive = 0, True
        self.turns_by_key, self.queued_turn, self.running_turn = {}, None, None

    @property
    def session_key(self):
        return str(self.session_number) if self.is_alive else "none"

    @property
    def open_turns(self):
        return [turn for turn in (self.running_turn, self.queued_turn) if turn]

    # The daemon's side, in place of `HarnessTransport` and `TurnMonitor`.

    async def send_wake(self, process, wake, route, events):
        async def record_handover(handover):
            return await process.daemon.stores.ledger.run_write(report_handover, handover)

        async def report_handover(tx, handover):
            now = self.simulation.clock.get_time()
            return await delivery_state.report_digest(tx, wake, HandoverRecorded(handover), now)

        offer = wake.handover
        if not offer or offer.session_key != self.session_key:
            offer = Handover(self.session_key, key=self.rng.randbytes(8).hex())
        rendered = render_wake(wake)
        if offer.key not in self.turns_by_key:
            offer = replace(offer, carried_ids=rendered.carried_ids)
        if not await record_handover(offer):
            return Outcome(OutcomeKind.HELD, "another daemon has taken over the claim")
        has_fault = await process.pause_at_boundary("before a send")
        if not self.is_alive or offer.session_key != self.session_key:
            return Outcome(OutcomeKind.HELD, "its session has ended", 3, AgentState.GONE)
        if offer.key not in self.turns_by_key:
            self.simulation.check_agent_has_no_turn(wake)
            if self.open_turns:
                return Outcome(OutcomeKind.HELD, "mid-turn", 3, AgentState.BUSY)
            if not has_fault or self.rng.random() < 0.5:
                self.queued_turn = Turn(route, wake.id, events, rendered.text)
                self.turns_by_key[offer.key] = self.queued_turn
        self.simulation.add_trace_line("  handover", route, wake.id, events, f"{has_fault=}")
        turn = self.turns_by_key.get(offer.key)
        await process.pause_at_boundary("after a send")
        if has_fault:
            return Outcome(OutcomeKind.UNKNOWN, "no answer")
        if await record_handover(replace(offer, is_accepted=True)):
            turn.is_recorded = True
        return Outcome(OutcomeKind.SENT, "accepted")

    async def probe_turn(self, tx):
        """Report what no hook has reported about the claimed wake."""
        stored = await delivery_state.find_handover(tx, self.agent, lock=True)
        if not stored or stored.digest.state not in TURN_STATES:
            return
        if stored.handover.session_key != self.session_key:
            await self._report_digest(tx, stored, TurnEnded(TurnResult.FAILED, REASON))
            await self._report_digest(tx, stored, TurnNotStarted(REASON, Handover()))
        elif (turn := self.turns_by_key[stored.handover.key]).has_started:
            await self._report_digest(tx, stored, TurnStarted(REASON))
            if turn.end:
                await self._report_agent(tx, turn.end)

    async def _report_digest(self, tx, stored, digest_input):
        now = self.simulation.clock.get_time()
        update = delivery_state.DigestUpdate.for_claim(stored.route, digest_input, now)
        await delivery_state.update_digests(tx, [update])

    async def _report_agent(self, tx, fired):
        await delivery_state.report_agent(tx, self.agent, fired, self.simulation.clock.get_time())

    # The harness's side.

    def run_step(self):
        """Take one random step, which may be a fault."""
        turn, draw = self.running_turn, self.rng.random()
        if not self.is_alive or (self.queued_turn and not turn and draw < 0.85):
            self.run_step_without_fault()
        elif draw > (0.5 if turn and turn.is_hung else 0.95):
            self._kill_session()
        elif not turn:
            if self.queued_turn or draw < 0.1:
                self._start_turn(Turn())
        elif turn.is_hung or self._piggyback_events(turn, prompt=None):
            return
        elif draw < 0.35:
            self._read_mail(turn)
        elif signal := self.rng.choices(list(SIGNAL_WEIGHTS), SIGNAL_WEIGHTS.values())[0]:
            self._end_turn(signal, self.rng.random() < MISSED_HOOK_PROBABILITY)
        else:
            turn.is_hung = True
            self._count_step("hung turns")

    def run_step_without_fault(self):
        """Return False if the harness is idle, and the ledger does not hold it to be busy."""
        if not self.is_alive:
            self.session_number, self.is_alive = self.session_number + 1, True
            self._fire_hook(HookFired(AgentSignal.SESSION_STARTED, EVIDENCE))
        elif self.running_turn and self.running_turn.is_hung:
            self._kill_session()
        elif self.running_turn:
            self._end_turn(AgentSignal.TURN_ENDED, is_hook_missed=False)
        elif self.queued_turn:
            turn, self.queued_turn = self.queued_turn, None
            self._start_turn(turn)
        elif self._is_stored_as_busy():
            self._fire_hook(HookFired(AgentSignal.PROMPT_IDLE, EVIDENCE))
        else:
            return False
        return True

    def shift_reset_times(self, seconds):
        """A clock jump does not change the remaining duration of a usage limit."""
        for turn in self.turns_by_key.values():
            if turn.end and turn.end.reset_at:
                turn.end = replace(turn.end, reset_at=turn.end.reset_at + seconds)

    def _is_stored_as_busy(self):
        query = """SELECT 1 FROM agents
            WHERE agent = ? AND state = 'busy' AND evidence = ? AND reported_at <= ?"""
        now = self.simulation.clock.get_time()
        return bool(self.simulation.ledger.run_sql(query, self.agent, EVIDENCE, now))

    def _start_turn(self, turn):
        async def report_start(tx):
            stored = await delivery_state.find_handover(tx, self.agent, lock=True)
            if stored and self.turns_by_key.get(stored.handover.key) is turn:
                await self._report_digest(tx, stored, TurnStarted(REASON))
                turn.is_recorded = turn.is_start_recorded = True
            elif stored and stored.handover.session_key != self.session_key:
                await self._report_digest(tx, stored, TurnEnded(TurnResult.FAILED, REASON))
            elif stored and stored.digest.state is DigestState.PROCESSING:
                handover = replace(stored.handover, carried_ids=())
                joined = TurnJoined(handover, stored.digest.size, REASON)
                await self._report_digest(tx, stored, joined)
            await self._report_agent(tx, HookFired(AgentSignal.TURN_STARTED, EVIDENCE))

        self.running_turn, turn.has_started = turn, True
        self._count_step("turns" if turn.route else "prompts", turn.event_id)
        if turn.route:
            is_clustered = self.simulation.settings.is_clustered
            self.simulation.reports.record_receipt(turn.route, turn.event_id, turn.events)
            self.model.check_turn_start(turn.route, turn.event_id, turn.events, is_clustered)
        self._run_write(report_start)
        self.simulation.stalls.record_activity(self.agent)
        self._piggyback_events(turn, prompt=turn.event_id)

    def _piggyback_events(self, turn, prompt):
        """Run the product's claim, as a prompt's or a tool's hook does. Return the added text."""
        stores, route = self.simulation.team.stores, (self.agent, "claude")
        stored = self._run_write(delivery_state.find_handover, self.agent)
        if stored and stored.handover.session_key != self.session_key:
            return ""
        offer = Handover(self.session_key, key=self.rng.randbytes(8).hex())
        request = PiggybackRequest(self.agent, "claude", offer, MAX_HOOK_BYTES, prompt)
        claim = piggyback.claim_events(stores, request)
        if not (text := self.simulation.client_process.run_to_completion(claim)):
            return ""
        check_invariant("hook output too long", len(text.encode()) <= MAX_HOOK_BYTES, route)
        event_id = text.rpartition("(wake ")[2].rstrip(")")
        condition = "digest = ? AND dropped IS NULL ORDER BY id"
        events = list_event_keys(self._run_write(digest_events.load_events, condition, event_id))
        self._count_step(
            "piggybacks" if prompt is not None else "urgent piggybacks", event_id, events
        )
        earlier = stored and self.turns_by_key[stored.handover.key]
        added = [each for each in events if not earlier or each not in earlier.events]
        self.model.check_attempt(route, event_id, added, False, self.model.step)
        if earlier and earlier.end:  # unobserved, so it gets the result of this turn
            self.model.allow_repeat(event_id)
        self.model.check_turn_start(route, event_id, events, may_be_reordered=True)
        self.simulation.reports.record_receipt(route, event_id, events, is_piggybacked=True)
        joined = Turn(route, event_id, events, text, has_started=True, is_start_recorded=True)
        turn.joined.append(joined)
        self.turns_by_key[offer.key] = joined
        return text

    def _read_mail(self, turn):
        mailbox = self.simulation.team.mailbox(self.agent)
        for event in self.model.events:
            if event.kind == MAIL and (event.key, event.key) in turn.events:
                self.simulation.client_process.run_to_completion(mailbox.mark_read(event.key))
                self.model.mark_stale(event.key, [self.agent], is_read=True)
                self._count_step("reads in a turn", event.key)

    def _end_turn(self, signal, is_hook_missed):
        turn, self.running_turn, now = self.running_turn, None, self.simulation.clock.get_time()
        is_limit = signal is AgentSignal.LIMIT_REACHED
        end = HookFired(signal, EVIDENCE, now + self.rng.choice([30, 200]) if is_limit else None)
        self._count_step(signal.value, turn.event_id, f"{is_hook_missed=}")
        parts = [turn, *turn.joined]
        for part in parts:
            part.end = end
            if part.route and signal in FINAL_SIGNALS:
                self.model.finish_turn(part.route, part.event_id, part.events)
            if signal is AgentSignal.TURN_ENDED:
                self.model.allow_marks(self.agent, part.events, part.text)
        if not (parts[-1].route and is_hook_missed):
            # After the clock was set back, a hook looks older than the stored state and is ignored.
            query = "SELECT 1 FROM agents WHERE agent = ? AND reported_at > ?"
            is_late = self.simulation.ledger.run_sql(query, self.agent, now)
            for part in parts:
                part.is_end_recorded = part.is_start_recorded and not is_late
            if not is_late:
                self._attribute_result(turn)
            self._fire_hook(turn.end)

    def _attribute_result(self, turn):
        """A documented limit: a wake whose turn ended unobserved gets the result of `turn`."""
        for (key,) in self.simulation.ledger.run_sql(
            """SELECT handover ->> 'key' FROM routes r JOIN digests d ON d.id = r.digest_id
            WHERE agent = ? AND state = 'processing'""",
            self.agent,
        ):
            earlier = self.turns_by_key.get(key)
            if not earlier or earlier in (turn, *turn.joined) or earlier.is_end_recorded:
                continue
            if turn.end.signal in FINAL_SIGNALS:
                self.model.finish_turn(earlier.route, earlier.event_id, earlier.events)
            else:
                self.model.allow_repeat(earlier.event_id)

    def _kill_session(self):
        """No hook reports this."""
        self._count_step("killed sessions")
        self.simulation.stalls.record_gone(self.agent)
        for turn in self.turns_by_key.values():
            if turn.end and turn.end.signal in FINAL_SIGNALS and not turn.is_end_recorded:
                self.model.allow_repeat(turn.event_id)  # no probe can learn its result any more
        self.is_alive, self.turns_by_key = False, {}
        self.running_turn = self.queued_turn = None

    def _fire_hook(self, fired):
        self._run_write(self._report_agent, fired)

    def _run_write(self, operation, *args):
        ledger = self.simulation.team.stores.ledger
        return self.simulation.client_process.run_to_completion(ledger.run_write(operation, *args))

    def _count_step(self, name, *details):
        self.simulation.counts[name] += 1
        self.simulation.add_trace_line("harness", self.agent, name, *details)
