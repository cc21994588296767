"""Finds, adds and removes the MCP server entry and the hook entries of one configuration file."""

import codecs
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from wake_daemon.core.json_models import Json
from wake_daemon.harnesses.base import SERVER_NAME, ConfigFile, HookHandler
from wake_daemon.harnesses.config_files import file_changes, jsonc, toml
from wake_daemon.store.ledger.sessions import FileOrigin

_MODULE_ARGUMENTS = ["-P", "-m", "wake_daemon"]  # -P: never import a module from the project
_SERVER_ARGUMENTS = [*_MODULE_ARGUMENTS, "mcp", "--harness"]
_HOOK_ARGUMENTS = [*_MODULE_ARGUMENTS, "hook"]
_URL_KEYS = {"url", "httpUrl"}


def parse_document(path: Path, content: bytes | None) -> jsonc.Document | toml.Document:
    try:
        text = (content or b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    return toml.Document(text) if path.suffix == ".toml" else jsonc.Document(text)


class Editor:
    """Edits `content` in memory. Raises ValueError rather than alter the user's values."""

    def __init__(self, path: Path, config: ConfigFile, content: bytes | None) -> None:
        self._path, self._config, self._original = path, config, content
        self._document = parse_document(path, content)
        self._server_path = (config.server_table, SERVER_NAME)

    def get_server_entry(self) -> Any:
        servers = self._config.server_table and self._document.get_value(self._server_path[:1])
        return servers.get(SERVER_NAME) if isinstance(servers, dict) else None

    def find_server_executable(self) -> str | None:
        """Return the executable of the MCP server entry, if `connect` wrote that entry."""
        match self.get_server_entry():
            case {"command": executable, "args": [*args]} | {"command": [executable, *args]}:
                if args[: len(_SERVER_ARGUMENTS)] == _SERVER_ARGUMENTS:
                    return str(executable)
        return None

    def find_hooks(self) -> dict[jsonc.KeyPath, str]:
        """Map the key path of each hook handler that `connect` wrote to its executable."""
        executables: dict[jsonc.KeyPath, str] = {}
        events = self._document.get_value(("hooks",)) if self._config.hooks else None
        for event, groups in events.items() if isinstance(events, dict) else ():
            for group_index, group in enumerate(groups if isinstance(groups, list) else ()):
                handlers = group.get("hooks") if isinstance(group, dict) else None
                for index, handler in enumerate(handlers if isinstance(handlers, list) else ()):
                    if executable := _parse_hook_executable(handler):
                        executables["hooks", event, group_index, "hooks", index] = executable
        return executables

    def add_entries(
        self, origin: FileOrigin | None, harness: str, store_flags: Sequence[str]
    ) -> tuple[file_changes.Change, FileOrigin]:
        """Return the change and the file's origin. `origin` applies to entries already present."""
        is_update = bool(self._find_entries())
        origin = (origin or self._infer_origin()) if is_update else self._record_origin()
        summary = []
        if self._config.server_table:
            argv = [sys.executable, *_SERVER_ARGUMENTS, harness, *store_flags]
            self._set_server(argv)
            summary.append(f"+ the MCP server {SERVER_NAME}: {shlex.join(argv)}")
        if self._config.hooks:
            # With `exec` the harness is the hook's parent, which identifies its process.
            command = shlex.join(["exec", sys.executable, *_HOOK_ARGUMENTS, harness, *store_flags])
            self._set_hooks(command, origin)
            events = ", ".join(dict.fromkeys(handler.event for handler in self._config.hooks))
            summary.append(f"+ hooks on {events}: {command}")
        content = self._encode_and_verify()
        if (
            not is_update
            and self._create_editor(content).remove_entries(origin).after != self._original
        ):
            raise ValueError("`disconnect` could not restore it byte for byte")
        return file_changes.Change(self._path, self._original, content, summary), origin

    def remove_entries(self, origin: FileOrigin | None) -> file_changes.Change:
        """Return the change that removes the entries, and the file if `connect` created it."""
        origin = origin or self._infer_origin()
        change = file_changes.Change(
            self._path, self._original, self._original, [], origin.created_directories
        )
        if not (paths := self._find_entries()):
            return change
        allowed_keys = self._config.server_keys if self._server_path in paths else None
        if allowed_keys and (extra_keys := self.get_server_entry().keys() - allowed_keys):
            raise ValueError(
                f"removing {'.'.join(self._server_path)} would delete"
                f" {', '.join(sorted(extra_keys))}, which `connect` did not write;"
                " move that out of the table, or delete it"
            )
        if self._config.server_table:
            change.summary.append(f"- the MCP server {SERVER_NAME}")
        if self._config.hooks:
            change.summary.append("- our hooks")
        for path in reversed(paths):
            self._document.remove_value(path, origin.containers)
        is_empty = self._document.text.strip() in ("", "{}")
        if is_empty and origin.blank_text is not None:
            self._document.text = origin.blank_text
        change.after = None if is_empty and not origin.existed else self._encode_and_verify()
        return change

    def _create_editor(self, content: bytes | None) -> "Editor":
        return Editor(self._path, self._config, content)

    def _find_entries(self) -> list[jsonc.KeyPath]:
        paths = list(self.find_hooks())
        if not self.find_server_executable():
            return paths
        if _URL_KEYS & self.get_server_entry().keys():  # merged into the user's entry
            return [*paths, (*self._server_path, "command"), (*self._server_path, "args")]
        return [*paths, self._server_path]

    def _infer_origin(self) -> FileOrigin:
        """For entries with no stored origin: `connect` created a file that has only those."""
        if self._path.is_symlink() or self._get_user_values():
            return FileOrigin(existed=True)
        return FileOrigin(
            existed=False,
            created_directories=[str(self._path.parent)] if "/" in self._config.names[0] else [],
        )

    def _record_origin(self) -> FileOrigin:
        if self._original is None:
            return FileOrigin(
                existed=False, created_directories=file_changes.list_missing_directories(self._path)
            )
        if not (text := self._original.decode("utf-8-sig")).strip():
            return FileOrigin(existed=True, blank_text=text)
        paths: list[jsonc.KeyPath] = [
            (),
            (self._config.server_table,),
            ("hooks",),
            *(("hooks", handler.event) for handler in self._config.hooks),
        ]
        return FileOrigin(existed=True, containers=self._document.describe_containers(paths))

    def _set_server(self, argv: list[str]) -> None:
        server: Json = {"command": argv[0], "args": argv[1:]}
        if self._config.server_type:
            server = {"type": self._config.server_type, "command": argv}
        if self.get_server_entry() is None:
            self._document.set_value(self._server_path, server)
        elif self._server_path in self._find_entries():
            for key, value in server.items():  # keeps the options that the user has added
                self._document.set_value((*self._server_path, key), value)
        else:
            raise ValueError(
                f"it has an entry {'.'.join(self._server_path)} that `connect` did not write;"
                " rename or remove that entry"
            )

    def _set_hooks(self, command: str, origin: FileOrigin) -> None:
        declared, existing_paths = self._config.hooks, self.find_hooks()
        events = [*(each.event for each in declared), *(path[1] for path in existing_paths)]
        for event in dict.fromkeys(events):
            handlers = [_build_handler(each, command) for each in declared if each.event == event]
            paths = [path for path in existing_paths if path[1] == event]
            if len(paths) == len(handlers):  # update in place: a harness may trust hooks by index
                for path, handler in zip(paths, handlers, strict=True):
                    for key in [key for key in handler if key != "timeout"]:
                        self._document.set_value((*path, key), handler[key])
                continue
            for path in reversed(paths):
                self._document.remove_value(path, origin.containers)
            if handlers:
                self._document.set_value(("hooks", event, sys.maxsize), {"hooks": handlers})

    def _encode_and_verify(self) -> bytes:
        has_bom = (self._original or b"").startswith(codecs.BOM_UTF8)
        content = self._document.text.encode("utf-8-sig" if has_bom else "utf-8")
        if (
            self._create_editor(self._original)._get_user_values()
            != self._create_editor(content)._get_user_values()
        ):
            raise ValueError("the edit would change other settings")
        return content

    def _get_user_values(self) -> Any:
        return _omit_paths(self._document.get_value(()), (), self._find_entries())


def _parse_hook_executable(handler: Any) -> str | None:
    with suppress(KeyError, TypeError, ValueError):  # a handler that the user wrote
        keyword, executable, *args = shlex.split(str(handler["command"]))
        if keyword == "exec" and args[: len(_HOOK_ARGUMENTS)] == _HOOK_ARGUMENTS:
            return executable
    return None


def _build_handler(declared: HookHandler, command: str) -> Json:
    handler = {"type": "command", "command": command, "timeout": declared.timeout}
    if declared.is_rewake:
        # Without the two texts, the screen and the model present a wake as the hook's error.
        texts = {"rewakeSummary": "Mail has arrived", "rewakeMessage": "Mail has arrived:"}
        handler |= {"command": f"{command} --wait", "asyncRewake": True, **texts}
    return handler


def _omit_paths(value: Any, path: jsonc.KeyPath, omitted: list[jsonc.KeyPath]) -> Any:
    """Copy `value` without `omitted`. Empty containers are dropped too: an edit adds parents."""
    if not isinstance(value, dict | list):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    copies = {
        key: _omit_paths(item, (*path, key), omitted)
        for key, item in items
        if (*path, key) not in omitted
    }
    retained = {key: item for key, item in copies.items() if item not in ({}, [])}
    return retained if isinstance(value, dict) else list(retained.values())
