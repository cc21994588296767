"""The JSON body of a digest for webhooks and commands: Neo's envelope plus the events."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate

import msgspec

from wake_daemon.core import model_prompt, times
from wake_daemon.core.delivery import Wake
from wake_daemon.core.events import GRANT, MAIL, PULSE, TASK, Event, build_envelope
from wake_daemon.core.json_models import Json
from wake_daemon.core.mail import PRIORITIES

MAX_BODY_BYTES = 256 * 1024
_PROMPT_RESERVE_BYTES = 32_768
_MODEL_PROMPT_RESERVE_BYTES = 2 * model_prompt.MAX_PROMPT_BYTES  # JSON escapes can double it
_ENVELOPE_BYTES = 240
_SUBJECT_BYTES = 340  # a model route adds its Task's subject to a move
_MAX_BUCKET_COUNT = 6
_EMPTY_BUCKET = {"count": 0, "latest": None, "latestTs": None}
_EMPTY_BREAKDOWN = {
    **dict.fromkeys((MAIL, TASK, GRANT), _EMPTY_BUCKET),
    PULSE: {**_EMPTY_BUCKET, "sources": {}},
}


def count_fitting_events(event_sizes: list[int], is_for_model: bool = False) -> int:
    """Return how many of `event_sizes` fit in `MAX_BODY_BYTES`; at least 1."""
    # Each bucket of the breakdown repeats one payload.
    prompt_bytes = _MODEL_PROMPT_RESERVE_BYTES if is_for_model else _PROMPT_RESERVE_BYTES
    if is_for_model:
        event_sizes = [size + _SUBJECT_BYTES for size in event_sizes]
    free_bytes = MAX_BODY_BYTES - prompt_bytes - _MAX_BUCKET_COUNT * max(event_sizes)
    totals = accumulate(size + _ENVELOPE_BYTES for size in event_sizes)
    return max(bisect_right(list(totals), free_bytes), 1)


def encode_digest(wake: Wake) -> bytes:
    """Return the JSON body of `wake`. It is identical for every attempt with the same events."""
    emitted_at = times.format_iso(wake.created_at)
    events = [queued.event for queued in wake.events]
    breakdown = _EMPTY_BREAKDOWN | {
        kind: _build_bucket([event for event in events if event.kind == kind], wake.created_at)
        for kind in dict.fromkeys(event.kind for event in events)
    }
    # An event's ULID is the digest's, with the event's ledger row id as its last 8 characters.
    envelopes = [
        build_envelope(
            queued.event,
            f"{wake.id[:18]}{queued.id % 2**32:08X}",
            wake.agent,
            queued.subscription_id,
            emitted_at,
        )
        for queued in wake.events
    ]
    return msgspec.json.encode(
        {
            "schemaVersion": "1.0",
            "eventType": "wake/digest",
            "eventId": wake.id,
            "logId": events[-1].log_id,
            "agentIdentity": wake.agent,
            "subscriptionId": wake.subscription_id,
            "payload": {
                "totalEvents": len(events),
                "prompt": model_prompt.render_wake(wake).text,
                "breakdown": breakdown,
                "sourceEventIds": [event.source_id for event in events],
                "windowMs": max(round((wake.created_at - wake.first_queued_at) * 1000), 0),
                "events": envelopes,
            },
            "emittedAt": emitted_at,
        }
    )


def _build_bucket(events: list[Event], emitted_at: float) -> Json:
    latest_time, latest_index = max(
        (times.parse_iso(event.happened_at) or emitted_at, index)
        for index, event in enumerate(events)
    )
    bucket = {
        "count": len(events),
        "latest": events[latest_index].payload,
        "latestTs": round(latest_time * 1000),
    }
    if events[0].kind == MAIL:
        bucket["highestPriority"] = list(PRIORITIES)[max(event.urgency for event in events)]
    if events[0].kind == PULSE:
        pulse_ids = (event.payload["pulseId"].partition(".") for event in events)
        bucket["sources"] = Counter(
            source[:40] if separator else "unknown" for source, separator, _ in pulse_ids
        )
    return bucket
