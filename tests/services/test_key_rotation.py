"""Signing keys, as a receiver that uses the `standardwebhooks` package sees them."""

import hmac
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support import only_sqlite
from wake_daemon import NotFound, Refused
from wake_daemon.core.json_models import encode_json
from wake_daemon.transports.webhook import WebhookTransport


@pytest.fixture
async def send_wake(testbed, receiver):
    """Return a function that delivers a message to @bob's receiver and returns the request."""
    testbed.clock.wall_time = time.time()  # the verifier accepts a difference of five minutes
    transport = WebhookTransport(testbed.team.stores)
    testbed.transport.response = transport.send_wake

    async def send_wake():
        sent = await testbed.alice.send("@bob", "Subject")
        await testbed.run_until_idle()
        assert receiver.source_ids[-1] == sent.message_id
        return receiver.posts[-1]

    yield send_wake
    await transport.close()


def list_valid_keys(post, *keys):
    """Return those of `keys` that Standard Webhooks accepts, and those that Neo's header does."""
    standard_keys = []
    for key in keys:
        try:
            Webhook(key.secret).verify(post.body, dict(post.headers))
        except WebhookVerificationError:
            continue
        standard_keys.append(key)
    return standard_keys, [
        key
        for key in keys
        if hmac.new(key.signing_key.encode(), post.body, "sha256").hexdigest()
        == post.headers["X-Neo-Wake-Signature"]
    ]


async def test_wakes_verify_before_during_and_after_rotation(testbed, receiver, send_wake):
    old = await testbed.team.subscribe("@bob", webhook=receiver.url, window=0)
    before = await send_wake()
    (new,) = await testbed.team.rotate_key("@bob", overlap="1m")
    assert list_valid_keys(before, old, new) == ([old], [old])
    testbed.clock.advance(59)
    assert list_valid_keys(await send_wake(), old, new) == ([old, new], [old])
    testbed.clock.advance(1)
    assert list_valid_keys(await send_wake(), old, new) == ([new], [new])


async def test_rotation_keeps_route_and_pending_wakes(testbed, receiver, send_wake):
    old = await testbed.team.subscribe("@bob", webhook=receiver.url, window=0)
    receiver.responses = [401]
    rejected = await send_wake()
    queued = await testbed.alice.send("@bob", "Queued behind the retry")
    await testbed.run_until_idle()
    (new,) = await testbed.team.rotate_key("@bob", overlap=0)
    await testbed.advance_time(5)
    _, retried, following = receiver.posts
    assert retried.body == rejected.body
    assert following.json["payload"]["sourceEventIds"] == [queued.message_id]
    assert list_valid_keys(retried, old, new) == ([new], [new])
    (route,) = [route for agent in (await testbed.team.status()).agents for route in agent.routes]
    assert (route.id, route.wakes, route.waiting) == (new.id, 2, 0)
    assert set(new.subscription_ids) == set(old.subscription_ids.values())


@only_sqlite
async def test_repeated_rotation_keeps_earlier_keys_until_shortest_overlap(
    testbed, receiver, send_wake
):
    keys = [await testbed.team.subscribe("@bob", webhook=receiver.url, window=0)]
    keys += await testbed.team.rotate_key("@bob")
    keys += await testbed.team.rotate_key("@bob", overlap=30)
    await testbed.team.subscribe("@bob", webhook=receiver.url, filters={"priority": "high"})
    assert list_valid_keys(await send_wake(), *keys) == (keys, keys[:1])
    listing = encode_json(await testbed.team.subscriptions("@bob").stored())
    assert not any(key.signing_key in listing for key in keys)
    testbed.clock.advance(30)
    assert list_valid_keys(await send_wake(), *keys) == (keys[2:], keys[2:])


@only_sqlite
async def test_rotation_selects_signed_webhooks(testbed):
    team = testbed.team
    await team.subscribe("@bob", webhook="http://127.0.0.1:9/chat", format="slack")
    await team.subscribe("@bob", stdout=True)
    with pytest.raises(NotFound, match="@bob has no signed webhook"):
        await team.rotate_key("@bob")
    first = await testbed.subscribe_webhook("@bob", webhook="http://127.0.0.1:9/first")
    await testbed.subscribe_webhook("@bob", webhook="http://127.0.0.1:9/second")
    assert len({key.secret for key in await team.rotate_key("@bob")}) == 2
    (rotated,) = await team.rotate_key("@bob", subscription=first["SENT_TO_ME"])
    assert set(rotated.subscription_ids) == set(first.values())
    with pytest.raises(Refused, match="is not @alice's"):
        await team.rotate_key("@alice", subscription=first["SENT_TO_ME"])
    with pytest.raises(NotFound, match="allow_webhooks"):
        await team.subscriptions("@bob", trusted=False).rotate_key()
    for overlap in ("31d", "soon", -1):
        with pytest.raises(Refused, match="overlap"):
            await team.rotate_key("@bob", overlap=overlap)
    for _ in range(8):
        await team.rotate_key("@bob")
    with pytest.raises(Refused, match="10 earlier keys"):
        await team.rotate_key("@bob")
    assert len(await team.rotate_key("@bob", overlap=0)) == 2
