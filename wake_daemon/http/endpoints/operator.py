"""The endpoints at which a person inspects and controls the team."""

from collections.abc import Sequence

from starlette.requests import Request

from wake_daemon.core.errors import Refused
from wake_daemon.diagnostics import dashboard, trace
from wake_daemon.http.endpoints.base import (
    CONSOLE_ROLES,
    OPERATOR_ROLES,
    Endpoint,
    get_stores,
    get_team,
)
from wake_daemon.http.use_case import UseCaseHandler
from wake_daemon.services.console import Console
from wake_daemon.services.operator_routes import check_alert_route
from wake_daemon.services.tokens import OPERATOR
from wake_daemon.store.graph.routes import SubscribeResult
from wake_daemon.team import Team


def _get_console(request: Request) -> Console:
    return Console(get_stores(request), request.auth.agent)


async def _subscribe_to_alerts(
    team: Team, agent: str, webhook: str, format: str | None = None
) -> SubscribeResult:
    await check_alert_route(team.stores, agent, webhook)
    # A trigger for mail or moves would give this caller their texts.
    return await team.subscribe(
        agent, webhook=webhook, format=format, alerts=True, triggers=["HEARTBEAT_PULSE"]
    )


async def _add_agents(
    team: Team, agents: Sequence[str], family: str | None = None, role: str | None = None
) -> list[str]:
    if not agents:
        raise Refused('agents must list at least one name, such as ["@alice"], got []')
    return await team.add_agents(*agents, family=family, role=role)


async def _retry_dead_wake(team: Team, id: str) -> list[str]:
    return await team.retry([id])


async def _dismiss_dead_wake(team: Team, id: str) -> list[str]:
    return await team.dismiss([id])


ENDPOINTS = (
    Endpoint(
        method="POST",
        path="/v1/alerts/subscriptions",
        roles=(OPERATOR,),
        summary="Send the team's alerts to a webhook",
        handler=UseCaseHandler(get_team, _subscribe_to_alerts),
    ),
    Endpoint(
        method="GET",
        path="/v1/status",
        roles=OPERATOR_ROLES,
        summary="Show the daemon, its agents and their routes",
        handler=UseCaseHandler(get_team, Team.status),
    ),
    Endpoint(
        method="GET",
        path="/v1/why/{id:path}",
        roles=OPERATOR_ROLES,
        summary="Explain a message, Task, event, wake or agent",
        handler=UseCaseHandler(get_stores, trace.build_trace),
    ),
    Endpoint(
        method="GET",
        path="/v1/attention",
        roles=OPERATOR_ROLES,
        summary="List what needs the operator",
        handler=UseCaseHandler(get_team, Team.get_attention),
    ),
    Endpoint(
        method="GET",
        path="/v1/overview",
        roles=OPERATOR_ROLES,
        summary="Get the status and what needs the operator in one call",
        handler=UseCaseHandler(get_stores, dashboard.load_overview),
    ),
    Endpoint(
        method="GET",
        path="/v1/summary",
        roles=OPERATOR_ROLES,
        summary="Show the Tasks that ended and the wakes sent since a time",
        handler=UseCaseHandler(get_team, Team.get_summary),
    ),
    Endpoint(
        method="GET",
        path="/v1/activity",
        roles=OPERATOR_ROLES,
        summary="List each agent's turns, waits and failures in a period",
        handler=UseCaseHandler(get_team, Team.get_activity),
    ),
    Endpoint(
        method="GET",
        path="/v1/timeline",
        roles=OPERATOR_ROLES,
        summary="List the latest events and decisions",
        handler=UseCaseHandler(get_stores, dashboard.load_timeline, result_key="entries"),
    ),
    Endpoint(
        method="GET",
        path="/v1/tasks",
        roles=OPERATOR_ROLES,
        summary="Show the Task board",
        handler=UseCaseHandler(get_stores, dashboard.load_task_board),
    ),
    Endpoint(
        method="GET",
        path="/v1/tasks/{task}",
        roles=CONSOLE_ROLES,
        summary="Get a Task with its body, moves and notes",
        handler=UseCaseHandler(get_team, Team.get_task),
    ),
    Endpoint(
        method="GET",
        path="/v1/log",
        roles=CONSOLE_ROLES,
        summary="List or search the team's messages and Task moves, with bodies and notes",
        handler=UseCaseHandler(get_team, Team.read_log),
    ),
    Endpoint(
        method="GET",
        path="/v1/roles",
        roles=OPERATOR_ROLES,
        summary="List the roles, with their members",
        handler=UseCaseHandler(get_team, Team.list_roles, result_key="roles"),
    ),
    # A role's members get its mail, so changing them needs the token that may read mail.
    Endpoint(
        method="POST",
        path="/v1/agents",
        roles=CONSOLE_ROLES,
        summary="Add agents, or add existing ones to a role",
        handler=UseCaseHandler(get_team, _add_agents, result_key="added"),
    ),
    Endpoint(
        method="DELETE",
        path="/v1/roles/{role}/members/{agent}",
        roles=CONSOLE_ROLES,
        summary="Remove an agent from a role",
        handler=UseCaseHandler(get_team, Team.remove_role_member),
    ),
    Endpoint(
        method="DELETE",
        path="/v1/agents/{agent}",
        roles=CONSOLE_ROLES,
        summary="Remove an agent, and cancel the Tasks that it sent",
        handler=UseCaseHandler(get_team, Team.remove_agent),
    ),
    Endpoint(
        method="POST",
        path="/v1/console/messages",
        roles=CONSOLE_ROLES,
        summary="Send a message or a Task under the person's name",
        handler=UseCaseHandler(_get_console, Console.send_message),
    ),
    Endpoint(
        method="POST",
        path="/v1/console/tasks/{task}/answer",
        roles=CONSOLE_ROLES,
        summary="Answer any Task that needs input",
        handler=UseCaseHandler(_get_console, Console.answer_task),
    ),
    Endpoint(
        method="POST",
        path="/v1/console/tasks/{task}/cancel",
        roles=CONSOLE_ROLES,
        summary="Cancel any open Task",
        handler=UseCaseHandler(_get_console, Console.cancel_task),
    ),
    Endpoint(
        method="POST",
        path="/v1/console/tasks/{task}/assign",
        roles=CONSOLE_ROLES,
        summary="Cancel any open Task, and send another agent a copy",
        handler=UseCaseHandler(_get_console, Console.assign_task),
    ),
    Endpoint(
        method="POST",
        path="/v1/pause",
        roles=OPERATOR_ROLES,
        summary="Hold the wakes of one agent, or of all",
        handler=UseCaseHandler(get_team, Team.pause),
    ),
    Endpoint(
        method="POST",
        path="/v1/resume",
        roles=OPERATOR_ROLES,
        summary="Undo a pause, reset the budget and retry at once",
        handler=UseCaseHandler(get_team, Team.resume),
    ),
    Endpoint(
        method="GET",
        path="/v1/dead",
        roles=OPERATOR_ROLES,
        summary="List the dead wakes",
        handler=UseCaseHandler(get_team, Team.dead, result_key="dead"),
    ),
    Endpoint(
        method="POST",
        path="/v1/dead/{id}/retry",
        roles=OPERATOR_ROLES,
        summary="Retry a dead wake",
        handler=UseCaseHandler(get_team, _retry_dead_wake, result_key="retried"),
    ),
    Endpoint(
        method="POST",
        path="/v1/dead/{id}/dismiss",
        roles=OPERATOR_ROLES,
        summary="Dismiss a dead wake",
        handler=UseCaseHandler(get_team, _dismiss_dead_wake, result_key="dismissed"),
    ),
)
