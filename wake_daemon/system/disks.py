"""File system types and durable writes."""

import os
import re
from pathlib import Path, PurePath

from wake_daemon.system import macos


def sync_descriptor(descriptor: int) -> None:
    """Return once the file or directory is on the disk."""
    if macos.is_macos():
        macos.sync_to_drive(descriptor)
    else:
        os.fsync(descriptor)


def get_file_system_type(path: str, mountinfo_path: Path = Path("/proc/self/mountinfo")) -> str:
    """Return the type of the innermost mount that contains `path`, or "" if it is unknown."""
    if macos.is_macos():
        path, mounts = macos.normalize_path(path), macos.list_mounts()
    else:
        mounts = _read_mountinfo(mountinfo_path)
    longest_match, innermost_type = -1, ""
    for mount_point, mount_type in mounts:
        if len(mount_point) >= longest_match and PurePath(path).is_relative_to(mount_point):
            longest_match, innermost_type = len(mount_point), mount_type
    return innermost_type


def _read_mountinfo(path: Path) -> list[tuple[str, str]]:
    mounts = []
    content = path.read_bytes() if path.exists() else b""
    for line in re.findall(rb".+", content):  # not `splitlines`: a mount point can contain "\r"
        mount, _, details = os.fsdecode(line).partition(" - ")
        mount_point = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), mount.split(" ")[4])
        mounts.append((mount_point, details.split()[0]))
    return mounts
