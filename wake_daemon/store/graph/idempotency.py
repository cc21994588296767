"""Idempotency keys. Each is stored in the transaction of the send that it identifies."""

from wake_daemon.core.errors import IdempotencyConflict
from wake_daemon.store.db import Transaction

KEY_TTL_SECONDS = 7 * 86_400
PRUNE_BATCH_SIZE = 10


async def claim_key(
    tx: Transaction, sender: str, key: str, fingerprint: str, now: float
) -> str | None:
    """Return the result stored under `key`, or None if the caller must send and `save_result`."""
    # On PostgreSQL, this waits for a concurrent transaction that holds the same key.
    if await tx.run_query(
        """INSERT INTO WakeIdempotencyKeys (sender, idempotency_key, fingerprint, expires_at)
        VALUES (?1, ?2, ?3, ?4) ON CONFLICT (sender, idempotency_key) DO UPDATE
        SET fingerprint = ?3, expires_at = ?4 WHERE WakeIdempotencyKeys.expires_at <= ?5
        RETURNING 1""",
        sender,
        key,
        fingerprint,
        now + KEY_TTL_SECONDS,
        now,
    ):
        await _prune_keys(tx, now)
        return None
    stored_fingerprint, result_json = await tx.fetch_row(
        """SELECT fingerprint, result_json FROM WakeIdempotencyKeys
        WHERE sender = ? AND idempotency_key = ?""",
        sender,
        key,
    )
    if stored_fingerprint != fingerprint:
        raise IdempotencyConflict(
            f"{sender} has already used the idempotency key {key!r} for a send with other"
            " arguments; repeat those arguments, or use a new key"
        )
    return str(result_json)


async def save_result(tx: Transaction, sender: str, key: str, result_json: str) -> None:
    await tx.run_query(
        "UPDATE WakeIdempotencyKeys SET result_json = ? WHERE sender = ? AND idempotency_key = ?",
        result_json,
        sender,
        key,
    )


async def _prune_keys(tx: Transaction, now: float) -> None:
    """Each new key deletes several expired ones, which bounds the table without a loop."""
    await tx.run_query(
        f"""DELETE FROM WakeIdempotencyKeys WHERE (sender, idempotency_key) IN
        (SELECT sender, idempotency_key FROM WakeIdempotencyKeys WHERE expires_at <= ?
        ORDER BY expires_at LIMIT {PRUNE_BATCH_SIZE} FOR UPDATE SKIP LOCKED)""",
        now,
    )
