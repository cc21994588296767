"""Loads the due routes, plans them, saves the plan and starts the attempts.

Each dispatch is one transaction: the finished attempts, the log source's batch, and the next
claims. So an idle agent's wake costs one sync to disk, and under load hundreds share one.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from itertools import count

from msgspec.structs import replace
from ulid import ULID

from wake_daemon.core.agent_state import StateObserved
from wake_daemon.core.log_position import ReadProgress
from wake_daemon.core.reasons import HoldKind
from wake_daemon.engine.attempts import INTERRUPTED, SLOT_HOLD_SECONDS, AttemptResult, AttemptRunner
from wake_daemon.engine.live_subscriptions import LiveSubscriptions
from wake_daemon.engine.supervisor import Loop
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import cluster, delivery_state, event_queue
from wake_daemon.store.stores import Stores
from wake_daemon.system.clock import JumpDetector

MAX_SLEEP_SECONDS = 5.0  # also how soon a clock jump is detected
DEFAULT_OBSERVATION_SECONDS = 2.0  # how long an agent state that a transport saw stays valid

PendingWrite = Callable[[Transaction, float], Awaitable[None]]


class Dispatcher(Loop):
    def __init__(
        self,
        stores: Stores,
        subscriptions: LiveSubscriptions,
        attempts: AttemptRunner,
    ) -> None:
        super().__init__("dispatcher", self.run_step)
        self.id = os.urandom(6).hex()
        self.attempts, attempts.on_finished = attempts, self._handle_attempt_end
        self.read_progress = ReadProgress(is_behind=True)
        self.is_suspended = False  # no attempt starts
        self.stores, self.subscriptions = stores, subscriptions
        self._jump_detector = JumpDetector(stores.clock)
        self._dispatch_numbers, self._dispatch_lock = count(), asyncio.Lock()
        # The previous daemon may have left claims, and the clock may have been set back since.
        self._pending_writes: list[PendingWrite] = [
            self.recover_claims,
            delivery_state.reset_timers,
        ]

    def schedule_write(self, write: PendingWrite) -> None:
        """Run `write` in the next transaction, before its plan."""
        self._pending_writes.append(write)
        self.notifier.notify_waiter()

    def set_read_progress(self, progress: ReadProgress) -> None:
        previous, self.read_progress = self.read_progress, progress
        has_ended = previous.is_behind or previous.scanning_route_ids - progress.scanning_route_ids
        if has_ended and not progress.is_behind:
            self.schedule_write(release_coalescing_routes)

    def _check_clock(self) -> None:
        """A jump forward can be the sum of a larger one and a jump back, so each resets timers."""
        if self._jump_detector.measure_jump():
            self._pending_writes.append(delivery_state.reset_timers)

    def _handle_attempt_end(self) -> None:
        self._check_clock()  # or a jump back could cancel an earlier one before `run_step`
        self.notifier.notify_waiter()

    async def run_step(self) -> float:
        if self.attempts.fatal_error:
            raise self.attempts.fatal_error
        self._check_clock()
        has_writes = self._pending_writes or self.attempts.results
        if not has_writes and (delay := await self._compute_delay()) > 0:
            return delay
        await self.dispatch_routes()
        return 0

    async def dispatch_routes(self, batch: event_queue.EnqueueBatch | None = None) -> None:
        async with self._dispatch_lock:
            if batch:  # no earlier, or a route could be woken without the last page's events
                self.set_read_progress(batch.progress)
            results, self.attempts.results = self.attempts.results, []
            writes, self._pending_writes = list(dict.fromkeys(self._pending_writes)), []
            try:
                claims = await self.stores.ledger.run_write(
                    self._save_and_claim, batch, results, writes
                )
            except BaseException:
                # The commit may have succeeded, with claims that this daemon does not know of.
                self.attempts.results[:0] = results
                self._pending_writes += [*writes, self.recover_claims]
                raise
            if claims:
                await self.attempts.start_attempts(claims)
        if batch:  # other routes may have a new due time, but these attempts go first
            asyncio.get_running_loop().call_later(0.002, self.notifier.notify_waiter)

    async def finish_attempts(self, timeout: float) -> None:
        """Start no more attempts, and save those that end within `timeout` or are cancelled."""
        self.is_suspended = True
        await self.attempts.wait_for_attempts(timeout)
        if self.attempts.results:
            await self.dispatch_routes()

    async def _compute_delay(self) -> float:
        """Return the seconds until a route is due and has a free slot."""
        host, delay = self.stores.settings.hostname, MAX_SLEEP_SECONDS
        due_times = await self.stores.ledger.run_short_read(delivery_state.get_next_due_times, host)
        now, free_slots = self.stores.clock.get_time(), self._get_free_slots()
        for is_failing, due_at in due_times.items():
            if due_at is not None:
                min_delay = 0 if free_slots[is_failing] > 0 else SLOT_HOLD_SECONDS
                delay = min(delay, max(due_at - now, min_delay))
        return delay

    def _get_free_slots(self) -> dict[bool, int]:
        return {False: 0, True: 0} if self.is_suspended else self.attempts.get_free_slots()

    async def _save_and_claim(
        self,
        tx: Transaction,
        batch: event_queue.EnqueueBatch | None,
        results: list[AttemptResult],
        writes: list[PendingWrite],
    ) -> list[delivery_state.Claim]:
        now, settings = self.stores.clock.get_time(), self.stores.settings
        if batch:
            await event_queue.save_batch(tx, batch, now)
        await self._save_results(tx, results)
        for write in writes:
            await write(tx, now)
        free_slots = self._get_free_slots()
        if batch:  # new events do not wait for retries to be loaded
            free_slots[True] = 0
        claim_token = f"{self.id}:{next(self._dispatch_numbers)}"
        policy = replace(
            delivery_state.build_team_policy(settings),
            subscribed_agent_count=len(self.subscriptions.by_owner),
            read_progress=self.read_progress,
            is_congested=self.attempts.is_congested,
        )
        return await delivery_state.claim_due_routes(
            tx, claim_token, settings.hostname, free_slots, policy, lambda: str(ULID()), now
        )

    async def _save_results(self, tx: Transaction, results: Sequence[AttemptResult]) -> None:
        observations = []
        for route, outcome, duration_seconds, ended_at in results:
            if outcome.state:
                expires_at = ended_at + (outcome.retry_after or DEFAULT_OBSERVATION_SECONDS)
                observed = StateObserved(outcome.state, outcome.reason, expires_at)
                # Dated from the end, because the clock may have been set during the attempt.
                observations.append(
                    delivery_state.AgentUpdate(route.agent, observed, ended_at - duration_seconds)
                )
        await delivery_state.update_digests(tx, list(map(self.attempts.build_update, results)))
        await delivery_state.update_agents(tx, observations)

    async def recover_claims(self, tx: Transaction, now: float) -> None:
        """End the claims of daemons that have no lease, and our own that have no attempt."""
        routes = await delivery_state.load_claimed_routes(tx, self.stores.settings.hostname)
        peer_ids = {member.id for member in await cluster.list_live_members(tx)} - {self.id}
        held_claims = self.attempts.list_held_claims()
        orphans = [
            AttemptResult(route, INTERRUPTED, 0, now)
            for route in routes
            if str(route.claim_token).partition(":")[0] not in peer_ids
            and (route.id, route.claim_token) not in held_claims
        ]
        await self._save_results(tx, orphans)


async def release_coalescing_routes(tx: Transaction, now: float) -> None:
    await delivery_state.expedite_routes(tx, now, [HoldKind.COALESCING], skip_locked=True)
