"""An unknown name is refused with the closest valid name, and nothing is written."""

import re
import tomllib

import msgspec
import pytest

from tests.support import ROOT, only_sqlite
from wake_daemon import Refused
from wake_daemon.config import loader
from wake_daemon.config.settings import Settings

CASES = {
    "'@bobb'.*'@bob'": lambda testbed: testbed.alice.send("@bobb", "Hello", tags=["new"]),
    "'@Alice'.*'@alice'": lambda testbed: testbed.team.mailbox("@Alice").inbox(),
    "'@carl'.*'@carol'": lambda testbed: testbed.team.subscribe("@carl", command="cat"),
    "'hihg'.*'high'": lambda testbed: testbed.alice.send("@bob", "Hello", priority="hihg"),
    "'workng'.*'Working'": lambda testbed: testbed.bob.move("MESSAGE:1", "workng"),
    "'SENT_TO'.*'SENT_TO_ME'": lambda testbed: testbed.team.subscribe(
        "@bob", command="cat", triggers=["SENT_TO"]
    ),
    "'sender'.*'senderFilter'": lambda testbed: testbed.subscribe_webhook(
        "@bob", filters={"sender": ["@alice"]}
    ),
    "'webhok'.*'webhook'": lambda testbed: testbed.team.subscriptions("@bob").add(
        {"adapter": "webhok"}
    ),
    "'CAN_REPLY'.*'CAN_REPLY_TO'": lambda testbed: testbed.bob.grant("CAN_REPLY", "@alice"),
    "'@alcie'.*'@alice'": lambda testbed: testbed.subscribe_webhook(
        "@bob", filters={"senderFilter": ["@alcie"]}
    ),
    "allowed to wake": lambda testbed: testbed.alice.send(
        "AGENT:claude/x", "Hi", task=True, quiet=True
    ),
    "a tag needs": lambda testbed: testbed.subscribe_webhook(
        "@bob", filters={"taggedConcepts": [" "]}
    ),
    "needs a URL": lambda testbed: testbed.subscribe_webhook("@bob", webhook="localhost:80"),
    "without a shell": lambda testbed: testbed.team.subscribe("@bob", command="cat | cat"),
}


@only_sqlite
@pytest.mark.parametrize("error_pattern", CASES)
async def test_refusal_names_cause_and_writes_nothing(testbed, error_pattern):
    log_rows = await testbed.run_sql("SELECT * FROM GraphLog")
    with pytest.raises(Refused, match=error_pattern):
        await CASES[error_pattern](testbed)
    assert await testbed.run_sql("SELECT * FROM GraphLog") == log_rows
    assert await testbed.run_sql("SELECT * FROM commands", store="ledger") == []


def test_flags_override_variables_which_override_file(tmp_path, monkeypatch):
    (tmp_path / "w.toml").write_text('gap = 1\npoll = 1\nlow_wait = 1\ndb = "g.sqlite"')
    monkeypatch.setenv("WAKE_DAEMON_GAP", "2")
    monkeypatch.setenv("WAKE_DAEMON_POLL", "2")
    settings = loader.load_settings(tmp_path / "w.toml", gap=3)
    assert (settings.gap, settings.poll, settings.low_wait) == (3, 2, 1)
    assert settings.db == str(tmp_path / "g.sqlite")


def test_unknown_setting_is_refused_in_file_and_environment(tmp_path, monkeypatch):
    (tmp_path / "w.toml").write_text("idle_treshold = 1")
    with pytest.raises(Refused, match=r"'idle_treshold'.*'idle_threshold'"):
        loader.load_settings(tmp_path / "w.toml")
    monkeypatch.setenv("WAKE_DAEMON_STATEDIR", "x")
    with pytest.raises(Refused, match="'WAKE_DAEMON_STATE_DIR'"):
        loader.load_settings()


def test_example_config_lists_every_setting_with_default():
    text = (ROOT / "config/wake-daemon.toml").read_text()
    documented = tomllib.loads("\n".join(re.findall(r"(?m)^#(\w+ = .*)", text)))
    assert documented.keys() == set(Settings.__struct_fields__)
    defaults = msgspec.json.decode(msgspec.json.encode(Settings(db="", state_dir="")))
    assert {key for key in documented if documented[key] != defaults[key]} == {
        "db",
        "state_dir",
        "team_budget",
    }
