"""The ledger's tables in format 1. migrations.py has the changes of format 2.

The present columns of `routes`, `digests` and `agents` are the fields of `Route`, `Digest` and
`AgentRecord` in `core`.
"""

from wake_daemon.store.db import Schema, Transaction
from wake_daemon.store.ledger.migrations import upgrade_to_format_2

IS_UNASSIGNED = "digest IS NULL AND dropped IS NULL"
IS_PENDING = f"{IS_UNASSIGNED} AND is_deferred = 0"
IS_UNQUEUED = "digest IS NULL AND dropped IS NOT NULL AND payload <> ''"  # and not yet pruned
IS_REACHABLE = "(r.host = '' OR ?1 IN (r.host, ''))"  # whether the host ?1 can serve the route r

_FORMAT_1_DDL = f"""
-- Single values, as JSON: the cursor, the last nudge.
CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO marks (name, value) VALUES ('cursor', 'null'), ('nudge', 'null');

-- Subscriptions whose backlog of unread mail has been queued.
CREATE TABLE admitted (id TEXT PRIMARY KEY, route TEXT NOT NULL, terms TEXT NOT NULL,
    since INTEGER NOT NULL);

CREATE TABLE routes (id TEXT PRIMARY KEY, agent TEXT NOT NULL, adapter TEXT NOT NULL,
    label TEXT NOT NULL, host TEXT NOT NULL, window_s REAL,
    -- The backlog, counted so that no decision has to read it.
    waiting INTEGER NOT NULL DEFAULT 0, urgency INTEGER NOT NULL DEFAULT 0, oldest_at REAL,
    overflow INTEGER NOT NULL DEFAULT 0,
    -- When to plan it again. NULL while claimed, paused or empty.
    due_at REAL, failing INTEGER NOT NULL DEFAULT 0,
    claim TEXT, digest TEXT,
    hold TEXT, reason TEXT, held_since REAL, last_wake_at REAL, unseen_since REAL,
    wakes INTEGER NOT NULL DEFAULT 0, delivered INTEGER NOT NULL DEFAULT 0,
    dropped INTEGER NOT NULL DEFAULT 0);
CREATE INDEX routes_due ON routes (failing, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX routes_agent ON routes (agent);
CREATE INDEX routes_held ON routes (held_since) WHERE held_since IS NOT NULL;
CREATE INDEX routes_unseen ON routes (unseen_since) WHERE unseen_since IS NOT NULL;

-- The unique key deduplicates events, so a row is kept after its payload is pruned.
CREATE TABLE events (id INTEGER PRIMARY KEY, route TEXT NOT NULL, source_id TEXT NOT NULL,
    kind TEXT NOT NULL, subscription TEXT NOT NULL, log_id INTEGER NOT NULL,
    urgency INTEGER NOT NULL, payload TEXT NOT NULL, queued_at REAL NOT NULL,
    digest TEXT, dropped TEXT, UNIQUE (source_id, route));
CREATE INDEX events_waiting ON events (route, id) WHERE {IS_UNASSIGNED};
CREATE INDEX events_unqueued ON events (queued_at) WHERE {IS_UNQUEUED};
CREATE INDEX events_digest ON events (digest, id) WHERE digest IS NOT NULL;

-- State: open, sent, dropped, dead or dismissed. The id is the eventId.
CREATE TABLE digests (id TEXT PRIMARY KEY, route TEXT NOT NULL, state TEXT NOT NULL,
    size INTEGER NOT NULL, created_at REAL NOT NULL, attempts INTEGER NOT NULL DEFAULT 0,
    unknowns INTEGER NOT NULL DEFAULT 0, backed_off REAL NOT NULL DEFAULT 0,
    reason TEXT, ended_at REAL, seen_at REAL);
CREATE INDEX digests_open ON digests (route, id) WHERE state = 'open';
CREATE INDEX digests_dead ON digests (route, id) WHERE state = 'dead';

-- Holds, attempts and malformed rows, each with its reason.
CREATE TABLE journal (id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, route TEXT,
    digest TEXT, kind TEXT NOT NULL, reason TEXT NOT NULL);
CREATE INDEX journal_route ON journal (route, at);

CREATE TABLE agents (agent TEXT PRIMARY KEY, state TEXT NOT NULL DEFAULT 'unknown',
    evidence TEXT NOT NULL DEFAULT '', expires_at REAL NOT NULL DEFAULT 0,
    paused INTEGER NOT NULL DEFAULT 0, budget_from REAL NOT NULL DEFAULT 0,
    budget_used INTEGER NOT NULL DEFAULT 0, reported_at REAL NOT NULL DEFAULT 0, turn_at REAL);

CREATE TABLE alerts (kind TEXT NOT NULL, subject TEXT NOT NULL, text TEXT NOT NULL,
    raised_at REAL NOT NULL, told INTEGER NOT NULL DEFAULT 0, over_at REAL,
    PRIMARY KEY (kind, subject));

-- The commands that the operator has registered. A subscription holds only the name.
CREATE TABLE commands (name TEXT PRIMARY KEY, argv TEXT NOT NULL, cwd TEXT NOT NULL);

-- Each connected agent: its harness and directory, and the running session that is this agent.
CREATE TABLE sessions (agent TEXT PRIMARY KEY, host TEXT NOT NULL, details TEXT NOT NULL);

CREATE TABLE tokens (id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, agent TEXT,
    created_at REAL NOT NULL, expires_at REAL);

-- The daemons of a cluster. Their claims hold for as long as their lease.
CREATE TABLE daemons (id TEXT PRIMARY KEY, host TEXT NOT NULL, pid INTEGER NOT NULL,
    lease_until REAL NOT NULL)
"""


async def _create_format_1(tx: Transaction) -> None:
    for statement in _FORMAT_1_DDL.split(";\n"):
        await tx.run_query(statement)


LEDGER = Schema(
    "wake-ledger",
    "ledger",
    frozenset({"marks", "routes", "events"}),
    [_create_format_1, upgrade_to_format_2],
)
