"""Usage errors state the correction."""

import sys

import pytest

from wake_daemon.cli.main import main

SEND = "send --as @bob --to @me --subject"


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("task cancel 7cfa --as @bob", "use `wake-daemon task move ID Canceled --as @NAME`"),
        ("task complete 7cfa", "task move ID Completed"),
        ("schedule delete 3f2a", "unknown schedule command 'delete'; choose from cancel, list"),
        (f"{SEND} Hi --cron 0 9 a.py a.py 1-5", "such as --cron '0 9 * * 1-5', got '0' and extra"),
        (f"{SEND} two words", "(words); quote a value that contains spaces"),
    ],
)
def test_usage_error_states_correction(command_line, expected_text, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["wake-daemon", *command_line.split()])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 2
    assert expected_text in capsys.readouterr().err
