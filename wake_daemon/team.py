"""The operator's use cases. `Team`, `Mailbox` and `Subscriptions` are the Python API."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, Self, cast

from wake_daemon.core import limits, times
from wake_daemon.core.argument_types import check_argument_types
from wake_daemon.core.errors import NotFound, Refused
from wake_daemon.core.idle import IdleSignal
from wake_daemon.core.json_models import Json
from wake_daemon.core.mail import Mail, TaskDetails
from wake_daemon.core.mail_log import MailLogEntry, MailLogPage
from wake_daemon.core.schedules import ScheduleDetails
from wake_daemon.diagnostics.activity import Activity, get_activity
from wake_daemon.diagnostics.attention import Attention, get_attention
from wake_daemon.diagnostics.status import Status, get_status, list_dead_wakes
from wake_daemon.diagnostics.summary import Summary, get_summary
from wake_daemon.services import (
    agent_control,
    agent_removal,
    command_line,
    expiry,
    idle,
    mail_log,
    operator_routes,
    resync,
    roles,
    schedules,
    tokens,
)
from wake_daemon.services.console import Console
from wake_daemon.services.dead_wakes import retry_dead_wakes
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.services.resync import ReplayResult, ResyncResult
from wake_daemon.services.subscriptions import DEFAULT_OVERLAP, Subscriptions, merge_options
from wake_daemon.store.graph import agents, tasks
from wake_daemon.store.graph.agents import Agent
from wake_daemon.store.graph.routes import RotatedKey, SubscribeResult
from wake_daemon.store.ledger import commands, dead_letters
from wake_daemon.store.ledger.tokens import Token
from wake_daemon.store.stores import Stores

if TYPE_CHECKING:  # the methods that need these import them, so that every command starts sooner
    from wake_daemon.admin.backups import BackupResult, RestoreResult
    from wake_daemon.admin.compaction import CompactResult
    from wake_daemon.admin.migration import MigrationResult
    from wake_daemon.admin.rebinding import RebindResult
    from wake_daemon.core.json_types import Event, Gap
    from wake_daemon.diagnostics.findings import Finding
    from wake_daemon.diagnostics.trace.model import DeliveryTrace
    from wake_daemon.services.event_feed import EventFeed


@check_argument_types
class Team:
    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self._feed: EventFeed | None = None
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._exit_stack.aclose()
        finally:
            await self.stores.close()

    async def add_agents(
        self, *agent_names: str, family: str | None = None, role: str | None = None
    ) -> list[str]:
        """Create the agents that do not exist yet, restore removed ones, and return their names.

        With `role`, all of `agent_names` become its members.
        """
        return await agent_control.add_agents(self.stores, agent_names, family, role)

    async def remove_agent(self, agent: str) -> agent_removal.AgentRemoval:
        """End the routes, tokens, timers and connection of `agent`, and cancel the Tasks it sent.

        Its mail and the Tasks assigned to it stay, and `add_agents` restores it.
        """
        return await agent_removal.remove_agent(self.stores, agent)

    async def agents(self) -> list[Agent]:
        return await self.stores.graph.run_read(agents.list_agents)

    async def list_roles(self) -> list[roles.Role]:
        """List the roles that have members."""
        return await roles.list_roles(self.stores)

    async def remove_role_member(self, agent: str, role: str) -> None:
        """Remove `agent` from `role`. It keeps the Tasks that it has claimed."""
        await roles.remove_member(self.stores, agent, role)

    def mailbox(self, agent: str) -> Mailbox:
        return Mailbox(self.stores, agent)

    def get_console(self, person: str) -> Console:
        """Return the actions of the dashboard, which are recorded under the name `person`."""
        return Console(self.stores, person)

    def subscriptions(self, agent: str, *, trusted: bool = True) -> Subscriptions:
        return Subscriptions(self.stores, agent, trusted=trusted)

    async def subscribe(
        self,
        agent: str,
        *,
        webhook: str | None = None,
        command: str | Sequence[str] | None = None,
        tmux: str | None = None,
        profile: str | None = None,
        stdout: bool = False,
        text: bool | None = None,
        for_model: bool | None = None,
        format: str | None = None,
        alerts: bool | None = None,
        triggers: Sequence[str] = (),
        filters: Json | None = None,
        window: times.Duration | None = None,
    ) -> SubscribeResult:
        """Create or update a route of `agent`. With `text`, a command gets the prompt, not JSON.

        With `for_model`, the wakes of a webhook or a command carry bodies and notes.
        With `format` (text, slack or discord), a webhook gets a message for a person.
        With `alerts`, the route gets the team's alerts, and a missing `agent` is created.
        On an existing route, an omitted option keeps its value. `window="default"` removes the
        window, and `format="json"` the format.
        """
        if [webhook is not None, command is not None, tmux is not None, stdout].count(True) != 1:
            raise Refused("exactly one destination is required: webhook, command, tmux or stdout")
        if (profile and tmux is None) or (text and command is None):
            raise Refused("profile applies only to a tmux pane, and text only to a command")
        agent_subscriptions = self.subscriptions(agent)
        options = merge_options(None, webhook, window, for_model, format)
        if text is not None and command is not None:
            options["text"] = text
        if alerts is not None:
            options["alerts"] = alerts
        metadata: Json = {"adapter": "stdout"} if stdout else {}
        if tmux is not None:
            from wake_daemon.harnesses.registry import SCREEN_PROFILES  # slow to import
            from wake_daemon.transports.tmux.binding import bind_pane

            metadata = {"adapter": "tmux", **await bind_pane(tmux, SCREEN_PROFILES, profile)}
        elif command is not None:
            argv, cwd = command_line.parse_command(command), os.getcwd()
            metadata = {"adapter": "command", "command": commands.derive_name(argv, cwd)}
        _, checked_metadata = agent_subscriptions.check(metadata | options, triggers, filters)
        try:
            await self.stores.graph.run_short_read(agents.resolve_agent, agent)
        except NotFound:
            if not checked_metadata.get("alerts"):
                raise
            await self.add_agents(agent)
        if command is not None:
            await self.stores.ledger.run_write(commands.register_command, argv, cwd)
        return await agent_subscriptions.add(metadata | options, triggers, filters)

    async def rotate_key(
        self,
        agent: str,
        *,
        overlap: times.Duration = DEFAULT_OVERLAP,
        subscription: str | None = None,
    ) -> list[RotatedKey]:
        """Give a new key to each signed webhook of `agent`, or only to that of `subscription`.

        Wakes are also signed with the old key for the duration `overlap`.
        """
        return await self.subscriptions(agent).rotate_key(
            overlap=overlap, subscription=subscription
        )

    async def unsubscribe(self, *which: str) -> list[str]:
        """Remove subscriptions by id or by agent name, and return their ids."""
        return await operator_routes.remove_subscriptions(self.stores, which)

    async def open_tasks(self, limit: int | None = None) -> list[Mail]:
        """Return every open Task, or at most `limit` of them."""
        if limit is not None:
            limits.validate_range("limit", limit, 1, limits.MAX_PAGE_SIZE)
        return await self.stores.graph.run_read(tasks.list_open_tasks, limit)

    async def get_task(self, task: str) -> TaskDetails:
        """Return `task` with its body, moves and notes, without marking it read."""
        await self.stores.upgrade_graph()
        return await self.stores.graph.run_read(tasks.get_task, task)

    async def read_log(
        self,
        agent: str | None = None,
        *,
        peer: str | None = None,
        search: str | None = None,
        kind: str | None = None,
        conversation: str | None = None,
        limit: int = 50,
        before: str | None = None,
        after: str | None = None,
    ) -> MailLogPage:
        """Return the latest messages and Task moves, oldest first. Nothing is marked read.

        `agent` and `peer` select the mail between two agents, and `conversation` the thread or
        reply chain of a message. `kind` is message, task or move. For another page, pass the
        result's `next_before` as `before`, or its `next_after` as `after`.
        """
        log_filter = mail_log.parse_filter(agent, peer, search, kind, conversation)
        return await mail_log.read_page(self.stores, log_filter, limit, before, after)

    def follow_log(
        self,
        agent: str | None = None,
        *,
        peer: str | None = None,
        search: str | None = None,
        kind: str | None = None,
        conversation: str | None = None,
        limit: int = 50,
        after: str | None = None,
    ) -> AsyncGenerator[MailLogEntry, None]:
        """Yield the entries that `read_log` returns, and then each new one."""
        log_filter = mail_log.parse_filter(agent, peer, search, kind, conversation)
        return mail_log.follow_entries(self.stores, log_filter, limit, after)

    async def follow_events(
        self, agent: str, since: int | None = None
    ) -> AsyncGenerator["Event | Gap", None]:
        """Yield the events of `agent` after the log id `since`, or from the first iteration on.

        Like `GET /v1/events`, this needs no subscription and counts as a destination.
        """
        from wake_daemon.services.event_feed import EventFeed

        if not self._feed:
            self._feed = await self._exit_stack.enter_async_context(EventFeed(self.stores))
        async with aclosing(self._feed.follow(agent, since)) as batches:
            async for batch in batches:
                if batch.gap:
                    log_id = batch.events[0]["logId"] - 1 if batch.events else batch.last_log_id
                    yield {"eventType": "gap", "logId": log_id}
                for event in batch.events:
                    yield cast("Event", event)

    async def expire(self) -> int:
        """Expire overdue Tasks and leases now, and return their count. A daemon also does this."""
        await self.stores.upgrade_graph()
        return await expiry.expire_tasks(self.stores, []) + await expiry.expire_leases(self.stores)

    async def list_schedules(self) -> list[ScheduleDetails]:
        """List every agent's pending timers and watches, by their next run."""
        return await schedules.list_schedules(self.stores, None)

    async def replay(self, start: int) -> ReplayResult:
        return await resync.replay_log(self.stores, start)

    async def resync(self, subscription: str, since: int = 0) -> ResyncResult:
        return await resync.resync_subscription(self.stores, subscription, since)

    async def idle(self, team: Sequence[str] = ()) -> IdleSignal:
        return await idle.get_idle_signal(self.stores, team)

    async def status(self) -> Status:
        return await get_status(self.stores)

    async def get_attention(self) -> Attention:
        """Return what needs the operator now, each item with the actions that resolve it."""
        return await get_attention(self.stores)

    async def get_summary(self, since: str | None = None) -> Summary:
        """Return the Tasks that ended and the wakes sent from `since`, by default a day ago."""
        return await get_summary(self.stores, since)

    async def get_activity(
        self, duration: times.Duration = "12h", until: str | None = None, agent: str | None = None
    ) -> Activity:
        """Return each agent's turns, waits and failures in the `duration` before `until`."""
        return await get_activity(self.stores, duration, until, agent)

    async def explain_delivery(self, id: str, agent: str | None = None) -> "DeliveryTrace":
        """Return what `why` prints for an agent, a message, a Task, an event or a wake."""
        from wake_daemon.diagnostics.trace import build_trace
        from wake_daemon.diagnostics.trace.task_entries import add_note_steps

        delivery_trace = await build_trace(self.stores, id, agent)
        await add_note_steps(self.stores, delivery_trace)
        return delivery_trace

    async def run_checks(
        self, *, wake: str | None = None, wait: times.Duration = 15
    ) -> list["Finding"]:
        """Return the findings of `doctor`. The agent `wake` also gets a test wake."""
        from wake_daemon.diagnostics import doctor

        seconds = times.parse_duration("wait", wait)
        return [finding async for finding in doctor.run_checks(self.stores, wake, seconds)]

    async def create_token(
        self, agent: str | None = None, *, operator: bool = False, metrics: bool = False
    ) -> tokens.IssuedToken:
        """Create an HTTP token. Its secret, the result's `token`, is not shown again."""
        if [agent is not None, operator, metrics].count(True) != 1:
            raise Refused("pass exactly one of agent, operator=True and metrics=True")
        if agent is not None:
            return await tokens.issue_token(self.stores, tokens.AGENT, agent)
        return await tokens.issue_token(
            self.stores, tokens.OPERATOR if operator else tokens.METRICS
        )

    async def list_tokens(self) -> list[Token]:
        return await tokens.list_tokens(self.stores)

    async def revoke_tokens(self, token: str) -> tokens.RevocationResult:
        """Revoke a token by its id or its secret, or all tokens of an agent by its name."""
        return await tokens.revoke_tokens(self.stores, token)

    async def compact_log(self, keep: int = 0) -> "CompactResult":
        """Trim the log rows that the daemon has read, except the last `keep`."""
        from wake_daemon.admin import compaction

        return await compaction.compact_log(self.stores, keep)

    async def create_backup(self, directory: str | os.PathLike[str]) -> "BackupResult":
        """Copy the stores to the new `directory`. The copy blocks the event loop."""
        from wake_daemon.admin import backups

        return await backups.create_backup(self.stores, os.fspath(directory))

    async def restore_backup(
        self, directory: str | os.PathLike[str], *, ledger_only: bool = False
    ) -> "RestoreResult":
        """Restore a backup. Stop the daemon first, and use this `Team` for nothing else."""
        from wake_daemon.admin import backups

        return await backups.restore_backup(self.stores, os.fspath(directory), ledger_only)

    async def rebind_stores(self) -> "RebindResult":
        """Make the ledger in `state_dir` the graph's ledger. Stop the daemon first."""
        from wake_daemon.admin import rebinding

        return await rebinding.rebind_stores(self.stores)

    async def migrate_stores(self, to: str) -> "MigrationResult":
        """Move the stores to the empty PostgreSQL database at `to`. Stop the daemon first."""
        from wake_daemon.admin import migration

        return await migration.migrate_to_postgres(self.stores, to)

    async def report(
        self, agent: str, state: str, evidence: str = "reported", lease: times.Duration = 600
    ) -> None:
        """Record the `state` of `agent`, valid for the duration `lease`."""
        await agent_control.report_state(self.stores, agent, state, evidence, lease)

    async def pause(self, agent: str | None = None) -> None:
        """Hold the wakes of `agent`, or of the team if it is None. Mail is still stored."""
        await agent_control.pause_wakes(self.stores, agent)

    async def resume(self, agent: str | None = None) -> None:
        """Undo `pause` and reset the budget. Resuming the team keeps each agent's own pause."""
        await agent_control.resume_wakes(self.stores, agent)

    async def dead(self) -> list[dead_letters.DeadLetter]:
        return await list_dead_wakes(self.stores)

    async def retry(self, ids: Sequence[str] | None = None) -> list[str]:
        """Retry the dead wakes `ids` under their eventIds, or all of them if `ids` is None.

        A wake whose route was unsubscribed goes to the agent's present route, or stays dead.
        """
        return await retry_dead_wakes(self.stores, ids)

    async def dismiss(self, ids: Sequence[str] | None = None) -> list[str]:
        """Discard the dead wakes `ids`, or all of them if `ids` is None."""
        return await self.stores.ledger.run_write(
            dead_letters.dismiss_dead_wakes, ids, self.stores.clock.get_time()
        )
