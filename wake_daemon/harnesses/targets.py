"""Finds the running session of a connected agent, and asks it for its state."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from wake_daemon.core.delivery import AgentState, Destination
from wake_daemon.harnesses import base, identity, registry
from wake_daemon.store.ledger import sessions
from wake_daemon.store.stores import Stores
from wake_daemon.system import processes
from wake_daemon.transports.tmux.binding import bind_pane
from wake_daemon.transports.tmux.server import NotReady, list_panes

TMUX = "tmux"


class NoSession(NotReady):
    """The agent is connected, and no running session is that agent."""


class Target(NamedTuple):
    harness: base.Harness
    session: sessions.Session
    server: base.ServerMethod | None
    methods: Sequence[base.DeliveryMethod]  # by preference, beginning with `server`

    @property
    def session_key(self) -> str:
        return identity.SessionInfo(self.harness, self.session.id, self.session.process, "").key

    async def query_state(self) -> AgentState:
        """Return the state that the harness itself reports, or UNKNOWN."""
        if self.server:
            return await self.server.get_agent_state()
        return self.harness.read_state(self.session)

    async def find_pane(self) -> Destination:
        """Return the tmux pane that has the session's process in its foreground."""
        harness, process = self.harness, self.session.process
        socket = processes.get_variable(process, "TMUX").rsplit(",", 2)[0]
        pane_id = processes.get_variable(process, "TMUX_PANE")
        if process and socket and not harness.is_shared_process(process):
            for pane in await list_panes(socket):
                if pane.pane_id == pane_id:
                    if process.pid not in (each.pid for each in await pane.list_foreground()):
                        raise NotReady(f"it is not in the foreground of its pane, {pane.name}")
                    metadata = await bind_pane(
                        pane_id, registry.SCREEN_PROFILES, harness.name, socket
                    )
                    return Destination(TMUX, pane_id, metadata)
        raise NotReady(f"{harness.title} has no delivery method; {harness.no_method_advice}")


async def open_target(stack: AsyncExitStack, stores: Stores, agent: str) -> Target:
    """Raise `NotReady`, with the state GONE, unless a session is `agent`."""
    if not (binding := await stores.ledger.run_short_read(sessions.get_binding, agent)):
        reason = f"it is not connected here; run `wake-daemon connect` for {agent}"
        raise NotReady(reason, AgentState.GONE)
    harness = registry.HARNESSES[binding.harness]
    server = await harness.open_server_method(stack, stores.ledger, binding)
    # Read again, because the server may have shown that the agent has another session now.
    session = (await stores.ledger.run_short_read(sessions.get_binding, agent) or binding).session
    if not session or not (server or (session.process and identity.is_running(session))):
        advice = "start one there, and trust the directory when it asks"
        if binding.rejected_sessions:
            renaming = harness.describe_renaming(agent, "")
            advice = f"start one there, or in one that has no name, {renaming}"
        reason = f"no {harness.title} session in {binding.directory} is {agent}; {advice}"
        raise NoSession(reason, AgentState.GONE)
    methods = [create(stores, agent, session) for create in harness.delivery_methods]
    return Target(harness, session, server, [server, *methods] if server else methods)
