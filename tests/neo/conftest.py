import json

import pytest

from tests.support.testbed import DaemonFixture
from wake_daemon.config import loader
from wake_daemon.neo import takeover
from wake_daemon.transport_registry import TransportRouter

SERVICE_SOURCE = """class WakeSubscriptionService {
    async pump() {
        const active = all.filter(each => [%s].includes(each.harnessTarget));
    }

    subscribe() { return 'a2a-webhook' }
}"""


@pytest.fixture
def checkout(tmp_path):
    """The files of a checkout that the daemon reads, with the layout of 13.1.0."""
    services = tmp_path / "neo/ai/services/memory-core"
    services.mkdir(parents=True)
    (services / "WakeSubscriptionService.mjs").write_text(SERVICE_SOURCE % "'mcp-notifications'")
    for directory in ("sqlite", "wake-daemon"):
        (tmp_path / "neo/.neo-ai-data" / directory).mkdir(parents=True)
    (tmp_path / "neo/.neo-ai-data/sqlite/memory-core-graph.sqlite").touch()
    return tmp_path / "neo"


class NeoFixture(DaemonFixture):
    """The daemon with `--neo`. Neo's daemon is simulated by writing its files."""

    def __init__(self, checkout):
        super().__init__(None, None, neo=checkout)
        self.daemon_directory = checkout / ".neo-ai-data/wake-daemon"

    async def restart_daemon(self, **settings):
        takeover.check_graph_path(loader.load_settings(**self.flags | settings))
        await super().restart_daemon(**settings)
        await takeover.attach_takeover(self.daemon)

    async def run_until_idle(self):
        if not self.daemon:
            await self.restart_daemon()
        await self.run_loop_step("rolemail")
        await self.run_loop_step("takeover")
        delay = await super().run_until_idle()
        await self.run_loop_step("takeover")
        return delay

    async def run_loop_step(self, name):
        for loop in self.daemon.loops:
            if loop.name == name:
                await loop.run_step()

    async def get_log_head(self):
        return (await self.run_sql("SELECT max(log_id) FROM GraphLog"))[0][0]

    async def add_subscription(
        self, agent, trigger="SENT_TO_ME", target="bridge-daemon", **metadata
    ):
        """Insert a subscription as Neo stores it, and return its id."""
        subscription_id = f"WAKE_SUB:{await self.get_log_head()}"
        properties = {
            "agentIdentity": agent,
            "trigger": trigger,
            "harnessTarget": target,
            "harnessTargetMetadata": {"adapter": "test", "coalesceWindow": 0, **metadata},
        }
        node = {"id": subscription_id, "label": "WAKE_SUBSCRIPTION", "properties": properties}
        await self.run_sql(
            "INSERT INTO Nodes (id, data) VALUES (?, ?)", subscription_id, json.dumps(node)
        )
        return subscription_id

    async def send_mail(self, to="@bob"):
        return (await self.alice.send(to, "Hello")).message_id

    async def write_watermarks(self, *subscriptions):
        watermarks = dict.fromkeys(subscriptions, await self.get_log_head())
        (self.daemon_directory / "woken-watermark.json").write_text(json.dumps(watermarks))
        await self.write_cursor()

    async def write_cursor(self):
        (self.daemon_directory / "lastSyncId").write_text(str(await self.get_log_head()))

    async def rewrite_edges(self):
        await self.run_sql("UPDATE Edges SET data = data")


@pytest.fixture
async def neo_testbed(checkout):
    async with NeoFixture(checkout) as testbed:
        await testbed.team.add_agents("@alice", "@bob", "@carol")
        yield testbed


@pytest.fixture
async def routed_testbed(neo_testbed):
    """The same, delivering through the real transports."""
    stores = neo_testbed.team.stores
    router = TransportRouter(stores)
    neo_testbed.transport.response = router.send_wake
    yield neo_testbed
    await router.close()
