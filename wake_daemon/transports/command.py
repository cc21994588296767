"""Runs a registered command with the digest on its standard input.

A pid file records the running command, so that the daemon after a crash starts no second one.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from wake_daemon.config.settings import Settings
from wake_daemon.core import digest_body, model_prompt
from wake_daemon.core.delivery import Destination, Outcome, OutcomeKind, Wake
from wake_daemon.core.digest_inputs import TurnStarted
from wake_daemon.core.errors import WakeError
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.store.ledger import commands, delivery_state
from wake_daemon.system import processes
from wake_daemon.transports import Transport, create_outcome, process

UNREGISTERED_REASON = "that command is not registered here; subscribe again"


class ProcessRecord(msgspec.Struct):
    process: processes.ProcessId  # its pid is also the id of its process group
    started_at: float  # `time.monotonic()`, which all processes share


class CommandTransport(Transport):
    async def send_wake(self, wake: Wake) -> Outcome:
        command = await self._stores.ledger.run_short_read(
            commands.find_command, wake.destination.address
        )
        if not command:
            return Outcome(OutcomeKind.HELD, UNREGISTERED_REASON, 10)
        settings = self._stores.settings
        stdin = (
            model_prompt.render_wake(wake).text.encode()
            if wake.destination.options.get("text")
            else digest_body.encode_digest(wake)
        )
        # A `wake-daemon` call in the command then acts as the agent, with the daemon's settings.
        env = _export_settings(settings) | {"WAKE_EVENT_ID": wake.id, "WAKE_DAEMON_AS": wake.agent}
        pid_path = Path(settings.state_dir, "commands", f"{wake.route}.pid")
        with ExitStack() as stack:
            try:
                if orphan := find_running_process(pid_path):
                    return _hold_for_orphan(orphan, settings.command_timeout)
                recorder = stack.enter_context(create_recorder(pid_path))
            except OSError as error:
                return Outcome(OutcomeKind.RETRY, f"cannot open the pid file: {error}")
            stack.callback(asyncio.create_task(self._report_turn_start(wake)).cancel)
            return await process.run_process(
                command.argv,
                stdin + b"\n",
                settings.command_timeout,
                command.cwd,
                env,
                preexec_fn=recorder,
            )

    async def _report_turn_start(self, wake: Wake) -> None:
        await asyncio.sleep(process.MIN_TURN_SECONDS)
        started = TurnStarted(Reason(ReasonCode.COMMAND_RUNNING))
        now = self._stores.clock.get_time()
        with suppress(WakeError):  # the outcome records the start too
            await self._stores.ledger.run_write(delivery_state.report_digest, wake, started, now)

    async def check_route(self, agent: str, destination: Destination) -> str | None:
        command = await self._stores.ledger.run_short_read(
            commands.find_command, destination.address
        )
        if not command:
            return UNREGISTERED_REASON
        for path in (command.argv[0], command.cwd):
            if not os.access(path, os.X_OK):
                return f"{path} is missing or not executable; restore it, or subscribe again"
        return None


def _export_settings(settings: Settings) -> dict[str, str]:
    """Return the variables from which another `wake-daemon` process loads `settings`."""
    # No settings file: it may be another team's, or edited since the daemon loaded it.
    return {"WAKE_DAEMON_CONFIG": os.devnull} | {
        f"WAKE_DAEMON_{name.upper()}": _format_setting(value)
        for name, value in msgspec.structs.asdict(settings).items()
    }


def _format_setting(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        # A comma separates items, so one inside a URL is percent-encoded.
        return ",".join(item.replace(",", "%2C") for item in value)
    return str(value)


def _hold_for_orphan(orphan: ProcessRecord, timeout: float) -> Outcome:
    """Wait for the command of a daemon that crashed, and kill it `timeout` after its start."""
    if time.monotonic() - orphan.started_at > timeout:
        processes.signal_group(orphan.process.pid, signal.SIGKILL)
    return create_outcome(
        OutcomeKind.HELD,
        "the command from before the restart is still running",
        f"pid {orphan.process.pid}",
    )


def find_running_process(path: Path) -> ProcessRecord | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        record = msgspec.json.decode(path.read_bytes(), type=ProcessRecord)
        if processes.is_alive(record.process):
            return record
    return None


@contextmanager
def create_recorder(path: Path) -> Iterator[Callable[[], None]]:
    """Yield a `preexec_fn` that records the child in `path`, and remove the file afterwards.

    The child writes the record, since the daemon can be killed just after the fork.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)

    def record_current_process() -> None:
        if process := processes.identify_process(os.getpid()):
            os.write(fd, msgspec.json.encode(ProcessRecord(process, time.monotonic())))

    try:
        yield record_current_process
    finally:
        os.close(fd)
        with suppress(OSError):  # the record of a process that has exited is harmless
            path.unlink()
