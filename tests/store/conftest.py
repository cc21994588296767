import pytest

import wake_daemon
from tests.support import wait_until


class Deployment:
    """The real program with a real receiver. Mail is sent by the API, which starts no process."""

    def __init__(self, program, receiver, team):
        self.program, self.receiver, self.team = program, receiver, team

    async def send_message(self, to="@bob", **options):
        return (await self.team.mailbox("@alice").send(to, "Hello", **options)).message_id

    async def send_and_wait_for_delivery(self):
        """Send a message, wait until its delivery is recorded in the ledger, and return its id."""
        sent = await self.send_message()
        self.wait_for_message(sent)
        wait_until(lambda: not self.program("status")["waiting"])
        return sent

    def wait_for_message(self, message_id):
        wait_until(lambda: message_id in self.receiver.source_ids)

    @property
    def event_ids(self):
        return [post.json["eventId"] for post in self.receiver.posts]


@pytest.fixture
async def deployment(program, receiver):
    async with wake_daemon.connect(db=program.db, state_dir=program.state_dir) as team:
        await team.add_agents("@alice", "@bob", "@carol")
        await team.subscribe("@bob", webhook=receiver.url, window=0)
        yield Deployment(program, receiver, team)
