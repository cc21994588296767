"""Task state changes. Each writes the node and its typed log row in one transaction."""

from contextlib import suppress

import msgspec

from wake_daemon.core import limits, tasks
from wake_daemon.core.errors import InvalidTransition, Refused, Unauthorized
from wake_daemon.core.evaluator import LogRow
from wake_daemon.core.json_models import Json, Malformed, encode_json
from wake_daemon.core.mail import (
    RETRACTED_TEXT,
    Mail,
    MailList,
    Message,
    OfferDetails,
    TaskDetails,
    build_mail_view,
)
from wake_daemon.core.names import BROADCAST, MESSAGE_PREFIX, SYSTEM, is_role
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import (
    agents,
    leases,
    listings,
    messages,
    notes,
    offers,
    permissions,
    roles,
    rows,
    traces,
)
from wake_daemon.store.graph.schema import (
    EXPIRY,
    IS_LIVE_TASK,
    SENT_AT,
    TASK_GROUP,
    TASK_STATE,
    select_property,
)

# Neo and earlier versions leave a retracted Task in its live state.
IS_NOT_RETRACTED = f"coalesce({select_property('retracted')} || '', '') NOT IN ('1', 'true')"
IS_OPEN_TASK = f"{IS_LIVE_TASK} AND {IS_NOT_RETRACTED}"
_ASSIGNEE_RESULT_STATES = ("Completed", "Failed", "InputRequired")


async def move_task(
    tx: Transaction,
    given_id: str,
    caller: str,
    to: str,
    expected: str | None,
    now: str,
    note: str,
    actor: str = "",
) -> tasks.MoveResult:
    """A person who uses the rights of `caller` is the `actor`, and is recorded instead."""
    task_id, stored = await lock_task(tx, given_id, caller)
    return await apply_move(tx, task_id, stored, caller, to, expected, now, note, actor)


async def assign_task(
    tx: Transaction,
    given_id: str,
    caller: str,
    to: str,
    now: str,
    note: str,
    is_reply_policy_open: bool,
    actor: str = "",
) -> tasks.AssignResult:
    """Cancel an open Task with `note`, and send a Submitted copy to the agent or role `to`."""
    task_id, stored = await lock_task(tx, given_id, caller)
    properties, state = stored["properties"], stored["properties"]["task"]["state"]
    if properties.get("from") != caller:
        raise Unauthorized(f"only its originator may assign {task_id}")
    if next_task_id := properties.get("nextTaskId"):
        raise Refused(f"{task_id} was already assigned; its copy is {next_task_id}")
    if state not in tasks.OPEN_TASK_STATES:
        raise Refused(
            f"{task_id} is {state}, and only an open Task can be assigned; send a new one"
        )
    if to.startswith("@"):
        await agents.require_agents(tx, to)  # its error suggests a close match
    if is_role(to):
        await roles.require_members(tx, to)
    elif not await agents.filter_agents(tx, [to]):
        raise Refused(f"to must be one agent, such as @carol, or role:NAME, got {to!r:.64}")
    copy_id = properties["nextTaskId"] = f"{MESSAGE_PREFIX}{rows.generate_id()}"
    await apply_move(tx, task_id, stored, caller, "Canceled", None, now, note, actor)
    await messages.insert_task_copy(tx, task_id, properties, copy_id, to, now, is_reply_policy_open)
    return tasks.AssignResult(copy_id)


async def lock_task(tx: Transaction, given_id: str, caller: str) -> tuple[str, Json]:
    """Return the Task's id and its node."""
    await agents.require_agents(tx, caller)
    task_id = await messages.resolve_message_id(tx, given_id, caller)
    # The lock serializes concurrent moves: each is validated against the committed state.
    stored = await rows.lock_node(tx, task_id, "MESSAGE", "Task")
    properties = stored["properties"]
    task = properties.get("task")
    if not isinstance(task, dict) or not task.get("state"):
        raise Refused(f"{task_id} is a message without a Task")
    if properties.get("retracted"):
        properties["task"] = tasks.redact_task(task)
    return task_id, stored


async def apply_move(
    tx: Transaction,
    task_id: str,
    stored: Json,
    caller: str,
    to: str,
    expected: str | None,
    now: str,
    note: str,
    actor: str = "",
) -> tasks.MoveResult:
    properties, task = stored["properties"], stored["properties"]["task"]
    targets = await _load_edge_targets(tx, task_id, caller)
    if len(targets["SENT_BY"]) != 1 or len(targets["SENT_TO"]) != 1:
        raise Refused(f"{task_id} does not have exactly one sender and one recipient")
    (originator,), (recipient,) = targets["SENT_BY"], targets["SENT_TO"]
    agent_ids = await agents.filter_agents(tx, [recipient, task.get("assignee")])
    if is_role(recipient):
        may_claim = await roles.is_member(tx, recipient, caller)
    else:
        may_claim = bool(targets["DELIVERED_TO"])
    assignee = tasks.resolve_assignee(caller, properties, recipient, agent_ids, may_claim, to)
    is_involved = may_claim or caller in (originator, assignee)
    if properties.get("retracted") and is_involved and expected is None:
        raise Refused(f"{task_id} was retracted by its sender and is {task['state']}")
    is_requeued = task["state"] == "Submitted" and "lastModifiedAt" in properties
    if is_requeued and is_involved and expected is None and to in _ASSIGNEE_RESULT_STATES:
        raise InvalidTransition(
            f"{caller} cannot move this Task to {to}: its lease expired, so it is Submitted and"
            " must be claimed again"
        )
    if reason := tasks.check_move(
        caller, originator, assignee, task["state"], to, expected, may_claim
    ):
        return tasks.MoveResult(False, 0, task, reason)
    reader = assignee if caller == originator else originator
    if (
        note
        and reader
        and reader != caller
        and "BLOCKED_BY" in await permissions.list_scopes(tx, actor or caller, reader)
    ):
        raise Unauthorized(
            f"{reader} has blocked {caller}, so the Task was not moved; omit the note to move it"
        )
    task["assignee"] = assignee
    properties["taskAssignmentAuthority"] = tasks.AUTHORITY
    await save_state_change(tx, task_id, stored, to, originator, actor or caller, now, note)
    return tasks.MoveResult(True, 1, task)


async def retract_message(tx: Transaction, given_id: str, sender: str, now: str) -> str:
    """Remove a message's text and its sender's notes, cancel an open Task, and return the id."""
    await agents.require_agents(tx, sender)
    message_id = await messages.resolve_message_id(tx, given_id, sender)
    stored = await rows.lock_node(tx, message_id, "MESSAGE", "message")
    properties = stored["properties"]
    if properties.get("from") != sender:
        raise Unauthorized(f"only its sender may retract {message_id}")
    # `name` too, where Neo keeps a copy of the subject.
    properties |= dict.fromkeys(("name", "subject", "bodyText"), RETRACTED_TEXT) | {
        "retracted": True
    }
    if isinstance(task := properties.get("task"), dict):
        await notes.delete_notes(tx, message_id, sender)
        properties["task"] = tasks.redact_task(task)
        if task.get("state") in tasks.OPEN_TASK_STATES:
            properties["task"]["state"] = task["state"]  # the typed row's previousState
            await save_state_change(tx, message_id, stored, "Canceled", sender, sender, now)
            return message_id
    await rows.save_row(tx, "Nodes", message_id, stored)
    return message_id


async def _load_edge_targets(tx: Transaction, task_id: str, caller: str) -> dict[str, set[str]]:
    targets: dict[str, set[str]] = {"SENT_BY": set(), "SENT_TO": set(), "DELIVERED_TO": set()}
    for kind, target in await tx.run_query(
        """SELECT type, target FROM Edges WHERE source = ?
        AND (type IN ('SENT_BY', 'SENT_TO') OR type = 'DELIVERED_TO' AND target || '' = ?)""",
        task_id,
        caller,
    ):
        targets[kind].add(target)
    return targets


async def save_state_change(
    tx: Transaction,
    task_id: str,
    stored: Json,
    to: str,
    originator: str,
    actor: str,
    now: str,
    note: str = "",
) -> None:
    properties, task = stored["properties"], stored["properties"]["task"]
    snapshot = tasks.TaskSnapshot(
        "task-state-change.v1",
        task_id,
        task["state"],
        to,
        originator,
        task.get("assignee") or None,
        properties.get("taskAssignmentAuthority"),
        now,
        actor,
    )
    task["state"], properties["lastModifiedAt"] = to, now
    recipient = properties.get("to")
    if to == "Submitted" and recipient != task.get("assignee"):
        task["assignee"] = None  # the typed row still names the former assignee, to notify it
    await rows.save_row(tx, "Nodes", task_id, stored)
    event_id = rows.generate_id()
    await tx.run_query(
        """INSERT INTO GraphLog (entity_id, entity_type, event_id, event_payload)
        VALUES (?, 'task_state_changed', ?, ?)""",
        task_id,
        event_id,
        encode_json(snapshot),
    )
    if note:
        await notes.insert_note(tx, event_id, snapshot, note)
    if is_role(recipient) and to not in tasks.OPEN_TASK_STATES:
        await offers.delete_offers(tx, task_id)
    elif is_role(recipient) and snapshot.previous_state == "Submitted":
        await offers.record_claim(tx, task_id, properties, now)


async def has_open_task_in_group(tx: Transaction, originator: str, task_group: str) -> bool:
    query = f"""SELECT 1 FROM Nodes WHERE {IS_OPEN_TASK}
        AND {select_property("from")} = ? AND {TASK_GROUP} = ? LIMIT 1"""
    return bool(await tx.fetch_value(query, originator, task_group))


def format_expiry_cutoff(now: str) -> str:
    """Return the ISO time `now` in the form of `EXPIRY`."""
    return now[:19].replace("T", " ")


async def find_overdue(
    tx: Transaction, now: str, limit: int, excluded_ids: list[str], lock_clause: str = ""
) -> list[tuple[str, str]]:
    """Return (id, data) of the open Tasks that expired before the second of `now`."""
    # `|| ''` prevents the use of the mailbox indexes.
    task_rows = await tx.run_query(
        f"""SELECT id, data FROM Nodes WHERE {IS_LIVE_TASK} AND {EXPIRY} < ?
        AND $field(data, label) || '' = 'MESSAGE' AND NOT (id IN ?) LIMIT ? {lock_clause}""",
        format_expiry_cutoff(now),
        excluded_ids,
        limit,
    )
    return sorted(map(tuple, task_rows))


async def expire_overdue(
    tx: Transaction, now: str, limit: int, excluded_ids: list[str]
) -> tuple[int, list[str]]:
    """Expire up to `limit` Tasks. Return their count, and the ids of malformed ones."""
    overdue = await find_overdue(tx, now, limit, excluded_ids, "FOR UPDATE SKIP LOCKED")
    malformed_ids = []
    for task_id, data in overdue:
        try:
            stored = rows.parse_row(task_id, data)
        except Refused:
            malformed_ids.append(task_id)
            continue
        senders = (await _load_edge_targets(tx, task_id, SYSTEM))["SENT_BY"]
        originator = min(senders, default=stored["properties"].get("from"))
        await save_state_change(tx, task_id, stored, "Expired", originator, SYSTEM, now)
    return len(overdue) - len(malformed_ids), malformed_ids


async def list_open_tasks(
    tx: Transaction, limit: int | None = None, assignee: str = "", sender: str = ""
) -> list[Mail]:
    """Return the open Tasks, or only those that have either `assignee` or `sender`."""
    limit_clause = "" if limit is None else f"LIMIT {limit:d}"
    ids = await tx.fetch_column(
        f"""SELECT id FROM Nodes WHERE {IS_OPEN_TASK}
        AND (?1 || ?2 = '' OR {select_property("task.assignee")} = nullif(?1, '')
            OR {select_property("from")} = nullif(?2, '')) {limit_clause}""",
        assignee,
        sender,
    )
    views = []
    for task_id, message in (await messages.load_messages(tx, ids)).items():
        if isinstance(message, Message):
            holder = (message.visible_task or {}).get("assignee")
            receipts = {}
            if isinstance(holder, str) and holder != message.to:  # it claimed a shared Task
                receipts = await messages.load_receipts(tx, [task_id], holder)
            flags = receipts.get(task_id, message)
            views.append(build_mail_view(task_id, message, flags, body=False))
    return sorted(views, key=lambda view: view.sent_at or "")


async def load_open_task_page(
    tx: Transaction, agent: str, limit: int, before: str | None, state: str = ""
) -> MailList:
    """Return the open Tasks that `agent` sent, is assigned or can claim, newest first."""
    await agents.require_agents(tx, agent)
    sort_key, before_id = f"coalesce({SENT_AT}, '') || id", ""
    if before:
        before_id = await messages.resolve_message_id(tx, before, agent)
    ids = await tx.fetch_column(
        f"""SELECT id FROM Nodes n WHERE {IS_OPEN_TASK}
        AND (?1 IN ({select_property("from")}, {select_property("to")})
            OR {TASK_STATE} = 'Submitted' AND {select_property("to")} IN ?4
            OR ({select_property("to")} = '{BROADCAST}' AND {TASK_STATE} = 'Submitted'
                OR {select_property("task.assignee")} = ?1)
            AND EXISTS (SELECT 1 FROM Edges
                WHERE type = 'DELIVERED_TO' AND source = n.id AND target = ?1))
        AND ?5 IN ('', {TASK_STATE})
        AND (?2 = '' OR {sort_key} < (SELECT {sort_key} FROM Nodes WHERE id = ?2))
        ORDER BY {sort_key} DESC LIMIT ?3""",
        agent,
        before_id,
        limit + 1,
        await roles.list_agent_roles(tx, agent),
        state,
    )
    page = await listings.load_mail_views(tx, ids[:limit], agent)
    if len(ids) > limit:
        page.next_before = ids[limit - 1]
    return page


async def get_task(tx: Transaction, given_id: str) -> TaskDetails:
    task_id = await messages.resolve_message_id(tx, given_id)
    message = await messages.require_message(tx, task_id)
    view = build_mail_view(task_id, message, message, body=True)
    if not view.task:
        raise Refused(f"{task_id} is a message without a Task")
    noted_moves = {move.source_event_id: move for move in await notes.list_notes(tx, view)}
    logged_moves = []
    for row in await traces.list_moves(tx, task_id, limits.MAX_LOG_ID):
        if row.source in noted_moves:
            logged_moves.append(noted_moves.pop(row.source))
        else:
            with suppress(Malformed):
                logged_moves.append(parse_move(row))
    # Compaction removes the oldest rows, so the notes without a row come first.
    moves = [*noted_moves.values(), *logged_moves]
    details = TaskDetails(**msgspec.structs.asdict(view), moves=moves)
    if message.is_submitted_task:
        details.offers = [
            OfferDetails(offer.agent, offer.state.value, format_iso(offer.updated_at))
            for offer in (await offers.load_offers(tx, [task_id]))[task_id].values()
        ]
    lease = await leases.get_lease(tx, task_id)
    if view.task.get("state") == "Working" and lease and lease.expires_at is not None:
        details.lease_expires_at = format_iso(lease.get_deadline(message.last_modified_at))
    return details


def parse_move(row: LogRow) -> tasks.TaskMove:
    snapshot = tasks.parse_snapshot(row.entity_id, row.data)
    return tasks.TaskMove(
        row.source,
        row.entity_id,
        snapshot.previous_state,
        snapshot.new_state,
        actor if isinstance(actor := snapshot.inferred_actor, str) else None,
        snapshot.last_modified_at,
    )
