"""Path resolution: `~` and environment variables, and the paths of a Neo.mjs checkout."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import platformdirs
from platformdirs.api import PlatformDirsABC
from platformdirs.unix import Unix

from wake_daemon.core.errors import Refused

DATA_DIRECTORY = ".neo-ai-data"
SERVICES_DIRECTORY = "ai/services/memory-core"
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def expand_path(parameter: str, value: str | os.PathLike[str], base: Path = Path()) -> Path:
    """Return `value` as an absolute path. A relative path starts at the directory `base`."""
    text = os.fspath(value)
    if "\0" in text:
        raise Refused(f"{parameter} must be a path without a NUL character, got {text!r}")

    def get_variable(match: re.Match[str]) -> str:
        if content := os.environ.get(match[1] or match[2]):
            return content
        raise Refused(f"{parameter} is {text!r}, but {match[0]} is not set; set it or omit it")

    path = base
    for part in Path(os.path.expanduser(text)).parts:
        # An existing name is literal: expanded paths are passed on to hooks and commands.
        if os.path.lexists(path / part):
            path /= part
        elif path is base and part.startswith("~"):
            raise Refused(f"{parameter} is {text!r}, but {part} names no user; use ~/ or ./")
        elif path is base:
            path /= _VARIABLE.sub(get_variable, part)
        else:
            path /= _VARIABLE.sub(get_variable, part).lstrip("/")
    return path.absolute()


def find_config_file() -> Path:
    return _find_user_path(lambda directories: directories.user_config_path / "config.toml")


def find_data_directory() -> Path:
    return _find_user_path(lambda directories: directories.user_data_path)


def find_state_directory() -> Path:
    return _find_user_path(lambda directories: directories.user_state_path)


def _find_user_path(get_path: Callable[[PlatformDirsABC], Path]) -> Path:
    """Return the XDG path, unless only the platform's own exists: on macOS, under `~/Library`."""
    xdg_path = get_path(Unix("wake-daemon"))
    native_path = get_path(platformdirs.PlatformDirs("wake-daemon"))
    return native_path if native_path.exists() and not xdg_path.exists() else xdg_path


class NeoPaths:
    def __init__(self, root: str) -> None:
        self.root = Path(root)
        if not (self.root / SERVICES_DIRECTORY).is_dir():
            raise Refused(f"{root} is not a Neo.mjs checkout: it has no {SERVICES_DIRECTORY}")

    def get_variable(self, name: str) -> str:
        """Look up `name` as Neo's servers do: in the environment, then in the checkout's `.env`."""
        if name in os.environ or not (self.root / ".env").is_file():
            return os.environ.get(name, "")
        from dotenv import dotenv_values

        with (self.root / ".env").open(encoding="utf-8-sig", errors="replace") as file:
            return dotenv_values(stream=file, interpolate=False).get(name) or ""

    def resolve_path(self, variable: str, default: str | Path) -> Path:
        """Resolve `variable`, or `default`, against `root`, which is Neo's working directory."""
        return self.root / (self.get_variable(variable) or default)

    @property
    def db(self) -> Path:
        return self.resolve_path(
            "NEO_MEMORY_DB_PATH", f"{DATA_DIRECTORY}/sqlite/memory-core-graph.sqlite"
        )

    @property
    def daemon_directory(self) -> Path:
        return self.resolve_path("NEO_AI_DAEMON_DIR", f"{DATA_DIRECTORY}/wake-daemon")
