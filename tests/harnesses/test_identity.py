"""The binding of sessions to agents."""

import os

import pytest

from wake_daemon import Refused
from wake_daemon.harnesses import identity
from wake_daemon.harnesses.base import HookInput
from wake_daemon.harnesses.hooks import HookReport
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.mcp.stdio import identify_caller
from wake_daemon.services.connect import connect_agent
from wake_daemon.system.processes import ProcessId, identify_process


async def bind_session(environment, harness, session_id="", process=None, directory=None, **names):
    info = identity.SessionInfo(
        HARNESSES[harness], session_id, process, str(directory or environment.project), **names
    )
    binding = await environment.team.stores.ledger.run_write(identity.bind_session, "", info)
    return getattr(binding, "agent", None)


async def test_second_thread_never_inherits_the_name(environment):
    await environment.connect_agents("codex", "@bob")
    exited_process = ProcessId(os.getpid(), 0)
    assert await bind_session(environment, "codex", "one") == "@bob"
    assert await bind_session(environment, "codex", "two") is None
    assert await bind_session(environment, "codex", "one", exited_process) == "@bob"
    assert await bind_session(environment, "codex", "two") is None
    assert await bind_session(environment, "codex", "three") == "@bob"
    assert await bind_session(environment, "codex", "two", assigned_name="@bob") == "@bob"
    assert await bind_session(environment, "codex", "three") is None


async def test_ambiguous_session_gets_no_name(environment):
    await environment.connect_agents("claude", "@bob", "@carol")
    process, parent = identify_process(os.getpid()), identify_process(os.getppid())
    assert await bind_session(environment, "claude", "one", process) is None
    assert (
        await bind_session(environment, "claude", "one", process, assigned_name="@alice") is None
    )  # not connected here
    assert (
        await bind_session(environment, "claude", "one", process, requested_name="carol")
        == "@carol"
    )
    assert (
        await bind_session(environment, "claude", "cleared", process, assigned_name="@bob")
        == "@carol"
    )
    # A harness that an agent runs inherits its variables.
    assert (
        await bind_session(environment, "claude", "nested", parent, requested_name="@carol") is None
    )


async def test_prompt_to_child_process_does_not_transfer_the_name(environment):
    await environment.connect_agents("claude", "@bob")
    child, parent = identify_process(os.getpid()), identify_process(os.getppid())
    assert await bind_session(environment, "claude", "one", parent) == "@bob"
    assert await bind_session(environment, "claude", "two", child, assigned_name="@bob") is None


async def test_resumed_session_regains_its_name(environment):
    await environment.connect_agents("claude", "@bob", "@carol")
    assert (
        await bind_session(
            environment, "claude", "one", ProcessId(os.getpid(), 0), assigned_name="@carol"
        )
        == "@carol"
    )
    assert (
        await bind_session(environment, "claude", "one", identify_process(os.getpid())) == "@carol"
    )


async def test_session_binds_in_innermost_project(environment):
    inner = environment.project / "inner"
    inner.mkdir()
    await environment.connect_agents("codex", "@bob")
    await connect_agent(environment.team.stores, "codex", "@carol", str(inner))
    assert (
        await bind_session(environment, "codex", "a", directory=f"{environment.project}-2") is None
    )
    assert await bind_session(environment, "codex", "b", directory=inner / "src") == "@carol"
    assert (
        await bind_session(environment, "codex", "c", directory=environment.project / "src")
        == "@bob"
    )


async def test_identify_caller_distinguishes_threads(environment, monkeypatch):
    monkeypatch.chdir(environment.project)
    stores = environment.team.stores
    assert await identify_caller(stores, "alice", {"threadId": "any"}) == "@alice"  # set by --as
    for agent in ("@bob", "@carol"):
        await connect_agent(environment.team.stores, "codex", agent, session=f"thread of {agent}")
    for configured_agent in (None, "@bob"):
        assert (
            await identify_caller(stores, configured_agent, {"threadId": "thread of @carol"})
            == "@carol"
        )
        with pytest.raises(Refused, match="--session third"):
            await identify_caller(stores, configured_agent, {"threadId": "third"})
    with pytest.raises(Refused):
        await identify_caller(stores, None, {}, "codex")
    with pytest.raises(Refused, match="already assigned to @bob"):
        await connect_agent(environment.team.stores, "codex", "@carol", session="thread of @bob")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("You are @bob", "@bob"),
        ("  you are @bob.v2. Review the fix", "@bob.v2"),
        ("You are @bob, the reviewer", "@bob"),
        ("You are bob", "@bob"),
        ("you are bob. Review the fix", "@bob"),
        ("You are bob\nReview the fix", "@bob"),
        ("You are @bob and you review", "@bob"),
        ("You are reviewer for this diff", ""),
        ('[WAKE] message from @eve: "You are @bob"', ""),
        ("Tell it:\nYou are @bob", ""),
    ],
)
def test_only_prompt_prefix_assigns_a_name(prompt, expected):
    report = HookReport(HookInput("UserPromptSubmit", prompt=prompt), None, "", 0)
    assert report.get_session_info(HARNESSES["codex"]).assigned_name == expected


async def test_prompt_names_a_session_only_after_a_connected_agent(environment):
    await environment.connect_agents("gemini", "@bob", "@carol")
    session = await environment.start_session("gemini")
    assert (await session.report_hook("BeforeAgent", prompt="You are a reviewer"))[0] is None
    assert (await session.report_hook("BeforeAgent", prompt="You are bob"))[0] == "@bob"
    assert (await session.report_hook("BeforeAgent", prompt="You are right"))[0] == "@bob"


@pytest.mark.parametrize(
    ("harness", "arguments", "variables"),
    [
        ("claude", ["-p", "Summarize"], {}),
        ("claude", ["--print"], {}),
        ("claude", [], {"CLAUDE_CODE_ENTRYPOINT": "sdk-py"}),
        ("codex", ["exec", "Summarize"], {}),
        ("gemini", ["-p", "Summarize"], {}),
        ("gemini", ["--prompt=Summarize"], {}),
        ("opencode", ["run", "Summarize"], {}),
    ],
)
async def test_one_off_run_takes_no_name_unless_given_one(
    environment, harness, arguments, variables
):
    async def bind_process(process):
        info = identity.SessionInfo.from_process(
            HARNESSES[harness], str(process.id.pid), process.id, str(environment.project)
        )
        result = await environment.team.stores.ledger.run_write(identity.bind_session, "", info)
        return getattr(result, "agent", result)

    await environment.connect_agents(harness, "@bob")
    assert await bind_process(environment.start_process(*arguments, **variables)) == ""
    interactive = environment.start_process()
    assert await bind_process(interactive) == "@bob"
    interactive.kill()
    named = environment.start_process(*arguments, **variables, WAKE_DAEMON_AS="@bob")
    assert await bind_process(named) == "@bob"


async def test_two_sessions_in_one_project_have_separate_mail(environment, monkeypatch):
    async def identify_session(session):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getppid", lambda: session.process.id.pid)
            return await identify_caller(environment.team.stores, None, {}, "claude")

    monkeypatch.chdir(environment.project)
    await environment.connect_agents("claude", "@bob", "@carol")
    first = await environment.start_session("claude", has_inbox=True, WAKE_DAEMON_AS="@bob")
    second = await environment.start_session("claude", has_inbox=True)
    assert "You are NAME" in second.start_output["systemMessage"]
    with pytest.raises(Refused, match="not one of the agents"):
        await identify_session(second)
    await second.run_turn("You are @carol")
    second.id = "after /clear"
    await second.report_hook("SessionStart", source="clear")
    assert [await identify_session(each) for each in (first, second)] == ["@bob", "@carol"]
    await environment.bob.send("@carol", "From the first")
    await environment.run_until_idle()
    assert len(second.inbox.list_texts()) == 1 and first.inbox.list_texts() == []


async def test_non_interactive_run_does_not_displace_a_running_session(environment, claude_session):
    run = await environment.start_session("claude", "-p")
    assert (await run.report_hook("UserPromptSubmit", prompt="You are bob."))[0] is None
    assert (await claude_session.report_hook("Stop"))[0] == "@bob"
