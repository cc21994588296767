"""What a command that runs in a harness's shell tool can learn about its session."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from wake_daemon.harnesses import identity, registry
from wake_daemon.harnesses.base import Harness
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.system import processes


def find_calling_binding(bindings: Sequence[HarnessBinding]) -> HarnessBinding | None:
    """Return the binding of the nearest session that this process descends from."""
    parents = processes.query_process(processes.identify_process(os.getpid()), "parents") or ()
    # None is last: a sandbox hides the ancestors, and leaves only the session's variable.
    for ancestor in (*(processes.identify_process(parent.pid) for parent in parents), None):
        for binding in bindings:
            harness = registry.HARNESSES[binding.harness]
            session_id = os.environ.get(harness.session_variable, "")
            info = identity.SessionInfo(harness, session_id, ancestor, os.getcwd())
            is_nearest = (
                ancestor is None or (binding.session and binding.session.process) == ancestor
            )
            if is_nearest and info.is_bound_to(binding):
                return binding
    return None


def find_sandboxing_harness() -> Harness | None:
    """Return the harness whose sandbox denies this process the network, if there is one."""
    for harness in registry.HARNESSES.values():
        if any(map(os.environ.get, harness.sandbox_variables)):
            # A command that its user has allowed out of the sandbox keeps the variables.
            with suppress(OSError), socket.create_server(("127.0.0.1", 0)):
                return None
            return harness
    return None


def find_confining_harness() -> Harness | None:
    """Return the harness in whose sandbox this process runs, even one that allows the network."""
    init_argv = processes.query_process(processes.identify_process(1), "cmdline") or [""]
    for harness in registry.HARNESSES.values():
        if harness.sandbox_program and os.path.basename(init_argv[0]) == harness.sandbox_program:
            return harness
    return find_sandboxing_harness()


def list_exclusive_bindings(bindings: Sequence[HarnessBinding]) -> list[HarnessBinding]:
    """Return the sandboxed agents whose directory no other sandboxed agent's directory contains."""
    sandboxed = [each for each in bindings if registry.HARNESSES[each.harness].sandbox_program]
    return [
        binding
        for binding in sandboxed
        if not any(
            other is not binding and identity.is_within(binding.directory, other.directory)
            for other in sandboxed
        )
    ]
