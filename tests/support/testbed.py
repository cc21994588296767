"""The real daemon on real stores, stepped by the test on a fake clock."""

import copy
import json

from wake_daemon.config import loader
from wake_daemon.core.agent_state import HookFired
from wake_daemon.core.delivery import Handover, Outcome, OutcomeKind
from wake_daemon.core.digest_inputs import HandoverRecorded, TurnStarted
from wake_daemon.core.reasons import Reason
from wake_daemon.engine import read_marker
from wake_daemon.engine.daemon import Daemon
from wake_daemon.store.ledger import delivery_state
from wake_daemon.store.stores import Stores
from wake_daemon.system.clock import Clock
from wake_daemon.team import Team

SENT = Outcome(OutcomeKind.SENT, "accepted")
RETRY = Outcome(OutcomeKind.RETRY, "connection refused")
UNKNOWN = Outcome(OutcomeKind.UNKNOWN, "no answer")


class FakeClock(Clock):
    def __init__(self):
        self.wall_time, self.monotonic_time = 1_900_000_000.0, 1_000.0

    def get_time(self):
        return self.wall_time

    def get_monotonic_time(self):
        return self.monotonic_time

    def advance(self, seconds):
        self.wall_time += seconds
        self.monotonic_time += seconds


class RecordingTransport:
    """Records every attempt. Its response is an Outcome, or an async function of the wake."""

    def __init__(self):
        self.attempts, self.wakes, self.response = [], [], SENT

    async def send_wake(self, wake):
        self.attempts.append(copy.copy(wake))
        outcome = await self.response(wake) if callable(self.response) else self.response
        if outcome.kind is OutcomeKind.SENT:
            self.wakes.append(wake)
        return outcome

    async def observe_turns(self):
        return 3600

    async def close(self):
        pass


def list_source_ids(*wakes):
    return [queued.event.source_id for wake in wakes for queued in wake.events]


class DaemonFixture:
    def __init__(self, db, state_dir, **settings):
        self.clock, self.transport = FakeClock(), RecordingTransport()
        self.flags = {"db": db, "state_dir": state_dir, "nudge": False, **settings}
        # The clients have their own connections, as another process would.
        self.team = Team(Stores(loader.load_settings(**self.flags), self.clock))
        self.alice, self.bob, self.carol = map(self.team.mailbox, ("@alice", "@bob", "@carol"))
        self.daemon = None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop_daemon()
        await self.team.stores.close()

    async def stop_daemon(self):
        """Stop as if killed, without saving the results of attempts."""
        if self.daemon:
            await self.daemon.attempts.wait_for_attempts(0)
            await self.daemon.stores.close()
        self.daemon = None

    async def restart_daemon(self, **settings):
        await self.stop_daemon()
        self.flags |= settings
        stores = Stores(loader.load_settings(**self.flags), self.clock)
        await stores.open_for_daemon()
        self.daemon = Daemon(stores, self.transport)
        self.daemon.attempts.draw_jitter = lambda: 0.0

    async def run_until_idle(self):
        """Step every loop until none has work. Return the seconds until one is due."""
        if not self.daemon:
            await self.restart_daemon()
        daemon = self.daemon
        await daemon.sources["expiry"].run_step()
        while await daemon.log_source.run_step() == 0:
            pass
        while await daemon.sources["offers"].run_step() == 0:
            await daemon.log_source.run_step()
        delay = await daemon.sources["nudger"].run_step()
        await daemon.sources["stalls"].run_step()
        for _ in range(2):  # an outcome can raise an alert, and an alert is sent
            while True:
                await daemon.attempts.wait_for_attempts()
                if (dispatch_delay := await daemon.dispatcher.run_step()) > 0:
                    break
            await daemon.sources["alarm"].run_step()
        while await read_marker.apply_read_marks(daemon.stores, daemon.subscriptions) == 0:
            pass
        return min(delay, dispatch_delay if dispatch_delay < 5 else float("inf"))

    async def advance_time(self, seconds, stride=60):
        """Advance the clock, running the loops at each timer and every `stride` seconds."""
        while True:
            delay = await self.run_until_idle()
            if seconds <= 0:
                return
            step = min(max(delay, 0.001), stride, seconds)
            self.clock.advance(step)
            seconds -= step

    async def subscribe_webhook(self, agent, **options):
        """Create a webhook route, and return its subscription ids by trigger."""
        options.setdefault("webhook", "http://127.0.0.1:9/wake")
        return (await self.team.subscribe(agent, **options)).subscription_ids

    async def subscribe_harness(self, agent, **metadata):
        """Create a harness route. From now on, a wake on such a route stays claimed as accepted."""

        async def accept_wake(wake):
            if wake.destination.adapter == "harness":
                await self.report_digest(wake, HandoverRecorded(Handover(is_accepted=True)))
            return SENT

        self.transport.response = accept_wake
        metadata = {"adapter": "harness", "harness": "claude", **metadata}
        return (await self.team.subscriptions(agent).add(metadata, [], None)).subscription_ids

    async def report_digest(self, wake, digest_input):
        return await self.team.stores.ledger.run_write(
            delivery_state.report_digest, wake, digest_input, self.clock.get_time()
        )

    async def report_signal(self, agent, signal, reset_at=None):
        fired = HookFired(signal, f"its {signal} hook", reset_at)
        await self.team.stores.ledger.run_write(
            delivery_state.report_agent, agent, fired, self.clock.get_time()
        )

    async def start_turn(self, wake):
        """Report the start of the turn, but not the agent's state, so only the claim holds it."""
        assert await self.report_digest(wake, TurnStarted(Reason.from_text("its prompt hook")))

    def list_wakes(self, agent):
        return [wake for wake in self.transport.wakes if wake.agent == agent]

    def list_delivered_ids(self, agent):
        """Return the sourceEventIds delivered to `agent`, in order."""
        return list_source_ids(*self.list_wakes(agent))

    async def run_sql(self, statement, *params, store="graph"):
        """Run `statement` on a client's connection, and return its rows."""
        database = getattr(self.team.stores, store)
        return [
            tuple(row)
            for row in await database.run_write(lambda tx: tx.run_query(statement, *params))
        ]

    async def list_task_moves(self):
        rows = await self.run_sql(
            """SELECT event_id, event_payload FROM GraphLog
            WHERE entity_type = 'task_state_changed' ORDER BY log_id"""
        )
        return [(event_id, json.loads(payload)) for event_id, payload in rows]
