"""Starts a watch: selects its agent and its directory, and creates its files."""

import os
import secrets
import shlex
from collections.abc import Sequence

from wake_daemon.core import names, watches
from wake_daemon.core.errors import Refused
from wake_daemon.core.prompt import sanitize_line
from wake_daemon.harnesses import registry, shell
from wake_daemon.services.watches import reporting
from wake_daemon.services.watches.watcher import WatcherJob
from wake_daemon.store.graph import agents
from wake_daemon.store.ledger import sessions
from wake_daemon.store.ledger.sessions import HarnessBinding
from wake_daemon.store.stores import Stores
from wake_daemon.system.watch_files import WatchDirectory


async def create_watch(
    stores: Stores, agent: str | None, argv: Sequence[str], timeout: float, is_sandboxed: bool
) -> WatcherJob:
    """Return the job for a watcher, which the caller must start. `agent` defaults to the caller."""
    settings = stores.settings
    if not 0 < timeout <= watches.MAX_TIMEOUT_SECONDS:
        raise Refused(f"--timeout must be more than 0 and at most 7d, got {timeout:g} s")
    is_read_only = is_sandboxed and not os.access(settings.state_dir, os.W_OK)
    bindings = []
    if is_read_only or not agent:
        bindings = await stores.ledger.run_short_read(sessions.list_bindings, settings.hostname)
    caller = shell.find_calling_binding(bindings)
    agent = await stores.graph.run_short_read(agents.resolve_agent, agent or _select_agent(caller))
    path = (
        _select_project_path(bindings, caller, agent)
        if is_read_only
        else reporting.get_state_path(settings)
    )
    watch = watches.Watch(
        agent,
        secrets.token_hex(16),
        sanitize_line(shlex.join(argv), watches.MAX_LINE_LENGTH),
        sanitize_line(os.getcwd(), watches.MAX_LINE_LENGTH),
        stores.clock.get_time(),
        timeout,
    )
    with WatchDirectory(path, create=True) as directory:
        if not is_read_only:
            await reporting.register_watch(stores, directory, watch)
        log_descriptor = directory.create_log(watch.name)  # first: an unlocked record means killed
        directory.write_record(watch)
    encoded_argv = [os.fsencode(argument) for argument in argv]
    return WatcherJob(settings, watch, encoded_argv, path, log_descriptor, is_read_only)


def _select_agent(caller: HarnessBinding | None) -> str:
    variable = os.environ.get("WAKE_DAEMON_AS")
    # Sessions that are identified by an id can share a process, and with it the variable.
    if caller and (not variable or registry.HARNESSES[caller.harness].session_variable):
        return caller.agent
    if not variable:
        raise Refused("--as is required, because this shell is not that of a connected agent")
    return names.normalize_address(variable)


def _select_project_path(
    bindings: Sequence[HarnessBinding], caller: HarnessBinding | None, agent: str
) -> str:
    """Only the directory tells the daemon whose watch a record is, so it must be exclusive."""
    if not caller or caller.agent != agent:
        cause = f"this session is not {agent}"
    elif caller not in shell.list_exclusive_bindings(bindings):
        cause = f"another sandboxed agent can write {caller.directory}"
    else:
        return reporting.get_project_path(caller)
    raise Refused(
        f"cannot watch for {agent} in a sandbox, because {cause};"
        " run this command outside the sandbox"
    )
