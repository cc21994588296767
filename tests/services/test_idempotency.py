"""A send with an idempotency key happens once per sender and key."""

import asyncio

import pytest

from wake_daemon import Refused, Unauthorized
from wake_daemon.core.errors import IdempotencyConflict
from wake_daemon.core.times import format_iso
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team

WEEK = 7 * 86_400


async def test_repeat_returns_first_result_until_key_expires(testbed):
    task = {"expiresAt": format_iso(testbed.clock.get_time() + 60)}
    first = await testbed.alice.send("@bob", "built", task=task, idempotency_key="run-1")
    testbed.clock.advance(WEEK - 1)
    assert await testbed.alice.send("@bob", "built", task=task, idempotency_key="run-1") == first
    with pytest.raises(IdempotencyConflict, match="'run-1' for a send with other arguments"):
        await testbed.alice.send("@bob", "failed", idempotency_key="run-1")
    await testbed.carol.send("@bob", "another sender", idempotency_key="run-1")
    assert len(await testbed.bob.inbox()) == 2

    testbed.clock.advance(1)
    await testbed.alice.send("@bob", "failed", idempotency_key="run-1")
    assert len(await testbed.bob.inbox()) == 3
    testbed.clock.advance(WEEK)
    await testbed.alice.send("@bob", "built", idempotency_key="run-2")
    assert await testbed.run_sql("SELECT idempotency_key FROM WakeIdempotencyKeys") == [("run-2",)]


async def test_refused_send_does_not_use_its_key(testbed):
    await testbed.bob.grant("BLOCKED_BY", "@alice")
    with pytest.raises(Unauthorized):
        await testbed.alice.send("@bob", "built", idempotency_key="run-1")
    await testbed.alice.send("@carol", "built", idempotency_key="run-1")
    for key in ("", " ", "a\0", "k" * 257):
        with pytest.raises(Refused, match="idempotency key"):
            await testbed.alice.send("@carol", "built", idempotency_key=key)


@pytest.mark.slow
async def test_concurrent_repeats_send_once(testbed):
    teams = [Team(Stores(testbed.team.stores.settings, testbed.clock)) for _ in range(4)]
    try:
        for key in map(str, range(10)):
            results = await asyncio.gather(
                *(team.mailbox("@alice").send("@bob", key, idempotency_key=key) for team in teams)
            )
            assert len({result.message_id for result in results}) == 1
    finally:
        for team in teams:
            await team.stores.close()
    assert len(await testbed.bob.inbox()) == 10
