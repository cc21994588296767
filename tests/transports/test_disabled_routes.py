"""A receiver that answers 410 has its route disabled, and its mail is kept."""

import pytest

from tests.support import only_sqlite, wait_until
from tests.support.testbed import SENT
from wake_daemon.core.delivery import AgentState, Outcome, OutcomeKind

GONE = Outcome(OutcomeKind.REFUSED, "HTTP 410", is_gone=True)
RESUME_COMMAND = "`wake-daemon resume @bob`"


@pytest.fixture
async def subscription_ids(testbed):
    testbed.transport.response = GONE
    return await testbed.subscribe_webhook("@bob")


async def send_message(testbed, **options):
    message_id = (await testbed.alice.send("@bob", "Hello", **options)).message_id
    await testbed.advance_time(60)
    return message_id


async def test_disabled_route_keeps_mail_until_resume(testbed, subscription_ids):
    message_ids = [await send_message(testbed), await send_message(testbed, priority="high")]
    await testbed.restart_daemon()
    await testbed.team.report("@bob", AgentState.IDLE)
    testbed.clock.wall_time -= 3600
    message_ids.append(await send_message(testbed))
    for _ in range(3):
        testbed.clock.advance(86_400)
        await testbed.advance_time(60)
    status = await testbed.team.status()
    assert (len(testbed.transport.attempts), status.waiting, status.dead) == (1, 3, 0)
    assert [alert.kind for alert in status.alerts] == ["disabled"]

    await testbed.team.resume("@bob")  # the receiver is still gone
    await testbed.advance_time(60)
    assert len(testbed.transport.attempts) == 2

    testbed.transport.response = SENT
    await testbed.team.resume("@bob")
    await testbed.advance_time(120)
    assert testbed.list_delivered_ids("@bob") == message_ids
    assert testbed.transport.wakes[0].id == testbed.transport.attempts[0].id
    assert (await testbed.team.status()).alerts == []


async def test_new_url_gets_mail_of_disabled_route(testbed, subscription_ids):
    message_ids = [await send_message(testbed), await send_message(testbed)]
    testbed.transport.response = SENT
    for subscription_id in subscription_ids.values():
        metadata = {"url": "http://127.0.0.1:9/new"}
        await testbed.team.subscriptions("@bob").update(subscription_id, metadata=metadata)
    await testbed.advance_time(120)
    assert sorted(testbed.list_delivered_ids("@bob")) == sorted(message_ids)
    assert {wake.destination.address for wake in testbed.transport.wakes} == {metadata["url"]}
    assert (await testbed.team.status()).alerts == []


async def test_unsubscribe_ends_alert_without_request(testbed, subscription_ids):
    await send_message(testbed)
    await send_message(testbed)
    await testbed.team.unsubscribe("@bob")
    await testbed.advance_time(120)
    status = await testbed.team.status()
    assert (len(testbed.transport.attempts), status.waiting, status.alerts) == (1, 0, [])


@only_sqlite
async def test_operator_is_alerted_at_once(testbed):
    async def respond(wake):
        return GONE if wake.agent == "@bob" else SENT

    testbed.transport.response = respond
    await testbed.subscribe_webhook("@bob")
    await testbed.subscribe_webhook("@carol", alerts=True)
    await testbed.alice.send("@bob", "Hello")
    await testbed.advance_time(5)
    ((queued,),) = [wake.events for wake in testbed.list_wakes("@carol")]
    assert RESUME_COMMAND in queued.event.payload["text"]


@pytest.mark.slow
def test_commands_name_resume_after_410(program, receiver):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    receiver.responses.append(410)
    program.start_daemon()
    send = ("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
    message_ids = [program(*send)["messageId"] for _ in range(3)]
    wait_until(lambda: program("status")["alerts"])
    for args in (["status"], ["doctor"], ["why", "@bob"], *(["why", key] for key in message_ids)):
        output = program.run_command(*args).stdout
        assert "HTTP 410" in output and RESUME_COMMAND in output, output
    assert len(receiver.posts) == 1
    program("resume", "@bob")
    wait_until(lambda: receiver.source_ids[1:] == message_ids)
