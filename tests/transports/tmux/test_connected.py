"""A connected agent without another delivery method is woken and probed through its pane."""

import pytest

from tests.transports.tmux.support import advance_clock, send_and_dispatch
from wake_daemon.harnesses import base, hooks, monitor
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.services.connect import connect_agent
from wake_daemon.system import processes


@pytest.fixture
def report_hook(testbed, tmux, tmp_path):
    """Return a function that records a Gemini CLI hook of the process in an agent's pane."""

    async def record_hook(agent, event, **fields):
        pid = int(tmux("display-message", "-p", "-t", agent.pane, "#{pane_pid}"))
        hook = base.HookInput(event, str(pid), str(tmp_path), **fields)
        report = hooks.HookReport(
            hook, processes.identify_process(pid), "", testbed.clock.get_time()
        )
        await testbed.team.stores.ledger.run_write(
            hooks.record_report, "", HARNESSES["gemini"], report
        )

    return record_hook


@pytest.fixture
def start_connected_agent(testbed, start_agent, report_hook, tmp_path):
    async def start_named_session(name, **attributes):
        await connect_agent(testbed.team.stores, "gemini", name, str(tmp_path))
        agent = start_agent(name, "gemini", **attributes)
        await report_hook(agent, "BeforeAgent", prompt=f"You are {name}")
        await report_hook(agent, "AfterAgent")
        return agent

    return start_named_session


async def test_wake_is_typed_only_in_the_pane_of_its_agent(testbed, start_connected_agent):
    bob, carol = await start_connected_agent("bob"), await start_connected_agent("carol")
    await send_and_dispatch(testbed, to="@carol")
    assert len(carol.turns) == 1 and bob.received == ""


async def test_idle_screen_ends_a_turn_without_a_hook(testbed, start_connected_agent, report_hook):
    bob = await start_connected_agent("bob")
    await send_and_dispatch(testbed)
    await report_hook(bob, "BeforeAgent", prompt=bob.turns[0])
    for is_busy, expected_counts in ((True, (1, 0)), (False, (0, 1))):
        bob.set_attributes(busy=is_busy)
        for _ in range(monitor.UNREPORTED_END_POLL_COUNT):
            testbed.clock.advance(monitor.POLL_SECONDS)
            await testbed.router.observe_turns()
        status = await testbed.team.status()
        assert (status.processing, status.interrupted) == expected_counts
    await advance_clock(testbed, 60)
    assert len(bob.turns) == 1
