"""Resolves libpq's connection options from a URL, a service file and the PG* variables.

asyncpg's own parser sends each option that it does not know to the server as a setting, and
ignores the variables that it does not know, including those that require a protection.
"""

import os
import re
from configparser import ConfigParser
from configparser import Error as ConfigError
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from wake_daemon.core.errors import Broken

Options = dict[str, str]
MALFORMED_URL = "the database URL must have the form postgresql://USER@HOST:PORT/NAME"


class Option(NamedTuple):
    variable: str = ""
    accepted: tuple[str, ...] | None = None  # None accepts any value, and () accepts none
    advice: str = ""  # for a value that is not accepted
    is_integer: bool = False


_TLS_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
_USE_TLS = "remove it, and authenticate the server with sslmode=verify-full"
_USE_PASSWORD = "remove it, and use a password or a client certificate"
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
# Every option of libpq 18.
OPTIONS = {
    "host": Option("PGHOST"),
    "hostaddr": Option("PGHOSTADDR"),
    "port": Option("PGPORT"),
    "dbname": Option("PGDATABASE"),
    "user": Option("PGUSER"),
    "password": Option("PGPASSWORD"),
    "passfile": Option("PGPASSFILE"),
    "service": Option("PGSERVICE"),
    "options": Option("PGOPTIONS"),
    "application_name": Option("PGAPPNAME"),
    "connect_timeout": Option("PGCONNECT_TIMEOUT", is_integer=True),
    "keepalives": Option(is_integer=True),
    "keepalives_idle": Option(is_integer=True),
    "keepalives_interval": Option(is_integer=True),
    "keepalives_count": Option(is_integer=True),
    "tcp_user_timeout": Option(is_integer=True),
    "target_session_attrs": Option(
        "PGTARGETSESSIONATTRS", ("any", "read-write", "primary"), "wake-daemon needs to write"
    ),
    "load_balance_hosts": Option("PGLOADBALANCEHOSTS", ("disable", "random")),
    "sslmode": Option("PGSSLMODE", _SSL_MODES),
    "sslnegotiation": Option("PGSSLNEGOTIATION", ("postgres", "direct")),
    "sslcert": Option("PGSSLCERT"),
    "sslkey": Option("PGSSLKEY"),
    "sslpassword": Option(),
    "sslrootcert": Option("PGSSLROOTCERT"),
    "sslcrl": Option("PGSSLCRL"),
    "sslcrldir": Option("PGSSLCRLDIR"),
    "ssl_min_protocol_version": Option("PGSSLMINPROTOCOLVERSION", _TLS_VERSIONS),
    "ssl_max_protocol_version": Option("PGSSLMAXPROTOCOLVERSION", _TLS_VERSIONS),
    "krbsrvname": Option("PGKRBSRVNAME"),
    "gsslib": Option("PGGSSLIB", ("gssapi",)),
    # These have no effect here: we name the application, and decode text ourselves.
    "fallback_application_name": Option(),
    "client_encoding": Option("PGCLIENTENCODING"),
    "sslcompression": Option("PGSSLCOMPRESSION"),  # servers since version 14 never compress
    "max_protocol_version": Option("PGMAXPROTOCOLVERSION", ("3.0", "3.2", "latest")),
    # Only the values that describe what asyncpg does are accepted.
    "channel_binding": Option("PGCHANNELBINDING", ("disable", "prefer"), _USE_TLS),
    "gssencmode": Option("PGGSSENCMODE", ("disable", "prefer"), _USE_TLS),
    "gssdelegation": Option("PGGSSDELEGATION", ("0",)),
    "sslcertmode": Option("PGSSLCERTMODE", ("allow",)),
    "sslsni": Option("PGSSLSNI", ("1",)),
    "min_protocol_version": Option("PGMINPROTOCOLVERSION", ("3.0",)),
    "replication": Option("", ("false", "off", "no", "0")),
    "require_auth": Option("PGREQUIREAUTH", (), _USE_TLS),
    "requirepeer": Option("PGREQUIREPEER", (), "remove it, and restrict the socket's directory"),
    "sslkeylogfile": Option("", (), "remove it"),
    "scram_client_key": Option("", (), _USE_PASSWORD),
    "scram_server_key": Option("", (), _USE_PASSWORD),
    "oauth_issuer": Option("", (), _USE_PASSWORD),
    "oauth_client_id": Option("", (), _USE_PASSWORD),
    "oauth_client_secret": Option("", (), _USE_PASSWORD),
    "oauth_scope": Option("", (), _USE_PASSWORD),
}
POSTGRES_VARIABLES = (
    *(option.variable for option in OPTIONS.values() if option.variable),
    *("PGREQUIRESSL", "PGSERVICEFILE", "PGSYSCONFDIR"),
)
POSTGRES_PATH_VARIABLES = (
    *("PGPASSFILE", "PGSERVICEFILE", "PGSYSCONFDIR"),
    *("PGSSLCERT", "PGSSLKEY", "PGSSLROOTCERT", "PGSSLCRL", "PGSSLCRLDIR"),
)
# As in libpq, a password can contain `?` and `#`, and `+` is not a space.
_URL = re.compile(
    r"\w+://(?:(?P<user>[^@/:]*)(?::(?P<password>[^@/]*))?@)?(?P<hosts>[^@/?]*)"
    r"(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:[]*))(?::(?P<port>\d*))?")


class Address(NamedTuple):
    host: str | None  # None selects the default socket directories, then localhost
    port: int

    @property
    def is_socket(self) -> bool:
        return bool(self.host and self.host.startswith("/"))


def resolve_options(url: str) -> Options:
    """Return the options that have a value. Raise `Broken` for one that cannot be honored."""
    options = _parse_url(url)
    if service := options.get("service") or os.getenv("PGSERVICE"):
        options = _load_service(service) | options
    for name, value in options.items():
        _validate_option(name, value, f"the database option {name}")
    for name, option in OPTIONS.items():
        if name not in options and option.variable and (value := os.getenv(option.variable, "")):
            _validate_option(name, value, option.variable)
            options[name] = value
    if options.get("sslrootcert") == "system":
        options.setdefault("sslmode", "verify-full")
    options.setdefault("sslmode", "require" if os.getenv("PGREQUIRESSL") == "1" else "prefer")
    return {name: value for name, value in options.items() if value}


def list_addresses(options: Options) -> list[Address]:
    if "host" in options and "hostaddr" in options:
        raise Broken("the database option hostaddr cannot be combined with host; remove one")
    hosts = (options.get("host") or options.get("hostaddr", "")).split(",")
    if any(host.startswith("@") for host in hosts):
        raise Broken("the database option host cannot be an abstract socket; give its directory")
    ports = [port.strip() or "5432" for port in options.get("port", "").split(",")]
    # uvloop would truncate a larger port. The value is omitted: it may be part of a password.
    if not all(port.isdecimal() and 0 < int(port) < 65_536 for port in ports):
        raise Broken(f"{MALFORMED_URL}, with a port from 1 to 65535")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise Broken(
            f"the database option port must have 1 value or one for each of {len(hosts)} hosts,"
            f" got {len(ports)}"
        )
    return [Address(host or None, int(port)) for host, port in zip(hosts, ports, strict=True)]


def _parse_url(url: str) -> Options:
    """No error shows `url`: if it is malformed, its password cannot be removed."""
    if not (parts := _URL.fullmatch(url)):
        raise Broken(MALFORMED_URL)
    hosts, ports = [], []
    for text in parts["hosts"].split(","):
        if not (address := _HOST.fullmatch(text)):
            raise Broken(MALFORMED_URL)
        hosts.append(address["ipv6"] or address["name"])
        ports.append(address["port"] or "")
    fields = {name: parts[name] for name in ("user", "password", "dbname")}
    fields |= {"host": ",".join(hosts), "port": ",".join(ports)}
    options = {name: unquote(value) for name, value in fields.items() if value}
    for parameter in filter(None, (parts["query"] or "").split("&")):
        name, separator, value = map(unquote, parameter.partition("="))
        if not separator:
            raise Broken(f"{MALFORMED_URL}?OPTION=VALUE")
        if name == "requiressl":
            name, value = "sslmode", "require" if value.startswith("1") else "prefer"
        elif (name, value) == ("ssl", "true"):
            name, value = "sslmode", "require"
        options[name] = value
    return options


def _load_service(service: str) -> Options:
    paths = [Path(os.getenv("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"))]
    if system_directory := os.getenv("PGSYSCONFDIR"):
        paths.append(Path(system_directory, "pg_service.conf"))
    for path in paths:
        parser = ConfigParser(interpolation=None, delimiters=["="], strict=False)
        try:
            parser.read(path)
        except (ConfigError, UnicodeError):  # its message quotes a line, which may be a password
            raise Broken(f"{path} must consist of [SERVICE] and OPTION=VALUE lines") from None
        if parser.has_section(service):
            return dict(parser[service])
    raise Broken(
        f"the database service {service!r} is not in {' or '.join(map(str, paths))};"
        " set PGSERVICEFILE to the file that defines it"
    )


def _validate_option(name: str, value: str, label: str) -> None:
    if (option := OPTIONS.get(name)) is None:
        raise Broken(
            f"{name!r} is not a PostgreSQL connection option; give a server setting as"
            " options=-c%20NAME%3DVALUE"
        )
    if option.is_integer and not re.fullmatch(r"\s*[-+]?[0-9]+\s*", value):
        raise Broken(f"{label} must be an integer, got {value!r}")
    if option.accepted == () and value:  # the value may be a key
        raise Broken(f"{label} is not supported; {option.advice}")
    if option.accepted and value not in option.accepted:
        advice = f"; {option.advice}" if option.advice else ""
        raise Broken(f"{label} must be {' or '.join(option.accepted)}, got {value!r}{advice}")
