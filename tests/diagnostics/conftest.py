import pytest

from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.system import locks


@pytest.fixture
def get_trace(testbed):
    """Return a function that builds a trace while the daemon's lock is held."""

    async def build_trace_with_lock(key, agent=None):
        with locks.lock_state_directory(testbed.team.stores.settings.state_dir):
            return await build_trace(testbed.team.stores, key, agent)

    return build_trace_with_lock
