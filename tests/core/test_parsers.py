"""Property tests: parsers round-trip valid input, and otherwise raise Refused or Malformed."""

import base64
import json
import os
import re
from contextlib import suppress
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest
import tomlkit
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.support import require_linux
from wake_daemon import Refused
from wake_daemon.config import loader
from wake_daemon.config.settings import Settings, parse_listen_address
from wake_daemon.core import digest_body, limits, names, prompt, times, trust
from wake_daemon.core.delivery import Destination, QueuedEvent, Wake, validate_url
from wake_daemon.core.evaluator import LogPage, LogRow, parse_event, parse_receipt
from wake_daemon.core.events import PULSE, TASK
from wake_daemon.core.json_models import OBJECT_DECODER, Malformed, decode_json, encode_json
from wake_daemon.core.mail import Message
from wake_daemon.core.subscriptions import FILTERS, parse_filters, parse_subscription
from wake_daemon.engine.sources.registry import EVENT_TYPES
from wake_daemon.system.disks import get_file_system_type
from wake_daemon.transports.webhook import parse_retry_after

NOW = "2030-01-02T03:04:05.678Z"
allow_function_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def build_text_strategy(*words):
    """Return a strategy for text that mixes `words`, special characters and random text."""
    fragments = st.sampled_from([*words, *' \t\n\0\x1b"\\é٣²😀\u202e'])
    return st.lists(fragments | st.text(max_size=2), max_size=8).map("".join)


TEXT = build_text_strategy("\ud83d", "\ude00", "@", ":", "a")  # includes lone surrogates
SCALARS = st.sampled_from([None, True, 0, -1, 1.5, 10**30, 1e308]) | TEXT
JSON = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXT, SCALARS, max_size=2)
URLS = build_text_strategy("http://", "https://", "h", ".", "..", "/", "hooks", "%2e", *"@:?#[]80")
TIMESTAMPS = st.integers(0, 250_000_000_000_000).map(lambda ms: ms / 1000)


def build_mutation_strategy(valid_object):
    """Return a strategy for `valid_object` with up to two values replaced by arbitrary JSON."""
    changes = st.dictionaries(st.sampled_from(list(valid_object)), JSON, max_size=2)
    return changes.map(lambda changed: valid_object | changed)


def assert_event_renders(event):
    destination = Destination("webhook", "", {})
    wake = Wake(
        "0" * 26,
        "route",
        "@bob",
        "s",
        destination,
        [QueuedEvent(1, "s", event)],
        1.9e9,
        1.9e9,
        EVENT_TYPES.describe_event,
    )
    assert json.loads(digest_body.encode_digest(wake))["payload"]["sourceEventIds"] == [
        event.source_id
    ]
    line = prompt.render_single_line(wake)
    assert line.isprintable() and len(line.encode()) <= prompt.MAX_LINE_BYTES


@given(st.dictionaries(st.text(), TEXT, max_size=3))
def test_decode_json_replaces_lone_surrogates(value):
    text = json.dumps(value)
    repaired = {
        key: re.sub("[\ud800-\udfff]", "\ufffd", item) for key, item in json.loads(text).items()
    }
    assert decode_json(text, OBJECT_DECODER) == repaired


@given(
    build_text_strategy(
        "{", "}", '"properties":', '"readAt":', "\\ud83d", "null", "1e999", "[" * 5000
    )
)
def test_parse_receipt_raises_only_malformed(text):
    with suppress(Malformed):
        assert parse_receipt(text).read_at is None


@given(build_text_strategy("@", "AGENT:", "*", ":", "/", "bob", "me", "\ud83d"))
def test_normalize_address_is_idempotent(value):
    with suppress(Refused):
        name = names.normalize_address(value)
        assert name.isprintable() and (":" in name or names.normalize_address(name) == name)
        assert re.fullmatch(r"@[^\s@:,]+", names.validate_new_agent(value))


@given(
    st.lists(build_text_strategy("concept:", "camelCase", "HTTPServer", "&", "-", "1"), max_size=3)
)
def test_normalize_tags_is_idempotent(value):
    with suppress(Refused):
        tags = names.normalize_tags(value, neo_format=True)
        assert all(re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", tag) for tag in tags)
        assert names.normalize_tags(tags) == tags


@given(TIMESTAMPS)
def test_iso_time_round_trips(seconds):
    assert times.is_canonical_iso(times.format_iso(seconds))
    assert times.parse_iso(times.format_iso(seconds)) == pytest.approx(seconds, abs=0.0011)


@given(
    build_text_strategy("0001-01-01", "9999-12-31", "T", "23:59:59", ".999", "Z", "+23:59", "-")
    | JSON
)
def test_parse_iso_returns_time_or_none(value):
    seconds = times.parse_iso(value)
    assert seconds is None or abs(seconds) < 3e11


SUBSCRIPTION = {
    "agentIdentity": "@bob",
    "trigger": "SENT_TO_ME",
    "harnessTarget": "bridge-daemon",
    **dict.fromkeys(("filters", "status", "createdAt")),
}
METADATA = {
    "adapter": "webhook",
    "url": "http://h/",
    "coalesceWindow": 5,
    **dict.fromkeys(("addressType", "instanceAddress", "host")),
}


@given(build_mutation_strategy(SUBSCRIPTION), build_mutation_strategy(METADATA))
def test_parse_subscription_returns_valid_result_or_raises_malformed(properties, metadata):
    properties = properties | {"harnessTargetMetadata": metadata}
    with suppress(Malformed):
        subscription = parse_subscription(
            "s", json.dumps({"id": "", "label": "", "properties": properties})
        )
        assert 0 <= (subscription.window or 0) <= limits.MAX_WINDOW_SECONDS
        assert len(subscription.route) == (16 if subscription.destination else 0)


@given(st.dictionaries(st.sampled_from(FILTERS) | TEXT, st.lists(TEXT, max_size=2) | JSON))
@example({"senderFilter": "\ud83d"})
def test_parse_filters_is_idempotent_or_refuses(value):
    with suppress(Refused):
        normalized = parse_filters(value)
        assert parse_filters(json.loads(encode_json(normalized))) == normalized


SNAPSHOT = {
    "schemaVersion": "task-state-change.v1",
    "taskId": "MESSAGE:1",
    "lastModifiedAt": NOW,
    "previousState": "Submitted",
    "newState": "Working",
    "originator": "@a",
    "assignee": "@b",
    "assignmentAuthority": "memory-core.v1",
    "actor": "@b",
    "sentAt": None,
    "more": 1,
}


@given(build_mutation_strategy(SNAPSHOT))
def test_task_row_renders_or_is_malformed(snapshot):
    row = LogRow(1, "MESSAGE:1", TASK, "event", "", json.dumps(snapshot))
    with suppress(Malformed):
        assert_event_renders(parse_event(row, LogPage([], {}, {}), (), NOW)[0])


@given(
    st.builds(
        Message,
        **dict.fromkeys(("subject", "priority", "sent_at", "sender"), build_text_strategy()),
    )
)
def test_every_message_renders(message):
    row = LogRow(1, "edge", "SENT_TO", "MESSAGE:1", "@bob", "")
    assert_event_renders(parse_event(row, LogPage([], {"MESSAGE:1": message}, {}), (), NOW)[0])


@given(
    build_text_strategy(":", ".", "="), build_mutation_strategy({"source": "s", "note": 1}) | JSON
)
def test_pulse_row_renders_or_is_malformed(text, note):
    encoded_note = base64.urlsafe_b64encode(json.dumps(note).encode()).decode().rstrip("=")
    for pulse_id in (text, f"s.{encoded_note}"):
        row = LogRow(1, f"HEARTBEAT_PULSE:@bob:{pulse_id}", PULSE, "", "", "")
        with suppress(Malformed):
            assert_event_renders(parse_event(row, LogPage([], {}, {}), (), NOW)[0])


@given(JSON)
def test_validated_document_round_trips(value):
    with suppress(Refused):
        limits.validate_document("Task", {"a": value})
        assert decode_json(encode_json({"a": value}), OBJECT_DECODER) == {"a": value}


@given(URLS, URLS)
def test_validated_url_has_host_and_label_omits_secret(start, end):
    for url in (start, f"http://h/{end}hunter2", f"http://me:hunter2@h{end}"):
        with suppress(Refused):
            assert urlsplit(validate_url(url)).hostname
            assert "hunter2" not in Destination("webhook", url, {}).label


@given(URLS)
def test_allowed_url_matches_host_and_path_prefix(end):
    for url in (f"http://h{end}", f"http://h/hooks{end}"):
        with suppress(Refused):
            if trust.is_url_allowed(validate_url(url), ["http://h/hooks"]):
                parts = urlsplit(url)
                assert parts.hostname == "h"
                assert f"{os.path.normpath(parts.path)}/".startswith("/hooks/")


@given(st.integers(1, 10**9))
def test_parse_retry_after_accepts_seconds_and_date(seconds):
    date = formatdate(1.9e9 + seconds, usegmt=True)
    assert parse_retry_after(str(seconds), 1.9e9) == parse_retry_after(date, 1.9e9) == seconds


@given(
    build_text_strategy(
        "Sun, ", "06 Nov ", "2094 ", "99999 ", "08:49:37 ", "GMT", "+9999", "-", "9" * 400
    )
)
def test_parse_retry_after_returns_positive_delay_or_none(header):
    assert (parse_retry_after(header, 1.9e9) or 1) > 0


@allow_function_fixtures
@given(
    build_text_strategy("-", " - ", "040", "\\040", "\r", "\x0c").filter(
        lambda name: "/" not in name
    )
)
def test_file_system_type_is_found_for_any_mount_point_name(tmp_path, name):
    require_linux("mountinfo")
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", name)  # as in mountinfo
    mounts = f"1 0 8:1 / / rw - ext4 a rw\n2 1 0:9 / /m{escaped} rw shared:1 - nfs b rw\n"
    mountinfo_path = tmp_path / "mountinfo"
    mountinfo_path.write_bytes(os.fsencode(mounts))
    assert get_file_system_type(f"/m{name}/graph", mountinfo_path) == "nfs"
    assert get_file_system_type(f"/m{name}2/graph", mountinfo_path) == "ext4"


@given(build_text_strategy(":", "[::1]", "80", "65536", "-1", "off", "h"))
def test_parse_listen_address_returns_valid_port_or_refuses(text):
    with suppress(Refused):
        assert text == "off" or 0 <= parse_listen_address(text)[1] <= 65535


SETTINGS = st.sampled_from([name for name in Settings.__struct_fields__ if name != "neo"])
VALUES = build_text_strategy(
    "1", "-", "nan", "inf", "1e9", "true", "~", "://", "postgresql://", ",", "@a"
)


@allow_function_fixtures
@given(SETTINGS, VALUES.filter(lambda text: "\0" not in text))
@example("gap", os.fsdecode(b"\xff"))
def test_environment_variable_is_valid_or_refused(monkeypatch, key, value):
    with monkeypatch.context() as patch, suppress(Refused):
        patch.setenv(loader.VARIABLE_PREFIX + key.upper(), value)
        loaded = loader.load_settings()
        assert loaded.poll > 0 and loaded.gap >= 0 and os.path.isabs(loaded.state_dir)


@allow_function_fixtures
@given(SETTINGS, VALUES | st.floats() | st.booleans() | st.lists(VALUES, max_size=2))
def test_config_file_ignores_bom_crlf_and_comments(tmp_path, key, value):
    def load_config_text(text):
        (tmp_path / "config.toml").write_bytes(text.encode())
        try:
            return loader.load_settings(tmp_path / "config.toml")
        except Refused as refusal:
            return str(refusal).partition(" (at line")[0]

    text = tomlkit.dumps({key: value})
    assert load_config_text(text) == load_config_text(
        "\ufeff# mine\n\n  " + text.replace("\n", " # why\r\n")
    )


@allow_function_fixtures
@given(
    st.binary(max_size=20)
    | build_text_strategy("gap", "=", "[", "]", "{", "1", "9" * 5000).map(str.encode)
)
@example(b"gap = " + b"9" * 5000)
@example(b"gap = " + b"[" * 5000)
def test_arbitrary_config_bytes_are_valid_or_refused(tmp_path, content):
    (tmp_path / "config.toml").write_bytes(content)
    with suppress(Refused):
        assert loader.load_settings(tmp_path / "config.toml").gap >= 0
