"""Against neo.mjs from npm: its services write, and its daemon is the one that we replace."""

import itertools
import json
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks import faults
from tests.support import wait_until
from tests.support.neo import Neo
from tests.support.sqlite import open_sqlite

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
AGENTS = ("@alice", "@bob", "@carol")
TRIGGERS = ("SENT_TO_ME", "TASK_STATE_CHANGED", "PERMISSION_GRANTED")
TASK = {"state": "Submitted"}


@pytest.fixture
def neo(program, monkeypatch):
    """Neo, on the stores of `program`."""
    with Neo(program.directory) as neo:
        program.db, program.state_dir = neo.db, str(neo.state_directory)
        for name, value in neo.variables.items():
            monkeypatch.setenv(name, value)
        yield neo


def subscribe_webhooks(neo, receiver):
    """Subscribe each agent to signed digests, which list every event. Return the ids."""
    neo.add_agents(*AGENTS)
    metadata = {"url": receiver.url, "coalesceWindow": 0}
    route = {"harnessTarget": "a2a-webhook", "harnessTargetMetadata": metadata}
    return [
        neo(agent, "WakeSubscription.subscribe", {"trigger": trigger, **route})["subscriptionId"]
        for agent in AGENTS
        for trigger in TRIGGERS
    ]


def count_events(receiver):
    def summarize_event(event):
        payload = event["payload"]
        keys = ("messageId", "taskId", "newState", "scope", "grantedBy", "pulseId")
        return event["agentIdentity"], *(payload[key] for key in keys if key in payload)

    return Counter(
        summarize_event(e) for post in receiver.posts for e in post.json["payload"]["events"]
    )


def wait_for_delivery(neo, program):
    neo.wait_until_consumed()
    wait_until(lambda: program("status")["waiting"] == 0, 60)


def test_neo_service_events_are_delivered_once(neo, program, receiver):
    subscriptions = subscribe_webhooks(neo, receiver)
    neo.subscribe_agent("@carol")  # Neo writes pulses only for those who have a daemon route
    neo.start_replacement()
    expected, optional = Counter(), Counter()
    for n in range(20):
        expected["@bob", neo.send_message("@alice", "@bob", "Direct")] += 1
        broadcast = neo.send_message("@bob", "AGENT:*", "To all")
        expected.update([("@alice", broadcast), ("@carol", broadcast)])
        task = neo.send_message("@alice", "@bob", "Work", task=TASK)
        wait_until(lambda key=("@bob", task): count_events(receiver)[key])  # or it may be stale
        neo.move_task("@bob", task, "Working", "InputRequired")
        neo.move_task("@alice", task, "Working")
        neo.move_task("@bob", task, "Completed")
        expected.update([("@bob", task), ("@bob", task, "Working")])
        expected.update(("@alice", task, to) for to in ("Working", "InputRequired", "Completed"))
        # Neo's sweep and our own race for this one.
        expired_task = neo.send_message(
            "@alice", "@carol", "Late", task=TASK | {"expiresAt": "2020-01-01T00:00Z"}
        )
        neo(None, "Mailbox.sweepExpiredTasks")
        # @carol gets these only if the daemon sends the first before the expiry.
        optional.update([("@carol", expired_task), ("@carol", expired_task, "Expired")])
        expected["@alice", expired_task, "Expired"] += 1
        neo("@alice", "Permission.grantPermission", {"to": "@bob", "scope": "CAN_REPLY_TO"})
        if n % 5 == 0:
            pulse = {"targetIdentity": "@carol", "pulseId": "same"}
            neo(None, "WakeSubscription.emitHeartbeatPulse", pulse)
            expected["@carol", "same"] += len(TRIGGERS)  # each webhook is a route of its own
    expected["@bob", "CAN_REPLY_TO", "@alice"] = 1
    wait_for_delivery(neo, program)
    expected += optional & count_events(receiver)
    assert count_events(receiver) == expected

    neo("@bob", "Mailbox.markRead", {"messageId": task})
    neo("@carol", "Mailbox.archiveMessage", {"messageId": broadcast})
    neo("@alice", "Mailbox.deleteMessage", {"messageId": expired_task})
    neo(None, "Graph.decayGlobalTopology", 0.98, 0.2, True)
    wait_for_delivery(neo, program)
    ignored = itertools.chain(*(["--consumer-watermark", f"{key}=999999"] for key in subscriptions))
    neo.compact_log("--safety-margin", "0", *ignored)
    assert neo.run_sql("SELECT count(*) FROM GraphLog") == [[0]]
    neo(None, "Graph.decayGlobalTopology", 0.98, 0.2, True)
    expected["@bob", neo.send_message("@alice", "@bob", "After it all")] += 1
    wait_for_delivery(neo, program)
    assert count_events(receiver) == expected
    assert neo.log_path.read_text().count("heartbeat") == 4
    assert program("status")["alerts"] == []


def test_neo_reads_rejected_and_assigned_tasks(neo, program):
    neo.add_agents(*AGENTS)
    rejected, task, broadcast = (
        neo.send_message("@alice", to, "Work", body="Body", task=TASK | {"branch": "fix"})
        for to in ("@bob", "@bob", "AGENT:*")
    )
    program("neo", "attach", "--neo", neo.checkout)
    for task_id in (task, broadcast):
        neo.move_task("@bob", task_id, "Working")
    program("task", "move", rejected, "Rejected", "--as", "@bob")
    program("task", "move", broadcast, "Canceled", "--as", "@alice")
    copy = program("task", "assign", task, "--as", "@alice", "--to", "@carol")["taskId"]
    listed = neo("@alice", "Mailbox.listMessages", {"box": "outbox"})["messages"]
    assert {mail["messageId"]: mail["task"]["state"] for mail in listed} == {
        rejected: "Rejected",
        task: "Canceled",
        broadcast: "Canceled",
        copy: "Submitted",
    }
    mail = neo("@carol", "Mailbox.getMessage", {"messageId": copy})
    assert (mail["from"], mail["body"], mail["task"]["branch"]) == ("@alice", "Body", "fix")
    neo.move_task("@carol", copy, "Working", "Completed")
    original, shown_copy = (program("task", "show", task_id) for task_id in (task, copy))
    assert [move["newState"] for move in original["moves"]] == ["Working", "Canceled"]
    assert (original["nextTaskId"], shown_copy["previousTaskIds"]) == (copy, [task])


def test_compaction_keeps_unread_rows(neo, program, receiver):
    neo.add_agents(*AGENTS)
    neo.subscribe_agent("@alice", "TASK_STATE_CHANGED", receiver.url)
    task = neo.send_message("@alice", "@bob", "Work", task=TASK)
    daemon = neo.start_replacement()
    neo.wait_until_consumed()
    daemon.kill()
    daemon.wait()
    neo.move_task("@bob", task, "Working")
    neo.compact_log("--safety-margin", "0")
    assert neo.run_sql("SELECT DISTINCT entity_id FROM GraphLog") == [[task]]
    neo.start_replacement()
    wait_for_delivery(neo, program)
    assert ["to Working" in post.json["digest"] for post in receiver.posts] == [True]


def test_fault_trials_fail_only_with_neo_daemon():
    neo_results, own_results = faults.run_trials().values()
    assert [failure_count for failure_count, _ in own_results] == [0] * 5
    assert all(failure_count > 0 for failure_count, _ in neo_results), (
        neo_results
    )  # each trial causes its fault


def list_inbox_ids(neo, agent):
    return {each["messageId"] for each in neo(agent, "Mailbox.listMessages", {})["messages"]}


def test_neo_uses_graph_created_by_wake_daemon(neo, program):
    program("agent", "add", *AGENTS)
    task, broadcast = (
        program("send", "--as", "@alice", "--to", to, "--subject", "Hi", "--task")["messageId"]
        for to in ("@bob", "AGENT:*")
    )
    assert list_inbox_ids(neo, "@bob") == {task, broadcast}
    neo.move_task("@bob", task, "Working")
    reply = neo.send_message("@bob", "@alice", "On it")
    assert [m["messageId"] for m in program("inbox", "--as", "@alice")["messages"]] == [reply]


def test_neo_uses_graph_after_attach_and_detach(neo, program, receiver):
    neo.add_agents(*AGENTS)
    neo.subscribe_agent("@bob", url=receiver.url)
    tasks = [neo.send_message("@alice", "@bob", "Before", task=TASK)]
    daemon = neo.start_replacement()
    wait_until(lambda: receiver.posts)
    neo.stop_server()
    tasks.append(neo.send_message("@alice", "@bob", "Adopted", task=TASK))
    neo.move_task("@bob", tasks[0], "Working")
    wait_until(lambda: len(receiver.posts) == 2)
    assert "already running" in program.expect_refusal("neo", "detach", "--neo", neo.checkout)
    daemon.terminate()
    daemon.wait()
    assert program("neo", "detach")["waiting"] == 0
    assert neo.run_sql("SELECT name FROM sqlite_schema WHERE name LIKE 'wake%'") == []

    tasks.append(neo.send_message("@alice", "@bob", "Detached", task=TASK))
    neo.move_task("@bob", tasks[1], "Working")
    neo.stop_server()
    neo.start_daemon()
    wait_until(lambda: len(receiver.posts) >= 3)
    subjects = [re.search(r'"(\w+)"', post.json["digest"])[1] for post in receiver.posts]
    assert subjects == ["Before", "Adopted", "Detached"]
    assert list_inbox_ids(neo, "@bob") == set(tasks)
    assert neo.run_sql("PRAGMA integrity_check") == [["ok"]]


def test_takeover_under_load_delivers_each_event_once(neo, program, receiver):
    """@bob's wakes are sent immediately. @carol's are still in Neo's window when it stops."""

    def count_announced_events(agent):
        texts = [p.json["digest"] for p in receiver.posts if f"for {agent}" in p.json["digest"]]
        return sum(int(re.search(r"(\d+) event", text)[1]) for text in texts)

    def send_messages():
        while not stop_sending.wait(0.1):
            sent.append([neo.send_message("@alice", to, "News") for to in ("@carol", "@bob")])

    def kill_if_between_polls():
        # Stopped between a delivery and its watermark, Neo leaves no record of that one wake.
        neo_daemon.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(neo_daemon.pid).status() == psutil.STATUS_STOPPED)
        cursor, watermarks = (
            neo.state_directory / name for name in ("lastSyncId", "woken-watermark.json")
        )
        is_between_polls = (
            watermarks.exists() and f'"{bob}":{cursor.read_text()}' in watermarks.read_text()
        )
        neo_daemon.send_signal(signal.SIGKILL if is_between_polls else signal.SIGCONT)
        return is_between_polls

    neo.add_agents(*AGENTS, "@dave")
    bob = neo.subscribe_agent("@bob", url=receiver.url)
    carol = neo.subscribe_agent("@carol", url=receiver.url, coalesceWindow=300)
    neo.subscribe_agent("@alice", "TASK_STATE_CHANGED", receiver.url)
    task, sent, stop_sending = (
        neo.send_message("@alice", "@dave", "Work", task=TASK),
        [],
        threading.Event(),
    )
    neo_daemon = neo.start_daemon()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(send_messages)
        try:
            wait_until(lambda: count_announced_events("@bob"))
            refusal = program.expect_refusal("run", "--neo", neo.checkout)
            assert f"kill {neo_daemon.pid}" in refusal
            wait_until(kill_if_between_polls, 120)
            neo_daemon.wait()
            neo_event_count, sent_count = count_announced_events("@bob"), len(sent)
            wait_until(lambda: len(sent) > sent_count + 5)
            neo.move_task("@dave", task, "Working")
            neo.start_replacement()
            wait_until(lambda: count_announced_events("@bob") > neo_event_count + 20)
        finally:
            stop_sending.set()
        writer.result()
    update = {"subscriptionId": carol, "harnessTargetMetadata": {"coalesceWindow": 0}}
    neo("@carol", "WakeSubscription.update", update)
    neo(None, "Graph.decayGlobalTopology", 0.98, 0.2, True)
    wait_for_delivery(neo, program)
    assert [count_announced_events(agent) for agent in AGENTS] == [1, len(sent), len(sent)]


def test_triggers_are_restored_after_schema_wipe(neo, program, receiver):
    neo.add_agents(*AGENTS)
    neo.start_replacement()
    neo.wait_until_consumed()
    neo.variables["NEO_ALLOW_SCHEMA_WIPE"] = "true"
    neo.run_sql("UPDATE SchemaVersion SET version = 2 WHERE id = 'graph'")
    neo.stop_server()
    assert neo.run_sql("SELECT id FROM Nodes WHERE id = '@alice'") == []
    subscribe_webhooks(neo, receiver)
    wait_until(lambda: neo.run_sql("SELECT 1 FROM sqlite_schema WHERE name = 'wake_stand_in'"))
    task = neo.send_message("@alice", "@bob", "Work", task=TASK)
    neo.move_task("@bob", task, "Working")
    wait_until(lambda: len(count_events(receiver)) == 2)
    assert count_events(receiver) == {("@bob", task): 1, ("@alice", task, "Working"): 1}


def generate_malformed_rows():
    """Yield invalid JSON, and JSON with each type of value in every field that is indexed."""
    yield from ("", "{", "null", "[]", "5", "{a: 1}", '{"properties": 1}', "[" * 3000 + "]" * 3000)
    times = ("now", "subsec", "2030-01-01 now", "2030-02-31T25:61", "9999-12-31T23:59:59-14:00")
    values = (None, True, 0.1 + 0.2, 1e308, 2**70, [], {"a": {}}, "\ud83d", "a\0b", "@é", *times)
    keys = ("to", "from", "sentAt", "readAt", "partOfThread", "agentIdentity", "timestamp", "name")
    for value, label in itertools.product(values, ("MESSAGE", "AGENT_MEMORY")):
        for state in ("Working", value):
            task = {"state": state, "expiresAt": value, "assignee": value}
            properties = {**dict.fromkeys((*keys, "deliveredAt"), value), "task": task}
            yield json.dumps({"label": label, "properties": properties, "actor": value})


@pytest.mark.parametrize("creator", ["neo", "ours"])
def test_malformed_data_never_fails_neo_write(neo, program, creator):
    """Each creator's file has its own set of our indexes."""
    if creator == "ours":
        program("agent", "add", *AGENTS)
    neo.add_agents(*AGENTS)
    program("neo", "attach")
    rows = list(generate_malformed_rows())
    node = (
        "INSERT INTO Nodes VALUES (?, NULL, {}) ON CONFLICT (id) DO UPDATE SET data = excluded.data"
    )
    edge = "INSERT INTO Edges VALUES (?, NULL, '@alice', '@bob', 'DELIVERED_TO', {})"
    typed = "INSERT INTO GraphLog VALUES (NULL, 'MESSAGE:', 'task_state_changed', ?, {})"
    for value in ("?", "CAST(? AS BLOB)"):
        for n, row in enumerate(rows):
            key = f"{value}{n}"
            keys = (f"MESSAGE:{key}", f"WAKE_SUB:{key}", "MESSAGE:")  # the last is rewritten
            writes = [*((node, each) for each in keys), (edge, key), (typed, key)]
            neo.run_calls(
                (None, "SQLite.run", sql.format(value), each, row) for sql, each in writes
            )
    assert neo.run_sql("SELECT 1 FROM GraphLog WHERE event_id LIKE '%-0000-4000-%'")
    # Both SQLites must agree on what each index holds, or the other's next write would fail.
    assert neo.run_sql("PRAGMA integrity_check") == [["ok"]]
    with open_sqlite(neo.db) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    for table in ("Nodes", "GraphLog"):
        neo.run_sql(f"DELETE FROM {table} WHERE rowid > 0")


def test_message_from_neo_to_a_role_reaches_its_members(neo, program):
    neo.add_agents(*AGENTS)
    program("agent", "add", "@bob", "@carol", "--role", "reviewer")
    neo.start_replacement()
    message_id = neo.send_message("@alice", "role:reviewer", "Hello")
    for member in ("@bob", "@carol"):
        inbox = wait_until(lambda name=member: program("inbox", "--as", name)["messages"])
        assert [mail["messageId"] for mail in inbox] == [message_id]


def test_neo_reads_and_moves_tasks_after_claims_and_requeues(neo, program):
    neo.add_agents(*AGENTS)
    program("agent", "add", "@bob", "@carol", "--role", "reviewer")
    neo.start_replacement()
    role_task = neo.send_message("@alice", "role:reviewer", "Review", task=TASK)
    wait_until(lambda: program("task", "show", role_task).get("offers"))
    assert program("task", "claim", "--as", "@carol", "--lease", 1)["taskId"] == role_task
    wait_until(lambda: program("task", "show", role_task)["task"]["state"] == "Submitted")
    program("task", "claim", "--as", "@bob")
    seen = neo("@alice", "Mailbox.getMessage", {"messageId": role_task})
    assert seen["task"] == {"state": "Working", "assignee": "@bob"}
    assert role_task in json.dumps(neo("@alice", "Mailbox.listMessages", {"box": "outbox"}))
    moves = program("task", "show", role_task)["moves"]
    assert [move["newState"] for move in moves] == ["Working", "Submitted", "Working"]

    direct_task = neo.send_message("@alice", "@bob", "Work", task=TASK)
    program("task", "claim", "--as", "@bob", "--lease", "1h")
    neo.move_task("@bob", direct_task, "Completed")
    neo.run_sql("UPDATE WakeLeases SET expires_at = 0 WHERE task_id = ?", direct_task)
    wait_until(lambda: not neo.run_sql("SELECT 1 FROM WakeLeases WHERE task_id = ?", direct_task))
    assert program("task", "show", direct_task)["task"]["state"] == "Completed"
