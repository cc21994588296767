"""Each idle period has one cycle_id and produces one nudge."""

import pytest

from wake_daemon.core.idle import compute_cycle_id
from wake_daemon.core.prompt import render_prompt

HOUR_SECONDS = 3600


@pytest.mark.parametrize(
    ("team", "since", "expected"),
    [
        ("@carol,@alice,@bob", "2030-01-02T03:04:05.678Z", "6c18c378f9b6555b"),
        ("@alice,@bob,@carol", "2030-01-02T03:20:00.000Z", "1e55302e681b4d1c"),
        ("@bob,@alice", None, "4f4b6c72f452284f"),
        ("@éve,@alice,@Zed", "2030-01-02T03:04:05.678Z", "84631de2adf0916b"),
        ("@\uff5a,@\U0001f600", None, "dacda4c9e18146e1"),
    ],
)
def test_compute_cycle_id_matches_test_vectors(team, since, expected):
    assert compute_cycle_id(team.split(","), since) == expected


def test_idle_command_is_deterministic_without_activity(program):
    program("agent", "add", "@alice", "@bob")
    first, second = program("idle"), program("idle", "--team", "bob, @alice")
    assert first["cycle_id"] == second["cycle_id"] == "4f4b6c72f452284f"
    assert first["allIdle"] and first["details"]["@bob"]["ageMs"] is None


async def test_cycle_id_changes_with_any_member_activity(testbed):
    task_id = (await testbed.alice.send("@bob", "Do it", task=True)).message_id
    memory_template = '{"label":"AGENT_MEMORY","properties":{"userId":"carol","timestamp":"%s"}}'
    cycle_ids = [(await testbed.team.idle()).cycle_id]
    for record_activity in (
        lambda: testbed.carol.send("@alice", "Hello"),
        lambda: testbed.bob.move(task_id, "Working"),
        lambda: testbed.team.report("@alice", "busy"),
        lambda: testbed.run_sql(
            "INSERT INTO Nodes (id, data) VALUES ('m', ?)",
            memory_template % testbed.team.stores.format_now(),
        ),
    ):
        testbed.clock.advance(601)
        idle_status = await testbed.team.idle()
        assert (idle_status.all_idle, idle_status.cycle_id) == (True, cycle_ids[-1])
        await record_activity()
        activity_status = await testbed.team.idle()
        assert not activity_status.all_idle
        cycle_ids.append(activity_status.cycle_id)
    assert len(set(cycle_ids)) == 5


async def enable_nudges(testbed, **settings):
    await testbed.restart_daemon(nudge=True, coordinator="@carol", **settings)
    await testbed.subscribe_webhook("@carol")


async def test_nudge_is_sent_once_per_idle_period(testbed):
    await enable_nudges(testbed)
    task_id = (await testbed.alice.send("@bob", "Do it", task=True)).message_id
    await testbed.advance_time(599, stride=300)
    assert not testbed.list_delivered_ids("@carol")
    await testbed.advance_time(2)
    assert testbed.list_delivered_ids("@carol") == [(await testbed.team.idle()).cycle_id]
    assert f"@bob has 1 unread; {task_id} is Submitted with @bob" in render_prompt(
        testbed.list_wakes("@carol")[0]
    )
    for state in ("busy", "idle"):
        await testbed.team.report("@carol", state)
        await testbed.advance_time(5)
    await testbed.advance_time(4 * HOUR_SECONDS, stride=HOUR_SECONDS)
    await testbed.restart_daemon()
    await testbed.advance_time(4 * HOUR_SECONDS, stride=HOUR_SECONDS)
    assert len(testbed.list_delivered_ids("@carol")) == 1
    await testbed.bob.move(task_id, "Working")
    await testbed.advance_time(2 * HOUR_SECONDS, stride=HOUR_SECONDS)
    assert len(testbed.list_delivered_ids("@carol")) == 2


async def test_nudge_cooldown_defers_new_cycle(testbed):
    await enable_nudges(testbed, idle_cooldown=HOUR_SECONDS)
    await testbed.alice.send("@bob", "Unread")
    await testbed.advance_time(601, stride=601)
    await testbed.alice.send("@bob", "Hello")
    await testbed.advance_time(HOUR_SECONDS - 60, stride=600)
    assert len(testbed.list_delivered_ids("@carol")) == 1
    await testbed.advance_time(120)
    assert len(testbed.list_delivered_ids("@carol")) == 2


async def test_nudge_waits_one_threshold_after_startup(testbed):
    await testbed.alice.send("@bob", "Long ago")
    testbed.clock.advance(8 * HOUR_SECONDS)
    await enable_nudges(testbed)
    await testbed.advance_time(590, stride=590)
    assert not testbed.list_delivered_ids("@carol")
    await testbed.advance_time(11)
    assert len(testbed.list_delivered_ids("@carol")) == 1


async def test_nudge_skips_paused_agent_and_waits_for_long_turn(testbed):
    await testbed.restart_daemon(nudge=True)
    for name in ("@alice", "@carol"):
        await testbed.subscribe_webhook(name)
    await testbed.alice.send("@bob", "Hello")
    await testbed.team.pause("@carol")
    await testbed.team.report("@bob", "busy", lease=HOUR_SECONDS)
    await testbed.advance_time(HOUR_SECONDS - 60, stride=600)
    assert not testbed.list_delivered_ids("@alice")
    await testbed.advance_time(120)
    assert len(testbed.list_delivered_ids("@alice")) == 1


async def test_pending_nudge_is_dropped_when_team_becomes_active(testbed):
    await enable_nudges(testbed)
    await testbed.alice.send("@bob", "Unread")
    await testbed.team.pause("@carol")
    await testbed.advance_time(601, stride=601)
    await testbed.alice.send("@bob", "Back at it")
    await testbed.team.resume("@carol")
    await testbed.advance_time(10)
    assert (testbed.list_delivered_ids("@carol"), (await testbed.team.status()).dropped) == ([], 1)


async def test_idle_status_ignores_future_timestamp(testbed):
    memory_template = '{"label":"AGENT_MEMORY","properties":{"userId":"bob","timestamp":"%s"}}'
    for timestamp in (testbed.team.stores.format_now(), "9999-12-31T23:59:59-01:00"):
        await testbed.run_sql(
            "INSERT INTO Nodes (id, data) VALUES (?, ?)", timestamp, memory_template % timestamp
        )
    testbed.clock.advance(601)
    activity_status = await testbed.team.idle()
    assert (activity_status.all_idle, activity_status.details["@bob"]["ageMs"]) == (True, 601_000)
