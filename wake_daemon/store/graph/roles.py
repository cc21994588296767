"""The members of roles. They are rows of a table, because Neo's maintenance deletes old edges."""

import shlex
from collections.abc import Sequence

from wake_daemon.core.errors import NotFound, Refused
from wake_daemon.core.names import MAX_LISTED_MATCHES, ROLE_PREFIX, is_role
from wake_daemon.store.db import Transaction


async def add_members(tx: Transaction, role: str, agents: Sequence[str]) -> None:
    for other_role in await load_roles(tx):
        if other_role != role and other_role.casefold() == role.casefold():
            raise Refused(f"{role} differs from {other_role} only in letter case; use {other_role}")
    await tx.run_for_each(
        "INSERT INTO WakeRoleMembers (role, agent) VALUES (?, ?) ON CONFLICT DO NOTHING",
        [(role, agent) for agent in agents],
    )


async def remove_member(tx: Transaction, role: str, agent: str) -> None:
    query = "DELETE FROM WakeRoleMembers WHERE role = ? AND agent = ? RETURNING 1"
    if not await tx.run_query(query, role, agent):
        current_roles = ", ".join(await list_agent_roles(tx, agent)) or "none"
        raise NotFound(f"{agent} is not a member of {role}; its roles are: {current_roles}")


async def remove_memberships(tx: Transaction, agent: str) -> None:
    await tx.run_query("DELETE FROM WakeRoleMembers WHERE agent = ?", agent)


async def list_members(tx: Transaction, role: str) -> list[str]:
    return await tx.fetch_column(
        "SELECT agent FROM WakeRoleMembers WHERE role = ? ORDER BY 1", role
    )


async def list_agent_roles(tx: Transaction, agent: str) -> list[str]:
    return await tx.fetch_column(
        "SELECT role FROM WakeRoleMembers WHERE agent = ? ORDER BY 1", agent
    )


async def load_roles(tx: Transaction) -> dict[str, list[str]]:
    """Return the members of each role that has any."""
    members: dict[str, list[str]] = {}
    for role, agent in await tx.run_query("SELECT role, agent FROM WakeRoleMembers ORDER BY 1, 2"):
        members.setdefault(role, []).append(agent)
    return members


async def save_claim_time(tx: Transaction, agent: str, now: float) -> None:
    await tx.run_query("UPDATE WakeRoleMembers SET last_claimed_at = ? WHERE agent = ?", now, agent)


async def load_claim_times(tx: Transaction) -> dict[str, float]:
    """Return when each member last claimed a Task."""
    query = "SELECT agent, max(last_claimed_at) FROM WakeRoleMembers GROUP BY agent"
    return dict(await tx.run_query(query))


async def is_member(tx: Transaction, role: object, agent: str) -> bool:
    query = "SELECT 1 FROM WakeRoleMembers WHERE role = ? AND agent = ?"
    return is_role(role) and bool(await tx.fetch_value(query, role, agent))


async def require_members(tx: Transaction, role: str) -> None:
    if not await list_members(tx, role):
        other_roles = ", ".join(list(await load_roles(tx))[:MAX_LISTED_MATCHES]) or "none"
        raise Refused(
            f"no agent is a member of {role!r} (roles with members: {other_roles}); add one with:"
            f" wake-daemon agent add @NAME --role {shlex.quote(role.removeprefix(ROLE_PREFIX))}"
        )
