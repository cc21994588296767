"""The versions of subscriptions that the daemon has matched against.

An event that matches nothing leaves no row. `why` finds its cause from the versions of that time,
so the record costs one row for each change of a subscription, and nothing for each message.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from wake_daemon.core.subscriptions import Filters
from wake_daemon.store.db import Transaction

# As `event_queue.serialize_match_settings` writes them: trigger, filters, window, updated_at.
_MATCH_SETTINGS_DECODER = msgspec.json.Decoder(tuple[str, Filters, float | None, str])


class SubscriptionVersion(NamedTuple):
    id: str
    trigger: str
    filters: Filters
    updated_at: str
    has_text_format: bool
    ended_at: float | None  # when the daemon saw it changed or removed


async def end_versions(tx: Transaction, subscription_ids: Sequence[str], now: float) -> None:
    """Copy the rows of `admitted` that are about to be replaced or deleted."""
    await tx.run_query(
        """INSERT INTO past_subscriptions (subscription, agent, terms, has_text_format, ended_at)
        SELECT a.id, r.agent, a.terms, r.has_text_format, CAST(? AS REAL)
        FROM admitted a JOIN routes r ON r.id = a.route WHERE a.id IN ? AND a.terms <> ''""",
        now,
        list(subscription_ids),
    )


async def list_versions(tx: Transaction, agent: str, since: float) -> list[SubscriptionVersion]:
    """Return the versions of `agent` that the daemon has now, or had at or after `since`."""
    rows = await tx.run_query(
        """SELECT subscription, terms, has_text_format, ended_at FROM past_subscriptions
        WHERE agent = ?1 AND ended_at >= ?2
        UNION ALL SELECT a.id, a.terms, r.has_text_format, NULL
        FROM routes r JOIN admitted a ON a.route = r.id WHERE r.agent = ?1 AND a.terms <> ''""",
        agent,
        since,
    )
    versions = []
    for key, terms, has_text_format, ended_at in rows:
        trigger, filters, _, updated_at = _MATCH_SETTINGS_DECODER.decode(terms)
        versions.append(
            SubscriptionVersion(key, trigger, filters, updated_at, bool(has_text_format), ended_at)
        )
    return versions
