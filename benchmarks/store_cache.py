"""Keeps the large stores and their mail indexes between runs, and gives each run a copy."""

import os
import shutil

import asyncpg

from benchmarks import stores, support
from tests.support.postgres import PostgresServer
from wake_daemon.services.mail_indexing import update_index
from wake_daemon.store.db.postgres.dialect import translate_sql
from wake_daemon.store.graph.schema import INDEXES
from wake_daemon.store.mail_index.database import get_index_location


class PersistentServer(PostgresServer):
    """Keeps its databases in `directory`. Under root, the user `nobody` needs access to that."""

    def __init__(self, directory):
        super().__init__(durable=True)
        self.directory, self.user = directory, "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        if not self.directory.exists():
            self.directory.mkdir(parents=True)
            if self.user:
                shutil.chown(self.directory, self.user)
            self.run_tool("initdb", "-D", "data", "-U", "wake", "-A", "trust", "-E", "UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("fast")

    def get_url(self, database_name):
        return f"postgresql://wake@127.0.0.1:{self.port}/{database_name}"

    async def fetch_rows(self, database_name, sql):
        connection = await asyncpg.connect(self.get_url(database_name))
        try:
            return await connection.fetch(sql)
        finally:
            await connection.close()

    async def recreate_database(self, name, template="template1"):
        await self.fetch_rows("postgres", f"DROP DATABASE IF EXISTS {name}")
        await self.fetch_rows(
            "postgres", f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY file_copy"
        )
        return self.get_url(name)


async def build_mail_index(home, db):
    """Bring the mail index of `db` up to date, and return its location."""
    async with support.connect_team(home, db=str(db)) as team:
        await update_index(team.stores)
        return get_index_location(team.stores.settings)


async def copy_sqlite_store(shape, size, directory, home):
    """Copy the store and its mail index to `home`, and return the graph's path."""
    path = await stores.create_sqlite_store(shape, size, directory)
    index_path = await build_mail_index(directory, path)
    db = str(shutil.copy(path, home / "graph.sqlite"))
    (home / "state").mkdir(mode=0o700)
    async with support.connect_team(home, db=db) as team:
        shutil.copy(index_path, get_index_location(team.stores.settings))
    os.sync()  # or the first commit would wait for the whole copy
    return db


async def copy_postgres_store(shape, size, server, home):
    """Return the URL of a copy of the store. It replaces the previous copy."""
    name = f"{shape}_{size}_{stores.get_source_hash()}"
    if not await server.fetch_rows("postgres", f"SELECT FROM pg_database WHERE datname = '{name}'"):
        await stores.create_postgres_store(shape, size, await server.recreate_database("draft"))
        await server.fetch_rows("postgres", f"ALTER DATABASE draft RENAME TO {name}")
    for index_name, definition in INDEXES.items():
        statement = f"CREATE INDEX IF NOT EXISTS {index_name} ON {definition}"
        await server.fetch_rows(name, translate_sql(statement))
    await build_mail_index(home, server.get_url(name))
    return await server.recreate_database("measured", template=name)
