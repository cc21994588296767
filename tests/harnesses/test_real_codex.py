"""The real Codex."""

import json
import re
import threading
import time

from tests.harnesses.real_helpers import (
    DAEMON_SETTINGS,
    PYTEST_MARKS,
    TIMEOUT_SECONDS,
    connect_agents,
    get_report_senders,
    get_status,
    reply_with_report,
    send_message,
    start_thread,
    wait_for_wakes,
)
from tests.support import tmux, wait_until
from tests.support.harnesses import BIN_DIRECTORY, Codex, run_in_network_namespace
from tests.support.model import Model

pytestmark = PYTEST_MARKS


def run_turn(codex, model, thread, text):
    turn_count = len(model.list_turn_prompts("codex"))
    codex.send_prompt(thread, text)
    wait_until(
        lambda: (
            len(model.list_turn_prompts("codex")) > turn_count
            and codex.get_thread_status(thread) == "idle"
        ),
        TIMEOUT_SECONDS,
    )


@run_in_network_namespace
def test_threads_in_one_directory_keep_separate_identities(program, tmp_path):
    with Model(reply_with_report) as model, Codex(model, tmp_path / "project") as codex:
        program("agent", "add", "@boss")
        connect_agents(program, codex, "@alice", "@bob")
        codex.start_server()
        codex.trust_hooks()
        first, second, third = (start_thread(codex) for _ in range(3))
        run_turn(codex, model, first, "You are @bob. report")
        run_turn(codex, model, second, "report, nameless")
        assert f"--session {second}" in model.requests[-1].results[0]
        program(
            "connect", "codex", "--as", "@alice", "--session", second, "--folder", codex.project
        )
        run_turn(codex, model, second, "report, named")
        run_turn(codex, model, third, "report, third")
        assert get_report_senders(program) == {
            "You are @bob. report": "@bob",
            "report, named": "@alice",
        }

        program.start_daemon(**DAEMON_SETTINGS)
        send_message(program, "@alice")
        send_message(program, "@bob")
        wait_for_wakes(program, wake_count=2)
        for thread, agents in ((first, ["@bob"]), (second, ["@alice"]), (third, [])):
            history = json.dumps(codex.send_request("thread/turns/list", threadId=thread))
            assert re.findall(r"1 event for (@\w+)", history) == agents


@run_in_network_namespace
def test_thread_without_trusted_hooks_is_adopted_and_reports_state(program, tmp_path):
    release = threading.Event()

    def reply(request):
        return "ok" if request.prompt != "Work" or release.wait(TIMEOUT_SECONDS) else "gave up"

    with Model(reply) as model, Codex(model, tmp_path / "project") as codex:
        connect_agents(program, codex, "@alice")
        program.start_daemon(**DAEMON_SETTINGS)
        send_message(program, "@alice", "First")
        wait_until(lambda: get_status(program, "@alice")["state"] == "gone")
        codex.start_server()
        thread = codex.send_request("thread/start", cwd=str(codex.project))["thread"]["id"]
        wait_for_wakes(program, wake_count=1)  # although the thread has had no turn
        assert "add_message" in json.dumps(model.requests[0].body["tools"])

        turn = codex.send_prompt(thread, "Work")["turn"]["id"]
        wait_until(lambda: "Work" in model.list_turn_prompts("codex"), TIMEOUT_SECONDS)
        send_message(program, "@alice", "Second")
        send_message(program, "@alice", "Third")
        wait_until(lambda: get_status(program, "@alice")["evidence"] == "reported by Codex")
        assert codex.send_request("thread/queue/list", threadId=thread)["data"] == []
        codex.send_request("turn/interrupt", threadId=thread, turnId=turn)  # which pauses the queue
        wait_for_wakes(program, wake_count=2)
        release.set()
        first, _, second = model.list_turn_prompts("codex")
        assert "First" in first and "Second" in second and "Third" in second


def trust_hooks(codex):
    codex.start_server()
    codex.trust_hooks()
    codex.stop()
    codex.socket.unlink(missing_ok=True)


def type_prompt(server, pane, text):
    wait_until(lambda: "Ask Codex" in server.capture_pane(pane), TIMEOUT_SECONDS)
    server.send_keys(pane, text)
    wait_until(lambda: text in server.capture_pane(pane), TIMEOUT_SECONDS)
    time.sleep(1)  # sooner, Codex takes the Enter for part of a paste
    server.send_keys(pane, "", "Enter")


@run_in_network_namespace
def test_tuis_on_shared_server_have_separate_names(program, tmp_path):
    with Model() as model, Codex(model, tmp_path / "p") as codex, tmux.TmuxServer() as server:
        connect_agents(program, codex, "@alice", "@bob")
        trust_hooks(codex)
        codex.config.write_text(codex.config.read_text().replace("daemon_auto_start = false", ""))
        panes = {}
        for agent in ("alice", "bob"):
            command = [
                "env",
                "WAKE_DAEMON_AS=@bob",
                BIN_DIRECTORY / "codex",
            ]  # the server keeps the first's
            panes[agent] = server.start(agent, *command, cwd=codex.project, size=(140, 40))
            type_prompt(server, panes[agent], f"You are @{agent}")
            wait_until(
                lambda name=f"@{agent}": get_status(program, name)["evidence"] == "its Stop hook",
                TIMEOUT_SECONDS,
            )
        server.send_keys(panes["alice"], "half a sent")
        daemon = program.start_daemon(**DAEMON_SETTINGS)
        send_message(program, "@alice", "Look here")
        wait_for_wakes(program, wake_count=1)
        wait_until(lambda: "Look here" in server.capture_pane(panes["alice"]), TIMEOUT_SECONDS)
        assert "› half a sent" in server.capture_pane(panes["alice"])
        assert "WAKE" not in server.capture_pane(panes["bob"]) and len(model.requests) == 3
        assert "handed over to Codex's queue" in daemon.log.read_text()
