"""Every open Task, for finding stalls. The index of open Tasks makes finished ones cost nothing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from wake_daemon.core.mail import Message
from wake_daemon.core.names import is_role
from wake_daemon.core.offers import OfferState, select_recipients
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.core.stalls import EndedOffer, OpenTask
from wake_daemon.core.tasks import OPEN_TASK_STATES
from wake_daemon.core.times import parse_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import leases, messages, offers, permissions, roles
from wake_daemon.store.graph.tasks import IS_OPEN_TASK

BATCH_SIZE = 1_000
MAX_SUBJECT_LENGTH = 80


class _Pool(NamedTuple):
    """The members that a role's Submitted Task waits for."""

    role: str
    members: list[str]
    ended_offers: dict[str, EndedOffer]


_NO_POOL = _Pool("", [], {})


async def load_all(tx: Transaction) -> list[OpenTask]:
    ids = await tx.fetch_column(f"SELECT id FROM Nodes WHERE {IS_OPEN_TASK}")
    open_tasks = []
    for start in range(0, len(ids), BATCH_SIZE):
        open_tasks += await load_by_id(tx, ids[start : start + BATCH_SIZE])
    return open_tasks


async def load_by_id(tx: Transaction, ids: Collection[str]) -> list[OpenTask]:
    """Return those of `ids` that are open Tasks."""
    found = {
        task_id: (message, task)
        for task_id, message in (await messages.load_messages(tx, ids)).items()
        if isinstance(message, Message)
        and (task := message.visible_task)
        and task.get("state") in OPEN_TASK_STATES
    }
    recipients = defaultdict(list)
    if broadcast_ids := [key for key, (message, _) in found.items() if message.is_broadcast]:
        query = "SELECT source, target FROM Edges WHERE type = 'DELIVERED_TO' AND source IN ?"
        for task_id, recipient in await tx.run_query(query, broadcast_ids):
            recipients[task_id].append(recipient)
    pools = await _load_pools(tx, {key: message for key, (message, _) in found.items()})
    working_ids = [key for key, (_, task) in found.items() if task["state"] == "Working"]
    leases_by_id = await leases.load_leases(tx, working_ids)
    open_tasks = []
    for task_id, (message, task) in found.items():
        responsible, pool = [message.to], pools.get(task_id, _NO_POOL)
        if task["state"] == "InputRequired":
            responsible = [message.sender]
        elif task_id in leases_by_id and leases_by_id[task_id].expires_at is not None:
            responsible = []  # the lease's expiry will move it
        elif pool.role:
            responsible = [*pool.members]
        elif message.is_shared:
            is_claimed = task["state"] == "Working"
            responsible = [task.get("assignee")] if is_claimed else sorted(recipients[task_id])
        sent_at = parse_iso(message.sent_at) or 0.0
        open_tasks.append(
            OpenTask(
                task_id,
                sanitize_line(message.subject or "", MAX_SUBJECT_LENGTH),
                task["state"],
                message.sender or "",
                tuple(name for name in responsible if isinstance(name, str)),
                sent_at,
                parse_iso(message.last_modified_at) or sent_at,
                pool.role,
                pool.ended_offers,
            )
        )
    return open_tasks


async def _load_pools(tx: Transaction, mail: Mapping[str, Message]) -> dict[str, _Pool]:
    """Return the pool of each of `mail` that is a role's Submitted Task."""
    unclaimed = {
        key: each for key, each in mail.items() if is_role(each.to) and each.is_submitted_task
    }
    if not unclaimed:
        return {}
    members_by_role, stored_offers = (
        await roles.load_roles(tx),
        await offers.load_offers(tx, unclaimed),
    )
    claim_times = await roles.load_claim_times(tx)
    blocks, lease_holders = (
        await permissions.load_blocks(tx, claim_times),
        await leases.list_holders(tx),
    )
    pools = {}
    for task_id, message in unclaimed.items():
        members = select_recipients(members_by_role.get(str(message.to), []), message.sender)
        ended_offers = {}
        for name, offer in stored_offers[task_id].items():
            if offer.state is OfferState.DECLINED:
                ended_offers[name] = EndedOffer(offer.updated_at, is_declined=True)
            elif offer.state is not OfferState.OPEN and name not in lease_holders:
                ended_at = max(offer.updated_at, claim_times.get(name, 0.0))
                ended_offers[name] = EndedOffer(ended_at, is_declined=False)
        members = [name for name in members if (message.sender, name) not in blocks]
        pools[task_id] = _Pool(str(message.to), members, ended_offers)
    return pools
