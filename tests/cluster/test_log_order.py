"""A cursor is safe only if log ids become visible in order."""

import pytest

WRITES = {
    "a log row": """INSERT INTO GraphLog (entity_id, entity_type)
        VALUES ('HEARTBEAT_PULSE:@bob:held', 'heartbeat_pulse')""",
    "an edge": """INSERT INTO Edges (id, source, target, type, data)
        VALUES ('held', '@bob', '@carol', 'CAN_REPLY_TO', '{}')""",
}
each_write = pytest.mark.parametrize("statement", WRITES.values(), ids=WRITES)


@each_write
async def test_open_transaction_neither_blocks_nor_is_skipped(testbed, connection, statement):
    await testbed.subscribe_webhook("@bob", window=0)
    async with connection.transaction():
        await connection.execute(statement)
        mail = (await testbed.alice.send("@bob", "Hello")).message_id
        await testbed.run_until_idle()
        assert testbed.list_delivered_ids("@bob") == [mail]
    await testbed.run_until_idle()
    first, second = (wake.events[0].event for wake in testbed.list_wakes("@bob"))
    assert first.log_id < second.log_id


@each_write
async def test_transaction_with_assigned_log_ids_blocks_later_writers(
    testbed, connection, run_until_blocked, statement
):
    await testbed.subscribe_webhook("@bob", window=0)
    async with connection.transaction():
        await connection.execute(statement)
        # Assigns the log ids, as a commit does.
        await connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
        send_task = await run_until_blocked(testbed.alice.send("@bob", "Hello"))
        await testbed.run_until_idle()
        assert not send_task.done() and not testbed.list_delivered_ids("@bob")
    mail = (await send_task).message_id
    await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob")[1:] == [mail]
