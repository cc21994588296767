"""Neo's route types, through the real transports."""

import hashlib
import hmac
import json
import os
import subprocess
import sys
from base64 import urlsafe_b64encode

import pytest
from structlog.testing import capture_logs

from wake_daemon.neo.transports import SCRIPT_PATH

SCRIPT_INJECTION = '" & (do shell script "touch pwned") & "'


@pytest.fixture
def testbed(routed_testbed):
    return routed_testbed


@pytest.fixture
def install_fake(tmp_path, monkeypatch):
    """Empty the PATH. Return a function that installs a program and returns its call reader."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setenv("CODEX_CLI_PATH", "codex")  # or a desktop app's own would be found

    def install_program(name):
        log_path = directory / f"{name}.calls"
        log_path.touch()
        record = (
            f"print(json.dumps([*sys.argv[1:], sys.stdin.read()]), file=open('{log_path}', 'a'))"
        )
        (directory / name).write_text(f"#!{sys.executable} -S\nimport json, sys\n{record}\n")
        (directory / name).chmod(0o700)
        return lambda: [json.loads(line) for line in log_path.read_text().splitlines()]

    return install_program


async def get_route(testbed, name):
    [route] = next(each for each in (await testbed.team.status()).agents if each.id == name).routes
    return route


async def test_webhook_url_receives_unsigned_body(testbed, receiver):
    key = await testbed.add_subscription(
        "@bob", addressType="webhookUrl", instanceAddress=receiver.url
    )
    message_id = await testbed.send_mail()
    await testbed.run_until_idle()
    [post] = receiver.posts
    assert post.json.keys() == {"subscriptionId", "digest"} and post.json["subscriptionId"] == key
    assert post.json["digest"].startswith("[WAKE][priority:normal] 1 event for @bob")
    assert message_id in post.json["digest"]


async def test_digests_pass_checks_of_neo_receiver(testbed, receiver):
    routes = {}
    for trigger, key in (("SENT_TO_ME", "ab" * 32), ("PERMISSION_GRANTED", "cd" * 32)):
        routes[
            await testbed.add_subscription(
                "@bob", trigger, "a2a-webhook", url=receiver.url, signingKey=key
            )
        ] = key
    await testbed.run_until_idle()
    for _ in range(300):
        await testbed.alice.send(
            "@bob", "\U0001f600" * 200, tags=[f"{'t' * 60}{n}" for n in range(9)]
        )
    await testbed.alice.grant("CAN_REPLY_TO", "@bob")
    for _ in range(2):  # one pulse id twice, which the receiver must not take for a duplicate
        await insert_pulse(testbed, "same")
        await testbed.run_until_idle()
    records = set()
    for post in receiver.posts:
        body, get_header = post.json, lambda name, post=post: post.headers[f"X-Neo-Wake-{name}"]
        key = routes[get_header("Subscription-Id")]
        assert post.path == "/wake" and len(post.body) <= 256 * 1024
        assert (
            get_header("Signature") == hmac.new(key.encode(), post.body, hashlib.sha256).hexdigest()
        )
        assert (body["eventType"], body["agentIdentity"]) == ("wake/digest", "@bob")
        assert body["schemaVersion"] == get_header("Schema-Version") == "1.0"
        assert body["eventId"] == get_header("Event-Id")
        assert body["subscriptionId"] == get_header("Subscription-Id")
        records.add((body["subscriptionId"], *sorted(body["payload"]["sourceEventIds"])))
    assert len(records) == len(receiver.posts) > 4
    assert len(receiver.source_ids) == 300 + 1 + 2 * len(routes)


async def insert_pulse(testbed, pulse_id):
    await testbed.run_sql(
        "INSERT INTO GraphLog (entity_id, entity_type) VALUES (?, 'heartbeat_pulse')",
        f"HEARTBEAT_PULSE:@bob:{pulse_id}",
    )


async def test_pulse_is_delivered_once_per_route(testbed):
    (
        await testbed.add_subscription("@bob"),
        await testbed.add_subscription("@bob", "TASK_STATE_CHANGED"),
    )
    summary = {"source": "idle-out-nudge", "reason": "no recent turn", "nextAction": "claim a lane"}
    encoded = urlsafe_b64encode(json.dumps(summary).encode()).decode().rstrip("=")
    await insert_pulse(testbed, f"idle-out-nudge.{encoded}")
    with capture_logs() as lines:
        await testbed.run_until_idle()
    [digest] = [line["digest"] for line in lines if line["event"] == "test wake"]
    assert "1 event" in digest and "no recent turn" in digest and "claim a lane" in digest


async def test_codex_app_server_holds_until_codex_is_installed(testbed, install_fake):
    await testbed.add_subscription("@bob", adapter="codex-app-server", appName="Codex")
    message_id = await testbed.send_mail()
    await testbed.run_until_idle()
    assert "CODEX_CLI_PATH" in (await get_route(testbed, "@bob")).reason
    list_calls = install_fake("codex")
    await testbed.advance_time(31)
    [[*command, text, _]] = list_calls()
    assert command == ["debug", "app-server", "send-message-v2"] and message_id in text


@pytest.mark.parametrize(
    ("metadata", "keys"),
    [
        ({"appName": "Claude"}, ["3", "r-undo"]),
        ({"appName": "Claude", "tabShortcut": None, "focusSeedKey": "space"}, ["", " "]),
        ({"appName": "Antigravity"}, ["shift+i", ""]),
        ({"appName": "Codex", "focusSeedKey": "r", "tabShortcut": '"'}, ['"', "r-undo"]),
    ],
)
async def test_osascript_receives_text_and_keys_as_arguments(testbed, install_fake, metadata, keys):
    list_calls = install_fake("osascript")
    await testbed.add_subscription("@bob", adapter="osascript", **metadata)
    await testbed.alice.send("@bob", SCRIPT_INJECTION)
    await testbed.run_until_idle()
    [[*arguments, text, script]] = list_calls()
    assert arguments == ["-", metadata["appName"], "", *keys]
    assert "touch pwned" in text and script == SCRIPT_PATH.read_text()


async def test_osascript_targets_addressed_instance(testbed, install_fake):
    list_calls = install_fake("osascript")
    argv = ["/Applications/Claude.app/Contents/MacOS/Claude", "-c", "echo; read x"]
    options = {"executable": "/bin/sh", "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(argv, **options) as default_instance,
        subprocess.Popen([*argv, "--user-data-dir=/bob's data"], **options) as bob_instance,
    ):
        default_instance.stdout.readline(), bob_instance.stdout.readline()
        addresses = {
            "@alice": {},
            "@bob": {"userDataDir": "/bob's data"},
            "@carol": {"addressType": "pid", "instanceAddress": os.getpid()},
        }
        for name, address in addresses.items():
            await testbed.add_subscription(name, adapter="osascript", appName="Claude", **address)
            await testbed.send_mail(name)
            await testbed.run_until_idle()
    assert [int(call[2]) for call in list_calls()] == [default_instance.pid, bob_instance.pid]
    assert "0 running instances" in (await get_route(testbed, "@carol")).reason


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"adapter": "kimi-server"}, 'no adapter: "kimi-server"'),
        ({"adapter": "osascript", "appName": "Claude"}, "only on macOS"),
        ({"adapter": "osascript", "appName": SCRIPT_INJECTION}, "unknown appName"),
        ({"adapter": "osascript", "appName": "Claude", "tabShortcut": SCRIPT_INJECTION}, "one key"),
        ({"adapter": "osascript", "appName": "Codex"}, "focusSeedKey"),
        ({"adapter": "codex-app-server", "appName": "Claude"}, "appName Codex"),
        ({"adapter": "opencode-server"}, "no wake envelope"),
        ({"adapter": "opencode-server", "envelopePath": "a\0b"}, "no wake envelope"),
    ],
)
async def test_misconfigured_route_keeps_events(testbed, install_fake, metadata, cause):
    await testbed.add_subscription("@bob", **metadata)
    await testbed.send_mail()
    for _ in range(3):
        await testbed.run_until_idle()
        testbed.clock.advance(86400)
    route = await get_route(testbed, "@bob")
    assert (route.waiting, route.dead) == (1, 0) and cause in route.reason


async def test_envelope_with_other_hostname_is_refused(testbed, tmp_path, receiver):
    # Not one of the three names that are allowed, though it would lead to our own receiver.
    envelope = {"hostname": "127.1", "port": receiver.server_port, "sessionId": "ses_1"}
    envelope |= {"directory": "/", "username": "opencode", "password": "secret"}
    (tmp_path / "envelope.json").write_text(json.dumps(envelope))
    await testbed.add_subscription(
        "@bob", adapter="opencode-server", envelopePath=str(tmp_path / "envelope.json")
    )
    await testbed.send_mail()
    await testbed.run_until_idle()
    assert "on this host" in (await get_route(testbed, "@bob")).reason
