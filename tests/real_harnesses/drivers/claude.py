"""Claude Code."""

from ..model import ToolCall
from .base import HarnessDriver, write_json


class ClaudeDriver(HarnessDriver):
    name = "claude"
    executable_pattern = "@anthropic-ai/claude-code-linux-*/claude"
    resume_arguments = ("--continue",)
    non_interactive_arguments = ("-p",)
    max_body_bytes = 46_000
    quit_command = "/exit"
    prompt_pattern = r"^─{10,}.*\n❯"
    busy_pattern = r"esc to interrupt"
    dialog_pattern = r"❯ 1\. Yes"

    def configure(self):
        self.environment |= {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_AUTH_TOKEN": "dummy",
            "DISABLE_AUTOUPDATER": "1",
            "MCP_TIMEOUT": "120000",  # milliseconds; a loaded machine can exceed the default 30 s
            "CLAUDE_CODE_MAX_RETRIES": "0",  # by default a 503 ends the turn after 3 minutes
        }
        # In a git worktree, it asks about the main checkout. All agents share this file.
        directories = (self.project_directory, *self.sandbox.root_directory.glob("project*"))
        projects = {str(directory): {"hasTrustDialogAccepted": True} for directory in directories}
        write_json(
            self.home_directory / ".claude.json",
            {
                "hasCompletedOnboarding": True,
                "hasSeenAutoDefaultNudge": True,  # else some starts open a dialog about auto mode
                "theme": "dark",
                "projects": projects,
            },
        )
        # The default mode, auto, would ask the model instead of opening a dialog.
        permissions = {"allow": ["mcp__wake-daemon"], "defaultMode": "default"}
        write_json(
            self.home_directory / ".claude" / "settings.json",
            {"enableAllProjectMcpServers": True, "permissions": permissions},
        )

    def build_shell_call(self, command):
        return ToolCall("Bash", {"command": command})
