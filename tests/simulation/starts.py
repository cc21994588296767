"""A simulated harness that the product's `start_agent` starts, through a simulated launcher."""

from contextlib import suppress
from dataclasses import dataclass

from tests.simulation.harness import EVIDENCE, FINAL_SIGNALS, SimulatedHarness
from tests.simulation.model import check_invariant
from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import AgentState, Outcome, OutcomeKind
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.harnesses import autostart
from wake_daemon.store.ledger import autostarts, sessions

MAX_START_COUNT = 3


@dataclass
class Instance:
    """A process of the harness. It has no session until it is ready."""

    is_in_window: bool  # or else its user has started it
    is_from_lost_claim: bool = False


class SimulatedLauncher:
    """The launcher of one attempt."""

    def __init__(self, harness, process, wake):
        self.harness, self.process, self.wake = harness, process, wake
        self.reset_count = harness.reset_count

    async def _call_tmux(self):
        has_fault = await self.process.pause_at_boundary("before a send")
        if has_fault and self.harness.rng.random() < 0.3:
            raise Refused("tmux does not answer")

    async def is_launched(self, binding):
        await self._call_tmux()
        return bool(self.harness.instance and self.harness.instance.is_in_window)

    async def has_unnamed_instance(self, binding, bindings):
        return bool(self.harness.instance and not self.harness.instance.is_in_window)

    async def launch_harness(self, binding, options, conversation_id):
        await self._call_tmux()
        self.harness.open_window(self.wake, self.reset_count)
        await self.process.pause_at_boundary("after a send")


class AutostartHarness(SimulatedHarness):
    def __init__(self, simulation, agent):
        super().__init__(simulation, agent)
        self.instance, self._is_exit_reported = Instance(is_in_window=False), True
        self.start_count = self.reset_count = self._attempt_count = 0
        self._is_broken = False  # each start exits at once, until its user starts it
        self._claim_holds = {}  # by claim token: why no claim should have been made, or ""

    def connect_agent(self):
        host = self.simulation.settings.hostname
        binding = sessions.HarnessBinding(self.agent, "claude", "/project", host)
        self._run_write(sessions.save_binding, binding)
        options = autostarts.LaunchOptions("claude", "sh", {})
        self._run_write(autostarts.set_options, self.agent, options)

    def reset_starts(self):
        self.start_count, self.reset_count = 0, self.reset_count + 1

    def observe_claims(self):
        """A pause or a budget holds only the attempts that are claimed after it."""
        for claim_token, budget_used in self.simulation.ledger.run_sql(
            """SELECT claim_token, iif(window_seconds = 0, 0, budget_used)
            FROM routes JOIN agents USING (agent)
            WHERE agent = ? AND transport = 'harness' AND claim_token IS NOT NULL""",
            self.agent,
        ):
            hold = "over budget" if 0 < self.simulation.settings.agent_budget < budget_used else ""
            is_paused = self.agent in self.simulation.users.paused
            self._claim_holds.setdefault(claim_token, "paused" if is_paused else hold)

    async def send_wake(self, process, wake, route, events):
        if self.is_alive:
            return await super().send_wake(process, wake, route, events)
        launcher, reason = SimulatedLauncher(self, process, wake), None
        self._attempt_count += 1
        try:
            with suppress(Unavailable):
                reason = await autostart.start_agent(process.daemon.stores, launcher, self.agent)
        finally:
            self._attempt_count -= 1
        return Outcome(OutcomeKind.HELD, reason or "it has no session", 3, AgentState.GONE)

    def open_window(self, wake, reset_count):
        query = "SELECT 1 FROM routes WHERE id = ? AND claim_token = ?"
        has_lost_claim = not self.simulation.ledger.run_sql(query, wake.route, wake.claim_token)
        self._count_step("starts", f"{has_lost_claim=}")
        self.start_count += reset_count == self.reset_count
        with self.simulation.capture_violation():
            hold = self._claim_holds[wake.claim_token]
            check_invariant("started while held", not hold, self.agent, hold)
            check_invariant("started too often", self.start_count <= MAX_START_COUNT, self.agent)
            # Only tmux can stop an attempt whose claim a peer has recovered.
            if instance := self.instance:
                is_exempt = has_lost_claim or instance.is_from_lost_claim
                check_invariant("second instance", is_exempt and instance.is_in_window, self.agent)
        if not self._is_broken:
            self.instance = self.instance or Instance(True, has_lost_claim)

    def run_step(self):
        draw = self.rng.random()
        if self.is_alive:
            (self._kill_session if draw < 0.1 else super().run_step)()
        elif self.instance and draw < 0.3:
            self.instance = None
            self._count_step("exits before a session")
        elif not self.instance and draw < 0.05:
            self._start_by_user()
        elif draw > 0.6:  # or else it stays at a dialog
            self.run_step_without_fault()

    def run_step_without_fault(self):
        if self.is_alive or self.instance:
            return super().run_step_without_fault()
        if not self._is_exit_reported:  # as `TurnMonitor` does
            self._is_exit_reported = True
            self._fire_hook(HookFired(AgentSignal.SESSION_ENDED, EVIDENCE))
            return True
        query = "SELECT 1 FROM autostarts WHERE agent = ? AND problem LIKE '%wake-daemon resume%'"
        if self.simulation.ledger.run_sql(query, self.agent) and self._start_by_user():
            self._count_step("abandoned starts")
        return bool(self.instance)

    def _start_by_user(self):
        """Nothing can keep a user from starting it between an attempt's check and its launch."""
        if not self._attempt_count:
            self.instance, self._is_broken = Instance(is_in_window=False), False
        return self.instance

    def _end_turn(self, signal, is_hook_missed):
        if signal in FINAL_SIGNALS:
            self.reset_starts()
        super()._end_turn(signal, is_hook_missed)

    def _kill_session(self):
        super()._kill_session()
        self.instance, self._is_exit_reported = None, False
        self._is_broken = self.rng.random() < 0.2


class Autostarts:
    """Gives some of the simulation's agents an `AutostartHarness`."""

    def __init__(self, simulation):
        agents = list(simulation.harnesses)[: simulation.rng.choice([0, 1, 3])]
        self._harnesses = {agent: AutostartHarness(simulation, agent) for agent in agents}
        simulation.harnesses.update(self._harnesses)
        for harness in self._harnesses.values():
            harness.connect_agent()

    def observe_claims(self):
        for harness in self._harnesses.values():
            harness.observe_claims()

    def record_resume(self, agent=None):
        for harness in self._harnesses.values():
            if agent in (None, harness.agent):
                harness.reset_starts()
