"""The time source, which tests replace with a fake clock."""

import time

MAX_DRIFT_SECONDS = 5


class Clock:
    def get_time(self) -> float:
        return time.time()

    def get_monotonic_time(self) -> float:
        return time.monotonic()


class JumpDetector:
    """Detects a change of the wall clock, or a system suspend."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._offset = clock.get_time() - clock.get_monotonic_time()

    def measure_jump(self) -> float:
        """Return the wall clock's jump in seconds since the last call, or 0 for drift."""
        offset = self._clock.get_time() - self._clock.get_monotonic_time()
        jump, self._offset = offset - self._offset, offset
        return jump if abs(jump) > MAX_DRIFT_SECONDS else 0.0
