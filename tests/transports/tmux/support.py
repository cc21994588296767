"""Helpers shared by the tmux tests."""

import pytest

HARNESSES = ["codex", "claude", "gemini", "opencode"]
# test_screen.py covers every profile, so only one runs through tmux in the default suite.
parametrize_harnesses = pytest.mark.parametrize(
    "harness", [HARNESSES[0], *(pytest.param(h, marks=pytest.mark.slow) for h in HARNESSES[1:])]
)


async def send_and_dispatch(testbed, subject="Review this", to="@bob", **options):
    """Send a message, run the daemon until it is idle, and return the message id."""
    sent = await testbed.alice.send(to, subject, **options)
    await testbed.run_until_idle()
    return sent.message_id


async def advance_clock(testbed, seconds=6):
    """Advance the clock by `seconds` in one step, and run the daemon until it is idle."""
    testbed.clock.advance(seconds)
    await testbed.run_until_idle()


async def get_state_and_reason(testbed, name="@bob"):
    """Return the agent's state and its route's hold reason, from `status`."""
    agent = next(each for each in (await testbed.team.status()).agents if each.id == name)
    return agent.state, agent.routes[0].reason


async def list_alert_kinds(testbed):
    return [alert.kind for alert in (await testbed.team.status()).alerts]


def list_logged_alerts(logs):
    return [entry["kind"] for entry in logs if entry["event"] == "alert"]
