"""The SDK's own client, connected to the real command or to the ASGI app on a real socket."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx2
import uvicorn
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.program import COMMAND
from wake_daemon.mcp.http import open_mcp_app
from wake_daemon.services.event_feed import EventFeed


class McpClient:
    def __init__(self):
        self.client, self.pushed = None, asyncio.Queue()

    async def __call__(self, tool, meta=None, **arguments):
        """Call `tool`, assert that it succeeds, and return its result."""
        result = await self.client.call_tool(tool, arguments, meta=meta)
        assert not result.is_error, result.content[0].text
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def get_error(self, tool, meta=None, **arguments):
        result = await self.client.call_tool(tool, arguments, meta=meta)
        assert result.is_error and "\n" not in result.content[0].text, result
        return result.content[0].text

    async def manage_subscription(self, action, **arguments):
        return await self("manage_wake_subscription", action=action, **arguments)

    async def subscribe(self, trigger):
        created = await self.manage_subscription(
            "subscribe", trigger=trigger, harnessTarget="mcp-notifications"
        )
        return created["subscriptionId"]


@asynccontextmanager
async def connect_client(transport, **options):
    caller = McpClient()

    async def record_notification(params):
        caller.pushed.put_nowait(params.data)

    async with Client(transport, logging_callback=record_notification, **options) as caller.client:
        yield caller


def connect_stdio(program, *args, **options):
    command = StdioServerParameters(
        command=COMMAND, args=["mcp", *args], env=program.build_environment()
    )
    return connect_client(command, **options)


@asynccontextmanager
async def connect_http(url, agent, **options):
    async with (
        httpx2.AsyncClient(headers={"Agent": agent}, timeout=60) as http,
        connect_client(streamable_http_client(url, http_client=http), **options) as caller,
    ):
        yield caller


@asynccontextmanager
async def run_mcp_server(stores):
    """Yield the server's URL. The `Agent` header replaces token authentication."""

    def get_agent(scope):
        return dict(scope["headers"])[b"agent"].decode()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with EventFeed(stores) as feed, open_mcp_app(stores, feed, get_agent) as app:
            config = uvicorn.Config(app, lifespan="off", log_config=None, interface="asgi3")
            server = uvicorn.Server(config)
            task = asyncio.create_task(server.serve([listener]))
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            finally:
                server.should_exit = True
                await task
