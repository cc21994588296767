"""Opens the mail index at its first use, and again after its file was deleted."""

import asyncio
import os
from contextlib import suppress
from hashlib import sha256

from wake_daemon.config.settings import Settings
from wake_daemon.store.db import Database, open_database
from wake_daemon.store.db.lazy import LazyDatabase
from wake_daemon.store.mail_index.schema import MAIL_INDEX


def get_index_location(settings: Settings) -> str:
    """A file is named after its graph, so that `--db OTHER` does not replace a daemon's index."""
    if settings.is_clustered:
        return settings.db
    graph_key = sha256(os.fsencode(os.path.realpath(settings.db))).hexdigest()[:8]
    return os.path.join(settings.state_dir, f"mail-index-{graph_key}.sqlite")


class MailIndexDatabase(LazyDatabase):
    def __init__(self, settings: Settings) -> None:
        self._location, self._is_file = get_index_location(settings), not settings.is_clustered
        super().__init__(self._location, MAIL_INDEX, self._find_database)
        self._database: Database | None = None
        self._has_tables = False
        self._open_lock = asyncio.Lock()
        self.update_lock = asyncio.Lock()  # concurrent updates would compute the same batch

    async def _find_database(self, create: bool) -> Database | None:
        async with self._open_lock:
            if self._database and self._database.is_replaced():
                await self.close()
            if self._database is None:
                if self._is_file and not create and not os.path.exists(self._location):
                    return None
                self._database = await open_database(self._location, MAIL_INDEX)
            if not self._has_tables and await self._database.needs_migration():
                if not create:
                    return None
                await self._database.migrate_schema()
            self._has_tables = True
            return self._database

    async def delete_file(self) -> None:
        await self.close()
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                os.remove(self._location + suffix)

    async def close(self) -> None:
        database, self._database, self._has_tables = self._database, None, False
        if database:
            await database.close()
