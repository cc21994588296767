"""Binds the listening socket, and serves the application that the endpoint table defines."""

import asyncio
import errno
import gc
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import structlog
from anyio.abc import TaskGroup, TaskStatus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from wake_daemon.config.settings import parse_listen_address
from wake_daemon.core.errors import Refused, WakeError
from wake_daemon.engine.daemon import Daemon
from wake_daemon.http import address, openapi, responses, transport
from wake_daemon.http.auth import AuthMiddleware
from wake_daemon.http.endpoints import ENDPOINTS
from wake_daemon.http.metrics import DeliveryCounters
from wake_daemon.services.event_feed import EventFeed
from wake_daemon.store.stores import Stores

MAX_BODY_BYTES = 16 * 2**20  # fits the longest message at 12 bytes per escaped surrogate pair


def start_server(daemon: Daemon) -> Coroutine[Any, Any, None]:
    """Bind now, and return the coroutine that serves until it is cancelled."""
    anyio.current_time()  # imports its backend now, which could fail once the daemon is running
    listener = _bind_listener(daemon.stores.settings.listen)
    url = address.write_url(daemon.stores.settings.state_dir, listener)
    structlog.get_logger().info("listening", url=url)
    return _run_application(daemon, listener)


def _bind_listener(listen: str) -> socket.socket:
    bind_address = parse_listen_address(listen)
    assert bind_address
    try:
        family = socket.AF_INET6 if ":" in bind_address[0] else socket.AF_INET
        return socket.create_server(bind_address, family=family)
    except (OSError, TypeError) as error:
        error_number = getattr(error, "errno", None) or 0
        cause = os.strerror(error_number) if error_number > 0 else "no such host"
        hint = "set --listen to HOST:PORT with an address of this host"
        if error_number == errno.EADDRINUSE:
            hint = (
                "if a wake-daemon has that port, use it or stop it, since one daemon serves all of"
                " a graph's agents; if another program has it, set --listen to a free HOST:PORT"
            )
        raise Refused(f"cannot listen on {listen}: {cause}; {hint}") from None


class McpLoader:
    """Starts the MCP app at its first request, because importing the SDK uses much memory."""

    def __init__(self, stores: Stores, feed: EventFeed, task_group: TaskGroup) -> None:
        self._stores, self._feed, self._task_group = stores, feed, task_group
        self._lock = asyncio.Lock()
        self._app: ASGIApp | None = None

    async def load_app(self) -> ASGIApp:
        async with self._lock:
            self._app = self._app or await self._task_group.start(self._run_app)
            return self._app

    async def _run_app(self, task_status: TaskStatus[ASGIApp]) -> None:
        open_mcp_app = await asyncio.to_thread(_import_mcp_app)
        gc.freeze()  # otherwise each full collection scans the SDK's objects and delays wakes
        async with open_mcp_app(self._stores, self._feed, lambda scope: scope["auth"].agent) as app:
            task_status.started(app)
            await anyio.sleep_forever()


def _import_mcp_app() -> Callable[..., AbstractAsyncContextManager[ASGIApp]]:
    from wake_daemon.mcp.http import open_mcp_app

    return open_mcp_app


def create_app() -> Starlette:
    error_types = (HTTPException, WakeError, Exception)
    return Starlette(
        routes=[endpoint.route for endpoint in ENDPOINTS],
        exception_handlers=dict.fromkeys(error_types, responses.create_error_response),
        max_body_size=MAX_BODY_BYTES,
    )


async def _run_application(daemon: Daemon, listener: socket.socket) -> None:
    # Separate database connections, so that a wake never waits behind a request for one.
    app, stores = create_app(), Stores(daemon.stores.settings, daemon.stores.clock)
    app.state.daemon, app.state.stores = daemon, stores
    app.state.counters = DeliveryCounters(stores.clock)
    daemon.attempts.observers.append(app.state.counters.record_attempt)
    try:
        async with EventFeed(stores) as feed, anyio.create_task_group() as task_group:
            app.state.feed, app.state.mcp_loader = feed, McpLoader(stores, feed, task_group)
            app.state.openapi_document = openapi.build_openapi_document()
            await transport.serve_app(
                AuthMiddleware(app, stores, lambda: daemon.stores.settings), listener
            )
    finally:
        await stores.close()
