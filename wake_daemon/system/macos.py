"""What is particular to macOS. It follows Apple's manuals, and has not been run on a Mac."""

import errno
import fcntl
import os
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

F_FULLFSYNC = 51  # from <sys/fcntl.h>; `fcntl` exports it only on macOS
LAUNCHD_LABEL = "wake-daemon"
PS_TIMEOUT_SECONDS = 5.0
_DATA_VOLUME = "/system/volumes/data/"


def is_macos() -> bool:
    return sys.platform == "darwin"


def sync_to_drive(descriptor: int) -> None:
    """Like `os.fsync`, which on macOS leaves the data in the drive's cache."""
    try:
        fcntl.fcntl(descriptor, F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
            raise
        os.fsync(descriptor)  # a network share has no such operation


def list_mounts() -> list[tuple[str, str]]:
    """Return each mount point, normalized, with its file system type."""
    import psutil

    return [
        (normalize_path(partition.mountpoint), partition.fstype)
        for partition in psutil.disk_partitions(all=True)
    ]


def normalize_path(path: str) -> str:
    """Paths ignore case, and firmlinks also show the data volume's directories under `/`."""
    path = path.casefold()
    return "/" + path.removeprefix(_DATA_VOLUME) if path.startswith(_DATA_VOLUME) else path


def get_start_id(process: "psutil.Process") -> int:
    """Return a number that every process computes alike, whenever the clock was last set.

    psutil shifts `create_time()` by the clock's steps since its import, but hashes the pid with
    the kernel's unshifted value.
    """
    return hash(process)


@lru_cache(maxsize=1024)  # `ps` blocks the event loop
def get_terminal(process_id: tuple[int, int]) -> str:
    """Return the name of the controlling terminal, or "" if there is none."""
    pid, _start_id = process_id
    name = _run_ps("-o", "tty=", "-p", str(pid)).strip()
    return "" if name.startswith("?") else name


def list_foreground_groups(terminal_path: str) -> dict[int, int]:
    """Return the process group of each running foreground process of the terminal, by pid."""
    rows = map(str.split, _run_ps("-o", "pid=,pgid=,stat=", "-t", terminal_path).splitlines())
    return {
        int(pid): int(group) for pid, group, state in rows if "+" in state and state[0] not in "TZ"
    }


def _run_ps(*arguments: str) -> str:
    import subprocess

    try:
        result = subprocess.run(
            ["/bin/ps", *arguments], capture_output=True, text=True, timeout=PS_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"ps did not exit in {PS_TIMEOUT_SECONDS:g} s") from None
    if result.returncode and result.stderr:  # with no match, it fails without a message
        raise OSError(errno.EIO, f"ps failed: {result.stderr.splitlines()[0]}")
    return result.stdout


def get_launch_agent_path() -> Path:
    return Path.home() / f"Library/LaunchAgents/{LAUNCHD_LABEL}.plist"


def get_launchd_log_path() -> Path:
    return Path.home() / f"Library/Logs/{LAUNCHD_LABEL}.log"


def get_launchd_domain() -> str:
    return f"gui/{os.getuid()}"


def build_launch_agent(argv: Sequence[str], environment: Mapping[str, str]) -> dict[str, object]:
    """Return the keys of launchd.plist(5) that correspond to the systemd user unit."""
    return {
        "Label": LAUNCHD_LABEL,
        "ProgramArguments": list(argv),
        "EnvironmentVariables": dict(environment),
        "WorkingDirectory": str(Path.home()),
        "StandardOutPath": str(get_launchd_log_path()),
        "StandardErrorPath": str(get_launchd_log_path()),
        "KeepAlive": True,
        "ThrottleInterval": 5,
        "ExitTimeOut": 20,
        "AbandonProcessGroup": True,  # an agent that a wake started must outlive a restart
        "ProcessType": "Interactive",  # any other type has its CPU and disk use throttled
        "SoftResourceLimits": {"Core": 0},  # a core dump would hold the signing keys
    }
