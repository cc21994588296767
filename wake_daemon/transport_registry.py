"""The table of transports, and the router that selects one for a destination.

To add a transport, subclass `Transport` and add it to `TRANSPORT_FACTORIES`. Its row in
`TRANSPORT_TRAITS` (core/delivery.py) makes it known to the lower layers.

Importing this module imports every transport, including aiohttp. Only `run` and `doctor` do so.
"""

import errno
from collections.abc import Callable

from wake_daemon.core.delivery import Destination, Outcome, OutcomeKind, Wake
from wake_daemon.core.errors import Refused, Unavailable, WakeError
from wake_daemon.core.prompt import quote_text
from wake_daemon.engine import piggyback
from wake_daemon.harnesses.registry import SCREEN_PROFILES
from wake_daemon.harnesses.transport import HarnessTransport
from wake_daemon.neo import transports as neo_transports
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport, create_outcome
from wake_daemon.transports.command import CommandTransport
from wake_daemon.transports.stdout import StdoutTransport
from wake_daemon.transports.tmux.transport import TmuxTransport
from wake_daemon.transports.webhook import WebhookTransport

TRANSPORT_FACTORIES: dict[str, Callable[[Stores], Transport]] = {
    "webhook": WebhookTransport,
    "command": CommandTransport,
    "stdout": StdoutTransport,
    "harness": lambda stores: HarnessTransport(stores, piggyback.claim_events),
    "tmux": lambda stores: TmuxTransport(stores, SCREEN_PROFILES),
    "webhookUrl": neo_transports.WebhookUrlTransport,
    "codex-app-server": neo_transports.CodexAppServerTransport,
    "opencode-server": neo_transports.OpenCodeServerTransport,
    "osascript": neo_transports.OsascriptTransport,
    "test": neo_transports.LogTransport,
}
UNKNOWN_TRANSPORT_RETRY_SECONDS = 300
REFUSED_RETRY_SECONDS = 30
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class TransportRouter(Transport):
    """Delegates each call to the transport that `destination.adapter` names."""

    def __init__(self, stores: Stores) -> None:
        self._transports = {name: create(stores) for name, create in TRANSPORT_FACTORIES.items()}

    async def send_wake(self, wake: Wake) -> Outcome:
        name = wake.destination.adapter
        if name not in self._transports:
            return create_outcome(
                OutcomeKind.HELD,
                "we have no adapter",
                quote_text(name, 40),
                UNKNOWN_TRANSPORT_RETRY_SECONDS,
            )
        try:
            return await self._transports[name].send_wake(wake)
        except Unavailable as error:
            return Outcome(OutcomeKind.HELD, str(error))
        except Refused as error:
            return Outcome(OutcomeKind.HELD, str(error), REFUSED_RETRY_SECONDS)
        except OSError as error:
            if error.errno not in _RESOURCE_ERRNOS:
                raise
            return create_outcome(OutcomeKind.RETRY, "out of resources", error.strerror)

    async def check_route(self, agent: str, destination: Destination) -> str | None:
        name = destination.adapter
        if name not in self._transports:
            return f"we have no adapter {name[:40]!r}; subscribe with another"
        try:
            return await self._transports[name].check_route(agent, destination)
        except WakeError as error:
            return str(error)

    async def observe_turns(self) -> float:
        return min([await transport.observe_turns() for transport in self._transports.values()])

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.close()
