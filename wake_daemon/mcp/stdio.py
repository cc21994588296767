"""The MCP server as a harness's child process."""

import asyncio
import os
from functools import partial

import anyio
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server

from wake_daemon.core import names
from wake_daemon.core.errors import Refused, WakeError
from wake_daemon.harnesses import briefing, claude, identity, registry, waiters
from wake_daemon.mcp.server import INSTRUCTIONS, Context, MailServer, send_notification
from wake_daemon.services.event_feed import EventFeed
from wake_daemon.store.ledger import sessions
from wake_daemon.store.stores import Stores
from wake_daemon.system import processes

BRIEFING_TIMEOUT_SECONDS = 3.0  # the handshake waits for it
NOT_CONNECTED = (
    "This session is not an agent. Its user can run `wake-daemon connect` in this directory,"
    " or start this server with --as @name."
)


class StdioMailServer(MailServer):
    def __init__(self, stores: Stores, feed: EventFeed, agent: str | None, harness: str) -> None:
        super().__init__(stores, feed)
        self._agent, self._harness = agent, harness
        if claude.is_channel_enabled():
            self.experimental[claude.CHANNEL_CAPABILITY] = {}

    async def identify_agent(self, context: Context) -> str:
        meta = dict(context.meta or {}) if context.method == "tools/call" else None
        return await identify_caller(self._stores, self._agent, meta, self._harness)

    async def handle_initialized(self, context: Context, params: object) -> None:
        async def send_to_channel(text: str) -> None:
            await send_notification(
                context, f"notifications/{claude.CHANNEL_CAPABILITY}", {"content": text}
            )

        async with anyio.create_task_group() as tasks:
            if claude.CHANNEL_CAPABILITY in self.experimental:
                waiter = waiters.Waiter(self._stores, claude.CHANNEL)
                tasks.start_soon(waiter.forward_wakes, send_to_channel)
            await super().handle_initialized(context, params)


async def identify_caller(
    stores: Stores, agent: str | None, meta: dict[str, object] | None, harness_name: str = ""
) -> str:
    """Return the agent of a call to a server that was started with --as or --harness.

    `meta` is a tool call's `_meta`, or None at the handshake.
    """
    agent = agent and names.normalize_address(agent)
    harness = next(
        (each for each in registry.HARNESSES.values() if each.get_session_id(meta)),
        registry.HARNESSES.get(harness_name),
    )
    if not harness:
        if not agent:
            raise Refused(NOT_CONNECTED)
        return agent
    parent, host = processes.identify_process(os.getppid()), stores.settings.hostname
    info = identity.SessionInfo.from_process(
        harness, harness.get_session_id(meta), parent, os.getcwd()
    )
    bindings = await stores.ledger.run_short_read(sessions.list_bindings, host)
    binding: sessions.HarnessBinding | str | None = next(filter(info.is_bound_to, bindings), None)
    if not binding:
        local = identity.find_nearest_bindings(bindings, harness, info.directory)
        if agent and not harness_name and agent not in (each.agent for each in local):
            return agent  # the user configured this server without `connect`
        info.requested_name = agent or info.requested_name
        binding = await stores.ledger.run_write(identity.bind_session, host, info) if local else ""
    if isinstance(binding, str):
        raise Refused(binding or NOT_CONNECTED)
    if meta is not None:
        await harness.record_tool_call(stores.ledger, binding)
    return binding.agent


async def _describe_session(stores: Stores, agent: str | None, harness: str) -> str:
    """Return what the first hook of a session would say, for a harness that has no hooks."""
    try:
        async with asyncio.timeout(BRIEFING_TIMEOUT_SECONDS):
            agent = await identify_caller(stores, agent, None, harness)
            work = await stores.graph.run_read(
                partial(briefing.describe_waiting_work, with_subjects=False), agent
            )
    except (WakeError, TimeoutError):
        return ""  # the first tool call reports the cause
    return f" You are {agent}.{work}"


async def serve_stdio(stores: Stores, agent: str | None, harness: str = "") -> None:
    # With `Server.run`, the first request would select the protocol version even if rejected.
    async with EventFeed(stores) as feed, stdio_server() as streams:
        server = StdioMailServer(stores, feed, agent, harness)
        if harness and not registry.HARNESSES[harness].hook_signals:
            server.instructions = INSTRUCTIONS + await _describe_session(stores, agent, harness)
        await serve_loop(server, *streams, lifespan_state={})
