"""Identifies, inspects and starts other processes. A query of an exited process returns None."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from wake_daemon.system import macos


class ProcessId(NamedTuple):
    pid: int
    start_ticks: int  # distinguishes a later process with the same pid


def identify_process(pid: int) -> ProcessId | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if macos.is_macos():
            return ProcessId(pid, macos.get_start_id(process))
        # Linux derives `create_time` from the boot time, which moves when the clock is set.
        boot_time = psutil.boot_time()
        return ProcessId(pid, round((process.create_time() - boot_time) * 100))
    return None


def is_alive(process: ProcessId | None) -> bool:
    return process is not None and identify_process(process.pid) == process


def query_process(process: ProcessId | None, method: str, *args: object) -> Any:
    """Return the result of the `psutil.Process` method named `method`, such as `cmdline`."""
    with suppress(psutil.Error):
        if process and is_alive(process):
            return getattr(psutil.Process(process.pid), method)(*args)
    return None


def get_terminal(process: ProcessId | None) -> str:
    """Return an id of its controlling terminal, or "" if it has none."""
    # psutil lists the terminals only once, so in a daemon it misses those that are opened later.
    with suppress(OSError):
        if process and is_alive(process):
            if macos.is_macos():
                return macos.get_terminal(process)
            return str(_read_stat(process.pid).terminal or "")
    return ""


def list_foreground_groups(terminal_path: str) -> dict[int, int]:
    """Return the process group of each running foreground process of the terminal, by pid."""
    if not os.path.exists(terminal_path):
        return {}
    if macos.is_macos():
        return macos.list_foreground_groups(terminal_path)
    terminal, groups = os.stat(terminal_path).st_rdev, {}
    for pid in psutil.pids():  # not `ps`, because BusyBox's cannot select a terminal
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            stat = _read_stat(pid)
            is_foreground = stat.terminal == terminal and stat.group == stat.foreground_group
            if is_foreground and stat.state not in "TZ":
                groups[pid] = stat.group
    return groups


class _ProcessStat(NamedTuple):
    state: str
    group: int
    terminal: int  # a device number, or 0
    foreground_group: int


def _read_stat(pid: int) -> _ProcessStat:
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].decode().split()
    state, _parent, group, _session, terminal, foreground_group = fields[:6]
    return _ProcessStat(state, int(group), int(terminal), int(foreground_group))


def is_descendant(process: ProcessId | None, ancestors: Sequence[ProcessId | None]) -> bool:
    parents = (identify_process(parent.pid) for parent in query_process(process, "parents") or ())
    return any(parent and parent in ancestors for parent in parents)


def has_argument(process: ProcessId | None, *arguments: str) -> bool:
    """`--name=value` counts as both `--name` and `value`."""
    words = query_process(process, "cmdline") or ()
    parts = (
        part for word in words for part in (word.split("=") if word.startswith("--") else [word])
    )
    return not set(arguments).isdisjoint(parts)


def get_variable(process: ProcessId | None, name: str) -> str:
    return str((query_process(process, "environ") or {}).get(name, ""))


def find_processes(name_prefix: str) -> list[ProcessId]:
    return [
        process
        for candidate in psutil.process_iter(["name"])
        if (candidate.info["name"] or "").startswith(name_prefix)
        and (process := identify_process(candidate.pid))
    ]


def signal_group(pid: int, signal_number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives EPERM for zombies
        os.killpg(pid, signal_number)


def start_detached(argv: Sequence[str], stdin: bytes, descriptors: Sequence[int] = ()) -> None:
    """Start a process that inherits no pipe, so nobody waits for it. `stdin` must fit a pipe."""
    process = subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        pass_fds=descriptors,
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(stdin)
