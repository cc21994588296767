"""The MCP tools for mail and timers."""

from typing import Annotated

from msgspec import Meta

from wake_daemon.core.errors import Refused
from wake_daemon.core.json_models import Json
from wake_daemon.core.mail import PRIORITIES
from wake_daemon.core.timers import Timing
from wake_daemon.mcp.base_tool import Tool, declare_enum
from wake_daemon.mcp.results import UNTRUSTED_CONTENT_NOTICE, encode_message, encode_page
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.store.stores import Stores

MAX_LISTED_SCHEDULES = 50


class AddMessage(Tool):
    """Send a message or a Task. It wakes the recipient, which costs them a turn."""

    to: Annotated[str, Meta(description="@name, role:NAME, or AGENT:* for all")]
    subject: str
    body: str
    priority: Annotated[str, declare_enum(PRIORITIES)] = "normal"
    in_reply_to: Annotated[str, Meta(description="a messageId")] = ""
    part_of_thread: str = ""
    tagged_concepts: list[str] = []
    wake_suppressed: Annotated[bool, Meta(description="true if it can wait to be read")] = False
    task: Annotated[Json | bool, Meta(description='{"state":"Submitted"} makes it a Task')] = False
    ttl: Annotated[str | float | None, Meta(description="Task expiry, e.g. 10m")] = None
    task_group: Annotated[str, Meta(description="give related Tasks one, to be woken once")] = ""
    origin_session_id: str = ""
    related_sessions: list[str] = []
    related_tickets: list[str] = []
    delay: Annotated[str, Meta(description="e.g. 10m; send to @me instead of polling")] = ""
    at: Annotated[str, Meta(description="ISO time")] = ""
    interval: str = ""
    cron: str = ""
    timezone: str = ""
    idempotency_key: str = ""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        timing = {key: value for key in Timing.__struct_fields__ if (value := getattr(self, key))}
        send_message = mailbox.schedule_message if timing else mailbox.send
        return await send_message(
            self.to,
            self.subject,
            self.body,
            priority=self.priority,
            task=self.task,
            ttl=self.ttl,
            task_group=self.task_group,
            reply_to=self.in_reply_to,
            thread=self.part_of_thread,
            tags=self.tagged_concepts,
            quiet=self.wake_suppressed,
            tickets=self.related_tickets,
            origin_session=self.origin_session_id,
            sessions=self.related_sessions,
            idempotency_key=self.idempotency_key or None,
            **timing,
        )


class ListSchedules(Tool):
    """List your timers and watches."""

    is_read_only = True

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        schedules = await mailbox.list_schedules()
        omitted_count = len(schedules[MAX_LISTED_SCHEDULES:])
        result: Json = {"schedules": schedules[:MAX_LISTED_SCHEDULES]}
        return result | {"omittedCount": omitted_count} if omitted_count else result


class CancelSchedule(Tool):
    """Cancel a timer or watch."""

    schedule_id: str

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.cancel_schedule(self.schedule_id)


class ListMessages(Tool):
    """List your mail, newest first."""

    is_read_only = True
    box: Annotated[str, declare_enum(("inbox", "outbox", "all"))] = "inbox"
    status: Annotated[str, declare_enum(("all", "unread", "read"))] = "all"
    to: Annotated[str, Meta(description="whose inbox, if not yours")] = ""
    thread_id: str = ""
    from_identity: str = ""
    tagged_concepts: list[str] = []
    limit: int = 50
    offset: int = 0
    before: Annotated[str, Meta(description="the last nextBefore")] = ""
    include_archived: bool = False
    include_bodies: bool = False

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        messages = await mailbox.inbox(
            status=self.status,
            box=self.box,
            of=self.to,
            sender=self.from_identity,
            thread=self.thread_id,
            tags=self.tagged_concepts,
            archived=self.include_archived,
            limit=self.limit,
            offset=self.offset,
            before=self.before,
            include_bodies=self.include_bodies,
        )
        return encode_page(messages)


class GetMessage(Tool):
    """Get a message with its body, and a Task's notes. It stays unread."""

    is_read_only = True
    message_id: str
    body_offset: int = 0
    note_number: int = 0

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        mail = await mailbox.get(self.message_id)
        return UNTRUSTED_CONTENT_NOTICE | encode_message(mail, self.body_offset, self.note_number)


class MarkRead(Tool):
    """Mark one message or several read, so that they do not wake you."""

    message_id: str = ""
    message_ids: list[str] = []

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        if self.message_ids:
            message_ids = [*filter(None, [self.message_id]), *self.message_ids]
            return {"status": "read", "messages": await mailbox.mark_messages_read(message_ids)}
        if not self.message_id:
            raise Refused("mark_read needs messageId, or a list of messageIds")
        return await mailbox.mark_read(self.message_id)


class ArchiveMessage(Tool):
    """Take a message out of your inbox."""

    message_id: str

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.archive(self.message_id)


class DeleteMessage(Tool):
    """Retract a message that you sent. An open Task is canceled."""

    message_id: str

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.retract(self.message_id)
