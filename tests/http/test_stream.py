import asyncio
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from tests.http.conftest import read_next_event
from tests.support import only_sqlite
from wake_daemon.http import event_stream, transport
from wake_daemon.services import tokens


async def test_stream_resumes_from_last_event_id(http_client, testbed):
    async def send_message(to):
        return (await testbed.alice.send(to, "a\n\nid: 0\ndata: {}")).message_id

    await send_message("@bob")
    async with await http_client.send_request("@bob", "GET /v1/events") as response:
        assert response.content_type == "text/event-stream"
        await send_message("@carol")
        first, second = await send_message("@bob"), await send_message("@bob")
        log_id, _, envelope = await read_next_event(response)
        assert (envelope["sourceEventId"], envelope["logId"]) == (first, int(log_id))
    third = await send_message("AGENT:*")
    async with await http_client.send_request(
        "@bob", "GET /v1/events?since=0", {"Last-Event-ID": log_id}
    ) as resumed:
        assert [(await read_next_event(resumed)).data["sourceEventId"] for _ in "12"] == [
            second,
            third,
        ]
    async with await http_client.send_request("@bob", "GET /v1/events?since=999999") as past_end:
        assert (await read_next_event(past_end)).type == "gap"


@only_sqlite
@pytest.mark.parametrize("mail", [True, False])
async def test_token_revocation_ends_event_stream(http_client, testbed, monkeypatch, mail):
    monkeypatch.setattr(event_stream, "PING_INTERVAL_SECONDS", 1000 if mail else 0.02)
    async with await http_client.send_request("@bob", "GET /v1/events") as response:
        await tokens.revoke_tokens(testbed.team.stores, "@bob")
        if mail:
            await testbed.alice.send("@bob", "Too late")
        assert await read_next_event(response) is None


@only_sqlite
async def test_stalled_reader_is_aborted_and_resumes_without_loss(
    http_client, testbed, monkeypatch
):
    disconnected, original_connection_lost = asyncio.Event(), transport.Connection.connection_lost
    original_connection_made = transport.Connection.connection_made

    def shrink_send_buffer(self, socket_transport):  # the default buffer holds megabytes
        socket_transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )
        original_connection_made(self, socket_transport)
        self.restart_timer(100)  # only the write timeout is under test

    monkeypatch.setattr(transport, "CLIENT_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(transport.Connection, "connection_made", shrink_send_buffer)
    monkeypatch.setattr(
        transport.Connection,
        "connection_lost",
        lambda *args: (original_connection_lost(*args), disconnected.set()),
    )
    sent = await asyncio.gather(*(testbed.alice.send("@bob", "x" * 200) for _ in range(300)))
    loop, url = asyncio.get_running_loop(), urlsplit(http_client.url)
    request_head = await http_client.build_request_head("@bob", "GET /v1/events?since=0")
    with socket.socket() as stalled_socket:
        stalled_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled_socket.connect((url.hostname, url.port))
        stalled_socket.sendall(f"{request_head}\r\n".encode())
        await disconnected.wait()
        stalled_socket.setblocking(False)
        received = b""
        with suppress(ConnectionResetError):
            while chunk := await loop.sock_recv(stalled_socket, 65536):
                received += chunk
    complete_frames = [frame for frame in received.split(b"\n\n")[:-1] if b"\ndata: " in frame]
    assert 0 < len(complete_frames) < len(sent)
    monkeypatch.setattr(transport, "CLIENT_TIMEOUT_SECONDS", 100)
    log_id = complete_frames[-1].rpartition(b"id: ")[2].split()[0].decode()
    async with await http_client.send_request(
        "@bob", "GET /v1/events", {"Last-Event-ID": log_id}
    ) as response:
        for item in sent[len(complete_frames) :]:
            assert (await read_next_event(response)).data["sourceEventId"] == item.message_id


@only_sqlite
@pytest.mark.slow
async def test_token_revocation_ends_mcp_stream(http_client, testbed):
    headers = {"Accept": "application/json, text/event-stream"}
    client = {"name": "test", "version": "1"}
    params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    initialize_params = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}
    async with await http_client.send_request(
        "@bob", "POST /mcp", headers, json=initialize_params
    ) as response:
        headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
    async with await http_client.send_request("@bob", "GET /mcp", headers) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        await tokens.revoke_tokens(testbed.team.stores, "@bob")
        assert await read_next_event(response) is None
