"""`why`: the one-line answer and the steps of a delivery trace."""

import json

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT
from wake_daemon import NotFound, Refused
from wake_daemon.core import digest_body
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.diagnostics.status import TURN_COUNTERS
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.diagnostics.trace.events import MAX_ENTRIES


async def send_message(mailbox, to="@bob", **options):
    return (await mailbox.send(to, "Hello", **options)).message_id


def list_step_kinds(entry):
    return [step.kind for step in entry.steps]


async def test_trace_resolves_message_wake_and_event_ids(testbed, get_trace):
    await testbed.subscribe_webhook("@bob")
    await testbed.team.report("@bob", "busy", "a long turn")
    message = await send_message(testbed.alice)
    await testbed.advance_time(10)
    assert "not been woken yet: busy: a long turn" in (await get_trace(message)).answer
    testbed.transport.response = RETRY
    await testbed.team.report("@bob", "idle")
    await testbed.run_until_idle()
    assert "connection refused; the next check is in 1 s" in (await get_trace(message)).answer
    testbed.transport.response = SENT
    await testbed.advance_time(2)
    await testbed.team.report("@bob", "busy")
    await testbed.bob.mark_read(message)

    (wake,) = testbed.list_wakes("@bob")
    (envelope,) = json.loads(digest_body.encode_digest(wake))["payload"]["events"]
    expected_kinds = [
        "committed",
        "matched",
        "held",
        "attempt",
        "retry",
        "attempt",
        "sent",
        "seen",
        "read",
    ]
    for key in (message, f" {message.removeprefix('MESSAGE:')}\r\n"):
        trace = await get_trace(key)
        assert (trace.id, trace.kind, list_step_kinds(trace.entries[0])) == (
            message,
            "message",
            expected_kinds,
        )
        assert trace.answer.startswith("@bob was woken") and trace.answer.endswith("it was seen")
    for key in (wake.id, wake.id.lower(), envelope["eventId"]):
        (entry,) = (await get_trace(key)).entries
        assert (entry.source_event_id, entry.event_id) == (message, wake.id)
        assert list_step_kinds(entry) == expected_kinds[:-1]


@only_sqlite
@pytest.mark.parametrize(
    "filters",
    [
        {"priority": "high"},
        {"senderFilter": ["@carol"]},
        {"inReplyToFilter": []},
        {"priority": "normal", "taggedConcepts": ["release"]},
    ],
)
async def test_trace_names_rejecting_filter(testbed, get_trace, filters):
    if "inReplyToFilter" in filters:  # the parent must exist
        filters = {"inReplyToFilter": [(await testbed.bob.send("@carol", "Other")).message_id]}
    await testbed.subscribe_webhook("@bob", filters=filters)
    message = await send_message(testbed.alice)
    await testbed.run_until_idle()
    for key in (message, "@bob", "bob"):
        answer = (await get_trace(key)).answer
        assert answer.startswith(f"@bob was not woken: the {list(filters)[-1]} filter rejects it")


async def test_trace_explains_each_reason_for_no_wake(testbed, get_trace):
    await testbed.subscribe_webhook("@bob", triggers=["SENT_TO_ME"])
    await testbed.team.subscriptions("@carol").add({}, target="mcp-notifications")
    quiet, early = await send_message(testbed.alice, quiet=True), await send_message(testbed.alice)
    await testbed.bob.mark_read(early)
    await testbed.team.pause("@bob")
    retracted = await send_message(testbed.alice)
    assert "has not read that far" in (await get_trace(retracted)).answer
    assert "no daemon is running" in (await build_trace(testbed.team.stores, retracted)).answer
    await testbed.run_until_idle()
    for key in (retracted, "@bob"):
        assert "run `wake-daemon resume @bob`" in (await get_trace(key)).answer
    await testbed.alice.retract(retracted)
    await testbed.team.resume("@bob")
    to_carol, to_alice = (
        await send_message(testbed.alice, "@carol"),
        await send_message(testbed.bob, "@alice"),
    )
    await testbed.run_until_idle()
    for key, expected_text in {
        quiet: "quiet mail",
        early: "read before the daemon processed it",
        retracted: "not woken: retracted",
        to_carol: "a plain MCP notification cannot start a turn",
        "@carol": "a plain MCP notification cannot start a turn",
        to_alice: "no subscription to SENT_TO_ME",
        "@alice": "nothing can wake @alice",
        "@bob": "nothing waits for @bob, who has never been woken",
    }.items():
        assert expected_text in (await get_trace(key)).answer
    assert (await get_trace(quiet, "@carol")).answer == "it does not concern @carol"


async def test_trace_covers_task_moves_and_grant(testbed, get_trace):
    await testbed.subscribe_webhook("@bob")
    task = await send_message(testbed.alice, task=True)
    await testbed.run_until_idle()
    await testbed.bob.move(task, "Working")
    await testbed.subscribe_webhook("@alice")
    await testbed.bob.move(task, "Completed")
    await testbed.bob.grant("CAN_READ_INBOX_OF", "@alice")
    await testbed.run_until_idle()
    trace = await get_trace(task)
    assert trace.kind == "task" and trace.answer.startswith("@alice was woken")
    assert [(each.agent, each.outcome) for each in trace.entries] == [
        ("@bob", "woken"),
        *[("@alice", "unmatched"), ("@bob", "dropped")],
        *[("@alice", "woken"), ("@bob", "dropped")],
    ]
    (first, _), _ = await testbed.list_task_moves()
    assert "before the subscription was made" in (await get_trace(first, "@alice")).answer
    assert "caused this event itself" in (await get_trace(first, "@bob")).answer
    (entry,) = (await get_trace(testbed.list_delivered_ids("@alice")[-1])).entries
    assert (entry.about, entry.outcome) == ("@bob granted you CAN_READ_INBOX_OF", "woken")


async def test_trace_includes_earlier_hold_and_preceding_wake(testbed, get_trace):
    await testbed.subscribe_webhook("@bob")
    testbed.transport.response = RETRY
    await send_message(testbed.alice)
    await testbed.advance_time(0.5)
    second = await send_message(testbed.alice)
    await testbed.advance_time(1)
    (entry,) = (await get_trace(second)).entries
    assert [step.text for step in entry.steps if step.kind == "held"] == [
        "connection refused",
        "behind an earlier wake: connection refused",
    ]


@only_sqlite
async def test_trace_reports_route_delivered_by_neo(testbed, get_trace):
    metadata = {"url": "http://127.0.0.1:9/never-called"}
    await testbed.team.subscriptions("@bob").add(metadata, target="a2a-webhook")
    await testbed.restart_daemon()
    testbed.daemon.subscriptions.targets = ("bridge-daemon",)
    message = await send_message(testbed.alice)
    await testbed.advance_time(2, stride=1)
    assert "left to Neo's server" in (await get_trace(message)).answer


@only_sqlite
async def test_trace_distinguishes_sent_from_seen(testbed, get_trace):
    await testbed.team.subscriptions("@bob").add({"adapter": "tmux", "tmuxSession": "bob"})
    message = await send_message(testbed.alice)
    await testbed.run_until_idle()
    for key in (message, "@bob"):
        assert (await get_trace(key)).answer.endswith("but no turn has been seen")
    await testbed.team.report("@bob", "busy")
    assert "no turn" not in (await get_trace("@bob")).answer


async def test_trace_reports_dead_dismissed_and_pruned_wake(testbed, get_trace):
    await testbed.subscribe_webhook("@bob")
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 410")
    message = await send_message(testbed.alice)
    await testbed.run_until_idle()
    (dead_wake,) = await testbed.team.dead()
    for key in (message, "@bob", dead_wake.event_id):
        answer = (await get_trace(key)).answer
        assert "HTTP 410" in answer and f"wake-daemon dead retry {dead_wake.event_id}" in answer
    await testbed.team.dismiss()
    assert "was dismissed" in (await get_trace(message)).answer
    testbed.clock.advance(8 * 86400)
    await testbed.daemon.prune_history()
    assert "older than keep_history" in (await get_trace(message)).answer
    with pytest.raises(NotFound, match="deleted after keep_history"):
        await get_trace(dead_wake.event_id)


@only_sqlite
async def test_broadcast_trace_prioritizes_undelivered_recipient(testbed, get_trace):
    agent_names = [f"@agent{index:02}" for index in range(30)]
    await testbed.team.add_agents(*agent_names)
    for name in ("@bob", "@carol", *agent_names[:-1]):
        await testbed.subscribe_webhook(name)
    message = await send_message(testbed.alice, "AGENT:*")
    await testbed.run_until_idle()
    trace = await get_trace(message)
    assert trace.answer.startswith("@agent29 was not woken") and trace.partial
    assert len(trace.entries) == MAX_ENTRIES
    assert (await get_trace(message, "carol")).answer.startswith("@carol was woken")


async def test_invalid_ids_are_refused(testbed, get_trace):
    for key in ("", "x" * 300, "a\0b", "nonsense", "@bobb", "0" * 18 + "FFFFFFFF"):
        with pytest.raises(Refused):
            await get_trace(key)


def test_why_prints_answer_last_without_control_characters(program):
    program("agent", "add", "@alice", "@bob")
    sent = program("send", "--as", "@alice", "--to", "@bob", "--subject", "a\x1b[2Jb\nc\x07")
    lines = program.run_command("why", sent["messageId"]).stdout.splitlines()
    assert lines[-1].startswith("@bob was not woken: it had no route")
    assert "a [2Jb c" in lines[0] and all(line.isprintable() for line in lines)


@pytest.mark.parametrize(
    ("signal", "state", "expected_phrase"),
    [
        (AgentSignal.TURN_ENDED, "completed", "its turn completed"),
        (AgentSignal.TURN_INTERRUPTED, "interrupted", "a person interrupted its turn"),
    ],
)
async def test_trace_and_status_follow_each_turn(
    testbed, get_trace, signal, state, expected_phrase
):
    async def get_answer(key):
        return "\n".join(entry.answer for entry in (await get_trace(key)).entries)

    async def get_counters():
        status = await testbed.team.status()
        (route,) = [route for agent in status.agents for route in agent.routes]
        totals = {name: getattr(status, name) for name in (*TURN_COUNTERS, "wakes", "delivered")}
        assert totals == {name: getattr(route, name) for name in totals}
        return {
            name: count for name, count in (totals | {"sending": route.sending}).items() if count
        }

    await testbed.subscribe_harness("@bob")
    mail = await send_message(testbed.alice)
    await testbed.run_until_idle()
    assert await get_counters() == {"sending": True}

    await testbed.start_turn(testbed.transport.wakes[-1])
    assert await get_counters() == {"processing": 1}
    assert "its turn is processing the wake" in await get_answer(mail)
    assert "@bob is processing a wake" in await get_answer("@bob")

    await testbed.report_signal("@bob", AgentSignal.TURN_FAILED)
    assert await get_counters() == {"failed": 1}
    assert "will be repeated: its turn failed: its turn_failed hook" in await get_answer(mail)

    await testbed.advance_time(5)
    await testbed.start_turn(testbed.transport.wakes[-1])
    await testbed.report_signal("@bob", signal)
    assert await get_counters() == {"failed": 1, state: 1, "wakes": 1, "delivered": 1}
    (entry,) = (await get_trace(mail)).entries
    assert entry.outcome == "woken" and expected_phrase in entry.answer
    assert list_step_kinds(entry)[-7:] == [
        "sent",
        "processing",
        "failed",
        "attempt",
        "sent",
        "processing",
        state,
    ]


async def test_trace_of_event_dropped_from_repeat_omits_completed_turn(testbed, get_trace):
    await testbed.subscribe_harness("@bob")
    retracted, _ = [await send_message(testbed.alice) for _ in range(2)]
    for signal in (AgentSignal.TURN_FAILED, AgentSignal.TURN_ENDED):
        await testbed.advance_time(5)
        await testbed.start_turn(testbed.transport.wakes[-1])
        await testbed.report_signal("@bob", signal)
        if signal is AgentSignal.TURN_FAILED:
            await testbed.alice.retract(retracted)
    (entry,) = (await get_trace(retracted)).entries
    assert entry.outcome == "unknown" and "failed turn was not repeated" in entry.answer
    assert "completed" not in list_step_kinds(entry)
