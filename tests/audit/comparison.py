"""Compares the receiver's record with the graph's, read with plain SQL."""

import json
from collections import defaultdict
from itertools import pairwise

LOG_QUERY = "SELECT entity_id, event_id, event_payload FROM GraphLog ORDER BY log_id"
MAIL_QUERY = """SELECT id, target, source FROM Edges
    WHERE type IN ('SENT_TO', 'DELIVERED_TO') AND target <> 'AGENT:*'"""


def list_expected_events(log, mail):
    """Return each agent's sourceEventIds in log order, and all writes in the receipts' format."""
    edges = {key: (agent, message) for key, agent, message in mail}
    routes, writes = defaultdict(list), set()
    for entity, event_id, payload in log:
        if payload:
            move = json.loads(payload)
            routes[move["originator"]].append(event_id)  # only assignees move Tasks here
            writes.add(f"{entity} {move['newState']}")
        elif entity in edges:
            agent, message = edges.pop(entity)  # its later rows are rewrites
            routes[agent].append(message)
            writes.add(message)
    return routes, writes


def compare_records(routes, writes, confirmed, posts):
    """Return the metrics, and the violation counts, which must be zero."""
    received, digests, duplicates, changed_event_ids = defaultdict(dict), {}, set(), set()
    for post in posts:
        if digests.setdefault(post.event_id, post.source_ids) != post.source_ids:
            changed_event_ids.add(post.event_id)
        for position, source_id in enumerate(post.source_ids):
            occurrence = post.event_id, position
            if received[post.agent].setdefault(source_id, occurrence) != occurrence:
                duplicates.add((post.agent, source_id))
    lost_count = unexpected_count = out_of_order_count = 0
    for agent in routes.keys() | received.keys():
        positions = {source_id: position for position, source_id in enumerate(routes[agent])}
        received_positions = [
            positions[source_id] for source_id in received[agent] if source_id in positions
        ]
        missing_ids = positions.keys() - received[agent].keys()
        # The message of a completed Task is dropped as stale.
        lost_count += len([key for key in missing_ids if f"{key} Completed" not in writes])
        unexpected_count += len(received[agent]) - len(received_positions)
        out_of_order_count += sum(
            1 for earlier, later in pairwise(received_positions) if later < earlier
        )
    counts = {
        "events": sum(map(len, routes.values())),
        "digests": len(digests),
        "transport repeats": len(posts) - len(digests),
    }
    return counts, {
        "lost": lost_count,
        "confirmed writes not in the graph": len(confirmed - writes),
        "under two eventIds": len(duplicates),
        "out of order": out_of_order_count,
        "repeats that differ": len(changed_event_ids),
        "unexpected": unexpected_count,
    }
