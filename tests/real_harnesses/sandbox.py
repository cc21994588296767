"""Private network, pid and mount namespaces. The test process itself stays outside them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from .installation import CACHE_DIRECTORY, REPOSITORY_ROOT, require_program
from .waiting import STARTUP_TIMEOUT_SECONDS

INIT_SCRIPT = Path(__file__).with_name("sandbox_init.py")
NAMESPACE_OPTIONS = ("--net", "--pid", "--mount")


class Sandbox:
    """Runs commands with only loopback, a private /tmp, a temporary HOME and `environment`.

    `root_directory` has the same path inside and outside. Closing the sandbox ends every
    process in it and deletes that directory.
    """

    def __init__(self):
        unshare = [require_program("unshare"), *NAMESPACE_OPTIONS, "--fork", "--mount-proc"]
        unshare += ["--propagation", "private"]  # no mount reaches the parent namespace
        self._nsenter = [require_program("nsenter"), *NAMESPACE_OPTIONS]
        ip_program = require_program("ip")
        if os.geteuid() != 0:
            unshare.append("--map-root-user")
            self._nsenter += ["--user", "--preserve-credentials"]
        probe = subprocess.run([*unshare, "true"], capture_output=True, text=True)
        if probe.returncode:
            pytest.skip(f"unshare cannot create namespaces: {probe.stderr.strip()}")

        # Not under pytest's tmp_path: a Unix socket's path is limited to 107 bytes.
        self.root_directory = Path(tempfile.mkdtemp(prefix="harness", dir="/tmp"))
        self.home_directory = self.root_directory / "home"
        self._bin_directory = self.root_directory / "bin"
        self.home_directory.mkdir()
        self._bin_directory.mkdir()
        self.environment = {
            "HOME": str(self.home_directory),
            "PATH": f"{self._bin_directory}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "TERM": "xterm-256color",
        }
        self._child_processes = []
        self._control_socket, init_socket = socket.socketpair()
        shared_directories = [self.root_directory, REPOSITORY_ROOT, sys.prefix, sys.base_prefix]
        if CACHE_DIRECTORY.exists():  # a symbolic link can put it outside the repository
            shared_directories.append(CACHE_DIRECTORY)
        with init_socket:
            init = [sys.executable, "-I", INIT_SCRIPT, str(init_socket.fileno()), ip_program]
            self._unshare_process = subprocess.Popen(
                [*unshare, "--kill-child", *init, *shared_directories],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[init_socket.fileno()],
            )
        if not self._control_socket.recv(1):
            self.close()
            raise RuntimeError(f"{INIT_SCRIPT.name} exited with {self._unshare_process.returncode}")
        (self._init_process,) = psutil.Process(self._unshare_process.pid).children()
        self._nsenter += ["--target", str(self._init_process.pid)]

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.close()

    def close(self):
        self._control_socket.close()
        for process in (*self._child_processes, self._unshare_process):
            process.wait()
        shutil.rmtree(self.root_directory)

    def add_program(self, name, path):
        """Put the executable at `path` on the sandbox's PATH as `name`."""
        link = self._bin_directory / name
        link.unlink(missing_ok=True)
        link.symlink_to(path)

    def create_listener(self):
        """Return a TCP socket that listens on the sandbox's loopback interface."""
        self._control_socket.sendall(b"\0")
        _, (descriptor,), _, _ = socket.recv_fds(self._control_socket, 1, 1)
        return socket.socket(fileno=descriptor)

    def start_process(self, *command, directory=None, **popen_options):
        # Once process 1 has exited, its pid could identify a process in other namespaces.
        assert self._init_process.is_running(), f"cannot run {command}: the sandbox is closed"
        # nsenter's own --wd would resolve `directory` outside the mount namespace.
        change_directory = ["env", "--chdir", directory or self.home_directory]
        process = subprocess.Popen(
            [*self._nsenter, *change_directory, *map(str, command)],
            env=self.environment,
            text=True,
            **{"stdin": subprocess.DEVNULL} | popen_options,
        )
        self._child_processes.append(process)
        return process

    def run_command(self, *command, directory=None):
        """Return the stdout of `command`, which must exit with status 0."""
        process = self.start_process(
            *command, directory=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        stdout, stderr = process.communicate(timeout=STARTUP_TIMEOUT_SECONDS)
        assert process.returncode == 0, f"{command} exited with {process.returncode}: {stderr}"
        return stdout

    def list_processes(self):
        """Return the descendants of the sandbox's process 1: all that runs under tmux."""
        return self._init_process.children(recursive=True)
