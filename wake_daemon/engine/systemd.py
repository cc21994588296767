"""The sd_notify(3) protocol. Nothing is sent unless NOTIFY_SOCKET is set."""

import asyncio
import os
import socket
from contextlib import suppress

from wake_daemon.core.prompt import sanitize_line
from wake_daemon.engine.supervisor import Supervisor

STATUS_INTERVAL_SECONDS = 5.0


class SystemdNotifier:
    def __init__(self) -> None:
        # The variables are removed, so that child processes cannot notify in the daemon's name.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        pid, microseconds = os.environ.pop("WATCHDOG_PID", ""), os.environ.pop("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        has_watchdog = microseconds.isdecimal() and pid in ("", str(os.getpid()))
        self._watchdog_seconds = int(microseconds) / 1e6 if has_watchdog else 0

    def send_state(self, state: str) -> None:
        if self._address:
            # A full or missing socket must not stop deliveries.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client, suppress(OSError):
                client.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)

    async def report_status(self, daemon: Supervisor) -> None:
        """Send the status of `daemon` and the watchdog keep-alive, until cancelled.

        Only a stuck loop stops the keep-alive, since a restart cannot fix an unavailable store.
        """
        interval = STATUS_INTERVAL_SECONDS
        if self._watchdog_seconds:
            interval = min(interval, self._watchdog_seconds / 3)
        self.send_state("READY=1")
        try:
            while True:
                status = sanitize_line("; ".join(daemon.list_health_errors()) or "running", 300)
                is_alive = self._watchdog_seconds and not daemon.list_stuck_loops()
                self.send_state(f"STATUS={status}\nWATCHDOG=1" if is_alive else f"STATUS={status}")
                await asyncio.sleep(interval)
        finally:
            self.send_state("STOPPING=1")
