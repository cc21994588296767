"""The signatures of the Python API and the attributes of its results."""

import inspect
from collections import defaultdict

import wake_daemon

BUILTIN_TYPES = (dict, list, tuple, str, int, float, type(None))


def format_signature(function):
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    return f"{prefix}{inspect.Signature(parameters)}"


def iterate_attribute_paths(value, path=""):
    """Yield the path of each public attribute that no built-in base class provides."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_attribute_paths(item, f"{path}[]")
    builtin_base = next((base for base in BUILTIN_TYPES if isinstance(value, base)), object)
    if builtin_base in (str, int):
        return
    for name in set(dir(value)) - set(dir(builtin_base)):
        if not name.startswith("_") and not callable(attribute := getattr(value, name)):
            yield f"{path}.{name}"
            yield from iterate_attribute_paths(attribute, f"{path}.{name}")


async def describe_python_api():
    """Needs the scenario's agents, routes and dead wakes."""
    attribute_paths = defaultdict(set)
    async with wake_daemon.connect() as team:
        objects = {
            "team": team,
            "mailbox": team.mailbox("@alice"),
            "subscriptions": team.subscriptions("@alice"),
        }

        async def call_method(label, *arguments, **keywords):
            owner, name = label.split(".")
            result = await getattr(objects[owner], name)(*arguments, **keywords)
            attribute_paths[label].update(iterate_attribute_paths(result))
            return result

        sent = await call_method("mailbox.send", "@bob", "Subject", task=True)
        received = await team.mailbox("@bob").send("@alice", "Subject")
        for name in ("agents", "open_tasks", "read_log", "expire", "idle", "status", "dead"):
            await call_method(f"team.{name}")
        for name in ("get", "mark_read", "archive"):
            await call_method(f"mailbox.{name}", received.message_id)
        await call_method("mailbox.mark_messages_read", [received.message_id])
        await call_method("mailbox.inbox", archived=True)
        await call_method("mailbox.list_open_tasks")
        await call_method("mailbox.move", sent.message_id, "Canceled", note="Note")
        await call_method("mailbox.get", sent.message_id)
        await call_method("team.get_task", sent.message_id)
        assigned = await call_method("mailbox.send", "@alice", "Subject", task=True)
        await call_method("mailbox.assign_task", assigned.message_id, "@bob", note="Note")
        await team.add_agents("@alice", role="writer")
        await team.mailbox("@bob").send("role:writer", "Subject", task=True, priority="high")
        await call_method("team.list_roles")
        claimed = await call_method("mailbox.claim_task", lease="1h")
        await call_method("mailbox.renew_lease", claimed.task_id)
        await team.remove_role_member("@alice", "writer")
        await call_method("mailbox.retract", sent.message_id)
        await call_method("mailbox.grant", "CAN_REPLY_TO", "@bob")
        await call_method("mailbox.permissions")
        await call_method("mailbox.revoke", "CAN_REPLY_TO", "@bob")
        timer = await call_method("mailbox.schedule_message", "@bob", "Subject", delay="1h")
        await call_method("mailbox.list_schedules")
        await call_method("team.list_schedules")
        await call_method("mailbox.cancel_schedule", timer.schedule_id)
        await call_method("subscriptions.add", {"adapter": "stdout"})
        subscribed = await call_method("team.subscribe", "@alice", stdout=True)
        subscription_id = subscribed.subscription_ids["SENT_TO_ME"]
        await call_method("subscriptions.resync", subscription_id)
        await call_method("team.resync", subscription_id)
        await call_method("team.replay", 0)
    exports = {name: getattr(wake_daemon, name) for name in wake_daemon.__all__}
    return {
        "__all__": sorted(exports),
        "connect": format_signature(wake_daemon.connect),
        "exception_bases": {
            name: [base.__name__ for base in value.__mro__[1:] if base in exports.values()]
            for name, value in exports.items()
            if inspect.isclass(value)
        },
        "methods": {
            f"{owner}.{name}": format_signature(method)
            for owner, instance in objects.items()
            for name, method in inspect.getmembers(instance, inspect.ismethod)
            if not name.startswith("_")
        },
        "result_attributes": {label: sorted(paths) for label, paths in attribute_paths.items()},
    }
