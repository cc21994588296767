"""The floor: a file event, a read, one synced commit and a signed POST, with no rules."""

import asyncio
import hmac
import os
import sys

import aiohttp
import apsw
import uvloop
from asyncinotify import Inotify, Mask

NEW_MAIL = """SELECT l.log_id, e.source FROM GraphLog l JOIN Edges e ON e.id = l.entity_id
    WHERE l.log_id > ? AND e.type = 'SENT_TO' ORDER BY l.log_id LIMIT 128"""


async def main(path, url):
    graph, ledger = apsw.Connection(path), apsw.Connection(f"{path}.floor")
    ledger.execute(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE sent (log, id UNIQUE)"
    ).fetchall()
    (cursor,) = graph.execute("SELECT max(log_id) FROM GraphLog").fetchone()
    changed, inotify = asyncio.Event(), Inotify()
    inotify.add_watch(path, Mask.ATTRIB)  # our writer touches the file after each commit
    asyncio.get_running_loop().add_reader(
        inotify.fd, lambda: (os.read(inotify.fd, 65536), changed.set())
    )

    async def post_event(message_id):
        body = b'{"sourceEventId":"%s"}' % message_id.encode()
        headers = {"Signature": hmac.digest(b"key", body, "sha256").hex()}
        async with session.post(url, data=body, headers=headers):
            pass

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        while await changed.wait():
            changed.clear()
            while rows := graph.execute(NEW_MAIL, (cursor,)).fetchall():
                with ledger:
                    ledger.executemany("INSERT INTO sent VALUES (?, ?)", rows)
                cursor = rows[-1][0]
                await asyncio.gather(*(post_event(message_id) for _, message_id in rows))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
