"""Selects a URL's proxy from the environment variables.

aiohttp's `trust_env` would send loopback traffic to the proxy and passwords from `~/.netrc` to
the receiver, and would use a thread twice for each request.
"""

import os
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_network
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from wake_daemon.core.errors import Refused

PROXY_VARIABLES = tuple(
    name
    for prefix in ("http", "https", "all", "no")
    for name in (f"{prefix}_proxy", f"{prefix.upper()}_PROXY")
)
HOSTS_PATH = Path("/etc/hosts")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Proxy(NamedTuple):
    variable: str
    url: str  # it can contain a password: show only `variable`


def select_proxy(url: str) -> Proxy | None:
    """Return the proxy for `url`, or None for a direct connection."""
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        return None
    variable = _find_variable(f"{parts.scheme}_proxy") or _find_variable("all_proxy")
    host, port = parts.hostname.rstrip("."), parts.port or _DEFAULT_PORTS[parts.scheme]
    if not variable or _is_loopback(host) or _is_excluded(host, port):
        return None
    return Proxy(variable, _parse_proxy_url(variable))


def _find_variable(name: str) -> str | None:
    """Return the spelling of `name` that has a value. Lower case takes precedence, as in curl."""
    return next((each for each in (name, name.upper()) if os.getenv(each, "").strip()), None)


def _parse_proxy_url(variable: str) -> str:
    value = os.environ[variable].strip()
    url = value if "://" in value else f"http://{value}"
    with suppress(ValueError):
        parts = urlsplit(url)
        unquote(parts.netloc).encode("latin-1")  # the encoding of aiohttp's credentials
        is_origin = parts.path in ("", "/") and not parts.query and not parts.fragment
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.port != 0 and is_origin:
            return url
    # The message omits the value, which can contain a password.
    raise Refused(
        f"{variable} must be an HTTP proxy such as http://USER:PASSWORD@HOST:3128;"
        " correct it, or add the receiver's host to NO_PROXY"
    )


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))  # this also reads short forms such as 127.1
    with suppress(ValueError):
        address = IPv6Address(host)
        return address.ipv4_mapped or address
    return None


def _is_loopback(host: str) -> bool:
    """DNS is not queried: behind a proxy, it may not answer for external names."""
    if address := _parse_address(host):
        return address.is_loopback or address.is_unspecified
    if host.rpartition(".")[2] == "localhost":
        return True
    with suppress(OSError):
        for line in HOSTS_PATH.read_text(errors="replace").lower().splitlines():
            fields = line.partition("#")[0].split()
            if host in fields[1:] and (address := _parse_address(fields[0])):
                return address.is_loopback
    return False


def _is_excluded(host: str, port: int) -> bool:
    variable = _find_variable("no_proxy")
    entries = os.environ[variable].lower().replace(",", " ").split() if variable else []
    if host in entries:  # the end of an IPv6 address can look like a port
        return True
    return any(_matches_entry(host, entry.removesuffix(f":{port}")) for entry in entries)


def _matches_entry(host: str, entry: str) -> bool:
    """`entry` is `*`, an IP address, a CIDR range, or a domain with its subdomains."""
    if entry == "*":
        return True
    if address := _parse_address(host):
        try:
            return address in ip_network(entry.strip("[]"), strict=False)
        except ValueError:
            return False
    return f".{host}".endswith(f".{entry.removeprefix('*').strip('.')}")
