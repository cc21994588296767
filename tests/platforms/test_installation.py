"""An installation needs no compiler on a supported platform, and Windows is refused."""

import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.support import ROOT

REAL_ENVIRONMENT = dict(os.environ)  # before the tests clear it; it configures the package index
CLASSIFIERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
PYTHON_VERSIONS = [each.rpartition(" ")[2] for each in CLASSIFIERS if "Python :: 3." in each]
PLATFORMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "x86_64-apple-darwin",
    "aarch64-apple-darwin",
]


def resolve_wheels(platform, python_version, *options):
    """Return the usable wheels of each package's newest version, which an installer selects."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra=postgres"]
    command += [f"--python-platform={platform}", f"--python-version={python_version}"]
    command += ["--quiet", "--format=pylock.toml", *options]
    result = subprocess.run(command, cwd=ROOT, env=REAL_ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {each["name"]: each.get("wheels") for each in tomllib.loads(result.stdout)["packages"]}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("options", [[], ["-c", "constraints.txt"]], ids=["declared", "pinned"])
def test_every_selected_version_has_a_wheel(options):
    targets = list(product(PLATFORMS, (PYTHON_VERSIONS[0], PYTHON_VERSIONS[-1])))
    with ThreadPoolExecutor(4) as executor:  # each call mostly waits for the index
        resolutions = executor.map(lambda target: resolve_wheels(*target, *options), targets)
    for target, wheels in zip(targets, resolutions, strict=True):
        assert "apsw" in wheels
        assert [name for name in wheels if not wheels[name]] == [], target


@pytest.mark.slow
def test_windows_can_install_the_command_that_points_to_wsl():
    wheels = resolve_wheels("windows", PYTHON_VERSIONS[0])
    assert "apsw" in wheels and all(wheels.values())


def test_command_without_fcntl_points_to_wsl():
    script = "import sys; sys.modules['fcntl'] = None; import wake_daemon.__main__ as m; m.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "status"], capture_output=True, text=True
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "Windows" in line and "WSL" in line
