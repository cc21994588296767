"""Loads from the graph what precedes a subscription's start in the log: unread mail and grants."""

from collections import defaultdict, deque
from collections.abc import Container, Sequence
from typing import NamedTuple

from wake_daemon.core.evaluator import (
    LogPage,
    build_mail_event,
    evaluate_page,
    select_subscriptions,
)
from wake_daemon.core.mail import Message
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.subscriptions import Subscription, SubscriptionIndex
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import listings, log, messages
from wake_daemon.store.graph.mail_queries import MailKey, MailQuery
from wake_daemon.store.ledger.event_queue import QueueEntry

PAGE_SIZE = 1_000
QUERY_COST = 4  # in rows, so that many empty inboxes also fill a page
OLD_GRANT = Reason(ReasonCode.OLD_GRANT)


async def load_grant_entries(
    tx: Transaction,
    subscriptions: Sequence[Subscription],
    log_id: int,
    now: str,
    drop_reason: Reason | None,
) -> list[QueueEntry]:
    """Return an entry for each grant up to `log_id`.

    Grant edges can be rewritten daily. Without a key in the ledger, a rewrite is a new grant.
    """
    index = SubscriptionIndex(
        subscription
        for subscription in subscriptions
        if subscription.trigger == "PERMISSION_GRANTED"
    )
    rows = await log.load_grants_up_to(tx, list(index.by_owner), log_id) if index.by_id else []
    matches = evaluate_page(LogPage(rows, {}, {}), index, (), now).matches
    return [QueueEntry(subscription, event, drop_reason) for subscription, event in matches]


class _Scan(NamedTuple):
    """One pass over an inbox, for the new subscriptions of one route."""

    subscriptions: list[Subscription]
    after: MailKey  # of the last message that was read


class Backlog:
    """Pages through the inboxes in rotation, so that a large one does not delay other wakes."""

    def __init__(self) -> None:
        self._scans: deque[_Scan] = deque()

    @property
    def route_ids(self) -> frozenset[str]:
        """The routes whose scan has not ended."""
        return frozenset(scan.subscriptions[0].route for scan in self._scans)

    def add_subscriptions(self, subscriptions: Sequence[Subscription]) -> None:
        by_route: dict[str, list[Subscription]] = defaultdict(list)
        for subscription in subscriptions:
            by_route[subscription.route].append(subscription)
        self._scans.extend(_Scan(each, MailKey("", "", 0)) for each in by_route.values())

    def discard_subscriptions(self, ids: Container[str]) -> None:
        scans, self._scans = self._scans, deque()
        for subscriptions, after in scans:
            if remaining := [each for each in subscriptions if each.id not in ids]:
                self._scans.append(_Scan(remaining, after))

    async def load_page(
        self, tx: Transaction, log_id: int
    ) -> tuple[list[QueueEntry], list[Subscription]]:
        """Return the next entries, oldest first, and the subscriptions whose scan has ended."""
        entries, completed, row_count = [], [], 0
        while self._scans and row_count < PAGE_SIZE:
            subscriptions, after = self._scans.popleft()
            if all(subscription.trigger != "SENT_TO_ME" for subscription in subscriptions):
                completed += subscriptions
                continue
            query = MailQuery(
                owner=subscriptions[0].owner, status="unread", limit=PAGE_SIZE, after=after
            )
            keys = await listings.find_mail(tx, query)
            row_count += len(keys) + QUERY_COST
            mail = await messages.load_messages(tx, [key.message_id for key in keys])
            shared_ids = [
                key for key, each in mail.items() if isinstance(each, Message) and each.is_shared
            ]
            receipts = await messages.load_receipts(tx, shared_ids, query.owner)
            for key in keys:
                message = mail.get(key.message_id)
                if isinstance(message, Message) and not message.wake_suppressed:
                    offer_number = receipts.get(key.message_id, message).offer_number
                    event = build_mail_event(key.message_id, message, log_id, offer_number)
                    matches = select_subscriptions(subscriptions, event)
                    entries += [QueueEntry(subscription, event) for subscription in matches]
            if len(keys) == PAGE_SIZE:
                self._scans.append(_Scan(subscriptions, keys[-1]))
            else:
                completed += subscriptions
        return entries, completed
