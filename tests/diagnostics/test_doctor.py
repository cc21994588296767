import json
import os
import signal
import socket

import pytest

from tests.support import only_sqlite
from wake_daemon.config.loader import load_settings
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.diagnostics import doctor
from wake_daemon.store.stores import Stores


async def list_failed_checks(stores):
    """Return one line for each finding whose level is not `ok`."""
    findings = [each async for each in doctor.run_checks(stores) if each.level != "ok"]
    assert all(each.fix for each in findings)
    return [f"{each.level}: {each.text} -> {each.fix}" for each in findings]


def has_line_with(lines, *substrings):
    return any(all(substring in line for substring in substrings) for line in lines)


async def test_each_finding_includes_fix(testbed, tmp_path):
    script = tmp_path / "wake.sh"
    script.touch(0o700)
    await testbed.team.subscribe("@alice", command=[str(script)])
    script.unlink()
    await testbed.team.subscriptions("@carol").add({}, target="mcp-notifications")
    await testbed.team.pause("@bob")
    await testbed.run_sql("INSERT INTO Nodes (id, data) VALUES ('WAKE_SUB:bad', '{}')")
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        await testbed.subscribe_webhook(
            "@bob", webhook=f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/secret"
        )
        findings = await list_failed_checks(testbed.team.stores)
    assert has_line_with(findings, "problem: no daemon is running", "wake-daemon run")
    assert has_line_with(findings, "problem: @alice by command", "wake.sh is missing", "restore it")
    assert has_line_with(
        findings, "problem: @bob by webhook", "Connection refused", "start the receiver"
    )
    assert has_line_with(findings, "@bob is paused", "wake-daemon resume @bob")
    assert has_line_with(
        findings, "@carol", "a plain MCP notification cannot start a turn", "connect"
    )
    assert has_line_with(findings, "problem: nothing can wake @carol")
    assert has_line_with(findings, "malformed subscription WAKE_SUB:bad", "unsubscribe")
    assert not has_line_with(findings, "secret")


@only_sqlite
async def test_valid_route_with_failing_attempts_is_reported(testbed):
    await testbed.team.subscribe("@bob", command="false")
    testbed.transport.response = Outcome(OutcomeKind.RETRY, "exit status 1")
    await testbed.alice.send("@bob", "Hello")
    await testbed.run_until_idle()
    assert has_line_with(
        await list_failed_checks(testbed.team.stores), "problem: @bob by command", "exit status 1"
    )


@only_sqlite
async def test_file_mode_low_disk_used_port_and_rewound_log_are_reported(testbed, db, monkeypatch):
    await testbed.subscribe_webhook("@bob", webhook=None, stdout=True)
    await testbed.run_until_idle()
    await testbed.run_sql("UPDATE GraphLog SET entity_id = 'other'")
    os.chmod(db, 0o644)
    monkeypatch.setattr(doctor, "MIN_FREE_BYTES", 1 << 60)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        testbed.team.stores.settings = load_settings(
            **testbed.flags, listen=f"127.0.0.1:{listener.getsockname()[1]}"
        )
        findings = await list_failed_checks(testbed.team.stores)
    assert has_line_with(findings, "other users can read", f"chmod 600 {db}")
    assert has_line_with(findings, "MB free")
    assert has_line_with(findings, "is in use", "another graph")
    assert has_line_with(findings, "its log was rewound")


@only_sqlite
async def test_corrupt_overflow_page_is_reported(testbed, db):
    await testbed.alice.send("@bob", "Hello", "needle" * 10_000)
    await testbed.team.stores.close()
    with open(db, "r+b") as file:
        file.seek((file.read().index(b"needle" * 600) // 4096 + 1) * 4096)
        file.write(b"\xff" * 4096)
    assert has_line_with(
        await list_failed_checks(testbed.team.stores), "problem", "is corrupt", "from a backup"
    )


def test_wake_flag_reports_delivery_outcome(program, receiver):
    program("agent", "add", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--filter", "priority=high")
    assert "no test wake was sent" in program.expect_refusal("doctor", "--wake", "@bob")
    program.start_daemon(gap=0)
    result = program.run_command("doctor", "--wake", "@bob", "--wait", 60)
    assert (
        result.returncode == 0
        and "@bob was woken" in result.stdout
        and "0 problems" in result.stdout
    )
    (post,) = receiver.posts
    assert b"this is a test" in post.body

    receiver.responses.append(410)
    result = program.run_command("doctor", "--wake", "@bob", "--wait", 60, "--json")
    assert (
        result.returncode == 1 and "HTTP 410" in json.loads(result.stdout)["findings"][-1]["text"]
    )


@pytest.mark.slow
async def test_stopped_daemon_process_is_reported(program):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--stdout")
    daemon = program.start_daemon()
    program("doctor")  # afterwards the daemon has read the log and holds no lock
    daemon.send_signal(signal.SIGSTOP)
    program("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
    stores = Stores(load_settings(db=program.db, state_dir=program.state_dir))
    assert has_line_with(
        await list_failed_checks(stores), "problem: it is running, but has not read", "restart"
    )
    await stores.close()
