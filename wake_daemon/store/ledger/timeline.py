"""The latest events and decisions. Only the last rows of `events` and `journal` are read."""

from collections.abc import Awaitable, Callable

from msgspec import field

from wake_daemon.core import prompt, reasons, times
from wake_daemon.core.events import MAIL, Event
from wake_daemon.core.json_models import OBJECT_DECODER, JsonModel
from wake_daemon.store.db import Transaction

MAX_ENTRIES = 60


class TimelineEntry(JsonModel):
    key: str  # unique in the timeline
    at: str
    kind: str  # an event's kind, or a decision such as sent, held or dead
    agent: str | None
    about: str | None  # the argument for `why`
    text: str
    route: str | None = None
    events: int | None = None  # the digest's event count
    dropped: str | None = None
    subject: str | None = None  # of a message, as it was sent; `text` has it as a prompt does
    sender: str | None = field(name="from", default=None)


async def load_timeline(
    tx: Transaction,
    redact_events: Callable[[list[Event]], Awaitable[None]],
    describe_event: Callable[[Event], str],
) -> list[TimelineEntry]:
    """Return the latest entries, newest first."""
    # Keyed by (time, is a decision, row id): at equal times, an event precedes its decision.
    entries: dict[tuple[float, bool, int], TimelineEntry] = {}
    rows = await tx.run_query(
        f"""SELECT e.queued_at, e.id, r.agent, e.dropped, e.kind, e.source_id, e.payload
        FROM (SELECT id, queued_at, route, kind, source_id, payload, dropped FROM events
            ORDER BY id DESC LIMIT {MAX_ENTRIES}) AS e
        JOIN routes r ON r.id = e.route WHERE e.payload != ''"""
    )
    events = [
        Event(kind, source_id, 0, OBJECT_DECODER.decode(payload))
        for *_, kind, source_id, payload in rows
    ]
    await redact_events(events)
    for (at, row_id, agent, dropped, kind, source_id, _), event in zip(rows, events, strict=True):
        entries[at, False, row_id] = TimelineEntry(
            f"e{row_id}",
            times.format_iso(at),
            kind,
            agent,
            about=source_id or agent,
            text=describe_event(event),
            dropped=reasons.render_reason(dropped) or None,
            subject=event.payload["subject"] if kind == MAIL else None,
            sender=event.payload["from"] if kind == MAIL else None,
        )
    for at, row_id, agent, kind, digest_id, reason, label, size in await tx.run_query(
        f"""SELECT j.at, j.id, r.agent, j.kind, j.digest, j.reason, r.label,
            (SELECT size FROM digests WHERE id = j.digest)
        FROM (SELECT id, at, route, digest, kind, reason FROM journal
            ORDER BY id DESC LIMIT {MAX_ENTRIES}) AS j
        LEFT JOIN routes r ON r.id = j.route"""
    ):
        entries[at, True, row_id] = TimelineEntry(
            f"j{row_id}",
            times.format_iso(at),
            kind,
            agent,
            about=digest_id or agent,
            text=prompt.sanitize_line(reasons.render_reason(reason), 300),
            route=label,
            events=size,
        )
    return [entries[key] for key in sorted(entries, reverse=True)[:MAX_ENTRIES]]
