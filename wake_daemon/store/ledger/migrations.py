"""From ledger format 1 to format 2."""

from wake_daemon.core.agent_state import TEAM
from wake_daemon.core.delivery import Handover
from wake_daemon.core.json_models import OBJECT_DECODER, encode_json
from wake_daemon.core.reasons import ReasonCode
from wake_daemon.store.db import Transaction

_RENAMED_COLUMNS = {
    "routes": {
        "adapter": "transport",
        "window_s": "window_seconds",
        "waiting": "pending_count",
        "overflow": "is_overflowing",
        "failing": "is_failing",
        "claim": "claim_token",
        "digest": "digest_id",
        "wakes": "wake_count",
        "delivered": "delivered_count",
        "dropped": "dropped_count",
    },
    "digests": {
        "attempts": "attempt_count",
        "unknowns": "unknown_count",
        "backed_off": "backoff_seconds",
    },
    "agents": {
        "paused": "is_paused",
        "budget_from": "budget_started_at",
        "turn_at": "last_turn_at",
    },
    "alerts": {"told": "is_notified", "over_at": "resolved_at"},
}
_STATEMENTS = (
    "ALTER TABLE routes ADD COLUMN max_digest_size INTEGER",
    "ALTER TABLE routes ADD COLUMN open_digest_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE routes ADD COLUMN completed_turn_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE routes ADD COLUMN failed_turn_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE routes ADD COLUMN interrupted_turn_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE routes ADD COLUMN saved_turn_count INTEGER NOT NULL DEFAULT 0",
    "UPDATE routes SET saved_turn_count = delivered_count - wake_count",
    """UPDATE routes SET saved_turn_count = saved_turn_count + stale.event_count
    FROM (SELECT e.route, count(*) AS event_count FROM events e
        LEFT JOIN digests d ON d.id = e.digest WHERE coalesce(d.unknown_count, 0) = 0
        AND e.dropped IN ('already read', 'archived', 'retracted', 'no longer in the graph',
            'revoked', 'the team is at work again') GROUP BY e.route) AS stale
    WHERE id = stale.route""",
    "ALTER TABLE routes ADD COLUMN is_for_model INTEGER NOT NULL DEFAULT 0",
    "UPDATE routes SET is_for_model = 1 WHERE transport = 'harness'",
    "ALTER TABLE routes ADD COLUMN has_text_format INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE routes ADD COLUMN receives_alerts INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE alerts ADD COLUMN notified_at REAL",
    """CREATE INDEX agents_stopped ON agents (expires_at)
    WHERE state IN ('blocked', 'limited', 'gone')""",
    "ALTER TABLE events ADD COLUMN is_deferred INTEGER NOT NULL DEFAULT 0",
    # The `repeat_count` of its digest when it was added to a running turn. It tells that turn from
    # a later one, which a wake may have started.
    "ALTER TABLE events ADD COLUMN piggyback_repeat_count INTEGER",
    "CREATE INDEX events_deferred ON events (route) WHERE is_deferred = 1",
    """CREATE TABLE read_marks (agent TEXT NOT NULL, message_id TEXT NOT NULL,
        PRIMARY KEY (agent, message_id))""",
    "ALTER TABLE digests ADD COLUMN handover TEXT",
    "ALTER TABLE digests ADD COLUMN repeat_count INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE digests ADD COLUMN failure_count INTEGER NOT NULL DEFAULT 0",
    """UPDATE digests SET repeat_count = unknown_count
    WHERE route IN (SELECT id FROM routes WHERE transport = 'command')""",
    "ALTER TABLE agents ADD COLUMN is_self_reported INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE agents ADD COLUMN state_before_dialog TEXT",
    "ALTER TABLE agents ADD COLUMN state_since REAL NOT NULL DEFAULT 0",
    "UPDATE agents SET state_since = reported_at",
    """CREATE TABLE stalls (task_id TEXT NOT NULL, version TEXT NOT NULL,
        stage INTEGER NOT NULL, notified_at REAL NOT NULL, alert_text TEXT,
        PRIMARY KEY (task_id, version))""",
    "CREATE INDEX stalls_alerted ON stalls (notified_at, task_id) WHERE alert_text IS NOT NULL",
    """CREATE TABLE autostarts (agent TEXT PRIMARY KEY, options TEXT NOT NULL,
        conversation_id TEXT NOT NULL DEFAULT '', start_count INTEGER NOT NULL DEFAULT 0,
        started_at REAL NOT NULL DEFAULT 0, problem TEXT NOT NULL DEFAULT '')""",
    "ALTER TABLE routes ADD COLUMN unused_since REAL",
    "ALTER TABLE commands ADD COLUMN unused_since REAL",
    "ALTER TABLE digests ADD COLUMN claimed_at REAL",
    "ALTER TABLE events ADD COLUMN dropped_at REAL",
    # Set when it is dropped after an attempt that may have arrived, or after a failed turn.
    "ALTER TABLE events ADD COLUMN was_attempted INTEGER",
    """UPDATE events SET was_attempted = 1 WHERE dropped IS NOT NULL
    AND digest IN (SELECT id FROM digests WHERE unknown_count > 0 AND state = 'dropped')""",
    """CREATE INDEX events_task ON events ($field(payload, taskId))
    WHERE kind = 'task_state_changed' AND payload <> ''""",
    """CREATE TABLE past_subscriptions (id INTEGER PRIMARY KEY, subscription TEXT NOT NULL,
        agent TEXT NOT NULL, terms TEXT NOT NULL, has_text_format INTEGER NOT NULL,
        ended_at REAL NOT NULL)""",
    "CREATE INDEX past_subscriptions_agent ON past_subscriptions (agent, ended_at)",
    "CREATE INDEX IF NOT EXISTS admitted_route ON admitted (route)",
    """CREATE TABLE streams (agent TEXT NOT NULL, feed_id TEXT NOT NULL, is_open INTEGER NOT NULL,
        expires_at REAL NOT NULL, PRIMARY KEY (agent, feed_id))""",
    """CREATE TABLE stream_events (id INTEGER PRIMARY KEY AUTOINCREMENT, agent TEXT NOT NULL,
        source_id TEXT NOT NULL, kind TEXT NOT NULL, payload TEXT NOT NULL,
        created_at REAL NOT NULL, sent_at REAL, UNIQUE (source_id, agent))""",
    "CREATE INDEX stream_notices ON stream_events (id) WHERE payload <> ''",
    "CREATE INDEX stream_events_unsent ON stream_events (agent, id) WHERE sent_at IS NULL",
    # A claim locks its agent's row and the team's, so each must exist.
    f"""INSERT INTO agents (agent) SELECT agent FROM routes UNION SELECT '{TEAM}' WHERE true
    ON CONFLICT DO NOTHING""",
    # Format 1 dropped a digest's last event and ended the digest in separate commits.
    """UPDATE digests SET state = 'dropped', ended_at = created_at WHERE state = 'open'
    AND NOT EXISTS (SELECT 1 FROM events WHERE digest = digests.id AND dropped IS NULL)""",
    """UPDATE routes SET claim_token = NULL, due_at = 0 WHERE claim_token IS NOT NULL
    AND digest_id IN (SELECT id FROM digests WHERE state = 'dropped')""",
    """UPDATE routes SET open_digest_count =
        (SELECT count(*) FROM digests WHERE route = routes.id AND state = 'open')""",
    """UPDATE digests SET state = CASE
        WHEN id IN (SELECT digest_id FROM routes WHERE claim_token IS NOT NULL) THEN 'in_flight'
        WHEN attempt_count > 0 THEN 'retry_scheduled' ELSE 'held' END WHERE state = 'open'""",
    "DROP INDEX digests_open",
    "CREATE INDEX digests_open ON digests (route, id) WHERE ended_at IS NULL",
    "CREATE INDEX digests_handed_over ON digests (route) WHERE handover IS NOT NULL",
    "CREATE INDEX digests_failing ON digests (route) WHERE ended_at IS NULL AND failure_count >= 2",
    "UPDATE routes SET hold = 'held' WHERE hold = 'idle'",
)
# Format 1 stored sentences. Those that are not listed here become the data of DESCRIBED.
_REASON_CODES = {
    "paused by the operator": ReasonCode.PAUSED,
    "reading a backlog": ReasonCode.BACKLOG,
    "its window is open": ReasonCode.WINDOW,
    "low priority waits for company": ReasonCode.LOW_PRIORITY,
    "woken a moment ago": ReasonCode.GAP,
    "already read": ReasonCode.ALREADY_READ,
    "archived": ReasonCode.ARCHIVED,
    "retracted": ReasonCode.RETRACTED,
    "no longer in the graph": ReasonCode.DELETED,
    "revoked": ReasonCode.REVOKED,
    "its own doing": ReasonCode.SELF_AUTHORED,
    "granted before this route existed": ReasonCode.OLD_GRANT,
    "the team is at work again": ReasonCode.TEAM_ACTIVE,
    "unsubscribed": ReasonCode.UNSUBSCRIBED,
    "unsubscribed by the retry": ReasonCode.UNSUBSCRIBED_AFTER_ATTEMPT,
    "by the operator": ReasonCode.OPERATOR,
}
_METHOD_CODES = {
    "its rewake hook": "rewake",
    "its channel": "channel",
    "its end-of-turn hook": "turn_end",
    "its inbox socket": "inbox",
    "Codex's queue": "queue",
    "OpenCode's server": "server",
    "tmux": "tmux",
}
_REASON_COLUMNS = {
    "routes": "reason",
    "digests": "reason",
    "journal": "reason",
    "events": "dropped",
}


async def _move_handovers(tx: Transaction) -> None:
    """Format 1 kept a digest's handover in its agent's session."""
    for agent, details in await tx.run_query("SELECT agent, details FROM sessions"):
        binding = OBJECT_DECODER.decode(details)
        session = binding.get("session") or {}
        session["waiters"] = {}  # they run the previous release, and exit once they are not listed
        if ticket := session.pop("ticket", None):
            handover = Handover(
                method=_METHOD_CODES.get(ticket["way"], ""),
                key=ticket["key"],
                text=ticket["text"],
                offered_at=ticket["at"],
                title=ticket["way"],
                is_typed=ticket["taken"] and ticket["way"] == "tmux",
                failed_methods=tuple(_METHOD_CODES[phrase] for phrase in ticket["tried"]),
            )
            await tx.run_query(
                "UPDATE digests SET handover = ? WHERE id = ? AND ended_at IS NULL",
                encode_json(handover),
                ticket["wake"],
            )
        await tx.run_query(
            "UPDATE sessions SET details = ? WHERE agent = ?", encode_json(binding), agent
        )


async def upgrade_to_format_2(tx: Transaction) -> None:
    for table, columns in _RENAMED_COLUMNS.items():
        for old_name, new_name in columns.items():
            await tx.run_query(f"ALTER TABLE {table} RENAME COLUMN {old_name} TO {new_name}")
    for statement in _STATEMENTS:
        await tx.run_query(statement)
    await _move_handovers(tx)
    cases = " ".join(f"WHEN '{text}' THEN '{code}'" for text, code in _REASON_CODES.items())
    for table, column in _REASON_COLUMNS.items():
        await tx.run_query(
            f"""UPDATE {table} SET {column} =
                CASE {column} {cases} ELSE '{ReasonCode.DESCRIBED}:' || {column} END
            WHERE {column} <> '{ReasonCode.PRUNED}'"""
        )
