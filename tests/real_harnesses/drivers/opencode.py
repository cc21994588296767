"""OpenCode."""

from ..model import Failure, ToolCall
from .base import HarnessDriver, write_json


class OpenCodeDriver(HarnessDriver):
    name = "opencode"
    executable_pattern = "opencode-linux-*64/bin/opencode"
    start_arguments = ("--port", "0")
    resume_arguments = ("--continue", "--port", "0")
    non_interactive_arguments = ("run",)
    quit_command = "/exit"
    prompt_pattern = r"┃  Build · "
    busy_pattern = r"esc (again to )?interrupt"
    dialog_pattern = r"Permission required"
    has_hooks = False
    interrupt_key_count = 2
    self_retried_failures = frozenset({Failure.UNAVAILABLE, Failure.CUT_STREAM})

    def configure(self):
        self.environment["OPENCODE_DISABLE_MODELS_FETCH"] = "1"
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.model.url}/v1", "apiKey": "dummy"},
            "models": {"mock": {}},
        }
        write_json(
            self.home_directory / ".config" / "opencode" / "opencode.json",
            {
                "model": "mock/mock",
                "autoupdate": False,
                "share": "disabled",
                "provider": {"mock": provider},
                "permission": {"bash": "ask"},
            },
        )

    def start_as(self, agent):
        self.environment["WAKE_DAEMON_AS"] = agent  # it has no hook that would see the prompt
        self.start()

    def build_shell_call(self, command):
        return ToolCall("bash", {"command": command, "description": "test"})
