"""The Harness extension point. A hook imports every harness on each turn: keep them light."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from enum import Enum, auto
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from wake_daemon.core.agent_state import AgentSignal, HookFired
from wake_daemon.core.delivery import AgentState, Handover
from wake_daemon.core.errors import Refused
from wake_daemon.core.model_prompt import MAX_PROMPT_BYTES
from wake_daemon.store.db import Database
from wake_daemon.store.ledger.sessions import HarnessBinding, Session
from wake_daemon.store.stores import Stores
from wake_daemon.system.processes import ProcessId, has_argument
from wake_daemon.transports.tmux.screen import ScreenProfile

SERVER_NAME = "wake-daemon"  # of the MCP server, in a harness's configuration
MAX_HOOK_OUTPUT_BYTES = 9_000  # Claude Code and Codex cut text of about 10,000


class HookHandler(Struct, frozen=True):
    event: str
    timeout: int  # in the harness's unit
    is_rewake: bool = False  # runs in the background until a wake arrives


class ConfigFile(Struct, frozen=True):
    """A file that `connect` edits. Its suffix selects TOML or JSONC."""

    names: tuple[str, ...]  # alternatives, by precedence; the last is created if none exists
    server_table: str = ""  # the key that holds the MCP servers, if this file has them
    server_type: str = ""  # if set, an entry is {type, command: argv}, not {command, args}
    # The keys that are removed with our entry. None allows any. In TOML, a top-level setting
    # that is appended to the file becomes a key of our table, and must not be deleted.
    server_keys: frozenset[str] | None = None
    hooks: tuple[HookHandler, ...] = ()
    is_in_main_checkout: bool = False  # the harness reads it there for every git worktree


class HookSwitch(Struct, frozen=True):
    """A setting that disables every hook."""

    names: tuple[str, ...]  # files, by precedence
    key_path: tuple[str, ...]
    disabling_value: bool


class HookInput(Struct):
    """The JSON on a hook's standard input."""

    hook_event_name: str
    session_id: str = ""
    cwd: str = ""
    transcript_path: str | None = None
    prompt: str | None = None
    source: str | None = None
    reason: str | None = None
    notification_type: str | None = None
    error: object = None
    last_assistant_message: str | None = None
    agent_id: str | None = None  # set inside a subagent


class HandoverProgress(Enum):
    """What a harness has done with a handover whose turn has not ended."""

    ABSENT = auto()  # not received, or it cannot tell
    PENDING = auto()  # received, and no turn has started
    STARTED = auto()


class HandoverDeclined(Refused):
    """The harness certainly did not accept the wake."""


class DeliveryMethod(Protocol):
    """One mechanism by which a harness accepts a wake. It keeps no state between attempts."""

    name: ClassVar[str]  # stored in the ledger
    title: ClassVar[str]
    # The longest prompt that arrives whole and stays text. With 0, the prompt hook adds the texts.
    max_prompt_bytes: ClassVar[int] = 0
    is_available: bool = True
    is_starting: bool = False  # it is not available, but will be within seconds

    async def hand_over(self, handover: Handover, is_repeat: bool) -> None:
        """Return once the harness has accepted `handover`, which is in the ledger by now.

        Raise `HandoverDeclined` if it did not, and `Unavailable` if that is unknown.
        """

    async def get_progress(self, handover: Handover) -> HandoverProgress | HookFired:
        """Return a `HookFired` once its turn has ended. The default leaves this to the hooks."""
        return HandoverProgress.ABSENT


class ServerMethod(DeliveryMethod, Protocol):
    """A delivery method that can also report the session's state."""

    max_prompt_bytes: ClassVar[int] = MAX_PROMPT_BYTES
    joins_running_turn: ClassVar[bool] = False  # a prompt does, so it can replace a tool hook

    async def get_agent_state(self) -> AgentState: ...

    async def show_conversation(self) -> None:
        """Make the terminal show the wake's conversation, if it can be showing another."""
        return

    async def cancel_retry(self) -> None:
        """End a turn that waits for a usage limit, so that `resume` can advance its repeat."""
        return


class Harness(Protocol):
    """All that is particular to one harness. A subclass sets the attributes without a default."""

    name: str  # in commands, and of its process
    title: str
    config_files: tuple[ConfigFile, ...]
    setup_steps: tuple[str, ...]  # what the user does after `connect`
    no_method_advice: str  # what the user does when no delivery method is available
    screen_profile: ScreenProfile
    # By preference. Each is created with the agent's name and session; tmux is tried last.
    delivery_methods: tuple[Callable[[Stores, str, Session], DeliveryMethod], ...] = ()
    hook_switch: HookSwitch | None = None
    hook_signals: Mapping[str, AgentSignal | None] = {}  # by event
    notification_signals: Mapping[str | None, AgentSignal] = {}  # by `notification_type`
    max_prompt_hook_bytes: int = MAX_HOOK_OUTPUT_BYTES
    password_variable: str = ""  # protects the server that `build_start_arguments` opens
    inbox_variable: str = ""  # in a hook's environment; its value is stored as `Session.inbox`
    sandbox_variables: tuple[str, ...] = ()  # one is set for a command that runs in its sandbox
    sandbox_program: str = ""  # process 1 in its sandbox, whose exit ends every other process
    session_variable: str = ""  # the session's id, in the environment of its shell tool
    session_id_key: str = ""  # in an MCP call's `_meta`; if set, a session is that id, not a pid
    non_interactive_arguments: tuple[str, ...] = ()  # with one, a process runs one prompt and exits
    # What it means if a turn is over and no hook has reported that.
    unreported_end_signal: AgentSignal = AgentSignal.TURN_INTERRUPTED
    has_limit_dialog: bool = False  # its hook reports a usage limit only once that is closed
    serves_many_directories: bool = False  # one process can be a session in each

    def get_signal(self, hook: HookInput) -> AgentSignal | None:
        signal = self.hook_signals.get(hook.hook_event_name)
        if hook.agent_id and signal is AgentSignal.DIALOG_OPENED:
            return AgentSignal.SUBAGENT_DIALOG_OPENED
        if hook.agent_id:
            return AgentSignal.SUBAGENT_ACTIVE
        if hook.source == "compact" or hook.reason in ("clear", "resume"):  # the session continues
            return None
        return signal or self.notification_signals.get(hook.notification_type)

    async def open_server_method(
        self, stack: AsyncExitStack, ledger: Database, binding: HarnessBinding
    ) -> ServerMethod | None:
        """Connect to the harness's server, if one has the agent's session. It is tried first."""
        return None

    async def record_tool_call(self, ledger: Database, binding: HarnessBinding) -> None:
        """Update the session at an MCP tool call, for a harness that has no hooks."""
        return

    def continues_turn(self, hook: HookInput, process: ProcessId | None) -> bool:
        """Return whether the output of `hook` should carry a pending wake."""
        return False

    def read_state(self, session: Session) -> AgentState:
        """Return the state that the harness publishes, if it has no server."""
        return AgentState.UNKNOWN

    def is_non_interactive(self, process: ProcessId | None) -> bool:
        return has_argument(process, *self.non_interactive_arguments)

    def is_superseded(self, binding: HarnessBinding) -> bool:
        """Return whether a new session replaces that of `binding`, although it has not ended."""
        return False

    def is_shared_process(self, process: ProcessId | None) -> bool:
        """Return whether `process` serves several terminals, so its environment names none."""
        return False

    def build_start_arguments(self, conversation_id: str) -> list[str]:
        """Return the arguments that open that conversation, or a new one, and run no turn."""
        return ["--resume", conversation_id] if conversation_id else []

    def get_server_socket(self) -> str:
        """Return the value that `connect` stores as `HarnessBinding.socket`."""
        return ""

    def get_session_id(self, meta: Mapping[str, Any] | None) -> str:
        return str((meta or {}).get(self.session_id_key) or "")

    def describe_naming(self, agent: str) -> str:
        """Return how the user starts a session as `agent`."""
        return f"start it with WAKE_DAEMON_AS={agent}"

    def describe_renaming(self, agent: str, session_id: str) -> str:
        """Return how the user makes `agent` of a session that has no name."""
        return f'begin a prompt with "You are {agent.lstrip("@")}."'


def get_hook_timeout(event: str) -> int:
    return 3 if event in ("SessionEnd", "Interrupt") else 15  # Codex allows those two at most 3


def declare_hooks(events: Iterable[str], units_per_second: int = 1) -> tuple[HookHandler, ...]:
    return tuple(HookHandler(event, get_hook_timeout(event) * units_per_second) for event in events)
