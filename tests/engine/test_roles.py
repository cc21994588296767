"""Mail to a role, and the offers of its Tasks."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.support import only_postgres, only_sqlite
from tests.support.testbed import RETRY, SENT, DaemonFixture, list_source_ids
from wake_daemon import NotFound, Refused, Unauthorized
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.events import MAIL, STALL
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.store.graph import queues

ROLE, MEMBERS = "role:reviewer", ("@bob", "@carol")


async def create_pool(testbed, *, harness=False, **options):
    await testbed.team.add_agents(*MEMBERS, role="reviewer")
    subscribe = testbed.subscribe_harness if harness else testbed.subscribe_webhook
    return {name: await subscribe(name, **options) for name in MEMBERS}


async def send_task(testbed, **options):
    sent = await testbed.alice.send(ROLE, "Review", "The diff", task=True, **options)
    await testbed.run_until_idle()
    return sent.message_id


async def end_turn(testbed, agent, signal=AgentSignal.TURN_ENDED):
    await testbed.start_turn(testbed.list_wakes(agent)[-1])
    await testbed.report_signal(agent, signal)
    await testbed.run_until_idle()


def list_events(testbed, kind=MAIL):
    """Return (agent, event) for each delivered event of `kind`."""
    return [
        (wake.agent, queued.event)
        for wake in testbed.transport.wakes
        for queued in wake.events
        if queued.event.kind == kind
    ]


def list_woken_agents(testbed):
    return [agent for agent, _ in list_events(testbed)]


async def test_message_reaches_each_member_with_own_flags(testbed):
    await create_pool(testbed)
    await testbed.team.add_agents("@alice", role="reviewer")
    await testbed.subscribe_webhook("@alice")
    sent = await testbed.alice.send(ROLE, "Hello")
    await testbed.bob.mark_read(sent.message_id)
    await testbed.run_until_idle()
    ((agent, event),) = list_events(testbed)
    assert (agent, event.source_id, event.payload["role"]) == ("@carol", sent.message_id, ROLE)
    assert [mail.read_at for mail in await testbed.carol.inbox()] == [None]


async def test_member_may_reply_to_role_mail_under_blocked_policy(testbed):
    await create_pool(testbed)
    stores = testbed.team.stores
    stores.settings = replace(stores.settings, reply_policy="blocked")
    with pytest.raises(Unauthorized):
        await testbed.bob.send("@alice", "Answer")
    await testbed.alice.send(ROLE, "Question")
    assert (await testbed.bob.send("@alice", "Answer")).status == "sent"


@only_sqlite
async def test_role_without_members_is_refused(testbed):
    await testbed.team.add_agents("@bob", role="reviewer")
    direct = await testbed.alice.send("@bob", "Job", task=True)
    for call in (
        testbed.alice.send("role:reviewr", "Hello"),
        testbed.alice.schedule_message("role:reviewr", "Hello", delay=60),
        testbed.alice.assign_task(direct.message_id, "role:reviewr"),
    ):
        with pytest.raises(Refused, match=r"no agent is a member .*role:reviewer"):
            await call
    for role in ("", "two words", "@bob", "Reviewer"):
        with pytest.raises(Refused, match="role"):
            await testbed.team.add_agents("@dana", role=role)
    assert "@dana" not in [agent.id for agent in await testbed.team.agents()]
    with pytest.raises(NotFound, match="not a member"):
        await testbed.team.remove_role_member("@carol", "reviewer")


async def test_task_costs_one_wake_and_only_member_claims_it(testbed):
    await create_pool(testbed, for_model=True)
    await testbed.team.add_agents("@dana")
    task_id = await send_task(testbed)
    (wake,) = testbed.transport.wakes
    assert (wake.agent, list_source_ids(wake)) == ("@bob", [task_id])
    prompt = render_wake(wake).text
    assert f"task move {task_id} Working --as @bob" in prompt and "| The diff" in prompt
    assert [mail.message_id for mail in await testbed.carol.list_open_tasks()] == [task_id]
    outsider = testbed.team.mailbox("@dana")
    assert (await outsider.claim_task()).task_id is None
    for call in (outsider.move(task_id, "Working"), outsider.get(task_id)):
        with pytest.raises(Unauthorized):
            await call
    await testbed.carol.move(task_id, "Working")
    await testbed.advance_time(300)
    assert len(testbed.transport.wakes) == 1
    assert (len(await testbed.bob.inbox()), len(await testbed.carol.inbox())) == (0, 1)
    assert [mail.message_id for mail in await testbed.carol.list_open_tasks()] == [task_id]


@only_sqlite
async def test_offer_goes_to_idle_member_with_fewest_open_tasks(testbed):
    await create_pool(testbed, window=0)
    await testbed.alice.send("@bob", "Other job", task=True)
    await send_task(testbed)
    await testbed.team.report("@carol", "busy")
    await testbed.alice.send("@bob", "Other job", task=True)
    await send_task(testbed)
    offers = [agent for agent, event in list_events(testbed) if "role" in event.payload]
    assert offers == ["@carol", "@bob"]


async def test_unobserved_offer_moves_after_minute_then_stalls(testbed):
    subscriptions = await create_pool(testbed)
    await testbed.subscribe_webhook("@alice")
    task_id = await send_task(testbed)
    await testbed.restart_daemon()
    await testbed.advance_time(59)
    assert list_woken_agents(testbed) == ["@bob"]
    await testbed.advance_time(1)
    assert list_woken_agents(testbed) == ["@bob", "@carol"]
    assert "offered to @carol" in (await build_trace(testbed.team.stores, task_id)).answer
    for name, event_count in (("@bob", 0), ("@carol", 1)):
        resynced = await testbed.team.resync(subscriptions[name]["SENT_TO_ME"])
        assert resynced.events_replayed == event_count
    await testbed.advance_time(1500, stride=100)
    assert list_woken_agents(testbed) == ["@bob", "@carol"]
    ((agent, notice),) = list_events(testbed, STALL)
    assert agent == "@alice" and f"no member of {ROLE}" in notice.payload["text"]
    status = await testbed.team.status()
    assert any(task_id in alert.text for alert in status.alerts)
    assert [(role.id, role.submitted_count) for role in status.roles] == [(ROLE, 1)]
    offers = (await testbed.team.get_task(task_id)).offers
    assert [(offer.agent, offer.state) for offer in offers] == [(n, "declined") for n in MEMBERS]


@only_sqlite
@pytest.mark.parametrize("signal", [AgentSignal.TURN_ENDED, AgentSignal.TURN_FAILED])
async def test_observed_offer_moves_when_turn_ends_without_claim(testbed, signal):
    await create_pool(testbed, harness=True)
    await send_task(testbed)
    await testbed.advance_time(120)
    assert list_woken_agents(testbed) == ["@bob"]
    await end_turn(testbed, "@bob", signal)
    await testbed.advance_time(120)
    assert list_woken_agents(testbed) == ["@bob", "@carol"]


@only_sqlite
async def test_task_waits_for_free_member(testbed):
    await create_pool(testbed, harness=True)
    task_ids = [await send_task(testbed) for _ in range(3)]
    assert list_woken_agents(testbed) == ["@bob", "@carol"]
    await testbed.carol.move(task_ids[1], "Working")
    await testbed.carol.move(task_ids[1], "Completed")
    await end_turn(testbed, "@carol")
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@carol") == task_ids[1:]


@only_sqlite
async def test_member_that_claimed_another_task_gets_offer_again(testbed):
    await testbed.team.add_agents("@bob", role="reviewer")
    await testbed.subscribe_harness("@bob")
    task_id = await send_task(testbed)
    testbed.clock.advance(1)
    urgent_id = await send_task(testbed, priority="high")
    assert (await testbed.bob.claim_task()).task_id == urgent_id
    await testbed.bob.move(urgent_id, "Completed")
    await end_turn(testbed, "@bob")  # the read mark of the first offer must not hide the second
    await testbed.advance_time(60)
    await end_turn(testbed, "@bob")
    await testbed.advance_time(180)
    assert testbed.list_delivered_ids("@bob") == [task_id, f"{task_id}:offer:2"]


@only_sqlite
@pytest.mark.parametrize("change", ["claim", "cancel", "leave"])
async def test_pending_offer_goes_stale(testbed, change):
    await create_pool(testbed, window=30)
    task_id = await send_task(testbed)
    if change == "claim":
        await testbed.carol.claim_task()
    elif change == "cancel":
        await testbed.alice.move(task_id, "Canceled")
    else:
        await testbed.team.remove_role_member("@bob", "reviewer")
    await testbed.advance_time(50)
    assert list_woken_agents(testbed) == (["@carol"] if change == "leave" else [])


@only_sqlite
async def test_offer_leaves_failing_member_but_waits_for_last_one(testbed):
    await create_pool(testbed)
    testbed.transport.response = RETRY
    task_id = await send_task(testbed)
    await testbed.advance_time(300)
    testbed.transport.response = SENT
    await testbed.advance_time(60)
    assert [(agent, event.source_id) for agent, event in list_events(testbed)] == [
        ("@carol", task_id)
    ]


@only_sqlite
async def test_offer_skips_gone_and_paused_members_and_its_sender(testbed):
    await create_pool(testbed, harness=True)
    await testbed.team.add_agents("@alice", role="reviewer")
    await testbed.subscribe_harness("@alice")
    await testbed.team.report("@bob", "gone")
    await testbed.team.pause("@carol")
    await send_task(testbed)
    await testbed.team.resume("@carol")
    await testbed.run_until_idle()
    assert list_woken_agents(testbed) == ["@carol"]


async def test_requeued_task_wakes_one_member_and_no_other_model(testbed):
    await create_pool(testbed, for_model=True)
    await testbed.subscribe_webhook("@alice", for_model=True)
    task_id = await send_task(testbed)
    for worker in (testbed.bob, testbed.carol):
        await worker.claim_task(lease=100)
        await testbed.advance_time(100)
    assert [wake.agent for wake in testbed.transport.wakes] == ["@bob", "@carol", "@bob"]
    assert testbed.list_delivered_ids("@bob")[-1] == f"{task_id}:offer:2"
    assert "| The diff" in render_wake(testbed.transport.wakes[-1]).text
    await testbed.bob.claim_task(lease=100)
    await testbed.advance_time(100)
    (wake,) = testbed.list_wakes("@alice")
    assert "The Task has therefore failed" in render_wake(wake).text


@only_sqlite
@pytest.mark.parametrize("to", ["@bob", "AGENT:*"])
async def test_requeue_of_other_task_wakes_its_recipient(testbed, to):
    await testbed.subscribe_webhook("@bob", for_model=True)
    await testbed.alice.send(to, "Job", task=True)
    await testbed.bob.claim_task(lease=100)
    await testbed.advance_time(100)
    (wake,) = testbed.transport.wakes
    assert "because the lease of @bob expired" in render_wake(wake).text


@only_sqlite
@pytest.mark.parametrize(("lease", "expected"), [(None, ["@bob"]), ("1h", [])])
async def test_claimed_task_stalls_on_its_assignee_unless_leased(testbed, lease, expected):
    await create_pool(testbed)
    await send_task(testbed)
    await testbed.bob.claim_task(lease=lease)
    for name in MEMBERS:
        await testbed.team.report(name, "idle")
    await testbed.advance_time(700, stride=100)
    assert [agent for agent, _ in list_events(testbed, STALL)] == expected


@only_sqlite
async def test_role_that_lost_its_members_is_reported(testbed):
    await create_pool(testbed)
    await testbed.subscribe_webhook("@alice")
    await send_task(testbed)
    await testbed.team.remove_role_member("@carol", ROLE)
    await testbed.team.remove_agent("@bob")
    await testbed.advance_time(120)
    ((agent, notice),) = list_events(testbed, STALL)
    assert agent == "@alice" and f"{ROLE} has no member" in notice.payload["text"]


@only_sqlite
async def test_task_group_of_role_wakes_originator_once(testbed):
    await create_pool(testbed)
    await testbed.subscribe_webhook("@alice", for_model=True)
    direct = await testbed.alice.send("@bob", "Review", task=True, task_group="batch")
    await testbed.alice.assign_task(direct.message_id, ROLE)
    await send_task(testbed, task_group="batch")
    for worker in (testbed.bob, testbed.carol):
        assert testbed.list_wakes("@alice") == []
        await worker.move((await worker.claim_task(lease=600)).task_id, "Completed")
        await testbed.advance_time(60)
    assert len(testbed.list_wakes("@alice")) == 1


@only_sqlite
async def test_recurring_timer_skips_runs_until_its_task_is_offered(testbed):
    await create_pool(testbed)
    await testbed.team.pause()
    await testbed.alice.schedule_message(ROLE, "Review", task=True, interval=60)
    await testbed.advance_time(180)
    (task,) = await testbed.team.open_tasks()
    await testbed.alice.move(task.message_id, "Canceled")
    await testbed.team.resume()
    await testbed.advance_time(60)
    assert list_woken_agents(testbed) == ["@bob"]


@only_postgres
async def test_two_daemons_make_each_offer_once(testbed, db, tmp_path):
    await create_pool(testbed, window=0)
    async with DaemonFixture(db, tmp_path / "other") as other:
        other.transport = testbed.transport
        for fixture in (testbed, other):
            await fixture.run_until_idle()
        sent = [await testbed.alice.send(ROLE, "Review", task=True) for _ in range(6)]
        await asyncio.gather(
            *(each.daemon.sources["offers"].run_step() for each in (testbed, other))
        )
        for fixture in (testbed, other):
            await fixture.run_until_idle()
    assert sorted(list_source_ids(*testbed.transport.wakes)) == sorted(e.message_id for e in sent)


@only_sqlite
async def test_member_that_claimed_direct_task_gets_offer_again(testbed):
    await testbed.team.add_agents("@bob", role="reviewer")
    await testbed.subscribe_harness("@bob")
    task_id = await send_task(testbed)
    testbed.clock.advance(1)
    direct = await testbed.alice.send("@bob", "Job", task=True, priority="high")
    assert (await testbed.bob.claim_task()).task_id == direct.message_id
    await testbed.bob.move(direct.message_id, "Completed")
    await end_turn(testbed, "@bob")
    await testbed.advance_time(60)
    assert f"{task_id}:offer:2" in testbed.list_delivered_ids("@bob")


@only_sqlite
async def test_trace_names_members_that_blocked_sender(testbed):
    await create_pool(testbed)
    for member in (testbed.bob, testbed.carol):
        await member.grant("BLOCKED_BY", "@alice")
    task_id = await send_task(testbed)
    answer = (await build_trace(testbed.team.stores, task_id)).answer
    assert f"every member of {ROLE} has blocked @alice" in answer


async def test_declined_tasks_are_searched_again_only_after_queue_change(testbed, monkeypatch):
    await create_pool(testbed, harness=True)
    await send_task(testbed)
    for agent in MEMBERS:
        await end_turn(testbed, agent)
    load_candidates, searched_members = queues.load_candidates, []

    async def record_searches(tx, searches, limit):
        searched_members.extend(search.member for search in searches)
        return await load_candidates(tx, searches, limit)

    monkeypatch.setattr(queues, "load_candidates", record_searches)
    await testbed.bob.send("@alice", "Unrelated", task=True)
    await testbed.advance_time(3, stride=1)
    assert searched_members == []
    task_id = await send_task(testbed)
    assert set(searched_members) == set(MEMBERS)
    offered = await testbed.run_sql("SELECT task_id FROM WakeOffers WHERE state = 'open'")
    assert offered == [(task_id,)]
