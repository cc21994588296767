"""A message that Neo sends to a role reaches its members, although Neo writes no receipt."""

ROLE = "role:reviewer"


async def send_as_neo(testbed, subject):
    message_id = (await testbed.alice.send(ROLE, subject)).message_id
    query = "DELETE FROM Edges WHERE type = 'DELIVERED_TO' AND source = ?"
    await testbed.run_sql(query, message_id)
    return message_id


async def test_message_wakes_each_member_once_across_restarts(neo_testbed):
    await neo_testbed.team.add_agents("@alice", "@bob", "@carol", role="reviewer")
    for agent in ("@alice", "@bob", "@carol"):
        await neo_testbed.add_subscription(agent)
    await neo_testbed.run_until_idle()
    expected_ids = [await send_as_neo(neo_testbed, "While the daemon runs")]
    await neo_testbed.run_until_idle()
    await neo_testbed.stop_daemon()
    expected_ids.append(await send_as_neo(neo_testbed, "While it is stopped"))
    neo_testbed.clock.advance(86_400)
    await neo_testbed.run_until_idle()
    await neo_testbed.restart_daemon()
    await neo_testbed.run_until_idle()
    assert neo_testbed.list_delivered_ids("@alice") == []
    for mailbox in (neo_testbed.bob, neo_testbed.carol):
        assert neo_testbed.list_delivered_ids(mailbox.agent) == expected_ids
        assert [mail.message_id for mail in await mailbox.inbox()] == expected_ids[::-1]


async def test_task_that_ended_without_an_offer_reaches_no_member(neo_testbed):
    await neo_testbed.team.add_agents("@bob", role="reviewer")
    task_id = (await neo_testbed.alice.send(ROLE, "Review", task=True)).message_id
    await neo_testbed.alice.move(task_id, "Canceled")
    await neo_testbed.run_until_idle()
    assert await neo_testbed.bob.inbox() == []
