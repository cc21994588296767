"""When the whole team is idle, one agent gets one nudge that lists the pending work."""

from collections.abc import Callable, Mapping, Sequence

import structlog

from wake_daemon.core import idle, prompt
from wake_daemon.core.delivery import READY_STATES, AgentState
from wake_daemon.core.events import IDLE, Event
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.engine.event_types import ClaimedEvent, EventType
from wake_daemon.engine.sources.base import EventSource
from wake_daemon.services.idle import list_team_members, load_team_activity
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, board
from wake_daemon.store.ledger import checkpoints, delivery_state, streams
from wake_daemon.store.stores import Stores
from wake_daemon.system.clock import JumpDetector

RECHECK_SECONDS = 60.0


def _describe_nudge(event: Event) -> str:
    return f"the whole team is idle; {prompt.sanitize_line(event.payload['summary'], 400)}"


async def _find_stale_nudges(
    tx: Transaction, stores: Stores, events: Sequence[ClaimedEvent]
) -> dict[int, Reason]:
    members = await list_team_members(tx, stores.settings.team)
    team = await agents.load_activity(tx, members, stores.clock.get_time())
    worked_at = max((member.worked_at for member in team.values()), default=idle.NEVER)
    has_pending_work = await board.find_pending_work(tx, members) is not None
    reasons = {}
    for claimed in events:
        if idle.is_later(worked_at, claimed.event.payload["idleSince"]):  # that gets its own nudge
            reasons[claimed.id] = Reason(ReasonCode.TEAM_ACTIVE)
        elif not has_pending_work:
            reasons[claimed.id] = Reason(ReasonCode.NO_PENDING_WORK)
    return reasons


class AllIdleSource(EventSource):
    name = "nudger"
    event_types = {IDLE: EventType(_describe_nudge, _find_stale_nudges)}

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self.is_allowed: Callable[[], bool] = lambda: True
        self._jump_detector = JumpDetector(self.stores.clock)
        self._observing_since = self.stores.clock.get_monotonic_time()

    async def run_step(self) -> float:
        settings, clock = self.stores.settings, self.stores.clock
        threshold = settings.idle_threshold
        if self._jump_detector.measure_jump():
            self._observing_since = clock.get_monotonic_time()
        if (remaining := self._observing_since + threshold - clock.get_monotonic_time()) > 0:
            return remaining
        if not settings.nudge or not self.is_allowed():
            return min(threshold, RECHECK_SECONDS)
        team, now = await load_team_activity(self.stores), clock.get_time()
        previous = await self.stores.ledger.run_short_read(checkpoints.get_nudge)
        # Any activity from now on postpones the next nudge by a whole threshold.
        if not team or not idle.has_new_activity(team, previous):
            return threshold
        if (remaining := idle.get_idle_since(team) + threshold - now) >= 0:
            return min(remaining + 0.01, threshold)
        if previous and 0 <= now - previous.at < settings.idle_cooldown:
            return min(previous.at + settings.idle_cooldown - now, threshold)
        records = await self.stores.ledger.run_read(delivery_state.load_agents, list(team))
        if any(record.get_state(now) is AgentState.BUSY for record in records.values()):
            return min(threshold, RECHECK_SECONDS)  # a turn is longer than the threshold

        def rank_candidate(name: str) -> tuple[bool, float]:
            is_ready = records[name].get_state(now) in READY_STATES
            return records[name].is_paused or not is_ready, team[name].last

        ranked = (
            [settings.coordinator] if settings.coordinator else sorted(team, key=rank_candidate)
        )
        streaming = await self.stores.ledger.run_short_read(streams.list_open_agents, now)
        destinations = {*self.subscriptions.by_owner, *streaming}
        if reachable := [name for name in ranked if name in destinations]:
            await self._send_nudge(team, reachable[0], previous, now)
        return threshold

    async def _send_nudge(
        self,
        team: Mapping[str, idle.Activity],
        coordinator: str,
        previous: idle.Nudge | None,
        now: float,
    ) -> None:
        pending_work = await self.stores.graph.run_read(board.find_pending_work, list(team))
        if not pending_work:
            return
        idle_since = idle.format_activity_time(idle.get_idle_since(team))
        cycle_id = idle.compute_cycle_id(team, idle_since)
        payload = {"cycleId": cycle_id, "idleSince": idle_since, "teamSize": len(team)}
        activity_times = {
            name: (
                idle.format_activity_time(each.worked_at),
                idle.format_activity_time(each.turn_at),
            )
            for name, each in team.items()
        }

        async def record_nudge(tx: Transaction) -> bool:
            cursor = await checkpoints.get_cursor(tx, lock=True)
            if await checkpoints.get_nudge(tx) != previous:  # another daemon sent it
                return False
            await checkpoints.set_value(
                tx, "nudge", idle.Nudge(cycle_id, coordinator, now, activity_times)
            )
            event = Event(IDLE, cycle_id, cursor.log_id if cursor else 0, payload | pending_work)
            await self.enqueue_events(tx, coordinator, [event])
            return True

        if await self.stores.ledger.run_write(record_nudge):
            structlog.get_logger().info(
                "all agents are idle", coordinator=coordinator, cycle_id=cycle_id
            )
