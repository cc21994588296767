"""Codex: woken through its app-server's queue, or by its end-of-turn hook."""

import os
from contextlib import AsyncExitStack

from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import AgentState
from wake_daemon.harnesses import base, identity, waiters
from wake_daemon.store.db import Database
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.system.processes import (
    ProcessId,
    find_processes,
    get_terminal,
    has_argument,
    query_process,
)
from wake_daemon.transports.tmux.screen import ScreenProfile, ScreenRule


class Codex(base.Harness):
    name = "codex"
    title = "Codex"
    hook_signals = {
        "SessionStart": AgentSignal.SESSION_STARTED,
        "UserPromptSubmit": AgentSignal.TURN_STARTED,
        "PermissionRequest": AgentSignal.DIALOG_OPENED,
        "PostToolUse": AgentSignal.TOOL_FINISHED,
        "Stop": AgentSignal.TURN_ENDED,
        "Interrupt": AgentSignal.TURN_INTERRUPTED,
        "SessionEnd": AgentSignal.SESSION_ENDED,
    }
    config_files = (
        base.ConfigFile(
            (".codex/config.toml",),
            server_table="mcp_servers",
            server_keys=frozenset(
                {
                    *("command", "args", "env", "env_vars", "cwd", "enabled", "required"),
                    *("startup_timeout_sec", "startup_timeout_ms", "tool_timeout_sec"),
                    *("tools", "enabled_tools", "disabled_tools", "default_tools_approval_mode"),
                    "supports_parallel_tool_calls",
                }
            ),
        ),
        base.ConfigFile(
            (".codex/hooks.json",), hooks=base.declare_hooks(hook_signals), is_in_main_checkout=True
        ),
    )
    setup_steps = (
        "Start `codex` here. Trust the folder when it asks, and the new hooks in /hooks.",
        'To avoid a dialog for each tool, add default_tools_approval_mode = "approve" under'
        " [mcp_servers.wake-daemon] in .codex/config.toml.",
    )
    delivery_methods = (waiters.WaiterMethod,)
    no_method_advice = "start it without --no-daemon, or in tmux"
    sandbox_variables = ("CODEX_SANDBOX", "CODEX_SANDBOX_NETWORK_DISABLED")
    sandbox_program = "codex-linux-sandbox"
    session_variable = "CODEX_THREAD_ID"
    session_id_key = "threadId"
    non_interactive_arguments = ("exec", "e")
    unreported_end_signal = AgentSignal.TURN_FAILED
    screen_profile = ScreenProfile(  # of version 0.177.4
        name,
        box=r"^(?:─{10,}\n)?›(?P<text>.*(?:(?:\n(?:  .*)?)*(?=\n─|\n\n  \S)|(?:\n  .*)*))",
        requires_cursor=True,
        rules=(
            ScreenRule(
                AgentState.BLOCKED,
                "a dialog is open",
                title=r"^\W*Action Required",
                without_box=r"^› \d+\. ",
            ),
            ScreenRule(
                AgentState.BUSY,
                "a turn is running",
                title=r"^[⠁-⣿]",
                near_box=r"^[^\s›].*\(\d.* • esc to interrupt\)",
            ),
            ScreenRule(
                AgentState.LIMITED,
                "its screen shows a usage limit",
                near_box=r"^■ You.ve hit your usage limit.*(\n(?!›).*)*\n<box>",
                allows_input=True,
            ),
        ),
    )

    async def open_server_method(
        self, stack: AsyncExitStack, ledger: Database, binding: HarnessBinding
    ) -> base.ServerMethod | None:
        from wake_daemon.harnesses.codex.app_server import open_queue  # imports aiohttp

        return await open_queue(stack, ledger, self, binding)

    def continues_turn(self, hook: base.HookInput, process: ProcessId | None) -> bool:
        return hook.hook_event_name == "Stop" and not self.is_shared_process(process)

    def is_superseded(self, binding: HarnessBinding) -> bool:
        """The shared server keeps a thread loaded after its TUI has left it, or has exited."""
        if not binding.session or (
            binding.session.process and not self.is_shared_process(binding.session.process)
        ):
            return False
        terminals = {
            get_terminal(process)
            for process in find_processes(self.name)
            if identity.is_within(query_process(process, "cwd") or "", binding.directory)
            and not (self.is_shared_process(process) or self.is_non_interactive(process))
        }
        return len(terminals - {""}) == 1

    def is_shared_process(self, process: ProcessId | None) -> bool:
        return has_argument(process, "app-server")

    def build_start_arguments(self, conversation_id: str) -> list[str]:
        return ["resume", conversation_id] if conversation_id else []

    def get_server_socket(self) -> str:
        home = os.path.abspath(os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"))
        return os.path.join(home, "app-server-control", "app-server-control.sock")

    def describe_naming(self, agent: str) -> str:
        return f'begin its first prompt with "You are {agent.lstrip("@")}."'

    def describe_renaming(self, agent: str, session_id: str) -> str:
        command = f"wake-daemon connect codex --as {agent} --session {session_id}"
        advice = super().describe_renaming(agent, session_id)
        return f"{advice}, or run `{command}`" if session_id else advice
