"""Agent identities and their last activity times."""

import unicodedata
from collections.abc import Sequence

from wake_daemon.core import names
from wake_daemon.core.errors import NotFound, Refused, build_unknown_name_error
from wake_daemon.core.idle import NEVER, Activity
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.times import format_iso, parse_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import rows, schema

ACTIVE, REMOVED = "active", "removed"  # values of Neo's `participationStatus`
_STATUS = f"coalesce({schema.select_property('participationStatus')}, '{ACTIVE}')"
_IS_IDENTITY = "id >= '@' AND id < 'A'"
_IS_AGENT = f"""($field(data, label) = 'AgentIdentity'
        AND {schema.select_property("accountType")} = 'agent'
    OR $field(data, label) = 'AGENT'
        AND coalesce({schema.select_property("accountType")}, '') NOT IN ('human', 'sentinel'))"""


class Agent(JsonModel):
    id: str
    status: str
    family: str | None
    created_at: str | None


async def add_agents(
    tx: Transaction, names: Sequence[str], now: str, family: str | None
) -> list[str]:
    """Insert the agents that do not exist, restore the removed ones, and return their names."""
    existing_names = set(await tx.fetch_column("SELECT id FROM Nodes WHERE id IN ?", list(names)))
    new_names = [name for name in dict.fromkeys(names) if name not in existing_names]
    if new_names:
        await _check_distinct_names(tx, new_names)
    properties = {"accountType": "agent", "participationStatus": ACTIVE, "createdAt": now}
    if family:
        properties["modelFamily"] = family
    await rows.ensure_nodes(
        tx,
        *(
            rows.build_node(name, "AgentIdentity", None, name=name[1:], **properties)
            for name in new_names
        ),
    )
    removed_names = await filter_removed_agents(tx, names)
    for name in removed_names:
        await set_status(tx, name, ACTIVE)
    return new_names + removed_names


async def filter_removed_agents(tx: Transaction, names: Sequence[str]) -> list[str]:
    query = f"SELECT id FROM Nodes WHERE id IN ? AND {_STATUS} = '{REMOVED}' ORDER BY id"
    return await tx.fetch_column(query, list(names))


async def set_status(tx: Transaction, name: str, status: str) -> None:
    data = await tx.fetch_value("SELECT data FROM Nodes WHERE id = ? FOR UPDATE", name)
    stored = rows.parse_row(name, data)
    stored["properties"]["participationStatus"] = status
    await rows.save_row(tx, "Nodes", name, stored)


async def add_person(tx: Transaction, name: str, now: str) -> None:
    """Insert a missing `name` as a human identity: it can send and receive, but is no agent."""
    if not await rows.has_node(tx, name):
        await _check_distinct_names(tx, [name])
        properties = {"name": name[1:], "accountType": "human", "createdAt": now}
        await rows.ensure_nodes(tx, rows.build_node(name, "AgentIdentity", None, **properties))


async def _check_distinct_names(tx: Transaction, new_names: Sequence[str]) -> None:
    """Refuse a new name that differs from another only in letter case or Unicode form."""
    names_by_key = {
        _fold_case(name): name
        for name in await tx.fetch_column(f"SELECT id FROM Nodes WHERE {_IS_IDENTITY}")
    }
    for name in new_names:
        if (other_name := names_by_key.setdefault(_fold_case(name), name)) != name:
            raise Refused(
                f"the agent name {name} differs from {other_name} only in letter case or Unicode"
                f" form; use {other_name}, or choose another name"
            )


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


async def list_agents(tx: Transaction) -> list[Agent]:
    agent_rows = await tx.run_query(
        f"""SELECT id, {_STATUS},
            {schema.select_property("modelFamily")}, {schema.select_property("createdAt")}
        FROM Nodes WHERE {_IS_IDENTITY} AND {_IS_AGENT} AND {_STATUS} <> '{REMOVED}'
        ORDER BY id"""
    )
    return [Agent(*row) for row in agent_rows]


async def filter_agents(tx: Transaction, names: Sequence[object]) -> list[str]:
    return await tx.fetch_column(
        f"SELECT id FROM Nodes WHERE id IN ? AND {_IS_AGENT}",
        [name for name in names if isinstance(name, str)],
    )


async def require_agents(tx: Transaction, *names: str, allow_removed: bool = False) -> None:
    for name in names:
        status = await tx.fetch_value(f"SELECT {_STATUS} FROM Nodes WHERE id = ?", name)
        if status == REMOVED and not allow_removed:
            raise NotFound(f"{name} was removed; restore it with: wake-daemon agent add {name}")
        if status is None:
            raise build_unknown_name_error(
                "agent",
                name,
                [agent.id for agent in await list_agents(tx)],
                f"add it with: wake-daemon agent add {name}",
            )


async def find_family_agent(tx: Transaction, family: str) -> str:
    agent_ids = [agent.id for agent in await list_agents(tx) if agent.family == family]
    if len(agent_ids) != 1:
        raise Refused(f"{len(agent_ids)} agents are of the family {family!r}; name one with its @")
    return agent_ids[0]


async def load_activity(tx: Transaction, names: Sequence[str], now: float) -> dict[str, Activity]:
    """Return the last activity of each agent, ignoring times over a day after `now`."""
    max_time = now + 86400
    # `|| ''` drops the column's affinity, which would prevent the use of an expression index.
    last_sent = f"""SELECT max({schema.SENT_AT}) FROM Nodes
        WHERE {schema.IS_MESSAGE} AND {schema.select_property("from")} = a.id || ''
        AND {schema.SENT_AT} < ?2 AND {schema.select_read_flag()}"""
    activity_rows = await tx.run_query(
        f"""SELECT a.id, ({last_sent} = 0), ({last_sent} = 1),
            (SELECT $field(event_payload, lastModifiedAt) FROM GraphLog
                WHERE {schema.IS_MOVE} AND {schema.ACTOR} = a.id || ''
                ORDER BY log_id DESC LIMIT 1),
            (SELECT max({schema.MEMORY_TIME}) FROM Nodes
                WHERE {schema.IS_MEMORY} AND {schema.MEMORY_OWNER} = ltrim(a.id, '@')
                AND {schema.MEMORY_TIME} < ?2)
        FROM Nodes a WHERE a.id IN ?1""",
        list(names),
        format_iso(max_time),
    )
    activities = {name: Activity() for name in names}
    for name, *times in activity_rows:
        *action_times, memory_time = (
            timestamp if (timestamp := parse_iso(text)) and timestamp < max_time else NEVER
            for text in times
        )
        activities[name] = Activity(max(action_times), memory_time)
    return activities


async def resolve_agent(tx: Transaction, value: str, allow_removed: bool = False) -> str:
    """Return the agent's id. Other nodes, such as a message or `AGENT:*`, are refused."""
    name = names.normalize_address(value)
    if not name.startswith("@") or name == names.SYSTEM:
        raise Refused(f"{name} is not an agent; expected one agent's name, such as @alice")
    await require_agents(tx, name, allow_removed=allow_removed)
    return name


async def list_active_agents(tx: Transaction) -> list[str]:
    return [agent.id for agent in await list_agents(tx) if agent.status == ACTIVE]


async def lock_agent(tx: Transaction, name: str) -> None:
    """Lock the node `name`, to serialize check-then-insert on the rows that it owns."""
    if not await tx.fetch_value("SELECT 1 FROM Nodes WHERE id = ? FOR UPDATE", name):
        await require_agents(tx, name)
