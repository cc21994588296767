"""Claiming the next Task, renewing its lease, and requeueing it when the lease expires.

Each holds the Task's lock, as a move does, so an expiry and a late move have one winner.
"""

from contextlib import suppress

from wake_daemon.core.errors import Refused, Unauthorized
from wake_daemon.core.json_models import Json
from wake_daemon.core.leases import (
    MAX_EXPIRY_COUNT,
    ClaimResult,
    Lease,
    RenewResult,
    format_expiry_note,
)
from wake_daemon.core.names import BROADCAST, SYSTEM, is_role
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import (
    agents,
    leases,
    messages,
    notes,
    offers,
    permissions,
    receipts,
    roles,
    rows,
    tasks,
)
from wake_daemon.store.graph.schema import (
    EXPIRY,
    IS_RECEIPT,
    QUEUE_ORDER,
    match_queue,
    select_property,
)

MAX_EXPIRIES_PER_CLAIM = 10
_LOCK_UNLESS_LOCKED = "SELECT data FROM Nodes WHERE id = ? FOR UPDATE SKIP LOCKED"


async def claim_task(
    tx: Transaction, caller: str, lease_seconds: float | None, now: float
) -> ClaimResult:
    """Move the most urgent, then the oldest, Task that `caller` may claim to Working."""
    await agents.require_agents(tx, caller)
    await expire_leases(tx, now, MAX_EXPIRIES_PER_CLAIM)  # so that workers need no daemon
    now_text = format_iso(now)
    if not (task_id := await _claim_next_task(tx, caller, now_text)):
        return ClaimResult(None)
    await messages.mark_message(tx, task_id, caller, "readAt", now_text)
    mail = await messages.get_message(tx, task_id, caller)
    mail.notes = await notes.list_notes(tx, mail) or None
    if not is_role(mail.to):  # it can precede the offered Task, which `caller` has not declined
        await roles.save_claim_time(tx, caller, now)
    if lease_seconds is None:
        return ClaimResult(task_id, message=mail)
    previous, expires_at = await leases.get_lease(tx, task_id), now + lease_seconds
    expiry_count = previous.expiry_count if previous else 0
    await leases.save_lease(tx, Lease(task_id, caller, lease_seconds, expires_at, expiry_count))
    return ClaimResult(task_id, format_iso(expires_at), mail)


async def _claim_next_task(tx: Transaction, caller: str, now: str) -> str | None:
    """Wait for a locked Task only if there is no other, so that one slow worker delays nobody."""
    skipped_ids: list[str] = []
    locked_ids = []
    while task_id := await _find_next_task(tx, caller, skipped_ids, now):
        if not await tx.fetch_value(_LOCK_UNLESS_LOCKED, task_id):
            locked_ids.append(task_id)
        elif await _try_claim(tx, task_id, caller, now):
            return task_id
        skipped_ids.append(task_id)
    for task_id in locked_ids:  # the lock may be an offer's, which leaves the Task Submitted
        if await _try_claim(tx, task_id, caller, now):
            return task_id
    return None


async def _find_next_task(
    tx: Transaction, caller: str, skipped_ids: list[str], now: str
) -> str | None:
    """Compare the first Task of each of the caller's queues: its own, its roles' and everyone's."""
    blocked_senders = [sender for sender, _ in await permissions.load_blocks(tx, [caller])]
    heads: list[tuple[int, object, int, str]] = []
    for address in (caller, BROADCAST, *await roles.list_agent_roles(tx, caller)):
        heads += await tx.run_query(
            f"""SELECT {QUEUE_ORDER}, id FROM Nodes n
            WHERE {match_queue("?1")} AND {tasks.IS_NOT_RETRACTED}
            AND coalesce({EXPIRY} >= ?2, true) AND NOT (id IN ?3)
            AND NOT (coalesce({select_property("from")}, '') IN ?4)
            AND (?1 <> '{BROADCAST}' OR (SELECT count(*) FROM Edges
                WHERE {IS_RECEIPT} AND source = n.id AND target = ?5) > 0)
            ORDER BY {QUEUE_ORDER} LIMIT 1""",
            address,
            tasks.format_expiry_cutoff(now),
            skipped_ids,
            [] if address == caller else blocked_senders,
            caller,
        )
    keys = [(rank, str(sent_at or ""), rowid, task_id) for rank, sent_at, rowid, task_id in heads]
    return min(keys)[-1] if keys else None


async def _try_claim(tx: Transaction, task_id: str, caller: str, now: str) -> bool:
    """Return False if another agent came first, or if another writer left the Task malformed."""
    with suppress(Refused):
        _, stored = await tasks.lock_task(tx, task_id, caller)
        await messages.require_message(tx, task_id)
        moved = await tasks.apply_move(tx, task_id, stored, caller, "Working", "Submitted", now, "")
        return moved.success
    return False


async def renew_lease(tx: Transaction, given_id: str, caller: str, now: float) -> RenewResult:
    task_id, stored = await tasks.lock_task(tx, given_id, caller)
    await messages.get_message(tx, task_id, caller)  # raises unless `caller` may read the Task
    task, lease = stored["properties"]["task"], await leases.get_lease(tx, task_id)
    if task["state"] not in ("Working", "InputRequired") or task.get("assignee") != caller:
        assignee_hint = f" with {task['assignee']}" if task.get("assignee") else ""
        raise Unauthorized(
            f"{caller} holds no lease on {task_id}, which is {task['state']}{assignee_hint};"
            " stop working on it"
        )
    if not lease or lease.expires_at is None:
        raise Refused(f"{task_id} was claimed without a lease, so it needs no renewal")
    await leases.save_lease(tx, lease._replace(expires_at=now + lease.seconds))
    return RenewResult(task_id, format_iso(now + lease.seconds))


async def expire_leases(tx: Transaction, now: float, limit: int) -> tuple[int, int]:
    """Handle up to `limit` due leases. Return how many were handled, and how many expired."""
    handled_count = expired_count = 0
    for task_id in await leases.list_due_ids(tx, now, limit):
        data = await tx.fetch_value(_LOCK_UNLESS_LOCKED, task_id)
        if data is None and await tx.fetch_value("SELECT 1 FROM Nodes WHERE id = ?", task_id):
            continue  # another transaction is moving, renewing or expiring it
        handled_count += 1
        lease = await leases.get_lease(tx, task_id)  # read under the lock
        if lease and lease.expires_at is not None and lease.expires_at <= now:
            expired_count += await _handle_due_lease(tx, lease, data, now)
    return handled_count, expired_count


async def _handle_due_lease(tx: Transaction, lease: Lease, data: str | None, now: float) -> bool:
    """Return whether `lease` has expired. `data` is its Task's node, if that still exists."""
    message = await messages.find_message(tx, lease.task_id)
    task = (message and message.visible_task) or {}
    if not data or not message or task.get("state") not in ("Working", "InputRequired"):
        await leases.delete_lease(tx, lease.task_id)
        return False
    deadline = lease.get_deadline(message.last_modified_at)
    if task["state"] == "InputRequired":  # the assignee is waiting for the originator
        deadline = now + lease.seconds
    if deadline > now:
        await leases.save_lease(tx, lease._replace(expires_at=deadline))
        return False
    await _expire_lease(tx, lease, rows.parse_row(lease.task_id, data), now)
    return True


async def _expire_lease(tx: Transaction, lease: Lease, stored: Json, now: float) -> None:
    task_id, expiry_count, now_text = lease.task_id, lease.expiry_count + 1, format_iso(now)
    originator, recipient = stored["properties"].get("from"), stored["properties"].get("to")
    state = "Submitted" if expiry_count < MAX_EXPIRY_COUNT else "Failed"
    note = format_expiry_note(lease.assignee, expiry_count)
    await tasks.save_state_change(tx, task_id, stored, state, originator, SYSTEM, now_text, note)
    if state == "Failed":
        await leases.delete_lease(tx, task_id)
        return
    await leases.save_lease(tx, lease._replace(expires_at=None, expiry_count=expiry_count))
    if is_role(recipient):
        await offers.record_requeue(tx, task_id, lease.assignee, now)
    elif recipient == BROADCAST:
        await receipts.reissue_receipts(tx, task_id, expiry_count + 1, now_text)
