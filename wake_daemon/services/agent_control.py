"""Adds agents, records their reported states, and pauses and resumes their wakes."""

from collections.abc import Sequence

from wake_daemon.core import limits, names, times
from wake_daemon.core.agent_state import TEAM, AgentInput, Paused, Resumed, StateReported
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.leases import MAX_LEASE_SECONDS
from wake_daemon.services import agent_removal
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, roles
from wake_daemon.store.ledger import delivery_state
from wake_daemon.store.stores import Stores


async def add_agents(
    stores: Stores, agent_names: Sequence[str], family: str | None, role: str | None
) -> list[str]:
    """Return the agents that were created or restored. With `role`, all become its members."""
    valid_names = [names.validate_new_agent(name) for name in agent_names]
    family = family and limits.validate_name("family", family)
    if role is not None:
        role = names.parse_role(role)
        await stores.upgrade_graph()

    async def insert_agents(tx: Transaction) -> list[str]:
        if family:
            await _require_family(tx, valid_names, family)
        added = await agents.add_agents(tx, valid_names, stores.format_now(), family)
        if role:
            await roles.add_members(tx, role, valid_names)
        return added

    for name in await stores.graph.run_short_read(agents.filter_removed_agents, valid_names):
        await _apply_input(stores, name, agent_removal.RESTORED)
    return await stores.graph.run_write(insert_agents)


async def _require_family(tx: Transaction, agent_names: Sequence[str], family: str) -> None:
    for existing in await agents.list_agents(tx):
        if existing.id in agent_names and existing.family != family:
            raise Refused(
                f"family applies only to a new agent, got {family!r} for {existing.id},"
                f" which exists with the family {existing.family or 'unset'}; omit family"
            )


async def report_state(
    stores: Stores, agent: str, state: str, evidence: str, lease: times.Duration
) -> None:
    seconds = times.parse_duration("lease", lease)
    limits.validate_range("lease in seconds", seconds, 0, MAX_LEASE_SECONDS)
    state = parse_choice("agent state", state, [member.value for member in AgentState])
    reported = StateReported(AgentState(state), limits.validate_name("evidence", evidence), seconds)
    name = await stores.graph.run_short_read(agents.resolve_agent, agent)
    await _apply_input(stores, name, reported)


async def pause_wakes(stores: Stores, agent: str | None) -> None:
    await _apply_input(stores, await _resolve_target(stores, agent), Paused())


async def resume_wakes(stores: Stores, agent: str | None) -> None:
    await _apply_input(stores, await _resolve_target(stores, agent), Resumed())


async def _resolve_target(stores: Stores, agent: str | None) -> str:
    if agent is None or names.normalize_address(agent) == names.BROADCAST:
        return TEAM
    return await stores.graph.run_short_read(agents.resolve_agent, agent)


async def _apply_input(stores: Stores, agent: str, agent_input: AgentInput) -> None:
    now = stores.clock.get_time()
    await stores.ledger.run_write(delivery_state.report_agent, agent, agent_input, now)
