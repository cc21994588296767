"""A wake ends with its turn, as hooks and `TurnMonitor` report it."""

from unittest.mock import AsyncMock

import click
import pytest
from structlog.testing import capture_logs

from wake_daemon.cli.status import format_status
from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.digest_state import FIRST_REPEAT_SECONDS
from wake_daemon.harnesses import monitor
from wake_daemon.harnesses.claude import REWAKE
from wake_daemon.harnesses.waiters import WaiterMethod
from wake_daemon.services.connect import disconnect_agent
from wake_daemon.store.ledger.delivery_state import report_agent

parametrize_databases = pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)


async def start_latest_turn(session):
    """Report the start of a turn for the last wake on the inbox socket, and return its text."""
    text = session.inbox.list_texts()[-1]
    await session.report_hook("UserPromptSubmit", prompt=text)
    return text


async def get_turn_counts(environment):
    status = await environment.team.status()
    names = ("processing", "completed", "failed", "interrupted")
    return {name: getattr(status, name) for name in names if getattr(status, name)}


def get_wake_id(text):
    return text.rpartition("(wake ")[2].strip(")\n")


@pytest.fixture
async def wake_text(environment, claude_session):
    """The text of a wake that `claude_session` is processing."""
    await environment.send_mail()
    return await start_latest_turn(claude_session)


@parametrize_databases
async def test_wake_is_processing_until_its_turn_completes(environment, claude_session, wake_text):
    assert await get_turn_counts(environment) == {"processing": 1}
    await claude_session.report_hook("Stop")
    await environment.advance_clock(3600)
    assert await get_turn_counts(environment) == {"completed": 1}
    assert claude_session.inbox.list_texts() == [wake_text]


@parametrize_databases
async def test_failed_turn_is_repeated_although_its_mail_was_read(
    environment, claude_session, wake_text
):
    (message,) = await environment.bob.inbox()
    await environment.bob.mark_read(message.message_id)
    for failure_count, expected_alerts in ((1, []), (2, ["failing"])):
        await claude_session.report_hook("StopFailure", error="server_error")
        await environment.run_until_idle()
        assert (await environment.get_status("@bob")).routes[0].hold == "failed"
        assert await environment.list_alert_kinds() == expected_alerts
        assert len(claude_session.inbox.list_texts()) == failure_count
        await environment.advance_clock(FIRST_REPEAT_SECONDS * failure_count)
        text = await start_latest_turn(claude_session)
        assert f"after {failure_count} failed" in text
        assert get_wake_id(text) == get_wake_id(wake_text)
    await claude_session.report_hook("Stop")
    await environment.run_until_idle()
    assert await get_turn_counts(environment) == {"completed": 1, "failed": 2}
    assert await environment.list_alert_kinds() == []


async def test_wake_is_repeated_after_usage_limit(environment, claude_session):
    await environment.send_mail()
    with capture_logs() as logs:
        for wake_count in (1, 2):
            await start_latest_turn(claude_session)
            await claude_session.report_hook("StopFailure", error="rate_limit")
            await claude_session.report_hook("Notification", notification_type="idle_prompt")
            await environment.advance_clock(840)
            assert (await environment.get_status("@bob")).state == "limited"
            assert len(claude_session.inbox.list_texts()) == wake_count
            await environment.advance_clock(60)
    assert [entry["kind"] for entry in logs if entry["event"] == "alert"] == ["limited"]
    await start_latest_turn(claude_session)
    await claude_session.report_hook("Stop")
    assert (await environment.team.status()).wakes == 1


async def test_status_shows_turns_and_the_failing_alert(environment, claude_session, wake_text):
    for _ in range(2):
        await claude_session.report_hook("StopFailure", error="server_error")
        await environment.advance_clock(2 * FIRST_REPEAT_SECONDS)
        await start_latest_turn(claude_session)
    status = await environment.team.status()
    lines = [click.unstyle(line) for line in format_status(status, max_rows=10)]
    assert "Turns   1 processing, 0 completed, 2 failed, 0 interrupted" in lines
    assert any("2 turns of @bob" in line for line in lines) and not status.healthy
    assert any(line.startswith("@bob") and line.endswith("processing") for line in lines)


async def test_wake_waits_for_the_reset_time_of_a_usage_limit(environment, claude_session):
    environment.clock.advance(86_400 - environment.clock.get_time() % 86_400)  # to 00:00 UTC
    await environment.send_mail()
    await start_latest_turn(claude_session)
    notice = "You've hit your limit · resets 3am (UTC)"
    await claude_session.report_hook(
        "StopFailure", error="rate_limit", last_assistant_message=notice
    )
    await environment.advance_clock(3 * 3600 - 120)
    assert len(claude_session.inbox.list_texts()) == 1
    await environment.advance_clock(180)
    assert len(claude_session.inbox.list_texts()) == 2


@pytest.mark.parametrize("error", ["rate_limit", "server_error"])
async def test_resume_repeats_a_failed_turn_at_once(environment, claude_session, wake_text, error):
    await claude_session.report_hook("StopFailure", error=error)
    await environment.run_until_idle()
    await environment.team.resume("@bob")
    await environment.run_until_idle()
    assert len(claude_session.inbox.list_texts()) == 2


@pytest.mark.parametrize(
    ("harness", "expected_result", "expected_state"),
    [
        ("claude", "interrupted", "interrupted"),
        ("gemini", "interrupted", "interrupted"),
        ("codex", "failed", "retry_scheduled"),  # which has a hook for an interrupt
    ],
)
async def test_turn_that_ends_without_a_hook_is_detected(
    environment, monkeypatch, harness, expected_result, expected_state
):
    await environment.connect_agents(harness, "@bob")
    session = await environment.start_session(harness)
    waiter = await session.start_waiter(REWAKE if harness == "claude" else WaiterMethod.name)
    await environment.send_mail()
    event = "BeforeAgent" if harness == "gemini" else "UserPromptSubmit"
    await session.report_hook(event, prompt=await waiter)
    monkeypatch.setattr(type(session.harness), "read_state", lambda *_: AgentState.IDLE)
    await environment.poll_agents(monitor.UNREPORTED_END_POLL_COUNT - 1)
    assert await get_turn_counts(environment) == {"processing": 1}
    await environment.poll_agents()
    assert await get_turn_counts(environment) == {expected_result: 1}
    assert await environment.list_digest_states() == [expected_state]
    assert (await environment.get_status("@bob")).state == "idle"


@pytest.mark.parametrize("event", ["UserPromptSubmit", "PermissionRequest"])
async def test_agent_is_woken_after_an_interrupt(environment, claude_session, wake_text, event):
    await claude_session.report_hook(event)
    await environment.send_mail("After the interrupt")
    claude_session.write_claude_status("idle")
    await environment.poll_agents(monitor.UNREPORTED_END_POLL_COUNT)
    await environment.run_until_idle()
    _, text = claude_session.inbox.list_texts()
    assert "After the interrupt" in text and "Hello" not in text


async def test_hook_restarts_the_count_of_idle_polls(environment, claude_session, wake_text):
    claude_session.write_claude_status("idle")
    for _ in range(2):
        await environment.poll_agents(monitor.UNREPORTED_END_POLL_COUNT - 1)
        await claude_session.report_hook("PostToolUse")
    assert await get_turn_counts(environment) == {"processing": 1}


async def test_probe_extends_the_lease_of_a_long_turn(environment, claude_session, wake_text):
    claude_session.write_claude_status("busy")
    for _ in range(3):
        await environment.advance_clock(590)
        await environment.poll_agents(monitor.UNREPORTED_END_POLL_COUNT)
        assert (await environment.get_status("@bob")).state == "busy"
    assert await get_turn_counts(environment) == {"processing": 1}
    assert await environment.list_alert_kinds() == []


@pytest.mark.parametrize(("reported", "published"), [("busy", "idle"), ("blocked", "busy")])
async def test_probe_does_not_override_agent_report(
    environment, claude_session, reported, published
):
    await environment.team.report("@bob", reported, lease=600)
    claude_session.write_claude_status(published)
    await environment.send_mail()
    await environment.poll_agents(monitor.UNREPORTED_END_POLL_COUNT + 1)
    await environment.run_until_idle()
    assert (await environment.get_status("@bob")).state == reported
    assert claude_session.inbox.list_texts() == []


@parametrize_databases
async def test_dead_session_fails_its_turn(environment, claude_session, wake_text):
    claude_session.process.kill()
    await environment.poll_agents()
    assert await get_turn_counts(environment) == {"failed": 1}
    assert (await environment.get_status("@bob")).state == "gone"
    restarted = await environment.start_session("claude", has_inbox=True)
    await environment.run_until_idle()
    assert get_wake_id(await start_latest_turn(restarted)) == get_wake_id(wake_text)


@pytest.mark.parametrize("is_killed", [True, False])
async def test_replaced_session_fails_its_turn(environment, claude_session, wake_text, is_killed):
    if is_killed:
        claude_session.process.kill()
    second = await environment.start_session("claude", has_inbox=True)
    await second.run_turn("You are bob")
    assert await get_turn_counts(environment) == {"failed": 1}
    await environment.run_until_idle()
    assert get_wake_id(await start_latest_turn(second)) == get_wake_id(wake_text)


async def test_turn_of_a_disconnected_agent_fails(environment, claude_session, wake_text):
    await disconnect_agent(environment.team.stores, "@bob")
    claude_session.process.kill()
    await environment.poll_agents()
    assert await get_turn_counts(environment) == {"failed": 1}
    await environment.advance_clock(60)
    assert await environment.list_digest_states() == ["dropped"]


async def test_new_session_gets_wake_that_killed_session_accepted(environment, claude_session):
    await environment.send_mail()
    await environment.stop_daemon()
    claude_session.process.kill()
    second = await environment.start_session("claude", has_inbox=True)
    await second.run_turn("Unrelated")
    await environment.poll_agents()
    await environment.advance_clock(FIRST_REPEAT_SECONDS)
    assert second.inbox.list_texts() == claude_session.inbox.list_texts()
    assert await get_turn_counts(environment) == {}


async def test_end_of_killed_session_keeps_the_state_of_the_new_one(environment, claude_session):
    await environment.send_mail()
    claude_session.process.kill()
    second = await environment.start_session("claude", has_inbox=True)
    await second.report_hook("UserPromptSubmit", prompt="Unrelated")
    await environment.poll_agents()
    assert (await environment.get_status("@bob")).state == "busy"
    await environment.advance_clock(60)
    assert second.inbox.list_texts() == []


async def test_deferred_report_completes_the_turn(environment, claude_session, wake_text):
    report = claude_session.build_report("Stop")
    report.is_deferred = True
    environment.clock.advance(30)
    await claude_session.record_report(report)
    assert await get_turn_counts(environment) == {"completed": 1}


async def test_later_hook_supersedes_a_deferred_report(environment, claude_session):
    await environment.send_mail()
    (text,) = claude_session.inbox.list_texts()
    report = claude_session.build_report("UserPromptSubmit", prompt=text)
    report.is_deferred = True
    environment.clock.advance(30)
    await claude_session.report_hook("PermissionRequest")
    assert await claude_session.record_report(report) == ("@bob", {})
    assert (await environment.get_status("@bob")).state == "blocked"
    assert await get_turn_counts(environment) == {"processing": 1}


async def test_turn_outlasts_its_lease_if_the_harness_cannot_be_queried(environment):
    await environment.connect_agents("gemini", "@bob")
    session = await environment.start_session("gemini")
    waiter = await session.start_waiter(WaiterMethod.name)
    await environment.send_mail()
    await waiter
    await environment.advance_clock(3600)
    await environment.poll_agents(2 * monitor.UNREPORTED_END_POLL_COUNT)
    assert await get_turn_counts(environment) == {"processing": 1}


@pytest.mark.parametrize(
    ("has_mail", "is_resumed", "is_limited"),
    [(True, True, False), (True, False, True), (False, True, True)],
)
async def test_closing_gemini_limit_dialog_does_not_undo_resume(
    environment, tmp_path, has_mail, is_resumed, is_limited
):
    await environment.connect_agents("gemini", "@bob")
    session = await environment.start_session("gemini")
    if has_mail:
        await environment.send_mail()
    stores, transcript_path = environment.team.stores, tmp_path / "transcript.jsonl"
    observed = HookFired(AgentSignal.LIMIT_REACHED, "its screen shows a usage limit")
    await stores.ledger.run_write(report_agent, "@bob", observed, stores.clock.get_time())
    if is_resumed:
        await environment.team.resume("@bob")
    transcript_path.write_text('{"type":"error","content":"[API Error: daily quota]"}')
    await session.report_hook("AfterAgent", transcript_path=str(transcript_path))
    assert ((await environment.get_status("@bob")).state == "limited") is is_limited


async def test_dialog_in_wake_shows_its_conversation_once(environment, wake_text, monkeypatch):
    """An OpenCode that was woken while it started can still show its home screen."""
    server, open_target = AsyncMock(joins_running_turn=False), monitor.open_target

    async def open_target_with_server(*arguments):
        return (await open_target(*arguments))._replace(server=server)

    monkeypatch.setattr(monitor, "open_target", open_target_with_server)
    for state, expected_count in ((AgentState.BUSY, 0), (AgentState.BLOCKED, 1)):
        server.get_agent_state.return_value = state
        await environment.poll_agents(3)
        assert server.show_conversation.await_count == expected_count
