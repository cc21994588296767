"""Commit notifications without inotify."""

import asyncio
import os
import socket
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import only_sqlite
from wake_daemon.store.db import commit_sockets, open_database
from wake_daemon.store.db.commit_sockets import CommitChannel
from wake_daemon.store.graph.schema import GRAPH


@pytest.fixture(autouse=True)
def socket_directory(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:  # a socket's path must be short
        monkeypatch.setattr(commit_sockets, "PARENT_DIRECTORY", parent)
        yield Path(parent, f"wake-daemon-{os.getuid()}")


def is_notified(commit_socket):
    try:
        return bool(os.read(commit_socket.fd, 1))
    except BlockingIOError:
        return False


@only_sqlite
async def test_commit_reaches_every_watcher_before_the_poll(testbed, db, socket_directory):
    databases = [await open_database(db, GRAPH) for _ in range(2)]
    changes = [asyncio.Queue() for _ in databases]
    watchers = [
        asyncio.create_task(database.watch_changes(lambda q=queue: q.put_nowait(1), 1e6, False))
        for database, queue in zip(databases, changes, strict=True)
    ]
    async with asyncio.timeout(30):
        for queue in changes:
            await queue.get()  # the initial version
        await testbed.alice.send("@bob", "Hello")
        for queue in changes:
            await queue.get()
    for watcher, database in zip(watchers, databases, strict=True):
        watcher.cancel()
        await asyncio.wait([watcher])
        await database.close()
    assert not list(socket_directory.iterdir())


def test_notification_skips_other_files_and_optionally_own_sockets():
    writer = CommitChannel((1, 2))
    with (
        closing(writer.open_socket()) as own,
        closing(CommitChannel((1, 2)).open_socket()) as peer,
        closing(CommitChannel((1, 0x22)).open_socket()) as unrelated,
    ):
        writer.notify_sockets(includes_own=False)
        assert list(map(is_notified, (own, peer, unrelated))) == [False, True, False]
        writer.notify_sockets(includes_own=True)
        assert list(map(is_notified, (own, peer, unrelated))) == [True, True, False]


def test_stopped_watcher_blocks_nobody_and_dead_socket_is_removed(socket_directory):
    channel = CommitChannel((1, 2))
    with closing(channel.open_socket()) as stopped:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as killed:
            killed.bind(str(socket_directory / "1-2-killed"))
        for _ in range(1_000):
            channel.notify_sockets(includes_own=True)
        assert is_notified(stopped)
        assert len(list(socket_directory.iterdir())) == 1


def test_directory_that_others_can_write_is_not_used(socket_directory):
    channel = CommitChannel((1, 2))
    with closing(channel.open_socket()) as watcher:
        socket_directory.chmod(0o777)
        channel.notify_sockets(includes_own=True)
        assert not is_notified(watcher)
        with pytest.raises(PermissionError):
            channel.open_socket()
