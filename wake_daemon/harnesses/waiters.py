"""Delivery through a child process of the harness: a hook's output, or an MCP channel.

The child, a waiter, watches the ledger, where the daemon records a handover. Accepting it is one
transaction under the claim's token, so a wake is handed over once, whichever process crashes.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import Handover
from wake_daemon.core.digest_inputs import HandoverRecorded, TurnStarted
from wake_daemon.core.errors import Unavailable
from wake_daemon.core.reasons import Reason
from wake_daemon.harnesses.base import MAX_HOOK_OUTPUT_BYTES, DeliveryMethod, HandoverDeclined
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import cluster, delivery_state, sessions
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks, notifier, processes

HANDOVER_TIMEOUT_SECONDS = 10.0  # after this, no waiter accepts a handover
POLL_SECONDS = 0.05
TURN_END_TIMEOUT_SECONDS = 7.0  # longer than the default gap between wakes


class WaiterMethod(DeliveryMethod):
    """The daemon's side."""

    name = "turn_end"
    title = "its end-of-turn hook"
    max_prompt_bytes = MAX_HOOK_OUTPUT_BYTES

    def __init__(self, stores: Stores, agent: str, session: sessions.Session) -> None:
        self._stores, self._agent, self._session = stores, agent, session
        self.is_available = processes.is_alive(session.waiters.get(self.name))

    async def hand_over(self, handover: Handover, is_repeat: bool) -> None:
        while True:
            # Checked before the ledger, because a waiter accepts and then exits.
            is_waiting = processes.is_alive(self._session.waiters.get(self.name))
            age_seconds = abs(self._stores.clock.get_time() - handover.offered_at)
            stored = await self._stores.ledger.run_short_read(
                delivery_state.find_handover, self._agent
            )
            if not stored or stored.handover.is_accepted:
                return
            if not is_waiting or age_seconds > HANDOVER_TIMEOUT_SECONDS + 1:
                raise HandoverDeclined(f"{self.title} did not accept it")
            await asyncio.sleep(POLL_SECONDS)


class Waiter:
    """This process, which waits for a wake on behalf of its parent."""

    def __init__(self, stores: Stores, method: str) -> None:
        self._stores, self._method = stores, method
        self._process = processes.identify_process(os.getpid())
        self._parent = processes.identify_process(os.getppid())

    async def register_process(self, tx: Transaction, agent: str) -> None:
        """Replace any earlier waiter of `agent` for this method, which then exits."""
        binding = await sessions.get_binding(tx, agent, lock=True)
        if binding and binding.session and self._process:
            binding.session.waiters[self._method] = self._process
            await sessions.save_binding(tx, binding)

    async def wait_for_wake(self, deadline: float | None = None) -> str | None:
        """Return a wake's text, or None once this waiter is replaced or its parent has exited.

        With a `deadline`, wait only while a wake is due before then.
        """
        changes = notifier.ChangeNotifier()
        watcher = asyncio.create_task(
            self._stores.ledger.watch_changes(
                changes.notify_waiter, self._stores.settings.poll, self._stores.settings.file_events
            )
        )
        try:
            while processes.is_alive(self._parent) and not watcher.done():
                with suppress(Unavailable):
                    if not (agent := await self._stores.ledger.run_short_read(self._find_agent)):
                        break
                    has_handover = await self._stores.ledger.run_short_read(
                        self._find_handover, agent
                    )
                    if has_handover and (
                        text := await self._stores.ledger.run_write(self._accept_handover)
                    ):
                        return text
                    if deadline and not await self._is_wake_due(agent, deadline):
                        break
                await changes.wait_for_change(0.1 if deadline else 2)
        finally:
            watcher.cancel()
        return None

    async def wait_at_turn_end(self, agent: str) -> str | None:
        """Return the wake that coalesced during the turn, if a daemon is about to send one."""
        deadline = self._stores.clock.get_time() + TURN_END_TIMEOUT_SECONDS
        members = await self._stores.ledger.run_short_read(cluster.list_live_members)
        has_daemon = members or locks.get_daemon_pid(self._stores.settings.state_dir)
        if has_daemon and await self._is_wake_due(agent, deadline):
            return await self.wait_for_wake(deadline)
        return None

    async def forward_wakes(self, send_text: Callable[[str], Awaitable[None]]) -> None:
        """Call `send_text` with each wake until cancelled. The session may get its name later."""
        while True:
            with suppress(Unavailable):
                for binding in await self._stores.ledger.run_short_read(
                    sessions.list_bindings, self._stores.settings.hostname
                ):
                    if binding.session and binding.session.process == self._parent:
                        await self._stores.ledger.run_write(self.register_process, binding.agent)
                        while text := await self.wait_for_wake():
                            await send_text(text)
            await asyncio.sleep(1)

    async def _is_wake_due(self, agent: str, deadline: float) -> bool:
        return (
            self._stores.clock.get_time() < deadline
            and await self._stores.ledger.run_short_read(sessions.is_wake_due, agent, deadline - 1)
        )

    async def _find_agent(self, tx: Transaction, lock: bool = False) -> str | None:
        for binding in await sessions.list_bindings(tx, self._stores.settings.hostname, lock):
            if binding.session and binding.session.waiters.get(self._method) == self._process:
                return binding.agent
        return None

    async def _find_handover(
        self, tx: Transaction, agent: str, lock: bool = False
    ) -> delivery_state.StoredHandover | None:
        stored = await delivery_state.find_handover(tx, agent, lock)
        if not stored or stored.handover.method != self._method or stored.handover.is_accepted:
            return None
        age_seconds = abs(self._stores.clock.get_time() - stored.handover.offered_at)
        return stored if age_seconds < HANDOVER_TIMEOUT_SECONDS else None

    async def _accept_handover(self, tx: Transaction) -> str | None:
        agent, now = await self._find_agent(tx, lock=True), self._stores.clock.get_time()
        if not agent or not (stored := await self._find_handover(tx, agent, lock=True)):
            return None
        accepted = HandoverRecorded(replace(stored.handover, is_accepted=True))
        await delivery_state.update_digests(
            tx, [delivery_state.DigestUpdate.for_claim(stored.route, accepted, now)]
        )
        if self._method == WaiterMethod.name:  # the turn continues, and no hook will report that
            fired = HookFired(AgentSignal.TURN_STARTED, WaiterMethod.title)
            await delivery_state.report_agent(tx, agent, fired, now)
            started = TurnStarted(Reason.from_text(WaiterMethod.title))
            await delivery_state.update_digests(
                tx, [delivery_state.DigestUpdate.for_claim(stored.route, started, now)]
            )
        return stored.handover.text
