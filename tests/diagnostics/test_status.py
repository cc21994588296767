import os
import pty
import signal
import subprocess

import pytest

from tests.support import only_postgres, only_sqlite, wait_until
from tests.support.bulk import add_routes
from tests.support.program import COMMAND
from tests.support.testbed import RETRY, DaemonFixture
from wake_daemon.cli.status import ENTER_SCREEN, LEAVE_SCREEN, format_status
from wake_daemon.diagnostics.trace import build_trace
from wake_daemon.neo import NEO_DAEMON_NOTICE_KEY
from wake_daemon.services.heartbeat import read_heartbeat
from wake_daemon.store.graph import subscriptions
from wake_daemon.store.ledger import alerts
from wake_daemon.system import locks


async def render_status(testbed, max_rows=40):
    return "\n".join(format_status(await testbed.team.status(), max_rows))


async def test_lag_counts_only_rows_that_match(testbed):
    await testbed.subscribe_webhook("@bob")
    await testbed.run_until_idle()
    await testbed.alice.send("@carol", "Nobody listens")
    await testbed.run_until_idle()
    status = await testbed.team.status()
    assert (
        status.cursor < status.head
        and status.behind == 0
        and "up to date" in await render_status(testbed)
    )
    await testbed.alice.send("@bob", "Hello")
    assert "log rows to read" in await render_status(testbed)


async def test_unserved_routes_show_reason(testbed):
    assert (await render_status(testbed)).count(
        "nothing can wake it"
    ) == 3  # fills the subscription cache
    await testbed.team.subscriptions("@bob").add({}, target="mcp-notifications")
    key = (await testbed.subscribe_webhook("@carol", triggers=["SENT_TO_ME"]))["SENT_TO_ME"]
    graph = testbed.team.stores.graph
    await graph.run_write(
        subscriptions.update_subscription,
        key,
        {},
        {"adapter": "unknown"},
        testbed.team.stores.format_now(),
    )
    alice, bob, carol = (await render_status(testbed)).splitlines()[-3:]
    assert "nothing can wake it" in alice
    assert "a plain MCP notification cannot start a turn" in bob
    assert 'unknown adapter "unknown"' in carol


@only_sqlite
async def test_status_is_unhealthy_while_neo_daemon_runs(testbed):
    await testbed.subscribe_webhook("@bob")
    stores = testbed.team.stores
    with locks.lock_state_directory(stores.settings.state_dir):
        assert (await testbed.team.status()).healthy
        notice = *NEO_DAEMON_NOTICE_KEY, "Neo's daemon runs; stop it", testbed.clock.get_time()
        await stores.ledger.run_write(alerts.add_notice, *notice)
        assert not (await testbed.team.status()).healthy
        assert "Neo's daemon runs" in (await build_trace(stores, "@bob")).answer


@only_postgres
async def test_cluster_status_lists_hosts_and_route_of_offline_host(db, tmp_path):
    async with DaemonFixture(db, tmp_path, host="offline") as testbed:
        await testbed.team.add_agents("@bob")
        await testbed.team.subscribe("@bob", stdout=True)
        await testbed.restart_daemon(host="online")
        await testbed.run_until_idle()
        await testbed.daemon.renew_lease()
        text = await render_status(testbed)
    assert f"running on online (pid {os.getpid()})" in text
    assert "stdout on offline" in text and "no daemon is running on offline" in text


@pytest.mark.slow
def test_status_ignores_daemon_of_another_database(program, postgres_server):
    served_url, unserved_url = (postgres_server.create_database() for _ in range(2))
    program("agent", "add", "@bob", db=unserved_url)
    daemon = program.start_daemon("--listen", "off", db=served_url)
    wait_until(lambda: read_heartbeat(program.state_dir, daemon.pid))
    result = program.run_command("status", "--check", db=unserved_url)
    assert result.returncode == 1 and "not running" in result.stdout
    alias_url = served_url.replace("127.0.0.1", "localhost")
    assert program("status", "--check", db=alias_url)["pid"] == daemon.pid


@only_sqlite
async def test_truncated_table_keeps_failing_routes(testbed):
    names = await add_routes(testbed.team, 100)
    testbed.transport.response = RETRY
    await testbed.alice.send(names[-1], "Hello")
    await testbed.run_until_idle()
    *_, failing, footer = lines = (await render_status(testbed, 10)).splitlines()
    assert names[-1] in failing and "connection refused" in failing
    assert "and 93 more" in footer and len(lines) == 16


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_watch_refreshes_and_restores_terminal(program, signal_number):
    master_fd, slave_fd = pty.openpty()
    os.set_blocking(master_fd, False)
    command, output = [COMMAND, "status", "--watch"], bytearray()
    process = subprocess.Popen(
        command, env=program.build_environment(), stdout=slave_fd, stderr=slave_fd
    )
    program.processes.append(process)

    def has_output(text):
        with open(master_fd, "rb", 0, closefd=False) as terminal:
            output.extend(terminal.read() or b"")
        return text.encode() in output

    wait_until(lambda: has_output("No agents yet"))
    program("agent", "add", "@newcomer")
    wait_until(lambda: has_output("@newcomer"))
    process.send_signal(signal_number)
    process.wait()
    wait_until(lambda: has_output(LEAVE_SCREEN))
    assert output.startswith(ENTER_SCREEN.encode()) and b"Traceback" not in output
    os.close(master_fd)
    os.close(slave_fd)


def test_health_recovers_after_dead_wakes_are_retried_and_dismissed(program, receiver):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    receiver.responses += [400, 400]
    program.start_daemon()
    for count in (1, 2):
        program("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
        wait_until(lambda count=count: len(receiver.posts) == count)
    first, second = (post.json["eventId"] for post in receiver.posts)
    wait_until(lambda: second in program.run_command("dead", "list").stdout)
    result = program.run_command("status", "--check")
    assert result.returncode == 1 and "2 dead" in result.stdout
    assert "no such dead wake: 'typo'" in program.expect_refusal("dead", "retry", first, "typo")
    assert "--all" in program.expect_refusal("dead", "dismiss")

    assert program("dead", "retry", first) == {"retried": [first]}
    wait_until(lambda: len(receiver.posts) == 3)
    assert receiver.posts[2].body == receiver.posts[0].body
    assert program("dead", "dismiss", "--all") == {"dismissed": [second]}
    assert program.run_command("status", "--check").returncode == 0
    assert len(receiver.posts) == 3
