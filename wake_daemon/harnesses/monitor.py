"""Asks harnesses and their screens for what no hook reports: an interrupt, an error, an exit."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import structlog
from msgspec.structs import replace
from ulid import ULID

from wake_daemon.core.agent_state import AgentRecord, AgentSignal, HookFired, StateObserved
from wake_daemon.core.delivery import AgentState, Handover, PiggybackRequest, TurnResult
from wake_daemon.core.digest_inputs import DigestInput, TurnEnded, TurnNotStarted, TurnStarted
from wake_daemon.core.digest_state import TURN_STATES, DigestState
from wake_daemon.core.reasons import Reason
from wake_daemon.core.times import get_aligned_delay
from wake_daemon.harnesses import base, identity
from wake_daemon.harnesses.targets import Target, open_target
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import delivery_state, sessions
from wake_daemon.store.ledger.delivery_state import StoredHandover
from wake_daemon.store.stores import Stores
from wake_daemon.transports.tmux.server import NotReady
from wake_daemon.transports.tmux.transport import TmuxTransport

log = structlog.get_logger()

POLL_SECONDS = 1.0
UNCONNECTED_POLL_SECONDS = 5.0
PROBE_TIMEOUT_SECONDS = 10.0
# Counts of polls, so that a loaded machine gives the harness more time too.
UNREPORTED_END_POLL_COUNT = 6  # consecutive idle polls; a slow hook must be able to report first
IDLE_POLL_COUNT = 2  # the same if no wake's result depends on that hook
TURN_START_POLL_COUNT = 30  # consecutive idle polls after a wake was accepted
EXIT_POLL_PERIOD = 5  # an idle harness that is killed runs no hook
GONE_POLL_PERIOD = 10
OBSERVATION_SECONDS = 120.0  # renewed when half of it has passed
_WORKING_STATES = (AgentState.BUSY, AgentState.BLOCKED)
# `engine.piggyback.claim_events`, which this layer cannot import.
ClaimEvents = Callable[[Stores, PiggybackRequest], Awaitable[str]]


class TurnMonitor:
    def __init__(self, stores: Stores, tmux: TmuxTransport, claim_events: ClaimEvents) -> None:
        self._stores, self._tmux, self._claim_events = stores, tmux, claim_events
        # By agent: what was stored when it was first seen idle, and the polls since then.
        self._idle_polls: dict[str, tuple[object, int]] = {}
        self._poll_count = 0
        self._failures: dict[str, str] = {}  # by agent, so that each cause is logged once

    async def check_agents(self) -> float:
        """Return the seconds until the next call."""
        bindings, turns, records = await self._stores.ledger.run_short_read(self._load_agents)
        now = self._stores.clock.get_time()
        self._poll_count += 1
        names = {
            each.agent for each in bindings if self._needs_probe(each, records[each.agent], now)
        }
        await asyncio.gather(
            *(self._check_agent(records[name], turns.get(name)) for name in {*names, *turns})
        )
        return POLL_SECONDS if bindings else get_aligned_delay(now, UNCONNECTED_POLL_SECONDS)

    def _needs_probe(
        self, binding: sessions.HarnessBinding, record: AgentRecord, now: float
    ) -> bool:
        session = binding.session
        if record.state is AgentState.GONE:  # a new session of some harnesses runs no hook
            return self._poll_count % GONE_POLL_PERIOD == 0 and not record.is_self_reported
        if not session or session.has_ended:
            return False
        if record.get_state(now) in _WORKING_STATES or not session.last_hook_at:
            return True
        # A lease can expire during a turn, while the machine sleeps or no daemon runs.
        return self._poll_count % EXIT_POLL_PERIOD == 0 and (
            record.state in _WORKING_STATES or not identity.is_running(session)
        )

    async def _load_agents(
        self, tx: Transaction
    ) -> tuple[list[sessions.HarnessBinding], dict[str, StoredHandover], dict[str, AgentRecord]]:
        host, turns = self._stores.settings.hostname, {}
        bindings = await sessions.list_bindings(tx, host)
        # These include an agent that was disconnected during its turn.
        for agent in await sessions.list_agents_with_handover(tx, host):
            stored = await delivery_state.find_handover(tx, agent)
            if stored and stored.digest.state in TURN_STATES:
                turns[agent] = stored
        names = [*(binding.agent for binding in bindings), *turns]
        return bindings, turns, await delivery_state.load_agents(tx, names)

    async def _check_agent(self, record: AgentRecord, turn: StoredHandover | None) -> None:
        now = self._stores.clock.get_time()  # a hook that reports after this takes precedence
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS), AsyncExitStack() as stack:
                await self._probe_agent(stack, record, turn, now)
        except Exception as error:  # even a malformed response must not stop the daemon
            if self._failures.get(record.agent) != repr(error):
                log.warning("cannot query a harness", agent=record.agent, cause=repr(error))
            self._failures[record.agent] = repr(error)
        else:
            self._failures.pop(record.agent, None)

    async def _probe_agent(
        self, stack: AsyncExitStack, record: AgentRecord, turn: StoredHandover | None, now: float
    ) -> None:
        ended = HookFired(AgentSignal.SESSION_ENDED, "its session has ended")
        try:
            target = await open_target(stack, self._stores, record.agent)
        except NotReady:
            if turn or record.state is not AgentState.GONE:
                await self._end_turn(record, turn, ended, now)
            return
        if record.state is AgentState.GONE and not turn:
            started = HookFired(AgentSignal.SESSION_STARTED, f"{target.harness.title} is running")
            await self._report_agent(record.agent, started, now)
            return
        if turn and turn.handover.session_key != target.session_key:
            # The stored state is that of the new session, so only the digest is updated.
            reason = Reason.from_text(ended.evidence)
            if turn.digest.state is DigestState.ACCEPTED:
                await self._report_digest(turn, TurnNotStarted(reason, Handover()), now)
            else:
                await self._report_digest(turn, TurnEnded(TurnResult.FAILED, reason), now)
        elif not (turn and await self._record_server_progress(target, record, turn, now)):
            await self._apply_state(target, record, turn, now)

    async def _record_server_progress(
        self, target: Target, record: AgentRecord, turn: StoredHandover, now: float
    ) -> bool:
        """Record the wake's progress, as the server reports it. Return whether its turn ended."""
        if not target.server or target.server.name != turn.handover.method:
            return False
        progress = await target.server.get_progress(turn.handover)
        has_started = progress is base.HandoverProgress.STARTED or isinstance(progress, HookFired)
        if has_started and turn.digest.state is DigestState.ACCEPTED:
            reason = Reason.from_text(f"reported by {target.harness.title}")
            await self._report_digest(turn, TurnStarted(reason), now)
        if isinstance(progress, HookFired):
            await self._end_turn(record, turn, progress, now)
            if progress.signal is AgentSignal.LIMIT_REACHED:  # only now that the limit is stored
                await target.server.cancel_retry()
        return isinstance(progress, HookFired)

    async def _apply_state(
        self, target: Target, record: AgentRecord, turn: StoredHandover | None, now: float
    ) -> None:
        observed, stored_state = await self._observe_state(target, now), record.get_state(now)
        is_processing = turn is not None and turn.digest.state is DigestState.PROCESSING
        is_working = stored_state in _WORKING_STATES
        if record.is_self_reported and stored_state is not AgentState.UNKNOWN and not turn:
            return
        # A server reports a limit while its own retry continues the turn.
        if observed.state is AgentState.LIMITED and not target.server:
            if is_processing or is_working:
                await self._end_turn(
                    record, turn, HookFired(AgentSignal.LIMIT_REACHED, observed.evidence), now
                )
            return
        if observed.state in (*_WORKING_STATES, AgentState.LIMITED):
            self._idle_polls.pop(record.agent, None)
            if (
                observed.state is not stored_state
                or record.expires_at < now + OBSERVATION_SECONDS / 2
            ):
                await self._report_agent(record.agent, observed, now)
            is_new_dialog = observed.state is AgentState.BLOCKED and observed.state != stored_state
            if is_new_dialog and turn and target.server:
                await target.server.show_conversation()  # only there can a person answer it
            if observed.state is AgentState.BUSY:
                await self._add_urgent_events(target, record.agent, now)
            return
        # An unknown state ends a turn only after its lease, and only if that frees a wake.
        can_wake = any(method.is_available for method in target.methods)
        if observed.state is AgentState.UNKNOWN and (
            is_working or (is_processing and not can_wake)
        ):
            return
        poll_count = self._count_idle_poll(record, turn)
        required_poll_count = UNREPORTED_END_POLL_COUNT if turn else IDLE_POLL_COUNT
        if turn and not is_processing and poll_count >= TURN_START_POLL_COUNT:
            await self._reject_method(turn, now)
        elif (is_processing or is_working) and poll_count >= required_poll_count:
            ended = await self._infer_turn_end(target, record, turn)
            await self._report_agent(record.agent, ended, now)

    async def _infer_turn_end(
        self, target: Target, record: AgentRecord, turn: StoredHandover | None
    ) -> HookFired:
        """Return how a turn has ended, if its harness became idle without reporting that."""
        evidence = f"{target.harness.title} became idle without reporting the end of its turn"
        if target.session.last_hook_at or (turn and target.server):
            return HookFired(target.harness.unreported_end_signal, evidence)
        # Without hooks or a server, a successful turn is unreported too, so the screen decides.
        # A dialog that a person has dismissed can leave the same screen as an error.
        if turn and record.state is not AgentState.BLOCKED:
            with suppress(NotReady):
                if (await self._tmux.read_screen(await target.find_pane())).shows_failed_turn:
                    return HookFired(AgentSignal.TURN_FAILED, "its screen shows an error")
        return HookFired(AgentSignal.TURN_ENDED, evidence)

    async def _add_urgent_events(self, target: Target, agent: str, now: float) -> None:
        server = target.server
        if not (server and server.joins_running_turn and target.session.id):
            return
        handover = Handover(
            target.session_key, server.name, server.title, str(ULID()), offered_at=now
        )
        request = PiggybackRequest(
            agent, target.harness.name, handover, server.max_prompt_bytes, None
        )
        if text := await self._claim_events(self._stores, request):
            # If this fails, the server reports no end for the key, so the events are repeated.
            await server.hand_over(replace(handover, text=text), is_repeat=True)

    async def _observe_state(self, target: Target, now: float) -> StateObserved:
        state, evidence = await target.query_state(), f"reported by {target.harness.title}"
        if state is AgentState.UNKNOWN:
            with suppress(NotReady):
                reading = await self._tmux.read_screen(await target.find_pane())
                state, evidence = reading.state, reading.reason
        return StateObserved(state, evidence, now + OBSERVATION_SECONDS)

    def _count_idle_poll(self, record: AgentRecord, turn: StoredHandover | None) -> int:
        version = record.reported_at, turn and turn.digest
        previous_version, poll_count = self._idle_polls.get(record.agent, (None, 0))
        poll_count = poll_count + 1 if version == previous_version else 1
        self._idle_polls[record.agent] = version, poll_count
        return poll_count

    async def _end_turn(
        self, record: AgentRecord, turn: StoredHandover | None, ended: HookFired, now: float
    ) -> None:
        """Report `ended`, unless a hook has ended the claim of `turn` since it was loaded."""

        async def report_end(tx: Transaction) -> None:
            stored = await delivery_state.find_handover(tx, record.agent, lock=True)
            if (stored and stored.route.claim_token) != (turn and turn.route.claim_token):
                return
            await delivery_state.report_agent(tx, record.agent, ended, now)
            if stored and stored.digest.state is DigestState.ACCEPTED:
                not_started = TurnNotStarted(Reason.from_text(ended.evidence), Handover())
                update = delivery_state.DigestUpdate.for_claim(stored.route, not_started, now)
                await delivery_state.update_digests(tx, [update])

        await self._stores.ledger.run_write(report_end)

    async def _reject_method(self, turn: StoredHandover, now: float) -> None:
        previous = turn.handover
        handover = Handover(
            previous.session_key, failed_methods=(*previous.failed_methods, previous.method)
        )
        reason = Reason.from_text(f"{previous.title} accepted it; no turn started")
        await self._report_digest(turn, TurnNotStarted(reason, handover), now)

    async def _report_digest(
        self, turn: StoredHandover, digest_input: DigestInput, now: float
    ) -> None:
        update = delivery_state.DigestUpdate.for_claim(turn.route, digest_input, now)
        await self._stores.ledger.run_write(delivery_state.update_digests, [update])

    async def _report_agent(
        self, agent: str, report: HookFired | StateObserved, now: float
    ) -> None:
        await self._stores.ledger.run_write(delivery_state.report_agent, agent, report, now)
