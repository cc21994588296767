"""The address rules, as pure functions. Nothing here opens a connection."""

import pytest

from wake_daemon.core import trust
from wake_daemon.core.delivery import parse_destination
from wake_daemon.core.errors import Unauthorized

ALLOWED_URLS = ["https://hooks.example/team/", "http://[::1]:9000", "https://ci.example/run?job=1"]


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example/team",
        "https://hooks.example/team/bob?x=1",
        "HTTPS://Hooks.Example:443/team/a%20b",
        "http://[::1]:9000/anything",
        "https://ci.example/run?job=1",
    ],
)
def test_url_under_allowed_prefix_is_accepted(url):
    assert trust.is_url_allowed(url, ALLOWED_URLS)
    assert not trust.is_url_allowed(url, [])


@pytest.mark.parametrize(
    "url",
    [
        "http://hooks.example/team",
        "https://hooks.example:8443/team",
        "https://hooks.example/teammate",
        "https://hooks.example/",
        "https://hooks.example.other.example/team",
        "https://hooks.example@other.example/team",
        "https://user@hooks.example/team",
        "https://other.example\\@hooks.example/team",
        "https://other.example#@hooks.example/team",
        "https://hooks.example/team/../admin",
        "https://hooks.example/team/%2E%2e/admin",
        "https://hooks.example/team/%252e%252e/admin",
        "https://hooks.example/team/%c0%ae%c0%ae/admin",
        "https://hooks.example/team/\uff0e\uff0e/admin",
        "https://hooks.example/team/.\t./admin",
        "https://ci.example/run?job=2",
        "https://ci.example/run",
        "http://[::1]:9001/",
        "http://[::1/",
        "file:///team",
        "",
    ],
)
def test_url_outside_allowlist_is_rejected(url):
    assert not trust.is_url_allowed(url, ALLOWED_URLS)


@pytest.mark.parametrize(
    "metadata",
    [
        {"adapter": "command", "command": "name"},
        {"adapter": "tmux", "tmuxSession": "alice"},
        {"tmuxSession": "alice"},
        {"adapter": "stdout"},
        {"adapter": "codex-app-server", "instanceAddress": "socket"},
        {"adapter": "webhook", "url": ALLOWED_URLS[0], "signingKey": "mine"},
        {"adapter": "webhook", "url": ALLOWED_URLS[0], "addressType": "webhookUrl"},
        {"addressType": "webhookUrl", "instanceAddress": "https://other.example/"},
    ],
)
def test_untrusted_destination_must_be_allowed_webhook(metadata):
    allowed_metadata = {"adapter": "webhook", "url": ALLOWED_URLS[0]}
    trust.check_destination(parse_destination("", "bridge-daemon", allowed_metadata), ALLOWED_URLS)
    with pytest.raises(Unauthorized):
        trust.check_destination(parse_destination("", "bridge-daemon", metadata), ALLOWED_URLS)


@pytest.mark.parametrize(
    "allowed_host", ["wake.example", "Wake.Example:443", "https://wake.example/"]
)
def test_host_and_origin_checks_match_allowlist(allowed_host):
    for host in ("localhost:1", "127.0.0.1", "[::1]:8377", "192.0.2.1:80", "WAKE.example"):
        assert trust.is_host_allowed(host, "192.0.2.1", [allowed_host]), host
    for host in ("", "other.example", "192.0.2.2", "localhost.other.example", "a@localhost"):
        assert not trust.is_host_allowed(host, "192.0.2.1", [allowed_host]), host
    for origin in ("http://localhost:8377", "https://wake.example"):
        assert trust.is_origin_allowed(origin, "localhost:8377", [allowed_host]), origin
    for origin in ("null", "", "http://localhost:3000", "https://wake.example:8443"):
        assert not trust.is_origin_allowed(origin, "localhost:8377", [allowed_host]), origin
