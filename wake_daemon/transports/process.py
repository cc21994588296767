"""Runs a program to completion, without a shell and with a timeout."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from msgspec.structs import replace

from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.core.prompt import quote_text
from wake_daemon.system.processes import signal_group
from wake_daemon.transports import create_outcome, output

MIN_TURN_SECONDS = 3.0  # a process that fails sooner cannot have run a turn
SPAWN_DESCRIPTOR_COUNT = 16
# The variables of the daemon's own session, which a new shell would not have.
# Exact names, since the same prefixes hold the user's configuration and credentials.
_HARNESS_SESSION_VARIABLES = {
    "CLAUDECODE",
    "CLAUDE_CODE_CHILD_SESSION",
    "CLAUDE_CODE_ENTRYPOINT",
    "CLAUDE_CODE_EXECPATH",
    "CLAUDE_CODE_HOST_SESSION_ID",
    "CLAUDE_CODE_MESSAGING_SOCKET",
    "CLAUDE_CODE_MESSAGING_TOKEN",
    "CLAUDE_CODE_SESSION_ACCESS_TOKEN",
    "CLAUDE_CODE_SESSION_ATTENDED",
    "CLAUDE_CODE_SESSION_ID",
    "CLAUDE_CODE_SSE_PORT",
    "CLAUDE_JOB_DIR",
    "CLAUDE_PID",
    "CLAUDE_PROJECT_DIR",
    "CODEX_SANDBOX",
    "CODEX_SANDBOX_NETWORK_DISABLED",
    "CODEX_THREAD_ID",
    "GEMINI_CLI",
    "GEMINI_PROJECT_DIR",
    "GEMINI_SESSION_ID",
    "OPENCODE",
    "OPENCODE_PID",
}
_TERMINAL_VARIABLES = {
    *("TMUX", "TMUX_PANE", "STY", "WINDOW", "ZELLIJ", "ZELLIJ_PANE_ID", "ZELLIJ_SESSION_NAME"),
    *("ITERM_SESSION_ID", "KITTY_WINDOW_ID", "TERM_SESSION_ID", "WEZTERM_PANE", "WINDOWID"),
    *("COLUMNS", "LINES"),
}
_REMOVED_VARIABLES = _HARNESS_SESSION_VARIABLES | _TERMINAL_VARIABLES | {"OLDPWD", "_"}


def build_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _REMOVED_VARIABLES}


async def run_process(
    argv: Sequence[str],
    stdin: bytes,
    timeout: float,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    preexec_fn: Callable[[], None] | None = None,
) -> Outcome:
    """Return SENT for exit status 0, RETRY if no turn can have run, and otherwise UNKNOWN."""
    environment = build_environment()
    if cwd:
        environment["PWD"] = cwd
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    async with AsyncExitStack() as stack:
        try:
            _require_free_descriptors()
            stdout, stderr = await stack.enter_async_context(output.capture_output())
            process = await start_process(
                argv,
                stdin,
                stdout=stdout.writer,
                stderr=stderr.writer,
                cwd=cwd,
                env={**environment, **(env or {})},
                start_new_session=True,
                preexec_fn=preexec_fn,
            )
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            return Outcome(
                OutcomeKind.RETRY, describe_start_error(argv[0], error), label="cannot start"
            )
        try:
            status = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            return create_outcome(OutcomeKind.UNKNOWN, f"killed after {timeout:g} s")
        finally:
            if process.returncode is None:  # timed out or cancelled
                signal_group(process.pid, signal.SIGKILL)
                await process.wait()
    if status < 0:
        return create_outcome(OutcomeKind.UNKNOWN, f"ended by signal {-status}")
    if status == 0:
        return create_outcome(OutcomeKind.SENT, "exit status 0")
    last_line = stderr.get_last_line() or stdout.get_last_line()
    is_retryable = status == os.EX_TEMPFAIL or loop.time() - started_at < MIN_TURN_SECONDS
    outcome = create_outcome(
        OutcomeKind.RETRY if is_retryable else OutcomeKind.UNKNOWN,
        f"exit status {status}",
        quote_text(last_line, 200) if last_line else "",
    )
    return replace(outcome, is_failed_turn=not is_retryable)


def _require_free_descriptors() -> None:
    """Raise OSError unless `SPAWN_DESCRIPTOR_COUNT` descriptors are free. Call before a spawn.

    A spawn that runs out part-way leaks descriptors in uvloop, which makes the shortage last.
    """
    with ExitStack() as stack:
        for _ in range(SPAWN_DESCRIPTOR_COUNT):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))


async def start_process(
    argv: Sequence[str], stdin: bytes, **options: Any
) -> asyncio.subprocess.Process:
    """Start `argv` with `stdin` in a file. Unlike a pipe, that does not require it to read."""
    _require_free_descriptors()
    with tempfile.TemporaryFile() as file:
        file.write(stdin)
        file.seek(0)
        return await asyncio.create_subprocess_exec(*argv, stdin=file, **options)


def describe_start_error(program: str, error: BaseException) -> str:
    error = error.__cause__ or error  # uvloop chains the error of a `preexec_fn`
    cause = getattr(error, "strerror", None) or error
    return f"cannot start the program: {quote_text(program, 200)} ({cause})"
