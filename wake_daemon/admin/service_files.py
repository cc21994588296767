"""Writes the user's systemd unit or launchd agent, with the environment that the daemon needs."""

import os
import plistlib
import re
import sys
from collections.abc import Collection
from pathlib import Path

from platformdirs import user_config_path

from wake_daemon.config import loader
from wake_daemon.config.settings import Settings
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import JsonModel
from wake_daemon.neo.files import VARIABLES
from wake_daemon.store.db.postgres.options import POSTGRES_PATH_VARIABLES, POSTGRES_VARIABLES
from wake_daemon.system import macos
from wake_daemon.transports.certificates import CERTIFICATE_VARIABLES
from wake_daemon.transports.proxies import PROXY_VARIABLES

# A service does not inherit the shell's environment, and these determine its paths.
INHERITED_VARIABLES = ("PATH", "TMUX_TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")
# -P keeps the working directory, which is the user's home, off the import path.
MODULE_ARGUMENTS = ("-P", "-m", "wake_daemon")
UNIT = """\
# `wake-daemon service install` writes this file with the paths of your installation.
# Keep changes of your own in a drop-in: systemctl --user edit wake-daemon

[Unit]
Description=Wakes AI agents when there is work for them
StartLimitIntervalSec=0

[Service]
Type=notify
EnvironmentFile=-{variables}
ExecStart={program} run
ExecReload=kill -HUP $MAINPID
SyslogIdentifier=wake-daemon
Restart=always
RestartSec=5
WatchdogSec=60
# The first start on a large graph builds its indexes.
TimeoutStartSec=10min
TimeoutStopSec=20
# An agent or a tmux server that a wake started must outlive a restart of the daemon.
KillMode=process
# A core dump would hold the signing keys.
LimitCORE=0

[Install]
WantedBy=default.target
"""


class InstalledService(JsonModel):
    unit: str
    environment_file: str
    variables: list[str]


def install_launch_agent(environment: dict[str, str]) -> InstalledService:
    agent_path, log_path = macos.get_launch_agent_path(), macos.get_launchd_log_path()
    agent = macos.build_launch_agent([sys.executable, *MODULE_ARGUMENTS, "run"], environment)
    for name, value in environment.items():
        if re.search(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]", value):
            raise Refused(f"{name} must be UTF-8 text without control characters for launchd")
    _write_file(agent_path, plistlib.dumps(agent).decode(), 0o600)  # a URL may hold a password
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_path.touch(0o600)  # the key `Umask` would also apply to the agents that wakes start
    return InstalledService(str(agent_path), str(agent_path), list(environment))


def install_systemd_unit(environment: dict[str, str]) -> InstalledService:
    unit_path = user_config_path("systemd") / "user/wake-daemon.service"
    # A separate file, because the unit is world-readable and a URL may hold a password.
    environment_path = user_config_path("wake-daemon") / "service.env"
    assignments = [f"{name}={_quote_value(value, '$`')}\n" for name, value in environment.items()]
    _write_file(environment_path, "".join(assignments), 0o600)
    program = f"{_quote_value(sys.executable)} {' '.join(MODULE_ARGUMENTS)}"
    unit = UNIT.format(
        program=program.replace("%", "%%"), variables=str(environment_path).replace("%", "%%")
    )
    _write_file(unit_path, unit, 0o644)
    return InstalledService(str(unit_path), str(environment_path), list(environment))


def collect_variables(
    settings: Settings, flag_names: Collection[str], config_name: str | None
) -> dict[str, str]:
    """Return the settings given by flags and variables, but not those of the reloadable file."""
    environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    environment |= _collect_network_variables(settings.is_clustered)
    if settings.neo:
        environment |= {name: os.environ[name] for name in VARIABLES if name in os.environ}
    config_variable = loader.VARIABLE_PREFIX + "CONFIG"
    if config_name := config_name or os.environ.get(config_variable):
        environment[config_variable] = str(loader.find_config_path(config_name))
    for field in settings.__struct_fields__:
        name, value = loader.VARIABLE_PREFIX + field.upper(), getattr(settings, field)
        if field in flag_names or os.environ.get(name, "").strip():
            environment[name] = ",".join(value) if isinstance(value, tuple) else str(value)
    return environment


def _collect_network_variables(is_clustered: bool) -> dict[str, str]:
    """Make relative paths absolute, because the service has another working directory."""
    names = PROXY_VARIABLES + CERTIFICATE_VARIABLES + (POSTGRES_VARIABLES if is_clustered else ())
    values = {name: os.environ[name] for name in names if os.getenv(name)}
    return values | {
        name: os.path.abspath(value)
        for name, value in values.items()
        if name in CERTIFICATE_VARIABLES + POSTGRES_PATH_VARIABLES and os.path.exists(value)
    }


def _quote_value(text: str, special_characters: str = "") -> str:
    return '"' + re.sub(rf'[\\"{special_characters}]', r"\\\g<0>", text) + '"'


def _write_file(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode)
    path.chmod(mode)
    path.write_bytes(os.fsencode(text))
