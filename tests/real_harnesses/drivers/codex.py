"""Codex CLI, with the shared app-server that a plain `codex` starts."""

import json
import subprocess

import tomlkit

from ..installation import require_program
from ..model import ToolCall
from .base import HarnessDriver


class CodexDriver(HarnessDriver):
    name = "codex"
    executable_pattern = ".bin/codex"
    resume_arguments = ("resume", "--last")
    non_interactive_arguments = ("exec",)
    quit_command = "/quit"
    prompt_pattern = r"^› Ask Codex[\s\S]*mock"
    busy_pattern = r"esc to interrupt"
    dialog_pattern = r"^› 1\. Yes"

    def configure(self):
        self.sandbox.add_program("node", require_program("node"))
        provider = {
            "name": "mock",
            "base_url": f"{self.model.url}/v1",
            "wire_api": "responses",
            "request_max_retries": 0,
            "stream_max_retries": 0,
        }
        config = {
            "model": "mock",
            "model_provider": "mock",
            "check_for_update_on_startup": False,
            # A user's stores are outside the writable roots, but this HOME is under /tmp.
            "sandbox_workspace_write": {"exclude_slash_tmp": True, "exclude_tmpdir_env_var": True},
            "model_providers": {"mock": provider},
            "projects": {str(self.project_directory): {"trust_level": "trusted"}},
        }
        config_path = self.home_directory / ".codex" / "config.toml"
        config_path.parent.mkdir(exist_ok=True)
        config_path.write_text(tomlkit.dumps(config))
        # The equivalent of trusting each hook in /hooks.
        hashes = {hook["key"]: {"trusted_hash": hook["currentHash"]} for hook in self.list_hooks()}
        config_path.write_text(tomlkit.dumps(config | {"hooks": {"state": hashes}}))
        self._approve_mcp_tools()

    def build_shell_call(self, command):
        escalation = {"sandbox_permissions": "require_escalated", "justification": "test"}
        return ToolCall("exec_command", {"cmd": command, **escalation})

    def list_hooks(self):
        """Return the hooks that Codex loads in the project directory."""
        with self.sandbox.start_process(
            *("codex", "app-server"),
            directory=self.project_directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as server:
            client_info = {"name": "test", "version": "1"}
            capabilities = {"experimentalApi": True}
            call_method(server, "initialize", clientInfo=client_info, capabilities=capabilities)
            result = call_method(server, "hooks/list", cwds=[str(self.project_directory)])
        return result["data"][0]["hooks"]

    def _approve_mcp_tools(self):
        path = self.project_directory / ".codex" / "config.toml"
        config = tomlkit.parse(path.read_text())
        config["mcp_servers"]["wake-daemon"]["default_tools_approval_mode"] = "approve"
        config["mcp_servers"]["wake-daemon"]["startup_timeout_sec"] = 120  # for a loaded machine
        path.write_text(tomlkit.dumps(config))


def call_method(server, method, **params):
    """Return the result of one JSON-RPC request to an app-server process on stdio."""
    request = {"id": method, "method": method, "params": params}
    print(json.dumps(request), file=server.stdin, flush=True)
    for response in map(json.loads, server.stdout):
        if response.get("id") == method:
            assert "result" in response, f"{method} failed: {response}"
            return response["result"]
    raise AssertionError(f"codex app-server exited before it answered {method}")
