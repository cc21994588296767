"""The list of what needs the operator."""

from tests.support import only_sqlite
from tests.support.testbed import RETRY, SENT
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.diagnostics import attention

REFUSED = Outcome(OutcomeKind.REFUSED, "HTTP 400")


async def list_items(testbed):
    """The testbed's daemon holds no lock, so it counts as not running."""
    return [item for item in (await testbed.team.get_attention()).items if item.kind != "daemon"]


async def list_kinds(testbed):
    return [item.kind for item in await list_items(testbed)]


async def ask_question(testbed, subject="Job"):
    task_id = (await testbed.alice.send("@bob", subject, task=True)).message_id
    await testbed.bob.move(task_id, "Working")
    await testbed.bob.move(task_id, "InputRequired", note="Which branch?")
    return task_id


async def test_missing_daemon_is_the_only_item_of_a_new_team(testbed):
    (item,) = (await testbed.team.get_attention()).items
    assert (item.problem, item.remedy) == (
        "no daemon is running",
        "start one with `wake-daemon run`",
    )


async def test_question_is_listed_until_answered(testbed):
    await testbed.subscribe_webhook("@bob")
    subject = '👩‍💻 "quoted" C:\\path مرحبا'
    task_id = await ask_question(testbed, subject)
    (item,) = await list_items(testbed)
    assert (item.kind, item.task_id, item.agent) == ("question", task_id, "@bob")
    assert item.messages[0].subject == subject and "Which branch" not in repr(item)
    await testbed.alice.move(task_id, "Working")
    assert await list_kinds(testbed) == []


@only_sqlite
async def test_questions_past_the_limit_are_reported(testbed, monkeypatch):
    monkeypatch.setattr(attention, "MAX_ITEMS_PER_KIND", 1)
    await testbed.subscribe_webhook("@bob")
    for has_more in (False, True):
        await ask_question(testbed)
        assert await list_kinds(testbed) == ["question"]
        assert (await testbed.team.get_attention()).more == has_more


async def test_stalled_task_is_listed_until_it_moves(testbed):
    await testbed.restart_daemon(stall_timeout=5)
    await testbed.subscribe_webhook("@bob")
    await testbed.team.report("@bob", "idle")
    task_id = (await testbed.alice.send("@bob", "Job", task=True)).message_id
    await testbed.advance_time(30, stride=3)
    (item,) = await list_items(testbed)
    assert (item.kind, item.task_id, item.actions) == ("stalled", task_id, ["assign", "cancel"])
    await testbed.bob.move(task_id, "Working")
    assert await list_kinds(testbed) == []  # before the next stall check


async def test_dead_wakes_name_their_mail(testbed, monkeypatch):
    await testbed.subscribe_webhook("@bob", window=0)
    testbed.transport.response = REFUSED
    for subject in ("First", "Second", "Third"):
        await testbed.alice.send("@bob", subject)
        await testbed.advance_time(1)
    items = await list_items(testbed)
    assert [item.messages[0].subject for item in items] == ["First", "Second", "Third"]
    assert len({item.since for item in items}) == 3
    assert not (await testbed.team.get_attention()).more
    monkeypatch.setattr(attention, "MAX_ITEMS_PER_KIND", 2)
    assert (await testbed.team.get_attention()).more
    await testbed.team.dismiss()
    assert await list_kinds(testbed) == []


@only_sqlite
async def test_disabled_route_is_resolved_by_resuming_its_agent(testbed):
    await testbed.subscribe_webhook("@bob")
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 410", is_gone=True)
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    (item,) = await list_items(testbed)
    assert (item.kind, item.agent, item.actions) == ("disabled", "@bob", ["resume"])


@only_sqlite
async def test_dialog_is_listed_once_before_and_after_its_alert(testbed):
    await testbed.team.report("@bob", "blocked", "a permission dialog", lease=3600)
    for seconds in (0, 600):
        await testbed.advance_time(seconds, stride=300)
        assert await list_kinds(testbed) == ["blocked"]


@only_sqlite
async def test_failed_turn_and_failed_attempt_are_listed_until_recovery(testbed):
    await testbed.subscribe_harness("@bob")
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.transport.attempts[-1])
    await testbed.report_signal("@bob", AgentSignal.TURN_FAILED)
    await testbed.subscribe_webhook("@carol")
    await testbed.alice.send("@carol", "Hello")
    testbed.transport.response = RETRY
    await testbed.run_until_idle()
    assert {(item.kind, item.agent, *item.actions) for item in await list_items(testbed)} == {
        ("failing", "@bob", "resume"),
        ("failing", "@carol", "resume"),
    }
    testbed.transport.response = SENT
    await testbed.team.resume()
    await testbed.run_until_idle()
    assert await list_kinds(testbed) == []


@only_sqlite
async def test_team_budget_is_resolved_by_resuming_the_team(testbed):
    await testbed.restart_daemon(team_budget=1, gap=0)
    await testbed.subscribe_webhook("@bob")
    for _ in range(2):
        await testbed.alice.send("@bob", "Hello")
        await testbed.run_until_idle()
    (item,) = await list_items(testbed)
    assert (item.kind, item.agent, item.actions) == ("budget", None, ["resume"])
    await testbed.team.resume(item.agent)
    assert await list_kinds(testbed) == []


@only_sqlite
async def test_unrouted_and_paused_agents_are_listed_only_with_mail(testbed):
    await testbed.subscribe_webhook("@carol")
    await testbed.team.pause("@carol")
    assert await list_kinds(testbed) == []
    await testbed.alice.send("AGENT:*", "Hello")
    await testbed.run_until_idle()
    assert [(item.kind, item.agent) for item in await list_items(testbed)] == [
        ("unrouted", "@bob"),
        ("paused", "@carol"),
    ]
