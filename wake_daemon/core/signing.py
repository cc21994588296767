"""A webhook's signing keys, their rotation, and the signatures of a request."""

import hmac
from base64 import b64encode
from collections.abc import Sequence

import msgspec

from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import Json, JsonModel
from wake_daemon.core.redaction import PREVIOUS_KEYS, SIGNING_KEY

MAX_PREVIOUS_KEYS = 10


class PreviousKey(JsonModel):
    key: str
    expires_at: float


def format_secret(key: str) -> str:
    """Return `key` in the format that the Standard Webhooks libraries take."""
    return f"whsec_{b64encode(key.encode()).decode()}"


def list_signing_keys(metadata: Json, now: float) -> list[str]:
    """Return the keys that sign a request at `now`, oldest first. Empty without a current key."""
    if not (key := _get_current_key(metadata)):
        return []
    return [*(previous.key for previous in _list_previous_keys(metadata, now)), key]


def rotate_key(metadata: Json, new_key: str, overlap_end: float, now: float) -> Json:
    """Return the changes to `metadata`. No earlier key stays valid after `overlap_end`."""
    previous_keys = _list_previous_keys(metadata, now)
    if current_key := _get_current_key(metadata):
        previous_keys.append(PreviousKey(current_key, overlap_end))
    if overlap_end <= now:
        previous_keys = []
    if len(previous_keys) > MAX_PREVIOUS_KEYS:
        raise Refused(
            f"a route may have {MAX_PREVIOUS_KEYS} earlier keys in their overlap;"
            " wait for one to end, or rotate with an overlap of 0"
        )
    for previous in previous_keys:
        previous.expires_at = min(previous.expires_at, overlap_end)
    return {SIGNING_KEY: new_key, PREVIOUS_KEYS: msgspec.to_builtins(previous_keys)}


def build_signature_headers(
    keys: Sequence[str], event_id: str, timestamp: int, body: bytes
) -> dict[str, str]:
    """Neo's header holds one signature. The oldest key makes it, since every receiver has that."""
    content = b"%s.%d.%s" % (event_id.encode(), timestamp, body)
    signatures = [b64encode(hmac.digest(key.encode(), content, "sha256")).decode() for key in keys]
    return {
        "X-Neo-Wake-Signature": hmac.digest(keys[0].encode(), body, "sha256").hex(),
        "webhook-id": event_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }


def _get_current_key(metadata: Json) -> str:
    key = metadata.get(SIGNING_KEY)
    return key if isinstance(key, str) else ""


def _list_previous_keys(metadata: Json, now: float) -> list[PreviousKey]:
    if not metadata.get(PREVIOUS_KEYS):
        return []
    try:
        stored_keys = msgspec.convert(metadata[PREVIOUS_KEYS], list[PreviousKey])
    except msgspec.ValidationError:  # another writer of the graph has changed it
        return []
    return [previous for previous in stored_keys if now < previous.expires_at]
