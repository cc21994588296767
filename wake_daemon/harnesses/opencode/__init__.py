"""OpenCode: it has no hooks, and is woken through its HTTP server."""

from contextlib import AsyncExitStack, suppress

from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import Refused, Unavailable
from wake_daemon.harnesses import base
from wake_daemon.store.db import Database
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.transports.tmux.screen import ScreenProfile, ScreenRule

_START_COMMAND = "OPENCODE_SERVER_PASSWORD=$(openssl rand -hex 16) opencode --port 0"


class OpenCode(base.Harness):
    name = "opencode"
    title = "OpenCode"
    config_files = (
        base.ConfigFile(
            ("opencode.jsonc", "opencode.json"), server_table="mcp", server_type="local"
        ),
    )
    setup_steps = (
        f"Start `{_START_COMMAND}` here."
        " Without a password, every user of this machine can use that port.",
    )
    no_method_advice = f"start it as `{_START_COMMAND}`"
    non_interactive_arguments = ("run",)
    unreported_end_signal = AgentSignal.TURN_FAILED
    password_variable = "OPENCODE_SERVER_PASSWORD"
    serves_many_directories = True
    screen_profile = ScreenProfile(  # of version 1.19.5
        name,
        box=r"(?P<text>(?:^ *┃.*\n)+) *┃  \S.* · .*\n(?! *┃)",
        requires_cursor=True,
        right_edge=r"^ *╹▀+",
        decoration=r"^ *┃",
        placeholder=r'Askanything(…|\.\.\.)"[^"]*"',
        # An error's panel, then a summary line. That of any other turn has a third field.
        failed_turn=r"^ *┃.*\n +▣  [^·\n]+ · [^·\n]+\n<box>",
        rules=(
            ScreenRule(
                AgentState.BLOCKED,
                "a dialog is open",
                without_box=r"△ Permission required|enter (confirm|submit)| {8}esc$",
            ),
            ScreenRule(
                AgentState.LIMITED,
                "it is retrying after a usage limit",
                near_box=r"<box>[\s\S]*(?i:limit|quota).*\[retrying",
            ),
            ScreenRule(
                AgentState.BUSY,
                "a turn is running",
                near_box=r"<box>[\s\S]*(esc (again to )?interrupt|\[retrying)",
            ),
        ),
    )

    async def open_server_method(
        self, stack: AsyncExitStack, ledger: Database, binding: HarnessBinding
    ) -> base.ServerMethod | None:
        from wake_daemon.harnesses.opencode.method import open_method  # imports aiohttp

        return await open_method(stack, ledger, self, binding)

    async def record_tool_call(self, ledger: Database, binding: HarnessBinding) -> None:
        """A call does not name its conversation, so record the one that is busy."""
        with suppress(Unavailable, Refused):
            async with AsyncExitStack() as stack:
                if method := await self.open_server_method(stack, ledger, binding):
                    await method.get_agent_state()

    def build_start_arguments(self, conversation_id: str) -> list[str]:
        arguments = ["--port", "0"]
        if conversation_id:
            arguments += ["--session", conversation_id]
        return arguments

    def describe_renaming(self, agent: str, session_id: str) -> str:
        return f"start it as `WAKE_DAEMON_AS={agent} opencode`, while no other is {agent}"
