"""The status of the daemon, each agent and its routes, and the alerts."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from wake_daemon.core.agent_state import TEAM, AgentRecord
from wake_daemon.core.alerts import CONDITION_KINDS, AlertKey
from wake_daemon.core.errors import build_unknown_name_error
from wake_daemon.core.evaluator import evaluate_page
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.log_position import LogPosition
from wake_daemon.core.schedules import ScheduleDetails, build_schedule_details
from wake_daemon.core.subscriptions import Subscription, SubscriptionIndex
from wake_daemon.core.times import format_iso
from wake_daemon.diagnostics import availability
from wake_daemon.diagnostics.availability import DaemonAvailability
from wake_daemon.diagnostics.retractions import find_retracted_ids, load_output_filter
from wake_daemon.services.heartbeat import get_configured_agents
from wake_daemon.services.roles import Role, list_roles
from wake_daemon.store.db import Database, Transaction
from wake_daemon.store.graph import agents, listings, log, schedules, subscriptions, traces
from wake_daemon.store.ledger import (
    alerts,
    checkpoints,
    cluster,
    dead_letters,
    delivery_state,
    route_status,
)
from wake_daemon.store.ledger.route_status import RouteStatus
from wake_daemon.store.stores import Stores

MAX_UNREAD_COUNT = 1_000
MAX_LISTED_SCHEDULES = 20
TURN_COUNTERS = ("processing", "completed", "failed", "interrupted")
_ROUTE_COUNTERS = (
    "waiting",
    "dead",
    "wakes",
    "delivered",
    "dropped",
    "turns_saved",
    *TURN_COUNTERS,
)
MAX_LOOKAHEAD_ROWS = 500  # log rows after the cursor that are evaluated for events
# Kinds of alert that are computed for each call, and never stored in the ledger.
DAEMON_ALERT, SETTING_ALERT = "daemon", "setting"


class AgentStatus(JsonModel):
    id: str
    state: str
    evidence: str
    expires_at: str | None
    paused: bool
    unread: int  # capped at MAX_UNREAD_COUNT
    wakes_this_hour: int
    routes: list[RouteStatus]


class AlertStatus(JsonModel):
    kind: str
    text: str
    raised_at: str


class Status(JsonModel):
    healthy: bool
    at: str
    pid: int | None  # of the daemon on this state directory
    hosts: list[cluster.Member]
    db: str
    cursor: int
    head: int
    behind: int  # log rows still to be read; 0 if none of them would wake anyone
    paused: bool
    waiting: int
    dead: int
    wakes: int
    delivered: int
    dropped: int
    turns_saved: int  # compared with one wake per event
    agents: list[AgentStatus]
    alerts: list[AlertStatus]
    # Turns that a wake started in a connected harness or a command.
    processing: int
    completed: int
    failed: int
    interrupted: int
    timers: int
    watches: int
    schedules: list[ScheduleDetails]  # the MAX_LISTED_SCHEDULES that are due first
    roles: list[Role]


async def get_status(stores: Stores) -> Status:
    graph, ledger, now = stores.graph, stores.ledger, stores.clock.get_time()
    daemons = await availability.get_daemon_availability(stores)
    cached = await graph.run_read(_load_subscriptions, graph)
    cursor = await ledger.run_short_read(checkpoints.get_cursor) or LogPosition()
    head, behind = await graph.run_read(_get_cursor_lag, cursor, cached.served)

    agent_names = [each.id for each in await graph.run_read(agents.list_agents)]
    stored_routes = await ledger.run_read(route_status.load_route_statuses)
    routes = availability.list_current_routes(cached.one_per_route, stored_routes, daemons)
    routes_by_agent = _group_routes(agent_names, routes.values(), daemons.stream_agents)
    records = await ledger.run_read(delivery_state.load_agents, [TEAM, *routes_by_agent])
    unread_counts = await graph.run_read(
        listings.count_unread, list(routes_by_agent), MAX_UNREAD_COUNT
    )

    causes = await _find_alert_causes(stores, now)
    active_alerts = await _list_alerts(stores, causes, daemons, now)
    active_alerts += _build_setting_alerts(stores, daemons, set(agent_names), now)

    output_filter = await load_output_filter(stores, ((r.agent, r.reason) for r in routes.values()))
    for route in routes.values():
        route.reason = route.reason and output_filter.redact_text(route.reason)
    for alert in active_alerts:
        alert.text = output_filter.redact_text(alert.text)

    totals = {
        name: sum(getattr(route, name) for route in stored_routes.values())
        for name in _ROUTE_COUNTERS
    }
    timer_count, watch_count = await graph.run_read(schedules.count_schedules)
    next_schedules = await graph.run_read(schedules.list_schedules, MAX_LISTED_SCHEDULES)
    return Status(
        healthy=not (daemons.halt_reason or daemons.health_error or causes),
        at=format_iso(now),
        pid=daemons.pid,
        hosts=daemons.hosts,
        db=graph.name,
        cursor=cursor.log_id,
        head=head,
        behind=behind,
        paused=records[TEAM].is_paused,
        agents=[
            _build_agent_status(records[name], agent_routes, unread_counts.get(name, 0), now)
            for name, agent_routes in routes_by_agent.items()
        ],
        alerts=active_alerts,
        timers=timer_count,
        watches=watch_count,
        schedules=list(map(build_schedule_details, next_schedules)),
        roles=await list_roles(stores),
        **totals,
    )


def _group_routes(
    agent_names: Iterable[str], routes: Iterable[RouteStatus], stream_agents: frozenset[str]
) -> dict[str, list[RouteStatus]]:
    """Return each agent's routes. An open event stream is listed as one."""
    routes_by_agent: dict[str, list[RouteStatus]] = {name: [] for name in agent_names}
    for route in routes:
        routes_by_agent.setdefault(route.agent, []).append(route)
    for name in stream_agents & routes_by_agent.keys():
        routes_by_agent[name].append(RouteStatus(f"stream {name}", name, availability.STREAM_LABEL))
    return routes_by_agent


def _build_agent_status(
    record: AgentRecord, routes: list[RouteStatus], unread_count: int, now: float
) -> AgentStatus:
    is_current = now < record.expires_at
    return AgentStatus(
        id=record.agent,
        state=record.get_state(now),
        evidence=record.evidence if is_current else "",
        expires_at=format_iso(record.expires_at) if is_current else None,
        paused=record.is_paused,
        unread=min(unread_count, MAX_UNREAD_COUNT),
        wakes_this_hour=record.count_recent_wakes(now),
        routes=routes,
    )


async def _find_alert_causes(stores: Stores, now: float) -> dict[AlertKey, str]:
    """Recompute the condition alerts, so that they are correct while no daemon runs."""
    causes = await stores.ledger.run_read(
        alerts.find_causes, now, stores.settings.held_alert, stores.settings.unseen_alert
    )
    stalled_ids = [subject for kind, subject in causes if kind == "stalled"]
    for task_id in await find_retracted_ids(stores.graph, stalled_ids):
        del causes["stalled", task_id]
    return causes


async def _list_alerts(
    stores: Stores, causes: dict[AlertKey, str], daemons: DaemonAvailability, now: float
) -> list[AlertStatus]:
    """Return the daemon's health error, then the alerts for `causes`, then the notices."""
    stored_alerts = await stores.ledger.run_read(alerts.list_alerts)
    raised_at = {alert.key: alert.raised_at for alert in stored_alerts}
    notices = {
        alert.key: alert.text
        for alert in stored_alerts
        if alert.kind not in CONDITION_KINDS and alert.is_visible(now)
    }
    active_alerts = [
        AlertStatus(kind, text, format_iso(raised_at.get((kind, subject), now)))
        for (kind, subject), text in (causes | notices).items()
    ]
    if daemons.health_error:
        active_alerts.insert(0, AlertStatus(DAEMON_ALERT, daemons.health_error, format_iso(now)))
    return active_alerts


def _build_setting_alerts(
    stores: Stores, daemons: DaemonAvailability, agent_names: Collection[str], now: float
) -> Iterator[AlertStatus]:
    """Yield an alert for each unknown agent in the running daemon's settings, or else in ours."""
    if daemons.heartbeat:
        configured_agents = daemons.heartbeat.configured_agents
    else:
        configured_agents = get_configured_agents(stores.settings)
    for setting, names in configured_agents.items():
        for name in names:
            if name not in agent_names:
                hint = f"correct the setting, or run `wake-daemon agent add {name}`"
                error = build_unknown_name_error("agent", name, agent_names, hint)
                yield AlertStatus(
                    SETTING_ALERT, f"the {setting} setting names an {error}", format_iso(now)
                )


async def _get_cursor_lag(
    tx: Transaction, cursor: LogPosition, index: SubscriptionIndex
) -> tuple[int, int]:
    """Return the log's head and the count of unread rows, or 0 if none of them matches.

    The daemon saves its cursor lazily past rows that match nothing, so those are not lag.
    """
    head = (await log.summarize_log(tx)).head
    behind = max(head - cursor.log_id, 0)
    if 0 < behind <= MAX_LOOKAHEAD_ROWS:
        page = await log.load_page(tx, cursor.log_id, head, index)
        if not evaluate_page(page, index, cursor.forks, "").matches:
            return head, 0
    return head, behind


class _CachedSubscriptions(NamedTuple):
    version: object
    one_per_route: list[Subscription]
    served: SubscriptionIndex


# `status --watch` polls every second, and loading 10,000 routes dominates its cost.
_subscription_cache: WeakKeyDictionary[Database, _CachedSubscriptions] = WeakKeyDictionary()


async def _load_subscriptions(tx: Transaction, graph: Database) -> _CachedSubscriptions:
    version = await traces.get_subscription_version(tx)
    if graph not in _subscription_cache or _subscription_cache[graph].version != version:
        loaded, _ = await subscriptions.load_subscriptions(tx)
        active = [each for each in loaded if each.active]
        one_per_route = {(each.owner, each.route, each.target): each for each in active}
        served = SubscriptionIndex(
            each for each in active if not availability.get_unserved_reason(each)
        )
        _subscription_cache[graph] = _CachedSubscriptions(
            version, list(one_per_route.values()), served
        )
    return _subscription_cache[graph]


async def list_dead_wakes(stores: Stores) -> list[dead_letters.DeadLetter]:
    wakes = await stores.ledger.run_read(dead_letters.list_dead_letters)
    output_filter = await load_output_filter(stores, ((wake.agent, wake.reason) for wake in wakes))
    for wake in wakes:
        wake.reason = output_filter.redact_text(wake.reason)
    return wakes
