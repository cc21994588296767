"""Inserts a long history or a large team directly into the stores."""

from wake_daemon.store.graph import log, routes
from wake_daemon.store.ledger import checkpoints

_SERIES = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})"


async def add_history(stores, size):
    """Insert `size` read messages to @bob, each with a sent digest and a Task move."""
    graph, ledger = stores.graph, stores.ledger
    route = await ledger.run_read(
        lambda tx: tx.fetch_value("SELECT id FROM routes WHERE agent = '@bob'")
    )
    message = """'{"id":"MESSAGE:old' || i || '","label":"MESSAGE","properties":{"from":"@alice",
        "to":"@bob","readAt":"2020-01-02T00:00:00Z",
        "sentAt":"2020-01-01T00:00:00.' || (10000000 + i) || 'Z"}}'"""
    for database, table, values in (
        (graph, "Nodes (id, data)", f"'MESSAGE:old' || i, {message}"),
        (
            graph,
            "Edges (id, source, target, type, data)",
            "'edge' || i, 'MESSAGE:old' || i, '@bob', 'SENT_TO', '{}'",
        ),
        (
            graph,
            "GraphLog (entity_id, entity_type, event_id, event_payload)",
            "'MESSAGE:old' || i, 'task_state_changed', 'move' || i, '{}'",
        ),
        (
            ledger,
            """events (route, source_id, kind, subscription, log_id, urgency, payload, queued_at,
            digest)""",
            f"'{route}', 'MESSAGE:old' || i, 'sent_to_me', '', i, 1, '', i, '00' || i",
        ),
        (
            ledger,
            "digests (id, route, state, size, created_at, ended_at)",
            f"'00' || i, '{route}', 'sent', 1, i, i",
        ),
        (
            ledger,
            "journal (at, route, digest, kind, reason)",
            f"i, '{route}', '00' || i, 'sent', 'described:accepted'",
        ),
    ):
        sql = f"{_SERIES.format(size)} INSERT INTO {table} SELECT {values} FROM n"
        await database.run_write(lambda tx, sql=sql: tx.run_query(sql))
    await move_cursor_to_head(stores)


async def move_cursor_to_head(stores):
    """Move the cursor to the end of the log, and return that log id."""
    position = await stores.graph.run_short_read(log.find_position, 2**62)
    await stores.ledger.run_write(checkpoints.set_value, "cursor", position)
    return position.log_id


async def add_routes(team, size):
    """Add `size` agents, subscribe each to all triggers on stdout, and return their names."""
    names = [f"@agent{n:05}" for n in range(size)]
    await team.add_agents(*names)
    triggers, metadata = team.subscriptions(names[0]).check({"adapter": "stdout"}, (), None)

    async def subscribe_all(tx):
        for name in names:
            await routes.upsert_subscriptions(
                tx, name, triggers, "bridge-daemon", metadata, team.stores.format_now()
            )

    await team.stores.graph.run_write(subscribe_all)
    return names


async def add_tasks(stores, size, state, to="@bob"):
    """Insert `size` Tasks in `state` from @alice to `to`, sent long ago."""
    task_id = f"'MESSAGE:{state}-{to}-{size}-' || i"
    assignee = f'"{to}"' if to.startswith("@") else "null"
    data = f"""'{{"id":"' || {task_id} || '","label":"MESSAGE","properties":{{"from":"@alice",
        "to":"{to}","subject":"Job","sentAt":"2020-01-01T00:00:00.000Z",
        "task":{{"state":"{state}","assignee":{assignee}}}}}}}'"""
    sql = f"{_SERIES.format(size)} INSERT INTO Nodes (id, data) SELECT {task_id}, {data} FROM n"
    await stores.graph.run_write(lambda tx: tx.run_query(sql))
    await move_cursor_to_head(stores)
