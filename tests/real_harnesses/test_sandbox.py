"""The isolation that the harness tests depend on."""

import tempfile
from pathlib import Path

import psutil
import pytest

from .sandbox import Sandbox
from .waiting import wait_until

pytestmark = pytest.mark.slow


def test_sandbox_inherits_no_environment_variable(monkeypatch):
    monkeypatch.setenv("OUTER_VARIABLE", "1")
    with Sandbox() as sandbox:
        lines = sandbox.run_command("env").splitlines()
    assert dict(line.split("=", 1) for line in lines) == sandbox.environment


def test_sandbox_has_private_tmp_and_no_network_route():
    with tempfile.NamedTemporaryFile(dir="/tmp") as outer_file, Sandbox() as sandbox:
        outer_path = Path(outer_file.name)
        assert outer_path.name not in sandbox.run_command("ls", "/tmp").split()
        assert outer_path.exists()
        assert sandbox.run_command("tail", "--lines=+2", "/proc/net/route") == ""


def test_close_ends_processes_and_deletes_root_directory():
    with Sandbox() as sandbox:
        sandbox.run_command("sh", "-c", "sleep 600 >/dev/null 2>&1 &")
        (process,) = wait_until(sandbox.list_processes, "the background process")
    with pytest.raises(psutil.NoSuchProcess):
        process.status()
    assert not sandbox.root_directory.exists()
