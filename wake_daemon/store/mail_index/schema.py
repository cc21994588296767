"""The tables of the mail index."""

from wake_daemon.store.db import Schema, Transaction

_STATEMENTS = (
    "CREATE TABLE mail_index_state (state_json TEXT NOT NULL)",
    "INSERT INTO mail_index_state (state_json) VALUES ('{}')",
    # The entries that a rebuild has found and not yet indexed. It finds them out of order.
    """CREATE TABLE mail_index_queue (sort_key TEXT NOT NULL, id TEXT NOT NULL,
    PRIMARY KEY (sort_key, id)) WITHOUT ROWID""",
    """CREATE TABLE mail_index_entries (ordinal INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
    conversation_term TEXT NOT NULL)""",
    """CREATE TABLE mail_index_postings (segment INTEGER NOT NULL, term TEXT NOT NULL,
    offsets TEXT NOT NULL, PRIMARY KEY (segment, term)) WITHOUT ROWID""",
)


async def _create_tables(tx: Transaction) -> None:
    for statement in _STATEMENTS:
        await tx.run_query(statement)


MAIL_INDEX = Schema(
    "wake-mail-index",
    "mail index",
    frozenset(
        {"mail_index_state", "mail_index_queue", "mail_index_entries", "mail_index_postings"}
    ),
    [_create_tables],
)
