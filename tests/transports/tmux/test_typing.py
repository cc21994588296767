"""No byte reaches a dialog, a draft, a shell or a running turn, and each wake is one turn."""

import asyncio
import re

import pytest

from tests.support import wait_until
from tests.transports.tmux.support import (
    advance_clock,
    get_state_and_reason,
    parametrize_harnesses,
    send_and_dispatch,
)
from wake_daemon.transports.tmux import transport
from wake_daemon.transports.tmux.transport import Terminal

WAKE_LINE = re.compile(r"\[WAKE\](?!.*\[WAKE\]).*\(wake \w{26}\)")


def is_woken_once(agent):
    return len(agent.turns) == 1 and WAKE_LINE.fullmatch(agent.turns[0])


@pytest.fixture
def before_enter(monkeypatch):
    """Return a function that registers a callback to run once, between the paste and Enter."""
    callbacks, verify_screen = [], Terminal._verify_screen

    async def verify_after_callbacks(self):
        while callbacks:
            callbacks.pop()()
        return await verify_screen(self)

    monkeypatch.setattr(Terminal, "_verify_screen", verify_after_callbacks)
    return callbacks.append


@pytest.fixture
def short_poll_timeout(monkeypatch):
    monkeypatch.setattr(transport, "MAX_POLL_COUNT", 4)


@parametrize_harnesses
async def test_each_wake_starts_one_turn(testbed, bob):
    for index in range(5):
        await send_and_dispatch(testbed, f"number {index}")
        await advance_clock(testbed)
    assert [re.search(r"number (\d)", turn)[1] for turn in bob.turns] == list("01234")
    assert all(map(WAKE_LINE.fullmatch, bob.turns))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["drops the first Enter", "is sent its Enter too soon"])
async def test_retry_repeats_only_enter(testbed, bob, fault, monkeypatch):
    for index in range(5):
        if fault == "drops the first Enter":
            bob.set_attributes(drop_enters=1)
        else:
            monkeypatch.setattr(transport, "INPUT_DELAY_SECONDS", 0)
        await send_and_dispatch(testbed, f"number {index}")
        await advance_clock(testbed)
    assert len(bob.turns) == len(testbed.transport.attempts) == 5
    assert bob.received.replace("\r", "") == "".join(bob.turns)


@pytest.mark.slow
async def test_enter_retries_are_limited(testbed, bob, short_poll_timeout):
    bob.set_attributes(drop_enters=1000)
    await send_and_dispatch(testbed)
    for _ in range(5):
        await advance_clock(testbed, 60)
    assert (bob.received.count("[WAKE]"), bob.received.count("\r")) == (1, 6)
    assert [each.reason for each in await testbed.team.dead()] == [
        "after Enter, the text stays at the prompt"
    ]


@pytest.mark.parametrize(
    ("enable_command", "disable_command", "expected_reason"),
    [
        (["copy-mode"], ["copy-mode", "-q"], "the pane is in copy mode"),
        (["select-pane", "-d"], ["select-pane", "-e"], "the pane has its input turned off"),
    ],
)
async def test_pane_mode_holds_wake(
    testbed, bob, tmux, enable_command, disable_command, expected_reason
):
    tmux(*enable_command, "-t", bob.pane)
    await send_and_dispatch(testbed)
    await testbed.advance_time(3)
    assert await get_state_and_reason(testbed) == ("blocked", expected_reason)
    tmux(*disable_command, "-t", bob.pane)
    assert bob.received == ""
    await advance_clock(testbed)
    assert is_woken_once(bob)


@pytest.mark.parametrize("harness", ["claude"])
@pytest.mark.parametrize(
    "fragment", ["a\nb\r\x1b[201~\x03\x00😀 ", "@a$b", "'\"; kill-server #{pid}\\"]
)
async def test_control_characters_yield_one_printable_line(testbed, bob, fragment):
    subject = (fragment * 5000).encode()[:5000].decode(errors="ignore")
    await asyncio.gather(*(testbed.alice.send("@bob", subject) for _ in range(200)))
    await testbed.run_until_idle()
    await advance_clock(testbed, 20)
    (turn,) = bob.turns
    assert "200 events" in turn and turn.isprintable() and len(turn.encode()) < 800
    assert bob.received.rstrip("\r") == turn
    assert not re.search(r"(?<!\\)[@$]|`", turn)  # no file, skill or command is expanded


@parametrize_harnesses
async def test_dialog_holds_wake_despite_idle_report(testbed, bob):
    bob.set_attributes(menu=True)
    await testbed.team.report("@bob", "idle")
    await send_and_dispatch(testbed, priority="high")
    await advance_clock(testbed)
    assert await get_state_and_reason(testbed) == ("blocked", "a dialog is open")
    assert bob.received == ""
    bob.set_attributes(menu=False)
    await advance_clock(testbed)
    assert is_woken_once(bob)


@parametrize_harnesses
@pytest.mark.parametrize("timing", ["on paste", "before Enter"])
async def test_dialog_after_paste_receives_no_enter(testbed, bob, timing, before_enter):
    if timing == "on paste":
        bob.set_attributes(menu_on_paste=True)
    else:
        before_enter(lambda: bob.set_attributes(menu=True))
    await send_and_dispatch(testbed)
    await advance_clock(testbed)
    assert await get_state_and_reason(testbed) == ("blocked", "a dialog is open")
    assert "\r" not in bob.received
    bob.set_attributes(menu=False)
    await advance_clock(testbed)
    assert is_woken_once(bob) and not bob.read_log("approved")


@parametrize_harnesses
async def test_draft_holds_wake(testbed, bob, tmux):
    tmux.send_keys(bob.pane, "I think we")
    assert bob.received == "I think we"
    await send_and_dispatch(testbed)
    await advance_clock(testbed)
    assert await get_state_and_reason(testbed) == ("drafting", "there is a draft at the prompt")
    assert bob.received == "I think we"
    bob.set_attributes(box="")
    await advance_clock(testbed)
    assert is_woken_once(bob)


async def test_user_input_after_paste_prevents_enter(testbed, bob, tmux, before_enter):
    before_enter(lambda: (tmux.send_keys(bob.pane, "and also"), bob.set_attributes()))
    await send_and_dispatch(testbed)
    await advance_clock(testbed)
    assert (await get_state_and_reason(testbed))[0] == "drafting"
    assert bob.received.endswith(")and also")
    bob.set_attributes(last_input=0)
    tmux.send_keys(bob.pane, "", "Enter")  # the user submits both, which delivers the wake
    bob.set_attributes()
    await advance_clock(testbed)
    assert len(bob.turns) == 1 and (await testbed.team.status()).waiting == 0


@pytest.mark.parametrize("harness", ["claude"])
async def test_dim_suggestion_does_not_hold_wake(testbed, bob):
    bob.set_attributes(suggestion="run the tests")
    await send_and_dispatch(testbed)
    assert is_woken_once(bob)


@parametrize_harnesses
async def test_shell_mode_holds_wake(testbed, bob, harness):
    bob.set_attributes(shell=True)
    await send_and_dispatch(testbed)
    assert await get_state_and_reason(testbed) == (
        "unknown",
        f"the screen shows no {harness} prompt",
    )
    assert bob.received == ""


@parametrize_harnesses
async def test_urgent_wake_waits_for_turn_end(testbed, bob):
    bob.set_attributes(busy=True)
    await send_and_dispatch(testbed, priority="high")
    await advance_clock(testbed)
    assert await get_state_and_reason(testbed) == ("busy", "a turn is running")
    assert bob.received == ""
    bob.set_attributes(busy=False)
    await advance_clock(testbed)
    assert is_woken_once(bob) and bob.received.rstrip("\r") == bob.turns[0]


async def test_wake_waits_for_first_prompt(testbed, bob):
    bob.set_attributes(starting=True)
    await send_and_dispatch(testbed)
    await testbed.advance_time(4)
    assert bob.received == ""
    bob.set_attributes(starting=False)
    await advance_clock(testbed)
    assert is_woken_once(bob)


async def test_missing_paste_receives_no_enter(testbed, bob, before_enter):
    before_enter(lambda: bob.set_attributes(box=""))
    await send_and_dispatch(testbed)
    assert (await get_state_and_reason(testbed))[
        1
    ] == "before Enter, the text did not show at the prompt"
    assert "\r" not in bob.received
    await advance_clock(testbed)
    assert is_woken_once(bob)


async def test_exited_agent_is_woken_once_after_restart(testbed, start_agent, tmux):
    bob = start_agent("dev", shell=True)
    await testbed.team.subscribe("@bob", tmux="dev")
    bob.exit_to_shell()  # which leaves its prompt on the screen
    await send_and_dispatch(testbed)
    await send_and_dispatch(testbed, "and another")
    await advance_clock(testbed)
    assert await get_state_and_reason(testbed) == (
        "gone",
        'the pane is at a shell: "codex" is not running',
    )
    assert "WAKE" not in tmux.capture_pane(bob.pane)
    bob.start_from_shell()
    await advance_clock(testbed)
    await advance_clock(testbed)
    assert is_woken_once(bob) and "2 events" in bob.turns[0]


async def test_exit_before_enter_keeps_wake(testbed, start_agent, before_enter):
    bob = start_agent("dev", shell=True)
    await testbed.team.subscribe("@bob", tmux="dev")
    before_enter(bob.exit_to_shell)
    await send_and_dispatch(testbed)
    _, reason = await get_state_and_reason(testbed)
    assert reason == 'before Enter, the pane is at a shell: "codex" is not running'
    line = "".join(bob.read_log("input"))
    bob.start_from_shell(history=[[line, True]])  # the old text is above the new prompt
    await advance_clock(testbed)
    assert is_woken_once(bob)


@pytest.mark.slow
def test_crash_before_enter_submits_pasted_line_once(program, start_agent):
    bob = start_agent("dev")
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--tmux", "dev")
    daemon = program.start_daemon()
    bob.set_attributes(kill_on_paste=daemon.pid)
    program("send", "--as", "@alice", "--to", "@bob", "--subject", "Review this")
    daemon.wait()
    assert WAKE_LINE.fullmatch(bob.received)
    daemon = program.start_daemon()
    wait_until(lambda: "wake sent" in daemon.log.read_text())
    assert is_woken_once(bob) and bob.received == bob.turns[0] + "\r"


async def test_crash_after_enter_finds_wake_on_screen(testbed, bob):
    deliver, delivered = testbed.transport.response, asyncio.Event()

    async def deliver_and_hang(wake):
        await deliver(wake)
        delivered.set()
        await asyncio.Event().wait()

    testbed.transport.response = deliver_and_hang
    await testbed.restart_daemon()
    await testbed.alice.send("@bob", "Review this")
    while await testbed.daemon.log_source.run_step() == 0:
        pass
    testbed.clock.advance(20)
    await testbed.daemon.dispatcher.run_step()
    await delivered.wait()
    await testbed.restart_daemon()
    testbed.transport.response = deliver
    await advance_clock(testbed)
    assert testbed.list_wakes("@bob")[0].may_have_arrived and is_woken_once(bob)


async def test_pasted_line_of_dropped_wake_is_erased(testbed, bob):
    bob.set_attributes(menu_on_paste=True)
    await testbed.bob.mark_read(await send_and_dispatch(testbed, "stale"))
    await advance_clock(testbed)
    bob.set_attributes(menu=False)
    await send_and_dispatch(testbed, "fresh")
    await advance_clock(testbed)
    assert is_woken_once(bob) and "fresh" in bob.turns[0]


async def test_routes_to_one_pane_are_serialized(testbed, bob):
    await testbed.team.subscribe("@carol", tmux="dev")
    await testbed.alice.send("@carol", "hers")
    await send_and_dispatch(testbed, "his")
    await advance_clock(testbed)
    assert len(bob.turns) == 2 and all(map(WAKE_LINE.fullmatch, bob.turns))


async def test_skin_tone_modifier_is_not_typed(testbed, bob):
    await send_and_dispatch(testbed, "Approved \U0001f44d\U0001f3fd today")
    assert is_woken_once(bob) and "Approved \U0001f44d today" in bob.turns[0]
