"""A wake that a terminal accepts is seen once its agent has handled the mail."""

import pytest

from tests.support import only_sqlite

pytestmark = only_sqlite


@pytest.mark.parametrize(("is_read", "expected_kinds"), [(True, []), (False, ["unseen"])])
async def test_reading_a_reoffered_task_prevents_the_unseen_alert(testbed, is_read, expected_kinds):
    task_id = (await testbed.alice.send("AGENT:*", "Anyone?", task=True)).message_id
    await testbed.carol.claim_task(lease=10)
    await testbed.advance_time(30)
    await testbed.team.subscriptions("@bob").add({"adapter": "tmux", "tmuxSession": "bob"})
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [f"{task_id}:offer:2"]
    if is_read:
        await testbed.bob.mark_read(task_id)
    await testbed.advance_time(180)
    assert [alert.kind for alert in (await testbed.team.status()).alerts] == expected_kinds
