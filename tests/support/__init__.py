import shutil
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
only_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize(
    "db", [pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)


def require_linux(feature):
    if sys.platform != "linux":
        pytest.skip(f"only Linux has {feature}")


def require_program(program):
    """Return the path of `program`, or skip the test."""
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def require_shared_file(name):
    path = ROOT.parent / "shared" / name
    return path if path.exists() else pytest.skip(f"../shared/{name} is absent")


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first true result. `timeout` only ends a failed test."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.02)
    return result
