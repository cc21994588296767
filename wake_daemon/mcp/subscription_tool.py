"""The MCP tool for subscriptions, which has five actions as Neo's does."""

from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, UnsetType

from wake_daemon.core.delivery import MCP_TARGET, TARGETS
from wake_daemon.core.errors import Refused, parse_choice
from wake_daemon.core.events import TRIGGERS
from wake_daemon.core.json_models import Json
from wake_daemon.core.subscriptions import FILTERS
from wake_daemon.mcp.base_tool import Tool, declare_enum
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.services.subscriptions import Subscriptions
from wake_daemon.store.stores import Stores

# The actions of manage_wake_subscription, each with the arguments that it reads.
ARGUMENTS_BY_ACTION = {
    "subscribe": ("trigger", "filters", "harnessTarget", "harnessTargetMetadata"),
    "update": ("subscriptionId", "filters", "harnessTarget", "harnessTargetMetadata"),
    "unsubscribe": ("subscriptionId",),
    "list": (),
    "resync": ("subscriptionId", "sinceLogId"),
}
RESYNC_PAGE_SIZE = 100


class ManageWakeSubscription(Tool):
    """Manage what wakes you; usually set up already. resync returns events after sinceLogId."""

    action: Annotated[str, declare_enum(ARGUMENTS_BY_ACTION)]
    subscription_id: str = ""
    trigger: Annotated[str, declare_enum(TRIGGERS)] = ""
    filters: Annotated[Json | UnsetType, Meta(description=", ".join(FILTERS))] = UNSET
    harness_target: Annotated[str, declare_enum(TARGETS)] = ""
    harness_target_metadata: Json = {}
    since_log_id: int = 0

    async def call_service(self, stores: Stores, mailbox: Mailbox) -> object:
        subscriptions = Subscriptions(stores, mailbox.agent, trusted=False)
        action = parse_choice("action", self.action, ARGUMENTS_BY_ACTION)
        for name, value in msgspec.to_builtins(self).items():
            if value and name not in ("action", *ARGUMENTS_BY_ACTION[action]):
                accepted = ", ".join(ARGUMENTS_BY_ACTION[action]) or "no other argument"
                raise Refused(f"{action} takes no {name}; it takes {accepted}")
        target = self.harness_target and parse_choice("target", self.harness_target, TARGETS)
        filters = None if self.filters is UNSET else self.filters
        if action == "list":
            return {"subscriptions": await subscriptions.stored()}
        if action == "subscribe":
            return await self._add_subscription(subscriptions, filters, target)
        if not (subscription_id := self.subscription_id):
            raise Refused(f"{action} needs a subscriptionId")
        if action == "resync":
            return await subscriptions.resync(subscription_id, self.since_log_id, RESYNC_PAGE_SIZE)
        if action == "unsubscribe":
            await subscriptions.remove(subscription_id)
            return {"subscriptionId": subscription_id, "status": "removed"}
        state = await subscriptions.update(
            subscription_id,
            filters=filters,
            target=target or None,
            metadata=self.harness_target_metadata,
        )
        return {"subscriptionId": subscription_id, "currentState": {"id": subscription_id, **state}}

    async def _add_subscription(
        self, subscriptions: Subscriptions, filters: Json | None, target: str
    ) -> Json:
        if not self.trigger or not target:
            raise Refused(f"subscribe needs a trigger, and a harnessTarget such as {MCP_TARGET}")
        trigger = parse_choice("trigger", self.trigger, TRIGGERS)
        created = await subscriptions.add(self.harness_target_metadata, [trigger], filters, target)
        result = {"subscriptionId": created.subscription_ids[trigger], "harnessTarget": target}
        if created.existing:
            return result | {"status": "existing"}
        if created.signing_key:
            return {**result, "signingKey": created.signing_key, "secret": created.secret}
        return result
