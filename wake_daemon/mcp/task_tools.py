"""The MCP tools for Tasks."""

from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from wake_daemon.core.json_models import Json
from wake_daemon.core.tasks import MOVES
from wake_daemon.mcp.base_tool import Tool, declare_enum
from wake_daemon.mcp.results import UNTRUSTED_CONTENT_NOTICE, encode_message, encode_page
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.store.stores import Stores


class ListTasks(Tool):
    """List the open Tasks that you sent, are assigned or can claim."""

    is_read_only = True
    before: str = ""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return encode_page(await mailbox.list_open_tasks(before=self.before))


class TransitionTask(Tool):
    """Move a Task. Assignee: Submitted to Rejected or Working (claims it), then to Completed,
    Failed or InputRequired. Sender: to Canceled, or InputRequired to Working. All but a claim wake
    the other party."""

    task_id: Annotated[str, Meta(description="its messageId")]
    new_state: Annotated[str, declare_enum(dict.fromkeys(new_state for _, new_state in MOVES))]
    expected_current_state: str = ""
    note: Annotated[str, Meta(description="your result, question or answer")] = ""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.move(
            self.task_id, self.new_state, expect=self.expected_current_state, note=self.note
        )


class ClaimTask(Tool):
    """Claim and get your next Submitted Task, if any."""

    lease: Annotated[str, Meta(description="e.g. 10m; requeued unless renewed in time")] = ""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        claimed = await mailbox.claim_task(lease=self.lease or None)
        result: Json = msgspec.to_builtins(replace(claimed, message=None))
        if not claimed.message:
            return result
        return UNTRUSTED_CONTENT_NOTICE | result | {"message": encode_message(claimed.message)}


class RenewLease(Tool):
    """Renew a Task's lease."""

    task_id: str

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.renew_lease(self.task_id)


class AssignTask(Tool):
    """Cancel an open Task that you sent, and give another agent a copy with its notes."""

    task_id: str
    to: str
    note: str = ""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.assign_task(self.task_id, self.to, note=self.note)
