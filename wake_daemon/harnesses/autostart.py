"""Starts a stopped agent from its wake's attempt, so pauses and budgets hold starts too."""

import re

import structlog

from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import Refused
from wake_daemon.harnesses import registry
from wake_daemon.harnesses.launcher import Launcher, get_session_name
from wake_daemon.store.ledger import autostarts, delivery_state, sessions
from wake_daemon.store.stores import Stores

MAX_START_COUNT = 3  # without a completed turn in between
START_TIMEOUT_SECONDS = 45.0
RESTART_DELAY_SECONDS = 5.0


async def start_agent(stores: Stores, launcher: Launcher, agent: str) -> str | None:
    """Take the next step towards starting `agent`, which has no session.

    Return why its wake waits, or None if autostart is off.
    """
    autostart = await stores.ledger.run_short_read(autostarts.find_autostart, agent)
    if not autostart:
        return None
    bindings = await stores.ledger.run_short_read(sessions.list_bindings, stores.settings.hostname)
    if not (binding := next((each for each in bindings if each.agent == agent), None)):
        return None
    try:
        problem = await _advance_start(stores, launcher, binding, bindings, autostart)
    except Refused as error:
        problem = f"{agent} cannot be started: {error}"
    if problem != autostart.problem:
        await stores.ledger.run_write(autostarts.set_problem, agent, problem)
    title = registry.HARNESSES[binding.harness].title
    return problem or f"{title} is starting; {_format_attach_command(binding)} shows it"


def _format_attach_command(binding: sessions.HarnessBinding) -> str:
    return f"`tmux attach -t {get_session_name(binding)}`"


async def _advance_start(
    stores: Stores,
    launcher: Launcher,
    binding: sessions.HarnessBinding,
    bindings: list[sessions.HarnessBinding],
    autostart: autostarts.Autostart,
) -> str:
    """Return why the operator must act, or ""."""
    agent, title = binding.agent, registry.HARNESSES[binding.harness].title
    if await launcher.is_launched(binding):
        # The window also stays open for a moment after a session that ran for hours has ended.
        record = (await stores.ledger.run_short_read(delivery_state.load_agents, [agent]))[agent]
        waited_seconds = abs(
            stores.clock.get_time() - max(autostart.started_at, record.state_since)
        )
        if record.state is not AgentState.GONE or waited_seconds <= START_TIMEOUT_SECONDS:
            return ""
        return (
            f"{title} was started for {agent} but is not ready, perhaps because of a login or"
            f" trust dialog; run {_format_attach_command(binding)} and answer it"
        )
    if abs(stores.clock.get_time() - autostart.started_at) < RESTART_DELAY_SECONDS:
        return autostart.problem
    if autostart.start_count >= MAX_START_COUNT:
        return (
            f"{agent} is not started again, because {autostart.start_count} starts of {title} in a"
            f" row completed no turn; run `{binding.harness}` in {binding.directory} to see why,"
            f" and then `wake-daemon resume {agent}`"
        )
    if await launcher.has_unnamed_instance(binding, bindings):
        return (
            f"{agent} is not started, because {title} already runs in {binding.directory} without"
            f" being {agent}; answer its dialog, give it a first prompt, or quit it"
        )
    await _launch_once(stores, launcher, binding, autostart)
    return ""


async def _launch_once(
    stores: Stores,
    launcher: Launcher,
    binding: sessions.HarnessBinding,
    autostart: autostarts.Autostart,
) -> None:
    """The start is counted first, so a crash cannot hide one."""
    conversation_id = (binding.session and binding.session.id) or autostart.conversation_id
    # The last start opens a new conversation, since a harness exits if it cannot find the old one.
    is_last_start = autostart.start_count == MAX_START_COUNT - 1
    if is_last_start or not re.fullmatch(r"\w[\w.:-]*", conversation_id):
        conversation_id = ""
    now = stores.clock.get_time()
    if await stores.ledger.run_write(autostarts.record_start, autostart, conversation_id, now):
        await launcher.launch_harness(binding, autostart.options, conversation_id)
        structlog.get_logger().info(
            "started an agent", agent=binding.agent, tmux_session=get_session_name(binding)
        )
