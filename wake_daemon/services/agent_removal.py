"""Removes an agent from the team. Its node stays, because its mail and Tasks refer to it."""

from wake_daemon.core import limits
from wake_daemon.core.agent_state import Resumed, StateObserved, StateReported
from wake_daemon.core.delivery import AgentState
from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import JsonModel
from wake_daemon.core.times import format_iso
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, listings, offers, roles, schedules, subscriptions, tasks
from wake_daemon.store.ledger import dead_letters, delivery_state, sessions, tokens
from wake_daemon.store.stores import Stores

REMOVED = StateReported(AgentState.GONE, "removed", 0)
RESTORED = StateObserved(AgentState.UNKNOWN, "", 0)


class AffectedTask(JsonModel):
    task_id: str
    subject: str
    originator: str


class AgentRemoval(JsonModel):
    agent: str
    unread: int = 0  # messages, which stay in its inbox
    open_tasks: list[AffectedTask] = []  # assigned to it; their originators can assign them again
    canceled_tasks: list[AffectedTask] = []  # sent by it
    roles: list[str] = []  # that it has left
    subscription_ids: list[str] = []
    schedule_ids: list[str] = []  # timers and watches, from it or to it
    token_ids: list[str] = []
    dismissed_wakes: list[str] = []
    disconnected_from: str | None = None  # the project directory


async def remove_agent(stores: Stores, name: str) -> AgentRemoval:
    """Idempotent, so a removal that was interrupted between the two stores can be repeated."""
    agent = await stores.graph.run_short_read(agents.resolve_agent, name, allow_removed=True)
    await stores.upgrade_graph()
    if binding := await stores.ledger.run_short_read(sessions.get_binding, agent):
        if binding.host != stores.settings.hostname:
            raise Refused(
                f"{agent} is connected on {binding.host}; remove it there, or first run"
                f" `wake-daemon disconnect --as {agent}` there"
            )
        from wake_daemon.services.connect import disconnect_agent  # slow to import

        await disconnect_agent(stores, agent)
    removal = await stores.graph.run_write(_remove_from_graph, agent, stores.clock.get_time())
    removal.disconnected_from = binding.directory if binding else None
    await stores.ledger.run_write(_remove_from_ledger, removal, stores.clock.get_time())
    return removal


async def _remove_from_graph(tx: Transaction, agent: str, now: float) -> AgentRemoval:
    await agents.lock_agent(tx, agent)
    removal = AgentRemoval(agent)
    removal.unread = (await listings.count_unread(tx, [agent], limits.MAX_LOG_ID))[agent]
    for mail in await tasks.list_open_tasks(tx, assignee=agent, sender=agent):
        task = AffectedTask(mail.message_id, mail.subject or "", mail.sender or "")
        if mail.sender == agent:  # no agent would read its result
            await tasks.move_task(tx, task.task_id, agent, "Canceled", None, format_iso(now), "")
            removal.canceled_tasks.append(task)
        elif mail.task and mail.task.get("assignee") == agent:
            removal.open_tasks.append(task)
    removal.schedule_ids = await schedules.delete_agent_schedules(tx, agent)
    removal.subscription_ids = await subscriptions.remove_owned_subscriptions(tx, agent)
    removal.roles = await roles.list_agent_roles(tx, agent)
    await roles.remove_memberships(tx, agent)
    await offers.withdraw_offers(tx, agent, now)
    await agents.set_status(tx, agent, agents.REMOVED)
    return removal


async def _remove_from_ledger(tx: Transaction, removal: AgentRemoval, now: float) -> None:
    removal.token_ids = await tokens.remove_tokens(tx, removal.agent)
    dead_wakes = await dead_letters.list_dead_wakes(tx)
    dead_ids = [wake.id for wake in dead_wakes if wake.agent == removal.agent]
    removal.dismissed_wakes = await dead_letters.dismiss_dead_wakes(tx, dead_ids, now)
    # With its holds lifted, the dispatcher drops its pending events. As a gone agent, its open
    # Tasks stall, which notifies their originators and then the operator.
    await delivery_state.report_agent(tx, removal.agent, Resumed(), now)
    await delivery_state.report_agent(tx, removal.agent, REMOVED, now)
