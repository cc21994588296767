"""Removal of secrets from subscription metadata before it is shown."""

import re

from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import Json

MASK = "***"
SIGNING_KEY, PREVIOUS_KEYS = "signingKey", "previousSigningKeys"
_URL_KEYS = ("url", "instanceAddress")
_URL = re.compile(r"(?P<scheme>[^/]*://)(?P<user>[^/?#]*@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.S)


def redact_url(url: str) -> str:
    """Mask the user, path, query and fragment, each of which may hold a token."""
    if not (parts := _URL.fullmatch(url)):
        return url
    user = f"{MASK}@" if parts["user"] else ""
    rest = parts["rest"] if parts["rest"] in ("", "/") else f"/{MASK}"
    return f"{parts['scheme']}{user}{parts['host']}{rest}"


def remove_keys(metadata: Json) -> Json:
    return {
        key: value for key, value in metadata.items() if key not in (SIGNING_KEY, PREVIOUS_KEYS)
    }


def redact_metadata(metadata: Json) -> Json:
    urls = {key: redact_url(str(metadata[key])) for key in _URL_KEYS if metadata.get(key)}
    return remove_keys(metadata) | urls


def drop_redacted_urls(metadata: Json, stored_metadata: Json) -> Json:
    """Omit each URL that a client copied from a listing; refuse any other redacted URL."""
    result, listed_metadata = dict(metadata), redact_metadata(stored_metadata)
    for key in _URL_KEYS:
        url = metadata.get(key)
        if not isinstance(url, str) or MASK not in url:
            continue
        if url != listed_metadata.get(key):
            raise Refused(f"{key} must be the complete URL, got the redacted {redact_url(url)!r}")
        del result[key]
    return result
