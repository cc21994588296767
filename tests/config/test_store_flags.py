"""The command that a wake names opens the daemon's stores, and shows no password."""

import re
import shlex
import subprocess

import pytest

from tests.support.program import COMMAND
from tests.support.testbed import DaemonFixture
from wake_daemon.config import loader
from wake_daemon.core.prompt import render_prompt
from wake_daemon.services.connect import connect_agent


def format_flags(**settings):
    return shlex.split(loader.format_store_flags(loader.load_settings(**settings)))


def write_default_config(home, text):
    path = home / ".config" / "wake-daemon" / "config.toml"
    path.parent.mkdir(parents=True)
    path.write_text(text)


def test_default_stores_need_no_flags():
    assert format_flags() == []


def test_stores_in_the_default_config_file_need_no_flags(home):
    write_default_config(home, f'db = "{home}/team.sqlite"\n')
    assert format_flags() == []
    assert format_flags(state_dir=home / "state")[:2] == ["--db", f"{home}/team.sqlite"]


def test_stores_from_variables_need_flags(home, monkeypatch):
    monkeypatch.setenv("WAKE_DAEMON_DB", f"{home}/bob's team.sqlite")
    monkeypatch.setenv("WAKE_DAEMON_STATE_DIR", f"{home}/state")
    assert format_flags() == ["--db", f"{home}/bob's team.sqlite", "--state-dir", f"{home}/state"]


def test_invalid_default_config_file_is_ignored(home):
    write_default_config(home, "not TOML")
    (home / "other.toml").touch()
    assert format_flags(config=home / "other.toml")[0] == "--db"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("ada@db:5432/wake", "ada@db:5432/wake"),
        ("ada:s3cret@db:5432/wake", "ada@db:5432/wake"),
        ("ada:s3:c%40ret@[::1]:5432/wake", "ada@[::1]:5432/wake"),
        ("ada:s3?c#ret@db/wake", "ada@db/wake"),
        ("ada@db/wake?password=s3cret", "ada@db/wake"),
        ("db:5432/wake?password=s3@cret", "db:5432/wake"),
        ("db/wake?sslpassword=s3cret&sslmode=require", "db/wake?sslmode=require"),
        ("/wake?host=/run/postgresql&password=s3cret", "/wake?host=/run/postgresql"),
    ],
)
def test_postgres_url_loses_only_its_passwords(url, expected):
    assert format_flags(db=f"postgresql://{url}") == ["--db", f"postgresql://{expected}"]


async def test_command_in_a_wake_opens_the_stores_of_the_daemon(db, tmp_path):
    daemon_db = re.sub(r"(://[^:@]+)@", r"\1:s3cret@", db)  # the server trusts local connections
    async with DaemonFixture(db, tmp_path / "my state") as testbed:
        await testbed.team.add_agents("@alice")
        await connect_agent(testbed.team.stores, "gemini", "@bob", str(tmp_path))
        await testbed.restart_daemon(db=daemon_db)
        sent = await testbed.alice.send("@bob", "Hello")
        await testbed.run_until_idle()
        text = render_prompt(*testbed.list_wakes("@bob"))
    assert ("s3cret" in daemon_db) == db.startswith("postgres") and "s3cret" not in text
    _, *arguments = shlex.split(re.search(r"`(wake-daemon .*)`", text)[1])
    output = subprocess.check_output([COMMAND, *arguments, "--json"], cwd="/", text=True)
    assert sent.message_id in output
