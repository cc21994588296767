"""Which daemons are running, and which routes they can serve."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wake_daemon.core.delivery import MCP_TARGET, TRANSPORT_TRAITS, format_route_label
from wake_daemon.core.prompt import quote_text
from wake_daemon.core.subscriptions import Subscription
from wake_daemon.neo import NEO_DAEMON_NOTICE_KEY
from wake_daemon.services.heartbeat import Heartbeat, get_health_error, read_heartbeat
from wake_daemon.store.ledger import alerts, cluster, streams
from wake_daemon.store.ledger.route_status import RouteStatus
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks

NO_DAEMON = "no daemon is running; start one with `wake-daemon run`"
STREAM_LABEL = "event stream"


class DaemonAvailability(NamedTuple):
    pid: int | None  # of the daemon on this state directory
    hosts: list[cluster.Member]
    neo_daemon_notice: str | None  # set while delivery is suspended because Neo's daemon runs
    heartbeat: Heartbeat | None = None  # of the daemon on this state directory
    health_error: str | None = None  # why that daemon is unhealthy
    stream_agents: frozenset[str] = frozenset()  # those with an open event stream

    @property
    def is_running(self) -> bool:
        return self.pid is not None or bool(self.hosts)

    @property
    def halt_reason(self) -> str | None:
        """Why no wake can be delivered, or None if delivery is possible."""
        if not self.is_running:
            return NO_DAEMON
        has_peer = any(member.pid != self.pid for member in self.hosts) or len(self.hosts) > 1
        if self.health_error and not has_peer:
            return self.health_error
        return self.neo_daemon_notice


async def get_daemon_availability(stores: Stores) -> DaemonAvailability:
    ledger, now = stores.ledger, stores.clock.get_time()
    stored_alerts = await ledger.run_read(alerts.list_alerts)
    alert_texts = {alert.key: alert.text for alert in stored_alerts if alert.is_visible(now)}
    pid = locks.get_daemon_pid(stores.settings.state_dir)
    heartbeat = read_heartbeat(stores.settings.state_dir, pid) if pid else None
    if heartbeat and await _serves_another_database(stores, heartbeat):
        pid = heartbeat = None
    return DaemonAvailability(
        pid=pid,
        hosts=await ledger.run_short_read(cluster.list_live_members),
        neo_daemon_notice=alert_texts.get(NEO_DAEMON_NOTICE_KEY),
        heartbeat=heartbeat,
        health_error=get_health_error(heartbeat) if heartbeat else None,
        stream_agents=frozenset(await ledger.run_short_read(streams.list_open_agents, now)),
    )


async def _serves_another_database(stores: Stores, heartbeat: Heartbeat) -> bool:
    """On SQLite, the binding already refuses the state directory of another graph."""
    if not stores.settings.is_clustered or heartbeat.graph_name in ("", stores.graph.name):
        return False
    members = await stores.ledger.run_short_read(cluster.list_live_members)
    return all(member.pid != heartbeat.pid for member in members)  # one database has many URLs


def suggest_route(agent: str) -> str:
    return (
        f"give it a route with `wake-daemon connect HARNESS --as {agent}`"
        f" or `wake-daemon subscribe {agent} --webhook URL`"
    )


def get_unserved_reason(subscription: Subscription) -> str | None:
    """Return why no daemon would deliver `subscription`'s wakes, or None if one would."""
    if not subscription.active:
        return "the subscription is not active"
    if subscription.target == MCP_TARGET:
        return "a plain MCP notification cannot start a turn"
    if not subscription.destination:
        return f"its target is {subscription.target[:40]!r}"
    if subscription.destination.adapter not in TRANSPORT_TRAITS:
        return f"unknown adapter {quote_text(subscription.destination.adapter, 40)}"
    return None


def list_current_routes(
    subscriptions: Iterable[Subscription],
    stored_routes: Mapping[str, RouteStatus],
    daemons: DaemonAvailability,
) -> dict[str, RouteStatus]:
    """Return the subscribed routes, and unsubscribed ones that have waiting or dead wakes."""
    routes = {key: route for key, route in stored_routes.items() if route.waiting or route.dead}
    for each in subscriptions:
        key = each.route or f"{each.target} {each.owner}"
        if key not in routes and each.active and (each.destination or each.target == MCP_TARGET):
            label = each.destination.label if each.destination else each.target
            routes[key] = stored_routes.get(key) or RouteStatus(key, each.owner, label)
        if key in routes and each.active:
            routes[key].unserved = get_unserved_reason(each)
    hosts = {member.host for member in daemons.hosts}
    for route in routes.values():
        if hosts and route.host and route.host not in hosts:
            route.unserved = f"no daemon is running on {route.host}"
    label_counts = Counter((route.agent, route.host, route.label) for route in routes.values())
    for route in routes.values():
        if label_counts[route.agent, route.host, route.label] > 1:
            route.label = format_route_label(route.label, route.id)
    return routes
