"""Grants and blocks. Each is an edge from the grantee to the granter."""

from collections.abc import Collection, Sequence
from typing import Annotated

from wake_daemon.core.errors import Unauthorized
from wake_daemon.core.json_models import Json, JsonModel, refer_to_schema
from wake_daemon.core.mail import SCOPES
from wake_daemon.core.names import BROADCAST, ROLE_PREFIX
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, rows
from wake_daemon.store.graph.schema import IS_MESSAGE, IS_PERMISSION, IS_RECEIPT, select_property


class Permissions(JsonModel):
    identity: str
    capabilities: list[Annotated[Json, refer_to_schema("HeldPermission")]]
    granted_to_others: list[Annotated[Json, refer_to_schema("GivenPermission")]]


async def list_scopes(tx: Transaction, grantee: str, granter: str) -> list[str]:
    return await tx.fetch_column(
        f"SELECT type FROM Edges WHERE {IS_PERMISSION} AND target = ? AND source = ?",
        granter,
        grantee,
    )


async def grant_scope(tx: Transaction, granter: str, grantee: str, scope: str) -> None:
    await agents.lock_agent(tx, granter)
    await agents.require_agents(tx, grantee)
    if scope not in await list_scopes(tx, grantee, granter):
        await rows.add_edges(tx, [rows.build_edge(grantee, scope, granter, granter)])


async def revoke_scope(tx: Transaction, granter: str, grantee: str, scope: str) -> bool:
    """Delete the grant, and return whether it existed."""
    await agents.require_agents(tx, granter, grantee, allow_removed=True)
    query = f"DELETE FROM Edges WHERE {IS_PERMISSION} AND target = ? AND source = ? AND type = ?"
    return bool(await tx.run_query(f"{query} RETURNING id", granter, grantee, scope))


async def load_permissions(tx: Transaction, agent: str) -> Permissions:
    await agents.require_agents(tx, agent)
    received = await tx.run_query(
        "SELECT target, type FROM Edges WHERE source = ? ORDER BY 1, 2", agent
    )
    granted = await tx.run_query(
        f"SELECT source, type FROM Edges WHERE {IS_PERMISSION} AND target = ? ORDER BY 1, 2", agent
    )
    return Permissions(
        agent,
        [
            {"target": other_agent, "scope": scope}
            for other_agent, scope in received
            if scope in SCOPES
        ],
        [
            {"grantedTo": other_agent, "scope": scope}
            for other_agent, scope in granted
            if scope in SCOPES
        ],
    )


async def filter_existing_grants(tx: Transaction, edge_ids: Sequence[str]) -> list[str]:
    return await tx.fetch_column("SELECT id FROM Edges WHERE id IN ?", list(edge_ids))


async def require_send_permission(
    tx: Transaction, sender: str, target: str, is_reply_policy_open: bool
) -> None:
    scopes = await list_scopes(tx, sender, target)
    if "BLOCKED_BY" in scopes:
        raise Unauthorized(f"{target} has blocked {sender}")
    if is_reply_policy_open or "CAN_REPLY_TO" in scopes:
        return
    if not await _has_sent_mail(tx, target, sender):
        raise Unauthorized(f"{sender} needs CAN_REPLY_TO from {target}, or a message from them")


async def _has_sent_mail(tx: Transaction, sender: str, recipient: str) -> bool:
    """Return whether `sender` has written to `recipient`: directly, by broadcast or by role."""
    query = f"""SELECT 1 FROM Nodes WHERE {IS_MESSAGE} AND {select_property("from")} = ?
        AND {select_property("to")} IN (?, '{BROADCAST}') LIMIT 1"""
    if await tx.fetch_value(query, sender, recipient):
        return True
    query = f"""SELECT 1 FROM Nodes n WHERE {IS_MESSAGE} AND {select_property("from")} = ?
        AND substr({select_property("to")}, 1, {len(ROLE_PREFIX)}) = '{ROLE_PREFIX}'
        AND EXISTS (SELECT 1 FROM Edges WHERE {IS_RECEIPT} AND source = n.id AND target = ?)
        LIMIT 1"""
    return bool(await tx.fetch_value(query, sender, recipient))


async def load_blocks(tx: Transaction, blockers: Collection[str]) -> set[tuple[object, str]]:
    """Return (blocked agent, blocking agent) for each block by one of `blockers`."""
    query = f"""SELECT source, target FROM Edges
        WHERE {IS_PERMISSION} AND target IN ? AND type = 'BLOCKED_BY'"""
    return set(map(tuple, await tx.run_query(query, list(blockers)))) if blockers else set()
