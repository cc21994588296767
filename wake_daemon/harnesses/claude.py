"""Claude Code: woken by a rewake hook, an MCP channel or its inbox socket."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import AgentState, Handover
from wake_daemon.core.errors import Unavailable
from wake_daemon.core.json_models import encode_json
from wake_daemon.harnesses import base, waiters
from wake_daemon.store.ledger.sessions import Session
from wake_daemon.store.stores import Stores
from wake_daemon.system import processes
from wake_daemon.transports.tmux.screen import ScreenProfile, ScreenRule

REWAKE, CHANNEL = "rewake", "channel"
CHANNEL_CAPABILITY = "claude/channel"
REWAKE_TIMEOUT_SECONDS = 14 * 86400
REWAKE_STARTUP_SECONDS = 5.0  # it starts beside the hook that reports the agent idle
_STATES = {"idle": AgentState.IDLE, "busy": AgentState.BUSY, "waiting": AgentState.BLOCKED}


class RewakeMethod(waiters.WaiterMethod):
    name = REWAKE
    title = "its rewake hook"
    max_prompt_bytes = 48_000

    def __init__(self, stores: Stores, agent: str, session: Session) -> None:
        super().__init__(stores, agent, session)
        age_seconds = stores.clock.get_time() - session.last_hook_at
        self.is_starting = not self.is_available and 0 <= age_seconds < REWAKE_STARTUP_SECONDS


class ChannelMethod(waiters.WaiterMethod):
    name = CHANNEL
    title = "its channel"
    max_prompt_bytes = 0


class InboxMethod(base.DeliveryMethod):
    """The socket is documented, but the format of a message on it is not."""

    name = "inbox"
    title = "its inbox socket"

    def __init__(self, stores: Stores, agent: str, session: Session) -> None:
        self._socket_path = session.inbox
        self.is_available = os.path.exists(session.inbox)

    async def hand_over(self, handover: Handover, is_repeat: bool) -> None:
        line = encode_json({"type": "user", "message": {"role": "user", "content": handover.text}})
        try:
            async with asyncio.timeout(5):
                _, writer = await asyncio.open_unix_connection(self._socket_path)
                writer.write(line.encode() + b"\n")
                writer.close()
                await writer.wait_closed()
        except (ConnectionRefusedError, FileNotFoundError):
            raise base.HandoverDeclined("nothing listens on its inbox socket") from None
        except OSError:
            raise Unavailable("the connection to Claude Code's inbox socket failed") from None


class ClaudeCode(base.Harness):
    name = "claude"
    title = "Claude Code"
    hook_signals = {
        "SessionStart": AgentSignal.SESSION_STARTED,
        "UserPromptSubmit": AgentSignal.TURN_STARTED,
        "PermissionRequest": AgentSignal.DIALOG_OPENED,
        "PostToolUse": AgentSignal.TOOL_FINISHED,
        "Stop": AgentSignal.TURN_ENDED,
        "StopFailure": AgentSignal.TURN_FAILED,
        "Notification": None,
        "SessionEnd": AgentSignal.SESSION_ENDED,
    }
    notification_signals = {
        "idle_prompt": AgentSignal.PROMPT_IDLE,
        "permission_prompt": AgentSignal.DIALOG_OPENED,
        "elicitation_dialog": AgentSignal.DIALOG_OPENED,
    }
    config_files = (
        base.ConfigFile((".mcp.json",), server_table="mcpServers"),
        base.ConfigFile(
            (".claude/settings.local.json",),
            hooks=(
                *base.declare_hooks(hook_signals),
                base.HookHandler("SessionStart", REWAKE_TIMEOUT_SECONDS, is_rewake=True),
                # Armed when a turn starts, since a turn can end with no hook.
                base.HookHandler("UserPromptSubmit", REWAKE_TIMEOUT_SECONDS, is_rewake=True),
            ),
        ),
    )
    hook_switch = base.HookSwitch(
        (".claude/settings.local.json", ".claude/settings.json", "~/.claude/settings.json"),
        ("disableAllHooks",),
        disabling_value=True,
    )
    setup_steps = (
        "Start `claude` here, and approve the wake-daemon MCP server when it asks.",
        "To avoid a dialog for each tool, allow mcp__wake-daemon in /permissions.",
    )
    delivery_methods = (RewakeMethod, ChannelMethod, InboxMethod)
    no_method_advice = "finish one turn in it, or start it in tmux"
    non_interactive_arguments = ("-p", "--print")
    inbox_variable = "CLAUDE_CODE_MESSAGING_SOCKET"
    screen_profile = ScreenProfile(  # of version 2.1.358
        name,
        box=r"^─{10,}.*\n[❯>](?P<text>.*(?:\n(?:  .*)?)*)\n─{10,}.*(?=(?:\n(?: .*)?)*\Z)",
        expands_mentions=True,
        rules=(
            ScreenRule(
                AgentState.BLOCKED,
                "a dialog is open",
                near_box=r"^ ❯ \d+\. ",
                without_box=r"❯ \d+\. |Esc to cancel",
            ),
            ScreenRule(
                AgentState.LIMITED,
                "waiting for its usage limit to reset",
                near_box=r"^\W*Usage limit reached.*continuing automatically.*(\n(?![❯●]).*)*\Z",
            ),
            ScreenRule(
                AgentState.BUSY,
                "a turn is running",
                title=r"^[⠁-⣿]",
                near_box=r"^[·✢✳✶✻✽*] [^…\n]+….*(\n .*)*\n<box>|<box>[\s\S]*esc to interrupt",
            ),
            ScreenRule(
                AgentState.LIMITED,
                "its screen shows a usage limit",
                near_box=r"^\s*[⎿●]\s+(You.ve (hit|reached) your .*limit|Usage limit reached)"
                r".*(\n(?![❯●]).*)*\n<box>",
                allows_input=True,
            ),
        ),
    )

    def get_signal(self, hook: base.HookInput) -> AgentSignal | None:
        signal = super().get_signal(hook)
        if signal is AgentSignal.TURN_FAILED and hook.error in ("rate_limit", "billing_error"):
            return AgentSignal.LIMIT_REACHED
        return signal

    def read_state(self, session: Session) -> AgentState:
        """Read the file behind `claude agents --json`, since that command is slow to start."""
        home = Path(processes.get_variable(session.process, "HOME"), ".claude")
        directory = processes.get_variable(session.process, "CLAUDE_CONFIG_DIR") or home
        with suppress(OSError, msgspec.DecodeError, KeyError, TypeError):
            if session.process:
                path = Path(directory, "sessions", f"{session.process.pid}.json")
                return _STATES[msgspec.json.decode(path.read_bytes())["status"]]
        return AgentState.UNKNOWN

    def is_non_interactive(self, process: processes.ProcessId | None) -> bool:
        is_sdk = processes.get_variable(process, "CLAUDE_CODE_ENTRYPOINT").startswith("sdk")
        return is_sdk or super().is_non_interactive(process)


def is_channel_enabled() -> bool:
    """Return whether the parent process was started with our channel; if not, it drops events."""
    return processes.has_argument(
        processes.identify_process(os.getppid()), f"server:{base.SERVER_NAME}"
    )
