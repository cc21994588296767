"""A project directory in which the CLI runs in-process, to avoid its startup time."""

import io
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from unittest.mock import patch

(ENTRY_POINT,) = entry_points(group="console_scripts", name="wake-daemon")


class Project:
    def __init__(self, directory, files=None):
        self.directory = directory
        directory.mkdir()
        for name, text in (files or {}).items():
            self.write_file(name, text)

    def write_file(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())

    def read_file(self, name):
        return (self.directory / name).read_bytes().decode()

    def take_snapshot(self):
        """Map each file to its bytes, and each directory to None."""
        return {
            str(path.relative_to(self.directory)): path.read_bytes() if path.is_file() else None
            for path in self.directory.rglob("*")
        }

    def run_command(self, command_line, expect_success=True):
        """Return stdout and stderr. Sibling projects share their stores."""
        stores = self.directory.parent
        store_flags = ["--db", str(stores / "graph.sqlite"), "--state-dir", str(stores / "state")]
        output, exit_code = io.TextIOWrapper(io.BytesIO(), write_through=True), 0
        with (
            patch.object(sys, "argv", ["wake-daemon", *command_line.split(), *store_flags]),
            chdir(self.directory),
            redirect_stdout(output),
            redirect_stderr(output),
        ):
            try:
                ENTRY_POINT.load()()
            except SystemExit as error:
                exit_code = error.code
        text = output.buffer.getvalue().decode()
        assert (not exit_code) == expect_success, text
        return text
