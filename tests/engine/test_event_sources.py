"""The contract of every registered event source."""

import copy

import pytest

from tests.support import only_sqlite
from tests.support.testbed import SENT, DaemonFixture
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.core.events import MAIL
from wake_daemon.engine.event_types import EventType
from wake_daemon.engine.sources.registry import EVENT_SOURCES, EVENT_TYPES

CONTROL_CHARACTER_TEXT = 'one\ntwo \x1b[2J "three"'
each_source = pytest.mark.parametrize("source", EVENT_SOURCES, ids=lambda source: source.name)


async def generate_all_events(testbed: DaemonFixture):
    """Make every source produce events, and return the delivered ones."""
    await testbed.restart_daemon(
        nudge=True, coordinator="@alice", alert_agent="@alice", idle_threshold=60, stall_timeout=40
    )
    for agent in ("@alice", "@carol"):
        await testbed.subscribe_webhook(agent)

    async def refuse_carol(wake):
        return Outcome(OutcomeKind.REFUSED, "HTTP 410") if wake.agent == "@carol" else SENT

    testbed.transport.response = refuse_carol
    await testbed.bob.send("AGENT:*", CONTROL_CHARACTER_TEXT, task=True, ttl=30)
    await testbed.alice.send("@bob", CONTROL_CHARACTER_TEXT, task=True, ttl=30)
    await testbed.alice.send("@bob", CONTROL_CHARACTER_TEXT, task=True)
    await testbed.team.report("@bob", "gone")
    await testbed.bob.grant("CAN_REPLY_TO", "@alice")
    await testbed.run_sql(
        "INSERT INTO GraphLog (entity_id, entity_type) VALUES (?, 'heartbeat_pulse')",
        "HEARTBEAT_PULSE:@alice:1",
    )
    await testbed.advance_time(100, stride=50)
    return [queued.event for wake in testbed.transport.wakes for queued in wake.events]


@each_source
def test_source_name_and_event_types_are_unique(source):
    others = [other for other in EVENT_SOURCES if other is not source]
    assert source.name not in [other.name for other in others]
    assert not any(other.event_types.keys() & source.event_types.keys() for other in others)


@only_sqlite
@each_source
async def test_source_finds_no_event_twice_after_restart(testbed, source):
    delivered = await generate_all_events(testbed)
    await testbed.restart_daemon()
    await testbed.team.replay(0)
    for _ in range(3):
        assert await testbed.daemon.sources[source.name].run_step() >= 0
    await testbed.advance_time(0)
    assert testbed.list_delivered_ids("@alice") == [event.source_id for event in delivered]


@only_sqlite
async def test_every_event_has_declared_type_and_one_safe_line(testbed):
    events = await generate_all_events(testbed)
    assert {event.kind for event in events} == EVENT_TYPES.keys()
    for event in events:
        original = copy.deepcopy(event)
        line = EVENT_TYPES[event.kind].describe(event)
        assert line.isprintable() and '"three"' not in line and event == original


@only_sqlite
async def test_faulty_event_type_blocks_no_wake(testbed, monkeypatch):
    def raise_error(*_):
        raise KeyError("mistyped")

    monkeypatch.setitem(EVENT_TYPES, MAIL, EventType(raise_error, raise_error))
    await testbed.subscribe_webhook("@bob")
    sent = await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    (wake,) = testbed.list_wakes("@bob")
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]
    assert wake.describe_event(wake.events[0].event) == MAIL
