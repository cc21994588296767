"""Excludes the files that `connect` creates from `git status`, through `info/exclude`."""

import codecs
import json
import os
import re
import subprocess
from pathlib import Path

from msgspec import Struct

from wake_daemon.harnesses.config_files.file_changes import resolve_path


class ExcludeRule(Struct):
    exclude_path: Path
    lines: bytes

    def add_lines(self, content: bytes) -> bytes:
        """Prepend the rule: the user's later patterns override it, and no newline is needed."""
        if self.lines in content:
            return content
        bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        return bom + self.lines + content.removeprefix(bom)


def build_rule(path: Path) -> ExcludeRule | None:
    """Return the rule for the resolved `path`, or None outside a git work tree."""
    root = _run_git(path, "rev-parse", "--show-toplevel")
    exclude_name = root and _run_git(path, "rev-parse", "--git-path", "info/exclude")
    if not root or not exclude_name or not path.is_relative_to(root):
        return None
    pattern = re.sub(r"[\\*?\[ ]", r"\\\g<0>", str(path.relative_to(root))).replace("\n", "?")
    # Work trees share one exclude file, so the comment names the file that the rule is for.
    lines = f"# wake-daemon connect: {json.dumps(str(path))}\n/{pattern}\n"
    return ExcludeRule(resolve_path(_find_existing_parent(path) / exclude_name), os.fsencode(lines))


def is_ignored(path: Path) -> bool:
    """Return False for a tracked file, even if a pattern matches it."""
    return _run_git(path, "check-ignore", str(path)) is not None


def is_tracked(path: Path) -> bool:
    return bool(_run_git(path, "ls-files", f":(literal){path}"))


def map_to_main_checkout(directory: Path) -> Path:
    """Return the counterpart of `directory` in the main checkout, if it is in a linked worktree."""
    output = _run_git(
        directory / "_", "rev-parse", "--path-format=absolute", "--git-common-dir", "--show-prefix"
    )
    git_directory, _, prefix = (output or "").partition("\n")
    if Path(git_directory).name != ".git":  # outside git, or a bare repository
        return directory
    return Path(git_directory).parent / prefix


def is_writable(path: Path) -> bool:
    return os.access(path if path.exists() else _find_existing_parent(path), os.W_OK)


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.is_dir())


def _run_git(path: Path, *arguments: str) -> str | None:
    """Run git in the directory of `path`. Return its output, or None if it is absent or fails."""
    try:
        result = subprocess.run(
            ["git", *arguments], cwd=_find_existing_parent(path), capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(result.stdout).removesuffix("\n")
