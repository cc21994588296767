"""Opens connections as libpq would, and refuses a pooler that shares sessions."""

import random
from io import BytesIO
from typing import Any

import asyncpg

from wake_daemon.core.errors import Broken, Unavailable
from wake_daemon.store.db.postgres.connection import SHARED_SESSION_MESSAGE
from wake_daemon.store.db.postgres.options import Address, list_addresses, resolve_options
from wake_daemon.store.db.postgres.tls import build_tls_arguments

APPLICATION_NAME = "wake-daemon"
CONNECT_TIMEOUT_SECONDS = 10.0
POOLER_PROBE_COUNT = 3
_FORWARDED_OPTIONS = (
    *("user", "password", "passfile", "target_session_attrs", "krbsrvname", "gsslib"),
)
# asyncpg does not expose its socket, so these apply to the server's end of the connection.
_SETTINGS_BY_OPTION = {
    "keepalives_idle": "tcp_keepalives_idle",
    "keepalives_interval": "tcp_keepalives_interval",
    "keepalives_count": "tcp_keepalives_count",
    "tcp_user_timeout": "tcp_user_timeout",
}


class Connector:
    def __init__(self, url: str, name: str) -> None:
        self._options, self._name = resolve_options(url), name
        self._addresses = list_addresses(self._options)
        self._has_connected = False
        self.application_name = self._options.get("application_name", APPLICATION_NAME)
        self.tcp_settings = {
            setting: str(max(int(self._options[option]), 0))
            for option, setting in _SETTINGS_BY_OPTION.items()
            if option in self._options
        }

    async def open_connection(self, *_: object, **arguments: Any) -> asyncpg.Connection:
        """Connect to the first suitable host. `arguments` are passed to `asyncpg.connect`."""
        addresses = list(self._addresses)
        if self._options.get("load_balance_hosts") == "random":
            random.shuffle(addresses)
        for address in addresses[:-1]:  # asyncpg's own loop has one timeout for all the hosts
            try:
                return await self._open_session(address, arguments)
            except (
                OSError,
                asyncpg.CannotConnectNowError,
                asyncpg.TargetServerAttributeNotMatched,
            ):
                continue
        return await self._open_session(addresses[-1], arguments)

    async def _open_session(
        self, address: Address, arguments: dict[str, Any]
    ) -> asyncpg.Connection:
        connection = await self._connect_address(address, arguments)
        try:
            if not self._has_connected and await self._is_shared(connection, address, arguments):
                raise Broken(f"{self._name} {SHARED_SESSION_MESSAGE}")
        except BaseException:
            connection.terminate()
            raise
        self._has_connected = True
        return connection

    async def _connect_address(
        self, address: Address, arguments: dict[str, Any]
    ) -> asyncpg.Connection:
        options = self._options
        startup_parameters = {"application_name": self.application_name}
        if "options" in options:
            startup_parameters["options"] = options["options"]
        timeout = int(options.get("connect_timeout", 0))
        arguments = arguments | self._load_tls_arguments(address)
        arguments |= {
            "host": address.host,
            "port": address.port,
            "database": options.get("dbname"),
            "timeout": timeout if timeout > 0 else CONNECT_TIMEOUT_SECONDS,
            "server_settings": startup_parameters,
            **{name: options[name] for name in _FORWARDED_OPTIONS if name in options},
        }
        connection: asyncpg.Connection = await asyncpg.connect(**arguments)
        return connection

    def _load_tls_arguments(self, address: Address) -> dict[str, Any]:
        """The files are read for each connection, because certificates are renewed."""
        if address.is_socket:
            return {"ssl": False, "direct_tls": False}
        try:
            return build_tls_arguments(self._options)
        except Broken as error:
            if self._has_connected:  # a renewal may be in progress
                raise Unavailable(str(error)) from None
            raise

    async def _is_shared(
        self, connection: asyncpg.Connection, address: Address, arguments: dict[str, Any]
    ) -> bool:
        """Detect transaction pooling before any setting of ours can reach another client."""
        # A pooler announces a pid of its own.
        query = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
        if await connection.execute(query) == "SELECT 1":
            return False
        other = await self._connect_address(address, arguments)
        try:
            backend_pid = await _get_backend_pid(connection)
            for _ in range(POOLER_PROBE_COUNT):  # other clients' traffic can defeat one probe
                if await _get_backend_pid(other) == backend_pid:
                    return True
                if await _get_backend_pid(connection) != backend_pid:
                    return True
            return False
        finally:
            other.terminate()


async def _get_backend_pid(connection: asyncpg.Connection) -> int:
    """COPY returns a value without a prepared statement, which a shared session would lose."""
    output = BytesIO()
    await connection.copy_from_query("SELECT pg_backend_pid()", output=output)
    return int(output.getvalue())
