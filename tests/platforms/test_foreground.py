"""A terminal's foreground processes are found whichever `ps` is on `PATH`."""

import os
import pty
import subprocess
import sys
from contextlib import closing

import psutil

from tests.support import wait_until
from wake_daemon.system.processes import list_foreground_groups

SCRIPT = """
import os, subprocess, sys
os.login_tty(int(sys.argv[1]))
subprocess.Popen(["sleep", "60"], process_group=0)  # a background job
os.execvp("cat", ["cat"])
"""


def test_foreground_process_is_found_without_ps(monkeypatch, tmp_path):
    master, terminal = pty.openpty()
    path = os.ttyname(terminal)
    process = subprocess.Popen([sys.executable, "-c", SCRIPT, str(terminal)], pass_fds=[terminal])
    monkeypatch.setenv("PATH", str(tmp_path))
    with closing(os.fdopen(master)), closing(os.fdopen(terminal)):
        wait_until(lambda: psutil.Process(process.pid).name() == "cat")
        (background_job,) = psutil.Process(process.pid).children()
        try:
            assert list_foreground_groups(path) == {process.pid: process.pid}
        finally:
            background_job.kill()
            process.kill()
            process.wait()
        assert list_foreground_groups(path) == {}
