"""Determines which agent a hook or an MCP call belongs to.

A session is one process of a harness or, where the harness has a `session_id_key`, one id. It
keeps its name until it ends. A new session gets the name that its user gives it, or else the only
name connected in its directory, unless a running session has it. An ambiguous session gets none,
and neither does a one-off run.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct

from wake_daemon.core import names
from wake_daemon.harnesses.base import Harness
from wake_daemon.store.db import Database, Transaction
from wake_daemon.store.ledger import sessions
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.system import processes

MAX_REJECTED_SESSIONS = 50


class SessionInfo(Struct):
    """A session, as a hook, an MCP server or the daemon observes it."""

    harness: Harness
    id: str
    process: processes.ProcessId | None
    directory: str
    requested_name: str = ""  # from WAKE_DAEMON_AS; refused if a running session has it
    assigned_name: str = ""  # from a prompt or `--session`; another session loses it
    is_non_interactive: bool = False  # it gets a name only if it is given one

    @classmethod
    def from_process(
        cls, harness: Harness, session_id: str, process: processes.ProcessId | None, directory: str
    ) -> Self:
        info = cls(harness, session_id, process, directory)
        info.is_non_interactive = harness.is_non_interactive(process)
        if not harness.is_shared_process(process):
            info.requested_name = processes.get_variable(process, "WAKE_DAEMON_AS")
        return info

    @property
    def key(self) -> str:
        """Its identity, as `HarnessBinding.rejected_sessions` and `Handover` store it."""
        return self.id if self.harness.session_id_key else str(tuple(self.process or ()))

    def is_bound_to(self, binding: HarnessBinding) -> bool:
        if binding.harness != self.harness.name or not binding.session:
            return False
        if self.harness.session_id_key:
            return bool(self.id) and binding.session.id == self.id
        if self.harness.serves_many_directories and not is_within(
            self.directory, binding.directory
        ):
            return False
        return self.process is not None and binding.session.process == self.process


def is_within(directory: str, root: str) -> bool:
    return bool(directory) and Path(os.path.realpath(directory)).is_relative_to(root)


def is_running(session: sessions.Session | None) -> bool:
    if not session or session.has_ended:
        return False
    return session.process is None or processes.is_alive(session.process)


def find_nearest_bindings(
    bindings: Sequence[HarnessBinding], harness: Harness, directory: str
) -> list[HarnessBinding]:
    """Return the bindings of `harness` in the innermost project that contains `directory`."""
    enclosing = [
        binding
        for binding in bindings
        if binding.harness == harness.name and is_within(directory, binding.directory)
    ]
    innermost = max((binding.directory for binding in enclosing), default="")
    return [binding for binding in enclosing if binding.directory == innermost]


def is_in_project(
    info: SessionInfo, binding: HarnessBinding, bindings: Sequence[HarnessBinding]
) -> bool:
    """Return whether the innermost project of the session is that of `binding`."""
    nearest = find_nearest_bindings(bindings, info.harness, info.directory)
    return any(each.agent == binding.agent for each in nearest)


async def bind_session(tx: Transaction, host: str, info: SessionInfo) -> HarnessBinding | str:
    """Return the binding of the session, or else advice for its user, which may be empty."""
    bindings = await sessions.list_bindings(tx, host, lock=True)
    nearest = find_nearest_bindings(bindings, info.harness, info.directory)
    binding = next(filter(info.is_bound_to, bindings), None) or _select_binding(nearest, info)
    if not binding and info.is_non_interactive:
        return ""
    if not binding:
        for other in nearest:
            if info.key and info.key not in other.rejected_sessions:
                keys = [*other.rejected_sessions, info.key]
                other.rejected_sessions = keys[-MAX_REJECTED_SESSIONS:]
                await sessions.save_binding(tx, other)
        return _format_advice(nearest, info) if nearest else ""
    if not (binding.session and info.is_bound_to(binding)):
        binding.session = sessions.Session()
    binding.session.id = info.id or binding.session.id
    binding.session.process = info.process or binding.session.process
    binding.session.has_ended = False
    await sessions.save_binding(tx, binding)
    return binding


async def adopt_session(
    ledger: Database, binding: HarnessBinding, candidates: Sequence[SessionInfo]
) -> sessions.Session | None:
    """Bind the one of `candidates` that can be the agent, unless several can."""
    bindings = await ledger.run_short_read(sessions.list_bindings, binding.host)
    named, unnamed = [], []
    for info in candidates:
        if not is_in_project(info, binding, bindings) or any(map(info.is_bound_to, bindings)):
            continue
        if info.requested_name:
            if f"@{info.requested_name.strip().lstrip('@')}" == binding.agent:
                named.append(info)
        elif not info.is_non_interactive and info.key not in binding.rejected_sessions:
            unnamed.append(info)
    if len(matches := named or unnamed) != 1:
        return None
    result = await ledger.run_write(bind_session, binding.host, matches[0])
    return (
        result.session
        if isinstance(result, HarnessBinding) and result.agent == binding.agent
        else None
    )


def _select_binding(nearest: Sequence[HarnessBinding], info: SessionInfo) -> HarnessBinding | None:
    if not info.key:
        return None
    by_name = {binding.agent: binding for binding in nearest}
    # An agent's prompt to a harness that it started itself must not transfer a name.
    holders = [binding.session.process for binding in nearest if binding.session]
    if info.assigned_name in by_name and not processes.is_descendant(info.process, holders):
        named = by_name[info.assigned_name]
        return None if info.is_non_interactive and is_running(named.session) else named
    resumed = [each for each in nearest if info.id and each.session and each.session.id == info.id]
    if info.requested_name:
        binding = by_name.get(names.normalize_address(info.requested_name))
    elif info.is_non_interactive:
        return None
    elif resumed:
        binding = resumed[0]
    elif len(nearest) == 1 and info.key not in nearest[0].rejected_sessions:
        binding = nearest[0]
    else:
        return None
    if binding and is_running(binding.session) and not info.harness.is_superseded(binding):
        return None
    return binding


def _format_advice(nearest: Sequence[HarnessBinding], info: SessionInfo) -> str:
    agents = [binding.agent for binding in nearest]
    remedy = info.harness.describe_renaming(agents[0] if len(agents) == 1 else "NAME", info.id)
    return (
        f"This {info.harness.title} session is not one of the agents here ({', '.join(agents)})."
        f" Its user can {remedy}."
    )
