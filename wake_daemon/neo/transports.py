"""The transports that only Neo's subscriptions use.

A `Refused` error means that the route cannot be served as configured, so its events are held.
"""

import asyncio
import os
import re
import shutil
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import psutil
import structlog

from wake_daemon.config.paths import NeoPaths
from wake_daemon.core.delivery import Destination, Outcome, OutcomeKind, Wake
from wake_daemon.core.errors import Refused, Unavailable, parse_choice
from wake_daemon.core.json_models import Json, JsonModel
from wake_daemon.core.prompt import quote_text, render_prompt
from wake_daemon.harnesses.opencode.client import OpenCodeClient
from wake_daemon.neo.files import read_json_object
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport, create_outcome, process
from wake_daemon.transports.webhook import WebhookTransport

CODEX_DESKTOP_CLI_PATH = "/Applications/Codex.app/Contents/Resources/codex"
DEFAULT_ENVELOPE_PATH = "~/.local/share/opencode/wake-envelope.json"
OSASCRIPT_TIMEOUT_SECONDS = 60
SCRIPT_PATH = Path(__file__).with_name("paste.applescript")
_DEFAULT_TAB_SHORTCUTS = {"Antigravity": "shift+i", "Claude": "3", "Codex": "", "OpenCode": ""}


class WebhookUrlTransport(WebhookTransport):
    """Posts the prompt without a signature."""

    async def send_wake(self, wake: Wake) -> Outcome:
        body = msgspec.json.encode(
            {"subscriptionId": wake.subscription_id, "digest": render_prompt(wake)}
        )
        return await self.post_body(wake, body, {})


class LogTransport(Transport):
    """Neo's `test` adapter: writes the prompt to the daemon's log."""

    async def send_wake(self, wake: Wake) -> Outcome:
        structlog.get_logger().info(
            "test wake", subscriptionId=wake.subscription_id, digest=render_prompt(wake)
        )
        return Outcome(OutcomeKind.SENT, "logged")


class CodexAppServerTransport(Transport):
    """Runs Neo's command, which starts a new thread: the metadata names no existing one."""

    async def send_wake(self, wake: Wake) -> Outcome:
        argv = [*self._build_command(wake.destination), render_prompt(wake)]
        return await process.run_process(argv, b"", self._stores.settings.command_timeout)

    async def check_route(self, agent: str, destination: Destination) -> None:
        self._build_command(destination)

    def _build_command(self, destination: Destination) -> list[str]:
        if destination.options.get("appName") != "Codex":
            raise Refused("codex-app-server requires the appName Codex")
        checkout = self._stores.settings.neo
        get_variable = NeoPaths(checkout).get_variable if checkout else os.getenv
        bundled = shutil.which(get_variable("CODEX_DESKTOP_CLI_PATH") or CODEX_DESKTOP_CLI_PATH)
        if not (program := shutil.which(get_variable("CODEX_CLI_PATH") or bundled or "codex")):
            raise Refused("codex was not found; put it on the PATH, or set CODEX_CLI_PATH")
        return [program, "debug", "app-server", "send-message-v2"]


class _WakeEnvelope(JsonModel):
    """The address of a running OpenCode. Neo's plugin rewrites the file for each new session."""

    hostname: Literal["127.0.0.1", "localhost", "::1"]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    session_id: Annotated[str, msgspec.Meta(min_length=1)]
    directory: str
    username: Annotated[str, msgspec.Meta(pattern="^[^:]*$")]
    password: str

    def connect_client(self) -> aclosing[OpenCodeClient]:
        host = "[::1]" if self.hostname == "::1" else self.hostname
        return aclosing(
            OpenCodeClient(
                f"http://{host}:{self.port}", self.directory, self.password, self.username
            )
        )


def _read_envelope(destination: Destination) -> _WakeEnvelope:
    path = Path(destination.address or os.path.expanduser(DEFAULT_ENVELOPE_PATH))
    try:
        return msgspec.convert(read_json_object(path), _WakeEnvelope)
    except msgspec.ValidationError:  # its message can quote the password
        raise Refused(f"{path} contains no wake envelope of an OpenCode on this host") from None


class OpenCodeServerTransport(Transport):
    async def send_wake(self, wake: Wake) -> Outcome:
        envelope, failure_kind = _read_envelope(wake.destination), OutcomeKind.HELD
        try:
            async with envelope.connect_client() as client:
                if wake.may_have_arrived and await client.has_prompt(envelope.session_id, wake.id):
                    return Outcome(OutcomeKind.SENT, "OpenCode received the previous attempt")
                if state := (await client.get_active_sessions()).get(envelope.session_id):
                    return create_outcome(OutcomeKind.HELD, state, "reported by OpenCode", 2)
                failure_kind = OutcomeKind.UNKNOWN
                await client.send_prompt(envelope.session_id, wake.id, render_prompt(wake))
        except Unavailable as error:
            return Outcome(failure_kind, str(error), 5)
        return Outcome(OutcomeKind.SENT, "OpenCode accepted the prompt")

    async def check_route(self, agent: str, destination: Destination) -> None:
        async with _read_envelope(destination).connect_client() as client:
            await client.get_active_sessions()


class OsascriptTransport(Transport):
    """Runs paste.applescript. Metadata is untrusted, so it is passed as arguments, not as code."""

    def __init__(self, stores: Stores) -> None:
        self._keyboard_lock = asyncio.Lock()

    async def send_wake(self, wake: Wake) -> Outcome:
        async with self._keyboard_lock:
            argv = await asyncio.to_thread(_build_osascript_command, wake.destination.options)
            return await process.run_process(
                [*argv, render_prompt(wake)],
                SCRIPT_PATH.read_bytes(),
                OSASCRIPT_TIMEOUT_SECONDS,
            )

    async def check_route(self, agent: str, destination: Destination) -> None:
        await asyncio.to_thread(_build_osascript_command, destination.options)


def _build_osascript_command(metadata: Json) -> list[str]:
    """Return the argv without its last item, the prompt. The script goes to standard input."""
    app_name = parse_choice("appName", str(metadata.get("appName")), _DEFAULT_TAB_SHORTCUTS)
    tab_shortcut = str(metadata.get("tabShortcut", _DEFAULT_TAB_SHORTCUTS[app_name]) or "")
    seed_key = str(metadata.get("focusSeedKey") or "")
    if app_name == "Codex" and not seed_key:
        raise Refused("focusSeedKey is required for the appName Codex, to focus its input box")
    if (
        (app_name == "Claude" and not metadata.keys() & {"focusSeedKey", "focusSeedSequence"})
        or metadata.get("focusSeedSequence") == "r-undo"
        or (app_name, seed_key) == ("Codex", "r")
    ):
        seed_key = "r-undo"
    if not re.fullmatch(r"((shift\+)?[ -~])?", tab_shortcut):
        raise Refused(f"tabShortcut must name one key, got {quote_text(tab_shortcut, 40)}")
    if not re.fullmatch(r"r-undo|space|[ -~]?", seed_key):
        raise Refused(f"focusSeedKey must name one key, got {quote_text(seed_key, 40)}")
    if not (program := shutil.which("osascript")):
        raise Refused("osascript exists only on macOS; subscribe with another adapter")
    pid = _find_instance_pid(app_name, metadata)
    return [program, "-", app_name, pid, tab_shortcut, " " if seed_key == "space" else seed_key]


def _find_instance_pid(app_name: str, metadata: Json) -> str:
    """Return the pid of the instance that `metadata` addresses, or "" for any instance."""
    address_type = metadata.get("addressType") or (metadata.get("userDataDir") and "userDataDir")
    address = str(metadata.get("instanceAddress") or metadata.get("userDataDir") or "").strip()
    directories = {
        str(process.pid): next(
            (arg.partition("=")[2] for arg in argv if arg.startswith("--user-data-dir=")), None
        )
        for process in psutil.process_iter(["cmdline"])
        if (argv := process.info["cmdline"]) and f"/{app_name}.app/Contents/MacOS/" in argv[0]
    }
    if address_type == "pid":
        pids = [pid for pid in directories if pid == address]
    elif address_type == "userDataDir":
        pids = [pid for pid, directory in directories.items() if directory == address]
    elif len(directories) > 1:
        pids = [pid for pid, directory in directories.items() if directory is None]
    else:
        return ""
    if len(pids) != 1:
        raise Refused(
            f"{len(pids)} running instances of {app_name} match the route's address, expected 1"
        )
    return pids[0]
