"""Tokens for the HTTP server. Only their hashes are stored."""

from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import Transaction

_SELECT_VALID = """SELECT id, agent, created_at, expires_at FROM tokens
    WHERE (expires_at IS NULL OR expires_at > ?)"""


class Token(JsonModel):
    id: str  # the role, a dash, and some hex digits
    role: str
    agent: str | None
    created_at: str
    expires_at: str | None


def _build_token(
    token_id: str, agent: str | None, created_at: float, expires_at: float | None
) -> Token:
    expiry = format_iso(expires_at) if expires_at else None
    return Token(token_id, token_id.partition("-")[0], agent, format_iso(created_at), expiry)


async def add_token(
    tx: Transaction,
    token_id: str,
    token_hash: str,
    agent: str | None,
    now: float,
    expires_at: float | None,
) -> None:
    await tx.run_query("DELETE FROM tokens WHERE expires_at <= ?", now)
    await tx.run_query(
        "INSERT INTO tokens (id, hash, agent, created_at, expires_at) VALUES (?, ?, ?, ?, ?)",
        token_id,
        token_hash,
        agent,
        now,
        expires_at,
    )


async def find_token(tx: Transaction, token_hash: str, now: float) -> Token | None:
    row = await tx.fetch_row(f"{_SELECT_VALID} AND hash = ?", now, token_hash)
    return _build_token(*row) if row else None


async def list_valid_tokens(tx: Transaction, now: float) -> list[Token]:
    return [
        _build_token(*row)
        for row in await tx.run_query(f"{_SELECT_VALID} ORDER BY created_at, id", now)
    ]


async def remove_tokens(tx: Transaction, id_or_agent: str) -> list[str]:
    """Delete the token with this id, or all tokens of this agent. Return the deleted ids."""
    return await tx.fetch_column(
        "DELETE FROM tokens WHERE id = ?1 OR agent = ?1 RETURNING id", id_or_agent
    )


async def remove_all_tokens(tx: Transaction) -> None:
    await tx.run_query("DELETE FROM tokens")
