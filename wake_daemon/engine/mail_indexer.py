"""Updates the mail index in the background, so that a reader has little left to index."""

from collections.abc import Callable

import structlog

from wake_daemon.core.log_position import LogPosition
from wake_daemon.core.times import get_aligned_delay
from wake_daemon.services.mail_indexing import advance_index
from wake_daemon.store.stores import Stores

INTERVAL_SECONDS = 2.0
MAX_DEFERRAL_SECONDS = 10.0
BATCH_DELAY_SECONDS = 0.02
RETRY_DELAY_SECONDS = 60.0


class MailIndexer:
    """Waits for a pause in the log, so that a burst's wakes come first. Idle, it runs no query."""

    def __init__(self, stores: Stores, get_log_position: Callable[[], LogPosition]) -> None:
        self._stores, self._get_log_position = stores, get_log_position
        self._last_position: LogPosition | None = None
        self._outdated_since: float | None = None

    async def run_step(self) -> float:
        clock, position = self._stores.clock, self._get_log_position()
        now, has_changed = clock.get_monotonic_time(), position != self._last_position
        self._last_position = position
        if has_changed and self._outdated_since is None:
            self._outdated_since = now
        if self._outdated_since is not None and (
            not has_changed or now - self._outdated_since >= MAX_DEFERRAL_SECONDS
        ):
            try:
                if await advance_index(self._stores):
                    return BATCH_DELAY_SECONDS
            except Exception as error:  # no wake depends on the index, so the daemon continues
                structlog.get_logger().warning("cannot update the mail index", cause=str(error))
                return RETRY_DELAY_SECONDS
            self._outdated_since = None
        return get_aligned_delay(clock.get_time(), INTERVAL_SECONDS)
