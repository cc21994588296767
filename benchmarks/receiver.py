"""A webhook receiver with minimal overhead, so that the senders are what is measured.

`GET /N/PREFIX` waits until N events have been posted under /PREFIX, then returns and
clears those arrivals. The monotonic clock is the same for every process.
"""

import asyncio
import json
import time
from collections import Counter, defaultdict

import uvloop

arrivals, event_counts, waiters = defaultdict(list), Counter(), {}


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        while (start := self.buffer.find(b"\r\n\r\n") + 4) > 3:
            headers = self.buffer[:start].lower()
            length = int(headers.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            if len(self.buffer) < start + length:
                return
            method, path = headers.decode().split(" ", 2)[:2]
            count = self.buffer.count(b'"sourceEventId"', start, start + length) or 1
            del self.buffer[: start + length]
            if method == "post":
                prefix = path.split("/")[1]
                arrivals[prefix].append((time.monotonic(), count))
                event_counts[prefix] += count
                self.send_response(b"")
            else:
                _, expected_count, prefix = path.split("/")
                waiters[prefix] = int(expected_count), self
            if prefix in waiters and event_counts[prefix] >= waiters[prefix][0]:
                event_counts[prefix] = 0
                waiters.pop(prefix)[1].send_response(json.dumps(arrivals.pop(prefix, [])).encode())

    def send_response(self, body):
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


async def main():
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", 0, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
