"""The canonical forms of identities, ids and tags, and the selection of an id by its prefix."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from wake_daemon.core import limits
from wake_daemon.core.errors import NotFound, Refused

BROADCAST = "AGENT:*"
SYSTEM = "@system"
MESSAGE_PREFIX = "MESSAGE:"
ROLE_PREFIX = "role:"
OFFER_SEPARATOR = ":offer:"
# Stored as `tagFormat` on a message or subscription. Without it, the tags are in Neo's format.
TAG_FORMAT = 2
MAX_TAG_BYTES = 256
MAX_LISTED_MATCHES = 5


def strip_type_prefix(value: str, type_prefix: str) -> str:
    """Return `value` without the upper-case `type_prefix`, which may be in any letter case."""
    return value[len(type_prefix) :] if value.upper().startswith(type_prefix) else value


def normalize_address(value: str, caller: str | None = None) -> str:
    """Convert `bob`, `@@bob` and `AGENT:bob` to `@bob`, and `@me` to `caller`.

    Other values that contain a colon are returned unchanged.
    """
    name = limits.validate_name("address", value.strip())
    if (suffix := strip_type_prefix(name, "AGENT:")) != name:
        name = f"AGENT:{suffix}" if suffix == "*" or "/" in suffix else suffix
    if ":" in name:
        return name
    name = "@" + name.lstrip("@")
    return caller if caller and name == "@me" else name


def validate_new_agent(value: str) -> str:
    name = normalize_address(value)
    if not re.fullmatch(r"@[^\s@:,|*]+", name) or name in ("@me", SYSTEM):
        raise Refused(f"an agent name must be one unreserved word such as @alice, got {value!r}")
    return name


def is_role(address: object) -> bool:
    return isinstance(address, str) and address.startswith(ROLE_PREFIX)


def parse_role(value: str) -> str:
    """Return the address of the role `value`, which callers may give without `role:`."""
    name = value.strip().removeprefix(ROLE_PREFIX)
    limits.validate_name("role", ROLE_PREFIX + name)
    if not re.fullmatch(r"[^\s@:,|*]+", name) or not name.isprintable():
        raise Refused(f"role must be one word such as reviewer, got {value!r}")
    return ROLE_PREFIX + name


def format_offer_id(message_id: str, offer_number: int) -> str:
    """Return the sourceEventId of an offer. A Task's first offer to an agent has the Task's id."""
    return f"{message_id}{OFFER_SEPARATOR}{offer_number}" if offer_number > 1 else message_id


def strip_offer_number(source_id: str) -> str:
    """Return the message id in the sourceEventId of a mail event."""
    return source_id.partition(OFFER_SEPARATOR)[0]


def normalize_message_id(value: str) -> str:
    """Return the id or id prefix `value` with `MESSAGE:`, which callers may omit."""
    name = limits.validate_name("message id", value.strip())
    suffix = strip_type_prefix(name, MESSAGE_PREFIX)
    has_other_type = suffix == name and ":" in name
    return name if has_other_type else MESSAGE_PREFIX + suffix


def normalize_tags(tags: Sequence[str], neo_format: bool = False) -> list[str]:
    """Validate `tags` and return their stored forms, without blanks or duplicates."""
    tags = limits.validate_names("tag", tags)
    return list(dict.fromkeys(_normalize_tag(tag, neo_format) for tag in tags if tag.strip()))


def convert_to_neo_tag(tag: str) -> str:
    """Return `tag` in Neo's ASCII kebab case; empty if it has no ASCII letter or digit."""
    text = re.sub("[\u0300-\u036f]", "", _separate_words(tag))
    return "-".join(re.findall("[A-Za-z0-9]+", text)).lower()


def _normalize_tag(value: str, neo_format: bool) -> str:
    tag = convert_to_neo_tag(value) if neo_format else _convert_to_kebab_case(value)
    if not tag:
        letter = "ASCII letter" if neo_format else "letter"
        raise Refused(f"the tag {value!r} needs at least one {letter} or digit")
    if (byte_count := len(tag.encode())) > MAX_TAG_BYTES:
        raise Refused(
            f"the tag {value[:40]!r} has {byte_count:,} bytes in its stored form;"
            f" the limit is {MAX_TAG_BYTES}"
        )
    return tag


def _convert_to_kebab_case(tag: str) -> str:
    """Like Neo's format, but keep all scripts, emoji, and `+` or `#` after a word's start."""
    text = re.sub("(?<=[A-Za-z0-9])[\u0300-\u036f]+", "", _separate_words(tag))
    words = [""]
    for character in text.lower():
        category = unicodedata.category(character)
        is_suffix = character in "+#" or category.startswith("M")
        if character.isalnum() or category == "So" or (is_suffix and words[-1]):
            words[-1] += character
        else:
            words.append("")
    return unicodedata.normalize("NFC", "-".join(filter(None, words)))


def _separate_words(tag: str) -> str:
    text = re.sub(r"(?i)^(concept|class|process):", "", tag.strip())
    text = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
    return unicodedata.normalize("NFKD", text).replace("&", " and ")


def resolve_id_prefix(kind: str, value: str, ids: Collection[str], type_prefix: str = "") -> str:
    """Return the one id that starts with `value`, ignoring case and an optional `type_prefix`."""
    value = limits.validate_name(f"{kind} id", value.strip())
    if value in ids:
        return value
    prefix = strip_type_prefix(value, type_prefix).lower()
    matches = [
        candidate
        for candidate in sorted(ids)
        if prefix and strip_type_prefix(candidate, type_prefix).lower().startswith(prefix)
    ]
    return get_unique_match(kind, value, matches)


def get_unique_match(kind: str, prefix: str, matches: Sequence[str]) -> str:
    """Return the only id in `matches`. Raise NotFound for none, and Refused for several."""
    if not matches:
        raise NotFound(f"no such {kind}: {prefix!r}; expected its id or a prefix of its id")
    if len(matches) > 1:
        listed = ", ".join(matches[:MAX_LISTED_MATCHES])
        suffix = " and others" if len(matches) > MAX_LISTED_MATCHES else ""
        raise Refused(f"the id prefix {prefix!r} is ambiguous: it matches {listed}{suffix}")
    return matches[0]
