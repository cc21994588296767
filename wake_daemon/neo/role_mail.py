"""Writes the receipts of the messages that Neo sends to a role, since Neo knows no members."""

from wake_daemon.core.times import format_iso, get_aligned_delay
from wake_daemon.engine.supervisor import Loop
from wake_daemon.store.graph import neo, roles
from wake_daemon.store.stores import Stores

INTERVAL_SECONDS = 1.0
COMMIT_DELAY_SECONDS = 60.0  # a message can be committed this long after its `sentAt`
# Neo's decay can delete a receipt after 80 days, and its message must not be delivered again.
MAX_AGE_SECONDS = 30 * 86_400.0


class RoleMailLoop(Loop):
    def __init__(self, stores: Stores) -> None:
        super().__init__("rolemail", self.run_step)
        self._stores = stores
        self._scan_starts: dict[str, float] = {}  # by role; older messages have been checked

    async def run_step(self) -> float:
        graph, now = self._stores.graph, self._stores.clock.get_time()
        role_names = list(await graph.run_short_read(roles.load_roles))
        for role in role_names:
            since = format_iso(self._scan_starts.get(role, now - MAX_AGE_SECONDS))
            if await graph.run_read(neo.list_undelivered_mail, role, since):
                await graph.run_write(neo.deliver_role_mail, role, since)
        self._scan_starts = dict.fromkeys(role_names, now - COMMIT_DELAY_SECONDS)
        return get_aligned_delay(self._stores.clock.get_time(), INTERVAL_SECONDS)
