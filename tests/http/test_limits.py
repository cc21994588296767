"""One caller cannot exhaust the HTTP server, and the server outlasts a resource shortage."""

import json
import resource
import socket
import sys
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import wait_until

pytestmark = pytest.mark.slow
INITIALIZE_PARAMS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


class Server:
    """A running daemon, with a token for @alice, @bob and the operator."""

    def __init__(self, program, stack):
        program("agent", "add", "@alice", "@bob")
        callers = ("@alice", "@bob", "--operator")
        self.tokens = {caller: program("token", "create", caller)["token"] for caller in callers}
        self.daemon = program.start_daemon("--listen", "127.0.0.1:0")
        self.process = psutil.Process(self.daemon.pid)
        self._url = urlsplit(Path(program.state_dir, "daemon.url").read_text().split()[0])
        self._stack = stack

    def connect(self):
        connection = HTTPConnection(self._url.hostname, self._url.port, timeout=60)
        return self._stack.enter_context(closing(connection))

    def start_request(self, caller, method, path, body=None, headers=None, connection=None):
        connection = connection or self.connect()
        common_headers = {
            "Authorization": f"Bearer {self.tokens[caller]}",
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }
        connection.request(method, path, body, common_headers | (headers or {}))
        return connection

    def get_response(self, *args, **kwargs):
        return self._stack.enter_context(self.start_request(*args, **kwargs).getresponse())

    def assert_serves_alice(self):
        assert self.get_response("@alice", "GET", "/healthz").status == 200
        assert self.get_response("@alice", "GET", "/v1/messages").status == 200


class McpSession:
    def __init__(self, server, agent, connection=None):
        self._server, self._agent = server, agent
        self.connection = connection or server.connect()
        self.headers = {}
        response, _ = self.post_message(id=1, method="initialize", params=INITIALIZE_PARAMS)
        self.headers = {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}
        self.post_message(method="notifications/initialized")

    def post_message(self, **fields):
        body = json.dumps({"jsonrpc": "2.0", **fields})
        response = self._server.start_request(
            self._agent, "POST", "/mcp", body, self.headers, self.connection
        ).getresponse()
        return response, response.read()

    def call_tool(self, name, **arguments):
        params = {"name": name, "arguments": arguments}
        response, body = self.post_message(id=2, method="tools/call", params=params)
        assert response.status == 200, body
        return json.loads(body)["result"]["structuredContent"]


@pytest.fixture
def server(program):
    with ExitStack() as stack:
        yield Server(program, stack)


def test_event_streams_are_limited_per_agent(server):
    first_connection = server.connect()
    responses = [server.get_response("@bob", "GET", "/v1/events", connection=first_connection)]
    responses += [server.get_response("@bob", "GET", "/v1/events") for _ in range(599)]
    assert {response.status for response in responses} == {200, 429}
    assert "@bob" in json.load(responses[-1])["error"]
    server.assert_serves_alice()
    assert server.get_response("@bob", "GET", "/v1/messages").status == 200
    first_connection.close()
    wait_until(lambda: server.get_response("@bob", "GET", "/v1/events").status == 200)


def test_mcp_streams_are_limited_per_agent(server):
    connection, statuses = server.connect(), set()
    for _ in range(40):
        session = McpSession(server, "@bob", connection)
        statuses.add(server.get_response("@bob", "GET", "/mcp", headers=session.headers).status)
    assert statuses == {200, 429}


def test_idle_connections_are_limited_per_agent(server):
    for _ in range(600):
        response = server.get_response("@bob", "GET", "/v1/permissions")
        assert response.status == 200
        response.read()
    server.assert_serves_alice()


def test_incomplete_requests_are_limited_per_agent_and_time_out(server):
    connections = []
    for index in range(600):
        headers = {"Content-Length": "100"}
        connections.append(server.start_request("@bob", "POST", "/v1/messages", "{", headers))
        if index % 100 == 0:
            server.assert_serves_alice()
    assert connections[-1].getresponse().status == 429
    server.assert_serves_alice()
    assert connections[0].getresponse().status == 408


def test_idle_connection_stays_open_for_over_a_minute(server):
    connection = server.connect()
    server.get_response("@bob", "GET", "/v1/messages", connection=connection).read()
    time.sleep(62)
    assert server.get_response("@bob", "GET", "/v1/messages", connection=connection).status == 200


@pytest.mark.timeout(300)
def test_abandoned_mcp_sessions_use_bounded_memory(server):
    streaming_session = McpSession(server, "@bob")
    server.get_response("@bob", "GET", "/mcp", headers=streaming_session.headers)
    alice_session, connection = McpSession(server, "@alice"), server.connect()
    initial_rss = server.process.memory_info().rss
    for _ in range(3000):
        latest_session = McpSession(server, "@bob", connection)
    for _ in range(3000):
        latest_session.post_message(method="notifications/initialized")
    assert server.process.memory_info().rss - initial_rss < 30e6
    for session in (alice_session, streaming_session, latest_session):
        session.connection.close()  # it may have reached the keep-alive timeout
        assert session.call_tool("list_messages")["messages"] == []


@pytest.mark.parametrize("character", ["漢", "😀"])
def test_mcp_accepts_longest_body_with_every_character_escaped(server, character):
    session = McpSession(server, "@alice")
    result = session.call_tool("add_message", to="@bob", subject="hi", body=character * 1_000_000)
    assert result["status"] == "sent"


def test_metric_labels_contain_no_command_output(server, program):
    program("subscribe", "@bob", "--exec", "sh -c 'echo bad key SECRET >&2; exit 1'")
    program("send", "--as", "@alice", "--to", "@bob", "--subject", "hi")

    def get_metrics_with_attempt():
        text = server.get_response("--operator", "GET", "/metrics").read().decode()
        return text if "wake_attempts_total{" in text else None

    metrics = wait_until(get_metrics_with_attempt)
    assert "SECRET" not in metrics
    assert 'reason="exit status 1"' in metrics


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux only")
def test_server_recovers_from_file_descriptor_exhaustion(server):
    server.assert_serves_alice()  # it has finished starting
    original_limits = server.process.rlimit(resource.RLIMIT_NOFILE)
    server.process.rlimit(resource.RLIMIT_NOFILE, (3, original_limits[1]))
    connection = server.start_request("@alice", "GET", "/v1/messages")
    wait_until(lambda: "HTTP server" in server.daemon.log.read_text())
    server.process.rlimit(resource.RLIMIT_NOFILE, original_limits)
    assert connection.getresponse().status == 200
    assert "Too many open files" in server.daemon.log.read_text()


def test_listen_error_does_not_suggest_second_daemon(program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        error = program.expect_refusal("run", "--listen", f"127.0.0.1:{listener.getsockname()[1]}")
    assert "one daemon" in error and "--listen off" not in error
