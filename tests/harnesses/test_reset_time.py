"""The end of a usage limit, as the harnesses word it."""

import time

import pytest

from wake_daemon.core.times import format_iso, parse_iso
from wake_daemon.harnesses.reset_time import parse_reset_time

NOW = "2027-01-08T12:00:00Z"  # 07:00 in the local zone


@pytest.fixture(autouse=True)
def local_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("You've hit your limit · resets 3pm", "2027-01-08T20:00:59"),
        ("You've hit your limit · resets 3pm (Europe/Berlin)", "2027-01-08T14:00:59"),
        ("resets 3:30am (Asia/Kolkata)", "2027-01-08T22:00:59"),
        ("resets 11am (UTC)", "2027-01-09T11:00:59"),  # it has passed today
        ("resets 12pm (UTC)", "2027-01-08T12:00:59"),  # the minute has not ended
        ("resets 11:55am (UTC)", None),  # it has only just passed
        ("resets 12am (UTC)", "2027-01-09T00:00:59"),
        ("resets 3pm (No/Such_Zone)", "2027-01-08T20:00:59"),
        ("resets 3pm (Europe)", "2027-01-08T20:00:59"),  # a directory of the zone database
        ("You’ve hit your usage limit. Try again at 3:45 PM.", "2027-01-08T20:45:59"),
        ("try again at Jan 8th, 2027 3:45 PM", "2027-01-08T20:45:59"),
        ("try again at Jan 12th, 2027 3:45 PM", "2027-01-08T20:45:59"),  # the date is ignored
        ("resets 13pm", None),
        ("resets in 3 hours", None),
        ("The meeting is at 3pm", None),
        ("", None),
    ],
)
def test_parse_reset_time(text, expected):
    reset_at = parse_reset_time(text, parse_iso(NOW))
    assert (reset_at and format_iso(reset_at)[:19]) == expected


def test_reset_time_follows_a_daylight_saving_change():
    reset_at = parse_reset_time("resets 9am (Europe/Berlin)", parse_iso("2027-03-27T12:00:00Z"))
    assert format_iso(reset_at).startswith("2027-03-28T07:00:59")
