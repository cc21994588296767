"""Posts a digest as text, or as JSON with two signatures: Neo's and Standard Webhooks'."""

from email.utils import parsedate_to_datetime
from urllib.parse import parse_qsl, urlencode, urlsplit

import aiohttp
from msgspec.structs import replace

from wake_daemon.core import digest_body, signing, text_formats
from wake_daemon.core.delivery import Destination, Outcome, OutcomeKind, Wake, validate_url
from wake_daemon.store.stores import Stores
from wake_daemon.transports import Transport, create_outcome
from wake_daemon.transports.http_client import ConnectError, HttpClient

# Any other error status, such as 404 during a deployment, can be temporary and is retried.
_OUTCOME_KINDS_BY_STATUS = {
    **dict.fromkeys(range(200, 300), OutcomeKind.SENT),
    # The receiver rejects this body, or is permanently gone.
    **dict.fromkeys((400, 410, 413, 415, 422), OutcomeKind.REFUSED),
    # A gateway cannot tell whether the upstream receiver processed the request.
    **dict.fromkeys((502, 504), OutcomeKind.UNKNOWN),
}
CHECK_TIMEOUT_SECONDS = 5


class WebhookTransport(Transport):
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._client = HttpClient()

    async def send_wake(self, wake: Wake) -> Outcome:
        if wake.destination.text_format:
            return await self._send_text(wake)
        now = self._stores.clock.get_time()
        if not (keys := signing.list_signing_keys(wake.destination.options, now)):
            return create_outcome(
                OutcomeKind.HELD, "the subscription has no signingKey", retry_after=60
            )
        body = digest_body.encode_digest(wake)
        headers = {
            "X-Neo-Wake-Subscription-Id": wake.subscription_id,
            "X-Neo-Wake-Schema-Version": "1.0",
            **signing.build_signature_headers(keys, wake.id, int(now), body),
        }
        return await self.post_body(wake, body, headers)

    async def _send_text(self, wake: Wake) -> Outcome:
        request = text_formats.encode_message(wake)
        if wake.destination.text_format == "discord":
            outcome = await self._post_to_discord(wake, request)
        else:
            outcome = await self.post_body(wake, *request)
        if outcome.kind is OutcomeKind.UNKNOWN and not outcome.retry_after:
            # There is only one repeat, so it must not meet the same short outage.
            return replace(outcome, retry_after=self._stores.settings.webhook_timeout)
        return outcome

    async def _post_to_discord(self, wake: Wake, request: text_formats.TextRequest) -> Outcome:
        # Without `wait`, Discord answers 204 even if it did not save the message.
        url = urlsplit(wake.destination.address)
        query = urlencode(dict(parse_qsl(url.query)) | {"wait": "true"})
        destination = replace(wake.destination, address=url._replace(query=query).geturl())
        return await self.post_body(replace(wake, destination=destination), *request)

    async def post_body(self, wake: Wake, body: bytes, headers: dict[str, str]) -> Outcome:
        """POST `body` and map the response status to an outcome. The response body is not read."""
        timeout = self._stores.settings.webhook_timeout
        headers = {"X-Neo-Wake-Event-Id": wake.id, **headers}
        try:
            response = await self._client.send_request(
                "POST", wake.destination.address, timeout, data=body, headers=headers
            )
        except ConnectError as error:
            return create_outcome(OutcomeKind.RETRY, "cannot connect", str(error))
        except TimeoutError:
            return create_outcome(OutcomeKind.UNKNOWN, f"no answer within {timeout:g} s")
        except (ValueError, aiohttp.NonHttpUrlClientError):
            return Outcome(
                OutcomeKind.REFUSED, "the URL or the subscription id cannot be sent over HTTP"
            )
        except (aiohttp.ClientError, OSError) as error:  # its message can contain the URL's token
            label = "the connection broke"
            return Outcome(OutcomeKind.UNKNOWN, f"{label} ({type(error).__name__})", label=label)
        status, retry_after = response.status, response.headers.get("Retry-After", "")
        # Discord restricts a sender that keeps using a webhook after a 404.
        is_gone = status == 410 or (status == 404 and wake.destination.text_format == "discord")
        kind = _OUTCOME_KINDS_BY_STATUS.get(410 if is_gone else status, OutcomeKind.RETRY)
        return Outcome(
            kind,
            f"HTTP {status}",
            None
            if kind is OutcomeKind.SENT
            else parse_retry_after(retry_after, self._stores.clock.get_time()),
            is_too_large=status == 413,
            is_gone=is_gone,
            label=f"HTTP {status}",
        )

    async def check_route(self, agent: str, destination: Destination) -> str | None:
        url = validate_url(destination.address)
        try:
            await self._client.check_connection(url, CHECK_TIMEOUT_SECONDS)
        except ConnectError as error:
            return f"cannot connect: {error}; {error.fix}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return (
                f"cannot connect ({type(error).__name__}); check the URL, the receiver"
                " and any proxy"
            )
        return None

    async def close(self) -> None:
        await self._client.close()


def parse_retry_after(header: str, now: float) -> float | None:
    """Return the delay in seconds from a `Retry-After` header: a number or an HTTP date."""
    try:
        delay = (
            float(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - now
        )
    except (ValueError, OverflowError):
        return None
    return delay if delay > 0 else None
