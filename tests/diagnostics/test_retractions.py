"""The ledger keeps copies of a sender's text, and no view shows them after a retraction."""

import pytest

from tests.support import only_sqlite
from tests.support.testbed import SENT
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.diagnostics.dashboard import load_overview, load_timeline

OUTPUT = 'exit status 1: "hunter2"'


async def list_leaking_views(testbed, *trace_ids):
    team = testbed.team
    overview, timeline = await load_overview(team.stores), await load_timeline(team.stores)
    views = {
        "status": overview.status,
        "attention": overview.attention,
        "dead": await team.dead(),
        "timeline": timeline,
        "activity": await team.get_activity(),
    }
    for key in {*trace_ids, *(entry.about for entry in timeline)}:
        views[f"why {key}"] = await team.explain_delivery(key)
    return {name for name, view in views.items() if "hunter2" in repr(view)}


@pytest.mark.parametrize(
    ("outcome", "view"),
    [
        (Outcome(OutcomeKind.RETRY, OUTPUT), "status"),
        (Outcome(OutcomeKind.UNKNOWN, OUTPUT, is_failed_turn=True), "status"),
        (Outcome(OutcomeKind.REFUSED, OUTPUT), "dead"),
    ],
    ids=["retry", "failed turn", "dead"],
)
async def test_command_output_is_hidden_after_retraction(testbed, outcome, view):
    await testbed.subscribe_webhook("@bob")
    testbed.transport.response = outcome
    sent = await testbed.alice.send("@bob", "Subject")
    await testbed.run_until_idle()
    expected = {view, "attention", "timeline", "activity", "why @bob"}
    assert await list_leaking_views(testbed, "@bob") >= expected
    await testbed.alice.retract(sent.message_id)
    assert await list_leaking_views(testbed, "@bob") == set()
    await testbed.advance_time(60)
    assert await list_leaking_views(testbed, "@bob") == set()


@only_sqlite
async def test_command_output_in_a_past_alert_is_hidden(testbed):
    async def fail_for_bob(wake):
        return Outcome(OutcomeKind.RETRY, OUTPUT) if wake.agent == "@bob" else SENT

    await testbed.restart_daemon(held_alert=2)
    await testbed.subscribe_webhook("@bob")
    await testbed.subscribe_webhook("@ops", alerts=True)
    testbed.transport.response = fail_for_bob
    sent = await testbed.alice.send("@bob", "Subject")
    await testbed.advance_time(4)
    assert "hunter2" in repr(testbed.list_wakes("@ops")[0].events)
    await testbed.alice.retract(sent.message_id)
    assert await list_leaking_views(testbed) == set()


@only_sqlite
async def test_subject_in_stall_notices_is_hidden_after_retraction(testbed):
    await testbed.subscribe_webhook("@alice")
    await testbed.subscribe_webhook("@ops", alerts=True)
    await testbed.team.report("@bob", "gone")
    task_id = (await testbed.alice.send("@bob", "hunter2", task=True)).message_id
    await testbed.advance_time(900, stride=150)
    assert await list_leaking_views(testbed, task_id) >= {"status", "timeline", f"why {task_id}"}
    await testbed.alice.retract(task_id)
    assert await list_leaking_views(testbed, task_id) == set()
