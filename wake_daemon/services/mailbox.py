"""One agent's use cases for mail, Tasks and permissions."""

from collections.abc import Callable, Sequence

from wake_daemon.core import limits, names, times
from wake_daemon.core.argument_types import check_argument_types
from wake_daemon.core.drafts import Draft
from wake_daemon.core.errors import parse_choice
from wake_daemon.core.json_models import JsonModel, NewTaskJson
from wake_daemon.core.leases import ClaimResult, RenewResult, parse_lease
from wake_daemon.core.mail import SCOPES, Mail, MailList, MarkResult, SendResult
from wake_daemon.core.schedules import CancelResult, ScheduleDetails
from wake_daemon.core.tasks import OPEN_TASK_STATES, TASK_STATES, AssignResult, MoveResult
from wake_daemon.core.timers import Timing
from wake_daemon.services import schedules, sending
from wake_daemon.store.graph import (
    claims,
    listings,
    messages,
    notes,
    permissions,
    subscriptions,
    tasks,
)
from wake_daemon.store.graph.mail_queries import BOXES, STATUSES, MailQuery
from wake_daemon.store.graph.permissions import Permissions
from wake_daemon.store.stores import Stores


class PermissionResult(JsonModel):
    success: bool
    message: str


@check_argument_types
class Mailbox:
    """Performs every operation as `agent`."""

    def __init__(self, stores: Stores, agent: str) -> None:
        self._stores = stores
        self.agent = names.normalize_address(agent)

    async def send(
        self,
        to: str,
        subject: str,
        body: str = "",
        *,
        priority: str = "normal",
        task: NewTaskJson | bool = False,
        ttl: times.Duration | None = None,
        task_group: str | None = None,
        reply_to: str | None = None,
        thread: str | None = None,
        tags: Sequence[str] = (),
        quiet: bool = False,
        tickets: Sequence[str] = (),
        origin_session: str | None = None,
        sessions: Sequence[str] = (),
        idempotency_key: str | None = None,
    ) -> SendResult:
        """Send to `@name` or `role:NAME`, or broadcast to `AGENT:*`. `quiet` causes no wake.

        A repeat with the same `idempotency_key` sends nothing, and returns the first result.
        """
        draft = Draft(
            to=to,
            subject=subject,
            body=body,
            priority=priority,
            task=task,
            ttl=ttl,
            task_group=task_group,
            reply_to=reply_to,
            thread=thread,
            tags=tags,
            quiet=quiet,
            tickets=tickets,
            origin_session=origin_session,
            sessions=sessions,
        )
        return await sending.send_draft(self._stores, self.agent, draft, idempotency_key)

    async def schedule_message(
        self,
        to: str,
        subject: str,
        body: str = "",
        *,
        delay: times.Duration | None = None,
        at: str | None = None,
        interval: times.Duration | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        priority: str = "normal",
        task: NewTaskJson | bool = False,
        ttl: times.Duration | None = None,
        task_group: str | None = None,
        reply_to: str | None = None,
        thread: str | None = None,
        tags: Sequence[str] = (),
        quiet: bool = False,
        tickets: Sequence[str] = (),
        origin_session: str | None = None,
        sessions: Sequence[str] = (),
        idempotency_key: str | None = None,
    ) -> ScheduleDetails:
        """Set a timer that calls `send`. Pass one of `delay`, `at`, `interval` and `cron`.

        `timezone` applies to `at` and `cron`, and is the local one by default.
        """
        draft = Draft(
            to=to,
            subject=subject,
            body=body,
            priority=priority,
            task=task,
            ttl=ttl,
            task_group=task_group,
            reply_to=reply_to,
            thread=thread,
            tags=tags,
            quiet=quiet,
            tickets=tickets,
            origin_session=origin_session,
            sessions=sessions,
        )
        timing = Timing(delay, at, interval, cron, timezone)
        return await schedules.create_timer(
            self._stores, self.agent, draft, timing, idempotency_key
        )

    async def list_schedules(self) -> list[ScheduleDetails]:
        """List the agent's pending timers and watches, by their next run."""
        return await schedules.list_schedules(self._stores, self.agent)

    async def cancel_schedule(self, schedule: str) -> CancelResult:
        return await schedules.cancel_schedule(self._stores, self.agent, schedule)

    async def inbox(
        self,
        *,
        status: str = "all",
        box: str = "inbox",
        of: str | None = None,
        sender: str | None = None,
        thread: str | None = None,
        tags: Sequence[str] = (),
        archived: bool = False,
        limit: int = 50,
        offset: int = 0,
        before: str | None = None,
        include_bodies: bool = False,
    ) -> MailList:
        """List messages newest first. `of` requires CAN_READ_INBOX_OF.

        If the result has `more`, pass its `next_before` as `before` to get the next page.
        With `include_bodies`, a page also ends before its bodies exceed 1,000,000 characters.
        """
        limits.validate_range("limit (the page size)", limit, 1, limits.MAX_PAGE_SIZE)
        limits.validate_range("offset", offset, 0, limits.MAX_OFFSET)
        query = MailQuery(
            owner=names.normalize_address(of or self.agent, self.agent),
            box=parse_choice("box", box, BOXES),
            status=parse_choice("status", status, STATUSES),
            archived=archived,
            sender=sender and names.normalize_address(sender, self.agent),
            thread=thread and limits.validate_name("thread", thread),
            tags=names.normalize_tags(tags, bool(self._stores.settings.neo)),
            limit=limit,
            offset=offset,
            include_bodies=include_bodies,
        )
        return await self._stores.graph.run_read(listings.load_mail_page, self.agent, query, before)

    async def list_open_tasks(
        self, *, state: str | None = None, limit: int = 50, before: str | None = None
    ) -> MailList:
        """List the open Tasks that the agent sent, is assigned or can claim, paged like `inbox`."""
        limits.validate_range("limit (the page size)", limit, 1, limits.MAX_PAGE_SIZE)
        await self._stores.upgrade_graph()
        state = parse_choice("state", state, OPEN_TASK_STATES) if state else ""
        return await self._stores.graph.run_read(
            tasks.load_open_task_page, self.agent, limit, before, state
        )

    async def get(self, message: str) -> Mail:
        """Return `message` with its body, without marking it read.

        A Task's originator and assignee also get its notes.
        """
        mail = await self._stores.graph.run_short_read(messages.get_message, message, self.agent)
        is_party = mail.task and self.agent in (mail.sender, mail.task.get("assignee"))
        if is_party and await self._stores.is_graph_current():  # format 1 has no notes
            mail.notes = await self._stores.graph.run_read(notes.list_notes, mail) or None
        return mail

    async def read_message(
        self, message: str, output: Callable[[Mail, MarkResult | None], None]
    ) -> None:
        """Call `output` with the message, and mark it read only if `output` returns.

        The second argument is the mark to be stored, or None if the caller is no recipient.
        """
        mail = await self.get(message)
        if not await self._stores.graph.run_short_read(
            messages.is_recipient, mail.message_id, mail.to, self.agent
        ):
            output(mail, None)
            return
        read_at = mail.read_at or self._stores.format_now()
        output(mail, MarkResult(mail.message_id, "read", read_at=read_at))
        await self._stores.graph.run_write(
            messages.mark_messages, [mail.message_id], self.agent, "readAt", read_at
        )

    async def mark_read(self, message: str) -> MarkResult:
        return (await self.mark_messages_read([message]))[0]

    async def mark_messages_read(self, message_ids: Sequence[str]) -> list[MarkResult]:
        """Mark all of `message_ids` read, or none if one of them is refused."""
        timestamps = await self._set_timestamps(
            limits.validate_names("message id", message_ids), "readAt"
        )
        return [
            MarkResult(message_id, "read", read_at=timestamp)
            for message_id, timestamp in timestamps.items()
        ]

    async def archive(self, message: str) -> MarkResult:
        message_id, timestamp = (await self._set_timestamps([message], "archivedAt")).popitem()
        return MarkResult(message_id, "archived", archived_at=timestamp)

    async def _set_timestamps(
        self, message_ids: Sequence[str], property_name: str
    ) -> dict[str, str]:
        return await self._stores.graph.run_write(
            messages.mark_messages,
            message_ids,
            self.agent,
            property_name,
            self._stores.format_now(),
        )

    async def retract(self, message: str) -> MarkResult:
        """Remove a message's text and its Task's own fields. An open Task is canceled."""
        if not await self._stores.is_graph_current() and (await self.get(message)).task:
            await self._stores.upgrade_graph()
        message_id = await self._stores.graph.run_write(
            tasks.retract_message, message, self.agent, self._stores.format_now()
        )
        return MarkResult(message_id, "retracted", retracted=True)

    async def move(
        self, task: str, state: str, *, expect: str | None = None, note: str = ""
    ) -> MoveResult:
        """Move `task` to `state`. If its current state is not `expect`, `success` is False.

        A `note`, such as a result or a question, reaches the other party with the move.
        """
        limits.validate_text("note", note, limits.MAX_BODY_LENGTH)
        state = parse_choice("state", state, TASK_STATES)
        expect = parse_choice("state", expect, TASK_STATES) if expect else None
        # Other moves must keep working beside a daemon of an older release.
        if not await self._stores.is_graph_current() and (
            note.strip() or names.is_role((await self.get(task)).to)
        ):
            await self._stores.upgrade_graph()
        return await self._stores.graph.run_write(
            tasks.move_task,
            task,
            self.agent,
            state,
            expect,
            self._stores.format_now(),
            note if note.strip() else "",
        )

    async def claim_task(self, *, lease: times.Duration | None = None) -> ClaimResult:
        """Move the most urgent, then the oldest, Task that the agent may claim to Working.

        The result has the Task's body, so it is marked read. `task_id` is None if there is none.
        With `lease`, the Task returns to Submitted unless `renew_lease` is called in time.
        """
        lease_seconds = None if lease is None else parse_lease(lease)
        await self._stores.upgrade_graph()
        # The time is read in the transaction, so that waiting for a lock does not use up the lease.
        return await self._stores.graph.run_write(
            lambda tx: claims.claim_task(
                tx, self.agent, lease_seconds, self._stores.clock.get_time()
            )
        )

    async def renew_lease(self, task: str) -> RenewResult:
        """Restart the lease of `task`. Raise `Unauthorized` if the agent no longer holds it."""
        await self._stores.upgrade_graph()
        return await self._stores.graph.run_write(
            lambda tx: claims.renew_lease(tx, task, self.agent, self._stores.clock.get_time())
        )

    async def assign_task(self, task: str, to: str, *, note: str = "") -> AssignResult:
        """Cancel the open `task`, and send the agent or role `to` a Submitted copy with its notes.

        A `note` reaches both the previous assignee and the new one.
        """
        limits.validate_text("note", note, limits.MAX_BODY_LENGTH)
        to = names.normalize_address(to, self.agent)
        await self._stores.upgrade_graph()
        owned = await self._stores.graph.run_short_read(subscriptions.list_owned, to)
        result = await self._stores.graph.run_write(
            tasks.assign_task,
            task,
            self.agent,
            to,
            self._stores.format_now(),
            note if note.strip() else "",
            self._stores.settings.reply_policy == "open",
        )
        if to.startswith("@") and not any(each.active for each in owned):
            result.warning = f"{to} has no route, so no wake announces the Task"
        return result

    async def grant(self, scope: str, to: str) -> PermissionResult:
        grantee = names.normalize_address(to, self.agent)
        scope = parse_choice("scope", scope, SCOPES)
        await self._stores.graph.run_write(permissions.grant_scope, self.agent, grantee, scope)
        return PermissionResult(True, f"Granted {scope} to {grantee}")

    async def revoke(self, scope: str, to: str) -> PermissionResult:
        grantee = names.normalize_address(to, self.agent)
        scope = parse_choice("scope", scope, SCOPES)
        if await self._stores.graph.run_write(permissions.revoke_scope, self.agent, grantee, scope):
            return PermissionResult(True, f"Revoked {scope} from {grantee}")
        return PermissionResult(
            True, f"Nothing to revoke: {self.agent} has not granted {scope} to {grantee}"
        )

    async def permissions(self) -> Permissions:
        return await self._stores.graph.run_read(permissions.load_permissions, self.agent)
