"""Connects an agent to a harness in a project directory, and disconnects it."""

import os
import tomllib
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from wake_daemon.config import loader, paths
from wake_daemon.config.settings import Settings
from wake_daemon.core import limits, names
from wake_daemon.core.delivery import DAEMON_TARGET
from wake_daemon.core.errors import NotFound, Refused, parse_choice
from wake_daemon.core.json_models import JsonModel
from wake_daemon.harnesses import identity, launcher
from wake_daemon.harnesses.config_files import file_changes, planning
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.services.subscriptions import Subscriptions
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, routes, subscriptions
from wake_daemon.store.ledger import autostarts, sessions
from wake_daemon.store.stores import Stores
from wake_daemon.system import locks


class FileChange(JsonModel):
    path: str
    change: str  # create, edit or delete
    what: list[str]  # a summary, since a diff could contain the user's secrets


class ConnectReport(JsonModel):
    agent: str
    harness: str
    folder: str
    files: list[FileChange]
    steps: list[str]  # the manual steps that remain


async def connect_agent(
    stores: Stores,
    harness_name: str,
    agent: str,
    directory: str = ".",
    *,
    session: str | None = None,
    autostart: bool | None = None,
    settings_file: str | None = None,
    dry_run: bool = False,
) -> ConnectReport:
    """Register the agent, its route, the MCP server and the hooks. Idempotent.

    If `autostart` is None, an agent that is already connected keeps its choice.
    """
    settings, agent = stores.settings, names.validate_new_agent(agent)
    harness = HARNESSES[parse_choice("harness", harness_name, HARNESSES)]
    if not os.path.isdir(directory := os.path.realpath(paths.expand_path("--folder", directory))):
        raise Refused(f"--folder must be an existing directory, got {directory!r}")
    if session is not None:
        if not harness.session_id_key:
            titles = [each.title for each in HARNESSES.values() if each.session_id_key]
            raise Refused(f"--session applies only to {', '.join(titles)}, not {harness.title}")
        if not (session := limits.validate_name("session id", session.strip())):
            raise Refused("--session must be a session id, got an empty string")
    launch_options = launcher.collect_launch_options(harness) if autostart else None
    bindings = await stores.ledger.run_read(sessions.list_bindings, settings.hostname)
    for other in bindings:
        if other.agent == agent and (other.harness, other.directory) != (harness.name, directory):
            raise Refused(
                f"{agent} is connected to {HARNESSES[other.harness].title} in {other.directory};"
                f" run `wake-daemon disconnect --as {agent}` first"
            )
        if other.agent != agent and other.session and other.session.id == session:
            raise Refused(f"--session {session!r} is already assigned to {other.agent}")
    binding = sessions.HarnessBinding(
        agent, harness.name, directory, settings.hostname, harness.get_server_socket()
    )
    plan = planning.plan_connect(binding, bindings, _build_store_flags(settings, settings_file))
    binding.file_origins = plan.origins
    if not dry_run:
        with file_changes.apply_changes(plan.changes):
            await _register_agent(stores, binding, session)
        if autostart is not None:
            await stores.ledger.run_write(autostarts.set_options, agent, launch_options)
    steps = _list_manual_steps(settings, binding, bindings, plan)
    if autostart:
        steps.append(
            "After that, the daemon starts it whenever it has work. To see it, run"
            f" `tmux attach -t {launcher.get_session_name(binding)}`."
        )
    return _build_report(binding, plan, steps)


async def disconnect_agent(
    stores: Stores, agent: str, harness_name: str | None = None, *, dry_run: bool = False
) -> ConnectReport:
    """Remove the binding, the route, and the entries that no other agent uses. Mail stays."""
    agent = names.normalize_address(agent)
    bindings = await stores.ledger.run_read(sessions.list_bindings, stores.settings.hostname)
    harness = HARNESSES[parse_choice("harness", harness_name, HARNESSES)] if harness_name else None
    matches = [each for each in bindings if each.agent == agent]
    if not matches:
        matches = [each for each in bindings if each.agent.casefold() == agent.casefold()]
    if len(matches) != 1 or (harness and harness.name != matches[0].harness):
        raise NotFound(f"{agent} is not connected to {harness.title if harness else 'a harness'}")
    plan = planning.plan_disconnect(matches[0], bindings)
    if not dry_run:
        with file_changes.apply_changes(plan.changes):
            await _unregister_agent(stores, matches[0].agent)
        await stores.ledger.run_write(autostarts.set_options, matches[0].agent, None)
    return _build_report(matches[0], plan, [])


async def _register_agent(
    stores: Stores, binding: sessions.HarnessBinding, session: str | None
) -> None:
    triggers, metadata = Subscriptions(stores, binding.agent, trusted=True).check(
        {"adapter": "harness", "harness": binding.harness}, (), None
    )

    async def save_binding(tx: Transaction) -> None:
        previous = await sessions.get_binding(tx, binding.agent, lock=True)
        current = previous if previous and previous.host == binding.host else binding
        await sessions.save_binding(
            tx, replace(current, socket=binding.socket, file_origins=binding.file_origins)
        )
        if session:
            info = identity.SessionInfo(
                HARNESSES[binding.harness],
                session,
                None,
                binding.directory,
                assigned_name=binding.agent,
            )
            await identity.bind_session(tx, binding.host, info)

    async def add_route(tx: Transaction) -> None:
        now = stores.format_now()
        await agents.add_agents(tx, [binding.agent], now, None)
        await routes.upsert_subscriptions(tx, binding.agent, triggers, DAEMON_TARGET, metadata, now)

    await _write_both_stores(stores, binding.agent, save_binding, add_route)


async def _unregister_agent(stores: Stores, agent: str) -> None:
    async def remove_route(tx: Transaction) -> None:
        owned = await subscriptions.list_owned(tx, agent)
        await subscriptions.remove_subscriptions(
            tx,
            [
                each.id
                for each in owned
                if each.destination and each.destination.adapter == "harness"
            ],
        )

    await _write_both_stores(
        stores, agent, lambda tx: sessions.remove_binding(tx, agent), remove_route
    )


async def _write_both_stores(
    stores: Stores,
    agent: str,
    write_ledger: Callable[[Transaction], Awaitable[None]],
    write_graph: Callable[[Transaction], Awaitable[None]],
) -> None:
    """Run both transactions. If `write_graph` fails, restore the binding of `agent`."""
    previous = await stores.ledger.run_read(sessions.get_binding, agent)
    await stores.ledger.run_write(write_ledger)
    try:
        await stores.graph.run_write(write_graph)
    except BaseException:
        if previous:
            await stores.ledger.run_write(sessions.save_binding, previous)
        else:
            await stores.ledger.run_write(sessions.remove_binding, agent)
        raise


def _build_store_flags(settings: Settings, settings_file: str | None) -> list[str]:
    """Return the flags that locate the stores: a harness filters its children's environment."""
    path = loader.find_config_path(settings_file)
    flags = ["--state-dir", settings.state_dir]
    if path:
        flags += ["--config", str(path)]
    if not settings.is_clustered or loader.remove_passwords(settings.db) == settings.db:
        return ["--db", settings.db, *flags]
    if not path or tomllib.loads(path.read_text("utf-8-sig")).get("db") != settings.db:
        raise Refused(
            "the password in --db would be written to the project's files;"
            " set db in the settings file instead, or keep the password in ~/.pgpass"
        )
    return flags


def _list_manual_steps(
    settings: Settings,
    binding: sessions.HarnessBinding,
    bindings: list[sessions.HarnessBinding],
    plan: planning.Plan,
) -> list[str]:
    harness = HARNESSES[binding.harness]
    steps = list(harness.setup_steps)
    if file_names := [os.path.relpath(path, binding.directory) for path in plan.unignored_paths]:
        steps.append(
            f"Do not commit the wake-daemon entries in {' and '.join(file_names)}:"
            " they contain paths of this machine."
        )
    if other_agents := [
        other.agent
        for other in bindings
        if (other.harness, other.directory) == (binding.harness, binding.directory)
        and other.agent != binding.agent
    ]:
        steps.append(
            f"{binding.agent} shares this directory with {', '.join(other_agents)}, so"
            f" {harness.describe_naming(binding.agent)}. Identify each other agent the same way."
        )
    if not settings.is_clustered and not locks.get_daemon_pid(settings.state_dir):
        steps.append("Start the daemon: `wake-daemon run`.")
    return steps


def _build_report(
    binding: sessions.HarnessBinding, plan: planning.Plan, steps: list[str]
) -> ConnectReport:
    files = [FileChange(str(each.path), each.kind, each.summary) for each in plan.changes]
    return ConnectReport(binding.agent, binding.harness, binding.directory, files, steps)
