import difflib
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import wake_daemon
from tests.snapshots.scenario import wait_until
from tests.snapshots.shapes import ShapeRecorder
from tests.support import ROOT

EXPECTED_DIRECTORY = Path(__file__).with_name("expected")
# Read at import, because the `home` fixture clears the environment.
UPDATE_SNAPSHOTS = os.environ.get("UPDATE_SNAPSHOTS") == "1"


def assert_snapshots_match(snapshots):
    differences = []
    for name, value in snapshots.items():
        path = EXPECTED_DIRECTORY / f"{name}.json"
        actual = json.dumps(value, indent=2, sort_keys=True) + "\n"
        if UPDATE_SNAPSHOTS:
            path.write_text(actual)
        differences += difflib.unified_diff(
            path.read_text().splitlines(), actual.splitlines(), path.name, "actual", lineterm=""
        )
    if differences:
        heading = "A public name changed. If that is intended, rerun with UPDATE_SNAPSHOTS=1."
        pytest.fail("\n".join([heading, *differences]), pytrace=False)


@pytest.mark.integration
def test_public_interfaces_match_snapshots(tmp_path):
    """One test for the whole scenario, so that parallel workers do not each repeat it."""
    subprocess.run(
        [sys.executable, "-m", "tests.snapshots.scenario"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        check=True,
    )
    assert_snapshots_match(json.loads((tmp_path / "snapshots.json").read_text()))


async def test_documented_settings_are_accepted_and_match_snapshot():
    example = (ROOT / "config/wake-daemon.toml").read_text()
    defaults = tomllib.loads("\n".join(re.findall(r"^#(\w+ = .*)", example, re.MULTILINE)))
    async with wake_daemon.connect(**defaults):
        assert_snapshots_match({"settings": defaults})


@pytest.mark.slow
def test_postgres_command_json_matches_snapshot(program, postgres_server):
    url, recorder = postgres_server.create_database(), ShapeRecorder()
    program("agent", "add", "@alice")
    program("subscribe", "@alice", "--stdout")
    result = program("migrate", "--to", url)
    result["rows"] = {"<table>": sum(result["rows"].values())}  # table names are internal
    recorder.record_value("migrate", result)
    program.start_daemon(db=url)
    hosts = wait_until(lambda: program("status", db=url)["hosts"])
    recorder.record_value("status", hosts, "$.hosts")
    assert_snapshots_match({"command_json_postgres": recorder.get_shapes()})
