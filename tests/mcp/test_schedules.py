"""An agent sets a timer for itself, and repeats a send safely."""

import pytest

from tests.mcp.test_tools import connect_agents
from tests.support import only_sqlite


@pytest.mark.slow
@only_sqlite
async def test_agent_sets_lists_and_cancels_timers(testbed):
    await testbed.subscribe_webhook("@bob", window=0)
    message = {"to": "@me", "subject": "Check CI", "body": ""}
    async with connect_agents(testbed, "@bob") as (bob,):
        timer = await bob("add_message", **message, delay=600, idempotencyKey="key")
        assert await bob("add_message", **message, delay=600, idempotencyKey="key") == timer
        assert "other arguments" in await bob.get_error(
            "add_message", **message, idempotencyKey="key"
        )
        assert "at least 60s" in await bob.get_error("add_message", **message, interval=0)
        recurring = await bob("add_message", **message, interval="11m")
        assert await bob("list_schedules") == {"schedules": [timer, recurring]}
        await bob("cancel_schedule", scheduleId=recurring["scheduleId"])
    await testbed.advance_time(700)
    assert len(testbed.list_delivered_ids("@bob")) == 1
