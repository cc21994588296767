"""Offers of a role's Tasks.

An offer is a row of `WakeOffers` and a receipt. The receipt puts the Task into the member's inbox
and into the log, so routes, resync and the event stream get it like any other mail. Only the
member with the latest offer, or the assignee, has a receipt. Every write holds the Task's lock.
"""

from collections import defaultdict
from collections.abc import Collection

from wake_daemon.core.json_models import Json
from wake_daemon.core.offers import Offer, OfferChange, OfferState
from wake_daemon.core.times import format_iso, parse_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import messages, receipts, roles, rows
from wake_daemon.store.graph.schema import IS_OPEN_OFFER


async def _select_offers(tx: Transaction, condition: str, *params: object) -> list[Offer]:
    query = f"SELECT task_id, agent, number, state, updated_at FROM WakeOffers WHERE {condition}"
    return [
        Offer(task_id, agent, number, OfferState(state), updated_at)
        for task_id, agent, number, state, updated_at in await tx.run_query(query, *params)
    ]


async def list_open_offers(tx: Transaction) -> list[Offer]:
    return await _select_offers(tx, IS_OPEN_OFFER)


async def load_offers(tx: Transaction, task_ids: Collection[str]) -> dict[str, dict[str, Offer]]:
    """Return the offers by Task id and agent, oldest first. Any Task id is a valid key."""
    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    condition = "task_id IN ? ORDER BY updated_at, state"
    for offer in await _select_offers(tx, condition, list(task_ids)) if task_ids else ():
        offers[offer.task_id][offer.agent] = offer
    return offers


async def lock_tasks(tx: Transaction, task_ids: list[str]) -> None:
    """Lock in one order, and before any member's row, as a claim does."""
    await tx.run_query("SELECT 1 FROM Nodes WHERE id IN ? ORDER BY id FOR UPDATE", task_ids)


async def apply_change(tx: Transaction, change: OfferChange, now: float) -> bool:
    """Return whether `change` applied. A claim or another daemon may have come first."""
    task_id, agent = change.task_id, change.next_agent
    if (await load_offers(tx, [task_id]))[task_id] != change.expected_offers:
        return False
    message = await messages.find_message(tx, task_id)
    if not message or not message.is_open_task:  # another writer has ended or deleted it
        await delete_offers(tx, task_id)
        return True
    if agent and not (message.is_submitted_task and await roles.is_member(tx, message.to, agent)):
        return False
    if change.previous_state:
        await _end_open_offer(tx, task_id, change.previous_state, now)
    if agent:
        previous = change.expected_offers.get(agent)
        number = previous.number + 1 if previous else 1
        await _save_offer(tx, Offer(task_id, agent, number, OfferState.OPEN, now))
        await tx.run_query(
            "UPDATE WakeRoleMembers SET last_offered_at = ? WHERE agent = ?", now, agent
        )
        await receipts.delete_receipts(tx, task_id)
        receipt = receipts.build_receipt(
            task_id,
            message.sender or "",
            str(message.to),
            agent,
            format_iso(now),
            offerNumber=number,
        )
        await rows.add_edges(tx, [receipt])
    return True


async def record_claim(tx: Transaction, task_id: str, properties: Json, now: str) -> None:
    """End the open offer, and leave the Task as read mail in its assignee's inbox only."""
    assignee, claimed_at = properties["task"]["assignee"], parse_iso(now) or 0.0
    await _end_open_offer(tx, task_id, OfferState.MISSED, claimed_at)
    await receipts.delete_receipts(tx, task_id, kept_agent=assignee)
    if await messages.load_receipts(tx, [task_id], assignee):
        await messages.mark_message(tx, task_id, assignee, "readAt", now)
    else:
        sender, role = str(properties.get("from")), properties["to"]
        receipt = receipts.build_receipt(task_id, sender, role, assignee, now, readAt=now)
        await rows.add_edges(tx, [receipt])
    await roles.save_claim_time(tx, assignee, claimed_at)


async def record_requeue(tx: Transaction, task_id: str, former_assignee: str, now: float) -> None:
    """Let every member be offered the Task again."""
    await receipts.delete_receipts(tx, task_id)
    await tx.run_query(
        "UPDATE WakeOffers SET state = ?, updated_at = ? WHERE task_id = ? AND state <> ?",
        OfferState.MISSED.value,
        now,
        task_id,
        OfferState.LEASE_EXPIRED.value,
    )
    previous = (await load_offers(tx, [task_id]))[task_id].get(former_assignee)
    number = previous.number if previous else 1
    await _save_offer(tx, Offer(task_id, former_assignee, number, OfferState.LEASE_EXPIRED, now))


async def withdraw_offers(tx: Transaction, agent: str, now: float) -> None:
    """End the open offers to `agent` from the roles that it has left."""
    open_offers = await _select_offers(tx, f"{IS_OPEN_OFFER} AND agent = ?", agent)
    await lock_tasks(tx, [offer.task_id for offer in open_offers])
    for offer in open_offers:
        message = await messages.find_message(tx, offer.task_id)
        is_current = (await load_offers(tx, [offer.task_id]))[offer.task_id].get(agent) == offer
        if is_current and message and not await roles.is_member(tx, message.to, agent):
            await _end_open_offer(tx, offer.task_id, OfferState.MISSED, now)
            await receipts.delete_receipts(tx, offer.task_id)


async def delete_offers(tx: Transaction, task_id: str) -> None:
    await tx.run_query("DELETE FROM WakeOffers WHERE task_id = ?", task_id)


async def get_version(tx: Transaction) -> object:
    """Return a value that changes with a role's members or an offer, which the log can miss."""
    last_update = await tx.fetch_value("SELECT max(updated_at) FROM WakeOffers")
    return last_update, len(await list_open_offers(tx)), await roles.load_roles(tx)


async def _end_open_offer(tx: Transaction, task_id: str, state: OfferState, now: float) -> None:
    await tx.run_query(
        f"UPDATE WakeOffers SET state = ?, updated_at = ? WHERE task_id = ? AND {IS_OPEN_OFFER}",
        state.value,
        now,
        task_id,
    )


async def _save_offer(tx: Transaction, offer: Offer) -> None:
    await tx.run_query(
        """INSERT INTO WakeOffers (task_id, agent, number, state, updated_at)
        VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (task_id, agent)
        DO UPDATE SET number = ?3, state = ?4, updated_at = ?5""",
        offer.task_id,
        offer.agent,
        offer.number,
        offer.state.value,
        offer.updated_at,
    )
