"""The protocol that every transport implements. The hook imports this package: keep it light."""

from typing import Protocol

from wake_daemon.core.delivery import Destination, Outcome, OutcomeKind, Wake
from wake_daemon.store.stores import Stores


class Transport(Protocol):
    """One way to deliver a wake. A subclass inherits every method except `send_wake`."""

    _stores: Stores

    def __init__(self, stores: Stores) -> None:
        self._stores = stores

    async def send_wake(self, wake: Wake) -> Outcome:
        """Make one attempt, with a timeout. The dispatcher schedules any retry.

        Report a failure as an outcome, or raise `Refused` if the destination cannot be served as
        configured, which holds the route's events.
        On cancellation, release every process and descriptor of the attempt.
        """

    async def check_route(self, agent: str, destination: Destination, /) -> str | None:
        """Return why a wake would not arrive and how to fix that, or None. Send no wake.

        The message of a raised `WakeError` counts as that result.
        """
        return None

    async def observe_turns(self) -> float:
        """Record the progress of accepted wakes. Return the seconds until the next call."""
        return 3600

    async def close(self) -> None:
        """Release the resources that outlive an attempt."""
        return


def create_outcome(
    kind: OutcomeKind, label: str, detail: object = "", retry_after: float | None = None
) -> Outcome:
    """Return an outcome with the reason `label: detail`. Only `label` reaches the metrics."""
    return Outcome(kind, f"{label}: {detail}" if detail else label, retry_after, label=label)
