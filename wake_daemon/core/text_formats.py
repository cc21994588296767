"""A wake as a short message for a person, within the rules of ntfy, Slack or Discord."""

import re
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from wake_daemon.core import names, times
from wake_daemon.core.delivery import Wake
from wake_daemon.core.events import ALERT, MAIL, TASK, Event
from wake_daemon.core.json_models import encode_json
from wake_daemon.core.mail import HIGH
from wake_daemon.core.prompt import quote_argument, sanitize_line

MAX_LISTED_EVENTS = 40
EXCERPT_LENGTHS = (1500, 500, 150)  # of a body or a note; the longest that fits is used
MAX_LINE_LENGTH = 700
QUOTE_PREFIX = "│ "  # so that no line of a sender's text can pass for an alert or a command
# Inline markup, and the markers of headings, lists and quotes, which count only at a line's start.
_DISCORD_MARKUP = re.compile(r"[\\*_~`|\[\]<]|^[#>-]", re.MULTILINE)
_SLACK_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class _Rank(IntEnum):
    """The order of the events in a message."""

    ALERT = auto()
    URGENT = auto()
    NORMAL = auto()
    ENDED_ALERT = auto()


class TextRequest(NamedTuple):
    body: bytes
    headers: dict[str, str]


def encode_message(wake: Wake) -> TextRequest:
    """Return the request for `wake` in its destination's `text_format`."""
    if wake.destination.text_format == "slack":
        text = _render_message(
            wake, lambda each: each.translate(_SLACK_ENTITIES), "utf-16-le", 6000
        )
        # A `plain_text` block has no markup. `text` is then only the notification.
        block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        options = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        return TextRequest(encode_json({"text": text, "blocks": [block], **options}).encode(), {})
    if wake.destination.text_format == "discord":
        text = _render_message(
            wake, lambda each: _DISCORD_MARKUP.sub(r"\\\g<0>", each), "utf-16-le", 4000
        )
        # The flag 4 suppresses link previews.
        document = {"content": text, "allowed_mentions": {"parse": []}, "flags": 4}
        return TextRequest(encode_json(document).encode(), {})
    is_urgent = any(_rank_event(queued.event) <= _Rank.URGENT for queued in wake.events)
    headers = {
        "Content-Type": "text/plain; charset=utf-8",
        "X-Title": "wake-daemon",
        "X-Priority": "4" if is_urgent else "3",
    }
    # ntfy turns a text of 4,096 bytes into an attachment.
    return TextRequest(_render_message(wake, str, "utf-8", 4000).encode(), headers)


def select_listed_events(events: Iterable[Event]) -> list[Event]:
    """Return the events that a message may list, with those that need an action first."""
    return sorted(events, key=_rank_event)[:MAX_LISTED_EVENTS]


def _rank_event(event: Event) -> _Rank:
    if event.kind == ALERT:
        return _Rank.ENDED_ALERT if "resolvedAt" in event.payload else _Rank.ALERT
    return _Rank.URGENT if event.urgency == HIGH or _is_question(event) else _Rank.NORMAL


def _is_question(event: Event) -> bool:
    return event.kind == TASK and event.payload["newState"] == "InputRequired"


def _render_message(wake: Wake, escape: Callable[[str], str], encoding: str, max_bytes: int) -> str:
    """Shorten the excerpts, then omit events, until the escaped text fits in `max_bytes`.

    Slack's 3,000 characters and Discord's 2,000 are counted as UTF-16 units of 2 bytes.
    """

    def join_items(items: list[str]) -> str:
        return escape("\n\n".join([*items, *_list_footers(wake, len(wake.events) - len(items))]))

    events = select_listed_events(queued.event for queued in wake.events)
    for excerpt_length in EXCERPT_LENGTHS:
        items = [_format_event(wake, event, excerpt_length) for event in events]
        if len((text := join_items(items)).encode(encoding)) <= max_bytes:
            return text
    while items and len(text.encode(encoding)) > max_bytes:
        items.pop()
        text = join_items(items)
    return text


def _list_footers(wake: Wake, omitted_count: int) -> list[str]:
    footers = []
    if omitted_count:
        inbox_command = f"wake-daemon inbox --as {quote_argument(wake.agent)}"
        footers.append(f"{omitted_count} more: see `wake-daemon status` and `{inbox_command}`.")
    if wake.store_flags:
        footers.append(f"Each command needs `{sanitize_line(wake.store_flags, 300)}`.")
    if wake.may_have_arrived:
        footers.append("This may be a repeat, because the first attempt was not confirmed.")
    return footers


def _format_event(wake: Wake, event: Event, excerpt_length: int) -> str:
    if event.kind == ALERT:
        return _format_alert(event)
    line = sanitize_line(wake.describe_event(event), MAX_LINE_LENGTH)
    text = (wake.content.texts.get(event.source_id, "") if wake.content else "").strip()
    excerpt = text if len(text) <= excerpt_length else text[:excerpt_length] + "…"
    lines = [
        line[:1].upper() + line[1:],
        *(
            QUOTE_PREFIX + sanitize_line(each, excerpt_length + 1)
            for each in excerpt.splitlines()
            if each.strip()
        ),
        *_list_commands(event, wake.agent, is_truncated=excerpt != text),
    ]
    return "\n".join(lines)


def _format_alert(event: Event) -> str:
    payload = event.payload
    heading = "CLEARED" if "resolvedAt" in payload else "ALERT"
    if changed_at := times.parse_iso(payload.get("resolvedAt") or payload.get("raisedAt")):
        heading += f", {times.format_local_time(changed_at)}"
    if payload["kind"] == "test":
        heading = "TEST"
    return f"{heading}\n{sanitize_line(payload['text'], MAX_LINE_LENGTH)}"


def _list_commands(event: Event, agent: str, is_truncated: bool) -> list[str]:
    if event.kind not in (MAIL, TASK):
        return []
    payload, caller = event.payload, f"--as {quote_argument(agent)}"
    message_id = quote_argument(payload["messageId" if event.kind == MAIL else "taskId"])
    commands = []
    if is_truncated:
        arguments = (
            f"task show {message_id}" if event.kind == TASK else f"read {message_id} {caller}"
        )
        commands.append(f"Full text: wake-daemon {arguments}")
    move_command = f"wake-daemon task move {message_id} Working {caller}"
    if _is_question(event):
        commands.append(f"Answer: {move_command} --note 'TEXT'")
    elif event.kind == MAIL and payload.get("isTask"):
        commands.append(f"Claim: {move_command}")
    elif event.kind == MAIL and payload["from"] != names.SYSTEM:
        commands.append(
            f"Reply: wake-daemon send {caller} --to {quote_argument(payload['from'])}"
            f" --reply-to {message_id} --subject 'TEXT'"
        )
    return commands
