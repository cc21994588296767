"""The base class of the MCP tools. A class's fields are the tool's arguments, and its docstring
is the tool's description, which every model request includes: keep it short."""

from collections.abc import Collection
from typing import ClassVar

from msgspec import Meta

from wake_daemon.core.json_models import JsonModel
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.store.stores import Stores


def declare_enum(choices: Collection[str]) -> Meta:
    """Add `choices` to the schema only. The service validates, and suggests a close match."""
    return Meta(extra_json_schema={"enum": list(choices)})


class Tool(JsonModel):
    is_read_only: ClassVar[bool] = False

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        raise NotImplementedError
