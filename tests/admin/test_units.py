"""The unit files, checked with systemd's tools."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from dotenv import dotenv_values

from tests.support import ROOT, require_linux, require_program
from tests.support.program import COMMAND
from wake_daemon.admin.service_files import UNIT

SYSTEM_UNIT_PATH = ROOT / "systemd/system/wake-daemon.service"


def run_systemd_analyze(*args):
    env = os.environ | {"XDG_RUNTIME_DIR": os.environ["TMUX_TMPDIR"]}
    command = [require_program("systemd-analyze"), *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def verify_unit(unit, *options):
    result = run_systemd_analyze("verify", "--man=no", *options, unit)
    assert result.returncode == 0 and "wake-daemon" not in result.stderr, result.stderr


def test_system_unit_is_valid_and_hardened(tmp_path):
    unit = tmp_path / SYSTEM_UNIT_PATH.name
    unit.write_text(
        SYSTEM_UNIT_PATH.read_text().replace("/opt/wake-daemon/bin/wake-daemon", COMMAND)
    )
    verify_unit(unit)
    report = run_systemd_analyze("security", "--offline=true", SYSTEM_UNIT_PATH).stdout
    assert float(re.search(r"exposure level for .*: ([\d.]+)", report)[1]) <= 2.0


def test_sysusers_creates_account_in_writable_directory(tmp_path):
    (tmp_path / "etc").mkdir()
    command = [
        require_program("systemd-sysusers"),
        "--root",
        tmp_path,
        SYSTEM_UNIT_PATH.with_name("sysusers.conf"),
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert re.match("wake-daemon:.*:/var/lib/wake-daemon:", (tmp_path / "etc/passwd").read_text())


def test_shipped_user_unit_matches_install_template():
    default_paths = {
        "variables": "%E/wake-daemon/service.env",
        "program": "%h/.local/bin/wake-daemon",
    }
    assert (ROOT / "systemd/user/wake-daemon.service").read_text() == UNIT.format_map(default_paths)


def test_install_copies_current_settings_to_service(program, home, monkeypatch):
    require_linux("systemd")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "my 100% config"))
    db_name = 'a "$b" `c` \\d 100%.sqlite'
    (program.directory / db_name).touch()  # an existing name is not expanded
    result = program("service", "install", "--db", db_name, team="a, b", nudge="false", token="t")
    unit, environment_file = Path(result["unit"]), Path(result["environmentFile"])
    assert unit == home / "my 100% config/systemd/user/wake-daemon.service"
    assert (
        environment_file.stat().st_mode & 0o777 == 0o600
        and "TOKEN" not in environment_file.read_text()
    )
    verify_unit(unit, "--user")

    # Within double quotes, systemd reads the file as a shell does.
    start_command = re.search("^ExecStart=(.*) run$", unit.read_text(), re.MULTILINE)[1]
    assert shlex.split(start_command)[0] == sys.executable
    script = f'set -a; . "$0"; {start_command} status; echo "$WAKE_DAEMON_TEAM"'
    shell = ["/bin/sh", "-c", script, environment_file]
    shell_result = subprocess.run(
        shell, env={"HOME": home}, cwd=home, capture_output=True, text=True
    )
    assert str(program.directory / db_name) in shell_result.stdout and shell_result.stdout.endswith(
        "@a,@b\n"
    )


def test_install_copies_network_variables(program, home, monkeypatch):
    (program.directory / "ca.crt").touch()
    variables = {"https_proxy": "http://a:b@proxy", "NO_PROXY": "*", "PGSSLMODE": "verify-full"}
    for name, value in (variables | {"SSL_CERT_FILE": "ca.crt"}).items():
        monkeypatch.setenv(name, value)
    program("service", "install", db="postgresql://127.0.0.1/wake")
    stored = dotenv_values(home / ".config/wake-daemon/service.env")
    assert variables.items() <= stored.items()
    assert stored["SSL_CERT_FILE"] == str(program.directory / "ca.crt")


def test_install_rejects_invalid_settings_without_writing(program, home):
    assert "HOST:PORT" in program.expect_refusal("service", "install", "--listen", "nowhere")
    assert not list(home.iterdir())
