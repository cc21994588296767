"""Opens a window on the user's default tmux server."""

from collections.abc import Sequence

from wake_daemon.transports.process import build_environment
from wake_daemon.transports.tmux.server import run_program

WINDOW_NAME = "agent"
COLUMN_COUNT, ROW_COUNT = 160, 50  # until a terminal attaches
# In the pane's start command. The window's name would not do: its user can rename or split it.
MARKER = "WAKE_AUTOSTARTED=1"
_OPEN_PANE = "1 0"  # as `_list_panes` describes it


async def is_window_open(session_name: str) -> bool:
    return _OPEN_PANE in await _list_panes(session_name)


async def open_window(session_name: str, argv: Sequence[str]) -> None:
    """Run `argv` without a shell, unless the window is open.

    The session may exist without it, if its user added a pane.
    """
    panes = await _list_panes(session_name)
    if _OPEN_PANE in panes:
        return
    if panes:
        command = ["new-window", "-d", "-t", f"={session_name}:"]
    else:
        size = ["-x", str(COLUMN_COUNT), "-y", str(ROW_COUNT)]
        command = ["new-session", "-d", "-s", session_name, *size]
    await _run_tmux(*command, "-n", WINDOW_NAME, "--", "env", MARKER, *argv)


async def _list_panes(session_name: str) -> list[str]:
    """If tmux fails, there is no such session or no server. A timeout shows neither."""
    fields = "#{m:*" + MARKER + "*,#{pane_start_command}} #{pane_dead}"
    listing = await _run_tmux(
        "list-panes", "-s", "-t", f"={session_name}:", "-F", fields, check=False
    )
    return listing.splitlines()


async def _run_tmux(*arguments: str, check: bool = True) -> str:
    """A server that this starts keeps the environment, so omit the daemon's own session."""
    return await run_program("tmux", "-u", *arguments, check=check, env=build_environment())
