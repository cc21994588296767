"""Injected bugs in the handling of stalls and starts."""

from wake_daemon.engine.sources import stalls as stall_source
from wake_daemon.harnesses import autostart
from wake_daemon.store.ledger import stalls


def forget_earlier_notices():
    async def load_no_escalations(tx):
        return {}

    stalls.load_escalations = load_no_escalations


def ignore_pending_wakes():
    load_activities = stall_source.load_activities

    async def load_without_wakes(*args):
        activities = await load_activities(*args)
        for each in activities.values():
            each.has_pending_wake, each.last_wake_ended_at = False, 0.0
        return activities

    stall_source.load_activities = load_without_wakes


def ignore_open_window():
    start_agent = autostart.start_agent

    async def find_no_window(binding):
        return False

    async def start_without_check(stores, launcher, agent):
        launcher.is_launched = find_no_window
        return await start_agent(stores, launcher, agent)

    autostart.start_agent = start_without_check


STALL_BREAKAGES = {
    "forget-notices": forget_earlier_notices,
    "stall-despite-wake": ignore_pending_wakes,
    "second-instance": ignore_open_window,
}
