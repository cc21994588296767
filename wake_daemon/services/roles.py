"""Listing roles, and leaving one."""

from wake_daemon.core import names
from wake_daemon.core.json_models import JsonModel
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, offers, queues, roles
from wake_daemon.store.stores import Stores


class Role(JsonModel):
    id: str  # its address, such as role:reviewer
    members: list[str]
    submitted_count: int  # its unclaimed Tasks, counted up to `queues.MAX_COUNT`


async def list_roles(stores: Stores) -> list[Role]:
    async def load_roles(tx: Transaction) -> list[Role]:
        return [
            Role(role, members, await queues.count_submitted(tx, role))
            for role, members in (await roles.load_roles(tx)).items()
        ]

    if not await stores.is_graph_current():  # a graph in format 1 has no roles
        return []
    return await stores.graph.run_read(load_roles)


async def remove_member(stores: Stores, agent: str, role: str) -> None:
    role = names.parse_role(role)

    async def delete_membership(tx: Transaction) -> None:
        name = await agents.resolve_agent(tx, agent)
        await roles.remove_member(tx, role, name)
        await offers.withdraw_offers(tx, name, stores.clock.get_time())

    await stores.upgrade_graph()
    await stores.graph.run_write(delete_membership)
