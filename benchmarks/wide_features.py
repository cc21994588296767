"""The features that `benchmarks.wide` times, each as a request in the form of each interface."""

import asyncio
from functools import partial
from itertools import count
from typing import NamedTuple

from benchmarks import stores
from benchmarks.stores import (
    COMMON_TAG,
    LONG_THREAD,
    OLD_TAG,
    RARE_SENDER,
    RARE_TAG,
    RARE_THREAD,
    TOPIC_TAGS,
)
from tests.support.bulk import move_cursor_to_head
from wake_daemon.diagnostics.dashboard import load_task_board
from wake_daemon.mcp.subscription_tool import RESYNC_PAGE_SIZE
from wake_daemon.services.idle import list_online_agents

FINISHED_TASK_ID = stores.get_message_id(4)
ROLE = "role:builders"
MCP_NAMES = {
    "sender": "fromIdentity",
    "thread": "threadId",
    "tags": "taggedConcepts",
    "archived": "includeArchived",
}
CLI_FLAGS = {"sender": "from", "tags": "tag"}
LISTINGS = {
    "inbox": {},
    "inbox: unread": {"status": "unread"},
    "inbox: with archived": {"archived": True},
    "inbox: common sender": {"sender": "@alice"},
    "inbox: rare sender": {"sender": RARE_SENDER},
    "inbox: common tag": {"tags": [COMMON_TAG]},
    "inbox: rare tag": {"tags": [RARE_TAG]},
    "inbox: thread": {"thread": RARE_THREAD},
    "inbox: a tag of the older half": {"tags": [OLD_TAG]},
    "inbox: no match for a tag and unread": {"tags": [COMMON_TAG], "status": "unread"},
    "inbox: no match for a sender and unread": {"sender": "@alice", "status": "unread"},
    "inbox: no match for a tag and a sender": {"tags": [OLD_TAG], "sender": "@alice"},
    "inbox: no match for a thread and a sender": {"thread": LONG_THREAD, "sender": "@alice"},
    "inbox: few matches for two tags": {"tags": TOPIC_TAGS[:2]},
    "outbox": {"box": "outbox"},
    "outbox: none unread": {"box": "outbox", "status": "unread"},
    "outbox: no match for a tag": {"box": "outbox", "tags": [OLD_TAG]},
}
LOG_QUERIES = {
    "log": {},
    "log: a rare agent": {"agent": RARE_SENDER},
    "log: a common word": {"search": "linker"},
    "log: no match": {"search": "heisenbug"},
}
OTHER_FEATURES = """get online idle status why_message why_agent board overview summary list_tasks
    show_task list_schedules send idempotent_send repeated_send role_send broadcast mark_read
    retract move move_with_note end_grouped_task claim renew assign create_schedule cancel_schedule
    rotate_key remove_agent expire replay"""


class Call(NamedTuple):
    """One request, in the form of each interface. It acts as `agent`, or else as the operator."""

    api: object
    cli: str | None = None
    mcp: tuple | None = None
    http: tuple | None = None  # method, path, arguments, and optionally headers
    agent: str | None = "@bob"


class Features:
    """Each `prepare_` method does any untimed preparation, and returns the call to time."""

    def __init__(self, team):
        self.team, self.bob, self.alice = team, team.mailbox("@bob"), team.mailbox("@alice")
        self.numbers = count()

    async def set_up_team(self, webhook_url):
        team = self.team
        subscribed = await team.subscriptions("@bob").add({}, ["SENT_TO_ME"], None, "none")
        self.subscription = subscribed.subscription_ids["SENT_TO_ME"]
        await team.add_agents("@dave", "@erin", role=ROLE)
        # A key to rotate, on a route that no feature wakes.
        await team.subscribe("@bob", webhook=webhook_url, triggers=["HEARTBEAT_PULSE"])
        await asyncio.gather(*(self.create_schedule() for _ in range(10)))
        self.head = await move_cursor_to_head(team.stores)

    def list_features(self):
        names = OTHER_FEATURES.split()
        return {
            **{name: partial(self.prepare_listing, **query) for name, query in LISTINGS.items()},
            **{name: partial(self.prepare_log, **query) for name, query in LOG_QUERIES.items()},
            "resync: last 1,000 rows": partial(self.prepare_resync, self.head - 1_000),
            "resync: first page": partial(self.prepare_resync, 0),
            **{name.replace("_", " "): getattr(self, f"prepare_{name}") for name in names},
        }

    async def send_task(self, **options):
        return (await self.alice.send("@bob", "Fix it", task=True, **options)).message_id

    async def create_schedule(self):
        return (await self.bob.schedule_message("@bob", "Later", delay="1d")).schedule_id

    async def prepare_listing(self, **query):
        agent = "@alice" if "box" in query else "@bob"
        pairs = [(key, str(value)) for key, value in query.items() if key != "tags"]
        pairs += [("tags", tag) for tag in query.get("tags", ())]
        flags = " ".join(f"--{CLI_FLAGS.get(key, key)} {value}" for key, value in pairs)
        return Call(
            lambda: self.team.mailbox(agent).inbox(**query),
            f"inbox {flags.replace(' True', '')}",
            ("list_messages", {MCP_NAMES.get(key, key): value for key, value in query.items()}),
            ("GET", "messages", pairs),
            agent,
        )

    async def prepare_log(self, **query):
        cli = f"log --search {query['search']}" if "search" in query else "log"
        return Call(
            lambda: self.team.read_log(**query),
            f"{cli} {query.get('agent', '')}",
            http=("GET", "log", query),
            agent=None,
        )

    async def prepare_resync(self, since):
        key = self.subscription
        arguments = {"action": "resync", "subscriptionId": key, "sinceLogId": since}
        return Call(
            lambda: self.team.subscriptions("@bob").resync(key, since, RESYNC_PAGE_SIZE),
            None if since == 0 else f"resync {key} --since {since}",  # it has no page size
            ("manage_wake_subscription", arguments),
            ("GET", f"subscriptions/{key}/resync", {"since": since, "most": RESYNC_PAGE_SIZE}),
        )

    async def prepare_get(self):
        return Call(
            lambda: self.bob.get(FINISHED_TASK_ID),
            f"read {FINISHED_TASK_ID}",
            ("get_message", {"messageId": FINISHED_TASK_ID}),
            ("GET", f"messages/{FINISHED_TASK_ID}", {}),
        )

    async def prepare_online(self):
        return Call(lambda: list_online_agents(self.team.stores), mcp=("who_is_online", {}))

    async def prepare_idle(self):
        return Call(self.team.idle, "idle")

    async def prepare_status(self):
        return Call(self.team.status, "status", http=("GET", "status", {}), agent=None)

    async def prepare_why_message(self, key=FINISHED_TASK_ID):
        http = "GET", f"why/{key}", {}
        return Call(lambda: self.team.explain_delivery(key), f"why {key}", http=http, agent=None)

    async def prepare_why_agent(self):
        return await self.prepare_why_message("@bob")

    async def prepare_board(self):
        return Call(
            lambda: load_task_board(self.team.stores), http=("GET", "tasks", {}), agent=None
        )

    async def prepare_overview(self):
        return Call(None, http=("GET", "overview", {}), agent=None)

    async def prepare_summary(self):
        return Call(self.team.get_summary, http=("GET", "summary", {}), agent=None)

    async def prepare_list_tasks(self):
        mcp, http = ("list_tasks", {}), ("GET", "agent/tasks", {})
        return Call(self.alice.list_open_tasks, "task list", mcp, http, "@alice")

    async def prepare_show_task(self):
        key = FINISHED_TASK_ID
        http = "GET", f"tasks/{key}", {}
        return Call(lambda: self.team.get_task(key), f"task show {key}", http=http, agent=None)

    async def prepare_list_schedules(self):
        mcp, http = ("list_schedules", {}), ("GET", "schedules", {})
        return Call(self.bob.list_schedules, "schedule list", mcp, http)

    async def prepare_send(self, to="@carol"):
        mail = {"to": to, "subject": "Hello", "body": ""}
        cli, http = f"send --to {to} --subject Hello", ("POST", "messages", mail)
        return Call(lambda: self.bob.send(**mail), cli, ("add_message", mail), http)

    async def prepare_idempotent_send(self, key=None):
        mail = {"to": "@carol", "subject": "Hello", "body": ""}
        key = key or f"key-{next(self.numbers)}"
        return Call(
            lambda: self.bob.send(**mail, idempotency_key=key),
            f"send --to @carol --subject Hello --idempotency-key {key}",
            ("add_message", mail | {"idempotencyKey": key}),
            ("POST", "messages", mail, {"Idempotency-Key": key}),
        )

    async def prepare_repeated_send(self):
        return await self.prepare_idempotent_send("repeated")

    async def prepare_role_send(self):
        return await self.prepare_send(ROLE)

    async def prepare_broadcast(self):
        return await self.prepare_send("AGENT:*")

    async def prepare_mark_read(self):
        key = (await self.alice.send("@bob", "Hello")).message_id
        mcp, http = ("mark_read", {"messageId": key}), ("POST", f"messages/{key}/read", {})
        return Call(lambda: self.bob.mark_read(key), f"read {key}", mcp, http)

    async def prepare_retract(self):
        key = (await self.bob.send("@carol", "Hello")).message_id
        mcp, http = ("delete_message", {"messageId": key}), ("DELETE", f"messages/{key}", {})
        return Call(lambda: self.bob.retract(key), f"retract {key}", mcp, http)

    def build_move_call(self, key, state, **options):
        flags = " ".join(f"--{name} {value}" for name, value in options.items())
        return Call(
            lambda: self.bob.move(key, state, **options),
            f"task move {key} {state} {flags}",
            ("transition_task", {"taskId": key, "newState": state, **options}),
            ("POST", f"tasks/{key}/move", {"state": state, **options}),
        )

    async def prepare_move(self):
        return self.build_move_call(await self.send_task(), "Working")

    async def prepare_move_with_note(self):
        return self.build_move_call(await self.send_task(), "Rejected", note="Duplicate")

    async def prepare_end_grouped_task(self):
        key = await self.send_task(task_group=f"group-{next(self.numbers)}")
        await self.bob.move(key, "Working")
        return self.build_move_call(key, "Completed")

    async def prepare_claim(self):
        await self.alice.send("@bob", "Fix it", task=True, priority="high")
        return Call(
            lambda: self.bob.claim_task(lease="1h"),
            "task claim --lease 1h",
            ("claim_task", {"lease": "1h"}),
            ("POST", "tasks/claim", {"lease": "1h"}),
        )

    async def prepare_renew(self):
        key = (await (await self.prepare_claim()).api()).task_id
        mcp, http = ("renew_lease", {"taskId": key}), ("POST", f"tasks/{key}/renew", {})
        return Call(lambda: self.bob.renew_lease(key), f"task renew {key}", mcp, http)

    async def prepare_assign(self):
        key = await self.send_task()
        return Call(
            lambda: self.alice.assign_task(key, "@carol"),
            f"task assign {key} --to @carol",
            ("assign_task", {"taskId": key, "to": "@carol"}),
            ("POST", f"tasks/{key}/assign", {"to": "@carol"}),
            "@alice",
        )

    async def prepare_create_schedule(self):
        timer = {"to": "@alice", "subject": "Later", "body": "", "delay": "1d"}
        return Call(
            lambda: self.alice.schedule_message(**timer),
            "send --to @alice --subject Later --delay 1d",
            ("add_message", timer),
            ("POST", "schedules", timer),
            "@alice",
        )

    async def prepare_cancel_schedule(self):
        key = await self.create_schedule()
        mcp, http = ("cancel_schedule", {"scheduleId": key}), ("DELETE", f"schedules/{key}", {})
        return Call(lambda: self.bob.cancel_schedule(key), f"schedule cancel {key}", mcp, http)

    async def prepare_rotate_key(self):
        http = "POST", "subscriptions/rotate-key", {"overlap": 0}
        cli = "rotate-key @bob --overlap 0"
        return Call(lambda: self.team.rotate_key("@bob", overlap=0), cli, http=http)

    async def prepare_remove_agent(self):
        await self.team.add_agents("@ivan")
        await self.team.mailbox("@ivan").send("@carol", "Fix it", task=True)
        cli, http = "agent remove @ivan", ("DELETE", "agents/@ivan", {})
        return Call(lambda: self.team.remove_agent("@ivan"), cli, http=http, agent=None)

    async def prepare_expire(self):
        await asyncio.gather(*(self.send_task(ttl=0) for _ in range(20)))
        await asyncio.sleep(1)  # expiry has a resolution of one second
        return Call(self.team.expire, "task expire")

    async def prepare_replay(self):
        await move_cursor_to_head(self.team.stores)
        start = self.head - 100
        return Call(lambda: self.team.replay(start), f"replay --from {start}")
