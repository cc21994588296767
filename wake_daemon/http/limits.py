"""Per-caller limits, so that no caller can exhaust the server's connections or memory."""

import asyncio
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wake_daemon.http.transport import CLIENT_TIMEOUT_SECONDS, KEEP_ALIVE_SECONDS, Connection

MAX_REQUESTS = 128  # in progress, streams included
MAX_STREAMS = 32
MAX_KEEP_ALIVE_CONNECTIONS = 64
MAX_BUFFERED_BODY_BYTES = 64 * 2**20  # the sum over the requests in progress
BODY_TIMEOUT_SECONDS = 15.0
_WRITE_BUFFER_BYTES = 64 * 2**10


@dataclass(eq=False)
class LimitedRequest:
    """One request in progress. It wraps the ASGI `receive` and `send` callables."""

    usage: "CallerUsage"
    connection: Connection
    receive: Receive
    send: Send
    is_stream: bool
    body_deadline: float | None
    body_bytes: int = 0

    async def receive_message(self) -> Message:
        try:
            async with asyncio.timeout_at(self.body_deadline):
                message = await self.receive()
        except TimeoutError:
            reason = f"the request body was incomplete after {BODY_TIMEOUT_SECONDS:g} s"
            raise HTTPException(408, reason, {"Connection": "close"}) from None
        self.body_bytes += len(message.get("body", b""))
        if not message.get("more_body"):
            self.body_deadline = None  # later calls wait for the client to disconnect
        elif sum(request.body_bytes for request in self.usage.requests) > MAX_BUFFERED_BODY_BYTES:
            limit = f"{MAX_BUFFERED_BODY_BYTES // 2**20} MiB of concurrent request bodies"
            raise self.usage.create_limit_error(limit)
        return message

    async def send_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if not self.usage.reserve_keep_alive(self.connection):
                MutableHeaders(scope=message)["Connection"] = "close"
        elif not message.get("more_body") and len(message.get("body", b"")) > _WRITE_BUFFER_BYTES:
            # The second send waits for the write buffer, so an unread response stays counted.
            await self.send({**message, "more_body": True})
            message = {"type": "http.response.body"}
        await self.send(message)


@dataclass
class CallerUsage:
    """The requests and connections that one caller holds."""

    caller_name: str
    requests: set[LimitedRequest] = field(default_factory=set)
    keep_alive_connections: set[Connection] = field(default_factory=set)

    def check_limits(self, is_stream: bool) -> None:
        """Raise 429 if the caller may not start another request."""
        if is_stream and len([entry for entry in self.requests if entry.is_stream]) >= MAX_STREAMS:
            raise self.create_limit_error(f"{MAX_STREAMS} open streams")
        if len(self.requests) >= MAX_REQUESTS:
            raise self.create_limit_error(f"{MAX_REQUESTS} concurrent requests")

    async def run_request(
        self, app: ASGIApp, scope: Scope, receive: Receive, send: Send, is_stream: bool
    ) -> None:
        """Run `app`, and count the request against the caller until it ends."""
        request = LimitedRequest(
            usage=self,
            connection=scope["state"]["connection"],
            receive=receive,
            send=send,
            is_stream=is_stream,
            body_deadline=asyncio.get_running_loop().time() + BODY_TIMEOUT_SECONDS,
        )
        self.requests.add(request)
        request.connection.active_methods.append(scope["method"])
        try:
            await app(scope, request.receive_message, request.send_message)
        finally:
            self.requests.remove(request)
            request.connection.active_methods.remove(scope["method"])
            request.connection.restart_timer(KEEP_ALIVE_SECONDS + CLIENT_TIMEOUT_SECONDS)

    def reserve_keep_alive(self, connection: Connection) -> bool:
        """Return whether `connection` may stay open after the response."""
        self.keep_alive_connections = {
            other for other in self.keep_alive_connections if not other.transport.is_closing()
        }
        if len(self.keep_alive_connections) < MAX_KEEP_ALIVE_CONNECTIONS:
            self.keep_alive_connections.add(connection)
        return connection in self.keep_alive_connections

    def create_limit_error(self, limit: str) -> HTTPException:
        reason = f"{self.caller_name} has reached the limit of {limit}; retry after one has ended"
        return HTTPException(429, reason, {"Retry-After": "1", "Connection": "close"})
