"""A scripted scenario with real processes, verified against the receiver's records."""

import asyncio
import hmac
import os
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import click
from aiohttp import web

from wake_daemon import connect
from wake_daemon.cli.operate import describe_envelope
from wake_daemon.core.errors import WakeError
from wake_daemon.core.json_models import OBJECT_DECODER, Json
from wake_daemon.team import Team


@click.command("demo")
@click.option("--dashboard", is_flag=True, help="Keep running afterwards, with the dashboard.")
def run_demo(dashboard: bool) -> None:
    """Demonstrate a Task and a crash recovery, in a temporary directory."""
    # Isolate the demo from the user's stores and settings.
    for name in [name for name in os.environ if name.startswith("WAKE_DAEMON_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="wake-demo-") as directory:
        Path(directory, "demo.toml").write_text(
            'db = "graph.sqlite"\nstate_dir = "state"\ngap = 1\nlog_level = "error"\n'
            f'listen = "{"127.0.0.1:0" if dashboard else "off"}"\n'
        )
        os.environ["WAKE_DAEMON_CONFIG"] = f"{directory}/demo.toml"
        asyncio.run(_run_scenario(dashboard))


class Receiver:
    """The agents' webhook, which verifies each signature and records each digest."""

    def __init__(self) -> None:
        self.keys: dict[str, str] = {}
        self.digests: list[Json] = []
        self.may_respond = asyncio.Event()
        self.may_respond.set()

    async def handle_post(self, request: web.BaseRequest) -> web.Response:
        body = await request.read()
        digest = OBJECT_DECODER.decode(body)
        expected = hmac.digest(self.keys[digest["agentIdentity"]].encode(), body, "sha256").hex()
        if not hmac.compare_digest(expected, request.headers["X-Neo-Wake-Signature"]):
            return web.Response(status=401)
        heading = click.style(f"   wake {digest['eventId']} for {digest['agentIdentity']}", "cyan")
        if any(digest["eventId"] == earlier["eventId"] for earlier in self.digests):
            click.echo(f"{heading}: an id that it knows, so no second turn")
        else:
            events = [f"     {describe_envelope(each)}" for each in digest["payload"]["events"]]
            click.echo("\n".join([heading, *events]))
        self.digests.append(digest)
        await self.may_respond.wait()
        return web.Response(status=204)

    async def wait_for_posts(self, post_count: int) -> None:
        for _ in range(1500):
            if len(self.digests) >= post_count:
                return
            await asyncio.sleep(0.01)
        raise WakeError(f"expected {post_count} POSTs within 15 s, got {len(self.digests)}")

    async def start_server(self, stack: AsyncExitStack) -> str:
        """Serve until `stack` is closed, and return the URL."""
        runner = web.ServerRunner(web.Server(self.handle_post), shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/wake"


@asynccontextmanager
async def _start_command(*args: str) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "wake_daemon", *args)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _run_scenario(dashboard: bool) -> None:
    receiver, step_numbers = Receiver(), count(1)

    def print_step(text: str) -> None:
        click.secho(f"\n{next(step_numbers)}. {text}", bold=True)

    async with connect() as team, AsyncExitStack() as stack:
        url = await receiver.start_server(stack)
        for name in await team.add_agents("@alice", "@bob"):
            receiver.keys[name] = (await team.subscribe(name, webhook=url)).signing_key or ""
        alice, bob = team.mailbox("@alice"), team.mailbox("@bob")
        daemon = await stack.enter_async_context(_start_command("run"))

        print_step(f"A daemon starts (pid {daemon.pid}). @alice gives @bob a Task.")
        task = (await alice.send("@bob", "Fix the flaky test", task=True)).message_id
        await receiver.wait_for_posts(1)

        print_step("@bob claims it. That wakes @alice, and not @bob.")
        await asyncio.sleep(0.2)
        receiver.may_respond.clear()
        await bob.mark_read(task)
        await bob.move(task, "Working")
        await receiver.wait_for_posts(2)

        print_step("SIGKILL, before the daemon records that this wake arrived.")
        daemon.kill()
        await daemon.wait()
        receiver.may_respond.set()

        print_step(
            "With no daemon running, @bob completes the Task, sends two notes and retracts one."
        )
        await bob.move(task, "Completed")
        note = await bob.send("@alice", "It was a race in the fixture", reply_to=task)
        await bob.retract((await bob.send("@alice", "Wrong window, sorry")).message_id)

        print_step("A new daemon starts.")
        await stack.enter_async_context(_start_command("run"))
        await receiver.wait_for_posts(4)

        print_step("The whole log is replayed.")
        await team.replay(0)
        await asyncio.sleep(1.5)

        print_step("The receiver's totals:")
        _verify_deliveries(receiver.digests, {task, note.message_id}, move_count=2)
        if dashboard:
            print_step("The agents keep working, for the dashboard. Ctrl-C stops them.")
            await stack.enter_async_context(_start_command("dashboard"))
            await _generate_traffic(team)


def _verify_deliveries(posts: list[Json], message_ids: set[str], move_count: int) -> None:
    wakes = {digest["eventId"]: digest["payload"]["sourceEventIds"] for digest in posts}
    delivery_counts = Counter(source for sources in wakes.values() for source in sources)
    delivered_move_count = len(delivery_counts.keys() - message_ids)
    lost_count = len(message_ids - delivery_counts.keys()) + move_count - delivered_move_count
    duplicate_count = delivery_counts.total() - len(delivery_counts)
    click.echo(f"   {len(posts)} signed POSTs, {len(wakes)} wakes, {len(delivery_counts)} events")
    click.secho(
        f"   lost: {lost_count}, announced twice: {duplicate_count}",
        fg="red" if lost_count or duplicate_count else "green",
    )
    if lost_count or duplicate_count:
        raise WakeError(f"the demo lost {lost_count} events and repeated {duplicate_count}")


async def _generate_traffic(team: Team) -> None:
    alice, bob = team.mailbox("@alice"), team.mailbox("@bob")
    for number in count(1):
        task = (await alice.send("@bob", f"Review change {number}", task=True)).message_id
        for state, agent_state in (("Working", "busy"), ("Completed", "idle")):
            await asyncio.sleep(20)
            await bob.mark_read(task)
            await team.report("@bob", agent_state)
            await bob.move(task, state)
