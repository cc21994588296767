"""Every event source. A daemon runs one instance of each."""

from wake_daemon.engine.event_types import EventTypes
from wake_daemon.engine.sources import alerts, all_idle, expiry, log, offers, stalls
from wake_daemon.engine.sources.base import EventSource

EVENT_SOURCES: list[type[EventSource]] = [
    expiry.ExpirySource,
    log.LogSource,
    offers.OfferSource,
    all_idle.AllIdleSource,
    stalls.StallSource,
    alerts.AlertSource,
]
EVENT_TYPES = EventTypes(item for source in EVENT_SOURCES for item in source.event_types.items())
