"""The agents' activity, from the graph and from reported turns: who is idle and who is online."""

from collections.abc import Sequence

from wake_daemon.core.idle import (
    NEVER,
    Activity,
    IdleSignal,
    build_idle_signal,
    format_activity_time,
)
from wake_daemon.core.json_models import Json
from wake_daemon.services.roles import list_roles
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, subscriptions
from wake_daemon.store.ledger import delivery_state
from wake_daemon.store.stores import Stores

ONLINE_TIMEOUT_SECONDS = 15 * 60


async def list_team_members(tx: Transaction, configured: Sequence[str]) -> list[str]:
    """Return `configured`, or else the active agents, without those that are people."""
    people = await subscriptions.list_people(tx)
    return [
        name for name in configured or await agents.list_active_agents(tx) if name not in people
    ]


async def load_team_activity(stores: Stores, team: Sequence[str] = ()) -> dict[str, Activity]:
    """Return the activity of `team`. It defaults to the `team` setting, then to active agents."""
    members = team or await stores.graph.run_read(list_team_members, stores.settings.team)
    activity_by_agent = await stores.graph.run_read(
        agents.load_activity, members, stores.clock.get_time()
    )
    turn_times = await stores.ledger.run_read(delivery_state.load_last_turn_times)
    for name, activity in activity_by_agent.items():
        activity.turn_at = max(activity.turn_at, turn_times.get(name, NEVER))
    return activity_by_agent


async def get_idle_signal(stores: Stores, team: Sequence[str] = ()) -> IdleSignal:
    members = [await stores.graph.run_short_read(agents.resolve_agent, name) for name in team]
    return build_idle_signal(
        await load_team_activity(stores, members),
        stores.clock.get_time(),
        stores.settings.idle_threshold,
    )


async def list_online_agents(stores: Stores, family: str = "", verbose: bool = False) -> Json:
    team = [
        agent
        for agent in await stores.graph.run_read(agents.list_agents)
        if family.casefold() in ("", str(agent.family or "").casefold())
    ]
    activity = await load_team_activity(stores, [agent.id for agent in team]) if team else {}
    groups: dict[str, list[str]] = {"online": [], "idle": [], "benched": []}
    details = []
    for agent in team:
        last_active_at = activity[agent.id].last
        is_recent = stores.clock.get_time() - last_active_at <= ONLINE_TIMEOUT_SECONDS
        group = "online" if is_recent else "idle"
        if agent.status != "active":
            group = "benched"
        groups[group].append(agent.id)
        details.append(
            {
                "identity": agent.id,
                "family": agent.family,
                "participationStatus": agent.status,
                "online": group == "online",
                "lastActiveAt": format_activity_time(last_active_at),
            }
        )
    summary = " · ".join(f"{len(members)} {group}" for group, members in groups.items())
    result: Json = {"generatedAt": stores.format_now(), "summary": summary, **groups}
    if roles := await list_roles(stores):
        result["roles"] = {role.id: role.members for role in roles}
    return result | {"agents": details} if verbose else result
