"""Reads for planning offers: the Submitted Tasks of a role, and its members' workloads."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from wake_daemon.core.mail import Message
from wake_daemon.core.offers import (
    Candidate,
    Member,
    Offer,
    Workload,
    list_excluded_states,
    select_recipients,
)
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import messages, offers, permissions, tasks
from wake_daemon.store.graph.schema import (
    IS_OPEN_OFFER,
    MIN_SHARED_ADDRESS,
    QUEUE_ORDER,
    TASK_STATE,
    match_queue,
    select_property,
)

MAX_COUNT = 1_000


class QueueSearch(NamedTuple):
    """Selects the Submitted Tasks of `role` that `member` may be offered."""

    role: str
    member: str
    excluded_ids: frozenset[str]
    excluded_senders: frozenset[object]
    excluded_states: frozenset[str]  # of the member's earlier offer


async def count_submitted(tx: Transaction, address: str, limit: int = MAX_COUNT) -> int:
    # Ordered by the index key, to prevent the use of another index.
    query = f"""SELECT count(*) FROM (SELECT 1 FROM Nodes WHERE {match_queue("?")}
        AND {tasks.IS_NOT_RETRACTED} ORDER BY {QUEUE_ORDER} LIMIT ?) AS limited"""
    return int(await tx.fetch_value(query, address, limit))


async def has_pool_work(tx: Transaction) -> bool:
    """Return whether an offer is open, or a role with members has a Submitted Task."""
    if await tx.fetch_value(f"SELECT 1 FROM WakeOffers WHERE {IS_OPEN_OFFER} LIMIT 1"):
        return True
    for role in await tx.fetch_column("SELECT DISTINCT role FROM WakeRoleMembers"):
        if await count_submitted(tx, role, limit=1):
            return True
    return False


async def load_workloads(tx: Transaction, agents: Collection[str]) -> dict[str, Workload]:
    workloads = {name: Workload(open_task_count=await count_submitted(tx, name)) for name in agents}
    for name, offered_at, claimed_at in await tx.run_query(
        """SELECT agent, max(last_offered_at), max(last_claimed_at) FROM WakeRoleMembers
        WHERE agent IN ? GROUP BY agent""",
        list(agents),
    ):
        workloads[name].last_offered_at, workloads[name].last_claimed_at = offered_at, claimed_at
    # Only shared Tasks are assigned to somebody other than their recipient.
    recipient, assignee = select_property("to"), select_property("task.assignee")
    for condition, value in (
        (f"{recipient} IN ?", list(agents)),
        (f"{recipient} >= ?", MIN_SHARED_ADDRESS),
    ):
        for state in ("Working", "InputRequired"):
            for name, task_count in await tx.run_query(
                f"""SELECT {assignee}, count(*) FROM Nodes WHERE {tasks.IS_OPEN_TASK}
                AND {TASK_STATE} = '{state}' AND {condition} GROUP BY 1""",
                value,
            ):
                if name in workloads:
                    workloads[name].open_task_count += task_count
                    workloads[name].working_count += task_count if state == "Working" else 0
    return workloads


async def list_searches(
    tx: Transaction,
    members_by_role: Mapping[str, Sequence[str]],
    free_members: Sequence[Member],
    open_offers: Sequence[Offer],
    movable_ids: Collection[str],
) -> list[QueueSearch]:
    """Return a search for each role of each of `free_members`.

    Of the Tasks with `open_offers`, only `movable_ids` can be among the results.
    """
    blocks = await permissions.load_blocks(tx, [member.name for member in free_members])
    searches = []
    for role, role_members in members_by_role.items():
        for member in free_members:
            if (name := member.name) not in role_members:
                continue
            held_ids = frozenset(
                offer.task_id
                for offer in open_offers
                if offer.agent == name
                or not (offer.task_id in movable_ids and member.can_be_successor)
            )
            senders = {sender for sender, blocker in blocks if blocker == name}
            if name not in select_recipients(role_members, name):
                senders.add(name)
            states = frozenset(state.value for state in list_excluded_states(member))
            searches.append(QueueSearch(role, name, held_ids, frozenset(senders), states))
    return searches


async def load_candidates(
    tx: Transaction, searches: Sequence[QueueSearch], limit: int
) -> list[Candidate]:
    """Return, in claim order, up to `limit` Tasks for each of `searches`."""
    keys = set()
    members_by_task: dict[str, list[str]] = {}
    for search in searches:
        for rank, sent_at, rowid, task_id in await tx.run_query(
            f"""SELECT {QUEUE_ORDER}, id FROM Nodes n
            WHERE {match_queue("?1")} AND NOT (id IN ?2) AND {tasks.IS_NOT_RETRACTED}
            AND NOT (coalesce({select_property("from")}, '') IN ?3)
            AND (SELECT count(*) FROM WakeOffers
                WHERE task_id = n.id AND agent = ?4 AND state IN ?5) = 0
            ORDER BY {QUEUE_ORDER} LIMIT ?6""",
            search.role,
            list(search.excluded_ids),
            list(search.excluded_senders),
            search.member,
            list(search.excluded_states),
            limit,
        ):
            keys.add((rank, str(sent_at or ""), rowid, task_id))
            members_by_task.setdefault(task_id, []).append(search.member)
    stored_offers = await offers.load_offers(tx, members_by_task)
    mail = await messages.load_messages(tx, members_by_task)
    return [
        Candidate(task_id, members_by_task[task_id], stored_offers[task_id])
        for *_, task_id in sorted(keys)
        if isinstance(message := mail.get(task_id), Message) and message.is_submitted_task
    ]


async def has_queue_changes(tx: Transaction, after_log_id: int) -> bool:
    """Return whether a shared Task that is now Submitted was written after `after_log_id`."""
    # `|| ''` prevents the use of any index but the two primary keys.
    query = f"""SELECT 1 FROM GraphLog l CROSS JOIN Nodes n
        WHERE l.log_id > ? AND l.entity_type || '' = 'nodes' AND n.id = l.entity_id || ''
        AND {select_property("task.state", "n.")} || '' = 'Submitted'
        AND {select_property("to", "n.")} || '' >= ? LIMIT 1"""
    return bool(await tx.fetch_value(query, after_log_id, MIN_SHARED_ADDRESS))
