"""The endpoints at which an agent acts as itself."""

from starlette.requests import Request

from wake_daemon.core import times
from wake_daemon.http.endpoints.base import AGENT_ROLES, Endpoint, get_stores, get_team
from wake_daemon.http.event_stream import stream_events
from wake_daemon.http.use_case import UseCaseHandler
from wake_daemon.services.mailbox import Mailbox
from wake_daemon.services.subscriptions import Subscriptions


def _get_mailbox(request: Request) -> Mailbox:
    return Mailbox(get_stores(request), request.auth.agent)


def _get_subscriptions(request: Request) -> Subscriptions:
    return Subscriptions(get_stores(request), request.auth.agent, trusted=False)


async def _report_state(
    request: Request, state: str, evidence: str = "reported", lease: times.Duration = 600
) -> None:
    await get_team(request).report(request.auth.agent, state, evidence, lease)


ENDPOINTS = (
    Endpoint(
        method="POST",
        path="/v1/messages",
        roles=AGENT_ROLES,
        summary="Send a message or a Task",
        handler=UseCaseHandler(_get_mailbox, Mailbox.send),
    ),
    Endpoint(
        method="GET",
        path="/v1/messages",
        roles=AGENT_ROLES,
        summary="List mail, newest first",
        handler=UseCaseHandler(_get_mailbox, Mailbox.inbox),
    ),
    Endpoint(
        method="GET",
        path="/v1/messages/{message}",
        roles=AGENT_ROLES,
        summary="Get a message, and leave it unread",
        handler=UseCaseHandler(_get_mailbox, Mailbox.get),
    ),
    Endpoint(
        method="POST",
        path="/v1/messages/{message}/read",
        roles=AGENT_ROLES,
        summary="Mark a message read",
        handler=UseCaseHandler(_get_mailbox, Mailbox.mark_read),
    ),
    Endpoint(
        method="POST",
        path="/v1/messages/{message}/archive",
        roles=AGENT_ROLES,
        summary="Archive a message",
        handler=UseCaseHandler(_get_mailbox, Mailbox.archive),
    ),
    Endpoint(
        method="DELETE",
        path="/v1/messages/{message}",
        roles=AGENT_ROLES,
        summary="Retract a message",
        handler=UseCaseHandler(_get_mailbox, Mailbox.retract),
    ),
    Endpoint(
        method="POST",
        path="/v1/tasks/claim",
        roles=AGENT_ROLES,
        summary="Claim the next Task, optionally with a lease",
        handler=UseCaseHandler(_get_mailbox, Mailbox.claim_task),
    ),
    Endpoint(
        method="POST",
        path="/v1/tasks/{task}/renew",
        roles=AGENT_ROLES,
        summary="Renew a Task's lease",
        handler=UseCaseHandler(_get_mailbox, Mailbox.renew_lease),
    ),
    Endpoint(
        method="POST",
        path="/v1/tasks/{task}/move",
        roles=AGENT_ROLES,
        summary="Move a Task",
        handler=UseCaseHandler(_get_mailbox, Mailbox.move),
    ),
    Endpoint(
        method="POST",
        path="/v1/tasks/{task}/assign",
        roles=AGENT_ROLES,
        summary="Cancel a Task, and send another agent a copy",
        handler=UseCaseHandler(_get_mailbox, Mailbox.assign_task),
    ),
    Endpoint(
        method="GET",
        path="/v1/agent/tasks",
        roles=AGENT_ROLES,
        summary="List the open Tasks that the agent sent, is assigned or can claim",
        handler=UseCaseHandler(_get_mailbox, Mailbox.list_open_tasks),
    ),
    Endpoint(
        method="POST",
        path="/v1/agent/state",
        roles=AGENT_ROLES,
        summary="Report the agent's state",
        handler=UseCaseHandler(lambda request: request, _report_state),
    ),
    Endpoint(
        method="GET",
        path="/v1/permissions",
        roles=AGENT_ROLES,
        summary="List permissions, held and given",
        handler=UseCaseHandler(_get_mailbox, Mailbox.permissions),
    ),
    Endpoint(
        method="POST",
        path="/v1/permissions/grant",
        roles=AGENT_ROLES,
        summary="Grant a permission",
        handler=UseCaseHandler(_get_mailbox, Mailbox.grant),
    ),
    Endpoint(
        method="POST",
        path="/v1/permissions/revoke",
        roles=AGENT_ROLES,
        summary="Revoke a permission",
        handler=UseCaseHandler(_get_mailbox, Mailbox.revoke),
    ),
    Endpoint(
        method="POST",
        path="/v1/schedules",
        roles=AGENT_ROLES,
        summary="Set a timer that sends a message or a Task",
        handler=UseCaseHandler(_get_mailbox, Mailbox.schedule_message),
    ),
    Endpoint(
        method="GET",
        path="/v1/schedules",
        roles=AGENT_ROLES,
        summary="List pending timers and watches",
        handler=UseCaseHandler(_get_mailbox, Mailbox.list_schedules, result_key="schedules"),
    ),
    Endpoint(
        method="DELETE",
        path="/v1/schedules/{schedule}",
        roles=AGENT_ROLES,
        summary="Cancel a timer or a watch",
        handler=UseCaseHandler(_get_mailbox, Mailbox.cancel_schedule),
    ),
    Endpoint(
        method="POST",
        path="/v1/subscriptions",
        roles=AGENT_ROLES,
        summary="Add subscriptions",
        handler=UseCaseHandler(_get_subscriptions, Subscriptions.add),
    ),
    Endpoint(
        method="GET",
        path="/v1/subscriptions",
        roles=AGENT_ROLES,
        summary="List subscriptions",
        handler=UseCaseHandler(
            _get_subscriptions, Subscriptions.stored, result_key="subscriptions"
        ),
    ),
    Endpoint(
        method="POST",
        path="/v1/subscriptions/rotate-key",
        roles=AGENT_ROLES,
        summary="Give the agent's webhooks new signing keys",
        handler=UseCaseHandler(_get_subscriptions, Subscriptions.rotate_key, result_key="keys"),
    ),
    Endpoint(
        method="PATCH",
        path="/v1/subscriptions/{subscription}",
        roles=AGENT_ROLES,
        summary="Update a subscription",
        handler=UseCaseHandler(_get_subscriptions, Subscriptions.update),
    ),
    Endpoint(
        method="DELETE",
        path="/v1/subscriptions/{subscription}",
        roles=AGENT_ROLES,
        summary="Remove a subscription",
        handler=UseCaseHandler(_get_subscriptions, Subscriptions.remove),
    ),
    Endpoint(
        method="GET",
        path="/v1/subscriptions/{subscription}/resync",
        roles=AGENT_ROLES,
        summary="List a subscription's events after a log id",
        handler=UseCaseHandler(_get_subscriptions, Subscriptions.resync),
    ),
    Endpoint(
        method="GET",
        path="/v1/events",
        roles=AGENT_ROLES,
        summary="Follow an agent's events, from Last-Event-ID",
        handler=stream_events,
        media_type="text/event-stream",
        is_stream=True,
    ),
)
