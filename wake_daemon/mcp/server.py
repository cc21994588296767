"""The transport-independent MCP server: tool calls and event notifications."""

import asyncio
from contextlib import aclosing, suppress
from importlib.metadata import version
from typing import Any

import anyio
import msgspec
import structlog
from mcp import types
from mcp.server import Server
from mcp.server.context import ServerRequestContext
from mcp.server.models import InitializationOptions

from wake_daemon.core import arguments, prompt
from wake_daemon.core.errors import StoreReplaced, Unavailable, WakeError, parse_choice
from wake_daemon.core.events import GRANT, MAIL, TASK
from wake_daemon.core.json_models import Json, encode_json
from wake_daemon.mcp.base_tool import Tool
from wake_daemon.mcp.tools import TOOLS
from wake_daemon.services.event_feed import EventFeed
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.store.stores import Stores

Context = ServerRequestContext[Any, Any]
WAKE_CAPABILITY = "neo-wake-substrate"
INSTRUCTIONS = (
    "Your team's mailbox. You are woken when there is news, so never poll or wait for it: end"
    " your turn. A wake usually carries its messages' text, which needs no fetching or mark_read;"
    " fetch only what it says is not included. Put a Task's result or question in the move's note."
    " Send no mere acknowledgements. For a long command, run `wake-daemon watch -- COMMAND` in"
    " your shell: its end wakes you."
)


class MailServer(Server[Any]):
    def __init__(self, stores: Stores, feed: EventFeed) -> None:
        super().__init__(
            "wake-daemon",
            version=version("wake-daemon"),
            instructions=INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        events = [f"wake/{kind}" for kind in (MAIL, TASK, GRANT)]
        self.experimental: Json = {WAKE_CAPABILITY: {"version": "1.0", "supportedEvents": events}}
        self._stores, self._feed = stores, feed
        self._push_start_lock = asyncio.Lock()
        self.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self.handle_initialized
        )
        self.add_request_handler("server/discover", types.RequestParams, _reject_discovery)
        self.add_request_handler("logging/setLevel", types.SetLevelRequestParams, _ignore_log_level)

    async def identify_agent(self, context: Context) -> str:
        """Return the calling agent, as determined by the transport and never by tool arguments."""
        raise NotImplementedError

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(experimental_capabilities=self.experimental)

    async def _list_tools(self, context: Context, _: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[_describe_tool(name, tool) for name, tool in TOOLS.items()]
        )

    async def _call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            tool = TOOLS[parse_choice("tool", params.name, TOOLS)]
            call = arguments.parse_arguments(tool, (params.arguments or {}).items())
            with anyio.CancelScope(shield=True):  # cancellation must not interrupt a write
                # Wait until pushing has started, so that no event falls between it and a resync.
                async with self._push_start_lock:
                    pass
                mailbox = Mailbox(self._stores, await self.identify_agent(context))
                result = msgspec.to_builtins(await call.call_service(self._stores, mailbox))
        except WakeError as error:
            text = types.TextContent(text=prompt.sanitize_line(error, 1000))
            return types.CallToolResult(content=[text], is_error=True)
        text = types.TextContent(text=encode_json(result))
        return types.CallToolResult(content=[text], structured_content=result)

    async def handle_initialized(self, context: Context, params: object) -> None:
        """Push events from the handshake until the connection closes and the SDK cancels this."""
        try:
            while True:
                # The feed raises `Unavailable` only on its first read, and retries later ones.
                with suppress(Unavailable, StoreReplaced):
                    await self._push_events(context)
                await asyncio.sleep(self._stores.settings.poll)
        except WakeError as error:
            structlog.get_logger().info(
                "no events are pushed on this MCP connection", cause=str(error)
            )

    async def _push_events(self, context: Context) -> None:
        async with self._push_start_lock:
            stream = self._feed.follow(await self.identify_agent(context), pushed=True)
            await anext(stream)
        async with aclosing(stream):
            async for batch in stream:
                for event in batch.events:
                    # Neo's clients read `params` itself, and the SDKs accept only a log message.
                    params = event | {"level": "info", "logger": WAKE_CAPABILITY, "data": event}
                    await send_notification(context, "notifications/message", params)


async def send_notification(context: Context, method: str, params: Json) -> None:
    notification: Any = types.Notification[Json, str](method=method, params=params)
    await context.session.send_notification(notification)


async def _reject_discovery(context: Context, _: object) -> types.ErrorData:
    """Make the client fall back to `initialize`, which creates the session that pushes need."""
    return types.ErrorData(code=types.METHOD_NOT_FOUND, message="Method not found")


async def _ignore_log_level(context: Context, _: object) -> types.EmptyResult:
    """Events are sent as log messages, but subscriptions control them, not the log level."""
    return types.EmptyResult()


def _simplify_schema(schema: Json) -> Json:
    """Drop empty defaults, and show one type of a union: some model APIs reject `anyOf`."""
    simplified = {key: value for key, value in schema.items() if value}
    alternatives = simplified.pop("anyOf", [{}])
    return {**alternatives[0], **simplified}


def _describe_tool(name: str, tool: type[Tool]) -> types.Tool:
    (tool_schema,) = msgspec.json.schema(tool)["$defs"].values()
    properties = {
        field: _simplify_schema(schema) for field, schema in tool_schema["properties"].items()
    }
    required = {"required": tool_schema["required"]} if tool_schema["required"] else {}
    return types.Tool(
        name=name,
        description=" ".join(tool_schema["description"].split()),
        input_schema={"type": "object", "properties": properties, **required},
        _meta={"anthropic/alwaysLoad": True},  # or Claude Code spends a request on finding it
        annotations=types.ToolAnnotations(read_only_hint=True) if tool.is_read_only else None,
    )
