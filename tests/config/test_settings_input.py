"""Settings accept durations and shell-style paths, and refuse values that would be misread."""

import os

import pytest

import wake_daemon
from wake_daemon import Refused

DURATION_SETTINGS = [
    *("poll", "gap", "urgent_gap", "low_wait", "retry_for", "webhook_timeout", "command_timeout"),
    *("idle_threshold", "idle_cooldown", "held_alert", "unseen_alert", "keep_history"),
]


def load_settings(config=None, **settings):
    return wake_daemon.connect(config, **settings).stores.settings


@pytest.mark.parametrize("name", DURATION_SETTINGS)
def test_duration_setting_accepts_unit_from_every_source(name, tmp_path, monkeypatch):
    config = tmp_path / "team.toml"
    config.write_text(f'{name} = "10m"')
    assert getattr(load_settings(config), name) == 600
    monkeypatch.setenv(f"WAKE_DAEMON_{name.upper()}", "2h")
    assert getattr(load_settings(config), name) == 7200
    assert getattr(load_settings(config, **{name: "90s"}), name) == 90


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1h30m", 5400), ("1h 30m", 5400), (" 10 m ", 600), ("2H", 7200), ("250ms", 0.25)],
)
def test_duration_is_converted_to_seconds(text, expected):
    assert load_settings(gap=text).gap == expected


@pytest.mark.parametrize("value", ["1 2m", "1mm", "1M", "1h30", "-5m", "1,5h", "nan", "m", True])
def test_ambiguous_duration_is_refused_with_accepted_form(value):
    with pytest.raises(Refused, match=r"gap must be a duration such as .*10m"):
        load_settings(gap=value)


@pytest.mark.parametrize("prefix", ["$HOME", "${HOME}", "~"])
def test_path_settings_expand_home(prefix, home, monkeypatch):
    (home / "team.toml").write_text(f'db = "{prefix}/team/graph.sqlite"')
    monkeypatch.setenv("WAKE_DAEMON_STATE_DIR", f"{prefix}/state")
    settings = load_settings(f"{prefix}/team.toml")
    assert (settings.db, settings.state_dir) == (f"{home}/team/graph.sqlite", f"{home}/state")


@pytest.mark.parametrize("prefix", ["$UNDEFINED", "~no-such-user"])
def test_unexpandable_path_is_refused(prefix):
    with pytest.raises(Refused, match=rf"state_dir.*{prefix[1:]}"):
        load_settings(state_dir=f"{prefix}/state")


def test_existing_directory_with_dollar_sign_is_not_expanded(tmp_path):
    (tmp_path / "a$HOME").mkdir()
    path = f"{tmp_path}/a$HOME/graph.sqlite"
    assert load_settings(db=path).db == path


@pytest.mark.parametrize(
    "db",
    [
        "host=127.0.0.1 port=5432 dbname=wake",
        "password=SECRET://x dbname=wake",
        "wake:SECRET@localhost:5432/wake",
        "postgresql:/wake",
        ":memory:",
    ],
)
def test_connection_string_is_not_used_as_file_name(db):
    with pytest.raises(Refused, match=r"db must be .*postgresql://") as refusal:
        load_settings(db=db)
    assert "SECRET" not in str(refusal.value)


def test_choice_setting_ignores_case_and_lists_choices():
    assert load_settings(log_level="INFO").log_level == "info"
    with pytest.raises(Refused, match="open, blocked"):
        load_settings(reply_policy="x")


def test_explicit_relative_path_may_contain_colon():
    assert load_settings(db="./a:b=c").db == os.path.abspath("a:b=c")
