"""Codex's app-server: JSON-RPC over a WebSocket over a Unix socket, and its queue."""

import asyncio
import os
import re
import time
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Any

import aiohttp

from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import AgentState, Handover
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.harnesses import base, identity
from wake_daemon.harnesses.reset_time import parse_reset_time
from wake_daemon.store.db import Database
from wake_daemon.store.ledger import sessions
from wake_daemon.system import processes

TIMEOUT_SECONDS = 10.0
QUEUE_START_SECONDS = 0.5  # idle with an entry for longer, an interrupt has paused the queue
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError, TypeError, ValueError)  # TypeError: closed


class AppServerClient:
    """It subscribes to no thread, so it never receives an approval request."""

    def __init__(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        self._websocket, self._request_ids = websocket, count()

    async def call_method(self, method: str, **params: object) -> Any:
        """Raise `Unavailable` if there is no response, and `Refused` if it is an error."""
        request_id = next(self._request_ids)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._websocket.send_json(
                    {"id": request_id, "method": method, "params": params}
                )
                response = await self._websocket.receive_json()
                while "method" in response or response.get("id") != request_id:
                    response = await self._websocket.receive_json()
        except _CONNECTION_ERRORS:
            raise Unavailable(f"Codex did not answer {method}") from None
        if "error" in response:
            message = sanitize_line(response["error"]["message"], 200)
            raise Refused(f"Codex refused {method}: {message}")
        return response["result"]


class QueueMethod(base.ServerMethod):
    name = "queue"
    title = "Codex's queue"

    def __init__(self, client: AppServerClient, thread_id: str) -> None:
        self._client, self._thread_id = client, thread_id

    async def _call_method(self, method: str, **params: object) -> Any:
        return await self._client.call_method(method, threadId=self._thread_id, **params)

    async def get_agent_state(self) -> AgentState:
        status = (await self._call_method("thread/read"))["thread"]["status"]
        if status["type"] == "active":
            return AgentState.BLOCKED if status.get("activeFlags") else AgentState.BUSY
        # After a failed turn the type is `systemError`, and the thread accepts the next turn.
        return AgentState.GONE if status["type"] == "notLoaded" else AgentState.IDLE

    async def hand_over(self, handover: Handover, is_repeat: bool) -> None:
        """Codex runs a repeated key again, so call `get_progress` before a repeat."""
        # This returns once our MCP server runs. An earlier turn would have no mail tools.
        with suppress(Refused):
            await self._call_method("mcpServerStatus/list", serverName=base.SERVER_NAME)
        try:
            text = await self._escape_mentions(handover.text)
            await self._call_method(
                "thread/queue/add",
                clientUserMessageId=handover.key,
                input=[{"type": "text", "text": text}],
            )
        except Refused as error:
            raise base.HandoverDeclined(error) from None

    async def _escape_mentions(self, text: str) -> str:
        """Break each mention of a skill or a plugin, which Codex would load."""
        text = re.sub(r"(\[[$@][^\]\s]{1,200}\])\s*\(", r"\1: (", text)
        if "$" not in text:
            return text
        cwd = (await self._call_method("thread/read"))["thread"]["cwd"]
        listing = await self._client.call_method("skills/list", cwds=[cwd])
        names = tuple(skill["name"] for entry in listing["data"] for skill in entry["skills"])
        return re.sub(r"\$", lambda m: "$ " if text.startswith(names, m.end()) else "$", text)

    async def get_progress(self, handover: Handover) -> base.HandoverProgress | HookFired:
        entries = (await self._call_method("thread/queue/list"))["data"]
        # Read before the turns: a turn is listed only once its prompt's hooks have run.
        is_idle = await self.get_agent_state() is AgentState.IDLE
        for entry in entries:
            if entry["clientUserMessageId"] == handover.key:
                if is_idle and abs(time.time() - handover.offered_at) > QUEUE_START_SECONDS:
                    with suppress(Refused):
                        await self._call_method(
                            "thread/queue/start", queuedSubmissionId=entry["id"]
                        )
                return base.HandoverProgress.PENDING
        with suppress(Refused):  # as it is before the thread's first turn
            for turn in (await self._call_method("thread/turns/list", limit=50))["data"]:
                if any(item.get("clientId") == handover.key for item in turn["items"]):
                    return _get_turn_end(turn, is_idle) or base.HandoverProgress.STARTED
        return base.HandoverProgress.ABSENT if is_idle else base.HandoverProgress.PENDING


def _get_turn_end(turn: Any, is_idle: bool) -> HookFired | None:
    """A turn's status can be final before its error is set, so the thread must be idle too."""
    if not is_idle:
        return None
    if error := turn["error"]:
        kind = sanitize_line(error.get("codexErrorInfo") or "an error", 80)
        if "LimitExceeded" in kind:
            reset_at = parse_reset_time(error["message"], time.time())
            return HookFired(AgentSignal.LIMIT_REACHED, "its turn reached a usage limit", reset_at)
        return HookFired(AgentSignal.TURN_FAILED, f"Codex reported {kind}")
    signals = {"completed": AgentSignal.TURN_ENDED, "interrupted": AgentSignal.TURN_INTERRUPTED}
    signal = signals.get(turn["status"])
    return HookFired(signal, "reported by Codex") if signal else None


async def open_queue(
    stack: AsyncExitStack, ledger: Database, harness: base.Harness, binding: sessions.HarnessBinding
) -> QueueMethod | None:
    """Return None unless the app-server at `binding.socket` has the agent's thread loaded."""
    session = binding.session
    process = session.process if session and not session.has_ended else None
    sockets = processes.query_process(process, "net_connections", "unix")
    if sockets is not None and os.path.realpath(binding.socket) not in (
        os.path.realpath(socket.laddr) for socket in sockets if socket.laddr
    ):
        return None  # the session runs in a Codex without the shared server
    http = aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(binding.socket),
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
    )
    stack.push_async_callback(http.close)
    try:
        websocket = await http.ws_connect("http://localhost/", max_msg_size=0)
        client = AppServerClient(websocket)
        await client.call_method(
            "initialize",
            clientInfo={"name": "wake-daemon", "version": "1"},
            capabilities={"experimentalApi": True},  # for the queue
        )
        await websocket.send_json({"method": "initialized"})
    except (Unavailable, *_CONNECTION_ERRORS):
        return None
    loaded_ids = (await client.call_method("thread/loaded/list"))["data"]
    current_id = session.id if session and session.id in loaded_ids else None
    if session and not current_id and not session.has_ended:
        # Without trusted hooks, nothing else reports the end.
        await ledger.run_write(sessions.update_session, binding.agent, session, {"has_ended": True})
    candidates = []
    # Thread ids sort by time, and only a newer thread can supersede the current one.
    for thread_id in [each for each in loaded_ids if each > (current_id or "")]:
        thread = (await client.call_method("thread/read", threadId=thread_id))["thread"]
        if not thread["ephemeral"] and not thread.get("parentThreadId"):
            is_non_interactive = thread.get("source") == "exec"
            candidates.append(
                identity.SessionInfo(
                    harness, thread_id, None, thread["cwd"], is_non_interactive=is_non_interactive
                )
            )
    if candidates and (not current_id or harness.is_superseded(binding)):
        adopted = await identity.adopt_session(ledger, binding, candidates)
        current_id = adopted.id if adopted else current_id
    return QueueMethod(client, current_id) if current_id else None
