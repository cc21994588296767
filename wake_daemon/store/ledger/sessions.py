"""Connected agents. Each is one session of one harness at a time."""

from msgspec import Struct, field, json, structs

from wake_daemon.core.digest_state import TURN_STATES
from wake_daemon.core.json_models import Json, encode_json
from wake_daemon.store.db import Transaction
from wake_daemon.system.processes import ProcessId


class FileOrigin(Struct):
    """What `disconnect` cannot infer from an edited file. It holds none of the file's values."""

    existed: bool
    blank_text: str | None = None  # the whole file, if it held only whitespace
    containers: dict[str, str] = {}  # the user's parents of our entries: pointer to empty text
    created_directories: list[str] = []


class Session(Struct):
    """The running harness that is the agent."""

    id: str = ""
    process: ProcessId | None = None
    has_ended: bool = field(name="ended", default=False)
    was_greeted: bool = field(name="greeted", default=False)
    inbox: str = ""  # the path of a socket that accepts prompts
    last_hook_at: float = field(name="heard_at", default=0.0)
    waiters: dict[str, ProcessId] = {}  # by delivery method


class HarnessBinding(Struct):
    """What `connect` recorded about an agent, and its current session."""

    agent: str
    harness: str
    directory: str = field(name="folder")
    host: str
    socket: str = ""  # of the harness's server
    rejected_sessions: list[str] = field(name="strangers", default=[])  # by `SessionInfo.key`
    session: Session | None = None
    file_origins: dict[str, FileOrigin] = {}  # by resolved path


async def list_bindings(tx: Transaction, host: str, lock: bool = False) -> list[HarnessBinding]:
    query = "SELECT details FROM sessions WHERE host = ? ORDER BY agent"
    rows = await tx.fetch_column(f"{query} FOR UPDATE" if lock else query, host)
    return [json.decode(details, type=HarnessBinding) for details in rows]


async def get_binding(tx: Transaction, agent: str, lock: bool = False) -> HarnessBinding | None:
    query = "SELECT details FROM sessions WHERE agent = ?"
    details = await tx.fetch_value(f"{query} FOR UPDATE" if lock else query, agent)
    return json.decode(details, type=HarnessBinding) if details else None


async def save_binding(tx: Transaction, binding: HarnessBinding) -> None:
    await tx.run_query(
        """INSERT INTO sessions (agent, host, details) VALUES (?1, ?2, ?3)
        ON CONFLICT (agent) DO UPDATE SET host = ?2, details = ?3""",
        binding.agent,
        binding.host,
        encode_json(binding),
    )


async def update_session(tx: Transaction, agent: str, expected: Session, changes: Json) -> None:
    """Apply `changes` to the session of `agent`, unless its id is no longer that of `expected`."""
    binding = await get_binding(tx, agent, lock=True)
    if binding and binding.session and binding.session.id == expected.id:
        binding.session = structs.replace(binding.session, **changes)
        await save_binding(tx, binding)


async def remove_binding(tx: Transaction, agent: str) -> None:
    await tx.run_query("DELETE FROM sessions WHERE agent = ?", agent)


async def is_wake_due(tx: Transaction, agent: str, deadline: float) -> bool:
    """Return whether a wake for the harness of `agent` is in flight, or due by `deadline`."""
    return bool(
        await tx.fetch_value(
            """SELECT 1 FROM routes WHERE agent = ? AND transport = 'harness'
            AND (claim_token IS NOT NULL OR due_at <= ?)""",
            agent,
            deadline,
        )
    )


async def has_waiting_wake(tx: Transaction, agent: str) -> bool:
    """Return whether the harness of `agent` has an open digest, but none whose turn has begun."""
    states = await tx.fetch_column(
        """SELECT d.state FROM digests d JOIN routes r ON r.id = d.route
        WHERE d.ended_at IS NULL AND r.agent = ? AND r.transport = 'harness'""",
        agent,
    )
    return bool(states) and not set(states) & set(TURN_STATES)


async def list_agents_with_handover(tx: Transaction, host: str) -> list[str]:
    """Return the agents on `host` that have an open digest with a handover."""
    return await tx.fetch_column(
        """SELECT r.agent FROM digests d JOIN routes r ON r.id = d.route
        WHERE d.ended_at IS NULL AND d.handover IS NOT NULL AND r.host = ?""",
        host,
    )
