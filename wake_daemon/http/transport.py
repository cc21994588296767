"""Runs uvicorn on the daemon's event loop, with connection timeouts and a connection limit."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import structlog
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

CLIENT_TIMEOUT_SECONDS = 15.0
KEEP_ALIVE_SECONDS = 75
ACCEPT_RETRY_SECONDS = 0.1
MAX_CONNECTIONS = 512  # delivery attempts share the process's file descriptor limit


class Connection(asyncio.Protocol):
    """Wraps uvicorn's protocol, and aborts a client that sends no headers or stops reading.

    A request finds its connection in `scope["state"]["connection"]`.
    """

    transport: asyncio.Transport

    def __init__(self, open_connections: set["Connection"], **options: Any) -> None:
        options["app_state"] = {"connection": self}
        self._protocol = AutoHTTPProtocol(**options)
        self._open_connections = open_connections
        self._timer: asyncio.TimerHandle | None = None
        self._is_write_paused = False
        self.active_methods: list[str] = []  # of the requests in progress

    def restart_timer(self, timeout: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.transport.is_closing() or self.transport.get_write_buffer_size():
            self._timer = asyncio.get_running_loop().call_later(timeout, self._abort_if_stalled)

    def _abort_if_stalled(self) -> None:
        if self._is_write_paused or not self.active_methods:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._protocol.connection_made(transport)
        self._open_connections.add(self)
        self.restart_timer(CLIENT_TIMEOUT_SECONDS)
        if len(self._open_connections) > MAX_CONNECTIONS:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        if self._timer:
            self._timer.cancel()
        self._protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._protocol.data_received(data)

    def pause_writing(self) -> None:
        self._is_write_paused = True
        self.restart_timer(CLIENT_TIMEOUT_SECONDS)
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._protocol.resume_writing()


async def _accept_connections(
    listener: socket.socket, create_connection: Callable[[], Connection]
) -> None:
    """uvloop's own server would busy-loop, and log nothing, while no file descriptor is free."""
    loop, is_failing = asyncio.get_running_loop(), False
    listener.setblocking(False)
    listener.listen(MAX_CONNECTIONS)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(create_connection, client)
            is_failing = False
        except OSError as error:
            if not is_failing:
                structlog.get_logger().warning("the HTTP server cannot accept", cause=str(error))
            is_failing = True
            await asyncio.sleep(ACCEPT_RETRY_SECONDS)


async def serve_app(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until cancelled. Requests other than GET then have one second to finish."""
    connections: set[Connection] = set()
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        interface="asgi3",
        proxy_headers=False,
        log_config=None,
        log_level="critical",  # `create_error_response` logs failures in the daemon's format
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    config.load()
    # `Server.serve` would replace the daemon's signal handlers and poll ten times a second.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup(sockets=[])
    try:
        await _accept_connections(
            listener,
            partial(Connection, connections, config=config, server_state=server.server_state),
        )
    finally:
        listener.close()
        for connection in list(connections):
            if "GET" in connection.active_methods:  # a stream would delay the shutdown
                connection.transport.abort()
        await server.shutdown()
