"""What the team finished since a given time, and what that cost in wakes."""

from wake_daemon.core import times
from wake_daemon.core.json_models import JsonModel
from wake_daemon.store.graph import board
from wake_daemon.store.ledger import journal_window
from wake_daemon.store.stores import Stores

DEFAULT_PERIOD_SECONDS = 86400


class AgentCost(JsonModel):
    agent: str
    wakes: int
    failed_turns: int


class Summary(JsonModel):
    since: str
    tasks: list[board.TaskCard]  # the latest that ended, newest first
    task_counts: dict[str, int]  # by final state, including the Tasks that are not listed
    tasks_partial: bool  # older moves were not read or are compacted, so the counts are minimums
    wakes: int
    failed_turns: int
    wakes_partial: bool  # older decisions were not read or are pruned, so the counts are minimums
    agents: list[AgentCost]  # most wakes first


async def get_summary(stores: Stores, since: str | None) -> Summary:
    """Summarize the period from the time `since`, which defaults to a day ago."""
    now = stores.clock.get_time()
    start = times.parse_time("since", since) if since else now - DEFAULT_PERIOD_SECONDS
    ended = await stores.graph.run_read(board.load_ended_tasks, times.format_iso(start))
    counts, is_truncated = await stores.ledger.run_read(journal_window.count_wakes, start)
    counts.sort(key=lambda each: (-each.wake_count, each.agent))
    return Summary(
        since=times.format_iso(start),
        tasks=ended.cards,
        task_counts=ended.counts_by_state,
        tasks_partial=ended.is_partial,
        wakes=sum(each.wake_count for each in counts),
        failed_turns=sum(each.failed_turn_count for each in counts),
        wakes_partial=is_truncated or start < now - stores.settings.keep_history,
        agents=[AgentCost(*each) for each in counts],
    )
