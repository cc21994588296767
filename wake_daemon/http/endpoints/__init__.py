"""Every HTTP endpoint, with the token roles that may call it. `AuthMiddleware` enforces them."""

from starlette.routing import Match
from starlette.types import Scope

from wake_daemon.http.endpoints import agent, operator, server
from wake_daemon.http.endpoints.base import Endpoint

ENDPOINTS = (*agent.ENDPOINTS, *operator.ENDPOINTS, *server.ENDPOINTS)


def find_endpoint(scope: Scope) -> Endpoint | None:
    return next((each for each in ENDPOINTS if each.route.matches(scope)[0] is Match.FULL), None)
