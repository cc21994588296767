"""`wake-daemon hook HARNESS [--wait] [--db ...]`, which a harness runs on every turn.

It does not import click. After any error it exits promptly with status 0, because a harness acts
on status 2. A report that the ledger does not accept in time is passed to a detached process,
`hook HARNESS --deferred`, which retries it.
"""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from wake_daemon.config import loader
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import PiggybackRequest
from wake_daemon.core.errors import Refused, Unavailable, WakeError, parse_choice
from wake_daemon.core.json_models import Json, decode_json, encode_json
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.harnesses import base, briefing, claude, hooks, identity, registry, waiters
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger.piggyback import find_candidates
from wake_daemon.store.stores import Stores
from wake_daemon.system import processes

WRITE_TIMEOUT_SECONDS = 5.0  # plus waiters.TURN_END_TIMEOUT_SECONDS, this fits in a 15 s hook
STARTUP_SECONDS = 2.0  # the part of the harness's timeout that is reserved for starting Python
RETRY_TIMEOUT_SECONDS = 600.0
_SETTING_FLAGS = {"--db": "db", "--state-dir": "state_dir", "--config": "config"}


def main() -> None:
    with asyncio.Runner() as runner:
        try:
            _exit_process(0, encode_json(runner.run(_run_hook(*sys.argv[2:]))), "")
        except Exception as error:
            cause = "the ledger is locked or slow" if isinstance(error, TimeoutError) else error
            _exit_process(0, "{}", f"wake-daemon hook: {sanitize_line(cause, 500)}\n")


def _exit_process(status: int, stdout: str, stderr: str) -> NoReturn:
    """Skip all cleanup: closing the stores would wait for a write that has timed out."""
    try:
        os.write(1, stdout.encode())
        os.write(2, stderr.encode())
    finally:
        os._exit(status)


async def _run_hook(harness_name: str = "", *flags: str) -> Json:
    if not harness_name or harness_name.startswith("-") or sys.stdin.isatty():
        raise Refused("a harness runs this, once `wake-daemon connect` has set it up")
    choices = {name: each for name, each in registry.HARNESSES.items() if each.hook_signals}
    harness = choices[parse_choice("harness", harness_name, choices)]
    settings = {
        _SETTING_FLAGS[flag]: value for flag, value in pairwise(flags) if flag in _SETTING_FLAGS
    }
    stores = Stores(loader.load_settings(**settings))
    text = sys.stdin.buffer.read().decode(errors="replace")
    if "--deferred" in flags:
        report = msgspec.json.decode(text, type=hooks.HookReport)
        await _write_with_retry(
            stores, lambda tx: hooks.record_report(tx, stores.settings.hostname, harness, report)
        )
        return {}
    report = hooks.HookReport(
        decode_json(text, msgspec.json.Decoder(base.HookInput)),
        processes.identify_process(os.getppid()),
        os.environ.get(harness.inbox_variable, ""),
        stores.clock.get_time(),
    )
    if "--wait" in flags:
        return await _wait_for_rewake(stores, report.get_session_info(harness))
    return await _record_report(stores, harness, report)


async def _record_report(stores: Stores, harness: base.Harness, report: hooks.HookReport) -> Json:
    continues_turn = harness.continues_turn(report.hook, report.process)
    if processes.get_variable(report.process, "TMUX_PANE"):
        continues_turn = False  # the harness would show it as an error, and typing works too
    waiter = waiters.Waiter(stores, waiters.WaiterMethod.name)

    async def record_and_register(
        tx: Transaction,
    ) -> tuple[str | None, Json, PiggybackRequest | None]:
        report.reported_at = stores.clock.get_time()
        agent, output = await hooks.record_report(tx, stores.settings.hostname, harness, report)
        if agent and continues_turn:  # in the same commit, or the daemon could act first
            await waiter.register_process(tx, agent)
        request = report.build_piggyback_request(harness, agent) if agent else None
        if request and await find_candidates(tx, stores.settings, request, report.reported_at):
            return agent, output, request
        return agent, output, None

    available_seconds = base.get_hook_timeout(report.hook.hook_event_name) - STARTUP_SECONDS
    deadline = asyncio.get_running_loop().time() + available_seconds
    try:
        async with asyncio.timeout(min(WRITE_TIMEOUT_SECONDS, available_seconds)):
            agent, output, request = await stores.ledger.run_write(record_and_register)
    except (TimeoutError, Unavailable):
        # A tool's report is frequent, and the next hook supersedes it.
        if harness.hook_signals.get(report.hook.hook_event_name) is not AgentSignal.TOOL_FINISHED:
            report.is_deferred = True
            report.hook.prompt = _shorten_text(report.hook.prompt)
            report.hook.last_assistant_message = _shorten_text(report.hook.last_assistant_message)
            argv = [sys.executable, "-P", "-m", "wake_daemon", *sys.argv[1:], "--deferred"]
            processes.start_detached(argv, msgspec.json.encode(report))
        raise
    with suppress(WakeError, TimeoutError):
        await _add_context(stores, report.hook.hook_event_name, agent, output, request, deadline)
    if agent and continues_turn:
        async with asyncio.timeout_at(deadline):
            if wake_text := await waiter.wait_at_turn_end(agent):
                return {"decision": "block", "reason": wake_text}
    return output


async def _add_context(
    stores: Stores,
    event: str,
    agent: str | None,
    output: Json,
    request: PiggybackRequest | None,
    deadline: float,
) -> None:
    """Add to `output` a new session's list of work, and the events that can join the turn."""
    context = output.get("hookSpecificOutput", {}).get("additionalContext", "")
    if agent and context:
        async with asyncio.timeout_at(deadline):
            context += await stores.graph.run_read(briefing.describe_waiting_work, agent)
        output["hookSpecificOutput"]["additionalContext"] = context
    if request:
        from wake_daemon.engine.piggyback import claim_events  # slow to import

        request = replace(request, max_bytes=request.max_bytes - len(context.encode()))
        if text := await claim_events(stores, request, deadline):
            context = f"{context}\n{text}".lstrip()
            output["hookSpecificOutput"] = {"hookEventName": event, "additionalContext": context}


def _shorten_text(text: str | None) -> str | None:
    """A report must fit a pipe. A prompt's start can name the session, and its end a wake."""
    return f"{text[:500]} {text[500:][-1500:]}" if text else text


async def _write_with_retry(
    stores: Stores, operation: Callable[[Transaction], Awaitable[object]]
) -> object:
    async with asyncio.timeout(RETRY_TIMEOUT_SECONDS):
        while True:
            with suppress(Unavailable):
                return await stores.ledger.run_write(operation)
            await asyncio.sleep(1)


async def _wait_for_rewake(stores: Stores, info: identity.SessionInfo) -> Json:
    """Claude Code runs this in the background, and exit status 2 starts a turn."""
    waiter = waiters.Waiter(stores, claude.REWAKE)

    async def register_waiter(tx: Transaction) -> None:
        binding = await identity.bind_session(tx, stores.settings.hostname, info)
        if not isinstance(binding, str):
            await waiter.register_process(tx, binding.agent)

    if not info.is_non_interactive:  # a non-interactive run would not exit while this hook waits
        await _write_with_retry(stores, register_waiter)
        if wake_text := await waiter.wait_for_wake():  # None at once, unless it is registered
            _exit_process(2, "", wake_text)
    return {}
