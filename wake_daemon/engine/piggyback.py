"""Adds queued events to a turn that has started for another reason, at no extra model request.

The caller is usually a hook, which claims the route in place of the daemon. The claim ends with
the turn, so the events are repeated if that fails.
"""

import asyncio
from contextlib import suppress

from msgspec.structs import replace
from ulid import ULID

from wake_daemon.config.loader import format_store_flags
from wake_daemon.core.delivery import Destination, Handover, PiggybackRequest, QueuedEvent, Wake
from wake_daemon.core.digest_inputs import TurnJoined
from wake_daemon.core.digest_state import Digest, DigestState
from wake_daemon.core.errors import Unavailable
from wake_daemon.core.model_prompt import render_wake
from wake_daemon.core.reasons import Reason, ReasonCode
from wake_daemon.core.stale_events import is_unsubscribed
from wake_daemon.engine import model_events
from wake_daemon.engine.event_types import ClaimedEvent
from wake_daemon.engine.sources.registry import EVENT_TYPES
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import subscriptions
from wake_daemon.store.ledger import piggyback
from wake_daemon.store.stores import Stores


async def claim_events(
    stores: Stores, request: PiggybackRequest, deadline: float | None = None
) -> str:
    """Return the text that the caller must add to the turn, or "" if there is none.

    A claim whose commit has an unknown result returns its text, since a repeat is better than a
    loss. The caller must therefore pass its `deadline`, in loop time, and not cancel the call.
    """
    settings, now, text = stores.settings, stores.clock.get_time(), ""

    async def save_claim(
        tx: Transaction, candidates: piggyback.Candidates, selection: piggyback.Selection
    ) -> None:
        nonlocal text
        if await piggyback.save_selection(tx, settings, request, candidates, selection, now):
            text = selection.text

    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout_at(deadline):
            candidates = await stores.ledger.run_short_read(
                piggyback.find_candidates, settings, request, now
            )
            if candidates and (
                selection := await stores.graph.run_read(
                    _select_events, stores, request, candidates
                )
            ):
                await stores.ledger.run_write(save_claim, candidates, selection)
    return text


async def _select_events(
    tx: Transaction, stores: Stores, request: PiggybackRequest, candidates: piggyback.Candidates
) -> piggyback.Selection | None:
    route, now = candidates.route, stores.clock.get_time()
    digest = candidates.digest or Digest(str(ULID()), route.id, now)
    if (stale := await _find_stale_events(tx, stores, candidates, digest)) is None:
        return None
    assigned = [each for each in candidates.assigned if each.id not in stale]
    added = [each for each in candidates.unassigned if each.id not in stale]
    wake = Wake(
        id=digest.id,
        route=route.id,
        agent=route.agent,
        subscription_id="",
        destination=Destination(route.transport, request.harness_name, {}),
        events=assigned + added,
        created_at=digest.created_at,
        first_queued_at=digest.created_at,
        describe_event=EVENT_TYPES.describe_event,
        content=await model_events.load_content(tx, route.agent, assigned + added),
        repeat_count=digest.repeat_count if assigned else 0,
        store_flags=format_store_flags(stores.settings),
    )
    if added and request.prompt is not None:  # a wake has more space for the texts that do not fit
        complete_ids = render_wake(wake, request.max_bytes).complete_ids
        added = [each for each in added if each.event.source_id in complete_ids]
        wake.events = assigned + added
    rendered = render_wake(wake, request.max_bytes)
    if digest.state is DigestState.PROCESSING or not wake.events:
        # These events are announced already, or else the daemon drops them with their digest.
        stale = {each.id: stale[each.id] for each in candidates.unassigned if each.id in stale}
    removed_ids = [each.id for each in candidates.assigned if each.id in stale]
    size = digest.size + len(added) - len(removed_ids)
    handover = _merge_handovers(digest, request.handover, rendered.carried_ids or ())
    joined = TurnJoined(handover, size, Reason(ReasonCode.PIGGYBACKED, request.handover.title))
    if not wake.events:
        return piggyback.Selection(None, joined, [], stale, "")
    return piggyback.Selection(digest, joined, [each.id for each in added], stale, rendered.text)


async def _find_stale_events(
    tx: Transaction, stores: Stores, candidates: piggyback.Candidates, digest: Digest
) -> dict[int, Reason] | None:
    """Return None if an event is no longer subscribed, since only the daemon can forward it."""

    def claim_event(queued: QueuedEvent, is_repeat: bool) -> ClaimedEvent:
        return ClaimedEvent(queued.id, queued.event, route.id, route.agent, is_repeat)

    route = candidates.route
    events = [claim_event(each, digest.may_have_failed_turn) for each in candidates.assigned]
    events += [claim_event(each, is_repeat=False) for each in candidates.unassigned]
    owned = await subscriptions.list_owned(tx, route.agent)
    active = [each for each in owned if each.active and each.route == route.id]
    if any(is_unsubscribed(claimed.event, active) for claimed in events):
        return None
    return await EVENT_TYPES.find_stale_events(tx, stores, events)


def _merge_handovers(digest: Digest, handover: Handover, carried_ids: tuple[str, ...]) -> Handover:
    if digest.state is not DigestState.PROCESSING or not digest.handover:
        return replace(handover, is_accepted=True, carried_ids=carried_ids, is_piggybacked=True)
    # A server knows the turn by the key of its latest prompt.
    base = handover if handover.key else digest.handover
    return replace(
        base,
        is_accepted=True,
        carried_ids=(*(digest.handover.carried_ids or ()), *carried_ids),
        is_piggybacked=digest.handover.is_piggybacked,
    )
