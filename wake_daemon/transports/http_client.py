"""The HTTP client that both delivers to a webhook and checks it."""

import os
import ssl
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from wake_daemon.core.prompt import quote_text
from wake_daemon.transports import certificates, proxies

# aiohttp's defaults, 8,190 bytes and 128 headers, reject responses that real servers send.
MAX_HEADER_BYTES = 128 * 1024
MAX_HEADER_COUNT = 512
MAX_CACHED_URLS = 65_536
CHECK_PATH = "/.well-known/wake-daemon-check"
_PROXY_ERROR_STATUSES = (407, 500, 502, 503, 504)
# The other subclasses carry DNS or TLS error codes, which are not errno values.
_ERRORS_WITH_ERRNO = (aiohttp.ClientConnectorError, aiohttp.ClientProxyConnectionError)


class ConnectError(Exception):
    """The receiver got no request. The message contains no URL and no password."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


class _Connected(Exception):
    """Ends a request before its first byte is sent."""


class HttpClient:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # a shared limit would let one route stall all
            headers={"Content-Type": "application/json", "User-Agent": "wake-daemon"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADER_COUNT,
        )
        self._select_proxy = lru_cache(MAX_CACHED_URLS)(proxies.select_proxy)

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return certificates.create_tls_context()

    async def send_request(
        self, method: str, url: str, timeout: float, **options: Any
    ) -> aiohttp.ClientResponse:
        """Return the response, without its body. Raise `ConnectError` if nothing was sent."""
        if proxy := self._select_proxy(url):
            options["proxy"] = proxy.url
        if proxy or url[:6].lower() == "https:":
            options["ssl"] = self._tls_context
        options["timeout"] = _build_timeout(timeout)
        try:
            async with self._session.request(
                method, url, allow_redirects=False, **options
            ) as response:
                return response
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ClientHttpProxyError,
            aiohttp.ConnectionTimeoutError,
        ) as error:
            raise _convert_error(error, proxy) from None

    async def check_connection(self, url: str, timeout: float) -> None:
        """Connect as a request to `url` would, through the proxy and TLS, but do not send it."""
        parts, proxy = urlsplit(url), self._select_proxy(url)
        if proxy and parts.scheme == "http":  # without a tunnel, only a request passes the proxy
            check_url = f"http://{parts.netloc.rpartition('@')[2]}{CHECK_PATH}"
            status = (await self.send_request("OPTIONS", check_url, timeout)).status
            if status in _PROXY_ERROR_STATUSES:
                raise _create_proxy_error(proxy, f"answered HTTP {status}")
            return
        with suppress(_Connected):
            await self.send_request("POST", url, timeout, middlewares=[_open_connection_only])

    async def close(self) -> None:
        await self._session.close()


@lru_cache
def _build_timeout(seconds: float) -> aiohttp.ClientTimeout:
    """The connection times out first, which shows that the receiver got no request."""
    return aiohttp.ClientTimeout(total=seconds, connect=seconds * 0.9)


async def _open_connection_only(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    connector = request.session.connector
    assert connector
    # The request's total timeout applies.
    (await connector.connect(request, [], aiohttp.ClientTimeout())).close()
    raise _Connected


def _convert_error(error: aiohttp.ClientError, proxy: proxies.Proxy | None) -> ConnectError:
    """aiohttp's own messages can contain the URL's token and the proxy's password."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "invalid")
        return ConnectError(
            f"the certificate of {error.host} failed verification: {quote_text(cause, 200)}",
            "correct it, or set SSL_CERT_FILE to the certificate of its authority",
        )
    if proxy and isinstance(error, aiohttp.ClientHttpProxyError):
        return _create_proxy_error(proxy, f"answered HTTP {error.status}")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        cause = "timed out"
    elif type(error) in _ERRORS_WITH_ERRNO and (errno := getattr(error, "errno", None)):
        cause = os.strerror(errno)
    else:
        cause = quote_text(error.__cause__ or "no route", 200)
    if isinstance(error, aiohttp.ClientSSLError):
        return ConnectError(f"the TLS handshake failed: {cause}", "check the URL's scheme and port")
    if proxy:
        return _create_proxy_error(proxy, f"made no connection: {cause}")
    return ConnectError(cause, "start the receiver, or subscribe with another URL")


def _create_proxy_error(proxy: proxies.Proxy, problem: str) -> ConnectError:
    return ConnectError(
        f"the proxy in {proxy.variable} {problem}",
        "check the proxy, its password and the receiver, or add the receiver's host to NO_PROXY",
    )
