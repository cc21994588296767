"""Size limits on callers' input, validated before any work is done."""

from collections.abc import Sequence, Sized

import msgspec

from wake_daemon.core.errors import Refused

MAX_NAME_LENGTH = 256
MAX_SUBJECT_LENGTH = 10_000
MAX_BODY_LENGTH = 1_000_000
MAX_LIST_ITEMS = 100  # tags, tickets, sessions, and the entries of one filter
MAX_OBJECT_BYTES = 65_536  # a Task or subscription metadata, as JSON
MAX_NESTING_DEPTH = 32
MAX_PAGE_SIZE = 1_000
MAX_OFFSET = 100_000
MAX_SUBSCRIPTIONS = 1_000  # per agent
MAX_LOG_ID = 2**63 - 1
MAX_WINDOW_SECONDS = 300
MAX_TTL_SECONDS = 10 * 365 * 86400


def validate_text(parameter: str, value: str, maximum: int) -> str:
    if len(value) > maximum:
        raise Refused(f"the {parameter} has {len(value):,} characters; the limit is {maximum:,}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Refused(f"the {parameter} is not valid Unicode text") from None
    return value


def validate_name(parameter: str, value: str) -> str:
    if not validate_text(parameter, value, MAX_NAME_LENGTH).isprintable():
        raise Refused(f"the {parameter} {value!r} contains a control character")
    return value


def validate_names(parameter: str, values: Sequence[str]) -> list[str]:
    if isinstance(values, str):
        raise Refused(f"{parameter}s must be a list, got the string {values!r:.64}")
    if len(values) > MAX_LIST_ITEMS:
        raise Refused(f"got {len(values):,} {parameter}s; the limit is {MAX_LIST_ITEMS}")
    return [validate_name(parameter, value) for value in values]


def validate_range(parameter: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise Refused(f"{parameter} must be between {minimum:,} and {maximum:,}, got {value}")


def validate_document(parameter: str, value: object) -> None:
    """Raise Refused unless `value` is JSON within `MAX_NESTING_DEPTH` and `MAX_OBJECT_BYTES`."""
    size_error = Refused(f"the {parameter} is larger than the limit of {MAX_OBJECT_BYTES:,} bytes")
    stack, size = [(value, 0)], 0  # a running total: one list can be referenced many times
    while stack:
        item, depth = stack.pop()
        if depth > MAX_NESTING_DEPTH:
            raise Refused(f"the {parameter} is nested more than {MAX_NESTING_DEPTH} levels deep")
        if isinstance(item, Sized) and (size := size + len(item)) > MAX_OBJECT_BYTES:
            raise size_error
        if isinstance(item, dict | list | tuple):
            children = [*item, *item.values()] if isinstance(item, dict) else item
            stack += [(child, depth + 1) for child in children]
    try:
        if len(msgspec.json.encode(value)) > MAX_OBJECT_BYTES:
            raise size_error
    except (TypeError, UnicodeEncodeError) as error:
        raise Refused(f"the {parameter} is not JSON: {error}") from None
