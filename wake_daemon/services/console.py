"""What a person does from the dashboard. Each action is recorded under the person's own name."""

from msgspec.structs import replace

from wake_daemon.core import limits, names
from wake_daemon.core.argument_types import check_argument_types
from wake_daemon.core.drafts import Draft
from wake_daemon.core.errors import Refused, Unauthorized
from wake_daemon.core.mail import SendResult
from wake_daemon.core.tasks import OPEN_TASK_STATES, AssignResult, MoveResult
from wake_daemon.services import sending
from wake_daemon.store.db import Transaction
from wake_daemon.store.graph import agents, messages, subscriptions, tasks
from wake_daemon.store.stores import Stores


@check_argument_types
class Console:
    """Acts as `person`, with the rights that each Task's originator has."""

    def __init__(self, stores: Stores, person: str) -> None:
        self._stores = stores
        self.person = names.validate_new_agent(person)

    async def send_message(
        self,
        to: str,
        subject: str,
        body: str = "",
        *,
        priority: str = "normal",
        task: bool = False,
        reply_to: str | None = None,
        idempotency_key: str | None = None,
    ) -> SendResult:
        """Send a message or a Task. The `reply_policy` setting applies only to agents."""
        draft = Draft(to, subject, body, priority, task, reply_to=reply_to)
        settings = replace(self._stores.settings, reply_policy="open")
        now = self._stores.clock.get_time()

        async def insert_message(tx: Transaction) -> SendResult:
            await self._register_person(tx)
            # The person may read every message, so a prefix is not limited to their own mail.
            parent_id = reply_to and await messages.resolve_message_id(tx, reply_to)
            resolved = replace(draft, reply_to=parent_id)
            return await sending.insert_draft(tx, settings, self.person, resolved, now)

        return await sending.write_once(
            self._stores, self.person, idempotency_key, draft, None, insert_message, SendResult
        )

    async def answer_task(self, task: str, note: str) -> MoveResult:
        """Move `task` from InputRequired to Working, which wakes its assignee with `note`."""
        if not note.strip():
            raise Refused("note is empty; expected the answer to the Task's question")
        return await self._move_task(task, "Working", "InputRequired", note)

    async def cancel_task(self, task: str, note: str = "") -> MoveResult:
        return await self._move_task(task, "Canceled", None, note)

    async def assign_task(self, task: str, to: str, note: str = "") -> AssignResult:
        """Cancel `task`, and send `to` a copy whose result still goes to the originator."""
        to = names.normalize_address(to, self.person)
        # The copy is from the originator, so this note is what tells the agents who assigned it.
        note = f"Assigned to {to}.\n{note}".strip()
        limits.validate_text("note", note, limits.MAX_BODY_LENGTH)
        now = self._stores.format_now()

        async def assign_copy(tx: Transaction) -> AssignResult:
            task_id, originator = await self._prepare_task(tx, task)
            return await tasks.assign_task(
                tx, task_id, originator, to, now, note, is_reply_policy_open=True, actor=self.person
            )

        return await self._stores.graph.run_write(assign_copy)

    async def _move_task(
        self, task: str, state: str, expected_state: str | None, note: str
    ) -> MoveResult:
        note = limits.validate_text("note", note, limits.MAX_BODY_LENGTH) if note.strip() else ""
        now = self._stores.format_now()

        async def apply_move(tx: Transaction) -> MoveResult:
            task_id, originator = await self._prepare_task(tx, task, expected_state)
            result = await tasks.move_task(
                tx, task_id, originator, state, expected_state, now, note, actor=self.person
            )
            if not result.success:
                raise Refused(f"{task_id} was not moved. {result.reason}")
            return result

        return await self._stores.graph.run_write(apply_move)

    async def _prepare_task(
        self, tx: Transaction, task: str, expected_state: str | None = None
    ) -> tuple[str, str]:
        """Return the id and the originator of `task`, which must be open."""
        await self._register_person(tx)
        task_id = await messages.resolve_message_id(tx, task)
        message = await messages.require_message(tx, task_id)
        if message.visible_task is None:
            raise Refused(f"{task_id} is a message without a Task")
        accepted_states = [expected_state] if expected_state else OPEN_TASK_STATES
        if (state := message.visible_task.get("state")) not in accepted_states:
            raise Refused(f"the Task is {state}; expected {' or '.join(accepted_states)}")
        if expected_state and isinstance(assignee := message.visible_task.get("assignee"), str):
            await agents.require_agents(tx, assignee)  # a removed agent would never get the answer
        return task_id, message.sender or ""

    async def _register_person(self, tx: Transaction) -> None:
        await check_person(tx, self.person)
        await agents.add_person(tx, self.person, self._stores.format_now())


async def check_person(tx: Transaction, name: str) -> None:
    """Refuse the name of a working agent: one that has a route which is not for a person."""
    owned = await subscriptions.list_owned(tx, name)
    if not all(subscription.is_for_person for subscription in owned):
        raise Unauthorized(
            f"{name} is a working agent, and a person acts under a name of their own;"
            " choose one with `wake-daemon dashboard --as @NAME`"
        )
