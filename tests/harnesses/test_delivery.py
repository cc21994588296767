"""The choice of a delivery method, and the handover of a wake to it."""

import asyncio

import pytest

from wake_daemon.core.delivery import Destination
from wake_daemon.harnesses import claude, monitor, transport, waiters
from wake_daemon.harnesses.claude import CHANNEL, REWAKE


@pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
async def test_rewake_delivers_coalesced_mail_once_at_turn_end(environment, claude_session):
    assert "You are @bob" in claude_session.start_output["hookSpecificOutput"]["additionalContext"]
    waiter = await claude_session.start_waiter(REWAKE)
    await environment.send_mail("At once")
    await claude_session.run_turn(await waiter)

    await claude_session.report_hook("UserPromptSubmit", prompt="Work")
    waiter = await claude_session.start_waiter(REWAKE)
    for subject in ("First", "Second"):
        await environment.send_mail(subject, priority="high")
    await environment.bob.mark_read((await environment.send_mail("Read meanwhile")).message_id)
    (route,) = (await environment.get_status("@bob")).routes
    assert route.reason == "busy: its UserPromptSubmit hook" and not waiter.done()
    await claude_session.report_hook("Stop")
    await environment.run_until(waiter.done)
    text = waiter.result()
    assert "2 events" in text and "First" in text and "Second" in text
    await claude_session.run_turn(text)
    assert await environment.list_digest_states() == ["completed", "completed"]
    assert claude_session.inbox.list_texts() == []


async def test_wake_is_held_while_rewake_hook_starts(environment, claude_session, monkeypatch):
    monkeypatch.setattr(claude, "REWAKE_STARTUP_SECONDS", 60)
    await environment.send_mail()
    assert (await environment.get_status("@bob")).routes[0].reason == "its rewake hook is starting"
    waiter = await claude_session.start_waiter(REWAKE)
    await environment.advance_clock(transport.SHORT_HOLD_SECONDS)
    assert "Hello" in await waiter and claude_session.inbox.list_texts() == []


async def test_blocked_state_holds_wakes_until_lease_expires(environment, claude_session):
    await claude_session.report_hook("PermissionRequest")
    await environment.send_mail()
    await environment.advance_clock(540)
    assert (await environment.get_status("@bob")).state == "blocked"
    assert claude_session.inbox.list_texts() == []
    await environment.advance_clock(60)
    assert len(claude_session.inbox.list_texts()) == 1


async def test_published_state_holds_wakes_after_lease_expires(environment, claude_session):
    await claude_session.report_hook("UserPromptSubmit", prompt="One very long tool call")
    claude_session.write_claude_status("busy")
    await environment.send_mail()
    await environment.advance_clock(3600)
    assert claude_session.inbox.list_texts() == []
    await claude_session.report_hook("Stop")
    claude_session.write_claude_status("idle")
    await environment.advance_clock(transport.SHORT_HOLD_SECONDS)
    assert len(claude_session.inbox.list_texts()) == 1


async def test_accepted_wake_stays_pending_during_another_turn(environment, claude_session):
    await environment.send_mail()
    await claude_session.report_hook("UserPromptSubmit", prompt="Typed at the same moment")
    claude_session.write_claude_status("busy")
    await environment.poll_agents(monitor.TURN_START_POLL_COUNT + 1)
    await claude_session.report_hook("Stop")
    await environment.run_until_idle()
    assert await environment.list_digest_states() == ["accepted"]
    (text,) = claude_session.inbox.list_texts()
    await claude_session.run_turn(text)
    assert await environment.list_digest_states() == ["completed"]


async def test_next_method_is_tried_if_no_turn_starts(environment, claude_session):
    waiter = await claude_session.start_waiter(REWAKE)
    await environment.send_mail()
    text = await waiter
    second_waiter = await claude_session.start_waiter(REWAKE)
    await environment.poll_agents(monitor.TURN_START_POLL_COUNT - 1)
    await environment.run_until_idle()
    assert claude_session.inbox.list_texts() == []
    await environment.poll_agents()
    await environment.run_until_idle()
    (second_text,) = claude_session.inbox.list_texts()
    assert second_text.endswith(text[text.rindex("(wake ") :]) and not second_waiter.done()


async def test_next_method_is_tried_if_waiter_exits_before_accepting(environment, claude_session):
    process = environment.start_process()
    waiter = waiters.Waiter(environment.team.stores, REWAKE)
    waiter._process = process.id
    await environment.team.stores.ledger.run_write(waiter.register_process, "@bob")
    sending = environment.start_task(environment.send_mail())
    while not await environment.run_sql(
        "SELECT 1 FROM digests WHERE handover IS NOT NULL", store="ledger"
    ):
        await asyncio.sleep(0.01)
    process.kill()
    await sending
    assert len(claude_session.inbox.list_texts()) == 1


async def test_closed_inbox_socket_holds_the_wake(environment, claude_session):
    claude_session.inbox.close()
    await environment.send_mail()
    (route,) = (await environment.get_status("@bob")).routes
    assert (route.waiting, route.reason) == (1, "nothing listens on its inbox socket")


async def test_alert_is_raised_once_if_no_method_starts_a_turn(environment, claude_session):
    await environment.send_mail()
    await environment.poll_agents(monitor.TURN_START_POLL_COUNT)
    for _ in range(3):
        await environment.advance_clock(600)
    alerts = await environment.run_sql("SELECT kind, is_notified FROM alerts", store="ledger")
    assert alerts == [("unseen", 1)]
    assert len(claude_session.inbox.list_texts()) == 1
    assert (await environment.get_status("@bob")).unread == 1


@pytest.mark.parametrize("expected_state", ["accepted", "processing"])
async def test_restarted_daemon_does_not_repeat_an_accepted_handover(
    environment, claude_session, expected_state
):
    waiter = await claude_session.start_waiter(REWAKE)
    await environment.alice.send("@bob", "Hello")
    await environment.daemon.log_source.run_step()
    await environment.daemon.dispatcher.run_step()
    text = await waiter
    if expected_state == "processing":
        await claude_session.report_hook("UserPromptSubmit", prompt=text)
    await environment.restart_daemon()  # before it has saved the attempt's outcome
    await environment.advance_clock(60)
    assert await environment.list_digest_states() == [expected_state]
    await claude_session.run_turn(text)
    await environment.advance_clock(60)
    assert await environment.list_digest_states() == ["completed"]
    assert claude_session.inbox.list_texts() == []


async def test_waiter_returns_when_replaced(environment, claude_session):
    first_waiter = await claude_session.start_waiter(REWAKE)
    second_waiter = await claude_session.start_waiter(REWAKE)
    await environment.send_mail()
    assert await first_waiter is None and "Hello" in await second_waiter


async def test_waiter_returns_when_its_session_exits(environment, claude_session):
    waiter = await claude_session.start_waiter(REWAKE)
    claude_session.process.kill()
    await environment.send_mail()
    assert await waiter is None


async def test_wake_is_held_while_agent_is_gone(environment, claude_session):
    claude_session.process.kill()
    await environment.send_mail()
    assert (await environment.get_status("@bob")).state == "gone"
    destination = Destination("harness", "claude", {})
    assert "no Claude Code session" in await environment.transport.check_route("@bob", destination)
    restarted = await environment.start_session("claude", has_inbox=True)
    await environment.run_until_idle()
    assert len(restarted.inbox.list_texts()) == 1
    assert await environment.transport.check_route("@bob", destination) is None


async def test_channel_takes_precedence_over_inbox_socket(environment, claude_session):
    waiter, texts = waiters.Waiter(environment.team.stores, CHANNEL), asyncio.Queue()
    waiter._parent = claude_session.process.id
    environment.start_task(waiter.forward_wakes(texts.put))
    await environment.wait_for_waiter("@bob", CHANNEL)
    for subject in ("First", "Second"):
        await environment.send_mail(subject)
        text = await texts.get()
        assert subject in text
        await claude_session.run_turn(text)
    assert await environment.list_digest_states() == ["completed", "completed"]
    assert claude_session.inbox.list_texts() == []


async def test_idle_gemini_outside_tmux_holds_the_wake(environment):
    await environment.connect_agents("gemini", "@bob")
    await environment.start_session("gemini")
    await environment.send_mail()
    assert "start it in tmux" in (await environment.get_status("@bob")).routes[0].reason


async def test_subagent_hook_is_not_the_last_hook_of_its_parent(environment, claude_session):
    last_hook_at = (await environment.get_session("@bob")).last_hook_at
    await claude_session.report_hook("PostToolUse", agent_id="subagent")
    assert (await environment.get_session("@bob")).last_hook_at == last_hook_at > 0


@pytest.mark.parametrize(("for_model", "exit_status"), [(True, 0), (True, 1), (False, 0)])
async def test_command_gets_bodies_only_for_a_model(environment, tmp_path, for_model, exit_status):
    await environment.team.add_agents("@bob")
    command = ["sh", "-c", f'cat > "$0"; exit {exit_status}', str(tmp_path / "prompt")]
    await environment.team.subscribe("@bob", command=command, text=True, for_model=for_model)
    sent = await environment.send_mail(body="secret")
    assert ("secret" in (tmp_path / "prompt").read_text()) == for_model
    is_read = bool((await environment.bob.get(sent.message_id)).read_at)
    assert is_read == (for_model and exit_status == 0)
