"""Runs the code of the manual's pages about the APIs."""

import os
import re
import subprocess
import sys

import pytest

from tests.client.conftest import SEARCH_PATH
from tests.support import ROOT


def list_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


FILES = {block.split()[1]: block for block in list_python_blocks("own-agents.md")}


@pytest.mark.parametrize("name", ["lead.py", "worker.py"])
def test_example_has_fewer_than_60_lines(name):
    assert len(FILES[name].splitlines()) < 60


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_own_agents_doc_example_passes_its_tests(client_directory, tmp_path):
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--timeout=100", "test_team.py"],
        cwd=tmp_path,
        env=os.environ | {"PATH": SEARCH_PATH, "PYTHONPATH": str(client_directory)},
        stdout=subprocess.PIPE,
        text=True,
    )
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout


@pytest.mark.slow
def test_python_doc_example_runs_and_exits():
    (code,) = list_python_blocks("python.md")
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "@bob was woken" in result.stdout
