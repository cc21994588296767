"""Gemini CLI."""

import json

from ..installation import require_program
from ..model import Failure, ToolCall
from ..waiting import wait_until
from .base import HarnessDriver, write_json

USAGE_LIMIT_DIALOG_PATTERN = r"│ Usage limit reached"


class GeminiDriver(HarnessDriver):
    name = "gemini"
    executable_pattern = ".bin/gemini"
    resume_arguments = ("--resume", "latest")
    non_interactive_arguments = ("-p",)
    max_body_bytes = 28_000
    quit_command = "/quit"
    prompt_pattern = r"Type your message"
    busy_pattern = r"esc to cancel"
    dialog_pattern = r"● 1\. Allow once"
    is_woken_by_typing = True
    self_retried_failures = frozenset({Failure.UNAVAILABLE})

    def configure(self):
        self.sandbox.add_program("node", require_program("node"))
        self.environment |= {
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "GEMINI_API_KEY": "dummy",
            "GEMINI_MODEL": "gemini-2.5-flash",
        }
        write_json(
            self.home_directory / ".gemini" / "settings.json",
            {
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
                "privacy": {"usageStatisticsEnabled": False},
            },
        )
        write_json(
            self.home_directory / ".gemini" / "trustedFolders.json",
            {str(self.project_directory): "TRUST_FOLDER"},
        )
        project_settings_path = self.project_directory / ".gemini" / "settings.json"
        project_settings = json.loads(project_settings_path.read_text())
        project_settings["mcpServers"]["wake-daemon"]["trust"] = True
        write_json(project_settings_path, project_settings)

    def build_shell_call(self, command):
        return ToolCall("run_shell_command", {"command": command})

    def dismiss_usage_limit_dialog(self):
        def is_open():
            return self._screen_matches(USAGE_LIMIT_DIALOG_PATTERN)

        wait_until(is_open, "the usage limit dialog")
        self._press_key("Up")  # the selection wraps to the last choice, Stop
        self._press_key("Enter")
        wait_until(lambda: not is_open(), "the usage limit dialog to close")
