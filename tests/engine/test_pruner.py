"""Routes and command lines that nothing uses are pruned, and no wake is lost or repeated."""


async def prune_ledger(testbed):
    while await testbed.daemon.prune_history() < 1:
        pass


async def count_rows(testbed):
    query = "SELECT (SELECT count(*) FROM routes), (SELECT count(*) FROM commands)"
    return (await testbed.run_sql(query, store="ledger"))[0]


async def expire_history(testbed):
    await testbed.run_until_idle()
    await prune_ledger(testbed)
    testbed.clock.advance(testbed.daemon.stores.settings.keep_history + 1)
    await prune_ledger(testbed)


async def test_unsubscribed_routes_and_commands_are_pruned_after_keep_history(testbed):
    await testbed.team.subscribe("@carol", command="echo kept")
    for index in range(3):
        await testbed.team.subscribe("@bob", command=f"echo {index}")
    await testbed.run_until_idle()
    await testbed.team.unsubscribe("@bob")
    await testbed.run_until_idle()
    await prune_ledger(testbed)
    assert await count_rows(testbed) == (4, 4)
    await expire_history(testbed)
    assert await count_rows(testbed) == (1, 1)

    await testbed.team.subscribe("@bob", command="echo 0")
    sent = await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [sent.message_id]
    assert await count_rows(testbed) == (2, 2)


async def test_route_with_delivered_event_keeps_its_key_but_not_its_command(testbed):
    await testbed.team.subscribe("@bob", command="echo secret")
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    await testbed.team.unsubscribe("@bob")
    await expire_history(testbed)
    assert await count_rows(testbed) == (1, 0)

    await testbed.team.subscribe("@bob", command="echo secret")
    await testbed.advance_time(60)
    assert len(testbed.list_wakes("@bob")) == (await testbed.team.status()).wakes == 1


async def test_subscribing_again_restarts_the_retention_period(testbed):
    await testbed.team.subscribe("@bob", command="echo 0")
    await testbed.run_until_idle()
    await testbed.team.unsubscribe("@bob")
    await testbed.run_until_idle()
    await prune_ledger(testbed)
    testbed.clock.advance(testbed.daemon.stores.settings.keep_history + 1)
    await testbed.team.subscribe("@bob", command="echo 0")
    await testbed.run_until_idle()
    await testbed.team.unsubscribe("@bob")
    await testbed.run_until_idle()
    await prune_ledger(testbed)
    assert await count_rows(testbed) == (1, 1)
