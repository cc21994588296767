"""Hands a wake to a connected harness by one delivery method.

An attempt ends when the harness has accepted the wake. Hooks and `TurnMonitor` then follow its
turn. What earlier attempts have done is the digest's `Handover`, so this module keeps no state.
"""

import shutil
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace
from ulid import ULID

from wake_daemon.core.delivery import (
    READY_STATES,
    AgentState,
    Destination,
    Handover,
    Outcome,
    OutcomeKind,
    Wake,
)
from wake_daemon.core.digest_inputs import DigestInput, HandoverRecorded, TurnStarted
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.core.reasons import Reason
from wake_daemon.harnesses import autostart, base, registry
from wake_daemon.harnesses.config_files.diagnosis import find_config_problem
from wake_daemon.harnesses.launcher import Launcher
from wake_daemon.harnesses.monitor import ClaimEvents, TurnMonitor
from wake_daemon.harnesses.targets import TMUX, NoSession, Target, open_target
from wake_daemon.store.ledger import autostarts, delivery_state, sessions
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport
from wake_daemon.transports.tmux.transport import TmuxTransport

HOLD_SECONDS = 3.0
SHORT_HOLD_SECONDS = 0.3  # for a condition that normally ends at once


class HarnessTransport(Transport):
    def __init__(self, stores: Stores, claim_events: ClaimEvents) -> None:
        self._stores = stores
        self._tmux = TmuxTransport(stores, registry.SCREEN_PROFILES)
        self._launcher = Launcher()
        self._monitor = TurnMonitor(stores, self._tmux, claim_events)

    async def send_wake(self, wake: Wake) -> Outcome:
        try:
            async with AsyncExitStack() as stack:
                target = await open_target(stack, self._stores, wake.agent)
                previous = wake.handover or Handover()
                if previous.session_key not in ("", target.session_key):
                    previous = Handover()  # a new session has nothing that an earlier one accepted
                previous = replace(previous, session_key=target.session_key)
                return await self._try_methods(wake, target, previous)
        except (Refused, Unavailable) as error:
            state, reason = getattr(error, "state", None), None
            if isinstance(error, NoSession):
                with suppress(Unavailable):  # an exception would mean that it may have arrived
                    reason = await autostart.start_agent(self._stores, self._launcher, wake.agent)
            return Outcome(OutcomeKind.HELD, reason or str(error), HOLD_SECONDS, state)

    async def observe_turns(self) -> float:
        return await self._monitor.check_agents()

    async def check_route(self, agent: str, destination: Destination) -> str | None:
        ledger = self._stores.ledger
        binding = await ledger.run_short_read(sessions.get_binding, agent)
        if binding and (problem := find_config_problem(binding)):
            return problem
        async with AsyncExitStack() as stack:
            try:
                target = await open_target(stack, self._stores, agent)
            except NoSession:
                if not (stored := await ledger.run_short_read(autostarts.find_autostart, agent)):
                    raise
                if not shutil.which(stored.options.executable):
                    return f"{stored.options.executable} is gone; run `connect --autostart` again"
                return stored.problem or None
            if any(method.is_available for method in target.methods):
                return None
            return await self._tmux.check_route(agent, await target.find_pane())

    async def _try_methods(self, wake: Wake, target: Target, previous: Handover) -> Outcome:
        methods = target.methods
        if previous.is_typed or (previous.method == TMUX and wake.may_have_arrived):
            methods = []  # its text may be in the pane already
        for method in methods:
            is_previous = method.name == previous.method
            if (
                is_previous
                and await method.get_progress(previous) is not base.HandoverProgress.ABSENT
            ):
                return await self._record_acceptance(wake, previous)
        if methods and methods[0].is_starting and not previous.failed_methods:
            return Outcome(OutcomeKind.HELD, f"{methods[0].title} is starting", SHORT_HOLD_SECONDS)
        if (state := await target.query_state()) not in READY_STATES:
            reason = f"reported by {target.harness.title}"
            return Outcome(OutcomeKind.HELD, reason, SHORT_HOLD_SECONDS, state)
        refusal = None
        for method in methods:
            if method.is_available and method.name not in previous.failed_methods:
                try:
                    return await self._hand_over(wake, method, previous)
                except base.HandoverDeclined as error:
                    refusal = error
        try:
            if TMUX not in previous.failed_methods:
                return await self._type_wake(wake, await target.find_pane(), previous)
        except Refused as error:
            if not previous.failed_methods:
                raise refusal or error from None
        titles = {method.name: method.title for method in target.methods}
        failed = " and ".join(titles.get(name, name) for name in previous.failed_methods)
        return Outcome(OutcomeKind.SENT, f"{failed} accepted it; no turn started")

    async def _hand_over(
        self, wake: Wake, method: base.DeliveryMethod, previous: Handover
    ) -> Outcome:
        is_repeat = previous.method == method.name
        rendered = render_wake(wake, method.max_prompt_bytes)
        handover = replace(
            self._create_handover(previous, method.name, method.title),
            key=previous.key if is_repeat else str(ULID()),
            text=rendered.text,
            carried_ids=rendered.carried_ids,
        )
        await self._record_handover(wake, handover)
        try:
            await method.hand_over(handover, is_repeat)
            return await self._record_acceptance(wake, handover)
        except Unavailable as error:
            # A held digest can gain events, which one that may have arrived must not.
            kind = OutcomeKind.HELD if wake.may_have_arrived else OutcomeKind.UNKNOWN
            return Outcome(kind, str(error), HOLD_SECONDS)

    async def _type_wake(self, wake: Wake, pane: Destination, previous: Handover) -> Outcome:
        handover = self._create_handover(previous, TMUX, "its tmux pane")
        await self._record_handover(wake, handover)
        outcome = await self._tmux.send_wake(replace(wake, destination=pane))
        if outcome.kind is OutcomeKind.RETRY:
            await self._report_digest(wake, HandoverRecorded(replace(handover, is_typed=True)))
        if outcome.kind is not OutcomeKind.SENT:
            return outcome
        await self._record_acceptance(wake, handover)
        if outcome.state is AgentState.BUSY:
            await self._report_digest(wake, TurnStarted(Reason.from_text("shown on its screen")))
        return outcome

    def _create_handover(self, previous: Handover, method: str, title: str) -> Handover:
        now = self._stores.clock.get_time()
        return replace(
            previous,
            method=method,
            title=title,
            offered_at=now,
            is_accepted=False,
            carried_ids=None,
        )

    async def _record_handover(self, wake: Wake, handover: Handover) -> None:
        if not await self._report_digest(wake, HandoverRecorded(handover)):
            raise Unavailable("another daemon has taken over the claim")

    async def _record_acceptance(self, wake: Wake, handover: Handover) -> Outcome:
        """The claim may have ended by now, with a short turn."""
        await self._report_digest(wake, HandoverRecorded(replace(handover, is_accepted=True)))
        return Outcome(OutcomeKind.SENT, f"handed over to {handover.title}")

    async def _report_digest(self, wake: Wake, digest_input: DigestInput) -> bool:
        now = self._stores.clock.get_time()
        return await self._stores.ledger.run_write(
            delivery_state.report_digest, wake, digest_input, now
        )
