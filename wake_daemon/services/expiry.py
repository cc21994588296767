"""Expiry of overdue Tasks and leases."""

from wake_daemon.store.graph import claims, leases, tasks
from wake_daemon.store.ledger import alerts
from wake_daemon.store.stores import Stores

BATCH_SIZE = 500


async def expire_tasks(stores: Stores, malformed_ids: list[str]) -> int:
    """Return how many Tasks expired. Skip `malformed_ids`, and append those that are found."""
    total_count = 0
    while await stores.graph.run_short_read(
        tasks.find_overdue, stores.format_now(), 1, malformed_ids
    ):
        count, malformed = await stores.graph.run_write(
            tasks.expire_overdue, stores.format_now(), BATCH_SIZE, malformed_ids
        )
        if malformed:
            text = f"cannot expire the malformed {malformed[0]}"
            await stores.ledger.run_write(
                alerts.add_notice, "malformed", "Task", text, stores.clock.get_time()
            )
        elif not count:  # another process has locked them
            break
        total_count += count
        malformed_ids += malformed
    return total_count


async def expire_leases(stores: Stores) -> int:
    """Return how many leases expired. Each of their Tasks was requeued, or has failed."""
    total_count, clock = 0, stores.clock
    while await stores.graph.run_short_read(leases.list_due_ids, clock.get_time(), 1):
        handled_count, expired_count = await stores.graph.run_write(
            claims.expire_leases, clock.get_time(), BATCH_SIZE
        )
        total_count += expired_count
        if not handled_count:  # another process has locked them
            break
    return total_count
