"""The only place that checks a request's Host, Origin, token and role."""

from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wake_daemon.config.settings import Settings
from wake_daemon.core import trust
from wake_daemon.core.errors import Unauthorized, WakeError
from wake_daemon.http.endpoints import find_endpoint
from wake_daemon.http.endpoints.base import ALL_ROLES, Endpoint
from wake_daemon.http.limits import CallerUsage
from wake_daemon.http.responses import AUTH_CHALLENGE_HEADERS, create_error_response
from wake_daemon.services import tokens
from wake_daemon.store.stores import Stores

_COMMON_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class AuthMiddleware:
    def __init__(self, app: ASGIApp, stores: Stores, get_settings: Callable[[], Settings]) -> None:
        self._app, self._stores, self._get_settings = app, stores, get_settings
        self._usage_by_caller: dict[str, CallerUsage] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._stores.settings = self._get_settings()  # the daemon may have reloaded them
        request, endpoint = Request(scope), find_endpoint(scope)
        is_stream = endpoint is not None and endpoint.is_stream
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        is_revoked = False

        async def send_while_authorized(message: Message) -> None:
            nonlocal is_revoked
            if is_revoked:
                return
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_COMMON_HEADERS)
            elif is_stream and message.get("more_body") and not await self._is_token_valid(secret):
                # End the response. The application then receives `http.disconnect`.
                message, is_revoked = {"type": "http.response.body"}, True
            await send(message)

        try:
            app = await self._authorize_request(request, endpoint, secret)
            self._get_usage(scope).check_limits(is_stream)
        except Exception as error:
            app = await create_error_response(request, error)
        await self._get_usage(scope).run_request(
            app, scope, receive, send_while_authorized, is_stream
        )

    def _get_usage(self, scope: Scope) -> CallerUsage:
        """An agent's tokens share one set of limits, and so do all requests without a token."""
        name = "the unauthenticated caller"
        if token := scope.get("auth"):
            name = token.agent if token.role == tokens.AGENT else token.id
        return self._usage_by_caller.setdefault(name, CallerUsage(name))

    async def _is_token_valid(self, secret: str) -> bool:
        with suppress(WakeError):
            return bool(await tokens.authenticate_token(self._stores, secret))
        return False  # the ledger is unavailable; the client can resume the stream later

    async def _authorize_request(
        self, request: Request, endpoint: Endpoint | None, secret: str
    ) -> ASGIApp:
        """Store the token in `scope["auth"]` and return the app to run, or raise 401 or 403."""
        settings, scope = self._stores.settings, request.scope
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        allowed_hosts = (settings.listen, *settings.allow_hosts)
        if not trust.is_host_allowed(host, scope["server"][0], allowed_hosts):
            raise Unauthorized(f"the host {host[:100]!r} is not in the allow_hosts setting")
        if origin is not None and not trust.is_origin_allowed(origin, host, settings.allow_hosts):
            raise Unauthorized(f"the origin {origin[:100]!r} is not in the allow_hosts setting")
        if endpoint and endpoint.is_public:
            return self._app
        token = scope["auth"] = (
            await tokens.authenticate_token(self._stores, secret) if secret else None
        )
        if token is None:
            if endpoint and endpoint.unauthenticated_handler:
                return await endpoint.unauthenticated_handler(request)
            hint = "send `Authorization: Bearer TOKEN`, from `wake-daemon token create`"
            reason = "unknown or revoked token" if secret else hint
            raise HTTPException(401, reason, AUTH_CHALLENGE_HEADERS)
        roles = endpoint.roles if endpoint else ALL_ROLES  # the router returns 404 or 405
        if token.role not in roles:
            raise Unauthorized(f"the token's role must be {' or '.join(roles)}, got {token.role}")
        return self._app
