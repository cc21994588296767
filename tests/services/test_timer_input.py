"""The timing arguments of a timer: zones, DST and refusals."""

import time

import pytest

from tests.support import only_sqlite
from wake_daemon import Refused, Unauthorized
from wake_daemon.core.errors import IdempotencyConflict
from wake_daemon.core.times import format_iso, parse_iso


@pytest.fixture
def set_local_zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield set_zone
    monkeypatch.delenv("TZ", raising=False)
    time.tzset()


@only_sqlite
async def test_invalid_timer_is_refused_and_not_stored(testbed):
    for options, pattern in [
        ({}, "exactly one of delay, at, interval and cron, got none"),
        ({"delay": 1, "cron": "* * * * *"}, "got delay and cron"),
        ({"delay": -1}, "delay must be a duration"),
        ({"delay": "9999w"}, "delay must be at most 3650d, got '9999w'"),
        ({"at": "2020-01-01T09:00"}, "at must be in the future.*the current time is"),
        ({"at": "tomorrow"}, "or a date and time such as 2030-01-02T09:00, got 'tomorrow'"),
        ({"at": "9am"}, "at must be a 24-hour time such as 09:00, .* got '9am'"),
        ({"timezone": "UTC"}, "timezone 'UTC' applies only to a timer; add at or cron"),
        ({"delay": 1, "at": "09:00", "timezone": "UTC"}, "got delay and at$"),
        ({"interval": "59s"}, "interval must be at least 60s, got '59s'"),
        ({"interval": "30"}, "got '30', which is 30s; for minutes, .* write 30m"),
        ({"cron": "* * * * * *"}, "5 valid fields.*it has 6"),
        ({"cron": "@daily"}, "5 valid fields.*it has 1"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "² * * * *"}, "5 valid fields"),
        ({"cron": "* * * * *", "timezone": "Mars/Olympus"}, "timezone must be a name"),
        ({"cron": "* * * * *", "timezone": "Europe"}, "timezone must be a name"),
        ({"delay": 1, "task": {"expiresAt": "2099-01-01"}}, "pass ttl"),
        ({"delay": 1, "ttl": 5}, "ttl applies only to a Task"),
        ({"delay": 1, "reply_to": "abcdef"}, "no such message"),
        ({"delay": 1, "to": "@bbo"}, "did you mean '@bob'"),
    ]:
        with pytest.raises(Refused, match=pattern):
            await testbed.alice.schedule_message(**{"to": "@bob", "subject": "Hi", **options})
    await testbed.bob.grant("BLOCKED_BY", "@alice")
    with pytest.raises(Unauthorized):
        await testbed.alice.schedule_message("@bob", "Hi", delay=1)
    assert await testbed.team.list_schedules() == []


@pytest.mark.slow
async def test_schedule_limit_applies_to_each_sender(testbed):
    for _ in range(1_000):
        await testbed.alice.schedule_message("@bob", "Hi", delay=60)
    with pytest.raises(Refused, match="1,000 timers and watches, which is the limit"):
        await testbed.alice.schedule_message("@bob", "Hi", delay=60)
    await testbed.bob.schedule_message("@bob", "Hi", delay=60)
    assert await testbed.bob.inbox() == []


@only_sqlite
async def test_time_without_zone_is_local_to_sender(testbed, set_local_zone):
    async def get_next_run(**timing):
        return (await testbed.alice.schedule_message("@bob", "Hi", **timing)).describe_next_run()

    set_local_zone("Asia/Tokyo")
    assert await get_next_run(at="2031-01-02 09:00") == "2031-01-02 09:00:00+09:00 Asia/Tokyo"
    assert await get_next_run(at="2031-01-02T09:00Z") == "2031-01-02 18:00:00+09:00 Asia/Tokyo"
    assert await get_next_run(cron="0 9 1 1 *") == "2031-01-01 09:00:00+09:00 Asia/Tokyo"
    assert await get_next_run(at="9:00") == "2030-03-18 09:00:00+09:00 Asia/Tokyo"
    assert await get_next_run(at="02:00") == "2030-03-19 02:00:00+09:00 Asia/Tokyo"
    set_local_zone("XYZ-3")  # a POSIX rule has no name
    assert await get_next_run(at="2031-01-02 09:00") == "2031-01-02 06:00:00+00:00 UTC"
    with pytest.raises(Refused, match="pass a timezone"):
        await get_next_run(cron="0 9 * * *")
    expected = "2031-07-02 09:00:00+02:00 Europe/Berlin"
    assert await get_next_run(at="2031-07-02 09:00", timezone="Europe/Berlin") == expected


@pytest.mark.slow
@only_sqlite
@pytest.mark.parametrize(
    ("start", "cron", "expected_times"),
    [
        ("2031-03-29T12:00Z", "30 2 * * *", ["03:00:00+02:00", "02:30:00+02:00"]),
        ("2030-10-26T12:00Z", "30 2 * * *", ["02:30:00+02:00", "02:30:00+01:00", "02:30:00+01:00"]),
        ("2030-10-27T00:00Z", "30 * * * *", ["02:30:00+02:00", "02:30:00+01:00", "03:30:00+01:00"]),
        ("2030-10-27T01:10Z", "30 * * * *", ["02:30:00+01:00", "03:30:00+01:00"]),
    ],
)
async def test_cron_follows_dst(testbed, start, cron, expected_times):
    testbed.clock.wall_time = parse_iso(start)
    await testbed.alice.schedule_message("@bob", "Hi", cron=cron, timezone="Europe/Berlin")
    dates = []
    for expected_time in expected_times:
        (timer,) = await testbed.alice.list_schedules()
        assert timer.next_run_at.endswith(expected_time)
        dates.append(timer.next_run_at[:10])
        testbed.clock.wall_time = parse_iso(timer.next_run_at)
        await testbed.run_until_idle()
        (mail,) = await testbed.bob.inbox(status="unread")
        await testbed.bob.mark_read(mail.message_id)
    assert len(set(dates)) == (len(dates) if cron == "30 2 * * *" else 1)


async def test_repeat_with_idempotency_key_sets_one_timer(testbed):
    options = {"at": format_iso(testbed.clock.get_time() + 60), "idempotency_key": "key"}
    first = await testbed.alice.schedule_message("@bob", "Hi", **options)
    testbed.clock.advance(120)
    assert await testbed.alice.schedule_message("@bob", "Hi", **options) == first
    with pytest.raises(IdempotencyConflict):
        await testbed.alice.send("@bob", "Hi", idempotency_key="key")
    assert await testbed.alice.list_schedules() == [first]
