"""A private tmux server. It is also the default server under the test's TMUX_TMPDIR."""

import os
import shlex
import subprocess
from pathlib import Path

from tests.support import require_program


class TmuxServer:
    def __init__(self):
        require_program("tmux")
        directory = Path(os.environ["TMUX_TMPDIR"], f"tmux-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        self.socket = str(directory / "default")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("kill-server", check=False)

    def __call__(self, *args, check=True):
        """Run a tmux command, and return its output."""
        command = ["tmux", "-u", "-f", os.devnull, "-S", self.socket, *map(str, args)]
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert not (check and result.returncode), result.stderr
        return result.stdout.rstrip("\n")

    def start(self, session, *argv, cwd=None, size=(100, 30)):
        """Start a session that runs `argv`, by default a shell. Return its pane id."""
        return self(
            *("new-session", "-d", "-s", session, "-x", size[0], "-y", size[1]),
            *("-c", cwd or os.environ["HOME"], "-P", "-F", "#{pane_id}"),
            "exec " + shlex.join(map(str, argv or ("bash", "--norc", "--noprofile"))),
        )

    def capture_pane(self, pane):
        return self("capture-pane", "-p", "-J", "-t", pane)

    def send_keys(self, pane, text, *keys):
        """Send `text` literally, and then the named `keys`."""
        if text:
            self("send-keys", "-t", pane, "-l", "--", text)
        if keys:
            self("send-keys", "-t", pane, *keys)
