"""A shell in a pane of the sandbox's tmux server."""

from .installation import require_program
from .waiting import wait_until

COLUMN_COUNT, ROW_COUNT = 140, 50


class Terminal:
    def __init__(self, sandbox, directory, environment, pane_id=None):
        """Open a new pane, unless `pane_id` names an existing one."""
        self._sandbox = sandbox
        sandbox.add_program("tmux", require_program("tmux"))
        assignments = [f"{name}={value}" for name, value in environment.items()]
        self._pane_id = pane_id or self._run_tmux(
            *("new-session", "-d", "-x", COLUMN_COUNT, "-y", ROW_COUNT, "-c", directory),
            *("-P", "-F", "#{pane_id}", "env", *assignments, "bash", "--norc", "--noprofile"),
        )

    def read_screen(self):
        return self._run_tmux("capture-pane", "-p", "-t", self._pane_id)

    def read_title(self):
        return self._read_format("#{pane_title}")

    def is_at_shell(self):
        return self._read_format("#{pane_current_command}") == "bash"

    def type_text(self, text):
        self._run_tmux("send-keys", "-t", self._pane_id, "-l", "--", text)

    def press_keys(self, *key_names):
        self._run_tmux("send-keys", "-t", self._pane_id, *key_names)

    def reset_screen(self):
        """Discard the screen, the terminal modes and the unread input that a killed TUI left."""
        self.press_keys("C-c")
        self.type_text(r"stty sane; printf '\ec%s-%s\n' screen reset")
        self.press_keys("Enter")
        wait_until(lambda: self.read_screen().startswith("screen-reset"), "the terminal to reset")

    def _read_format(self, tmux_format):
        return self._run_tmux("display-message", "-p", "-t", self._pane_id, tmux_format)

    def _run_tmux(self, *arguments):
        return self._sandbox.run_command("tmux", "-u", "-f", "/dev/null", *arguments).rstrip("\n")
