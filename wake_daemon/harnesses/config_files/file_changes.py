"""Reads the user's files, and applies a list of changes with rollback on failure."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from wake_daemon.core.errors import Refused
from wake_daemon.system.disks import sync_descriptor


class Change(Struct):
    """`before` and `after` are None where the file does not exist."""

    path: Path
    before: bytes | None
    after: bytes | None
    summary: list[str] = []  # the lines that the report shows
    created_directories: list[str] = []  # removed with the file, if they are empty

    @property
    def kind(self) -> str:
        if self.before is None:
            return "create"
        return "delete" if self.after is None else "edit"


def resolve_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise for a symlink loop; `read_file` reports it."""
    return Path(os.path.realpath(path))


def read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None


def list_missing_directories(path: Path) -> list[str]:
    """Return the parents of `path` that do not exist, innermost first."""
    missing = []
    for parent in resolve_path(path).parents:
        if parent.is_dir():
            break
        if parent.exists():
            raise Refused(
                f"{parent} is a file, but {path.name} needs a directory there;"
                " rename or delete that file; nothing was changed"
            )
        missing.append(str(parent))
    return missing


@contextmanager
def apply_changes(changes: Sequence[Change]) -> Iterator[None]:
    """Apply `changes`, and revert them if one fails or the `with` block raises."""
    with ExitStack() as rollback:
        for change in changes:
            target = resolve_path(change.path)  # a symlink stays a symlink
            current = read_file(target)
            if current == change.after:  # written by a concurrent `connect`
                continue
            if current != change.before:
                raise Refused(f"another process modified {change.path}; run the command again")
            rollback.callback(_remove_directories, list_missing_directories(target))
            rollback.callback(_set_content, target, change.before)
            _set_content(target, change.after)
        yield
        rollback.pop_all()
    for change in changes:  # a file that remains keeps its directories, which are not empty
        _remove_directories(change.created_directories)


def _remove_directories(directories: Sequence[str]) -> None:
    for directory in directories:
        with suppress(OSError):  # not empty
            os.rmdir(directory)


def _set_content(path: Path, content: bytes | None) -> None:
    if read_file(path) == content:
        return
    try:
        if content is None:
            path.unlink()
        elif not path.exists():
            _create_file(path, content)
        elif not os.access(path, os.W_OK):  # a rename would ignore the file's mode
            raise PermissionError(errno.EACCES, "the file is read-only")
        elif path.stat().st_nlink > 1 or not _replace_file(path, content):
            path.write_bytes(content)
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from None


def _create_file(path: Path, content: bytes) -> None:
    created_paths = [*map(Path, reversed(list_missing_directories(path))), path]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if os.geteuid() == 0:  # the project's owner must be able to edit what root creates in it
        parent_status = created_paths[0].parent.stat()
        for created_path in created_paths:
            with suppress(OSError):
                os.chown(created_path, parent_status.st_uid, parent_status.st_gid)


def _replace_file(path: Path, content: bytes) -> bool:
    """Replace `path` atomically. Return False if its owner or a bind mount prevents that."""
    status = path.stat()
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.touch(0o600, exist_ok=False)
        shutil.copystat(path, temporary_path)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            sync_descriptor(file.fileno())
        os.chown(temporary_path, status.st_uid, status.st_gid)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EACCES, errno.EBUSY):
            return False
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
    return True
