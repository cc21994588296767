"""The program as it was released with graph format 1 and ledger format 1."""

import io
import subprocess
import sys
import tarfile

import pytest

from tests.support import ROOT, require_program
from tests.support.program import Program

RELEASED_COMMIT = "6a2ceee"


def extract_released_source(output_directory):
    """Extract the released package from git history, or skip the test."""
    pytest.importorskip("pysqlite3", reason="the released package needs pysqlite3")
    command = [require_program("git"), "-C", ROOT, "archive", RELEASED_COMMIT, "wake_daemon"]
    result = subprocess.run(command, capture_output=True)
    if result.returncode != 0:
        pytest.skip(f"commit {RELEASED_COMMIT} is not in this checkout's git history")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(output_directory, filter="data")


class ReleasedProgram(Program):
    def __init__(self, directory, source_directory):
        super().__init__(directory)
        # -P keeps the working directory, which may hold the current source, off sys.path.
        self.command = [sys.executable, "-P", "-m", "wake_daemon"]
        self._source_directory = source_directory

    def build_environment(self, **settings):
        return super().build_environment(**settings) | {"PYTHONPATH": str(self._source_directory)}
