"""The macOS paths, against the behaviour that Apple's manuals and psutil's source describe."""

import errno
import fcntl
import json
import os
import plistlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import platformdirs
import psutil
import pytest
from click.testing import CliRunner
from platformdirs.macos import MacOS

from tests.support import only_sqlite
from wake_daemon.admin import backups
from wake_daemon.cli.service import service_group
from wake_daemon.config import loader
from wake_daemon.config.paths import SERVICES_DIRECTORY
from wake_daemon.core.errors import Broken, Refused
from wake_daemon.store.db import files
from wake_daemon.system import disks, macos, processes

SUPPORT_DIRECTORY = "Library/Application Support/wake-daemon"


@pytest.fixture(autouse=True)
def full_syncs(monkeypatch):
    """Select the macOS paths, and return the inode of each file that F_FULLFSYNC is given."""
    inodes, real_fcntl = [], fcntl.fcntl

    def record_full_sync(descriptor, command, *arguments):
        if command != 51:
            return real_fcntl(descriptor, command, *arguments)
        return inodes.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(macos, "is_macos", lambda: True)
    monkeypatch.setattr(platformdirs, "PlatformDirs", MacOS)
    monkeypatch.setattr(fcntl, "fcntl", record_full_sync)
    return inodes


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_documented_settings_file_takes_precedence_over_application_support(home):
    write_file(home / SUPPORT_DIRECTORY / "config.toml", "gap = 7")
    assert loader.load_settings().gap == 7
    write_file(home / ".config/wake-daemon/config.toml", "gap = 8")
    assert loader.load_settings().gap == 8


def test_stores_in_application_support_are_found(home):
    write_file(home / SUPPORT_DIRECTORY / "graph.sqlite")
    settings = loader.load_settings()
    assert settings.db == f"{home}/{SUPPORT_DIRECTORY}/graph.sqlite"
    assert settings.state_dir == f"{home}/{SUPPORT_DIRECTORY}"


def test_new_stores_use_and_keep_the_documented_paths(home):
    settings = loader.load_settings()
    assert settings.db == f"{home}/.local/share/wake-daemon/graph.sqlite"
    assert settings.state_dir == f"{home}/.local/state/wake-daemon"
    for path in (settings.db, settings.ledger_location, home / SUPPORT_DIRECTORY / "config.toml"):
        write_file(Path(path))
    assert loader.load_settings() == settings


def test_default_poll_is_short_only_beside_neo(tmp_path):
    (tmp_path / SERVICES_DIRECTORY).mkdir(parents=True)
    assert loader.load_settings().poll == 1
    assert loader.load_settings(neo=tmp_path).poll == 0.05
    assert loader.load_settings(neo=tmp_path, poll=2).poll == 2


def test_process_identity_survives_clock_step(monkeypatch):
    script = (
        "import os; from wake_daemon.system import macos, processes; macos.is_macos = lambda: True;"
        "print(list(processes.identify_process(os.getppid())))"
    )
    stored = processes.ProcessId(
        *json.loads(subprocess.check_output([sys.executable, "-c", script]))
    )
    create_time = psutil.Process.create_time
    # As `adjust_proc_create_time` in psutil 7.2 does after a step of 5 s.
    monkeypatch.setattr(psutil.Process, "create_time", lambda process: create_time(process) + 5)
    assert processes.is_alive(stored)
    assert not processes.is_alive(stored._replace(pid=os.getppid()))


def mock_ps(monkeypatch, stdout="", stderr="", returncode=0):
    result = subprocess.CompletedProcess([], returncode, stdout, stderr)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: result)


@pytest.mark.parametrize(("stdout", "expected"), [("ttys003 \n", "ttys003"), ("??      \n", "")])
def test_terminal_is_read_from_ps(monkeypatch, stdout, expected):
    mock_ps(monkeypatch, stdout)
    macos.get_terminal.cache_clear()
    assert processes.get_terminal(processes.identify_process(os.getpid())) == expected


def test_foreground_processes_are_read_from_ps(monkeypatch):
    mock_ps(monkeypatch, "  501   501 Ss  \n  620   620 S+  \n  621   620 R+  \n  622   620 Z+  \n")
    assert processes.list_foreground_groups(os.devnull) == {620: 620, 621: 620}
    mock_ps(monkeypatch, returncode=1)
    assert processes.list_foreground_groups(os.devnull) == {}
    mock_ps(monkeypatch, stderr="ps: /dev/null: not a terminal\n", returncode=1)
    with pytest.raises(OSError, match="ps failed: ps: /dev/null: not a terminal"):
        processes.list_foreground_groups(os.devnull)


def mock_mounts(monkeypatch, mounts):
    partitions = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions if all else [])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/Users/me/graph.sqlite", "apfs"),
        ("/Volumes/Team Share/graph.sqlite", "smbfs"),
        ("/volumes/team share/graph.sqlite", "smbfs"),
        ("/Volumes/Team Share 2/graph.sqlite", "apfs"),
        ("/Users/me/nas/graph.sqlite", "nfs"),
        ("/System/Volumes/Data/Users/me/nas/graph.sqlite", "nfs"),
    ],
)
def test_file_system_type_is_read_from_mount_table(monkeypatch, path, expected):
    mounts = {"/": "apfs", "/System/Volumes/Data": "apfs", "/Volumes/Team Share": "smbfs"}
    mock_mounts(monkeypatch, mounts | {"/System/Volumes/Data/Users/me/nas": "nfs"})
    assert disks.get_file_system_type(path) == expected


@pytest.mark.parametrize("kind", ["smbfs", "nfs", "afpfs", "webdav", "macfuse", "AppleVirtIOFS"])
def test_store_on_network_share_is_refused(monkeypatch, tmp_path, kind):
    mock_mounts(monkeypatch, {"/": "apfs", str(tmp_path): kind})
    with pytest.raises(Broken, match=f"is on {kind}, where SQLite cannot lock safely"):
        files.prepare_file(f"{tmp_path}/graph.sqlite")


@only_sqlite
async def test_backup_is_fully_synced_and_may_be_on_a_share(
    testbed, monkeypatch, tmp_path, full_syncs
):
    (share := tmp_path / "share").mkdir()
    mock_mounts(monkeypatch, {"/": "apfs", str(share): "smbfs"})
    await backups.create_backup(testbed.team.stores, str(share / "saved"))
    assert sorted(os.listdir(share / "saved")) == ["graph.sqlite", "ledger.sqlite"]
    assert share.stat().st_ino in full_syncs


def test_full_sync_falls_back_only_where_it_is_unsupported(monkeypatch):
    errors, synced = [errno.ENOTSUP, errno.EIO], []

    def raise_error(*_):
        raise OSError(errors.pop(0), "injected")

    monkeypatch.setattr(fcntl, "fcntl", raise_error)
    monkeypatch.setattr(os, "fsync", synced.append)
    disks.sync_descriptor(7)
    with pytest.raises(OSError, match="injected"):
        disks.sync_descriptor(8)
    assert synced == [7]


def install_service(*arguments):
    return CliRunner().invoke(service_group, ["install", *arguments], catch_exceptions=False).output


def test_service_install_writes_launch_agent_that_opens_the_same_stores(home, tmp_path):
    db = tmp_path / "a <b> & 'c'.sqlite"
    output = install_service("--db", str(db))
    path = home / "Library/LaunchAgents/wake-daemon.plist"
    agent = plistlib.loads(path.read_bytes())
    assert f"launchctl bootstrap gui/{os.getuid()} {path}" in output and "systemctl" not in output
    assert f"launchctl bootout gui/{os.getuid()}/{agent['Label']}" in output
    assert agent["KeepAlive"] is True and agent["AbandonProcessGroup"] is True
    assert agent["EnvironmentVariables"]["PATH"] == os.environ["PATH"]
    for private_path in (path, Path(agent["StandardErrorPath"])):
        assert private_path.stat().st_mode & 0o777 == 0o600
    *program, command = agent["ProgramArguments"]
    assert os.path.isabs(program[0]) and command == "run"
    environment = agent["EnvironmentVariables"] | {"HOME": str(home)}
    subprocess.run([*program, "agent", "add", "@bob"], env=environment, cwd=home, check=True)
    assert db.exists()


def test_service_install_refuses_value_that_a_plist_cannot_hold(home, monkeypatch):
    monkeypatch.setenv("TMUX_TMPDIR", "a\x1bb")
    with pytest.raises(Refused, match="TMUX_TMPDIR must be UTF-8 text"):
        install_service()
    assert not list(home.iterdir())
