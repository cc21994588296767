"""A real PostgreSQL server in a temporary directory, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import pytest


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, durable=False):
        initdb_paths = [
            *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
            shutil.which("initdb"),
        ]
        if not any(initdb_paths):
            pytest.skip("PostgreSQL is not installed")
        self.bin_directory = Path(next(filter(None, initdb_paths))).resolve().parent
        self.port, self.is_durable, self._database_numbers = find_free_port(), durable, count()

    def __enter__(self):
        self.directory = tempfile.mkdtemp(prefix="wake-pg")
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
        if self.user:
            shutil.chown(self.directory, self.user)
        self.run_tool(
            "initdb", "-D", "data", "-U", "wake", "-A", "trust", "-E", "UTF8", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.directory}"
        if not self.is_durable:
            options += " -F"
        self.run_tool("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self, mode="immediate"):
        self.run_tool("pg_ctl", "-D", "data", "-m", mode, "-w", "stop")

    def create_database(self):
        name = f"test{next(self._database_numbers)}"
        self.run_tool("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "wake", name)
        return f"postgresql://wake@127.0.0.1:{self.port}/{name}"

    def run_tool(self, program, *args):
        command = [self.bin_directory / program, *args]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True)
