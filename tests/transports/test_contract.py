"""The contract of `Transport`, checked through the router for every registered transport."""

import asyncio
import errno
import json
import os
import socket

import psutil
import pytest
from msgspec.structs import replace

from wake_daemon.core.delivery import (
    DAEMON_TARGET,
    TRANSPORT_TRAITS,
    OutcomeKind,
    parse_destination,
)
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.transport_registry import TRANSPORT_FACTORIES, TransportRouter

parametrize_transports = pytest.mark.parametrize("name", TRANSPORT_FACTORIES)

SECRET = "s3cr3t"
ADDRESSLESS_TRANSPORTS = {name for name, each in TRANSPORT_TRAITS.items() if not each.address_key}


@pytest.fixture
def db(tmp_path):
    """No transport depends on the kind of database."""
    return str(tmp_path / "graph.sqlite")


@pytest.fixture
async def router(testbed):
    router = TransportRouter(testbed.team.stores)
    yield router
    await router.close()


@pytest.fixture
def unreachable_metadata(tmp_path, monkeypatch):
    """Metadata in which every transport's address leads to nothing."""
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setenv("CODEX_CLI_PATH", str(tmp_path / "missing"))
    with socket.socket() as reserved:  # bound but not listening, so it refuses connections
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        envelope = {"hostname": "127.0.0.1", "port": port, "sessionId": "ses_1", "directory": "/"}
        envelope_path = tmp_path / "envelope.json"
        envelope_path.write_text(json.dumps(envelope | {"username": "user", "password": SECRET}))
        url = f"http://127.0.0.1:{port}/wake?token={SECRET}"
        yield {
            "url": url,
            "signingKey": SECRET,
            "instanceAddress": url,
            "command": "unregistered",
            "harness": "codex",
            "tmuxSession": "missing",
            "envelopePath": str(envelope_path),
            "appName": "Codex",
            "focusSeedKey": "r",
        }


@pytest.fixture
async def wake(testbed, name, unreachable_metadata):
    """A wake from the real dispatcher, addressed to the transport `name`."""
    await testbed.subscribe_webhook("@bob", window=0)
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    destination = parse_destination("", DAEMON_TARGET, {"adapter": name, **unreachable_metadata})
    return replace(testbed.transport.wakes[0], destination=destination)


def test_factories_and_traits_list_same_transports():
    assert TRANSPORT_FACTORIES.keys() == TRANSPORT_TRAITS.keys()


@parametrize_transports
def test_address_key_selects_destination_address(name, unreachable_metadata):
    destination = parse_destination("", DAEMON_TARGET, {"adapter": name, **unreachable_metadata})
    key = TRANSPORT_TRAITS[name].address_key
    assert destination.adapter == name
    assert destination.address == (unreachable_metadata[key] if key else "")


@parametrize_transports
async def test_unreachable_destination_keeps_wake_and_hides_secrets(router, wake, name):
    outcome = await router.send_wake(wake)
    problem = await router.check_route(wake.agent, wake.destination)
    if name in ADDRESSLESS_TRANSPORTS:
        assert (outcome.kind, problem) == (OutcomeKind.SENT, None)
    else:
        assert outcome.kind in (OutcomeKind.HELD, OutcomeKind.RETRY) and problem
    assert outcome.reason and SECRET not in f"{outcome} {problem}"


@parametrize_transports
async def test_cancelled_attempt_leaves_transport_usable(router, wake):
    expected_kind = (await router.send_wake(wake)).kind
    children = set(psutil.Process().children())
    attempt = asyncio.create_task(router.send_wake(wake))
    await asyncio.sleep(0)  # the attempt runs until its first suspension
    attempt.cancel()
    await asyncio.wait([attempt])
    assert attempt.cancelled() or attempt.result().kind is expected_kind
    assert (await router.send_wake(wake)).kind is expected_kind
    assert set(psutil.Process().children()) <= children


@parametrize_transports
async def test_check_route_sends_no_wake(router, name, unreachable_metadata, receiver, capfd):
    metadata = unreachable_metadata | {"url": receiver.url, "instanceAddress": receiver.url}
    destination = parse_destination("", DAEMON_TARGET, {"adapter": name, **metadata})
    problem = await router.check_route("@bob", destination)
    assert problem is None or TRANSPORT_TRAITS[name].is_local
    assert (receiver.posts, capfd.readouterr().out) == ([], "")


@pytest.mark.parametrize(
    "name", [name for name, traits in TRANSPORT_TRAITS.items() if not traits.is_local]
)
async def test_remote_transport_repeats_event_id(router, wake, name, receiver):
    wake = replace(wake, destination=replace(wake.destination, address=receiver.url))
    for may_have_arrived in (False, True):
        outcome = await router.send_wake(replace(wake, may_have_arrived=may_have_arrived))
        assert outcome.kind is OutcomeKind.SENT
    assert [post.headers["X-Neo-Wake-Event-Id"] for post in receiver.posts] == [wake.id] * 2
    # A receiver can deduplicate only if the body carries the id.
    assert ("eventId" in receiver.posts[0].json) == TRANSPORT_TRAITS[name].deduplicates


@parametrize_transports
async def test_router_maps_errors_to_outcomes(router, wake, name, monkeypatch):
    async def raise_error(*_):
        raise error

    monkeypatch.setattr(router._transports[name], "send_wake", raise_error)
    for error, expected_kind in (
        (Refused("bad metadata"), OutcomeKind.HELD),
        (Unavailable("the ledger is locked"), OutcomeKind.HELD),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), OutcomeKind.RETRY),
    ):
        assert (await router.send_wake(wake)).kind is expected_kind, error


@pytest.mark.parametrize("name", ["unregistered"])
async def test_unknown_transport_holds_wake(router, wake, name):
    assert (await router.send_wake(wake)).kind is OutcomeKind.HELD
    assert name in await router.check_route(wake.agent, wake.destination)
