"""Converts libpq's TLS options to arguments of `asyncpg.connect`."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from wake_daemon.core.errors import Broken
from wake_daemon.store.db.postgres.options import Options

_DEFAULT_FILE_NAMES = {
    "sslrootcert": "root.crt",
    "sslcrl": "root.crl",
    "sslcert": "postgresql.crt",
    "sslkey": "postgresql.key",
}
_VERSION_OPTIONS = ("ssl_min_protocol_version", "ssl_max_protocol_version")


def build_tls_arguments(options: Options) -> dict[str, Any]:
    """Raise `Broken` for a file that cannot be loaded, or for options that conflict."""
    mode, is_direct = options["sslmode"], options.get("sslnegotiation") == "direct"
    is_required = mode in ("require", "verify-ca", "verify-full")
    if options.get("sslrootcert") == "system" and mode != "verify-full":
        raise Broken(f"sslrootcert=system needs sslmode=verify-full, got {mode!r}")
    if is_direct and not is_required:
        raise Broken(f"sslnegotiation=direct needs sslmode=require or stricter, got {mode!r}")
    if mode == "disable":
        return {"ssl": False, "direct_tls": False}
    context = _create_context(_find_default_files() | options, is_required)
    if is_required:
        return {"ssl": context, "direct_tls": is_direct}
    # asyncpg falls back between TLS and plain text only with a context of its own.
    names = ("sslcert", "sslkey", "sslpassword", *_VERSION_OPTIONS)
    query = urlencode({name: options[name] for name in names if name in options})
    return {"dsn": f"postgresql://?{query}", "ssl": mode, "direct_tls": False}


def _find_default_files() -> Options:
    directory = os.path.expanduser("~/.postgresql")
    paths = {name: os.path.join(directory, file) for name, file in _DEFAULT_FILE_NAMES.items()}
    return {name: path for name, path in paths.items() if os.path.exists(path)}


def _create_context(options: Options, is_required: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["postgresql"])
    context.check_hostname = options["sslmode"] == "verify-full"
    if version := options.get("ssl_min_protocol_version"):
        context.minimum_version = ssl.TLSVersion[version.replace(".", "_")]
    if version := options.get("ssl_max_protocol_version"):
        context.maximum_version = ssl.TLSVersion[version.replace(".", "_")]
    if is_required:
        _load_authorities(context, options)
    if "sslcert" in options:
        with _name_files(options, "sslcert", "sslkey"):
            password = options.get("sslpassword", "")  # with None, OpenSSL would prompt
            context.load_cert_chain(options["sslcert"], options.get("sslkey"), password)
    return context


def _load_authorities(context: ssl.SSLContext, options: Options) -> None:
    """Any host can get a certificate from a system authority, so those need `verify-full`."""
    mode = options["sslmode"]
    root_path = options.get("sslrootcert", "system" if mode == "verify-full" else None)
    if root_path == "system":
        context.load_default_certs()
    elif root_path:
        with _name_files(options, "sslrootcert"):
            context.load_verify_locations(cafile=root_path)
    elif mode == "verify-ca":
        raise Broken(
            "sslmode=verify-ca needs a root certificate; set sslrootcert to its file,"
            " or create ~/.postgresql/root.crt"
        )
    else:
        context.verify_mode = ssl.CERT_NONE
    if "sslcrl" in options or "sslcrldir" in options:
        with _name_files(options, "sslcrl", "sslcrldir"):
            context.load_verify_locations(options.get("sslcrl"), options.get("sslcrldir"))
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN


@contextmanager
def _name_files(options: Options, *names: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        files = " and ".join(f"{name} {options[name]!r}" for name in names if name in options)
        raise Broken(f"cannot load {files}: {error.strerror}") from None
