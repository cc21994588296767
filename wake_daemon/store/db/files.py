"""Checks of SQLite's files. Never open one here: that drops the process's locks."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from wake_daemon.core.errors import Broken, Unavailable
from wake_daemon.system import disks

# WAL mode needs shared memory and locks, which these do not share between hosts. In lower case.
NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "fuse.sshfs"),
    *("9p", "virtiofs", "fuse.virtiofs", "vboxsf", "prl_fs", "drvfs"),  # a virtual machine's host
    *("fakeowner", "fuse.grpcfuse", "fuse.osxfs"),  # a host directory under Docker Desktop
    *("smbfs", "afpfs", "webdav", "macfuse", "osxfuse", "applevirtiofs"),  # macOS
}


class DescriptorsExhausted(Unavailable):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"cannot open {path}: too many open files; if this persists, raise `ulimit -n`"
        )


def is_writable(path: str) -> bool:
    """Return whether permissions allow SQLite to write `path`. Uses no file descriptor."""
    if not os.path.isfile(path) or not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
        return False
    existing_paths = filter(os.path.exists, (path, f"{path}-wal", f"{path}-shm"))
    return all(os.access(file_path, os.R_OK | os.W_OK) for file_path in existing_paths)


def prepare_file(path: str) -> None:
    """Like `create_file`, for a store. Raise `Broken` on a network file system."""
    with _convert_os_errors(path):
        mount_type = disks.get_file_system_type(path)
    if mount_type.lower() in NETWORK_FILE_SYSTEMS:
        raise Broken(
            f"{path} is on {mount_type}, where SQLite cannot lock safely;"
            " move it to a local disk, or use PostgreSQL"
        )
    create_file(path)


def create_file(path: str) -> None:
    """Create `path` with mode 0600 if it is absent."""
    with _convert_os_errors(path), suppress(FileExistsError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


@contextmanager
def _convert_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise DescriptorsExhausted(path) from None
        raise Broken(f"cannot create {path}: {error.strerror}") from None


def get_file_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
