"""The poll of deadlines: runs due schedules and expires overdue Tasks and leases.

Their messages and typed rows reach the agents through the log source.
"""

import structlog

from wake_daemon.core.times import get_aligned_delay
from wake_daemon.engine.dispatcher import Dispatcher
from wake_daemon.engine.scheduler import Scheduler
from wake_daemon.engine.sources.base import EventSource
from wake_daemon.engine.watch_collector import WatchCollector
from wake_daemon.services.expiry import expire_leases, expire_tasks


class ExpirySource(EventSource):
    name = "expiry"

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._malformed_ids: list[str] = []
        self._scheduler = Scheduler(self.stores)
        self._collector = WatchCollector(self.stores)

    async def run_step(self) -> float:
        await self._collector.collect_watches()  # first, or a watch with a result could be overdue
        next_due_at = await self._scheduler.run_due_schedules()
        if expired_count := await expire_tasks(self.stores, self._malformed_ids):
            structlog.get_logger().info("Tasks expired", count=expired_count)
        if expired_count := await expire_leases(self.stores):
            structlog.get_logger().info("leases expired", count=expired_count)
        now = self.stores.clock.get_time()
        # Expiry has a resolution of one second, so check just after each second begins.
        return max(0, min(get_aligned_delay(now, 1), next_due_at - now))
