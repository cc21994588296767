"""The MCP server over streamable HTTP, mounted behind the HTTP server's authentication."""

import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wake_daemon.mcp.server import Context, MailServer
from wake_daemon.services.event_feed import EventFeed
from wake_daemon.store.stores import Stores

MAX_SESSIONS_PER_AGENT = 128


class HttpMailServer(MailServer):
    def __init__(self, stores: Stores, feed: EventFeed) -> None:
        super().__init__(stores, feed)
        self._pushing_session_ids: set[str | None] = set()

    async def handle_initialized(self, context: Context, params: object) -> None:
        """Push events once per session, however often it sends `notifications/initialized`."""
        assert context.request
        session_id = context.request.headers.get(MCP_SESSION_ID_HEADER)
        if session_id in self._pushing_session_ids:
            return
        self._pushing_session_ids.add(session_id)
        try:
            await super().handle_initialized(context, params)
        finally:
            self._pushing_session_ids.remove(session_id)

    async def identify_agent(self, context: Context) -> str:
        assert context.request
        return str(context.request.user.username)


class SessionLimiter:
    """ASGI middleware that ends an agent's least recently used session when it has too many.

    Refusing the new session instead would lock out a client that restarts without DELETE.
    """

    def __init__(self, app: ASGIApp, get_agent: Callable[[Scope], str]) -> None:
        self._app, self._get_agent = app, get_agent
        # Each inner dict is an ordered set, with the least recently used session first.
        self._session_ids_by_agent: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._request_counts: Counter[str] = Counter()  # requests in progress, by session id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        agent = self._get_agent(scope)
        # The SDK binds a session to this user, and rejects its id from any other agent.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=agent, scopes=[]))
        session_ids = self._session_ids_by_agent[agent]
        session_id = Headers(scope=scope).get(MCP_SESSION_ID_HEADER, "")

        async def record_session(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] < 400:
                used_id = session_id or Headers(raw=message["headers"]).get(MCP_SESSION_ID_HEADER)
                if used_id and (not session_id or used_id in session_ids):
                    session_ids.pop(used_id, None)
                    if scope["method"] != "DELETE":
                        session_ids[used_id] = None
            await send(message)

        self._request_counts[session_id] += 1
        try:
            await self._app(scope, receive, record_session)
        finally:
            self._request_counts -= Counter([session_id])  # removes a count of zero
        if len(session_ids) > MAX_SESSIONS_PER_AGENT:
            evicted_id = min(session_ids, key=self._request_counts.__getitem__)  # idle first
            del session_ids[evicted_id]
            await self._delete_session(scope, evicted_id)

    async def _delete_session(self, scope: Scope, session_id: str) -> None:
        """Send the DELETE request that the client did not send."""

        async def receive_empty_body() -> Message:
            return {"type": "http.request"}

        async def discard_response(_: Message) -> None:
            pass

        headers = [(MCP_SESSION_ID_HEADER.encode(), session_id.encode())]
        delete_scope = {**scope, "method": "DELETE", "headers": headers}
        await self._app(delete_scope, receive_empty_body, discard_response)


@asynccontextmanager
async def open_mcp_app(
    stores: Stores, feed: EventFeed, get_agent: Callable[[Scope], str]
) -> AsyncIterator[ASGIApp]:
    """Yield the ASGI app. Enter and exit the context manager in the same task.

    `get_agent` returns a request's agent. The app checks no token, Host or Origin.
    """
    session_manager = StreamableHTTPSessionManager(
        HttpMailServer(stores, feed),
        json_response=True,
        max_request_body_size=sys.maxsize,  # the web server applies one limit to all paths
        max_sessions=None,  # some agents could exhaust a shared limit for the others
    )
    async with session_manager.run():
        yield SessionLimiter(session_manager.handle_request, get_agent)
