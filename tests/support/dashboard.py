"""Example teams for the dashboard, and its screenshots.

`python -m tests.support.dashboard DIRECTORY` writes one for each view, width and color scheme.
docs/dashboard.png is `night-overview-desktop-light.png`.
"""

import asyncio
import random
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

from tests.http.conftest import run_http_server
from tests.support.bulk import add_routes
from tests.support.testbed import DaemonFixture
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.services import tokens

REFUSED = Outcome(OutcomeKind.REFUSED, "HTTP 400")
DESKTOP, PHONE = {"width": 1280, "height": 880}, {"width": 360, "height": 740}
LONG_NAME = "@release-coordinator-for-the-payments-platform-in-the-european-region-"
RIGHT_TO_LEFT_NAME = "@مراجع"
RIGHT_TO_LEFT_TEXT = "هل نستخدم الفرع main أم release؟"
MIXED_SUBJECT = '👩‍💻 Fix C:\\build "now" 🇯🇵 مرحبا'
_JOBS = (
    ("@builder", "Move sessions to the new store", "Completed"),
    ("@reviewer", "Review the session store migration", "Completed"),
    ("@tester", "Reproduce the flaky upload test", "Failed"),
    ("@builder", "Add rate limits to the public API", "Completed"),
    ("@reviewer", "Review the rate limiter", "Completed"),
)


async def sign_in(page, http_client, person=tokens.DEFAULT_PERSON):
    """With `person` None, the token is one of an earlier release."""
    link = await tokens.issue_token(http_client.testbed.team.stores, tokens.LINK, person)
    await page.goto(f"{http_client.url}/#{link.token}")
    await page.wait_for_selector("#view h2")


async def ask_question(testbed, originator, assignee, subject, question, body=""):
    sent = await testbed.team.mailbox(originator).send(assignee, subject, body, task=True)
    mailbox = testbed.team.mailbox(assignee)
    await mailbox.mark_read(sent.message_id)
    await mailbox.move(sent.message_id, "Working")
    await mailbox.move(sent.message_id, "InputRequired", note=question)
    return sent.message_id


async def run_turn(testbed, agent, seconds, signal=AgentSignal.TURN_ENDED):
    """Run the turn of the wake that `agent`'s harness route accepts next."""
    await testbed.run_until_idle()
    await testbed.start_turn(testbed.list_wakes(agent)[-1])
    testbed.clock.advance(seconds)
    await testbed.report_signal(agent, signal)


async def simulate_night(testbed):
    """Work for some hours, and end with a question, an open dialog and a dead wake."""
    team, durations = testbed.team, random.Random(1)
    await team.add_agents("@planner", "@builder", "@reviewer", "@tester", "@docs")
    for name in ("@builder", "@reviewer", "@tester"):
        await testbed.subscribe_harness(name)
    for name in ("@planner", "@docs"):
        await testbed.subscribe_webhook(name, webhook=f"https://{name[1:]}.example.com/wake")
    planner = team.mailbox("@planner")
    for name, subject, state in _JOBS:
        task_id = (await planner.send(name, subject, "See the plan.", task=True)).message_id
        if state == "Failed":
            await run_turn(testbed, name, 400, AgentSignal.TURN_FAILED)
            testbed.clock.advance(60)
        await run_turn(testbed, name, durations.randint(600, 1500))
        await team.mailbox(name).move(task_id, "Working")
        for _ in range(durations.randint(1, 3)):
            await planner.send(name, f"Follow-up: {subject}", "One more case to cover.")
            await run_turn(testbed, name, durations.randint(200, 700))
            testbed.clock.advance(durations.randint(60, 300))
        await team.mailbox(name).move(task_id, state, note="The branch has the details.")
        await testbed.run_until_idle()
    question = "Should the guide cover the old retry settings too?\nThey are removed in 2.0."
    body = "Cover `retry_for` and the backoff, with one example each."
    task_id = await ask_question(
        testbed, "@planner", "@docs", "Describe the retry settings", question, body
    )
    await testbed.advance_time(600, stride=600)
    await team.mailbox("@builder").send("@docs", "The API reference is regenerated")
    testbed.transport.response = REFUSED
    await testbed.run_until_idle()
    await team.report("@tester", "blocked", "a permission dialog is open", lease=86400)
    await planner.send("@tester", "Run the load test on staging", task=True, priority="high")
    await testbed.advance_time(1500, stride=1500)
    return task_id


async def add_large_team(testbed):
    """Add 200 agents, with long names, emoji sequences and right-to-left text."""
    team = testbed.team
    await add_routes(team, 197)
    names = await team.add_agents(f"{LONG_NAME}one", f"{LONG_NAME}two", RIGHT_TO_LEFT_NAME)
    for name in names[1:]:
        await testbed.subscribe_webhook(name)
    await team.report("@agent00150", "blocked", "a permission dialog is open", lease=86400)
    await team.report("@agent00190", "gone", lease=86400)
    await team.mailbox(names[0]).send("AGENT:*", "W" * 300, "X" * 3000)
    body = f"{RIGHT_TO_LEFT_TEXT}\nA line from left to right 👨‍👩‍👧‍👦"
    task_id = await ask_question(testbed, *names[1:], MIXED_SUBJECT, RIGHT_TO_LEFT_TEXT, body)
    await testbed.advance_time(60)
    return task_id


def list_addresses(task_id, agent):
    return {
        "overview": "#/",
        "conversations": "#/conversations",
        "conversation": f"#/conversations/{task_id}",
        "tasks": "#/tasks",
        "task": f"#/tasks/{task_id}",
        "agents": "#/agents",
        "agent": f"#/agents/{agent}",
        "timeline": "#/timeline",
        "lane": f"#/timeline?agent={agent}",
        "why": f"#/why/{task_id}",
    }


async def open_address(page, address):
    """Go to `address` without a reload, and wait until its view is shown."""
    await page.evaluate(
        """(address) => location.hash === address || new Promise((resolve) => {
            addEventListener("hashchange", () => setTimeout(resolve), { once: true });
            location.hash = address;
        })""",
        address,
    )
    await page.wait_for_selector("#view:not([aria-busy]) h2")


async def write_screenshots(browser, directory, team_name, populate_team, agent):
    with tempfile.TemporaryDirectory() as home:
        async with DaemonFixture(f"{home}/graph.sqlite", f"{home}/state") as testbed:
            task_id = await populate_team(testbed)
            async with run_http_server(testbed) as http_client:
                page = await browser.new_page(timezone_id="Europe/Berlin", locale="en-GB")
                page.on("pageerror", lambda error: print(error.stack))
                await sign_in(page, http_client)
                for view, address in list_addresses(task_id, agent).items():
                    await open_address(page, address)
                    for label, viewport, scheme in (
                        ("desktop-light", DESKTOP, "light"),
                        ("phone-dark", PHONE, "dark"),
                    ):
                        await page.set_viewport_size(viewport)
                        await page.emulate_media(color_scheme=scheme)
                        await page.screenshot(path=directory / f"{team_name}-{view}-{label}.png")
                await page.close()


async def main(directory):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        await write_screenshots(browser, directory, "night", simulate_night, "@tester")
        await write_screenshots(browser, directory, "large", add_large_team, f"{LONG_NAME}two")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
