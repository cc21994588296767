"""What a real webhook receiver gets after a refusal, a new URL or a retraction."""

import json
import shlex
import urllib.request

import pytest

from tests.support import only_sqlite, wait_until
from tests.support.receiver import Receiver
from tests.support.testbed import RETRY, SENT, UNKNOWN, list_source_ids


def send_status(handler, status):
    handler.send_response(status)
    handler.send_header("Content-Length", "0")
    handler.end_headers()


@pytest.mark.slow
def test_digest_refused_with_413_is_split_in_order(program, receiver):
    accepted_ids = []

    def refuse_large_body(handler):
        post = receiver.posts[-1]
        if len(post.body) > 4096:
            return send_status(handler, 413)
        accepted_ids.extend(post.json["payload"]["sourceEventIds"])
        return send_status(handler, 204)

    receiver.responses += [refuse_large_body] * 100
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    program("pause", "@bob")
    send = ("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")
    sent_ids = [program(*send)["messageId"] for _ in range(10)]
    program.start_daemon()
    program("resume", "@bob")
    wait_until(lambda: program("status")["waiting"] == 0 and receiver.posts)
    assert accepted_ids == sent_ids
    assert program("status")["dead"] == 0


@pytest.mark.parametrize("failure", [RETRY, UNKNOWN], ids=["retry", "unknown"])
async def test_pending_move_follows_subscription_to_new_url(testbed, failure):
    subscription_ids = await testbed.subscribe_webhook("@alice")
    testbed.transport.response = failure
    await testbed.bob.move(
        (await testbed.alice.send("@bob", "job", task=True)).message_id, "Working"
    )
    await testbed.advance_time(300)
    for subscription_id in subscription_ids.values():
        metadata = {"url": "http://127.0.0.1:9/new"}
        await testbed.team.subscriptions("@alice").update(subscription_id, metadata=metadata)
    testbed.transport.response = SENT
    await testbed.run_until_idle()
    ((move_id, _),) = await testbed.list_task_moves()
    (wake,) = testbed.transport.wakes
    assert (wake.destination.address, list_source_ids(wake)) == (
        "http://127.0.0.1:9/new",
        [move_id],
    )


async def test_pending_move_follows_subscription_back_to_first_url(testbed):
    subscription_id = (await testbed.subscribe_webhook("@alice"))["TASK_STATE_CHANGED"]
    testbed.transport.response = RETRY
    await testbed.bob.move(
        (await testbed.alice.send("@bob", "job", task=True)).message_id, "Working"
    )
    for path in ("new", "wake"):
        await testbed.advance_time(5)
        metadata = {"url": f"http://127.0.0.1:9/{path}"}
        await testbed.team.subscriptions("@alice").update(subscription_id, metadata=metadata)
    testbed.transport.response = SENT
    await testbed.advance_time(60)
    assert testbed.list_delivered_ids("@alice") == [
        move_id for move_id, _ in await testbed.list_task_moves()
    ]


@pytest.mark.slow
def test_retracted_subject_is_not_posted_again_or_shown(program):
    with Receiver() as receiver:
        receiver.responses += [502] * 100
        program("agent", "add", "@alice", "@bob")
        program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
        send = ("send", "--as", "@alice", "--to", "@bob", "--subject")
        task_id = program(*send, "SECRET", "--task")["messageId"]
        program(*send, "hi")
        program.start_daemon("--listen", "127.0.0.1:0")
        first = wait_until(lambda: receiver.posts)[0].json
        program("retract", task_id, "--as", "@alice")
        post_count = len(receiver.posts) + 1  # one more may be in flight
        repeat = wait_until(lambda: receiver.posts[post_count:])[0]
    assert "SECRET" in json.dumps(first) and b"SECRET" not in repeat.body
    assert repeat.json["eventId"] == first["eventId"]
    assert repeat.json["payload"]["sourceEventIds"] == first["payload"]["sourceEventIds"]
    base_url = program("dashboard")["url"].partition("/#")[0]
    headers = {"Authorization": f"Bearer {program('token', 'create', '--operator')['token']}"}
    for path in ("timeline", f"why/{task_id}", f"why/{first['eventId']}"):
        request = urllib.request.Request(f"{base_url}/v1/{path}", headers=headers)
        with urllib.request.urlopen(request) as response:
            body = response.read().decode()
        assert task_id in body and "SECRET" not in body


@only_sqlite
async def test_command_turn_killed_after_reading_its_mail_is_repeated(testbed):
    await testbed.team.subscribe("@bob", command="true")
    sent = await testbed.alice.send("@bob", "hi")

    async def read_and_get_killed(wake):
        await testbed.bob.mark_read(sent.message_id)
        return UNKNOWN

    testbed.transport.response = read_and_get_killed
    await testbed.advance_time(10)
    status = await testbed.team.status()
    assert (len(testbed.transport.attempts), status.dead, status.turns_saved) == (2, 1, 0)


@pytest.mark.slow
def test_command_in_prompt_works_for_long_agent_name(program, receiver):
    name = "@" + "b" * 65
    program("agent", "add", "@alice", name)
    program("subscribe", name, "--webhook", receiver.url)
    message_id = program("send", "--as", "@alice", "--to", name, "--subject", "hi")["messageId"]
    program.start_daemon()
    prompt = wait_until(lambda: receiver.posts)[0].json["payload"]["prompt"]
    _, *arguments = shlex.split(prompt.split("`")[1])
    assert [mail["messageId"] for mail in program(*arguments)["messages"]] == [message_id]
