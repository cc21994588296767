import asyncio
import io
import re
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from tests.support import only_sqlite
from wake_daemon.http import transport
from wake_daemon.http.endpoints import ENDPOINTS
from wake_daemon.http.endpoints.base import ALL_ROLES
from wake_daemon.http.server import MAX_BODY_BYTES, create_app
from wake_daemon.services import tokens


@only_sqlite
async def test_documented_routes_require_token_with_tagged_role(http_client):
    paths = (await http_client("@bob", "GET /openapi.json"))["paths"]
    roles_by_route = {
        f"{method.upper()} {path}": operation.get("tags")
        for path in paths
        for method, operation in paths[path].items()
    }
    roles_by_route |= {
        "GET /v1/events": ["agent"],
        "POST /mcp": ["agent"],
        "GET /": None,
        "GET /x": None,
    }
    assert len(roles_by_route) > 30
    for request_line, role in roles_by_route.items():
        request_line = re.sub("{.*?}", "x", request_line)
        expected = 200 if request_line in ("GET /healthz", "GET /readyz") else 401
        for headers in ({}, {"Authorization": "Bearer wake_0"}):
            assert await http_client.get_status(None, request_line, headers=headers) == expected, (
                request_line
            )
        if role:
            for caller in ("metrics", "link", "operator" if role == ["agent"] else "@bob"):
                assert await http_client.get_status(caller, request_line) == 403, (
                    request_line,
                    caller,
                )
    for caller, request_line in (("@bob", "GET /metrics"), ("@bob", "POST /v1/session")):
        assert await http_client.get_status(caller, request_line) == 403


def test_every_route_declares_its_roles():
    assert create_app().routes == [endpoint.route for endpoint in ENDPOINTS]
    assert {endpoint.path for endpoint in ENDPOINTS if endpoint.is_public} == {
        "/healthz",
        "/readyz",
        "/assets/{name:path}",
    }
    for endpoint in ENDPOINTS:
        assert endpoint.is_public or set() < set(endpoint.roles) <= set(ALL_ROLES), endpoint.path


@only_sqlite
async def test_every_endpoint_rejects_undeclared_roles(http_client):
    for endpoint in ENDPOINTS:
        if not endpoint.is_public:
            request_line = f"{endpoint.method} {re.sub('{.*?}', 'x', endpoint.path)}"
            for role in set(ALL_ROLES) - set(endpoint.roles):
                caller = "@bob" if role == "agent" else role
                assert await http_client.get_status(caller, request_line) == 403, (
                    request_line,
                    role,
                )


async def test_tokens_are_hashed_revocable_and_expire(http_client, testbed):
    secret = await http_client.get_token("@bob")
    assert secret[5:] not in str(await testbed.run_sql("SELECT * FROM tokens", store="ledger"))
    await http_client("@bob", "GET /v1/messages")
    await tokens.revoke_tokens(testbed.team.stores, "@bob")
    await http_client("@bob", "GET /v1/messages", 401)

    await http_client.get_token("link")
    statuses = await asyncio.gather(
        *(http_client.get_status("link", "POST /v1/session") for _ in range(2))
    )
    assert statuses.count(200) == 1
    expired_link = await tokens.issue_token(testbed.team.stores, "link")
    await http_client("browser", "GET /v1/status")
    testbed.clock.advance(301)
    assert (
        await http_client.get_status(
            None, "POST /v1/session", headers={"Authorization": f"Bearer {expired_link.token}"}
        )
        == 401
    )
    testbed.clock.advance(14 * 86400)
    await http_client("browser", "GET /v1/status", 401)


@only_sqlite
async def test_host_and_origin_checks_use_reloaded_settings(http_client, testbed):
    foreign_headers = {"Host": "wake.example"}, {"Origin": "https://wake.example"}
    for headers in (*foreign_headers, {"Origin": "null"}):
        assert await http_client.get_status("operator", "POST /v1/pause", headers=headers) == 403
    assert not (await testbed.team.status()).paused
    testbed.daemon.stores.settings = replace(
        testbed.daemon.stores.settings, allow_hosts=("wake.example",)
    )
    for headers in (*foreign_headers, {"Origin": http_client.url}):
        assert await http_client.get_status("operator", "POST /v1/pause", headers=headers) == 200


async def open_connection(http_client, request=""):
    url = urlsplit(http_client.url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(request.encode())
    return reader, writer


@only_sqlite
async def test_oversized_body_returns_413(http_client):
    await http_client(
        "@alice", "POST /v1/messages", to="@bob", subject="The longest", body="é" * 1_000_000
    )
    request_head = await http_client.build_request_head("@alice", "POST /v1/messages")
    reader, writer = await open_connection(
        http_client, f"{request_head}Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n"
    )
    assert b" 413 " in await reader.readline()  # before the body is sent
    writer.close()
    chunked_body = {"data": io.BytesIO(b" " * (MAX_BODY_BYTES + 1)), "chunked": True}
    assert await http_client.get_status("@alice", "POST /v1/messages", **chunked_body) == 413


@only_sqlite
async def test_connection_is_aborted_after_header_timeout(http_client, monkeypatch):
    monkeypatch.setattr(transport, "CLIENT_TIMEOUT_SECONDS", 0.05)
    for request in ("", "GET /healthz HTTP/1.1\r\nHo"):
        reader, writer = await open_connection(http_client, request)
        with suppress(ConnectionResetError):
            assert await reader.read() == b""
        writer.close()


@only_sqlite
async def test_mcp_app_loads_after_import_failure(http_client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wake_daemon.mcp.http", None)
        assert await http_client.get_status("@bob", "POST /mcp", json={}) == 500
    assert await http_client.get_status(None, "GET /healthz") == 200
    assert await http_client.get_status("@bob", "POST /mcp", json={}) == 400
