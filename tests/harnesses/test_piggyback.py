"""Queued events join a turn that has started for another reason, and start no turn themselves."""

import asyncio
import os

import pytest
from msgspec.structs import replace

from tests.harnesses.sessions import InboxSocket
from tests.harnesses.test_turns import parametrize_databases
from wake_daemon.core.digest_state import FIRST_REPEAT_SECONDS
from wake_daemon.core.errors import Unavailable
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.engine import piggyback
from wake_daemon.harnesses.base import MAX_HOOK_OUTPUT_BYTES


async def run_hook(environment, session, event, **fields):
    """Do what `wake-daemon hook` does, in this process. Return the text that it adds."""
    report = session.build_report(event, **fields)
    agent, _ = await session.record_report(report)
    request = report.build_piggyback_request(session.harness, agent)
    return await piggyback.claim_events(environment.team.stores, request) if request else ""


@pytest.fixture
async def busy_session(claude_session):
    await claude_session.report_hook("UserPromptSubmit", prompt="Fix the tests")
    return claude_session


async def is_read(environment, sent):
    await environment.run_until_idle()
    return bool((await environment.bob.get(sent.message_id)).read_at)


async def get_answer(environment, sent):
    return (await build_trace(environment.team.stores, sent.message_id, "@bob")).answer


async def get_hook_context(environment, event, **fields):
    status, output = await environment.run_hook_command("claude", event, **fields)
    assert status == 0, output
    return output["hookSpecificOutput"]["additionalContext"] if output else ""


async def test_hook_command_adds_held_mail_to_the_first_prompt(environment):
    await environment.connect_agents("claude", "@bob")
    sent = await environment.send_mail(body="first body")
    assert await environment.list_digest_states() == ["held"]
    context = await get_hook_context(environment, "UserPromptSubmit", prompt="Hello")
    assert context.startswith("You are @bob") and "\n  | first body\n" in context
    assert "with no wake" in await get_answer(environment, sent)


@pytest.mark.slow
async def test_hook_command_adds_texts_to_prompts_and_tool_calls(environment, monkeypatch):
    inbox = InboxSocket(os.getpid())
    environment.cleanup.callback(inbox.close)
    monkeypatch.setenv("CLAUDE_CODE_MESSAGING_SOCKET", inbox.path)
    await environment.connect_agents("claude", "@bob")
    await get_hook_context(environment, "SessionStart", source="startup")
    assert await get_hook_context(environment, "UserPromptSubmit", prompt="First") == ""
    normal = await environment.send_mail(body="normal body")
    urgent = await environment.send_mail(body="urgent body", priority="high")
    context = await get_hook_context(environment, "PostToolUse")
    assert "| urgent body" in context and "normal body" not in context
    assert await get_hook_context(environment, "PostToolUse") == ""
    await get_hook_context(environment, "Stop")
    assert "| normal body" in await get_hook_context(environment, "UserPromptSubmit", prompt="Next")
    await get_hook_context(environment, "Stop")
    assert await is_read(environment, normal) and await is_read(environment, urgent)
    assert inbox.list_texts() == []

    woken = await environment.send_mail(body="woken body")
    (text,) = inbox.list_texts()
    assert "woken body" not in text
    assert "| woken body" in await get_hook_context(environment, "UserPromptSubmit", prompt=text)
    await get_hook_context(environment, "Stop")
    assert await is_read(environment, woken)
    assert "was woken" in await get_answer(environment, woken)


@parametrize_databases
async def test_mail_on_a_prompt_is_read_when_the_turn_completes(environment, claude_session):
    sent = await environment.send_mail(body="text", priority="low")
    assert "| text" in await run_hook(environment, claude_session, "UserPromptSubmit", prompt="Hi")
    await environment.restart_daemon()
    assert not await is_read(environment, sent)
    await claude_session.report_hook("Stop")
    await environment.restart_daemon()  # before the mark is applied
    assert await is_read(environment, sent)
    await environment.advance_clock(3600)
    status = await environment.team.status()
    assert (status.wakes, status.delivered, status.turns_saved, status.waiting) == (0, 1, 1, 0)
    assert claude_session.inbox.list_texts() == []
    assert "woken" not in await get_answer(environment, sent)


@parametrize_databases
async def test_mail_of_a_failed_turn_is_repeated_by_a_wake(environment, busy_session):
    sent = await environment.send_mail(body="text", priority="high")
    added_text = await run_hook(environment, busy_session, "PostToolUse")
    await busy_session.report_hook("StopFailure", error="server_error")
    await environment.advance_clock(FIRST_REPEAT_SECONDS)
    assert not await is_read(environment, sent)
    (text,) = busy_session.inbox.list_texts()
    assert text.rpartition("(wake ")[2] == added_text.rpartition("(wake ")[2]
    assert "| text" in await run_hook(environment, busy_session, "UserPromptSubmit", prompt=text)
    await busy_session.report_hook("Stop")
    assert await is_read(environment, sent)
    assert "was woken" in await get_answer(environment, sent)


async def test_urgent_mail_joins_the_turn_of_a_wake(environment, claude_session):
    first = await environment.send_mail(body="first")
    (text,) = claude_session.inbox.list_texts()
    await run_hook(environment, claude_session, "UserPromptSubmit", prompt=text)
    urgent = await environment.send_mail(body="urgent", priority="high")
    added_text = await run_hook(environment, claude_session, "PostToolUse")
    assert "| urgent" in added_text and "first" not in added_text
    await claude_session.report_hook("Stop")
    assert await is_read(environment, first) and await is_read(environment, urgent)
    assert "was woken" in await get_answer(environment, first)
    assert "with no wake" in await get_answer(environment, urgent)
    status = await environment.team.status()
    assert (status.wakes, status.delivered, status.turns_saved) == (1, 2, 1)


async def test_wake_whose_prompt_hook_added_no_text_marks_nothing(environment, claude_session):
    sent = await environment.send_mail(body="text")
    await claude_session.run_turn(claude_session.inbox.list_texts()[0])
    assert not await is_read(environment, sent)


async def test_second_prompt_may_follow_an_interrupt_so_nothing_is_marked(
    environment, claude_session
):
    sent = await environment.send_mail(priority="low")
    assert await run_hook(environment, claude_session, "UserPromptSubmit", prompt="Hi")
    await claude_session.run_turn("Never mind")
    assert not await is_read(environment, sent)


async def test_text_that_exceeds_a_hook_waits_for_its_wake(environment, claude_session):
    await environment.send_mail(body="x" * MAX_HOOK_OUTPUT_BYTES, priority="low")
    stale = await environment.send_mail(priority="low")
    await environment.bob.mark_read(stale.message_id)
    assert await run_hook(environment, claude_session, "UserPromptSubmit", prompt="Hi") == ""
    status = await environment.team.status()
    assert (status.waiting, status.dropped) == (1, 1)


async def test_tool_call_gets_the_end_of_an_assigned_task(environment, busy_session):
    task = await environment.send_mail("Job", task=True, priority="high")
    assert await run_hook(environment, busy_session, "PostToolUse", agent_id="subagent") == ""
    assert await run_hook(environment, busy_session, "PostToolUse")
    await environment.alice.move(task.message_id, "Canceled", note="Not needed")
    await environment.run_until_idle()
    expected = "Canceled by @alice: stop working on it\n  | Not"
    assert expected in await run_hook(environment, busy_session, "PostToolUse")


async def test_budget_and_pause_hold_piggybacking(environment, busy_session):
    stores = environment.team.stores
    stores.settings = replace(stores.settings, agent_budget=1)
    for is_expected in (True, False):
        await environment.send_mail(priority="high")
        assert bool(await run_hook(environment, busy_session, "PostToolUse")) == is_expected
    await environment.team.pause("@bob")
    assert await run_hook(environment, busy_session, "UserPromptSubmit", prompt="Hi") == ""


@parametrize_databases
@pytest.mark.parametrize("rival", ["daemon", "hook"])
async def test_race_for_an_event_has_one_winner(environment, claude_session, monkeypatch, rival):
    await environment.send_mail(priority="low")
    stores, texts = environment.team.stores, []
    report = claude_session.build_report("UserPromptSubmit", prompt="Hi")
    request = report.build_piggyback_request(claude_session.harness, "@bob")
    run_write = stores.ledger.run_write

    async def run_write_after_rival(*args):
        monkeypatch.setattr(stores.ledger, "run_write", run_write)
        if rival == "daemon":
            await environment.advance_clock(stores.settings.low_wait)
        else:
            claims = [piggyback.claim_events(stores, request) for _ in range(3)]
            texts.extend(filter(None, await asyncio.gather(*claims)))
        return await run_write(*args)

    monkeypatch.setattr(stores.ledger, "run_write", run_write_after_rival)
    assert await piggyback.claim_events(stores, request) == ""
    assert len(texts + claude_session.inbox.list_texts()) == 1


@pytest.mark.parametrize("is_committed", [False, True])
async def test_text_is_returned_if_its_claim_may_be_stored(
    environment, busy_session, monkeypatch, is_committed
):
    await environment.send_mail(priority="high")
    stores = environment.team.stores
    report = busy_session.build_report("PostToolUse")
    run_write = stores.ledger.run_write

    async def run_failing_write(*args):
        if is_committed:
            await run_write(*args)
        raise Unavailable("the connection was lost")

    monkeypatch.setattr(stores.ledger, "run_write", run_failing_write)
    request = report.build_piggyback_request(busy_session.harness, "@bob")
    assert bool(await piggyback.claim_events(stores, request)) == is_committed
