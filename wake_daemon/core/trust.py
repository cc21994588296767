"""Allowlist checks for Host and Origin headers, and for untrusted callers' destinations."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

from wake_daemon.core.delivery import Destination
from wake_daemon.core.errors import Unauthorized

# No set has `alerts`: alerts describe other agents, and their route is exempt from the budgets.
_UNPRIVILEGED_KEYS = {"adapter", "appName", "coalesceWindow"}
_ALLOWED_KEYS_BY_ADAPTER = {
    "webhook": {"url", "forModel", "format"},
    "webhookUrl": {"addressType", "instanceAddress"},
}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_DEFAULT_PORTS = {"http": 80, "https": 443}
# Servers normalize these differently, so a path that contains one could escape its prefix.
_AMBIGUOUS_PATH = re.compile(r"\.\.|%(2e|2f|5c|25|[01c-f])|[^!-~]", re.IGNORECASE)
_AUTHORITY = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII
)


class _Origin(NamedTuple):
    scheme: str
    user: str
    host: str
    port: int


def _parse_origin(url: str) -> _Origin | None:
    """Return the origin of `url`, or None if URL parsers could disagree on it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    user, _, authority = parts.netloc.rpartition("@")
    match = _AUTHORITY.fullmatch(authority.lower())
    if not match or parts.scheme not in _DEFAULT_PORTS or "\\" in url or not url.isprintable():
        return None
    port = int(match["port"] or _DEFAULT_PORTS[parts.scheme])
    return _Origin(parts.scheme, user, match["ipv6"] or match["name"], port)


def is_url_allowed(url: str, allowlist: Collection[str]) -> bool:
    """Return whether `url` has the origin and the path prefix of an entry of `allowlist`.

    An entry with a query matches only the same path and query.
    """
    if not (origin := _parse_origin(url)):
        return False
    parts = urlsplit(url)
    return not _AMBIGUOUS_PATH.search(parts.path) and any(
        (parts.path, parts.query) == (rule.path, rule.query)
        if rule.query
        else f"{parts.path}/".startswith(rule.path.rstrip("/") + "/")
        for rule in (urlsplit(entry) for entry in allowlist if _parse_origin(entry) == origin)
    )


def check_destination(destination: Destination, allowed_urls: Collection[str]) -> None:
    """Raise Unauthorized unless `destination` is a webhook that `allowed_urls` permits."""
    if destination.adapter not in _ALLOWED_KEYS_BY_ADAPTER:
        raise Unauthorized(f"only the operator can set up a {destination.adapter!r} route")
    if (
        privileged_keys := set(destination.options)
        - _UNPRIVILEGED_KEYS
        - _ALLOWED_KEYS_BY_ADAPTER[destination.adapter]
    ):
        raise Unauthorized(f"only the operator can set {min(privileged_keys)!r}")
    if not is_url_allowed(destination.address, allowed_urls):
        raise Unauthorized("the webhook URL matches no entry of the allow_webhooks setting")


def _convert_to_url(name: str, scheme: str = "http") -> str:
    return name if "://" in name else f"{scheme}://{name}"


def is_host_allowed(header: str, local_address: str, allowlist: Collection[str]) -> bool:
    """Return whether the Host `header` names this server, which prevents DNS rebinding.

    `local_address` is the connection's local address. Ports are ignored: tunnels change them.
    """
    match = _AUTHORITY.fullmatch(header.lower())
    allowed_hosts = [
        origin.host for entry in allowlist if (origin := _parse_origin(_convert_to_url(entry)))
    ]
    return match is not None and (match["ipv6"] or match["name"]) in (
        *_LOOPBACK_HOSTS,
        local_address,
        *allowed_hosts,
    )


def is_origin_allowed(header: str, host: str, allowlist: Collection[str]) -> bool:
    """Return whether the Origin `header` equals `host` or an `allowlist` entry, port included."""
    origin = _parse_origin(header)
    return origin is not None and any(
        origin == _parse_origin(_convert_to_url(entry, origin.scheme))
        for entry in (host, *allowlist)
    )
