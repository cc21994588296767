"""Traces, counters and retries follow what was recorded at the time, not the present state."""

import pytest

from tests.diagnostics.test_why import list_step_kinds, send_message
from tests.support import only_sqlite
from tests.support.testbed import SENT, UNKNOWN
from wake_daemon import NotFound, Refused
from wake_daemon.cli.status import load_task_lines
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.diagnostics.dashboard import load_task_board
from wake_daemon.diagnostics.doctor import run_checks
from wake_daemon.system import locks

REFUSED = Outcome(OutcomeKind.REFUSED, "HTTP 400")
GONE = Outcome(OutcomeKind.REFUSED, "HTTP 410", is_gone=True)
NEW_URL = "http://127.0.0.1:9/new"


async def test_own_moves_save_no_turn(testbed):
    for agent in ("@alice", "@bob"):
        await testbed.subscribe_webhook(agent, window=0)
    task = await send_message(testbed.alice, task=True)
    for state in ("Working", "Completed"):
        await testbed.run_until_idle()
        await testbed.bob.move(task, state)
    await testbed.run_until_idle()
    status = await testbed.team.status()
    assert (status.wakes, status.delivered, status.turns_saved) == (3, 3, 0)


async def test_task_answer_ignores_self_authored_move(testbed, get_trace):
    await testbed.subscribe_webhook("@alice")
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Working")
    await testbed.run_until_idle()
    assert (await get_trace(task)).answer.startswith("@alice was woken")


async def test_digest_for_person_saves_no_turn(testbed):
    await testbed.subscribe_webhook("@bob", format="text")
    for _ in range(3):
        await send_message(testbed.alice)
    await testbed.run_until_idle()
    status = await testbed.team.status()
    assert (status.wakes, status.delivered, status.turns_saved) == (1, 3, 0)


@pytest.mark.parametrize("outcome", [SENT, UNKNOWN])
async def test_mail_read_during_attempt_is_traced_in_order(testbed, get_trace, outcome):
    async def read_before_answer(wake):
        testbed.clock.advance(1)
        await testbed.bob.mark_read(message)
        testbed.clock.advance(1)
        return outcome

    await testbed.subscribe_webhook("@bob")
    await testbed.team.pause("@bob")
    earlier, message = await send_message(testbed.alice), await send_message(testbed.alice)
    await testbed.advance_time(1)
    await testbed.bob.mark_read(earlier)
    await testbed.team.resume("@bob")
    testbed.transport.response = read_before_answer
    await testbed.advance_time(5)

    (entry,) = (await get_trace(message)).entries
    if outcome is SENT:
        assert list_step_kinds(entry)[-3:] == ["attempt", "read", "sent"]
    else:
        assert list_step_kinds(entry)[-4:] == ["attempt", "read", "unknown", "dropped"]
        assert entry.outcome == "unknown" and entry.answer.startswith("@bob may have been woken")
    # It left the same digest before that attempt, so it is the only turn that was saved.
    assert (await get_trace(earlier)).answer == "@bob was not woken: already read"
    assert (await testbed.team.status()).turns_saved == 1


@pytest.mark.parametrize("change", ["unsubscribe", "unsubscribe unobserved", "other filter"])
async def test_filter_rejection_survives_subscription_change(testbed, get_trace, change):
    ids = await testbed.subscribe_webhook("@bob", filters={"priority": "high"})
    await testbed.advance_time(1)
    message = await send_message(testbed.alice)
    await testbed.advance_time(2, stride=1)
    if change == "other filter":
        filters = {"senderFilter": ["@carol"]}
        await testbed.team.subscriptions("@bob").update(ids["SENT_TO_ME"], filters=filters)
    else:
        await testbed.team.unsubscribe("@bob")
    if change != "unsubscribe unobserved":
        await testbed.advance_time(1)
    answer = (await get_trace(message)).answer
    assert "the priority filter rejects it" in answer and answer.endswith("have changed since")
    await testbed.advance_time(1)
    testbed.clock.advance(8 * 86400)
    await testbed.daemon.prune_history()
    assert await testbed.run_sql("SELECT 1 FROM past_subscriptions", store="ledger") == []
    assert "older than keep_history" in (await get_trace(message)).answer


async def test_missing_route_stays_the_cause_after_subscribing(testbed, get_trace):
    await testbed.subscribe_webhook("@bob")
    await testbed.advance_time(1)
    await testbed.team.unsubscribe("@bob")
    await testbed.advance_time(1)
    message = await send_message(testbed.alice)
    await testbed.advance_time(1)
    await testbed.bob.mark_read(message)
    await testbed.subscribe_webhook("@bob")
    await testbed.advance_time(1)
    assert "it had no route at the time" in (await get_trace(message)).answer


@only_sqlite
@pytest.mark.parametrize("paused", [[None], ["@bob"], [None, "@bob"]])
async def test_suggested_resume_commands_deliver_the_wake(testbed, get_trace, paused):
    await testbed.subscribe_webhook("@bob")
    for agent in paused:
        await testbed.team.pause(agent)
    message = await send_message(testbed.alice)
    await testbed.run_until_idle()
    commands = (await get_trace(message)).answer.split("`")[1::2]
    assert commands == (await get_trace("@bob")).answer.split("`")[1::2]
    for command in commands:
        assert testbed.list_wakes("@bob") == []
        await testbed.team.resume(*command.split()[2:])
        await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [message]


async def test_trace_shows_pending_moves_after_log_compaction(testbed, get_trace):
    for agent in ("@alice", "@bob"):
        await testbed.subscribe_webhook(agent)
    await testbed.team.pause("@alice")
    task = await send_message(testbed.alice, task=True)
    for state in ("Working", "Completed"):
        await testbed.advance_time(1)
        await testbed.bob.move(task, state)
    await testbed.advance_time(1)
    before = await get_trace(task)
    await testbed.run_sql("DELETE FROM GraphLog WHERE entity_type = 'task_state_changed'")
    after = await get_trace(task)
    assert after.answer == before.answer and after.answer.startswith("@alice has not been woken")
    assert [each.outcome for each in after.entries].count("waiting") == 2


@pytest.mark.parametrize("outcome", [REFUSED, GONE])
async def test_retry_follows_route_change_or_keeps_the_wake(testbed, get_trace, outcome):
    await testbed.subscribe_webhook("@alice")
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Rejected")
    testbed.transport.response = outcome
    await testbed.advance_time(1)
    testbed.transport.response = SENT
    await testbed.team.unsubscribe("@alice")
    await testbed.advance_time(1)
    (dead_wake,) = await testbed.team.dead()
    assert await testbed.team.retry() == []
    with pytest.raises(Refused, match="no subscription that matches"):
        await testbed.team.retry([dead_wake.event_id])
    await testbed.advance_time(1)
    assert await testbed.team.dead() == [dead_wake]
    assert "give it a route" in (await get_trace(task)).answer

    await testbed.subscribe_webhook("@alice", webhook=NEW_URL)
    assert await testbed.team.retry() == [dead_wake.event_id]
    await testbed.advance_time(1)
    ((move_id, _),) = await testbed.list_task_moves()
    (wake,) = testbed.list_wakes("@alice")
    assert (wake.destination.address, testbed.list_delivered_ids("@alice")) == (NEW_URL, [move_id])
    assert (await get_trace(move_id, "@alice")).answer.startswith("@alice was woken")


@only_sqlite
async def test_retracted_task_is_closed_on_the_board(testbed):
    await testbed.alice.retract(await send_message(testbed.alice, task=True))
    assert [card.state for card in (await load_task_board(testbed.team.stores)).tasks] == [
        "Canceled"
    ]


@only_sqlite
async def test_deferred_claim_is_not_traced_as_waiting(testbed, get_trace):
    await testbed.subscribe_webhook("@alice", for_model=True)
    task = await send_message(testbed.alice, task=True)
    await testbed.bob.move(task, "Working")
    await testbed.run_until_idle()
    assert (await get_trace(task, "@alice")).entries[-1].outcome == "deferred"


async def test_stall_is_traced_and_reaches_a_person_once(testbed, get_trace):
    await testbed.subscribe_webhook("@alice", format="text", alerts=True)
    task = await send_message(testbed.alice, task=True)
    await testbed.team.report("@bob", "idle")
    timer = await testbed.bob.schedule_message("@bob", "Check the build", delay="1d")
    await testbed.advance_time(1800, stride=300)
    assert "@bob has a pending timer" in (await get_trace(task)).answer

    await testbed.bob.cancel_schedule(timer.schedule_id)
    with pytest.raises(NotFound, match="it was canceled"):
        await get_trace(timer.schedule_id)
    await testbed.advance_time(2400, stride=300)
    assert "the operator has an alert" in (await get_trace(task)).answer
    (finding,) = [each async for each in run_checks(testbed.team.stores) if each.area == "alert"]
    assert finding.fix.startswith(f"Reassign it with `wake-daemon task assign {task}")

    await testbed.alice.move(task, "Canceled")
    await testbed.advance_time(180)
    started, ended = [
        queued.event.payload["text"]
        for wake in testbed.list_wakes("@alice")
        for queued in wake.events
    ]
    assert "has stalled" in started and "because the Task is now Canceled" in ended


@only_sqlite
async def test_status_lists_questions_and_failed_tasks(testbed):
    for subject, state in (("Parser", "InputRequired"), ("Lexer", "Failed"), ("Docs", "Completed")):
        task = (await testbed.alice.send("@bob", subject, task=True)).message_id
        await testbed.bob.move(task, "Working")
        await testbed.bob.move(task, state)
    question, failure = await load_task_lines(testbed.team, await testbed.team.status())
    assert '@bob asks @alice about "Parser"' in question
    assert '"Lexer" is Failed' in failure


@only_sqlite
async def test_assign_warns_only_if_the_agent_has_no_route(testbed):
    await testbed.subscribe_webhook("@bob")
    assigned = await testbed.alice.assign_task(
        await send_message(testbed.alice, task=True), "carol"
    )
    assert assigned.warning.startswith("@carol has no route")
    assert (await testbed.alice.assign_task(assigned.task_id, "@bob")).warning is None


async def test_agent_answer_names_the_route_that_woke_it(testbed):
    for name, trigger in (
        ("a", "PERMISSION_GRANTED"),
        ("b", "SENT_TO_ME"),
        ("c", "HEARTBEAT_PULSE"),
    ):
        await testbed.subscribe_webhook("@bob", webhook=f"http://{name}.test", triggers=[trigger])
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    with locks.lock_state_directory(testbed.team.stores.settings.state_dir):
        assert "http://b.test" in (await testbed.team.explain_delivery("@bob")).answer
