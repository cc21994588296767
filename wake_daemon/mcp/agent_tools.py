"""The MCP tools about other agents: permissions, and who is online."""

from typing import Annotated

from wake_daemon.core import names
from wake_daemon.core.errors import Unauthorized
from wake_daemon.core.mail import SCOPES
from wake_daemon.mcp.base_tool import Tool, declare_enum
from wake_daemon.services import idle
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.store.stores import Stores


class GrantPermission(Tool):
    """Give an agent a permission over you, or block it."""

    to: str
    scope: Annotated[str, declare_enum(SCOPES)]

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.grant(self.scope, self.to)


class RevokePermission(GrantPermission):
    """Undo grant_permission."""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await mailbox.revoke(self.scope, self.to)


class ListPermissions(Tool):
    """List the permissions that you hold and gave."""

    is_read_only = True
    for_identity: str = ""

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        owner = names.normalize_address(self.for_identity or mailbox.agent, mailbox.agent)
        if owner != mailbox.agent:
            raise Unauthorized(f"{mailbox.agent} may list only its own permissions")
        return await mailbox.permissions()


class WhoIsOnline(Tool):
    """List the agents. Online: active in the last 15 minutes. Mail wakes idle ones too."""

    is_read_only = True
    family: str = ""
    verbose: bool = False

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        return await idle.list_online_agents(stores, self.family, self.verbose)
