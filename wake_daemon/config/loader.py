"""Loading of settings. Precedence: flags, WAKE_DAEMON_* variables, the TOML file, defaults."""

import os
import re
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from wake_daemon.config.paths import (
    NeoPaths,
    expand_path,
    find_config_file,
    find_data_directory,
    find_state_directory,
)
from wake_daemon.config.settings import Period, Seconds, Settings, parse_listen_address
from wake_daemon.core import arguments, delivery, limits, names, times
from wake_daemon.core.errors import Refused, build_unknown_name_error, parse_choice
from wake_daemon.system import macos

VARIABLE_PREFIX = "WAKE_DAEMON_"
MACOS_NEO_POLL_SECONDS = 0.05
_SETTING_NAMES = Settings.__struct_fields__
_DATABASE_SCHEMES = ("postgresql", "postgres")
_PATH_SETTINGS = ("db", "state_dir", "neo")
# Variables that are not settings, including those that Kubernetes sets for a wake-daemon Service.
_OTHER_VARIABLES = ("CONFIG", "AS", "TOKEN", "PORT", "SERVICE")


def load_settings(config: str | os.PathLike[str] | None = None, **flags: Any) -> Settings:
    """Return the merged settings. A flag whose value is None is ignored."""
    flags = {key: value for key, value in flags.items() if value is not None}
    values = _read_config_file(path) if (path := find_config_path(config)) else {}
    values |= _parse_settings(_read_environment(), VARIABLE_PREFIX + "*", Path())
    values |= _parse_settings(flags, "the options", Path())
    return _apply_defaults(values)


def _apply_defaults(values: dict[str, Any]) -> Settings:
    if values.get("neo"):
        neo = NeoPaths(values["neo"])
        values = {"db": str(neo.db), "state_dir": str(neo.daemon_directory)} | values
        if macos.is_macos():  # without inotify, only the poll finds a commit of Neo's
            values.setdefault("poll", MACOS_NEO_POLL_SECONDS)
    values["db"] = values.get("db") or str(find_data_directory() / "graph.sqlite")
    values["state_dir"] = values.get("state_dir") or str(find_state_directory())
    return Settings(**values)


def format_store_flags(settings: Settings) -> str:
    """Return the flags for the stores of `settings`, or "" if a bare command opens them too.

    The caller's variables are ignored, because an agent's shell need not have them.
    """
    with suppress(Refused):
        path = _find_default_config_path()
        defaults = _apply_defaults(_read_config_file(path) if path else {})
        if (defaults.db, defaults.ledger_location) == (settings.db, settings.ledger_location):
            return ""
    if settings.is_clustered:  # without its password, for which the agent needs ~/.pgpass
        return shlex.join(["--db", remove_passwords(settings.db)])
    return shlex.join(["--db", settings.db, "--state-dir", settings.state_dir])


def remove_passwords(url: str) -> str:
    """Keep the other query parameters, which can name the host or require TLS."""
    url = re.sub(r"^(\w+://[^/:@]*):[^/@]*@", r"\1@", url)  # a password can contain `?`
    location, _, query = url.partition("?")
    location = re.sub(r"(://[^/:]*):.*@", r"\1@", location)
    query = "&".join(each for each in query.split("&") if "password" not in each.partition("=")[0])
    return f"{location}?{query}" if query else location


def find_config_path(config: str | os.PathLike[str] | None = None) -> Path | None:
    if explicit_path := config or os.environ.get(VARIABLE_PREFIX + "CONFIG"):
        return expand_path("config", explicit_path)

    return _find_default_config_path()


def _find_default_config_path() -> Path | None:
    default_path = find_config_file()
    return default_path if default_path.exists() else None


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.MAX_BODY_LENGTH + 1)
        if len(text) > limits.MAX_BODY_LENGTH:
            raise Refused(
                f"{path} is longer than the limit of {limits.MAX_BODY_LENGTH:,} characters"
            )
        values = tomllib.loads(text)
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise Refused(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return _parse_settings(values, str(path), path.parent)


def _read_environment() -> dict[str, Any]:
    field_by_variable = {VARIABLE_PREFIX + field.upper(): field for field in _SETTING_NAMES}
    for name in sorted(os.environ.keys() - field_by_variable.keys()):
        if name.startswith(VARIABLE_PREFIX) and name.split("_")[2] not in _OTHER_VARIABLES:
            raise build_unknown_name_error("setting", name, field_by_variable)
    return {
        field: value
        for name, field in field_by_variable.items()
        if (value := os.environ.get(name, "").strip())
    }


def _parse_settings(values: dict[str, Any], source: str, base_directory: Path) -> dict[str, Any]:
    parsed = {}
    for key, value in values.items():
        try:
            name = parse_choice("setting", key, _SETTING_NAMES)
            if name in parsed:
                raise Refused(f"{name} is set twice, the second time as {key!r}; set it once")
            parsed[name] = _parse_setting(name, value, base_directory)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise Refused(f"invalid setting {key} in {source}: {error}") from None
        except Refused as error:
            raise Refused(f"in {source}: {error}") from None
    return parsed


def _parse_setting(key: str, value: Any, base_directory: Path) -> Any:
    value_type: Any = Settings.__annotations__[key]
    if get_origin(value_type) is tuple and isinstance(value, str):
        value = arguments.split_list(value, on_whitespace=True)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if value_type in (Seconds, Period):
        value = times.parse_duration(key, value)
    elif get_origin(value_type) is Literal:
        value = parse_choice(key, str(value), get_args(value_type))
    value = msgspec.convert(value, value_type, strict=False)
    if isinstance(value, str) and "\0" in value:
        raise Refused(f"{key} must not contain a NUL character")
    if key == "db" and _is_database_url(value):
        return value
    if key in _PATH_SETTINGS and value:
        return os.path.abspath(expand_path(key, value, base_directory))
    if key == "team":
        return tuple(dict.fromkeys(map(names.normalize_address, value)))
    if key in ("coordinator", "alert_agent") and value:
        return names.normalize_address(value)
    if key == "allow_webhooks":
        return tuple(map(delivery.validate_url, value))
    if key == "listen":
        parse_listen_address(value)
    return value


def _is_database_url(db: str) -> bool:
    """Distinguish a URL from a path, and refuse connection strings in any other format."""
    if url := re.match(r"([\w+.:-]+)://", db):
        if url[1] not in _DATABASE_SCHEMES:
            raise build_unknown_name_error("database scheme", url[1], _DATABASE_SCHEMES)
        return True
    # The error shows only this start of the value, because the rest may hold a password.
    if connection_string := re.match(r"\s*\w+\s*=|[^/]*?:|.*?://", db):
        raise Refused(
            "db must be a file path or a URL such as postgresql://USER@HOST:5432/DATABASE, got a"
            f" value that starts with {connection_string[0]!r}; put ./ before a file of that name"
        )
    return False
