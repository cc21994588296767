"""`GET /v1/events`: an agent's events as server-sent events."""

from collections.abc import AsyncIterator

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import Response

from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import (
    encode_json,
)
from wake_daemon.services.event_feed import EventBatch

PING_INTERVAL_SECONDS = 10  # keeps proxies from timing out, and revalidates an idle stream's token


async def stream_events(request: Request) -> Response:
    since = request.headers.get("last-event-id") or request.query_params.get("since")
    if since and not (since.isdecimal() and len(since) < 20):
        raise Refused(f"Last-Event-ID and since must be a log id, got {since[:40]!r}")
    batches = request.app.state.feed.follow(request.auth.agent, int(since) if since else None)
    first_batch = await anext(batches)  # raises any validation error before the response starts

    async def encode_batches() -> AsyncIterator[bytes]:
        yield _encode_batch(first_batch)
        async for batch in batches:
            yield _encode_batch(batch)

    return EventSourceResponse(
        encode_batches(), ping=PING_INTERVAL_SECONDS, ping_message_factory=_PingComment
    )


class _PingComment(ServerSentEvent):
    """Omits the blank line, at which some clients yield an empty `message` event."""

    def encode(self) -> bytes:
        return b": ping\n"


def _encode_batch(batch: EventBatch) -> bytes:
    """Encode `batch` as one chunk, because each chunk costs a token lookup."""
    gap_frame = "event: gap\ndata: {}\n\n" if batch.gap else ""
    frames = "".join(
        f"id: {event['logId']}\ndata: {encode_json(event)}\n\n" for event in batch.events
    )
    # The frame has a type for the same reason that `_PingComment` has no blank line.
    position_frame = "" if batch.events else f"event: position\nid: {batch.last_log_id}\n\n"
    return f"{gap_frame}{frames}{position_frame}".encode()
