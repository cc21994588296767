"""Stores that the released program wrote, opened by the current one."""

import shutil
from types import SimpleNamespace

import pytest

import wake_daemon
from tests.support import only_postgres, only_sqlite, wait_until
from tests.support.receiver import Receiver
from tests.support.released import ReleasedProgram, extract_released_source
from tests.support.sqlite import open_sqlite

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released-source")
    extract_released_source(directory)
    return directory


@pytest.fixture
def released(db, program, released_source, tmp_path):
    (tmp_path / "released").mkdir()
    with ReleasedProgram(tmp_path / "released", released_source) as released:
        released.db = program.db = db
        released.state_dir = program.state_dir
        released("agent", "add", "@alice", "@bob", "@carol", "@dave")
        yield released


@pytest.fixture
def retrying_wake(released, receiver):
    """The released daemon is running, and has attempted one wake of @bob without success."""
    receiver.responses[:] = [503] * 1000
    released("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)
    daemon, message_id = released.start_daemon(), send_message(released, "@bob")
    wait_until(lambda: receiver.posts)
    return SimpleNamespace(
        daemon=daemon, message_id=message_id, event_id=receiver.posts[0].json["eventId"]
    )


def send_message(program, recipient):
    return program("send", "--as", "@alice", "--to", recipient, "--subject", "hi")["messageId"]


def stop_daemon(daemon):
    daemon.terminate()
    assert daemon.wait() == 0


def assert_wake_is_delivered(program, receiver, wake):
    receiver.responses.clear()
    program.start_daemon(gap=0)
    program("resume", "@bob")  # ends the backoff
    wait_until(lambda: program("status")["delivered"])
    posts = [post for post in receiver.posts if wake.message_id.encode() in post.body]
    assert {post.json["eventId"] for post in posts} == {wake.event_id}
    assert program("status")["dropped"] == 0


def get_format(path, store_name):
    with open_sqlite(path) as connection:
        query = "SELECT version FROM SchemaVersion WHERE id = ?"
        return connection.execute(query, [store_name]).fetchone()[0]


def test_upgrade_keeps_sent_retrying_dead_paused_and_pending_wakes(
    released, program, receiver, retrying_wake
):
    with Receiver() as other_receiver:
        for agent in ("@alice", "@carol", "@dave"):
            released("subscribe", agent, "--webhook", other_receiver.url, "--window", 0)
        other_receiver.responses[:] = [204, 400]
        released("pause", "@dave")
        sent = send_message(released, "@carol")
        wait_until(lambda: other_receiver.posts)
        dead, paused = send_message(released, "@carol"), send_message(released, "@dave")
        wait_until(lambda: (status := released("status"))["dead"] and status["waiting"] == 2)
        stop_daemon(retrying_wake.daemon)
        pending = released("send", "--as", "@bob", "--to", "@alice", "--subject", "hi")["messageId"]

        status = program("status")
        assert (status["waiting"], status["dead"], status["delivered"]) == (2, 1, 1)
        assert "upgrade wake-daemon" in released.expect_refusal("status")
        assert_wake_is_delivered(program, receiver, retrying_wake)
        wait_until(lambda: program("status")["delivered"] == 3)
        assert other_receiver.source_ids == [sent, dead, pending]
        assert [alert["kind"] for alert in program("status")["alerts"]] == ["dead"]
        program("dead", "retry", "--all")
        wait_until(lambda: len(other_receiver.posts) == 4)
        assert other_receiver.posts[3].json["eventId"] == other_receiver.posts[1].json["eventId"]
        program("resume", "@dave")
        wait_until(lambda: paused in other_receiver.source_ids)
        assert other_receiver.source_ids == [sent, dead, pending, dead, paused]


def list_reasons(program, message_ids):
    """Return the reason sentences in `status`, `dead list` and `why` for each of `message_ids`."""
    routes = [route for agent in program("status")["agents"] for route in agent["routes"]]
    steps = [
        step
        for message_id in message_ids
        for entry in program("why", message_id)["chapters"]
        for step in entry["steps"]
    ]
    return {
        "status": [(route.get("hold"), route.get("reason")) for route in routes],
        "dead list": program("dead", "list"),
        "why": [step for step in steps if step.get("at") or step["kind"] == "dropped"],
    }


def test_upgrade_keeps_stored_reasons(released, program, receiver, retrying_wake):
    with Receiver() as other_receiver:
        for agent in ("@carol", "@dave"):
            released("subscribe", agent, "--webhook", other_receiver.url, "--window", 0)
        other_receiver.responses[:] = [204, 400]
        released("pause", "@dave")
        sent = send_message(released, "@carol")
        wait_until(lambda: other_receiver.posts)
        released("pause", "@carol")
        dropped = send_message(released, "@carol")
        wait_until(lambda: released("status")["waiting"] == 2)
        released("read", dropped, "--as", "@carol")
        released("resume", "@carol")
        dead, paused = send_message(released, "@carol"), send_message(released, "@dave")
        wait_until(lambda: (status := released("status"))["dead"] and status["waiting"] == 2)
        stop_daemon(retrying_wake.daemon)
    message_ids = [sent, dropped, dead, paused, retrying_wake.message_id]
    expected = list_reasons(released, message_ids)
    for reason in ("already read", "paused by the operator", "HTTP 400", "HTTP 503"):
        assert reason in str(expected["why"])
    assert list_reasons(program, message_ids) == expected
    assert program("status")["turnsSaved"] == 1  # the mail that was read


async def test_task_calls_on_format_1_graph_work_or_name_older_daemon(released, db):
    released.start_daemon()
    direct_id, role_id = (
        released("send", "--as", "@alice", "--to", to, "--subject", "hi", "--task")["messageId"]
        for to in ("@bob", "role:reviewer")
    )
    async with wake_daemon.connect(db=db, state_dir=released.state_dir) as team:
        alice, bob = team.mailbox("@alice"), team.mailbox("@bob")
        assert (await bob.get(direct_id)).subject == "hi"
        assert (await bob.move(direct_id, "Working")).success
        for call in (
            lambda: bob.move(direct_id, "Completed", note="Done"),
            lambda: alice.move(role_id, "Canceled"),
            lambda: alice.assign_task(direct_id, "@carol"),
            lambda: alice.retract(direct_id),
            lambda: team.get_task(direct_id),
        ):
            with pytest.raises(wake_daemon.Unavailable, match="older release"):
                await call()
        stop_daemon(released.processes[-1])
        assert (await bob.move(direct_id, "Completed", note="Done")).success
        assert (await team.get_task(direct_id)).moves[-1].note == "Done"


def test_running_released_daemon_blocks_upgrade_and_keeps_delivering(
    released, program, receiver, retrying_wake
):
    assert "older release" in program.expect_refusal("pause")
    message_id = send_message(program, "@bob")
    receiver.responses.clear()
    released("resume", "@bob")
    wait_until(lambda: message_id in receiver.source_ids)
    stop_daemon(retrying_wake.daemon)
    assert program("status")["delivered"] == 2


@only_sqlite
def test_format_1_stores_reject_wrong_paths(released, program, receiver, retrying_wake, tmp_path):
    assert "older release" in program.expect_refusal("run")
    assert "does not hold the ledger" in program.expect_refusal("run", "--state-dir", "staet")
    stop_daemon(retrying_wake.daemon)
    assert "does not exist" in program.expect_refusal("run", "--db", "grpah.sqlite")
    assert not (tmp_path / "grpah.sqlite").exists() and not (tmp_path / "staet").exists()
    released("agent", "add", "@alice", "@bob", db=tmp_path / "other.sqlite")
    assert "is another graph" in program.expect_refusal("run", "--db", "other.sqlite")
    assert released("status")["waiting"] == 1  # still format 1
    assert_wake_is_delivered(program, receiver, retrying_wake)


@only_sqlite
def test_failed_migration_leaves_both_stores_in_format_1(released, program, retrying_wake):
    stop_daemon(retrying_wake.daemon)
    ledger_path = f"{program.state_dir}/ledger.sqlite"
    with open_sqlite(ledger_path) as ledger:
        ledger.execute(
            """CREATE TRIGGER fail_migration BEFORE UPDATE ON SchemaVersion
            BEGIN SELECT RAISE(ABORT, 'injected failure'); END"""
        )
        schema_before = ledger.execute("SELECT sql FROM sqlite_master").fetchall()
        assert "injected failure" in program.run_command("status").stderr
        assert ledger.execute("SELECT sql FROM sqlite_master").fetchall() == schema_before
        assert get_format(program.db, "wake-daemon") == get_format(ledger_path, "wake-ledger") == 1
        ledger.execute("DROP TRIGGER fail_migration")
    assert program("status")["waiting"] == 1


@only_sqlite
@pytest.mark.parametrize("restore_method", ["both", "graph", "ledger", "file copy"])
def test_format_1_backup_restores_after_upgrade(
    released, program, receiver, retrying_wake, tmp_path, restore_method
):
    released("backup", tmp_path / "saved")
    stop_daemon(retrying_wake.daemon)
    program("status")
    if restore_method == "both":
        shutil.rmtree(program.state_dir)
    if restore_method == "file copy":
        program.db = shutil.copy(tmp_path / "saved/graph.sqlite", tmp_path / "copy.sqlite")
    else:
        options = ["--ledger-only"] if restore_method == "ledger" else []
        restored_paths = program("restore", "saved", *options)["restored"]
        assert len(restored_paths) == (2 if restore_method == "both" else 1)
    assert_wake_is_delivered(program, receiver, retrying_wake)


@only_postgres
async def test_upgrade_reindexes_message_that_format_1_hid(released, db):
    command = "send", "--as", "@alice", "--to", "@bob", "--subject", "odd", "--body", "-"
    assert released.run_command(*command, stdin="a\0b \\ud8").returncode == 0
    assert released("inbox", "--as", "@bob")["messages"] == []
    async with wake_daemon.connect(db=db) as team:
        assert [mail.subject for mail in await team.mailbox("@bob").inbox()] == ["odd"]


@only_sqlite
def test_upgrade_ends_claimed_digest_without_events(released, program, receiver, retrying_wake):
    stop_daemon(retrying_wake.daemon)
    # The state that a kill leaves between dropping the last stale event and ending the digest.
    with open_sqlite(f"{released.state_dir}/ledger.sqlite") as ledger:
        ledger.execute(
            """UPDATE events SET dropped = 'already read'; UPDATE digests SET size = 0;
            UPDATE routes SET claim = 'killed:1', due_at = NULL"""
        )
    receiver.responses.clear()
    program.start_daemon(gap=0)
    message_id = send_message(program, "@bob")
    wait_until(lambda: message_id in receiver.source_ids)


def test_timer_upgrades_graph_once_released_daemon_has_stopped(program, retrying_wake):
    arguments = "send", "--as", "@alice", "--to", "@bob", "--subject", "hi"
    for option in (("--delay", "1h"), ("--idempotency-key", "key")):
        assert "stop that daemon" in program.expect_refusal(*arguments, *option)
    stop_daemon(retrying_wake.daemon)
    timer = program(*arguments, "--delay", "1h")
    assert program("schedule", "list") == {"schedules": [timer]}
