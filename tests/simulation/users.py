"""The actions of agents, Neo and the operator. Each action also updates the model."""

import json

from tests.simulation.harness import get_event_key
from tests.simulation.model import (
    GRANT,
    MAIL,
    PULSE,
    TASK,
    ModelEvent,
    Subscription,
    check_invariant,
)
from tests.simulation.timers import SimulatedTimers
from tests.support.sqlite import copy_database
from wake_daemon.core.events import Event
from wake_daemon.core.times import parse_iso

AGENTS = ("@alice", "@bob", "@carol")
PLAIN_URLS = ("http://one.invalid", "http://two.invalid")
MODEL_URLS = ("http://model-one.invalid", "http://model-two.invalid")
DESTINATIONS = {
    **{url: {"adapter": "webhook", "url": url} for url in PLAIN_URLS},
    **{url: {"adapter": "webhook", "url": url, "forModel": True} for url in MODEL_URLS},
    "script": {"adapter": "command", "command": "script"},
    "pane": {"adapter": "tmux", "tmuxSession": "pane"},
    "claude": {"adapter": "harness", "harness": "claude"},
}
BODY_LENGTHS = (*[0] * 12, 5_000, 35_000)  # two of the long ones exceed a hook's or a wake's limit
PRIORITIES = ("low", "normal", "normal", "high")
STATES = (
    "Working",
    "Working",
    "Working",
    "InputRequired",
    "Completed",
    "Completed",
    "Canceled",
    "Rejected",
)
ACTION_WEIGHTS = {
    "send_message": 30,
    "move_task": 20,
    "assign_task": 3,
    "run_task_group": 5,
    "read_message": 8,
    "retract_message": 1,
    "grant_permission": 4,
    "revoke_permission": 2,
    "insert_pulse": 6,
    "rewrite_rows": 3,
    "add_subscription": 4,
    "remove_subscriptions": 4,
    "change_filter": 2,
    "change_url": 2,
    "report_state": 3,
    "pause_agent": 1,
    "resume_agent": 2,
    "retry_dead_digests": 1,
    "dismiss_dead_digests": 1,
    "replay_log": 2,
    "back_up_graph": 2,
    "restore_graph": 2,
    "trim_log": 1,
    "set_timer": 2,
    "cancel_timer": 0.5,
    "verify_timers": 0.3,
    "restore_before_run": 0.3,
}


class UserActions:
    def __init__(self, simulation):
        self.simulation, self.model, self.team = simulation, simulation.model, simulation.team
        self.rng, self.choose = simulation.rng, simulation.rng.choice
        self.tasks, self.backups, self.paused, self.dismissed = [], [], set(), set()
        self.task_groups = {}  # by Task
        self.last_log_id = 0
        self.undone_rows = set()  # removed by a restore that no daemon has detected
        self.timers = timers = SimulatedTimers(simulation, AGENTS)
        self.set_timer, self.cancel_timer = timers.set_timer, timers.cancel_timer
        self.verify_timers, self.restore_before_run = (
            timers.verify_timers,
            timers.restore_before_run,
        )

    def observe_log(self):
        """Add new moves and pulses to the model. The daemon also writes moves, by expiry."""
        for log_id, *row, payload in self.simulation.graph.run_sql(
            """SELECT log_id, entity_type, entity_id, event_id, event_payload FROM GraphLog
            WHERE log_id > ? ORDER BY log_id""",
            self.last_log_id,
        ):
            self.last_log_id = log_id
            if payload:
                move = json.loads(payload)
                parties = {move["originator"], move["assignee"]} - {move["actor"]}
                at = parse_iso(move["lastModifiedAt"])
                event = ModelEvent(TASK, row[2], tuple(parties), at=at)
                self.model.record_event(event)
                self.simulation.stalls.record_move(event, move)
                self.model.record_task_move(event, move, self.task_groups.get(move["taskId"]))
            elif row[0] == "nodes":
                self.timers.observe_node(row[1])
            elif row[0] == "heartbeat_pulse":
                _, agent, pulse_id = row[1].split(":")
                self.model.record_event(ModelEvent(PULSE, (log_id, agent, pulse_id), (agent,)))
            if (log_id, *row) in self.undone_rows:  # the restore may now be undetectable
                self.model.exempt_events(MAIL, TASK, GRANT, PULSE)

    def _choose_mailbox(self):
        return self.team.mailbox(self.choose(AGENTS))

    def _choose_recent_event(self, kind):
        return self.choose(
            [event for event in self.model.events[-12:] if event.kind == kind] or [None]
        )

    async def _run_sql(self, statement, *params):
        return await self.team.stores.graph.run_write(lambda tx: tx.run_query(statement, *params))

    async def send_message(self):
        mailbox, to = self._choose_mailbox(), self.choose([*AGENTS, "AGENT:*"])
        is_task, is_quiet = self.rng.random() < 0.4, self.rng.random() < 0.05
        ttl = self.choose([None, None, 5, 300]) if is_task else None
        return await self._send_mail(mailbox, to, task=is_task, ttl=ttl, quiet=is_quiet)

    async def _send_mail(self, mailbox, to, **options):
        priority = self.choose(PRIORITIES)
        body = f"[{self.model.step}{'.' * self.choose(BODY_LENGTHS)}]"
        key = (await mailbox.send(to, "Hello", body, priority=priority, **options)).message_id
        self.model.message_bodies[key], self.task_groups[key] = body, options.get("task_group")
        recipients = [to] if to in AGENTS else [name for name in AGENTS if name != mailbox.agent]
        woken = () if options.get("quiet") else tuple(recipients)
        self.model.record_event(ModelEvent(MAIL, key, woken, priority))
        if options["task"]:
            self.simulation.stalls.record_task(self.model.events[-1], mailbox.agent, recipients)
            self.tasks.append((key, [mailbox.agent, *recipients, *recipients]))
        return key, recipients, priority

    async def move_task(self):
        if self.tasks:
            task, parties = self.choose(self.tasks[-3:])
            return await self.team.mailbox(self.choose(parties)).move(task, self.choose(STATES))
        return None

    async def assign_task(self):
        if not self.tasks:
            return None
        (task, (originator, *_)), to = self.choose(self.tasks[-3:]), self.choose(AGENTS)
        mailbox = self.team.mailbox(originator)
        priority = (await mailbox.get(task)).priority
        key = (await mailbox.assign_task(task, to)).task_id
        self.model.message_bodies[key] = self.model.message_bodies[task]
        self.task_groups[key] = self.task_groups[task]
        self.model.record_event(ModelEvent(MAIL, key, (to,), priority))
        self.simulation.stalls.record_task(self.model.events[-1], originator, [to])
        self.tasks.append((key, [originator, to, to]))
        return task, key, to

    async def run_task_group(self):
        """Send two Tasks in one group, and complete the first. `move_task` may end the second."""
        mailbox, worker = self._choose_mailbox(), self._choose_mailbox()
        task_group = f"group{len(self.tasks)}"
        for _ in range(2):
            await self._send_mail(mailbox, worker.agent, task=True, task_group=task_group)
        task, _ = self.tasks[-2]
        await worker.move(task, "Working")
        return await worker.move(task, "Completed")

    async def read_message(self):
        if (mail := self._choose_recent_event(MAIL)) and mail.recipients:
            mailbox = self.team.mailbox(self.choose(mail.recipients))
            await self.choose([mailbox.mark_read, mailbox.archive])(mail.key)
            self.model.mark_stale(mail.key, [mailbox.agent], is_read=True)
            return mailbox.agent, mail.key
        return None

    async def retract_message(self):
        if mail := self._choose_recent_event(MAIL):
            await self._choose_mailbox().retract(mail.key)
            self.model.mark_stale(mail.key, None)
            self.model.retracted_ids.add(mail.key)
        return mail

    def _list_grant_ids(self, granter, grantee):
        query = "SELECT id FROM Edges WHERE type = 'CAN_REPLY_TO' AND target = ? AND source = ?"
        return [key for (key,) in self.simulation.graph.run_sql(query, granter, grantee)]

    async def grant_permission(self):
        mailbox, to = self._choose_mailbox(), self.choose(AGENTS)
        if to != mailbox.agent and not self._list_grant_ids(mailbox.agent, to):
            await mailbox.grant("CAN_REPLY_TO", to)
            (key,) = self._list_grant_ids(mailbox.agent, to)
            self.model.record_event(ModelEvent(GRANT, key, (to,)))
        return mailbox.agent, to

    async def revoke_permission(self):
        mailbox, to = self._choose_mailbox(), self.choose(AGENTS)
        for key in self._list_grant_ids(mailbox.agent, to):
            await mailbox.revoke("CAN_REPLY_TO", to)
            self.model.mark_stale(key, None)
        return mailbox.agent, to

    async def insert_pulse(self):
        """Neo reuses pulse ids."""
        return await self._run_sql(
            """INSERT INTO GraphLog (entity_id, entity_type) VALUES (?, 'heartbeat_pulse')
            RETURNING log_id, entity_id""",
            f"HEARTBEAT_PULSE:{self.choose(AGENTS)}:{self.choose('ab')}",
        )

    async def rewrite_rows(self):
        """Rewrite rows as Neo's decay does, or give edges new ids as its repairs do."""
        table, change = self.choose(["Edges", "Edges", "Nodes"]), "data = data"
        if table == "Edges" and self.rng.random() < 0.3:
            change = "id = iif(type = 'CAN_REPLY_TO', id, id || '+')"
            self.model.ordered.clear()  # a message's log position is that of its edge
        await self._run_sql(
            f"UPDATE {table} SET {change} WHERE rowid % 7 = ?", self.choose(range(7))
        )
        return table, change

    async def add_subscription(self):
        agent, address = self.choose(AGENTS), self.choose([*DESTINATIONS, "claude", "claude"])
        triggers = self.choose([[MAIL], [TASK], [MAIL, TASK, GRANT], [MAIL, TASK, GRANT]])
        priority = self.choose([None, None, "high"]) if MAIL in triggers else None
        result = await self.team.subscriptions(agent).add(
            DESTINATIONS[address] | {"coalesceWindow": self.choose([None, None, 0, 3])},
            triggers,
            priority and {"priority": priority},
        )
        for trigger, key in result.subscription_ids.items():
            new = Subscription(
                (agent, address), trigger, priority, self.simulation.clock.get_time() - 0.001
            )
            self.model.update_subscription(key, self.model.subscriptions.get(key, new))
        return agent, address, priority, result.subscription_ids

    def _choose_subscription(self, predicate=lambda subscription: True):
        candidates = [pair for pair in self.model.subscriptions.items() if predicate(pair[1])]
        return self.choose(candidates or [(None, None)])

    async def remove_subscriptions(self):
        key, old = self._choose_subscription()
        for _ in range(1 + len(self.model.subscriptions) // 10 if old else 0):
            key, old = self._choose_subscription()
            await self.team.unsubscribe(key)
            self.model.update_subscription(key, None)
        return key, old

    async def change_filter(self):
        key, old = self._choose_subscription(lambda subscription: subscription.trigger == MAIL)
        if old:
            priority = None if old.priority else "high"
            filters = {"priority": priority} if priority else {}
            await self.team.subscriptions(old.route[0]).update(key, filters=filters)
            self.model.update_subscription(key, old._replace(priority=priority))
        return key, old

    async def change_url(self):
        key, old = self._choose_subscription(
            lambda subscription: subscription.route[1].startswith("http")
        )
        if old:
            agent, url = old.route
            url = self.choose(MODEL_URLS if url in MODEL_URLS else PLAIN_URLS)
            await self.team.subscriptions(agent).update(key, metadata={"url": url})
            self.model.update_subscription(key, old._replace(route=(agent, url)))
        return key, self.model.subscriptions.get(key)

    async def report_state(self):
        agent, agent_state = self.choose(AGENTS), self.choose(["busy", "idle", "gone"])
        await self.team.report(agent, agent_state, lease=self.choose([5, 120]))
        if agent_state == "busy":
            self.simulation.stalls.record_activity(agent)
        elif agent_state == "gone":
            self.simulation.stalls.record_gone(agent)
        return agent, agent_state

    async def pause_agent(self):
        self.paused.add(agent := self.choose(AGENTS))
        await self.team.pause(agent)

    async def resume_agent(self, agent=None):
        self.paused.discard(agent := agent or self.choose(AGENTS))
        await self.team.resume(agent)
        self.simulation.autostarts.record_resume(agent)

    async def resume_team(self):
        await self.team.resume()
        self.simulation.autostarts.record_resume()

    async def retry_dead_digests(self):
        dead_events = self._list_dead_events()
        self.model.retry_counts.update(ids := await self.team.retry())
        for event_id, agent, event in dead_events:
            is_routable = self.model.record_retry(agent, event)
            check_invariant("retry refused", event_id in ids or not is_routable, event_id, event)
        return ids

    def _list_dead_events(self):
        """Return the eventId, the agent and the model's event for each event of a dead digest."""
        rows = self.simulation.ledger.run_sql(
            """SELECT d.id, agent, kind, source_id, log_id, payload FROM digests d
            JOIN routes r ON r.id = d.route JOIN events e ON e.digest = d.id
            WHERE d.state = 'dead' AND dropped IS NULL"""
        )
        return [
            (event_id, agent, event)
            for event_id, agent, *fields, payload in rows
            for event in self.model.events_by_key.get(
                get_event_key(Event(*fields, json.loads(payload))), ()
            )
        ]

    async def dismiss_dead_digests(self):
        ids = [digest.event_id for digest in await self.team.dead()]
        self.dismissed.update(await self.team.dismiss(ids))
        return ids

    async def replay_log(self):
        return await self.team.replay(self.choose([0, int(self.rng.random() * self.last_log_id)]))

    async def back_up_graph(self):
        self.backups.append(
            (self.simulation.graph.create_backup(), self.model.take_snapshot(), self.last_log_id)
        )

    def restore_graph(self):
        """Restore an earlier graph under the same ledger, whether or not a daemon is running."""
        if not self.backups:
            return None
        simulation, is_observed = self.simulation, self.rng.random() < 0.3
        simulation.counts["restores"] += 1
        if is_observed:
            simulation.verify_recovery()
        del self.backups[self.choose(range(len(self.backups))) + 1 :]
        backup, model_snapshot, self.last_log_id = self.backups[-1]
        if not is_observed:
            query = "SELECT log_id, entity_type, entity_id, event_id FROM GraphLog WHERE log_id > ?"
            self.undone_rows.update(simulation.graph.run_sql(query, self.last_log_id))
        copy_database(backup, simulation.graph.tx.raw)
        self.model.restore_snapshot(model_snapshot)
        self.timers.observe_restore()
        simulation.graph.record_change(sends_event=True)
        if is_observed:
            simulation.verify_recovery()
        return self.last_log_id, is_observed

    async def trim_log(self):
        """Delete log rows as Neo's compaction does, regardless of the cursor."""
        last_log_id = int(self.rng.random() * (self.last_log_id + 1))
        await self._run_sql("DELETE FROM GraphLog WHERE log_id <= ?", last_log_id)
        self.model.exempt_events(TASK, PULSE, GRANT)
        self.model.is_log_trimmed = True
        return last_log_id
