"""The events that can wake an agent, and their JSON envelope."""

from msgspec import Struct

from wake_daemon.core.json_models import Json
from wake_daemon.core.mail import NORMAL, PRIORITIES
from wake_daemon.core.names import strip_offer_number

MAIL = "sent_to_me"
TASK = "task_state_changed"
GRANT = "permission_granted"
PULSE = "heartbeat_pulse"
IDLE = "all_idle"
ALERT = "alert"
STALL = "task_stalled"

TRIGGERS = {kind.upper(): kind for kind in (MAIL, TASK, GRANT, PULSE)}


class Event(Struct, gc=False):
    kind: str
    source_id: str
    log_id: int
    payload: Json

    @property
    def urgency(self) -> int:
        return PRIORITIES.get(self.payload["priority"], NORMAL) if self.kind == MAIL else NORMAL

    @property
    def message_id(self) -> str:
        """Of a mail event. A repeated offer of a Task has a `source_id` of its own."""
        return strip_offer_number(self.source_id)

    @property
    def happened_at(self) -> object:
        payload = self.payload
        return payload.get("sentAt") or payload.get("lastModifiedAt") or payload.get("grantedAt")


def build_envelope(
    event: Event, event_id: str, agent: str, subscription_id: str, emitted_at: str
) -> Json:
    return {
        "schemaVersion": "1.0",
        "eventType": f"wake/{event.kind}",
        "eventId": event_id,
        "sourceEventId": event.source_id,
        "logId": event.log_id,
        "agentIdentity": agent,
        "subscriptionId": subscription_id,
        "payload": event.payload,
        "emittedAt": emitted_at,
    }
