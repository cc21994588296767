"""The agents that the daemon may start, and the starts since each one's last successful turn."""

from collections.abc import Sequence

from msgspec import Struct, json

from wake_daemon.core.json_models import encode_json
from wake_daemon.store.db import Transaction


class LaunchOptions(Struct):
    """What `connect` saw in the user's shell. It holds no credential."""

    executable: str
    shell: str
    variables: dict[str, str]


class Autostart(Struct):
    agent: str
    options: LaunchOptions
    conversation_id: str
    start_count: int
    started_at: float
    problem: str  # why the operator must act, or ""


async def find_autostart(tx: Transaction, agent: str) -> Autostart | None:
    row = await tx.fetch_row(
        """SELECT options, conversation_id, start_count, started_at, problem FROM autostarts
        WHERE agent = ?""",
        agent,
    )
    if not row:
        return None
    options, *progress = row
    return Autostart(agent, json.decode(options, type=LaunchOptions), *progress)


async def set_options(tx: Transaction, agent: str, options: LaunchOptions | None) -> None:
    """With None, turn autostart off."""
    await tx.run_query("DELETE FROM autostarts WHERE agent = ?", agent)
    if options:
        await tx.run_query(
            "INSERT INTO autostarts (agent, options) VALUES (?, ?)", agent, encode_json(options)
        )


async def record_start(
    tx: Transaction, expected: Autostart, conversation_id: str, now: float
) -> bool:
    """Return False if another start has been recorded since `expected` was loaded."""
    return bool(
        await tx.fetch_value(
            """UPDATE autostarts SET start_count = start_count + 1, started_at = ?,
            conversation_id = ? WHERE agent = ? AND started_at = ? RETURNING 1""",
            now,
            conversation_id,
            expected.agent,
            expected.started_at,
        )
    )


async def set_problem(tx: Transaction, agent: str, problem: str) -> None:
    await tx.run_query("UPDATE autostarts SET problem = ? WHERE agent = ?", problem, agent)


async def reset_starts(tx: Transaction, agent: str) -> None:
    await tx.run_query(
        """UPDATE autostarts SET start_count = 0, problem = ''
        WHERE agent = ? AND (start_count > 0 OR problem <> '')""",
        agent,
    )


async def filter_startable_agents(tx: Transaction, agents: Sequence[str]) -> list[str]:
    query = "SELECT agent FROM autostarts WHERE agent IN ? AND problem = ''"
    return await tx.fetch_column(query, agents)
