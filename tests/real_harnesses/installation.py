"""The pinned harness versions, installed once into the repository's `.cache` directory."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

PACKAGES = (
    "@anthropic-ai/claude-code@2.1.358",
    "@google/gemini-cli@0.72.0",
    "@openai/codex@0.177.4",
    "opencode-ai@1.19.5",
)
REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
CACHE_DIRECTORY = (REPOSITORY_ROOT / ".cache" / "real-harnesses").resolve()
# Read at import, before a fixture replaces HOME: npm needs the user's registry settings.
NPM_ENVIRONMENT = dict(os.environ)


def require_program(name):
    """Return the path of the program `name`, or skip the test."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if not path:
        pytest.skip(f"{name} is not installed")
    return path


def install_harnesses():
    """Install `PACKAGES` unless they are cached, and return the `node_modules` directory."""
    npm = require_program("npm")
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    manifest = CACHE_DIRECTORY / "installed"
    with (CACHE_DIRECTORY / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not manifest.exists() or tuple(manifest.read_text().split()) != PACKAGES:
            # OpenCode's install script would run it with the real HOME.
            options = ["--ignore-scripts", "--save-exact", "--no-audit", "--no-fund"]
            command = [npm, "install", "--prefix", CACHE_DIRECTORY, *options, *PACKAGES]
            subprocess.run(command, env=NPM_ENVIRONMENT, check=True)
            manifest.write_text("\n".join(PACKAGES))
    return CACHE_DIRECTORY / "node_modules"
