"""The declaration of an endpoint, and the sets of token roles that it can name."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from wake_daemon.services.tokens import AGENT, BROWSER, CONSOLE, LINK, METRICS, OPERATOR
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team

Handler = Callable[[Request], Awaitable[ASGIApp]]
PUBLIC = ("anonymous",)  # no token is required, and none is looked up
AGENT_ROLES = (AGENT,)
OPERATOR_ROLES = (OPERATOR, CONSOLE, BROWSER)
CONSOLE_ROLES = (CONSOLE,)  # the only role that reads other agents' bodies and notes
ALL_ROLES = (AGENT, OPERATOR, CONSOLE, BROWSER, METRICS, LINK)


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    method: str
    path: str
    roles: tuple[str, ...]
    handler: Handler
    summary: str = ""  # an endpoint without one is omitted from the OpenAPI document
    media_type: str = "application/json"
    response_type: object = str  # a `UseCaseHandler` has its own
    is_stream: bool = False  # counts against MAX_STREAMS, and ends when its token is revoked
    unauthenticated_handler: Handler | None = None  # replaces the JSON body of a 401

    @property
    def is_public(self) -> bool:
        return self.roles == PUBLIC

    @cached_property
    def route(self) -> Route:
        return Route(self.path, self._handle_request, methods=[self.method])

    async def _handle_request(self, request: Request) -> ASGIApp:
        """Starlette would treat a callable object, such as `UseCaseHandler`, as an ASGI app."""
        return await self.handler(request)


def get_stores(request: Request) -> Stores:
    return cast(Stores, request.app.state.stores)


def get_team(request: Request) -> Team:
    return Team(get_stores(request))
