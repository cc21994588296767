"""The batching, flapping and end rules, which hold for every kind of alert."""

from wake_daemon.core.alerts import Alert, build_end_event, plan_alerts


def list_notifications(intervals_by_key, duration):
    """Run the rules every 5 s. Each cause is present in its (start, end) intervals."""
    stored, notifications = [], []
    for now in range(0, duration, 5):
        causes = {
            key: "problem; fix"
            for key, intervals in intervals_by_key.items()
            if any(start <= now < end for start, end in intervals)
        }
        plan = plan_alerts(stored, causes, now, 1800)
        stored = list(plan.alerts.values())
        notifications += [(now, f"+{alert.kind}") for alert in plan.started]
        notifications += [(now, f"-{alert.kind}") for alert in plan.ended]
    return notifications


def test_short_gaps_continue_one_alert():
    causes = {("stalled", "1"): [(0, 10), (50, 60), (100, 110)]}
    assert list_notifications(causes, 300) == [(0, "+stalled"), (170, "-stalled")]


def test_flapping_alert_is_repeated_only_when_it_lasts():
    causes = {("gone", "@bob"): [(0, 100), (300, 400), (600, 700), (1000, 2000)]}
    expected = [(0, "+gone"), (160, "-gone"), (1600, "+gone"), (2060, "-gone")]
    assert list_notifications(causes, 2100) == expected


def test_alerts_after_the_first_are_batched_and_an_unannounced_one_has_no_end():
    intervals = {"gone": (0, 999), "held": (5, 999), "dead": (20, 999), "unseen": (10, 20)}
    causes = {(kind, kind): [interval] for kind, interval in intervals.items()}
    assert list_notifications(causes, 200) == [(0, "+gone"), (30, "+held"), (30, "+dead")]


def test_end_waits_for_the_other_alerts_of_its_subject():
    causes = {("failing", "route"): [(0, 100)], ("dead", "route"): [(100, 500)]}
    expected = [(0, "+failing"), (100, "+dead"), (500, "-failing"), (560, "-dead")]
    assert list_notifications(causes, 600) == expected


def test_end_text_omits_the_fix():
    alert = Alert("stalled", "1", 'Task "a; b. c" has stalled. Reassign it', 0)
    expected = 'no longer applies, because fewer Tasks are stalled: Task "a; b. c" has stalled'
    assert build_end_event(alert, 1).payload["text"] == expected
