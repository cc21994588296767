"""Polling with a timeout."""

import os
import time

EVENT_TIMEOUT_SECONDS = float(os.environ.get("HARNESS_TIMEOUT", 30))
STARTUP_TIMEOUT_SECONDS = 4 * EVENT_TIMEOUT_SECONDS
POLL_INTERVAL_SECONDS = 0.2


def wait_until(predicate, description, timeout=EVENT_TIMEOUT_SECONDS):
    """Return the first truthy result of `predicate`, or fail after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out after {timeout:g} s waiting for {description}")
        time.sleep(POLL_INTERVAL_SECONDS)
    return result
