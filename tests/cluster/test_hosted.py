"""A real PostgreSQL as it is hosted: with TLS, server-side timeouts, or PgBouncer in front."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import asyncpg
import pytest

from tests.support import require_program, wait_until
from tests.support.network import create_certificate, run_server
from tests.support.postgres import PostgresServer, find_free_port
from wake_daemon.core.errors import Unavailable, WakeError
from wake_daemon.store.db import open_database
from wake_daemon.store.graph.schema import GRAPH

pytestmark = pytest.mark.slow
IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


async def fetch_value(url, sql):
    database = await open_database(url, GRAPH)
    try:
        return await database.run_short_read(lambda tx: tx.fetch_value(sql))
    finally:
        await database.close()


def run_psql(url, sql):
    command = [require_program("psql"), url, "--no-align", "--tuples-only", "--command", sql]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def subscribe_bob(program, receiver):
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", receiver.url, "--window", 0)


def assert_wake_arrives(program, receiver):
    sent = program("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
    wait_until(lambda: sent["messageId"] in receiver.source_ids)


@pytest.fixture(scope="module")
def tls_server():
    """Its certificate names only localhost. The role `client` needs a client certificate."""
    with PostgresServer() as server:
        directory = Path(server.directory)
        server.certificate = create_certificate(directory, "server", "DNS:localhost")
        server.client_certificate = create_certificate(directory, "client", "DNS:client")
        if server.user:
            shutil.chown(server.certificate.key_path, server.user)
        server.url = server.create_database()
        run_psql(server.url, "CREATE ROLE client LOGIN")
        with (directory / "data/postgresql.conf").open("a") as file:
            file.write("ssl = on\nssl_cert_file = '../server.crt'\n")
            file.write("ssl_key_file = '../server.key'\nssl_ca_file = '../client.crt'\n")
        rules = "hostssl all client all cert\nhost all wake all trust\nlocal all wake trust\n"
        (directory / "data/pg_hba.conf").write_text(rules)
        server.stop()
        server.start()
        server.url = server.url.replace("127.0.0.1", "localhost")
        yield server


def test_wake_arrives_with_verify_full(program, receiver, tls_server):
    program.db = f"{tls_server.url}?sslmode=verify-full&sslrootcert={tls_server.certificate.path}"
    subscribe_bob(program, receiver)
    program.start_daemon()
    assert_wake_arrives(program, receiver)
    query = """SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
        WHERE application_name = 'wake-daemon'"""
    assert run_psql(tls_server.url, query) == "t"


@pytest.mark.parametrize("query", ["sslmode=verify-full", "sslrootcert=system"])
async def test_system_authorities_verify_certificate_and_host(tls_server, monkeypatch, query):
    url = f"{tls_server.url}?{query}"
    with pytest.raises(WakeError, match=r"failed verification: self-signed.*sslrootcert"):
        await fetch_value(url, IS_ENCRYPTED)
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_server.certificate.path))
    assert await fetch_value(url, IS_ENCRYPTED)
    with pytest.raises(WakeError, match="mismatch"):
        await fetch_value(url.replace("localhost", "127.0.0.1"), IS_ENCRYPTED)


@pytest.mark.parametrize("mode", ["disable", "allow", "prefer", "require"])
async def test_sslmode_encrypts_as_psql_does(tls_server, mode):
    url = f"{tls_server.url}?sslmode={mode}"
    assert await fetch_value(url, IS_ENCRYPTED) == (run_psql(url, IS_ENCRYPTED) == "t")


async def test_default_root_certificate_makes_require_verify(tls_server, home):
    (home / ".postgresql").mkdir()
    shutil.copy(tls_server.client_certificate.path, home / ".postgresql/root.crt")
    with pytest.raises(WakeError, match="failed verification"):
        await fetch_value(f"{tls_server.url}?sslmode=require", IS_ENCRYPTED)


@pytest.mark.parametrize("mode", ["prefer", "require"])
async def test_client_certificate_authenticates(tls_server, mode):
    path, key_path = tls_server.client_certificate
    url = f"{tls_server.url}?user=client&sslmode={mode}&sslcert={path}&sslkey={key_path}"
    assert await fetch_value(url, "SELECT current_user") == "client"


@pytest.mark.parametrize(
    ("query", "setting", "expected"),
    [
        ("connect_timeout=10&channel_binding=prefer&gssencmode=disable", "jit", "off"),
        ("application_name=team+a&client_encoding=LATIN1", "application_name", "team+a"),
        ("options=-c%20search_path%3Dteam", "search_path", "team"),
        ("keepalives=1&keepalives_idle=33", "tcp_keepalives_idle", "33"),
        ("host={directory}&sslmode=verify-ca", "tcp_keepalives_idle", "0"),  # 0 on a socket
    ],
)
async def test_url_that_psql_accepts_works(tls_server, query, setting, expected):
    url = f"{tls_server.url}?{query.format(directory=tls_server.directory)}"
    assert run_psql(url, "SELECT 1") == "1"
    assert await fetch_value(url, f"SELECT current_setting('{setting}')") == expected


async def test_unresponsive_and_closed_hosts_are_skipped(tls_server):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        ports = unresponsive.getsockname()[1], find_free_port(), tls_server.port
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        url = f"postgresql://wake@{hosts}/postgres?connect_timeout=1&target_session_attrs=primary"
        assert await fetch_value(url, "SELECT inet_server_port()") == tls_server.port


@pytest.mark.parametrize("sqlstate", ["55P03", "57014", "57P05", "25P03", "25P04"])
async def test_each_server_timeout_is_an_outage(tls_server, sqlstate):
    with pytest.raises(Unavailable):
        await fetch_value(tls_server.url, f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$")


@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
async def test_daemon_waits_out_timeouts(program, receiver, postgres_server, setting):
    program.db = postgres_server.create_database()
    subscribe_bob(program, receiver)
    daemon_url = f"{program.db}?options=-c{setting}%3D300%20-cidle_session_timeout%3D700"
    holder = await asyncpg.connect(program.db)
    await holder.execute("BEGIN; LOCK SchemaVersion")
    log_path = program.directory / "daemon.log"
    with log_path.open("w") as log:
        environment = program.build_environment(db=daemon_url)
        daemon = subprocess.Popen([*program.command, "run"], env=environment, stderr=log)
    program.processes.append(daemon)

    def wait_for_log(text):
        wait_until(lambda: text in log_path.read_text() or daemon.poll() is not None)
        assert daemon.poll() is None, log_path.read_text()

    wait_for_log("waiting for a store")
    assert "timeout" in program.expect_refusal("status", db=daemon_url)
    await holder.execute("COMMIT")
    wait_for_log('"running"')
    await holder.execute("BEGIN; LOCK GraphLog, routes")
    wait_for_log("waiting for a resource")
    await holder.close()
    assert_wake_arrives(program, receiver)
    wait_for_log("available again")


@contextmanager
def run_pgbouncer(server, log_path, settings=""):
    """Yield the URL of a new database behind PgBouncer."""
    port, directory = find_free_port(), Path(server.directory)
    (directory / "users.txt").write_text('"wake" "hunter2"\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_file = users.txt\n{settings}\n"
    )
    argv = [require_program("pgbouncer"), "pgbouncer.ini"]
    with run_server(argv, port, log_path, cwd=directory, user=server.user):
        name = server.create_database().rpartition("/")[2]
        yield f"postgresql://wake:hunter2@127.0.0.1:{port}/{name}"


def test_wake_arrives_through_pgbouncer_by_notification(
    program, receiver, postgres_server, tmp_path
):
    with run_pgbouncer(postgres_server, tmp_path / "log") as program.db:
        subscribe_bob(program, receiver)
        program.start_daemon(poll=60)  # longer than the test waits for a wake
        for _ in range(2):
            assert_wake_arrives(program, receiver)


@pytest.mark.parametrize(
    "settings",
    [
        "pool_mode = transaction",
        "pool_mode = transaction\nserver_round_robin = 1",
        "pool_mode = statement",
    ],
)
def test_pgbouncer_that_shares_sessions_is_refused(program, postgres_server, tmp_path, settings):
    with run_pgbouncer(postgres_server, tmp_path / "log", settings) as program.db:
        for args in (("agent", "add", "@alice"), ("status",), ("run",)):
            assert "pool_mode = session" in program.expect_refusal(*args)
        assert run_psql(program.db, "SHOW enable_seqscan") == "on"
