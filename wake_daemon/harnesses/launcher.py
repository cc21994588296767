"""Starts a harness in a tmux session of its own, as its user would from a new terminal."""

import asyncio
import os
import re
import shlex
import shutil
from zlib import crc32

import psutil

from wake_daemon.core.errors import Refused
from wake_daemon.harnesses import base, identity, registry
from wake_daemon.store.ledger.autostarts import LaunchOptions
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.system import processes
from wake_daemon.transports.tmux import windows
from wake_daemon.transports.tmux.server import get_program_name

# They locate programs and conversations. Credentials come from the shell's own startup files.
_RECORDED_VARIABLES = (
    *("PATH", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)
_LOGIN_SHELLS = ("bash", "zsh", "fish", "sh")
_RANDOM_PASSWORD = "$(od -An -N16 -tx1 /dev/urandom | tr -d ' \\n')"


def collect_launch_options(harness: base.Harness) -> LaunchOptions:
    executable = shutil.which(harness.name)
    if not executable or not shutil.which("tmux"):
        missing = "tmux" if executable else harness.name
        raise Refused(f"--autostart needs `{missing}`, which is not on the PATH; install it")
    shell = os.environ.get("SHELL", "")
    return LaunchOptions(
        os.path.abspath(executable),
        shell if os.path.basename(shell) in _LOGIN_SHELLS else "/bin/sh",
        {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
    )


def get_session_name(binding: HarnessBinding) -> str:
    """The checksum keeps the agents of two teams apart, and names that tmux would shorten."""
    name = re.sub(r"[^A-Za-z0-9_-]", "", binding.agent)[:30]
    checksum = crc32(os.fsencode(f"{binding.agent} {binding.directory}")) % 0x10000
    return f"wake-{name}-{checksum:04x}"


class Launcher:
    async def is_launched(self, binding: HarnessBinding) -> bool:
        return await windows.is_window_open(get_session_name(binding))

    async def launch_harness(
        self, binding: HarnessBinding, options: LaunchOptions, conversation_id: str
    ) -> None:
        harness, variables = registry.HARNESSES[binding.harness], dict(options.variables)
        if not harness.session_id_key:  # a shared server would pass it on to the other agents
            variables["WAKE_DAEMON_AS"] = binding.agent
        assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
        argv = [options.executable, *harness.build_start_arguments(conversation_id)]
        script = f"cd {shlex.quote(binding.directory)} && exec {shlex.join(argv)}"
        if assignments:  # `env` would take an executable with `=` in its path for one more
            script = f"export {assignments}; {script}"
        if name := harness.password_variable:  # generated there, so that no command line has it
            script = f'export {name}="${{{name}:-{_RANDOM_PASSWORD}}}"; {script}'
        command = shlex.join(["exec", "/bin/sh", "-c", script])
        await windows.open_window(
            get_session_name(binding), [options.shell, "-l", "-i", "-c", command]
        )

    async def has_unnamed_instance(
        self, binding: HarnessBinding, bindings: list[HarnessBinding]
    ) -> bool:
        """Return whether its directory has more terminals with the harness than other agents."""
        harness = registry.HARNESSES[binding.harness]
        terminals = await asyncio.to_thread(_find_terminals, harness, binding, bindings)
        others = [
            each
            for each in identity.find_nearest_bindings(bindings, harness, binding.directory)
            if each.agent != binding.agent
            and (identity.is_running(each.session) or await self.is_launched(each))
        ]
        return len(terminals) > len(others)


def _find_terminals(
    harness: base.Harness, binding: HarnessBinding, bindings: list[HarnessBinding]
) -> set[str]:
    """Return the terminals that run `harness` in the project, except those of rejected sessions."""
    terminals, rejected_terminals = set(), set()
    for candidate in psutil.process_iter(["cmdline"]):
        if get_program_name(candidate.info["cmdline"] or []) != harness.name:
            continue
        process = processes.identify_process(candidate.pid)
        terminal = processes.get_terminal(process)
        directory = processes.query_process(process, "cwd") or ""
        info = identity.SessionInfo.from_process(harness, "", process, directory)
        is_interactive = not (info.is_non_interactive or harness.is_shared_process(process))
        if terminal and is_interactive and identity.is_in_project(info, binding, bindings):
            terminals.add(terminal)
            if info.key in binding.rejected_sessions and not any(map(info.is_bound_to, bindings)):
                rejected_terminals.add(terminal)
    return terminals - rejected_terminals
