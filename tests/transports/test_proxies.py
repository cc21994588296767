"""Webhooks through a proxy and over TLS."""

import pytest

from tests.support import only_sqlite, require_program, wait_until
from tests.support.network import create_certificate, create_tls_receiver, run_server
from tests.support.postgres import find_free_port
from wake_daemon.core.delivery import Destination
from wake_daemon.core.errors import Refused
from wake_daemon.transports import proxies
from wake_daemon.transports.webhook import WebhookTransport

PROXY_URL = "http://127.0.0.1:3128"
PROXIED_HOST = "receiver.invalid"  # only the test's proxy resolves it
PASSWORD = "hunter2"


@pytest.mark.parametrize(
    ("variables", "scheme", "expected"),
    [
        ({}, "http", None),
        ({"HTTP_PROXY": PROXY_URL}, "https", None),
        ({"HTTPS_PROXY": PROXY_URL, "ALL_PROXY": "socks5://a"}, "https", "HTTPS_PROXY"),
        ({"http_proxy": "127.0.0.1:3128", "HTTP_PROXY": "b"}, "http", "http_proxy"),
        ({"https_proxy": "", "all_proxy": PROXY_URL}, "https", "all_proxy"),
    ],
)
def test_proxy_is_selected_by_scheme(monkeypatch, variables, scheme, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = proxies.select_proxy(f"{scheme}://{PROXIED_HOST}/wake")
    assert proxy == (expected and (expected, PROXY_URL))


@pytest.mark.parametrize(
    ("no_proxy", "direct_hosts", "proxied_hosts"),
    [
        ("", ["localhost", "A.localhost.", "127.8.0.1:80", "0.0.0.0"], ["localhost.test", "b"]),
        ("", ["127.1", "[::1]", "[::ffff:127.0.0.1]", "alias"], ["[2001:db8::1]", "comment"]),
        ("*", ["a.test", "192.0.2.1"], []),
        ("a.test, .B.test *.c.test", ["a.test", "x.a.test", "b.test", "x.c.test"], ["xa.test"]),
        ("a.test:81,b.test:80", ["a.test:81", "b.test"], ["a.test", "b.test:81"]),
        ("192.0.2.0/25,2.200", ["192.0.2.1"], ["192.0.2.200"]),
        ("2001:db8::80,[2001:db8::2]:80", ["[2001:db8::80]", "[2001:db8::2]"], ["[2001:db8::3]"]),
    ],
)
def test_loopback_and_no_proxy_hosts_are_direct(
    monkeypatch, tmp_path, no_proxy, direct_hosts, proxied_hosts
):
    (tmp_path / "hosts").write_text("127.0.1.1 machine alias # comment\n192.0.2.1 b\n")
    monkeypatch.setattr(proxies, "HOSTS_PATH", tmp_path / "hosts")
    monkeypatch.setenv("http_proxy", PROXY_URL)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    hosts = direct_hosts + proxied_hosts
    assert [host for host in hosts if proxies.select_proxy(f"http://{host}/")] == proxied_hosts


@pytest.mark.parametrize("url", ["socks5://a:{}@b", "http://a:{}/x@b", "http://a:{}€@b"])
def test_unusable_proxy_is_refused_without_its_password(monkeypatch, url):
    monkeypatch.setenv("ALL_PROXY", url.format(PASSWORD))
    with pytest.raises(Refused, match="ALL_PROXY must be") as refusal:
        proxies.select_proxy(f"http://{PROXIED_HOST}")
    assert PASSWORD not in str(refusal.value)


@pytest.fixture
def certificate(tmp_path):
    return create_certificate(tmp_path, "receiver", f"DNS:{PROXIED_HOST},IP:127.0.0.1")


@pytest.fixture
def tls_receiver(certificate):
    with create_tls_receiver(certificate) as receiver:
        yield receiver


async def check_url(testbed, url):
    transport = WebhookTransport(testbed.team.stores)
    problem = await transport.check_route("@bob", Destination("webhook", url, {}))
    await transport.close()
    return problem


@only_sqlite
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_check_verifies_certificate_without_request(
    testbed, monkeypatch, certificate, tls_receiver, variable
):
    problem = await check_url(testbed, tls_receiver.url)
    assert "the certificate of 127.0.0.1" in problem and "self-signed" in problem
    monkeypatch.setenv(variable, str(certificate.path))
    monkeypatch.setenv("CURL_CA_BUNDLE", str(certificate.path.with_name("absent")))
    assert await check_url(testbed, tls_receiver.url) is None
    assert "mismatch" in await check_url(
        testbed, tls_receiver.url.replace("127.0.0.1", "localhost")
    )
    assert tls_receiver.posts == []


@pytest.fixture
def proxy_port(tmp_path):
    """Run Tinyproxy with its own /etc/hosts. Its log is `proxy.log`."""
    port = find_free_port()
    (tmp_path / "hosts").write_text(f"127.0.0.1 {PROXIED_HOST}\n")
    (tmp_path / "proxy.conf").write_text(
        f"Port {port}\nListen 127.0.0.1\nBasicAuth wake {PASSWORD}\nLogLevel Connect\n"
    )
    script = 'mount --bind hosts /etc/hosts && exec "$0" -d -c proxy.conf'
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with run_server(
        [*argv, require_program("tinyproxy")], port, tmp_path / "proxy.log", cwd=tmp_path
    ):
        yield port


def format_proxied_url(receiver):
    return receiver.url.replace("127.0.0.1", PROXIED_HOST)


@pytest.mark.slow
def test_wakes_pass_real_proxy_except_on_loopback(
    program, home, tmp_path, monkeypatch, proxy_port, receiver, tls_receiver, certificate
):
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://wake:{PASSWORD}@127.0.0.1:{proxy_port}")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
    (home / ".netrc").write_text("default login wake password private\n")
    program("agent", "add", "@alice", "@bob")
    for url in (format_proxied_url(receiver), format_proxied_url(tls_receiver), receiver.url):
        program("subscribe", "@bob", "--webhook", url)
    program.start_daemon()
    result = program.run_command("doctor")
    assert result.returncode == 0 and receiver.posts == tls_receiver.posts == [], result.stdout

    program("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
    wait_until(lambda: len(receiver.posts) == 2 and tls_receiver.posts)
    for post in receiver.posts + tls_receiver.posts:
        assert "Authorization" not in post.headers and "Proxy-Authorization" not in post.headers
    proxy_log = (tmp_path / "proxy.log").read_text()
    assert f"POST {format_proxied_url(receiver)}" in proxy_log
    assert f"CONNECT {PROXIED_HOST}" in proxy_log and receiver.url not in proxy_log


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("is_running", [True, False])
def test_unreachable_proxy_or_receiver_is_retried_without_showing_password(
    program, monkeypatch, proxy_port, scheme, is_running
):
    port = proxy_port if is_running else find_free_port()
    monkeypatch.setenv("ALL_PROXY", f"http://wake:{PASSWORD}@127.0.0.1:{port}")
    program("agent", "add", "@alice", "@bob")
    program("subscribe", "@bob", "--webhook", f"{scheme}://{PROXIED_HOST}:{find_free_port()}/wake")
    output = program.run_command("doctor").stdout
    assert "the proxy in ALL_PROXY" in output, output
    daemon = program.start_daemon()
    program("send", "--as", "@alice", "--to", "@bob", "--subject", "Hello")
    wait_until(lambda: "wake retry" in daemon.log.read_text())
    assert PASSWORD not in output + daemon.log.read_text() + str(program("status"))
