"""Adding a subscription reads no more rows when its agent has many."""

import pytest

from wake_daemon.store.graph import subscriptions

OPTIONS = {
    "one route": lambda index: {"filters": {"taggedConcepts": [f"tag{index}"]}},
    "many routes": lambda index: {"webhook": f"http://127.0.0.1:9/{index}"},
}


@pytest.mark.parametrize("shape", OPTIONS)
async def test_subscribe_loads_bounded_row_count(testbed, monkeypatch, shape):
    parse_subscription, row_counts = subscriptions.parse_subscription, []

    def count_row(*arguments):
        row_counts[-1] += 1
        return parse_subscription(*arguments)

    monkeypatch.setattr(subscriptions, "parse_subscription", count_row)
    subscription_ids = []
    for index in [*range(30), 7]:
        row_counts.append(0)
        ids = await testbed.subscribe_webhook(
            "@bob", triggers=["SENT_TO_ME"], window=1, **OPTIONS[shape](index)
        )
        subscription_ids.append(ids["SENT_TO_ME"])
    assert row_counts[29] == row_counts[10] <= 5
    assert len(set(subscription_ids)) == 30 and subscription_ids[30] == subscription_ids[7]
