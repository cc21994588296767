"""Commands to a tmux server, and the processes in its panes."""

import asyncio
import os
import re
from asyncio.subprocess import PIPE
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
import psutil

from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import Refused
from wake_daemon.core.prompt import quote_text
from wake_daemon.system.processes import list_foreground_groups
from wake_daemon.transports.process import describe_start_error, start_process
from wake_daemon.transports.tmux.screen import Screen

TIMEOUT_SECONDS = 5.0
MAX_PASTE_LENGTH = 100  # a harness may collapse a longer paste into a label, which hides the text
_SHELL = re.compile(r"(a|ba|da|k|mk|z|c|tc|fi|ya|xon|pw|o|y)?sh|nu|elvish|busybox")
_REMOTE_TERMINAL = re.compile(r"ssh|mosh-client|telnet|tmux|screen|su|login")  # may lead to a shell
_INTERPRETER = re.compile(r"node(js)?|bun|deno|[Pp]ython[\d.]*|ruby|perl")


class NotReady(Refused):
    """The agent cannot be woken now. `state` is what that shows about the agent."""

    def __init__(self, reason: str, state: AgentState | None = None) -> None:
        super().__init__(reason)
        self.state = state


class Process(msgspec.Struct, order=True):
    is_follower: bool  # not the leader of its process group, which therefore sorts first
    pid: int
    argv: list[str]
    directory: str

    @property
    def name(self) -> str:
        return get_program_name(self.argv)

    @property
    def is_shell(self) -> bool:
        """Whether a typed line could be run as a command. A shell script does not count."""
        command = _get_command(self.argv)
        if _SHELL.fullmatch(command):
            arguments = [word for word in self.argv[1:] if not re.fullmatch(r"-[celux]+", word)]
            return not arguments or arguments[0].startswith(("-", "+"))
        return bool(_REMOTE_TERMINAL.fullmatch(command) or _SHELL.fullmatch(self.name))


class Pane(msgspec.Struct, frozen=True):
    """The fields are tmux's format variables."""

    socket_path: str
    pid: str
    start_time: str
    pane_id: str
    pane_tty: str
    session_name: str
    window_index: str
    window_name: str
    pane_index: str

    @property
    def server(self) -> str:
        """Pane ids start again at %0 in a new server on the same socket."""
        return f"{self.pid}@{self.start_time}"

    @property
    def name(self) -> str:
        return f"{self.session_name}:{self.window_index}.{self.pane_index}"

    def matches_target(self, target: str) -> bool:
        """Match exactly; tmux itself would resolve `dev` to `dev-2`."""
        session, pane = self.session_name, self.pane_index
        windows = [f"{session}:{window}" for window in ("", self.window_index, self.window_name)]
        names = {self.pane_id, session, *windows, *(f"{window}.{pane}" for window in windows)}
        return target.removeprefix("=").replace(":=", ":") in names

    async def list_foreground(self) -> list[Process]:
        """Return the processes that would read typed input, their leader first."""
        processes = []
        try:
            groups = await asyncio.to_thread(list_foreground_groups, self.pane_tty)
            for pid, group in groups.items():
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    processes.append(Process(pid != group, pid, process.cmdline(), process.cwd()))
        except OSError as error:
            raise NotReady(f"cannot inspect the pane's processes: {error.strerror}") from None
        return sorted(processes)

    async def capture_screen(self) -> Screen:
        variables = "#{pane_mode}\t#{pane_input_off}\t#{cursor_flag}\t#{cursor_y}\t#{pane_title}"
        header, _, rows = (
            await self._run_script(
                f"display-message -p -t {self.pane_id} '{variables}'",
                f"capture-pane -p -e -t {self.pane_id}",
            )
        ).partition("\n")
        mode, input_off, cursor_flag, cursor_y, title = header.split("\t", 4)
        if mode or input_off == "1":
            cause = f"is in {mode.replace('-', ' ')}" if mode else "has its input turned off"
            raise NotReady(f"the pane {cause}", AgentState.BLOCKED)
        return Screen.parse_capture(rows, title, int(cursor_y) if cursor_flag == "1" else None)

    async def capture_history(self) -> str:
        return await self._run_script(f"capture-pane -p -J -S -2000 -t {self.pane_id}")

    async def send_input(self, text: str = "", keys: str = "") -> None:
        """Paste `text`, then press `keys`, all of them the same key.

        Both go through buffers, because `send-keys` also types into synchronized panes.
        """
        pastes = [
            (text[start : start + MAX_PASTE_LENGTH], "-p")
            for start in range(0, len(text), MAX_PASTE_LENGTH)
        ]
        if keys:  # `-s` replaces each newline with the key
            pastes.append(("\n" * len(keys), f"-s {_quote_argument(keys[0])}"))
        buffer = f"-b wake-daemon-{os.urandom(4).hex()}"
        await self._run_script(
            *(
                f"set-buffer {buffer} -- {_quote_argument(data)} ; "
                f"paste-buffer -d {buffer} {flags} -t {self.pane_id}"
                for data, flags in pastes
            )
        )

    async def _run_script(self, *commands: str) -> str:
        """Pass `commands` on standard input, so that no process list shows the mail."""
        return await _run_tmux(
            self.socket_path, "source-file", "-", stdin=" ; ".join(commands) + "\n"
        )


async def list_panes(socket: str | None) -> list[Pane]:
    fields = "\t".join(f"#{{{name}}}" for name in Pane.__struct_fields__)
    listing = await _run_tmux(socket, "list-panes", "-a", "-F", fields)
    rows = [line.split("\t") for line in listing.split("\n")]
    return [Pane(*row) for row in rows if len(row) == len(Pane.__struct_fields__)]


def get_program_name(argv: Sequence[str]) -> str:
    """Return the program, or for an interpreter the script that it runs."""
    command = _get_command(argv)
    if _SHELL.fullmatch(command) or _INTERPRETER.fullmatch(command):
        for word in argv[1:]:
            if re.fullmatch(r"-[a-z]*c|-e", word):  # the code itself may hold a secret
                return f"{command} {word}"
            if not word.startswith("-"):
                return _get_stem(word)
    return command


def _get_command(argv: Sequence[str]) -> str:
    return _get_stem(argv[0]).lstrip("-") if argv else ""


def _get_stem(path: str) -> str:
    return re.sub(r"\.(exe|[cm]?js)$", "", os.path.basename(path))


def _quote_argument(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


async def _run_tmux(socket: str | None, *args: str, stdin: str = "") -> str:
    socket_arguments = ["-S", socket] if socket else []
    return await run_program("tmux", "-u", *socket_arguments, *args, stdin=stdin)


async def run_program(
    *argv: str, stdin: str = "", check: bool = True, env: Mapping[str, str] | None = None
) -> str:
    try:
        process = await start_process(argv, stdin.encode(), stdout=PIPE, stderr=PIPE, env=env)
    except (OSError, ValueError) as error:
        raise NotReady(describe_start_error(argv[0], error)) from None
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
    except TimeoutError:
        raise NotReady(f"{argv[0]} does not answer") from None
    finally:
        if process.returncode is None:
            process.kill()
    if check and process.returncode:
        message = quote_text(stderr.decode(errors="replace").strip(), 200)
        raise NotReady(f"cannot reach the pane; tmux says: {message}", AgentState.GONE)
    return stdout.decode(errors="replace")
