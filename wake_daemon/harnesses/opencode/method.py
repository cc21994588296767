"""Finds the server of an agent's OpenCode, and the conversation that a wake belongs in."""

import os
import re
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass

from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import AgentState, Handover
from wake_daemon.core.errors import NotFound, Refused
from wake_daemon.harnesses import base, identity
from wake_daemon.harnesses.opencode.client import OpenCodeClient
from wake_daemon.store.db import Database
from wake_daemon.store.ledger import sessions
from wake_daemon.system import processes

_LOOPBACK_HOSTS = {"127.0.0.1": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::1": "[::1]", "::": "[::1]"}


@dataclass
class PromptMethod(base.ServerMethod):
    name = "server"
    title = "OpenCode's server"
    joins_running_turn = True

    client: OpenCodeClient
    ledger: Database
    harness: base.Harness
    binding: sessions.HarnessBinding
    session: sessions.Session  # its id is the conversation's

    async def get_agent_state(self) -> AgentState:
        """Return the state of the process, which is one agent in all of its conversations."""
        active = await self.client.get_active_sessions()
        details = [await self.client.send_request(f"/session/{key}") for key in active]
        if len(root_ids := [each["id"] for each in details if not each.get("parentID")]) == 1:
            await self._save_conversation(root_ids[0])
        states = (AgentState.BLOCKED, AgentState.LIMITED, AgentState.BUSY)
        return next((state for state in states if state in active.values()), AgentState.IDLE)

    async def hand_over(self, handover: Handover, is_repeat: bool) -> None:
        try:
            if not (self.session.id and is_repeat):
                await self._save_conversation(await self._select_conversation())
            await self.client.send_prompt(self.session.id, handover.key, handover.text)
        except Refused as error:
            await self._save_conversation("")
            raise base.HandoverDeclined(error) from None

    async def get_progress(self, handover: Handover) -> base.HandoverProgress | HookFired:
        client, session_id = self.client, self.session.id
        if not session_id or not await client.has_prompt(session_id, handover.key):
            return base.HandoverProgress.ABSENT
        is_active = session_id in await client.get_active_sessions()
        if reset_at := await client.get_limit_reset_time(session_id):
            return HookFired(AgentSignal.LIMIT_REACHED, "its turn reached a usage limit", reset_at)
        answer = await client.find_last_answer(session_id, handover.key)
        if answer is None:
            return base.HandoverProgress.PENDING
        if is_active:
            return base.HandoverProgress.STARTED
        error_name = answer.get("error", {}).get("name")
        # A rejected permission ends the turn after a tool call, with no error.
        if error_name == "MessageAbortedError" or (
            not error_name and answer.get("finish") == "tool-calls"
        ):
            return HookFired(AgentSignal.TURN_INTERRUPTED, "reported by OpenCode")
        if error_name or not answer["time"].get("completed"):
            return HookFired(
                AgentSignal.TURN_FAILED, f"OpenCode reported {error_name or 'no answer'}"
            )
        return HookFired(AgentSignal.TURN_ENDED, "reported by OpenCode")

    async def show_conversation(self) -> None:
        """A TUI that is still starting misses the selection of a new conversation."""
        await self.client.send_request("/tui/select-session", {"sessionID": self.session.id})

    async def cancel_retry(self) -> None:
        await self.client.abort_turn(self.session.id)

    async def _select_conversation(self) -> str:
        """Every OpenCode in a project lists all conversations, so the newest may be another's."""
        bindings = await self.ledger.run_short_read(sessions.list_bindings, self.binding.host)
        nearest = identity.find_nearest_bindings(bindings, self.harness, self.binding.directory)
        instances = [
            each
            for each in _list_instances(self.harness, self.binding)
            if not each.is_non_interactive
        ]
        if len(nearest) == len(instances) == 1:
            started_at = processes.query_process(self.session.process, "create_time") or 0
            if newest := await self.client.send_request(
                "/session", roots="true", start=int(started_at * 1000), limit=1
            ):
                return str(newest[0]["id"])
        with suppress(NotFound):
            if self.session.id and await self.client.send_request(f"/session/{self.session.id}"):
                return self.session.id
        if resumed_id := await self._find_resumed_conversation():
            return resumed_id
        new_id = str((await self.client.send_request("/session", {}))["id"])
        await self.client.send_request("/tui/select-session", {"sessionID": new_id})
        return new_id

    async def _find_resumed_conversation(self) -> str | None:
        """Opening a conversation does not update its time, so only the arguments show it."""
        arguments = " ".join(processes.query_process(self.session.process, "cmdline") or ())
        if named := re.search(r" (?:-s|--session)[ =](\S+)", arguments):
            return named[1]
        if processes.has_argument(self.session.process, "-c", "--continue"):
            for newest in await self.client.send_request("/session", roots="true", limit=1):
                return str(newest["id"])
        return None

    async def _save_conversation(self, conversation_id: str) -> None:
        if conversation_id != self.session.id:
            await self.ledger.run_write(
                sessions.update_session, self.binding.agent, self.session, {"id": conversation_id}
            )
            self.session.id = conversation_id


def _list_instances(
    harness: base.Harness, binding: sessions.HarnessBinding
) -> list[identity.SessionInfo]:
    return [
        identity.SessionInfo.from_process(harness, "", process, directory)
        for process in processes.find_processes(harness.name)
        if (directory := processes.query_process(process, "cwd"))
        and identity.is_within(directory, binding.directory)
        and not processes.has_argument(process, "attach")
    ]


async def open_method(
    stack: AsyncExitStack, ledger: Database, harness: base.Harness, binding: sessions.HarnessBinding
) -> PromptMethod | None:
    """Return None unless the agent's OpenCode listens. Its password is never stored."""
    session = binding.session
    if not identity.is_running(session):
        session = await identity.adopt_session(ledger, binding, _list_instances(harness, binding))
    if not session:
        return None
    directory = os.path.realpath(processes.query_process(session.process, "cwd") or "/")
    if not identity.is_within(directory, binding.directory):
        directory = binding.directory
    for socket in processes.query_process(session.process, "net_connections") or ():
        if socket.status == "LISTEN" and socket.laddr.ip in _LOOPBACK_HOSTS:
            client = OpenCodeClient(
                f"http://{_LOOPBACK_HOSTS[socket.laddr.ip]}:{socket.laddr.port}",
                directory,
                password=processes.get_variable(session.process, "OPENCODE_SERVER_PASSWORD"),
                user=processes.get_variable(session.process, "OPENCODE_SERVER_USERNAME"),
            )
            await stack.enter_async_context(aclosing(client))
            with suppress(NotFound):  # it may listen for something else too, such as a login
                await client.send_request("/global/health")
                return PromptMethod(client, ledger, harness, binding, session)
    return None
