"""Generates a client from the OpenAPI document, as docs/own-agents.md does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from wake_daemon.http.openapi import build_openapi_document

# The generator runs ruff, and the manual's tests run wake-daemon.
SEARCH_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def client_directory(tmp_path_factory):
    """The directory that contains the package `wake_daemon_client`."""
    directory = tmp_path_factory.mktemp("client")
    (directory / "openapi.json").write_text(json.dumps(build_openapi_document()))
    options = "--path openapi.json --meta none --output-path wake_daemon_client --fail-on-warning"
    subprocess.run(
        ["openapi-python-client", "generate", *options.split()],
        cwd=directory,
        env={"PATH": SEARCH_PATH, "HOME": str(directory)},
        check=True,
    )
    return directory
