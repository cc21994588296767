"""Where a wake goes, and the values that the engine and a transport exchange."""

import sys
from collections.abc import Callable
from enum import StrEnum
from hashlib import sha256
from urllib.parse import urlsplit

from msgspec import Struct

from wake_daemon.core.errors import Refused
from wake_daemon.core.events import Event
from wake_daemon.core.json_models import Json, Malformed

DAEMON_TARGET = "bridge-daemon"
A2A_TARGET = "a2a-webhook"
MCP_TARGET = "mcp-notifications"
PIGGYBACK = "piggyback"  # the `Handover.method` of a digest that a hook added to a turn
TARGETS = (DAEMON_TARGET, A2A_TARGET, MCP_TARGET, "disabled", "none")
TEXT_FORMATS = ("text", "slack", "discord")  # of a webhook, in place of the JSON digest


class TransportTraits(Struct, frozen=True):
    address_key: str = ""  # the metadata key that holds the destination's address
    deduplicates: bool = False  # the receiver ignores a repeated eventId
    starts_turn: bool = False  # it starts the agent's turn itself, with the prompt as input
    is_local: bool = True  # only the host that subscribed can reach it
    runs_turn: bool = False  # an attempt lasts as long as the turn


TRANSPORT_TRAITS = {
    "webhook": TransportTraits("url", deduplicates=True, is_local=False),
    "command": TransportTraits("command", runs_turn=True),
    "stdout": TransportTraits(),
    "harness": TransportTraits("harness", starts_turn=True),
    "tmux": TransportTraits("tmuxSession", starts_turn=True),
    "webhookUrl": TransportTraits("instanceAddress", is_local=False),
    "codex-app-server": TransportTraits("instanceAddress", starts_turn=True),
    "opencode-server": TransportTraits("envelopePath", starts_turn=True),
    "osascript": TransportTraits("appName", starts_turn=True),
    "test": TransportTraits(),
}


def get_transport_traits(adapter: str) -> TransportTraits:
    """Return the traits of `adapter`. An unknown adapter gets defaults, and its route is held."""
    return TRANSPORT_TRAITS.get(adapter) or TransportTraits("instanceAddress")


class Destination(Struct):
    adapter: str
    address: str
    options: Json  # the subscription's metadata, including signing keys: never print it
    scope: str = ""  # distinguishes destinations that have the same address

    def get_route_id(self, agent: str) -> str:
        """Return the id of the queue shared by `agent`'s subscriptions to this destination."""
        key = "\0".join((agent, self.adapter, self.address, self.scope))
        return sha256(key.encode()).hexdigest()[:16]

    @property
    def is_for_model(self) -> bool:
        """A model route gets bodies and notes, and no wake for a deferred event."""
        is_optional = self.adapter in ("webhook", "command")
        return self.adapter == "harness" or (is_optional and self.options.get("forModel") is True)

    @property
    def text_format(self) -> str:
        """One of `TEXT_FORMATS`, or "" for the JSON digest."""
        name = self.options.get("format")
        return str(name) if name in TEXT_FORMATS and self.adapter == "webhook" else ""

    @property
    def receives_alerts(self) -> bool:
        return self.options.get("alerts") is True

    @property
    def label(self) -> str:
        """The display name. It omits a URL's user, path and query, which can hold a token."""
        scheme, _, remainder = self.address.partition("://")
        if not remainder:
            return f"{self.adapter} {self.address}".strip()
        host = remainder.replace("?", "/").replace("#", "/").split("/")[0].rpartition("@")[2]
        return f"{self.adapter} {scheme}://{host}"


def format_route_label(label: str, route_id: str) -> str:
    """Return a name that distinguishes routes with the same `Destination.label`."""
    return f"{label} #{route_id[:6]}"


def parse_destination(subscription_id: str, target: str, metadata: Json) -> Destination | None:
    """Return the destination, or None if the daemon does not deliver to `target`."""

    def get_string(key: str) -> str:
        value = metadata.get(key) or ""
        if not isinstance(value, str | int):
            raise Malformed(f"{key} must be a string, got {type(value).__name__}")
        return str(value)

    if target == A2A_TARGET:
        # Neo's receiver selects the signing key by subscription id, so these cannot share a digest.
        return Destination("webhook", get_string("url"), metadata, scope=subscription_id)
    if target != DAEMON_TARGET:
        return None
    adapter = get_string("adapter") or ("osascript" if sys.platform == "darwin" else "tmux")
    address_type = get_string("addressType")
    instance = get_string("instanceAddress") or get_string("userDataDir")
    if address_type == "webhookUrl":
        adapter = address_type
    address = get_string(get_transport_traits(adapter).address_key)
    if adapter == "tmux" and address_type == "tmuxSession":
        address = instance or address
    scope = ("" if instance == address else instance, get_string("tmuxSocket"), get_string("host"))
    return Destination(adapter, address, metadata, "\0".join(scope))


def validate_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        # The message omits `url`, which can hold a token.
        raise Refused("a webhook needs a URL such as http://127.0.0.1:8080/wake")
    return url


class AgentState(StrEnum):
    IDLE = "idle"
    BUSY = "busy"
    BLOCKED = "blocked"  # on a dialog
    DRAFTING = "drafting"  # a person is typing
    LIMITED = "limited"
    GONE = "gone"
    UNKNOWN = "unknown"


READY_STATES = (AgentState.IDLE, AgentState.UNKNOWN)  # in these, a wake may start a turn


class OutcomeKind(StrEnum):
    SENT = "sent"
    RETRY = "retry"  # it did not arrive, or was rejected temporarily
    HELD = "held"  # the destination is not ready; no attempt is counted
    UNKNOWN = "unknown"  # it may have arrived
    REFUSED = "refused"  # it was rejected permanently


class TurnResult(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # by a person
    LIMITED = "limited"  # it failed on a usage limit


class Outcome(Struct, frozen=True):
    kind: OutcomeKind
    reason: str = ""  # shown to the operator, so it must hold no secret
    retry_after: float | None = None  # seconds
    state: AgentState | None = None  # what the transport observed; BUSY with SENT: a turn started
    is_too_large: bool = False  # REFUSED for its size, so smaller digests may be accepted
    is_failed_turn: bool = False  # UNKNOWN because the turn ran and reported a failure
    label: str = ""  # a fixed phrase for the metrics, without any outside text
    carried_ids: tuple[str, ...] = ()  # the messages that the attempt's text had in full
    is_gone: bool = False  # REFUSED because the receiver no longer exists: disable the route


class QueuedEvent(Struct, gc=False):
    id: int  # its row in the ledger
    subscription_id: str
    event: Event


class Handover(Struct, frozen=True):
    """How a digest is being given to a harness. It is stored first, for recovery after a crash."""

    session_key: str = ""  # the session that it is for; empty if that is unknown
    method: str = ""
    title: str = ""  # of the method
    key: str = ""  # the id by which the harness knows it
    text: str = ""
    offered_at: float = 0.0
    is_accepted: bool = False
    is_typed: bool = False  # its text may be in a pane's input box
    failed_methods: tuple[str, ...] = ()  # each accepted this digest and started no turn
    # The messages that the model got in full. None if it got no text of any event.
    carried_ids: tuple[str, ...] | None = None
    is_piggybacked: bool = False  # the turn started for another reason


class PiggybackRequest(Struct, frozen=True):
    """An opportunity to add text to a turn that has started for another reason."""

    agent: str
    harness_name: str
    handover: Handover
    max_bytes: int
    prompt: str | None  # the turn's prompt, or None later in the turn, when only urgent events join


class WakeContent(Struct):
    """What the wake of a model route carries besides its events."""

    texts: dict[str, str]  # by `Event.source_id`; an event that has no text maps to ""
    quiet_mail_count: int = 0  # unread messages that cause no wake


class Wake(Struct):
    """One digest, ready for one attempt."""

    id: str  # the eventId
    route: str
    agent: str
    subscription_id: str
    destination: Destination
    events: list[QueuedEvent]
    created_at: float
    first_queued_at: float
    describe_event: Callable[[Event], str]
    may_have_arrived: bool = False  # in an earlier attempt; check before sending it again
    claim_token: str | None = None
    handover: Handover | None = None
    content: WakeContent | None = None  # only on a model route, or with a text format
    # Only for a transport that starts a turn, or with a text format:
    repeat_count: int = 0  # earlier turns with this digest, which failed
    store_flags: str = ""  # what a `wake-daemon` command needs to open the daemon's stores
