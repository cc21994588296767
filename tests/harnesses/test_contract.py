"""The contract that every entry of `HARNESSES` meets. A new harness needs no change here."""

import os
import re
from contextlib import AsyncExitStack

import pytest

from wake_daemon import Refused
from wake_daemon.core.agent_state import SIGNAL_STATES, SIGNAL_TURN_RESULTS, AgentSignal
from wake_daemon.core.delivery import AgentState, Destination, Handover
from wake_daemon.harnesses import base, hooks, identity
from wake_daemon.harnesses.config_files.diagnosis import find_config_problem
from wake_daemon.harnesses.registry import HARNESSES, SCREEN_PROFILES
from wake_daemon.services.connect import connect_agent, disconnect_agent
from wake_daemon.store.ledger import sessions
from wake_daemon.system import processes

HOOKED_HARNESSES = [name for name, harness in HARNESSES.items() if harness.hook_signals]
only_with_hooks = pytest.mark.parametrize("harness", HOOKED_HARNESSES, indirect=True)


@pytest.fixture(params=HARNESSES)
def harness(request):
    return HARNESSES[request.param]


@pytest.fixture
async def binding(environment, harness):
    await environment.connect_agents(harness.name, "@bob")
    return await environment.team.stores.ledger.run_read(sessions.get_binding, "@bob")


def test_harness_sets_required_attributes(harness):
    assert HARNESSES[harness.name] is harness and re.fullmatch(r"[a-z][a-z0-9-]*", harness.name)
    assert [each.title for each in HARNESSES.values()].count(harness.title) == 1
    assert harness.setup_steps and harness.no_method_advice
    assert SCREEN_PROFILES[harness.name] is harness.screen_profile
    assert {AgentState.BUSY, AgentState.BLOCKED} <= {
        rule.state for rule in harness.screen_profile.rules
    }


def test_config_files_declare_one_server_and_every_hook(harness):
    assert len([config for config in harness.config_files if config.server_table]) == 1
    events = {handler.event for config in harness.config_files for handler in config.hooks}
    assert events == set(harness.hook_signals)


def test_naming_advice_contains_the_agent(harness):
    for advice in (harness.describe_naming("@bob"), harness.describe_renaming("@bob", "session")):
        assert "bob" in advice
        assert "You are @" not in advice  # typing @ opens a file picker


def test_unreported_end_signal_leaves_the_agent_idle(harness):
    assert harness.unreported_end_signal in SIGNAL_TURN_RESULTS
    assert SIGNAL_STATES[harness.unreported_end_signal] is AgentState.IDLE


async def test_non_interactive_arguments_identify_a_one_off_run(environment, harness):
    assert harness.non_interactive_arguments and not harness.is_non_interactive(None)
    for argument in harness.non_interactive_arguments:
        assert harness.is_non_interactive(environment.start_process(argument).id)
        assert not harness.is_non_interactive(
            environment.start_process(f"a prompt with {argument}").id
        )


async def test_state_is_unknown_unless_the_harness_publishes_it(environment, harness):
    for process in (None, environment.start_process().id):
        assert harness.read_state(sessions.Session(process=process)) is AgentState.UNKNOWN


async def test_running_session_is_not_superseded(environment, harness, binding):
    binding.session = sessions.Session("one", environment.start_process().id)
    assert not harness.is_superseded(binding)


def test_only_hook_files_are_in_the_main_checkout(harness):
    for config in harness.config_files:
        assert not config.is_in_main_checkout or (config.hooks and not config.server_table)


def test_unknown_hook_event_has_no_effect(harness):
    hook = base.HookInput("AddedInALaterVersion")
    assert harness.get_signal(hook) is None and not harness.continues_turn(hook, None)


async def test_connect_is_idempotent_and_disconnect_reverts_it(environment, harness, binding):
    stores, project = environment.team.stores, environment.project
    assert find_config_problem(binding) is None
    assert not (await connect_agent(stores, harness.name, "@bob", str(project))).files
    await disconnect_agent(stores, "@bob", harness.name)
    assert not list(project.iterdir())
    assert f"connect {harness.name} --as @bob" in find_config_problem(binding)


async def test_session_option_requires_a_session_id_key(environment, harness):
    arguments = (environment.team.stores, harness.name, "@bob", str(environment.project))
    if harness.session_id_key:
        await connect_agent(*arguments, session="one")
        binding = await environment.team.stores.ledger.run_read(sessions.get_binding, "@bob")
        assert binding.session.id == harness.get_session_id({harness.session_id_key: "one"})
    else:
        with pytest.raises(Refused, match="--session applies only to"):
            await connect_agent(*arguments, session="one")


async def test_wake_is_held_without_a_session(environment, harness, binding):
    async with AsyncExitStack() as stack:
        assert not await harness.open_server_method(stack, environment.team.stores.ledger, binding)
    await environment.alice.send("@bob", "Hello")
    await environment.run_until_idle()
    assert (await environment.get_status("@bob")).state == "gone"
    assert (await environment.team.status()).waiting == 1
    destination = Destination("harness", harness.name, {})
    problem = await environment.transport.check_route("@bob", destination)
    assert f"no {harness.title} session" in problem


async def test_second_session_does_not_get_the_name(environment, harness, binding):
    results = []
    for pid in (os.getpid(), os.getppid()):
        process = processes.identify_process(pid)
        info = identity.SessionInfo(harness, str(pid), process, binding.directory)
        ledger = environment.team.stores.ledger
        results.append(await ledger.run_write(identity.bind_session, binding.host, info))
    assert results[0].agent == "@bob"
    assert f"This {harness.title} session is not one of the agents" in results[1]


async def test_methods_are_distinct_and_unavailable_in_a_new_session(environment, harness):
    methods = [
        create(environment.team.stores, "@bob", sessions.Session())
        for create in harness.delivery_methods
    ]
    assert len({method.name for method in methods} - {"tmux"}) == len(methods)
    assert all(method.title and not method.is_available for method in methods)
    assert not any(method.is_starting for method in methods)
    for method in methods:
        assert await method.get_progress(Handover()) is base.HandoverProgress.ABSENT


@only_with_hooks
def test_hooks_cover_the_session_and_turn_boundaries(harness):
    assert set(harness.hook_signals.values()) >= {
        AgentSignal.SESSION_STARTED,
        AgentSignal.TURN_STARTED,
        AgentSignal.TURN_ENDED,
        AgentSignal.SESSION_ENDED,
    }
    for event, signal in harness.hook_signals.items():
        if harness.continues_turn(base.HookInput(event), None):
            assert signal is AgentSignal.TURN_ENDED


@only_with_hooks
async def test_each_hook_sets_the_agent_state(environment, harness, binding):
    process, ledger = processes.identify_process(os.getpid()), environment.team.stores.ledger
    for event, signal in harness.hook_signals.items():
        hook = base.HookInput(event, "one", binding.directory)
        report = hooks.HookReport(hook, process, "", environment.clock.get_time())
        agent, _ = await ledger.run_write(hooks.record_report, binding.host, harness, report)
        assert agent == "@bob"
        if signal:
            assert (await environment.get_status("@bob")).state == SIGNAL_STATES[signal]
