"""A model route's wake carries texts, marks mail read, and defers claims and grouped results."""

import json
import random

import pytest

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT, UNKNOWN, list_source_ids
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.digest_body import encode_digest
from wake_daemon.core.model_prompt import MAX_PROMPT_BYTES, render_wake
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.engine import read_marker
from wake_daemon.store.ledger import read_marks

OTHER_URL = "http://127.0.0.1:9/other"


@pytest.fixture
async def subscription_ids(testbed):
    """Those of a model route of @alice, whose wakes no gap delays."""
    await testbed.restart_daemon(gap=0, urgent_gap=0)
    subscription_ids = await testbed.subscribe_webhook("@alice", for_model=True)
    await testbed.run_until_idle()
    return subscription_ids


async def start_tasks(testbed, task_count=1, **options):
    """Send Tasks from @alice, which @bob claims."""
    task_ids = []
    for index in range(task_count):
        sent = await testbed.alice.send("@bob", f"Job {index}", task=True, **options)
        await testbed.bob.move(sent.message_id, "Working")
        task_ids.append(sent.message_id)
    await testbed.run_until_idle()
    return task_ids


def list_new_states(wake):
    return [queued.event.payload.get("newState") for queued in wake.events]


async def is_read(mailbox, sent):
    return bool((await mailbox.get(sent.message_id)).read_at)


async def test_only_mail_that_was_carried_whole_is_marked_read(testbed, subscription_ids):
    direct = await testbed.bob.send("@alice", "Direct", "first\nsecond")
    broadcast = await testbed.bob.send("AGENT:*", "Broadcast", "third")
    oversized = await testbed.bob.send("@alice", "Oversized", "x" * MAX_PROMPT_BYTES)
    quiet = await testbed.bob.send("@alice", "Quiet", "fourth", quiet=True)
    await testbed.run_until_idle()
    (wake,) = testbed.transport.wakes
    prompt = json.loads(encode_digest(wake))["payload"]["prompt"]
    assert "\n  | first\n  | second\n" in prompt and "\n  | third\n" in prompt
    assert f"({oversized.message_id}) [text not included" in prompt
    assert "1 unread quiet" in prompt and "fourth" not in prompt
    flags = [await is_read(testbed.alice, sent) for sent in (direct, broadcast, oversized, quiet)]
    assert flags == [True, True, False, False]
    assert not await is_read(testbed.carol, broadcast)


@only_sqlite
@pytest.mark.parametrize("failure", [RETRY, UNKNOWN], ids=["retry", "unknown"])
async def test_mail_stays_unread_until_the_receiver_accepts(testbed, subscription_ids, failure):
    testbed.transport.response = failure
    sent = await testbed.bob.send("@alice", "Hello", "text")
    await testbed.run_until_idle()
    assert not await is_read(testbed.alice, sent)
    testbed.transport.response = SENT
    await testbed.advance_time(1)
    assert await is_read(testbed.alice, sent)


@only_sqlite
@pytest.mark.parametrize("destination", [{"webhook": OTHER_URL}, {"command": "true"}], ids=str)
async def test_other_routes_get_no_text_and_defer_nothing(testbed, destination):
    await testbed.team.subscribe("@alice", window=0, **destination)
    task = (await testbed.alice.send("@bob", "secret", task=True, task_group="g")).message_id
    await testbed.bob.move(task, "Working", note="secret")
    await testbed.run_until_idle()
    sent = await testbed.bob.send("@alice", "Hello", "secret")
    await testbed.run_until_idle()
    assert len(testbed.transport.wakes) == 2 and not await is_read(testbed.alice, sent)
    for wake in testbed.transport.wakes:
        assert b"secret" not in encode_digest(wake)
        assert "an instruction. Read your mail with" in render_wake(wake).text


async def test_marks_survive_a_crash_and_wake_no_second_route(
    testbed, subscription_ids, monkeypatch
):
    async def skip_marks(*_):
        return 1

    await testbed.subscribe_webhook("@alice", webhook=OTHER_URL, for_model=True)
    sent = await testbed.bob.send("@alice", "Hello", "text")
    with monkeypatch.context() as patch:
        patch.setattr(read_marker, "apply_read_marks", skip_marks)
        await testbed.advance_time(30)
    assert len(testbed.transport.wakes) == 1 and not await is_read(testbed.alice, sent)
    unknown_mark = read_marks.ReadMark("@alice", "MESSAGE:deleted")
    await testbed.team.stores.ledger.run_write(read_marks.add_marks, [unknown_mark])
    await testbed.restart_daemon()
    await testbed.run_until_idle()
    assert await is_read(testbed.alice, sent)
    assert await testbed.run_sql("SELECT * FROM read_marks", store="ledger") == []


async def test_claim_raises_no_alert_and_joins_the_next_wake(testbed, subscription_ids):
    await testbed.team.report("@alice", "gone", lease=3600)
    await start_tasks(testbed)
    await testbed.restart_daemon()
    for seconds in (600, 86_400):
        testbed.clock.advance(seconds)
        await testbed.run_until_idle()
    status = await testbed.team.status()
    assert (status.waiting, status.alerts) == (0, [])
    ((move_id, _),) = await testbed.list_task_moves()
    assert move_id not in list_source_ids(*testbed.transport.attempts)
    sent = await testbed.bob.send("@alice", "Hello")
    await testbed.run_until_idle()
    assert list_source_ids(testbed.transport.wakes[-1]) == [move_id, sent.message_id]


@only_sqlite
async def test_claim_is_deferred_again_if_what_released_it_is_stale(testbed, subscription_ids):
    await start_tasks(testbed)
    await testbed.team.report("@alice", "busy")
    sent = await testbed.bob.send("@alice", "Hello")
    await testbed.run_until_idle()
    await testbed.alice.mark_read(sent.message_id)
    await testbed.team.report("@alice", "idle")
    await testbed.run_until_idle()
    assert not testbed.transport.attempts and (await testbed.team.status()).waiting == 0
    ((move_id, _),) = await testbed.list_task_moves()
    (entry,) = (await build_trace(testbed.team.stores, move_id, "@alice")).entries
    assert "was not woken for it" in entry.answer and entry.steps[-1].kind == "deferred"


async def test_deferred_claim_follows_its_subscription(testbed, subscription_ids):
    (task,) = await start_tasks(testbed)
    for key in subscription_ids.values():
        await testbed.team.subscriptions("@alice").update(key, metadata={"url": OTHER_URL})
    await testbed.run_until_idle()
    assert not testbed.transport.attempts
    await testbed.bob.move(task, "Completed")
    await testbed.run_until_idle()
    (wake,) = testbed.transport.wakes
    assert wake.destination.address == OTHER_URL
    assert list_new_states(wake) == ["Working", "Completed"]


@only_sqlite
async def test_deferred_claim_is_dropped_with_its_subscription(testbed, subscription_ids):
    await start_tasks(testbed)
    await testbed.team.unsubscribe("@alice")
    await testbed.run_until_idle()
    rows = await testbed.run_sql("SELECT dropped, is_deferred FROM events", store="ledger")
    assert rows == [("unsubscribed", 0)]


@only_sqlite
async def test_claim_keeps_its_event_id_after_a_failed_turn(testbed):
    await testbed.subscribe_harness("@alice")
    await start_tasks(testbed)
    sent = await testbed.bob.send("@alice", "Hello")
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.transport.wakes[0])
    await testbed.bob.retract(sent.message_id)
    await testbed.report_signal("@alice", AgentSignal.TURN_FAILED)
    await testbed.advance_time(10)
    first, repeat = testbed.transport.wakes
    assert (repeat.id, list_new_states(repeat)) == (first.id, ["Working"])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
async def test_five_tasks_in_a_group_cost_one_wake(testbed, subscription_ids, seed):
    rng, moves = random.Random(seed), {}
    for index in range(5):
        sent = await testbed.alice.send("@bob", f"Job {index}", task=True, task_group="review")
        moves[sent.message_id] = [("Completed", f"result {index}"), ("Working", "")]
    await testbed.alice.send("@bob", "Other", task=True, task_group="other")
    await testbed.carol.send("@bob", "Other", task=True, task_group="review")
    while task_ids := [key for key in moves if moves[key]]:
        assert not testbed.transport.attempts
        state, note = moves[task := rng.choice(task_ids)].pop()
        await testbed.bob.move(task, state, note=note)
        await testbed.run_until_idle()
    (wake,) = testbed.transport.wakes
    text = render_wake(wake).text
    for index, task in enumerate(moves):
        assert f'"Job {index}" ({task}) moved from Working to Completed by @bob\n' in text
        assert f"\n  | result {index}\n" in text
    assert (await testbed.team.status()).turns_saved == 9


@only_sqlite
@pytest.mark.parametrize("state", ["Failed", "InputRequired", "Expired"])
async def test_failure_question_or_expiry_in_a_group_wakes_at_once(
    testbed, subscription_ids, state
):
    completed, _ = await start_tasks(testbed, 2, task_group="g")
    (task,) = await start_tasks(testbed, task_group="g", ttl=5)
    await testbed.bob.move(completed, "Completed")
    await testbed.run_until_idle()
    if state == "Expired":
        testbed.clock.advance(10)
    else:
        await testbed.bob.move(task, state)
    await testbed.run_until_idle()
    (wake,) = testbed.transport.wakes
    assert list_new_states(wake)[3:] == ["Completed", state]


async def test_own_cancel_of_the_last_task_releases_the_results(testbed, subscription_ids):
    (completed,) = await start_tasks(testbed, task_group="g")
    others = [await testbed.alice.send("@bob", "Job", task=True, task_group="g") for _ in range(2)]
    await testbed.bob.move(completed, "Completed")
    for other in others:
        await testbed.run_until_idle()
        assert not testbed.transport.attempts
        await testbed.alice.move(other.message_id, "Canceled")
    await testbed.run_until_idle()
    (wake,) = testbed.transport.wakes
    assert list_new_states(wake) == ["Working", "Completed"]
    assert (await testbed.team.status()).turns_saved == 1


@only_sqlite
@pytest.mark.parametrize(("outcome", "expected_count"), [(RETRY, 1), (UNKNOWN, 0)])
async def test_own_move_and_possible_arrival_save_no_turn(testbed, outcome, expected_count):
    await testbed.subscribe_webhook("@alice")
    testbed.transport.response = outcome
    task = await testbed.alice.send("@bob", "Job", task=True)
    await testbed.alice.move(task.message_id, "Canceled")
    sent = await testbed.bob.send("@alice", "Hello")
    await testbed.run_until_idle()
    await testbed.alice.mark_read(sent.message_id)
    await testbed.advance_time(2)
    status = await testbed.team.status()
    assert (status.dropped, status.turns_saved) == (2, expected_count)


async def test_model_route_waits_for_the_turn_on_another_route(testbed):
    await testbed.subscribe_harness("@alice")
    await testbed.bob.send("@alice", "Hello")
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.transport.wakes[0])
    await testbed.subscribe_webhook("@alice", for_model=True)
    await testbed.run_until_idle()
    assert len(testbed.transport.attempts) == 1
    await testbed.report_signal("@alice", AgentSignal.TURN_ENDED)
    await testbed.run_until_idle()
    assert len(testbed.transport.attempts) == 2


@only_sqlite
async def test_own_cancel_is_not_announced_after_a_crash(testbed, subscription_ids):
    (completed,) = await start_tasks(testbed, task_group="g")
    canceled = (await testbed.alice.send("@bob", "Job", task=True, task_group="g")).message_id
    await testbed.bob.move(completed, "Completed")
    await testbed.run_until_idle()
    await testbed.alice.move(canceled, "Canceled")
    await testbed.daemon.log_source.run_step()
    await testbed.restart_daemon()  # after the claim, and before its stale check
    await testbed.advance_time(1)
    (wake,) = testbed.transport.wakes
    assert wake.may_have_arrived and list_new_states(wake) == ["Working", "Completed"]


async def test_assign_stops_one_agent_informs_the_other_and_keeps_the_group_open(
    testbed, subscription_ids
):
    for agent in ("@bob", "@carol"):
        await testbed.subscribe_webhook(agent, for_model=True)
    await testbed.subscribe_webhook("@bob", webhook=OTHER_URL)
    completed, task = await start_tasks(testbed, 2, task_group="g")
    await testbed.bob.move(completed, "Completed", note="Done")
    await testbed.run_until_idle()
    testbed.transport.wakes.clear()
    copy = (await testbed.alice.assign_task(task, "@carol", note="Use\nthe branch")).task_id
    await testbed.run_until_idle()
    texts = {
        (wake.agent, bool(wake.content)): render_wake(wake).text for wake in testbed.transport.wakes
    }
    assert texts.keys() == {("@bob", True), ("@bob", False), ("@carol", True)}
    assert "Canceled by @alice: stop working on it\n  | Use\n" in texts["@bob", True]
    assert "Canceled by @alice\n" in texts["@bob", False]
    expected = "  | Earlier note by @alice (Working to Canceled):\n  |   Use\n  |   the branch\n"
    assert expected in texts["@carol", True]
    await testbed.carol.move(copy, "Working")
    await testbed.carol.move(copy, "Completed")
    await testbed.run_until_idle()
    (wake,) = testbed.list_wakes("@alice")
    assert list_new_states(wake).count("Completed") == 2


@only_sqlite
async def test_rejection_wakes_originator_at_once_and_expiry_stops_only_assignee(
    testbed, subscription_ids
):
    await testbed.subscribe_webhook("@bob", for_model=True)
    await start_tasks(testbed, task_group="g", ttl=5)
    task = await testbed.alice.send("@carol", "Job", task=True, task_group="g")
    await testbed.carol.move(task.message_id, "Rejected", note="No access")
    await testbed.run_until_idle()
    (wake,) = testbed.list_wakes("@alice")
    assert "Rejected by @carol\n  | No access\n" in render_wake(wake).text
    await testbed.advance_time(10, stride=10)
    for agent, suffix in (("@alice", "\n"), ("@bob", ": stop working on it\n")):
        assert f"Expired by @system{suffix}" in render_wake(testbed.list_wakes(agent)[-1]).text
