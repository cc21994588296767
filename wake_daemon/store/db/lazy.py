"""A store that is opened at its first use. While absent it reads as empty; a change creates it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

from wake_daemon.core.errors import Unavailable
from wake_daemon.store.db.base import Database, Operation, P, Schema, T
from wake_daemon.store.db.sqlite import Connection

_empty_images: dict[str, bytes] = {}  # by schema name; the migrations take tens of milliseconds


class LazyDatabase(Database):
    """Delegates each call to the result of `find_store`, whose argument is whether to create it."""

    def __init__(
        self,
        location: str,
        schema: Schema,
        find_store: Callable[[bool], Awaitable[Database | None]],
    ) -> None:
        super().__init__(location, schema)
        self._find_store = find_store

    async def open_connection(self) -> None:
        await self._find_store(False)

    async def verify_integrity(self) -> None:
        if store := await self._find_store(False):
            await store.verify_integrity()

    @asynccontextmanager
    async def _open_empty_store(self) -> AsyncIterator[Connection]:
        connection = Connection(":memory:")
        with closing(connection.raw):
            if image := _empty_images.get(self.schema.name):
                connection.raw.deserialize("main", image)
            else:
                await self.apply_migrations(connection)
                _empty_images[self.schema.name] = connection.raw.serialize("main")
            yield connection

    async def run_read(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if store := await self._find_store(False):
            return await store.run_read(operation, *args, **kwargs)
        async with self._open_empty_store() as connection:
            return await operation(connection, *args, **kwargs)

    async def run_short_read(
        self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        store = await self._find_store(False)
        read = store.run_short_read if store else self.run_read
        return await read(operation, *args, **kwargs)

    async def run_write(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do a dry run first: an `operation` that is refused or changes no row creates nothing."""
        if not (store := await self._find_store(False)):
            async with self._open_empty_store() as connection:
                change_count = connection.raw.total_changes()
                result = await operation(connection, *args, **kwargs)
                if connection.raw.total_changes() == change_count:
                    return result
            store = await self._find_store(True)
        assert store
        return await store.run_write(operation, *args, **kwargs)

    async def watch_changes(
        self, on_change: Callable[[], None], poll_seconds: float, use_events: bool
    ) -> None:
        while True:
            on_change()
            with suppress(Unavailable):
                if store := await self._find_store(False):
                    break
            await asyncio.sleep(poll_seconds)
        await store.watch_changes(on_change, poll_seconds, use_events)
