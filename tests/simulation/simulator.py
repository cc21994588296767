"""One simulated history: real daemons that pause at every boundary, scheduled by a seed."""

import inspect
import random
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import structlog
from msgspec.structs import replace

from tests.simulation import users
from tests.simulation.harness import SimulatedHarness, list_event_keys
from tests.simulation.model import MAIL, Model, Violation, check_invariant
from tests.simulation.process import SimulatedProcess
from tests.simulation.reports import ReportChecker
from tests.simulation.stalls import StallChecker
from tests.simulation.starts import Autostarts
from tests.simulation.store import SimulatedDisk, SimulatedStores
from tests.support.testbed import FakeClock
from wake_daemon.config.settings import Settings
from wake_daemon.core.delivery import AgentState, Outcome, OutcomeKind
from wake_daemon.core.digest_inputs import TurnStarted
from wake_daemon.core.errors import Broken, Refused, Unavailable
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.engine.daemon import Daemon
from wake_daemon.store.graph.schedules import get_next_due_time
from wake_daemon.store.graph.schema import GRAPH
from wake_daemon.store.ledger import delivery_state
from wake_daemon.store.ledger.schema import LEDGER
from wake_daemon.team import Team

STEPS_PER_HISTORY = 3_000
RECOVERY_DELAYS_SECONDS = (0.01, 0.1, 1, 1, 5, 5, 10, 60, 60, *[120] * 4, 1, 1, 10, 10, 10)
SENT = Outcome(OutcomeKind.SENT, "accepted")
FAILURES = (  # (outcome, whether the wake is delivered anyway)
    (Outcome(OutcomeKind.RETRY, "connection refused"), False),
    (Outcome(OutcomeKind.RETRY, "HTTP 429", 100), False),
    (Outcome(OutcomeKind.HELD, "mid-turn", 3, AgentState.BUSY), False),
    (Outcome(OutcomeKind.REFUSED, "HTTP 410"), False),
    (Outcome(OutcomeKind.UNKNOWN, "no answer"), False),
    (Outcome(OutcomeKind.UNKNOWN, "no answer"), True),
    (None, True),  # the transport raises an exception
)
FAILED_COMMAND = Outcome(OutcomeKind.UNKNOWN, "exit status 1", is_failed_turn=True)
COMMAND_FAILURES = (*FAILURES, (FAILED_COMMAND, True), (FAILED_COMMAND, True))
PROBE_INTERVAL_SECONDS = 1
structlog.configure(processors=[], logger_factory=structlog.ReturnLoggerFactory())


class DaemonProcess(SimulatedProcess):
    """One daemon, from its start until it exits or is killed. It is also its own transport."""

    def __init__(self, simulation):
        super().__init__(simulation.clock)
        self.simulation, self.idle_at = simulation, simulation.model.step
        stores = simulation.create_stores()
        self.daemon = Daemon(stores, self)
        # The mail index is not simulated, so its loop would open a real database.
        self.daemon.loops = [loop for loop in self.daemon.loops if loop.name != "indexer"]
        self.serve_task = self.create_task(self.daemon.run_until_stopped())

    async def send_wake(self, wake):
        simulation, route = self.simulation, (wake.agent, wake.destination.address)
        events, model = list_event_keys(wake.events), simulation.model
        with simulation.capture_violation():
            is_for_model = route[1] in ("claude", *users.MODEL_URLS)
            check_invariant("texts on the wrong route", bool(wake.content) == is_for_model, route)
            model.check_attempt(route, wake.id, events, wake.may_have_arrived, self.idle_at)
        adapter = wake.destination.adapter
        if adapter == "harness":
            try:
                return await simulation.harnesses[wake.agent].send_wake(self, wake, route, events)
            except Unavailable as error:
                return Outcome(OutcomeKind.UNKNOWN, str(error))
        has_fault = await self.pause_at_boundary("before a send")
        if adapter == "tmux":
            simulation.check_agent_has_no_turn(wake)
        failures = COMMAND_FAILURES if adapter == "command" else FAILURES
        outcome, is_delivered = simulation.rng.choice(failures) if has_fault else (SENT, True)
        simulation.add_trace_line("  attempt", route, wake.id, events, outcome, f"{is_delivered=}")
        if is_delivered:
            simulation.counts["wakes"] += 1
            simulation.reports.record_receipt(route, wake.id, events)
            if outcome is SENT:
                simulation.stalls.record_activity(*route)
            if wake.id in simulation.model.bodies:
                simulation.counts["repeats"] += 1
            # The subject is left out because a retraction replaces it, also in a repeat.
            body = [
                (queued.event.source_id, {**queued.event.payload, "subject": None})
                for queued in wake.events
            ]
            with simulation.capture_violation():
                is_clustered = simulation.settings.is_clustered
                model.check_delivery(
                    route, wake.id, events, body, wake.may_have_arrived, is_clustered
                )
                if outcome is FAILED_COMMAND:
                    model.record_failed_command(wake.id)
                elif outcome is SENT or adapter != "command":  # else the command was killed
                    model.finish_events(route, events)
                if outcome is SENT and wake.content:
                    model.allow_marks(wake.agent, events, render_wake(wake).text)
            if adapter == "command" and simulation.rng.random() < 0.5:  # it runs for over 3 s
                await self._report_command_start(wake)
        await self.pause_at_boundary("after a send")
        if not outcome:
            raise RuntimeError("injected transport error")
        return outcome

    async def _report_command_start(self, wake):
        started, now = TurnStarted(Reason(ReasonCode.COMMAND_RUNNING)), self.clock.get_time()
        with suppress(Unavailable):
            await self.daemon.stores.ledger.run_write(
                delivery_state.report_digest, wake, started, now
            )

    async def observe_turns(self):
        for (agent,) in self.simulation.ledger.run_sql(
            """SELECT agent FROM routes r JOIN digests d ON d.id = r.digest_id
            WHERE transport = 'harness' AND state IN ('accepted', 'processing') ORDER BY agent"""
        ):
            await self.daemon.stores.ledger.run_write(self.simulation.harnesses[agent].probe_turn)
        return PROBE_INTERVAL_SECONDS


class Simulation:
    def __init__(self, seed):
        self.rng, self.clock, self.model = random.Random(seed), FakeClock(), Model()
        self.seed, self.counts, self.trace = seed, Counter(), []
        self.harnesses = {agent: SimulatedHarness(self, agent) for agent in users.AGENTS}
        self._violation, self._stored_marks = None, set()
        self._are_timers_suspended = False
        choose = self.rng.choice
        self.processes = [None] * choose([1, 1, 1, 2])
        self.settings = Settings(
            db="postgresql://simulated" if len(self.processes) > 1 else "simulated",
            state_dir="/nonexistent",
            host="here",
            agent_budget=choose([0, 0, 10]),
            retry_for=choose([3, 86400]),
            keep_history=choose([60, 86400]),
            idle_threshold=choose([30, 600]),
            stall_timeout=choose([20, 100, 600]),
            alert_agent="@alice",
        )
        self.stalls, self.autostarts = StallChecker(self), None
        # Each history omits some actions, so that it exercises the others more.
        self.action_weights = {
            name: weight * choose([1, 1, 3])
            for name, weight in users.ACTION_WEIGHTS.items()
            if name in ("send_message", "add_subscription") or self.rng.random() < 0.7
        }
        self.step_weights = {
            self.advance_task: 100,
            self.run_user_action: choose([8, 20, 60]),
            self.advance_harness: choose([4, 12]),
            self.advance_clock: 3,
            self.kill_daemon: choose([0.2, 1, 3]),
            self.stop_daemon: 0.1,
            self.start_with_wrong_store: 0.1,
            self.jump_clock: choose([0, 0.2]),
            self.verify_recovery: 0.15,
        }
        self.store_fault_probability = choose([0, 0.01, 0.05])
        self.send_fault_probability = choose([0, 0.2, 0.6])

    def add_trace_line(self, *fields):
        self.trace.append(fields)

    @contextmanager
    def capture_violation(self):
        """Defer a violation inside a transport, since the daemon catches a transport's errors."""
        try:
            yield
        except Violation as violation:
            self._violation = self._violation or violation

    def check_agent_has_no_turn(self, wake):
        """An attempt whose claim a peer has recovered is exempt, like an unrecorded handover."""
        query = "SELECT 1 FROM routes WHERE id = ? AND claim_token = ?"
        if self.ledger.run_sql(query, wake.route, wake.claim_token):
            with self.capture_violation():
                for turn in self.harnesses[wake.agent].open_turns:
                    check_invariant("two turns", not turn.is_recorded, turn.event_id, wake.id)

    def create_stores(self):
        return SimulatedStores(self.settings, self.clock, self.graph, self.ledger)

    def run_history(self):
        """Raise `Violation`, or the exception that ended a daemon."""
        random.seed(self.seed)
        with ExitStack() as stack:
            for name, value in {
                "os.urandom": random.Random(f"ids {self.seed}").randbytes,
                "time.time": self.clock.get_time,
                "time.time_ns": lambda: int(self.clock.get_time() * 1e9),
                # Small pages produce many page boundaries.
                "wake_daemon.engine.sources.log.PAGE_SIZE": self.rng.choice([5, 40, 3000]),
                "wake_daemon.engine.sources.backlog.PAGE_SIZE": self.rng.choice([5, 1000]),
                "wake_daemon.core.dispatch_plan.MAX_BODY_EVENTS": self.rng.choice([3, 500]),
                # With few repeats, wakes become dead, and no backoff exceeds the recovery period.
                "wake_daemon.core.digest_state.MAX_REPEATS": self.rng.choice([1, 5]),
                "wake_daemon.store.graph.schedules.get_next_due_time": self._get_next_due_time,
            }.items():
                stack.enter_context(patch(name, value))
            stack.callback(lambda: [process.kill() for process in self.processes if process])
            self._create_team()
            while self.counts["steps"] < STEPS_PER_HISTORY:
                self.counts["steps"] += 1
                self.rng.choices(list(self.step_weights), self.step_weights.values())[0]()
            self.verify_recovery()
            self.client_process.run_to_completion(self.users.timers.cancel_recurring_timers())
            self.stalls.verify_escalation(self._run_until_idle)

    async def _get_next_due_time(self, tx):
        return None if self._are_timers_suspended else await get_next_due_time(tx)

    def _create_team(self):
        self.graph, self.ledger = (
            SimulatedDisk(schema, self.clock, self._handle_commit) for schema in (GRAPH, LEDGER)
        )
        self.team = Team(self.create_stores())
        self.client_process = SimulatedProcess(self.clock, pauses=False)
        self.users = users.UserActions(self)
        for store in (self.team.stores.graph, self.team.stores.ledger):
            self.client_process.run_to_completion(store.open_connection())
        self.client_process.run_to_completion(self.create_stores().open_for_daemon())
        self.client_process.run_to_completion(self.team.add_agents(*users.AGENTS))
        self.autostarts, self.reports = Autostarts(self), ReportChecker(self)

    def start_with_wrong_store(self):
        """Start a daemon on another graph or with a second ledger. It must change nothing."""
        if self.settings.is_clustered:  # one database holds both stores
            return

        def create_disk(schema):
            return SimulatedDisk(schema, self.clock, lambda *_: None)

        def open_stores(graph, ledger, **paths):
            stores = SimulatedStores(replace(self.settings, **paths), self.clock, graph, ledger)
            self.client_process.run_to_completion(stores.open_for_daemon())

        other_graph, other_ledger = create_disk(GRAPH), create_disk(LEDGER)
        if self.rng.random() < 0.5:  # the stores of another team, instead of empty ones
            open_stores(other_graph, other_ledger, db="other", state_dir="/other")
        if self.rng.random() < 0.5:
            fault_name, disks, paths = "wrong graph", (other_graph, self.ledger), {"db": "other"}
        else:
            fault_name, disks = "second ledger", (self.graph, other_ledger)
            paths = {"state_dir": "/other"}
        self.add_trace_line("start with", fault_name)
        self.counts[fault_name] += 1
        change_counts = [disk.tx.raw.total_changes() for disk in disks]
        try:
            open_stores(*disks, **paths)
        except Broken:
            is_unchanged = change_counts == [disk.tx.raw.total_changes() for disk in disks]
            check_invariant("a refused start changed a store", is_unchanged, fault_name)
        else:
            raise Violation(f"a daemon started with a {fault_name}")

    def _handle_commit(self, disk, writer):
        if disk is self.graph:
            self.users.observe_log()
        elif marks := set(disk.run_sql("SELECT agent, message_id FROM read_marks")):
            self._stored_marks |= marks
            with self.capture_violation():
                unexpected = marks - self.model.markable
                check_invariant("marked without its body", not unexpected, *sorted(unexpected))
        if disk is self.ledger and self.autostarts:  # None until the team has been created
            self.autostarts.observe_claims()
            with self.capture_violation():
                self.stalls.check_commit(writer)
        disk.record_change(self.rng.random() < 0.9, writer)

    def run_user_action(self):
        name = self.rng.choices(list(self.action_weights), self.action_weights.values())[0]
        action = getattr(self.users, name)
        self.clock.advance(0.002)
        try:
            is_async = inspect.iscoroutinefunction(action)
            self.add_trace_line(
                name, self.client_process.run_to_completion(action()) if is_async else action()
            )
            self.counts["actions"] += 1
            self.counts[name] += 1
        except Refused:
            pass

    def _run_process(self, index):
        """Return the daemon at `index`, started if necessary and run until its tasks pause."""
        process = self.processes[index] = self.processes[index] or DaemonProcess(self)
        process.run_ready_tasks()
        if self._violation:
            raise self._violation
        if process.serve_task.done():
            self.processes[index] = None
            process.kill()
            with suppress(Unavailable):  # expected during startup
                process.serve_task.result()
        elif not process.paused_tasks:
            process.idle_at = self.model.step
        return process

    def advance_task(self):
        """Release one paused task of one daemon."""
        process = self._run_process(self.rng.randrange(len(self.processes)))
        if not process.paused_tasks:
            self.rng.choice([self.advance_clock, self.run_user_action])()
            return
        name, _ = entry = self.rng.choice(process.paused_tasks)
        fault_probability = (
            self.send_fault_probability if name.endswith("send") else self.store_fault_probability
        )
        self._release_task(process, entry, self.rng.random() < fault_probability)

    def _release_task(self, process, entry, has_fault):
        self.add_trace_line("  release", self.processes.index(process), entry[0], f"{has_fault=}")
        if has_fault:
            self.counts["faults"] += 1
        process.release_task(entry, has_fault)
        if self._violation:
            raise self._violation

    def advance_harness(self):
        harnesses = list(self.harnesses.values())
        self.clock.advance(0.002)
        self.rng.choice([each for each in harnesses if each.open_turns] * 3 + harnesses).run_step()

    def advance_clock(self):
        self.clock.advance(seconds := self.rng.choice([0.003, 0.05, 0.3, 1, 1, 5, 70]))
        self.add_trace_line("wait", seconds)

    def jump_clock(self):
        self.stalls.prepare_clock_jump()
        self.clock.wall_time += (seconds := self.rng.choice([-3600, -30, 30, 8 * 3600]))
        for harness in self.harnesses.values():
            harness.shift_reset_times(seconds)
        self.users.timers.observe_clock_jump(seconds)
        self.counts["clock jumps"] += 1
        self.add_trace_line("the clock jumps", seconds)

    def kill_daemon(self):
        index = self.rng.randrange(len(self.processes))
        if process := self.processes[index]:
            self.add_trace_line("crash", index)
            self.counts.update({"crashes", *(f"crash {name}" for name, _ in process.paused_tasks)})
            process.kill()
            self.processes[index] = None
            for _ in range(self.rng.choice([0, 0, 0, 10])):  # while it is down
                self.run_user_action()

    def stop_daemon(self):
        if process := self.rng.choice(self.processes):
            self.add_trace_line("stop")
            process.daemon.stop()

    def _run_until_idle(self):
        """Run without faults until every harness is idle and every task waits for a timer."""
        for _ in range(20_000):
            processes = [self._run_process(index) for index in range(len(self.processes))]
            if busy_processes := [process for process in processes if process.paused_tasks]:
                self.counts["steps"] += 1
                process = self.rng.choice(busy_processes)
                self._release_task(process, self.rng.choice(process.paused_tasks), False)
            elif all(self.processes) and not any(
                harness.run_step_without_fault() for harness in self.harnesses.values()
            ):
                return
        raise Violation("a daemon is still busy after 20,000 steps")

    def verify_recovery(self):
        """Run without faults until no event is pending, then check the required deliveries."""
        self.add_trace_line("verify recovery")
        run_to_completion = self.client_process.run_to_completion
        for agent in sorted(self.users.paused):
            run_to_completion(self.users.resume_agent(agent))
        for round_index, seconds in enumerate(RECOVERY_DELAYS_SECONDS):
            self._are_timers_suspended = round_index > 3  # or the queues might never be empty
            self.clock.advance(seconds)
            self._run_until_idle()
            status = run_to_completion(self.team.status())
            while any(alert.kind == "budget" for alert in status.alerts):
                run_to_completion(self.users.resume_team())
                self.clock.advance(1)
                self._run_until_idle()
                status = run_to_completion(self.team.status())
            has_marks = self.ledger.run_sql("SELECT 1 FROM read_marks")
            if round_index > 3 and not (
                status.waiting or status.dead or status.cursor < status.head or has_marks
            ):
                break
            run_to_completion(self.users.retry_dead_digests())
            run_to_completion(self.users.dismiss_dead_digests())  # no route matches these
        else:
            routes = [route for agent in status.agents for route in agent.routes if route.waiting]
            raise Violation(f"stalled: {routes}")
        for route, event in self.model.pop_missing_events():
            if self._is_deferral_valid(route, event):
                self.counts["deferred events"] += 1
            else:
                check_invariant("lost", self._is_loss_explained(route, event), route, event)
        for agent, message_id in sorted(self._stored_marks) if not self.counts["restores"] else ():
            message = run_to_completion(self.team.mailbox(agent).get(message_id))
            check_invariant("mark lost", message.read_at, agent, message_id)
            self.counts["marks"] += 1
        self.reports.check_reports(status)
        self._stored_marks.clear()
        self._are_timers_suspended = False
        self.model.mark_caught_up()

    def _is_deferral_valid(self, route, event):
        """Return whether `event` is stored for the next wake, and may still wait for that."""
        originator, task_group = self.model.deferrable.get(event, (None, None))
        is_stored = self.ledger.run_sql(
            """SELECT 1 FROM events e JOIN routes r ON r.id = route
            WHERE r.agent = ? AND r.label LIKE '% ' || ? AND source_id = ? AND is_deferred = 1""",
            *(originator, route[1], str(event.key)),
        )
        if originator != route[0] or not is_stored or self.model.is_overtaken(route, event):
            return False
        if not task_group or self.counts["restores"]:  # which can remove a group's open Task
            return True
        return self.graph.run_sql(
            """SELECT 1 FROM (SELECT data -> 'properties' AS message FROM Nodes)
            WHERE message ->> 'from' = ? AND message ->> '$.task.taskGroup' = ?
            AND message ->> '$.task.state' IN ('Submitted', 'Working', 'InputRequired')""",
            *(originator, task_group),
        )

    def _is_loss_explained(self, route, event):
        """Return whether the ledger holds a valid drop reason that the model cannot predict."""
        rows = self.ledger.run_sql(
            """SELECT e.digest, e.dropped FROM events e JOIN routes r ON r.id = route
            WHERE r.agent = ? AND r.label LIKE '% ' || ? AND (source_id = ? OR log_id = ?)""",
            *route,
            *((event.key, None) if isinstance(event.key, str) else (None, event.key[0])),
        )
        self.add_trace_line("the ledger has", rows)
        return any(
            digest in self.users.dismissed
            or (drop_reason == "pruned" and self.users.dismissed)
            or drop_reason == "unsubscribed_after_attempt"
            or (
                drop_reason == "unsubscribed"
                and event.kind == MAIL
                and self._can_miss_subscription_change()
            )
            for digest, drop_reason in rows
        )

    def _can_miss_subscription_change(self):
        """Mail dropped as unsubscribed is requeued only if a daemon sees the new subscription."""
        return len(self.processes) > 1 or self.counts["restores"]
