"""The operations that a user performs on a harness's TUI."""

import json
import re
import shlex
import subprocess
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import psutil

from ..installation import install_harnesses
from ..terminal import Terminal
from ..waiting import STARTUP_TIMEOUT_SECONDS, wait_until

# A TUI treats a key that follows other input sooner than this as part of a paste or a sequence.
KEY_DELAY_SECONDS = 0.5


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


class HarnessDriver(ABC):
    name: str  # the command, and the argument of `wake-daemon connect`
    executable_pattern: str  # a glob under node_modules
    start_arguments: tuple[str, ...] = ()
    resume_arguments: tuple[str, ...]  # reopen the directory's latest conversation
    non_interactive_arguments: tuple[str, ...]  # the prompt follows them
    quit_command: str
    prompt_pattern: str  # on the screen when the input box is shown
    busy_pattern: str  # on the screen during a turn
    dialog_pattern: str  # on the screen while a permission dialog is open
    max_body_bytes = 58_000  # that a wake carries
    has_hooks = True
    interrupt_key_count = 1
    is_woken_by_typing = False  # if so, a draft postpones a wake
    self_retried_failures = frozenset()  # the harness repeats the request within the same turn

    def __init__(self, sandbox, model, project_directory):
        self.sandbox = sandbox
        self.model = model
        self.project_directory = project_directory
        self.home_directory = sandbox.home_directory
        self.environment = {}
        self.terminal = None
        executable = min(install_harnesses().glob(self.executable_pattern))
        sandbox.add_program(self.name, executable)

    @abstractmethod
    def configure(self):
        """Select the mock model, and grant the trust that `connect` leaves to the user."""

    @abstractmethod
    def build_shell_call(self, command):
        """Return a `ToolCall` that runs `command` after a permission dialog."""

    def start(self, arguments=None):
        """Start the TUI from a shell, in the previous pane if there is one."""
        if self.terminal:
            self.terminal.reset_screen()
        else:
            self.terminal = Terminal(self.sandbox, self.project_directory, self.environment)
        command = [self.name, *(self.start_arguments if arguments is None else arguments)]
        self.terminal.type_text(shlex.join(command))
        self.terminal.press_keys("Enter")
        wait_until(lambda: not self.terminal.is_at_shell(), f"{self.name} to start")
        self.wait_for_prompt()

    def start_as(self, agent):
        """Start a session that its first prompt will name."""
        self.start()

    def resume(self):
        self.start(self.resume_arguments)

    def quit(self):
        self.submit_prompt(self.quit_command)
        wait_until(self.terminal.is_at_shell, f"{self.name} to exit", STARTUP_TIMEOUT_SECONDS)

    def restart(self):
        self.quit()
        self.start()

    def kill(self):
        self.kill_processes()
        wait_until(self.terminal.is_at_shell, f"{self.name} to exit")

    def kill_processes(self, spared_directories=()):
        """Send SIGKILL to this harness's processes in the sandbox, but not to their children."""
        for process in self.sandbox.list_processes():
            with suppress(psutil.NoSuchProcess):
                is_spared = Path(process.cwd()) in spared_directories
                if self._is_harness_process(process) and not is_spared:
                    process.kill()

    def start_one_off(self, prompt):
        """Start a non-interactive run, and return its `Popen`, with stderr merged into stdout."""
        assignments = [f"{name}={value}" for name, value in self.environment.items()]
        return self.sandbox.start_process(
            *("env", *assignments, self.name, *self.non_interactive_arguments, prompt),
            directory=self.project_directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def read_screen(self):
        return self.terminal.read_screen()

    def is_busy(self):
        return self._screen_matches(self.busy_pattern)

    def is_dialog_open(self):
        return self._screen_matches(self.dialog_pattern)

    def wait_for_prompt(self):
        wait_until(
            lambda: self._screen_matches(self.prompt_pattern),
            f"the input box of {self.name}",
            STARTUP_TIMEOUT_SECONDS,
        )

    def wait_for_turn_end(self):
        wait_until(lambda: not self.is_busy(), f"the turn of {self.name} to end")

    def wait_for_dialog(self):
        wait_until(self.is_dialog_open, "a permission dialog")

    def type_draft(self, text):
        self.terminal.type_text(text)
        wait_until(lambda: text in self.read_screen(), f"{text!r} on the screen")

    def clear_draft(self):
        self.terminal.press_keys("C-u")

    def submit_prompt(self, text):
        self.type_draft(text)
        self._press_key("Enter")

    def press_escape(self):
        self._press_key("Escape")

    def interrupt_turn(self):
        wait_until(self.is_busy, f"a turn of {self.name} on the screen")
        for _ in range(self.interrupt_key_count):
            self.press_escape()
        self.wait_for_turn_end()

    def raise_dialog(self, command):
        """Submit a prompt that the model answers with the shell command `command`."""
        self.model.queue_reply(self.build_shell_call(command))
        self.submit_prompt("run the command")
        self.wait_for_dialog()

    def approve_dialog(self):
        self._close_dialog("Enter")

    def dismiss_dialog(self):
        self._close_dialog("Escape")

    def dismiss_usage_limit_dialog(self):  # noqa: B027
        """Close the dialog that a usage limit opens, in a harness that has one."""

    def _close_dialog(self, key_name):
        self._press_key(key_name)
        wait_until(lambda: not self.is_dialog_open(), "the permission dialog to close")

    def _press_key(self, key_name):
        time.sleep(KEY_DELAY_SECONDS)
        self.terminal.press_keys(key_name)

    def _screen_matches(self, pattern):
        return bool(re.search(pattern, self.read_screen(), re.MULTILINE))

    def _is_harness_process(self, process):
        executable = Path(process.exe())
        paths = map(Path, process.cmdline()) if executable.name == "node" else [executable]
        return any(path.name.startswith(self.name) for path in paths)
