"""The endpoints of the server itself: sign-in, health, metrics, the page and MCP."""

from contextlib import suppress
from typing import cast

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from wake_daemon.core.errors import WakeError
from wake_daemon.core.json_models import (
    Json,
)
from wake_daemon.diagnostics.status import get_status
from wake_daemon.http.endpoints.base import AGENT_ROLES, ALL_ROLES, PUBLIC, Endpoint, get_stores
from wake_daemon.http.metrics import StatusCollector
from wake_daemon.http.page import get_asset, get_page
from wake_daemon.http.responses import HealthBody, SuccessBody, create_json_response
from wake_daemon.services import tokens
from wake_daemon.services.tokens import BROWSER, CONSOLE, LINK, METRICS, OPERATOR
from wake_daemon.store.ledger.tokens import Token


async def _check_liveness(request: Request) -> Response:
    stuck_loops = request.app.state.daemon.list_stuck_loops()
    return _create_health_response(HealthBody(not stuck_loops, stuck=stuck_loops))


async def _check_readiness(request: Request) -> Response:
    # The endpoint is public, so it omits the error messages, which contain file paths.
    daemon = request.app.state.daemon
    failing_loops = [loop.name for loop in daemon.loops if loop.error_message]
    failing_loops += daemon.list_stuck_loops()
    return _create_health_response(HealthBody(not failing_loops, troubled=failing_loops))


def _create_health_response(health: HealthBody) -> Response:
    return create_json_response(health, 200 if health.ok else 503)


async def _get_metrics(request: Request) -> Response:
    state, team_status = request.app.state, None
    with suppress(WakeError):
        team_status = await get_status(get_stores(request))
    collector = StatusCollector(not state.daemon.list_health_errors(), team_status)
    text = generate_latest(state.counters.registry) + generate_latest(collector)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _create_session(request: Request) -> Response:
    return create_json_response(await tokens.redeem_link(get_stores(request), request.auth))


async def _get_session(request: Request) -> Response:
    return create_json_response(request.auth)


async def _delete_session(request: Request) -> Response:
    await tokens.revoke_tokens(get_stores(request), request.auth.id)
    return create_json_response(SuccessBody(True))


async def _get_openapi_document(request: Request) -> Response:
    return create_json_response(request.app.state.openapi_document)


async def _get_mcp_app(request: Request) -> ASGIApp:
    return cast(ASGIApp, await request.app.state.mcp_loader.load_app())


ENDPOINTS = (
    Endpoint(
        method="POST",
        path="/v1/session",
        roles=(LINK,),
        summary="Exchange a dashboard link's token for a browser's",
        handler=_create_session,
        response_type=tokens.IssuedToken,
    ),
    Endpoint(
        method="GET",
        path="/v1/session",
        roles=(CONSOLE, BROWSER),
        summary="Show the browser's role, and the name under which it acts",
        handler=_get_session,
        response_type=Token,
    ),
    Endpoint(
        method="DELETE",
        path="/v1/session",
        roles=(CONSOLE, BROWSER),
        summary="Revoke the browser's token",
        handler=_delete_session,
        response_type=SuccessBody,
    ),
    Endpoint(
        method="GET",
        path="/healthz",
        roles=PUBLIC,
        summary="Check that no loop is stuck",
        handler=_check_liveness,
        response_type=HealthBody,
    ),
    Endpoint(
        method="GET",
        path="/readyz",
        roles=PUBLIC,
        summary="Check that no loop is failing or stuck",
        handler=_check_readiness,
        response_type=HealthBody,
    ),
    Endpoint(
        method="GET",
        path="/metrics",
        roles=(METRICS, OPERATOR),
        summary="Scrape the Prometheus metrics",
        handler=_get_metrics,
        media_type="text/plain",
    ),
    Endpoint(
        method="GET",
        path="/openapi.json",
        roles=ALL_ROLES,
        summary="Get this document",
        handler=_get_openapi_document,
        response_type=Json,
    ),
    Endpoint(
        method="GET", path="/", roles=ALL_ROLES, handler=get_page, unauthenticated_handler=get_page
    ),
    Endpoint(method="GET", path="/assets/{name:path}", roles=PUBLIC, handler=get_asset),
    Endpoint(method="GET", path="/mcp", roles=AGENT_ROLES, handler=_get_mcp_app, is_stream=True),
    Endpoint(method="POST", path="/mcp", roles=AGENT_ROLES, handler=_get_mcp_app),
    Endpoint(method="DELETE", path="/mcp", roles=AGENT_ROLES, handler=_get_mcp_app),
)
