"""Notifies the operator of the start and the end of each condition that requires an action."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import structlog

from wake_daemon.core import prompt, stale_events
from wake_daemon.core.alerts import (
    CONDITION_KINDS,
    END_SUFFIX,
    Alert,
    AlertKey,
    AlertPlan,
    build_end_event,
    build_start_event,
    plan_alerts,
)
from wake_daemon.core.events import ALERT, Event
from wake_daemon.core.mail import Message
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.engine.dispatcher import Dispatcher, release_coalescing_routes
from wake_daemon.engine.event_types import ClaimedEvent, EventType
from wake_daemon.engine.sources.base import EventSource
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import messages
from wake_daemon.store.ledger import alerts, checkpoints, delivery_state, event_queue, streams
from wake_daemon.store.stores import Stores

INTERVAL_SECONDS = 5.0


def _describe_alert(event: Event) -> str:
    return f"alert: {prompt.sanitize_line(event.payload['text'], 600)}"


async def _find_stale_alerts(
    tx: Transaction, stores: Stores, events: Sequence[ClaimedEvent]
) -> dict[int, Reason]:
    """A start is stale once its alert has ended, and an end on a route that missed the start."""
    start_ids = {each.id: each.event.source_id.removesuffix(END_SUFFIX) for each in events}
    stored = await stores.ledger.run_short_read(alerts.list_alerts)
    active_ids = {alert.source_id for alert in stored if alert.is_notified}
    delivered = await stores.ledger.run_short_read(alerts.find_delivered_keys, start_ids.values())
    reasons = {}
    for claimed in events:
        payload, start_id = claimed.event.payload, start_ids[claimed.id]
        has_ended = payload["kind"] in CONDITION_KINDS and start_id not in active_ids
        is_awaited_end = "resolvedAt" in payload and (start_id, claimed.route_id) in delivered
        if has_ended and not is_awaited_end:
            reasons[claimed.id] = Reason(ReasonCode.ALERT_ENDED)
    return reasons


class AlertSource(EventSource):
    name = "alarm"
    event_types = {ALERT: EventType(_describe_alert, _find_stale_alerts)}

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._notified_route_ids: set[str] = set()  # any other route gets the active alerts

    async def run_step(self) -> float:
        settings, ledger = self.stores.settings, self.stores.ledger
        now = self.stores.clock.get_time()
        await self._record_seen_wakes(now)
        stored, causes = await ledger.run_short_read(self._load_alerts, now)
        plan = plan_alerts(stored, causes, now, settings.held_alert)
        recipient_ids = {each.route for each in self._list_recipients()}
        if stored and settings.alert_agent in await ledger.run_short_read(
            streams.list_open_agents, now
        ):
            recipient_ids.add(f"stream {settings.alert_agent}")
        has_new_route = bool(stored and recipient_ids - self._notified_route_ids)
        if has_new_route or set(plan.alerts.values()) != set(stored):
            plan = await ledger.run_write(self._update_alerts, causes, now, has_new_route)
            for alert in plan.started:
                structlog.get_logger().warning("alert", kind=alert.kind, text=alert.text)
            for alert in plan.ended:
                structlog.get_logger().info("alert ended", kind=alert.kind, text=alert.text)
        self._notified_route_ids = recipient_ids
        return INTERVAL_SECONDS

    async def _record_seen_wakes(self, now: float) -> None:
        """An agent that has handled a wake's mail has had a turn, even if none was observed."""
        settings, ledger = self.stores.settings, self.stores.ledger
        unseen = await ledger.run_short_read(alerts.list_unseen_mail, now - settings.unseen_alert)
        if not unseen:
            return
        if route_ids := await self.stores.graph.run_read(_find_routes_with_read_mail, unseen):
            await ledger.run_write(delivery_state.record_turn_seen, "id IN ?", route_ids, now)

    async def _load_alerts(
        self, tx: Transaction, now: float
    ) -> tuple[list[Alert], dict[AlertKey, str]]:
        settings = self.stores.settings
        causes = await alerts.find_causes(tx, now, settings.held_alert, settings.unseen_alert)
        return await alerts.list_alerts(tx), causes

    async def _update_alerts(
        self, tx: Transaction, causes: Mapping[AlertKey, str], now: float, has_new_route: bool
    ) -> AlertPlan:
        await checkpoints.get_cursor(tx, lock=True)
        stored = await alerts.list_alerts(tx)
        plan = plan_alerts(stored, causes, now, self.stores.settings.held_alert)
        await alerts.save_alerts(tx, stored, plan.alerts)
        # The ledger ignores a start on each route that has had it.
        for alert in plan.alerts.values() if has_new_route else plan.started:
            if alert.is_notified and alert.is_visible(now):
                recipients = self._list_recipients(alert.subject)
                events = [build_start_event(alert)]
                await event_queue.enqueue_own_events(tx, recipients, events, now)
                await streams.enqueue_notices(tx, self.stores.settings.alert_agent, events, now)
        for alert in plan.ended:  # an end is not worth a model's turn
            people = [each for each in self._list_recipients(alert.subject) if each.is_for_person]
            resolution = None
            if people and alert.kind == "stalled" and alert.subject:
                resolution = await self.stores.graph.run_read(_describe_task_state, alert.subject)
            event = build_end_event(alert, now, resolution)
            await event_queue.enqueue_own_events(tx, people, [event], now)
        self.dispatcher.schedule_write(release_coalescing_routes)  # queued behind this write
        return plan

    def _list_recipients(self, subject: str = "") -> list[Subscription]:
        """An alert about an alerts route also goes to the other routes of that route's agent."""
        index = self.subscriptions
        recipients = [index.by_id[key] for key in sorted(index.alert_ids)]
        owners = {each.owner for each in recipients if each.route == subject}
        for owner in owners | {self.stores.settings.alert_agent}:
            recipients += index.by_owner.get(owner, [])
        return list({each.route: each for each in recipients}.values())


async def _describe_task_state(tx: Transaction, task_id: str) -> str:
    message = await messages.find_message(tx, task_id)
    if not message or not (task := message.visible_task):
        return "the Task is no longer in the graph"
    return f"the Task is now {prompt.sanitize_line(task.get('state'), 30)}"


async def _find_routes_with_read_mail(
    tx: Transaction, unseen: Sequence[alerts.UnseenMail]
) -> list[str]:
    """Return the routes whose agent has handled some of the mail that it was woken for."""
    message_ids = defaultdict(list)
    for mail in unseen:
        message_ids[mail.route_id, mail.agent].append(mail.message_id)
    route_ids = []
    for (route_id, agent), ids in message_ids.items():
        receipts = await messages.load_receipts(tx, ids, agent)
        if any(
            isinstance(message, Message)
            and stale_events.get_stale_mail_reason(message, receipts.get(key))
            for key, message in (await messages.load_messages(tx, ids)).items()
        ):
            route_ids.append(route_id)
    return route_ids
