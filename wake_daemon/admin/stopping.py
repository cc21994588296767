"""Stops the daemon of a state directory, unless a service manager would start it again."""

import asyncio
import os
import re
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.store.ledger import cluster
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks, processes

EXIT_TIMEOUT_SECONDS = 30.0
EXIT_POLL_SECONDS = 0.02
CONTAINER_COMMAND = "`docker compose stop` or `docker stop CONTAINER`"


class ProcessContext(NamedTuple):
    """The facts about a process that show what started it."""

    pid: int
    parent_pid: int
    environment: Mapping[str, str]  # as at its start
    control_group: str = ""
    has_terminal: bool = False
    is_run_by_init: bool = False  # its parent's command line ends with its own arguments


class ServiceManager(NamedTuple):
    name: str
    stop_command: str


def detect_service_manager(context: ProcessContext) -> ServiceManager | None:
    """Return what would restart the process. Its variables may be inherited through a shell."""
    environment = context.environment
    if context.pid == 1 or (context.parent_pid == 1 and context.is_run_by_init):
        return ServiceManager("a container runtime", CONTAINER_COMMAND)
    label = environment.get("XPC_SERVICE_NAME", "0")
    if context.parent_pid == 1 and label != "0" and not label.startswith("application."):
        target = shlex.quote(f"gui/{os.getuid()}/{label}")
        return ServiceManager("launchd", f"`launchctl bootout {target}`")
    is_main_process = (
        "INVOCATION_ID" in environment
        and environment.get("SYSTEMD_EXEC_PID", str(context.pid)) == str(context.pid)
        and not context.has_terminal
    )
    if not is_main_process and "NOTIFY_SOCKET" not in environment:
        return None
    units = re.findall(r"/([^/\n]+)\.service$", context.control_group, re.MULTILINE)
    is_system_unit = units and "/user@" not in context.control_group
    program = "sudo systemctl" if is_system_unit else "systemctl --user"
    unit = shlex.quote(units[-1] if units else "wake-daemon")
    return ServiceManager("systemd", f"`{program} stop {unit}`")


async def stop_daemon(stores: Stores) -> int | None:
    """Send SIGTERM and wait for the exit. Return the pid, or None if no daemon was running."""
    if (pid := await _find_daemon_pid(stores)) is None:
        return None
    try:
        process = _get_lock_holder(pid, stores.settings.state_dir)
        if manager := detect_service_manager(_inspect_process(process)):
            raise Refused(
                f"the daemon (pid {pid}) runs under {manager.name}, which may start it again;"
                f" stop it with {manager.stop_command}"
            )
        process_id = processes.identify_process(pid)
        process.terminate()
        process.resume()  # a suspended process handles no signal
    except psutil.NoSuchProcess:
        return pid
    except psutil.AccessDenied:
        raise Refused(
            f"the daemon (pid {pid}) belongs to another user or a container; stop it as that user,"
            f" with `sudo systemctl stop wake-daemon`, or with {CONTAINER_COMMAND}"
        ) from None
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while processes.is_alive(process_id):
        if time.monotonic() > deadline:
            raise Refused(
                f"the daemon (pid {pid}) has not exited {EXIT_TIMEOUT_SECONDS:g} s after SIGTERM;"
                f" `kill -9 {pid}` ends it, and loses no wake"
            )
        await asyncio.sleep(EXIT_POLL_SECONDS)
    return pid


async def _find_daemon_pid(stores: Stores) -> int | None:
    """Refuse unless the state directory's daemon is that of the graph in the settings."""
    state_dir = stores.settings.state_dir
    pid = locks.get_daemon_pid(state_dir)
    if not stores.settings.is_clustered:
        await stores.verify_binding()
        return pid
    with suppress(Unavailable):  # a daemon can be stopped while its database is down
        members = await stores.ledger.run_short_read(cluster.list_live_members)
        if pid not in [member.pid for member in members] and (members or pid):
            locations = ", ".join(f"pid {each.pid} on {each.host}" for each in members)
            raise Refused(
                f"no daemon of this database uses the state directory {state_dir}; run `stop` with"
                f" the daemon's own settings, on its host (running: {locations or 'none'})"
            )
    return pid


def _get_lock_holder(pid: int, state_dir: str) -> psutil.Process:
    """Return the process `pid` if it has the lock file open: the pid may be a container's."""
    lock_path = os.path.realpath(locks.get_state_lock_path(state_dir))
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if any(file.path == lock_path for file in process.open_files()):
            return process
    if locks.get_daemon_pid(state_dir) is None:
        raise psutil.NoSuchProcess(pid)
    raise Refused(f"the daemon runs in a container; stop it with {CONTAINER_COMMAND}")


def _inspect_process(process: psutil.Process) -> ProcessContext:
    control_group, is_run_by_init = "", False
    with suppress(OSError):
        control_group = Path(f"/proc/{process.pid}/cgroup").read_text()
    with suppress(psutil.Error):
        arguments = process.cmdline()[2:]  # after the interpreter and the script
        is_run_by_init = psutil.Process(process.ppid()).cmdline()[-len(arguments) :] == arguments
    return ProcessContext(
        pid=process.pid,
        parent_pid=process.ppid(),
        environment=process.environ(),
        control_group=control_group,
        has_terminal=process.terminal() is not None,
        is_run_by_init=is_run_by_init,
    )
