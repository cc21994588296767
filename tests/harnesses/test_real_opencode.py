"""The real OpenCode."""

import json

import pytest

from tests.harnesses.real_helpers import (
    DAEMON_SETTINGS,
    PYTEST_MARKS,
    TIMEOUT_SECONDS,
    connect_agents,
    get_report_senders,
    get_status,
    reply_with_report,
    send_message,
    wait_for_wakes,
)
from tests.support import tmux, wait_until
from tests.support.harnesses import OpenCode, run_in_network_namespace
from tests.support.model import Call, Model

pytestmark = PYTEST_MARKS


@run_in_network_namespace
def test_instances_in_one_project_keep_separate_conversations(program, tmp_path, monkeypatch):
    with Model(reply_with_report) as model, OpenCode(model, tmp_path / "project") as alice:
        bob = OpenCode(model, alice.project)
        program("agent", "add", "@boss")
        connect_agents(program, alice, "@alice", "@bob")
        conversations = {}
        for name, opencode in (("@alice", alice), ("@bob", bob)):
            with monkeypatch.context() as patch:
                patch.setenv("WAKE_DAEMON_AS", name)
                opencode.start_server(password=f"secret of {name}")
            session = conversations[name] = opencode.send_request("/session", {})["id"]
            body = {"agent": "plan", "parts": [{"type": "text", "text": f"report {name}"}]}
            opencode.send_request(f"/session/{session}/message", body)
        assert [
            (key.split()[1], sender) for key, sender in sorted(get_report_senders(program).items())
        ] == [
            ("@alice", "@alice"),
            ("@bob", "@bob"),
        ]

        program.start_daemon(**DAEMON_SETTINGS)
        send_message(program, "@alice")  # the newest conversation is @bob's
        wait_for_wakes(program, wake_count=1)
        histories = {
            name: alice.send_request(f"/session/{s}/message") for name, s in conversations.items()
        }
        (wake,) = [each for each in histories["@alice"] if "[WAKE]" in json.dumps(each)]
        assert wake["info"]["agent"] == "plan"  # it may still not edit
        assert "[WAKE]" not in json.dumps(histories["@bob"])
        stored = b"".join(path.read_bytes() for path in (tmp_path / "state").iterdir())
        assert b"@alice" in stored and b"secret of" not in stored


@pytest.mark.parametrize(
    ("arguments", "expected_reason"),
    [(["--port", "0"], "handed over to OpenCode's server"), ([], "typed and submitted")],
    ids=["port", "tmux"],
)
@run_in_network_namespace
def test_new_instance_is_woken_and_displays_the_wake(program, tmp_path, arguments, expected_reason):
    with Model() as model, OpenCode(model, tmp_path / "p") as harness, tmux.TmuxServer() as server:
        connect_agents(program, harness, "@bob")
        pane = server.start(
            "bob", *harness.build_tui_command(*arguments), cwd=harness.project, size=(140, 40)
        )
        wait_until(lambda: "Ask anything" in server.capture_pane(pane), TIMEOUT_SECONDS)
        daemon = program.start_daemon(**DAEMON_SETTINGS)
        send_message(program, "@bob", "Look here")
        wait_for_wakes(program, wake_count=1)
        wait_until(
            lambda: model.requests and "Look here" in server.capture_pane(pane), TIMEOUT_SECONDS
        )
        assert len(model.requests) == 1 and expected_reason in daemon.log.read_text()


@run_in_network_namespace
def test_dialog_holds_wake_and_dropped_wake_raises_alert(program, tmp_path):
    def reply(request):
        calls_tool = request.prompt == "Run it" and not request.results
        return Call("bash", {"command": "true", "description": "-"}, None) if calls_tool else "ok"

    with Model(reply) as model, OpenCode(model, tmp_path / "project") as opencode:
        (opencode.project / "opencode.json").write_text('{"permission": {"bash": "ask"}}')
        connect_agents(program, opencode, "@bob")
        opencode.start_server()
        opencode.send_prompt(session := opencode.send_request("/session", {})["id"], "Run it")
        (dialog,) = wait_until(lambda: opencode.send_request("/permission"), TIMEOUT_SECONDS)
        daemon = program.start_daemon(**DAEMON_SETTINGS, unseen_alert=1)
        send_message(program, "@bob")
        wait_until(lambda: get_status(program, "@bob")["state"] == "blocked", TIMEOUT_SECONDS)
        opencode.send_request(f"/permission/{dialog['id']}/reply", {"reply": "once"})
        wait_for_wakes(program, wake_count=1)
        wait_until(
            lambda: len(model.requests) == 3 and not opencode.send_request("/session/status"),
            TIMEOUT_SECONDS,
        )

        # With a model that does not exist, it answers 204 and does nothing.
        body = {"model": {"providerID": "no", "modelID": "no"}, "noReply": True}
        opencode.send_request(
            f"/session/{session}/message", body | {"parts": [{"type": "text", "text": "-"}]}
        )
        send_message(program, "@bob")
        wait_until(lambda: "no turn was seen" in daemon.log.read_text(), 2 * TIMEOUT_SECONDS)
        assert len(model.requests) == 3 and get_status(program, "@bob")["unread"] == 1
