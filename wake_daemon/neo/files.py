"""The files of a Neo installation: its daemon's state, and the features that it has enabled."""

import json
import re
from pathlib import Path

import psutil
from msgspec import Struct

from wake_daemon.config.paths import DATA_DIRECTORY, SERVICES_DIRECTORY, NeoPaths
from wake_daemon.core.json_models import Json

HEARTBEAT_VARIABLE = "NEO_ORCHESTRATOR_SWARM_HEARTBEAT_ENABLED"
VARIABLES = (  # every variable that this integration reads; an installed service inherits them
    "NEO_MEMORY_DB_PATH",
    "NEO_AI_DAEMON_DIR",
    "NEO_BRIDGE_LAST_SYNC_ID_PATH",
    "NEO_AI_ORCHESTRATOR_DIR",
    HEARTBEAT_VARIABLE,
    "WAKE_GATE_FILE_PATH",
    "WAKE_GATE_OVERRIDE",
    "TMUX_SESSION",
    "CODEX_CLI_PATH",
    "CODEX_DESKTOP_CLI_PATH",
)


class NeoProcess(Struct):
    pid: int
    environment: dict[str, str]


class DaemonFiles:
    def __init__(self, directory: Path, compaction_cursor_path: Path | None = None) -> None:
        self._directory = directory
        self._cursor_path = directory / "lastSyncId"
        self._cursor_paths = {self._cursor_path, compaction_cursor_path or self._cursor_path}

    def find_daemon(self) -> NeoProcess | None:
        return find_process(self._directory / "wake-daemon.pid", "daemons/wake/daemon.mjs")

    def read_cursor(self) -> int | None:
        """Return the last `log_id` that either daemon consumed."""
        return _read_integer(self._cursor_path)

    def write_cursor(self, log_id: int) -> None:
        for path in self._cursor_paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(f"{path.name}.ours")  # Neo's daemon uses `.tmp`
            temporary_path.write_text(str(log_id))
            temporary_path.replace(path)

    def read_watermarks(self) -> dict[str, int] | None:
        """Return the last `log_id` that Neo announced per subscription id, or None if corrupt."""
        path = self._directory / "woken-watermark.json"
        stored = read_json_object(path) if path.exists() else {}
        if stored is None:
            return None
        return {key: log_id for key, log_id in stored.items() if type(log_id) is int}


class Checkout(NeoPaths):
    @property
    def daemon_files(self) -> DaemonFiles:
        return DaemonFiles(
            self.daemon_directory,
            self.resolve_path("NEO_BRIDGE_LAST_SYNC_ID_PATH", self.daemon_directory / "lastSyncId"),
        )

    def has_webhook_delivery(self) -> bool:
        """Return whether Neo's server delivers `a2a-webhook` routes itself.

        The version number does not change between releases, so this inspects the source of
        `pump()`. In 13.1.0 that method names only `mcp-notifications`.
        """
        source = _read_text(self.root / SERVICES_DIRECTORY / "WakeSubscriptionService.mjs")
        pump = re.search(r"async pump\(\) \{.*?\n    \}", source, re.DOTALL)
        return not pump or "a2a-webhook" in pump[0] or "'mcp-notifications'" not in pump[0]

    def is_nudge_allowed(self) -> bool:
        return self._is_safety_gate_open() and not self._is_heartbeat_enabled()

    def _is_safety_gate_open(self) -> bool:
        default = f"{DATA_DIRECTORY}/wake-daemon/wake-safety-gate.json"
        gate = read_json_object(self.resolve_path("WAKE_GATE_FILE_PATH", default)) or {}
        is_overridden = self.get_variable("WAKE_GATE_OVERRIDE") not in ("", "0", "false")
        return is_overridden or gate.get("state") == "enabled"

    def _is_heartbeat_enabled(self) -> bool:
        directory = self.resolve_path(
            "NEO_AI_ORCHESTRATOR_DIR", f"{DATA_DIRECTORY}/orchestrator-daemon"
        )
        process = find_process(directory / "orchestrator-daemon.pid", "orchestrator/daemon.mjs")
        # The orchestrator's environment can differ from this process's.
        environment = process.environment if process else {}
        value = environment.get(HEARTBEAT_VARIABLE) or self.get_variable(HEARTBEAT_VARIABLE)
        if value.strip():
            return value.strip().lower() in ("true", "yes", "on", "1")
        enabled_pattern = r"swarmHeartbeatEnabled\s*:\s*leaf\(\s*(true|null)"
        return bool(re.search(enabled_pattern, _read_text(self.root / "ai/config.mjs")))


def find_process(pid_file: Path, script: str) -> NeoProcess | None:
    """Return the process in `pid_file` if it runs `script`; the pid may have been reused."""
    if not (pid := _read_integer(pid_file)):
        return None
    try:
        process = psutil.Process(pid)
        if not any(argument.endswith(script) for argument in process.cmdline()):
            return None
        return NeoProcess(pid, process.environ())
    except psutil.AccessDenied:  # another user's process, which may be Neo's
        return NeoProcess(pid, {})
    except (psutil.NoSuchProcess, OverflowError):
        return None


def read_json_object(path: Path) -> Json | None:
    try:
        stored = json.loads(_read_text(path))
    except (ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) else None


def _read_integer(path: Path) -> int | None:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*", _read_text(path))
    return int(match[1]) if match else None


def _read_text(path: Path) -> str:
    """Return the content of `path`, or "" unless it is a readable regular file."""
    try:
        return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""
