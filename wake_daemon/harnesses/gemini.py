"""Gemini CLI: its end-of-turn hook can continue a turn, and only tmux can start one."""

import os
import re
from contextlib import suppress

from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import AgentState
from wake_daemon.harnesses import base, waiters
from wake_daemon.system.processes import ProcessId
from wake_daemon.transports.tmux.screen import ScreenProfile, ScreenRule

TRANSCRIPT_TAIL_BYTES = 65_536
_TRANSCRIPT_ENTRY = re.compile(
    rb'"type":"(?P<type>user|gemini|error)","content":(?P<start>.{0,200})'
)


class GeminiCli(base.Harness):
    name = "gemini"
    title = "Gemini CLI"
    hook_signals = {
        "SessionStart": AgentSignal.SESSION_STARTED,
        "BeforeAgent": AgentSignal.TURN_STARTED,
        "Notification": None,
        "AfterTool": AgentSignal.TOOL_FINISHED,
        "AfterAgent": AgentSignal.TURN_ENDED,
        "SessionEnd": AgentSignal.SESSION_ENDED,
    }
    notification_signals = {"ToolPermission": AgentSignal.DIALOG_OPENED}
    config_files = (
        base.ConfigFile(
            (".gemini/settings.json",),
            server_table="mcpServers",
            hooks=base.declare_hooks(hook_signals, units_per_second=1000),
        ),
    )
    hook_switch = base.HookSwitch(
        (".gemini/settings.json", "~/.gemini/settings.json"),
        ("hooksConfig", "enabled"),
        disabling_value=False,
    )
    setup_steps = (
        "Start `gemini` here, in tmux so that it can be woken when idle. Trust the folder.",
        'To avoid a dialog for each tool, add "trust": true to the wake-daemon server in'
        " .gemini/settings.json.",
    )
    delivery_methods = (waiters.WaiterMethod,)
    non_interactive_arguments = ("-p", "--prompt")
    has_limit_dialog = True
    max_prompt_hook_bytes = 30_000
    no_method_advice = "start it in tmux, or its mail waits for the end of its next turn"
    screen_profile = ScreenProfile(  # of version 0.72.0
        name,
        box=r"^─{10,}\n(?:[ ▄─].*\n|\n){0,4}? ?[>*] (?P<text>.*(?:\n(?:  .*)?)*?)"
        r"(?=\n[─▀]*(?:\n [^ │╭].*|\n .*(?=\n \[[A-Z]+\] )){0,3}\n*\Z)",
        decoration=r"\? for shortcuts$",
        placeholder=r"Typeyourmessageor.{,40}|Press'\w+'for[A-Z]+mode\.",
        expands_mentions=True,
        rules=(
            ScreenRule(
                AgentState.LIMITED,
                "its screen shows a usage limit",
                without_box=r"^ ?│ Usage limit reached for ",
            ),
            ScreenRule(
                AgentState.BLOCKED, "a dialog is open", title="^✋", without_box=r"│ ● \d+\. "
            ),
            ScreenRule(
                AgentState.BUSY,
                "a turn is running",
                title="^[✦⏲]",
                near_box=r"^ ?[⠁-⣿] .*\(esc to cancel, ",
            ),
            ScreenRule(
                AgentState.DRAFTING,
                "its input box is in vim's NORMAL mode; press i there",
                near_box=r"<box>[\s\S]*^ \[NORMAL\] ",
            ),
        ),
    )

    def get_signal(self, hook: base.HookInput) -> AgentSignal | None:
        """AfterAgent also follows an API error, which only the transcript records."""
        signal = super().get_signal(hook)
        if signal is not AgentSignal.TURN_ENDED:
            return signal
        entry = _find_last_entry(hook.transcript_path or "")
        if not entry or entry["type"] != b"error" or b"API Error" not in entry["start"]:
            return signal
        if re.search(rb"(?i)quota|usage limit", entry["start"]):
            return AgentSignal.LIMIT_REACHED
        return AgentSignal.TURN_FAILED

    def continues_turn(self, hook: base.HookInput, process: ProcessId | None) -> bool:
        return hook.hook_event_name == "AfterAgent"


def _find_last_entry(transcript_path: str) -> re.Match[bytes] | None:
    entries = []
    with suppress(OSError), open(transcript_path, "rb") as file:
        file.seek(max(0, os.path.getsize(transcript_path) - TRANSCRIPT_TAIL_BYTES))
        entries = list(_TRANSCRIPT_ENTRY.finditer(file.read()))
    return entries[-1] if entries else None
