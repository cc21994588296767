"""The leases of a cluster's daemons, timed by the database's clock."""

from wake_daemon.core.json_models import JsonModel
from wake_daemon.store.db import Transaction
from wake_daemon.store.ledger.schema import IS_REACHABLE

LEASE_SECONDS = 6.0


class Member(JsonModel):
    id: str
    host: str
    pid: int


async def renew_lease(tx: Transaction, member: Member) -> None:
    await tx.run_query(
        f"""INSERT INTO daemons (id, host, pid, lease_until)
        VALUES (?, ?, ?, $now + {LEASE_SECONDS})
        ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until""",
        member.id,
        member.host,
        member.pid,
    )
    await tx.run_query("DELETE FROM daemons WHERE lease_until < $now - 3600")


async def release_lease(tx: Transaction, member: Member) -> None:
    await tx.run_query("DELETE FROM daemons WHERE id = ?", member.id)


async def list_live_members(tx: Transaction) -> list[Member]:
    rows = await tx.run_query(
        "SELECT id, host, pid FROM daemons WHERE lease_until > $now ORDER BY host, pid"
    )
    return [Member(*row) for row in rows]


async def has_orphaned_claims(tx: Transaction, host: str) -> bool:
    return bool(
        await tx.fetch_value(
            f"""SELECT 1 FROM routes r WHERE claim_token IS NOT NULL AND {IS_REACHABLE}
            AND substr(claim_token, 1, 12) NOT IN (SELECT id FROM daemons WHERE lease_until > $now)
            AND NOT EXISTS (SELECT 1 FROM digests WHERE id = r.digest_id AND handover IS NOT NULL
                AND state IN ('accepted', 'processing')) LIMIT 1""",
            host,
        )
    )
