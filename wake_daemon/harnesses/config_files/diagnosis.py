"""Checks for `doctor` that the entries that `connect` wrote are present and can run."""

import shlex
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

from wake_daemon.core.errors import Refused
from wake_daemon.harnesses.base import SERVER_NAME, ConfigFile, HookSwitch
from wake_daemon.harnesses.config_files import entries, file_changes, planning
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.store.ledger.sessions import HarnessBinding


def find_config_problem(binding: HarnessBinding) -> str | None:
    """Return the first problem as "description; remedy", or None."""
    harness = HARNESSES[binding.harness]
    flags = shlex.join(["--as", binding.agent, "--folder", binding.directory])
    for config in sorted(harness.config_files, key=lambda each: not each.hooks):  # hooks first
        path = planning.select_path(binding, config)
        try:
            if problem := _check_entries(path, config):
                return f"{problem}; run `wake-daemon connect {harness.name} {flags}`"
        except (ValueError, RecursionError) as error:
            return f"cannot parse {path}: {error}; correct that file"
    return _check_hook_switch(binding, harness.hook_switch) if harness.hook_switch else None


def _check_entries(path: Path, config: ConfigFile) -> str | None:
    editor = entries.Editor(path, config, file_changes.read_file(path))
    hooks = editor.find_hooks()
    for executable in hooks.values():
        if not shutil.which(executable):
            return f"the hooks in {path} name a command that is gone, {executable}"
    expected: Counter[str | int] = Counter(handler.event for handler in config.hooks)
    if missing := expected - Counter(event for _, event, *_ in hooks):
        events = f" for {', '.join(sorted(map(str, missing)))}" if hooks else ""
        return f"the hooks{events} are missing from {path}"
    # An entry that the user wrote, such as a wrapper script, is accepted.
    if config.server_table and editor.get_server_entry() is None:
        return f"the MCP server {SERVER_NAME} is missing from {path}"
    if (command := editor.find_server_executable()) and not shutil.which(command):
        return f"the MCP server in {path} names a command that is gone, {command}"
    return None


def _check_hook_switch(binding: HarnessBinding, switch: HookSwitch) -> str | None:
    for name in switch.names:
        path = Path(binding.directory, Path(name).expanduser())
        with suppress(Refused, ValueError, RecursionError):  # the harness reports such a file
            value = entries.parse_document(path, file_changes.read_file(path)).get_value(
                switch.key_path
            )
            if value is switch.disabling_value:
                setting = f"{'.'.join(switch.key_path)} is {str(value).lower()} in {path}"
                return f"no hook will run, because {setting}; remove that setting"
            if value is not None:
                break
    return None
