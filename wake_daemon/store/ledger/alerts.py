"""The stored alerts, and the queries that find their causes. `core/alerts.py` has the rules."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from wake_daemon.core.agent_state import LEASE_GAP_SECONDS, TEAM
from wake_daemon.core.alerts import Alert, AlertKey
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.digest_state import DELIVERED_STATES
from wake_daemon.core.names import strip_offer_number
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.core.reasons import BUDGET_HOLDS, HoldKind, render_reason
from wake_daemon.core.times import format_local_time
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger import stalls

NOTICE_SECONDS = 86_400.0
STOPPED_SECONDS = 300.0  # a person who is present answers a dialog or restarts an agent sooner
MAX_STALLED_ALERTS = 300  # each check reads them all
MIN_GONE_SECONDS = 90.0  # an agent that is being started is gone for up to a minute
LONG_TURN_FACTOR = 4  # times `held_seconds`, so two hours by default
_INSERT = f"INSERT INTO alerts ({', '.join(Alert.__struct_fields__)}) VALUES (?, ?, ?, ?, ?, ?, ?)"


class UnseenMail(NamedTuple):
    route_id: str
    agent: str
    message_id: str


async def list_alerts(tx: Transaction) -> list[Alert]:
    query = f"SELECT {', '.join(Alert.__struct_fields__)} FROM alerts ORDER BY raised_at"
    return [Alert(*row) for row in await tx.run_query(query)]


async def save_alerts(
    tx: Transaction, stored: Sequence[Alert], planned: Mapping[AlertKey, Alert]
) -> None:
    """Replace the rows `stored` with `planned`, writing only the differences."""
    await tx.run_for_each(
        "DELETE FROM alerts WHERE kind = ? AND subject = ?",
        [alert.key for alert in stored if alert != planned.get(alert.key)],
    )
    await tx.run_for_each(_INSERT, list(map(astuple, set(planned.values()) - set(stored))))


async def add_notice(tx: Transaction, kind: str, subject: str, text: str, now: float) -> None:
    notice = Alert(kind, subject, text, now, resolved_at=now + NOTICE_SECONDS)
    await tx.run_query(f"{_INSERT} ON CONFLICT DO NOTHING", *astuple(notice))


async def remove_notice(tx: Transaction, kind: str, subject: str) -> None:
    await tx.run_query("DELETE FROM alerts WHERE kind = ? AND subject = ?", kind, subject)


async def clear_budget_alerts(tx: Transaction, agent: str) -> None:
    """Backdate their resolution, so that neither their end nor a new start is delayed."""
    await tx.run_query(
        f"UPDATE alerts SET resolved_at = 0 WHERE kind = 'budget' AND ?1 IN (subject, '{TEAM}')",
        agent,
    )


async def find_delivered_keys(tx: Transaction, source_ids: Collection[str]) -> set[tuple[str, str]]:
    """Return (source id, route id) for the events that have, or may have, arrived."""
    rows = await tx.run_query(
        """SELECT e.source_id, e.route FROM events e LEFT JOIN digests d ON d.id = e.digest
        WHERE e.source_id IN ?
        AND (e.dropped = 'pruned' OR d.unknown_count > 0 OR e.dropped IS NULL AND d.state IN ?)""",
        list(source_ids),
        list(DELIVERED_STATES),
    )
    return {(source_id, route_id) for source_id, route_id in rows}


async def list_unseen_mail(tx: Transaction, sent_before: float) -> list[UnseenMail]:
    """Return the mail of the wakes after which no turn has been seen."""
    rows = await tx.run_query(
        """SELECT r.id, r.agent, e.source_id FROM routes r JOIN events e ON e.digest = r.digest_id
        WHERE r.unseen_since <= ? AND e.kind = 'sent_to_me' AND e.dropped IS NULL""",
        sent_before,
    )
    return [UnseenMail(route_id, agent, strip_offer_number(key)) for route_id, agent, key in rows]


async def find_causes(
    tx: Transaction, now: float, held_seconds: float, unseen_seconds: float
) -> dict[AlertKey, str]:
    """Return the text of each condition alert that applies at `now`, as `problem; fix`."""
    causes = await _find_stopped_agents(tx, now, min(STOPPED_SECONDS, held_seconds))
    causes |= await _find_held_routes(tx, now, held_seconds, causes)
    for route_id, agent, label, since in await tx.run_query(
        "SELECT id, agent, label, unseen_since FROM routes WHERE unseen_since <= ?",
        now - unseen_seconds,
    ):
        causes["unseen", route_id] = (
            f"a wake went to {agent} by {label}, but no turn was seen since"
            f" {format_local_time(since)}; check its terminal"
        )
    causes |= await _find_turn_causes(tx, now - LONG_TURN_FACTOR * held_seconds)
    for route_id, agent, label, since in await tx.run_query(
        """SELECT r.id, r.agent, r.label, min(d.ended_at) FROM digests d
        JOIN routes r ON r.id = d.route WHERE d.state = 'dead' GROUP BY r.id, r.agent, r.label"""
    ):
        causes["dead", route_id] = (
            f"gave up on a wake for {agent} by {label} on {format_local_time(since)};"
            " see `wake-daemon dead list`"
        )
    for agent, problem in await tx.run_query(
        """SELECT agent, problem FROM autostarts s WHERE problem <> ''
        AND (SELECT state FROM agents WHERE agent = s.agent) = 'gone'"""
    ):
        causes["autostart", agent] = problem
        causes.pop(("gone", agent), None)  # a started harness may be waiting at its login
    return causes | await _find_stalled_tasks(tx)


async def _find_stalled_tasks(tx: Transaction) -> dict[AlertKey, str]:
    """The oldest keep their alerts, and one more alert stands for the rest."""
    oldest = await stalls.list_alerts(tx, MAX_STALLED_ALERTS + 1)
    causes = {("stalled", each.task_id): each.text for each in oldest[:MAX_STALLED_ALERTS]}
    if len(oldest) > MAX_STALLED_ALERTS:
        causes["stalled", ""] = (
            f"more than {MAX_STALLED_ALERTS} Tasks have stalled; see `wake-daemon task list`"
        )
    return causes


async def _find_stopped_agents(tx: Transaction, now: float, delay: float) -> dict[AlertKey, str]:
    """Find the agents at a dialog or a usage limit, and the gone ones that have a wake waiting."""
    causes: dict[AlertKey, str] = {}
    for agent, state, evidence, since, expires_at, held_since in await tx.run_query(
        """SELECT agent, state, evidence, state_since, expires_at,
            (SELECT min(held_since) FROM routes r WHERE r.agent = a.agent AND r.hold = a.state)
        FROM agents a WHERE state IN ('blocked', 'limited', 'gone') AND expires_at > ?""",
        now - LEASE_GAP_SECONDS,
    ):
        is_held = held_since is not None
        if expires_at <= now and not is_held:  # otherwise its next attempt renews the lease
            continue
        start, evidence = format_local_time(since), sanitize_line(evidence, 250)
        if state == AgentState.BLOCKED and now - since >= delay:
            causes[state, agent] = (
                f"{agent} has been waiting at a dialog since {start}; answer it in its terminal"
            )
        elif state == AgentState.LIMITED and (is_held or now - since >= delay):
            causes[state, agent] = (
                f"{agent} has been at a usage limit since {start} ({evidence}); its wakes wait"
                f" for the reset, or raise the limit and run `wake-daemon resume {agent}`"
            )
        elif state == AgentState.GONE and is_held:
            since = max(since, held_since)
            if now - since >= max(delay, MIN_GONE_SECONDS):
                causes[state, agent] = (
                    f"{agent} is not running, and has had a wake waiting since"
                    f" {format_local_time(since)}; start it again ({evidence})"
                )
    return causes


async def _find_held_routes(
    tx: Transaction, now: float, held_seconds: float, stopped_agents: Collection[AlertKey]
) -> dict[AlertKey, str]:
    causes: dict[AlertKey, str] = {}
    # `resume` resets `budget_used` before the dispatcher lifts the hold.
    for route_id, agent, label, hold, stored_reason, since in await tx.run_query(
        f"""SELECT id, agent, label, hold, reason, held_since FROM routes r
        WHERE held_since IS NOT NULL AND hold NOT IN ('paused', 'gather', 'failed')
        AND CASE hold
            WHEN 'disabled' THEN true
            WHEN 'agent-budget' THEN (SELECT budget_used FROM agents WHERE agent = r.agent) > 0
            WHEN 'team-budget' THEN (SELECT budget_used FROM agents WHERE agent = '{TEAM}') > 0
            ELSE held_since <= ? END
        ORDER BY held_since DESC""",
        now - held_seconds,
    ):
        reason, start = render_reason(stored_reason), format_local_time(since)
        is_starting = hold == HoldKind.GONE and now - since < MIN_GONE_SECONDS
        if hold in BUDGET_HOLDS:
            subject = agent if hold == HoldKind.AGENT_BUDGET else ""
            command = f"wake-daemon resume {subject}".strip()
            causes["budget", subject] = (
                f"{subject or 'the team'} is {reason}, and wakes have waited since {start};"
                f" mail is kept; `{command}` lifts it"
            )
        elif hold == HoldKind.DISABLED:
            causes["disabled", route_id] = (
                f"the route of {agent} by {label} is {reason}; mail is kept;"
                f" `wake-daemon resume {agent}` turns it back on, and `unsubscribe` removes it"
            )
        elif (hold, agent) not in stopped_agents and not is_starting:
            causes["held", route_id] = (
                f"a wake for {agent} by {label} has waited since {start}: {reason};"
                f" see `wake-daemon why {agent}`"
            )
    return causes


async def _find_turn_causes(tx: Transaction, started_before: float) -> dict[AlertKey, str]:
    """Find the wakes whose turns keep failing, or whose turn began before `started_before`."""
    causes: dict[AlertKey, str] = {}
    for route_id, agent, label, since in await tx.run_query(
        """SELECT r.id, r.agent, r.label, d.created_at FROM digests d
        JOIN routes r ON r.id = d.route WHERE d.ended_at IS NULL AND d.failure_count >= 2"""
    ):
        causes["failing", route_id] = (
            f"at least 2 turns of {agent} by {label} have failed since {format_local_time(since)};"
            f" the wake is repeated, and `wake-daemon why {agent}` shows the cause"
        )
    for route_id, agent, label, state, since in await tx.run_query(
        """SELECT r.id, r.agent, r.label, d.state, coalesce(d.seen_at, r.last_wake_at)
        FROM digests d JOIN routes r ON r.id = d.route
        WHERE d.ended_at IS NULL AND d.state IN ('accepted', 'processing')
        AND coalesce(d.seen_at, r.last_wake_at) <= ?""",
        started_before,
    ):
        problem = "has been in one turn" if state == "processing" else "has had an unstarted wake"
        causes["long_turn", route_id] = (
            f"{agent} by {label} {problem} since {format_local_time(since)};"
            " check its terminal, and interrupt it if it is stuck"
        )
    return causes
