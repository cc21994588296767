"""The dashboard, in one Chromium. All but the last tests use the testbed's daemon and clock."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import pytest_asyncio
from msgspec.structs import replace
from playwright.async_api import async_playwright, expect

from tests.http.conftest import run_http_server
from tests.support import only_postgres, only_sqlite, require_program
from tests.support.dashboard import (
    DESKTOP,
    LONG_NAME,
    MIXED_SUBJECT,
    PHONE,
    REFUSED,
    RIGHT_TO_LEFT_TEXT,
    add_large_team,
    ask_question,
    list_addresses,
    open_address,
    run_turn,
    sign_in,
    simulate_night,
)
from tests.support.program import COMMAND
from tests.support.testbed import SENT, DaemonFixture
from wake_daemon.core import model_prompt
from wake_daemon.core.agent_state import AgentSignal
from wake_daemon.core.delivery import Outcome, OutcomeKind
from wake_daemon.services import tokens

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
expect.set_options(timeout=20_000)
MARKUP = "<img src=x onerror=alert(1)><b>`x`</b></script>"
# The ratio of WCAG 2 between each text and the backgrounds behind it.
MIN_CONTRAST_SCRIPT = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const getLuminance = (colors) => {
        for (const color of colors) { context.fillStyle = color; context.fillRect(0, 0, 1, 1); }
        const [red, green, blue] = [...context.getImageData(0, 0, 1, 1).data].map((value) =>
            value < 11 ? value / 3295 : ((value / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const listBackgrounds = (element) => element
        ? [...listBackgrounds(element.parentElement), getComputedStyle(element).backgroundColor]
        : [];
    const ratios = [...document.querySelectorAll("body *")].slice(0, 300)
        .filter((each) => each.checkVisibility() && each.firstChild instanceof Text)
        .map((element) => getLuminance([getComputedStyle(element).color])
            / getLuminance(listBackgrounds(element)));
    return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require_program("chromium"))
        yield browser
        await browser.close()


# The next two replace the shared fixtures, which run on another event loop than the browser.
@pytest_asyncio.fixture(loop_scope="module")
async def testbed(db, tmp_path):
    async with DaemonFixture(db, tmp_path / "state") as testbed:
        yield testbed


@pytest_asyncio.fixture(loop_scope="module")
async def http_client(testbed):
    async with run_http_server(testbed) as http_client:
        yield http_client


@pytest_asyncio.fixture(loop_scope="module")
async def team(testbed, http_client):
    """@alice, @bob and @carol, each with a webhook."""
    for name in await testbed.team.add_agents("@alice", "@bob", "@carol"):
        await testbed.subscribe_webhook(name, for_model=True)
    return testbed.team


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """A script error, a CSP violation or a request to another origin fails the test."""
    errors, origins = [], set()
    page = await browser.new_page(viewport=DESKTOP)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or errors.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    await page.context.close()
    assert errors == [] and len(origins) == 1


def get_button(page, name):
    return page.get_by_role("button", name=re.compile(f"^{re.escape(name)}"))


def get_item(page, text):
    return page.locator("#attention li:not(.removed)", has_text=text)


async def press_tab_until_focused(page, locator):
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await locator.evaluate("(element) => element === document.activeElement"):
            return
    pytest.fail(f"60 presses of Tab did not reach {locator}")


async def search_for(page, text):
    await page.get_by_role("searchbox", name="Search").fill(text)
    await page.keyboard.press("Enter")
    await expect(page.locator("#view h2")).to_contain_text(text)


async def test_question_is_answered_by_keyboard(page, http_client, testbed, team):
    task_id = await ask_question(testbed, "@alice", "@bob", "Port the parser", "Which branch?")
    await testbed.advance_time(30)
    await sign_in(page, http_client, "@lead")
    await expect(page.get_by_role("status")).to_have_text("1 needs you")
    await expect(get_item(page, "Port the parser")).to_contain_text("Which branch?")
    await press_tab_until_focused(page, get_button(page, "Answer"))
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("Recorded as @lead")
    await page.keyboard.type("Use main")
    await page.keyboard.press("Escape")
    await page.keyboard.press("Enter")  # the focus is back on the button, and the draft is kept
    await expect(page.get_by_label("Answer", exact=True)).to_have_value("Use main")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#view h2")).to_have_text("Nothing needs you")
    await testbed.advance_time(30)
    prompt = model_prompt.render_wake(testbed.list_wakes("@bob")[-1]).text
    assert "to Working by @lead" in prompt and "| Use main" in prompt
    assert (await testbed.bob.move(task_id, "Completed")).success


@only_sqlite
async def test_stalled_tasks_are_assigned_and_canceled(page, http_client, testbed, team):
    await team.report("@bob", "idle")
    first_id, second_id = [
        (await testbed.alice.send("@bob", subject, task=True)).message_id
        for subject in ("First job", "Second job")
    ]
    await testbed.advance_time(2000, stride=100)
    await sign_in(page, http_client)
    await expect(get_item(page, "Stalled")).to_have_count(2)
    await get_button(page, "Assign First job").click()
    await page.get_by_label("Agent", exact=True).fill("@carl")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("did you mean '@carol'")
    await page.get_by_label("Agent", exact=True).fill("@carol")
    await page.keyboard.press("Enter")
    await get_button(page, "Cancel Task Second job").click()
    await get_button(page.get_by_role("dialog"), "Cancel Task").click()
    await expect(page.get_by_role("status")).to_have_text("Running")
    for task_id in (first_id, second_id):
        move = (await team.get_task(task_id)).moves[-1]
        assert (move.actor, move.new_state) == ("@operator", "Canceled")
    await open_address(page, f"#/tasks/{first_id}")
    await page.get_by_role("link", name="Next assignment").click()
    await expect(page.locator("#task")).to_contain_text("@alice → @carol")


@only_sqlite
async def test_dead_wakes_and_disabled_route_are_resolved(page, http_client, testbed, team):
    testbed.transport.response = REFUSED
    sent_ids = []
    for subject in ("First", "Second", "Third"):
        sent_ids.append((await testbed.alice.send("@bob", subject)).message_id)
        await testbed.advance_time(61)
    testbed.transport.response = Outcome(OutcomeKind.REFUSED, "HTTP 410", is_gone=True)
    sent_ids.append((await testbed.alice.send("@carol", "Hello")).message_id)
    await testbed.run_until_idle()
    testbed.transport.response = SENT
    await sign_in(page, http_client)
    assert len(set(await get_item(page, "Dead wake").locator("time").all_inner_texts())) == 3
    await expect(get_item(page, "Receiver gone")).to_contain_text("HTTP 410")
    for name in ('Dismiss "First"', 'Retry "Second"', 'Dismiss "Third"', "Turn back on"):
        await get_button(page, name).press("Enter")
    while await page.get_by_role("status").inner_text() != "Running":
        await testbed.run_until_idle()
    assert testbed.list_delivered_ids("@bob") == [sent_ids[1]]
    assert testbed.list_delivered_ids("@carol") == [sent_ids[3]]


@only_sqlite
async def test_failed_turn_and_team_budget_are_resolved(page, http_client, testbed, team):
    await team.unsubscribe("@bob")
    await testbed.subscribe_harness("@bob")
    await testbed.alice.send("@bob", "Hello")
    await run_turn(testbed, "@bob", 10, AgentSignal.TURN_FAILED)
    await sign_in(page, http_client)
    await expect(get_item(page, "Failing")).to_contain_text("its turn failed")
    async with page.expect_response("**/v1/resume"):
        await get_button(page, "Retry now for @bob").click()
    await run_turn(testbed, "@bob", 10)  # the clock stood still, so the click caused this wake
    assert len(testbed.list_wakes("@bob")) == 2

    testbed.daemon.stores.settings = replace(testbed.daemon.stores.settings, team_budget=1)
    for _ in range(2):
        await testbed.alice.send("@carol", "Hello")
        await testbed.advance_time(61)
    assert len(testbed.list_wakes("@carol")) == 1
    async with page.expect_response("**/v1/resume"):
        await get_button(page, "Refill budget for the team").click()
    await testbed.run_until_idle()
    assert len(testbed.list_wakes("@carol")) == 2


@only_sqlite
async def test_overview_summarizes_the_time_since_the_last_visit(page, http_client, testbed, team):
    async def complete_task(subject):
        task_id = (await testbed.alice.send("@bob", subject, task=True)).message_id
        await testbed.run_until_idle()
        await testbed.bob.move(task_id, "Working")
        await testbed.bob.move(task_id, "Completed")
        await testbed.advance_time(120)

    await complete_task("Evening job")
    await sign_in(page, http_client)
    await expect(page.locator("#finished")).to_contain_text("In the last 24 hours, 1 Task ended")
    testbed.clock.advance(8 * 3600)
    await complete_task("Night job")
    for _ in range(2):  # a reload belongs to the same visit
        await page.reload()
        await expect(page.locator("#view h2")).to_have_text("Nothing needs you")
        await expect(page.locator("#finished a")).to_have_text(["Night job"])
        await expect(page.locator("#finished")).to_contain_text(
            re.compile("Since you last looked .* 1 Task ended, and the daemon sent 2 wakes")
        )


async def test_search_and_reply_leave_mail_unread(page, http_client, testbed, team):
    await team.add_agents("@unrouted")
    quiet = await testbed.alice.send("@bob", "Budget figures", "The total is 42", quiet=True)
    await testbed.bob.send("@alice", "Thanks", "Received", reply_to=quiet.message_id)
    await testbed.carol.send("@unrouted", "Lost letter")
    await sign_in(page, http_client)
    subjects = page.locator("#entries a")
    for text, expected in (
        ("BUDGET fig", "Budget figures"),
        ("@unrouted", "Lost letter"),
        (quiet.message_id[8:16], "Budget figures"),
        ("total", "Budget figures"),
    ):
        await search_for(page, text)
        await expect(subjects).to_have_text([expected])
    await page.reload()
    await expect(page.locator("mark")).to_have_text("total")
    await subjects.click()
    await expect(page.locator("#view h2")).to_be_focused()
    await page.reload()
    await expect(page.locator(".body")).to_have_text(["The total is 42", "Received"])

    await get_button(page, "Reply to @bob").click()
    await page.keyboard.type("Please check it")
    await get_button(page, "Send").click()
    await expect(page.locator("#entries li").last).to_contain_text("@operator → @bob")
    assert [(mail.sender, mail.read_at) for mail in await testbed.bob.inbox()] == [
        ("@operator", None),
        ("@alice", None),
    ]
    await testbed.bob.send("@operator", "Checked")
    await page.get_by_role("link", name="Overview").click()
    await expect(page.locator("#person-mail")).to_contain_text("Checked")


@only_sqlite
async def test_older_mail_is_reachable(page, http_client, testbed, team):
    first = await testbed.alice.send("@bob", "Oldest", "First body", thread="release")
    for index in range(55):
        testbed.clock.advance(1)
        await testbed.alice.send("@bob", f"Update {index}", thread="release")
    await sign_in(page, http_client)
    await open_address(page, "#/conversations")
    await page.get_by_role("link", name="Older").click()
    await page.get_by_role("link", name="Oldest").click()
    await expect(page.locator("#selected")).to_contain_text("First body")
    assert page.url.endswith(first.message_id)
    for address in ("#/conversations/MESSAGE:none", "#/tasks/%", "#/unknown"):
        await open_address(page, address)
        await expect(page.locator("#view h2")).to_have_text("Not found")


@only_sqlite
async def test_markup_stays_text_and_retracted_task_is_closed(page, http_client, testbed, team):
    await team.add_agents("@<i>&'\"")
    task_id = await ask_question(testbed, "@alice", "@bob", MARKUP, MARKUP, MARKUP)
    await team.report("@bob", "blocked", MARKUP)
    await testbed.alice.send("@bob", MARKUP)
    await testbed.alice.schedule_message("@bob", MARKUP, interval="1h")
    await testbed.run_until_idle()
    await sign_in(page, http_client)
    for view, address in list_addresses(task_id, "@bob").items():
        await open_address(page, address)
        await expect(page.locator("#view")).to_contain_text("<img src=x onerror=alert(1)>")
        assert await page.locator("body :is(img, b, i)").count() == 0, view
    await testbed.alice.retract(task_id)
    await open_address(page, "#/tasks")
    await expect(page.locator("#board section").last).to_contain_text("Canceled")


@only_sqlite
async def test_earlier_token_has_no_access_to_mail(page, http_client, testbed, team):
    task_id = await ask_question(testbed, "@alice", "@bob", "Job", "secret note", "secret body")
    await sign_in(page, http_client, person=None)
    await expect(page.locator("#limited-access")).to_contain_text("no access to mail")
    await expect(get_item(page, "Question")).to_contain_text("wake-daemon task move")
    for address in list_addresses(task_id, "@bob").values():
        await open_address(page, address)
        assert "secret" not in await page.locator("body").inner_text()
        assert not await page.get_by_role("button", name=re.compile("Write|Answer|Reply")).count()
    await search_for(page, "@bob")
    await expect(page.locator("#trace")).to_be_visible()


@only_sqlite
async def test_timeline_has_lanes_and_a_table_by_keyboard(page, http_client, testbed):
    await simulate_night(testbed)
    await sign_in(page, http_client)
    await press_tab_until_focused(page, page.get_by_role("link", name="Timeline", exact=True))
    await page.keyboard.press("Enter")
    lane = page.get_by_role("link", name="@tester 2 turns, 2 waits, 1 failed turn")
    failed_turn, wait = [
        await mark.bounding_box()
        for mark in (lane.locator(".failed_turn"), lane.locator(".wait").last)
    ]
    assert failed_turn["x"] < wait["x"]
    assert wait["width"] / failed_turn["width"] == pytest.approx(1500 / 400, rel=0.1)
    await press_tab_until_focused(page, lane)
    await page.keyboard.press("Enter")
    rows = page.get_by_role("table", name="failures of @tester").locator("tbody tr")
    await expect(rows.locator("td:nth-child(2)")).to_have_text(
        ["Wait", "Turn", "Turn", "Wait", "Failed turn"]
    )
    await expect(rows.first).to_contain_text("25 min so farBlocked: a permission dialog is open")
    await page.get_by_role("link", name="1 h", exact=True).click()
    await expect(rows).to_have_count(1)
    await page.get_by_role("link", name="Earlier").click()
    await expect(page.get_by_role("link", name="@tester no activity")).to_be_visible()


@only_sqlite
async def test_large_team_at_phone_width_in_both_schemes(page, http_client, testbed):
    task_id = await add_large_team(testbed)
    await page.set_viewport_size(PHONE | {"width": 320})
    await sign_in(page, http_client)
    await expect(page.get_by_role("status")).to_contain_text("1 blocked, 1 gone, 1 with no route")
    for view, address in list_addresses(task_id, f"{LONG_NAME}two").items():
        await open_address(page, address)
        assert await page.evaluate("document.documentElement.scrollWidth") == 320, view
        if view not in ("agents", "agent", "lane", "timeline"):
            await expect(page.locator("#view")).to_contain_text(MIXED_SUBJECT)
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate(MIN_CONTRAST_SCRIPT) >= 4.5, (view, scheme)

    await open_address(page, f"#/tasks/{task_id}")
    first_x, last_x = await page.get_by_text(RIGHT_TO_LEFT_TEXT, exact=True).evaluate(
        """({ firstChild: text }) => [0, text.length - 1].map((index) => {
            const range = new Range();
            range.setStart(text, index);
            range.setEnd(text, index + 1);
            return range.getBoundingClientRect().x;
        })"""
    )
    assert first_x > last_x

    await open_address(page, "#/agents")
    names = page.locator("#agents a.name")
    await expect(names).to_have_count(200)
    assert (await names.all_inner_texts())[:3] == ["@agent00150", "@agent00190", f"{LONG_NAME}one"]
    assert await names.nth(2).evaluate("(name) => name.getClientRects().length") <= 5
    await page.get_by_label("Filter agents").press_sequentially("00196")
    await expect(names).to_have_text(["@agent00196"])
    await page.reload()
    await expect(page.locator("#view h2")).to_have_text("1 of 200 agents")


@only_sqlite
@pytest.mark.parametrize("device", ["pointer", "keyboard"])
async def test_button_keeps_position_during_refresh(page, http_client, testbed, team, device):
    await sign_in(page, http_client)
    await open_address(page, "#/agents")
    button = get_button(page, "Pause @bob")
    await (button.hover() if device == "pointer" else press_tab_until_focused(page, button))
    box = await button.bounding_box()
    # @carol now sorts first, and the row of @alice grows.
    await team.report("@carol", "gone")
    await team.subscribe("@alice", stdout=True)
    await expect(page.locator("#agents")).to_contain_text("stdout")
    assert await button.bounding_box() == box
    if device == "pointer":
        await page.mouse.click(box["x"] + 5, box["y"] + 5)
    else:
        await page.keyboard.press("Enter")
    await expect(get_button(page, "Resume @bob")).to_be_focused()
    await get_button(page, "Pause all").click()
    await expect(page.locator("#agents a.name")).to_have_text(["@bob", "@carol", "@alice"])
    await get_button(page, "Resume all").click()
    await expect(get_button(page, "Pause all")).to_be_visible()
    assert [agent.id for agent in (await team.status()).agents if agent.paused] == ["@bob"]


@only_postgres
async def test_hosts_are_listed_and_link_works_once(page, http_client, testbed, team):
    link = f"{http_client.url}/#{await http_client.get_token('link')}"
    await page.goto(link)
    await page.get_by_role("link", name="Agents").click()
    while not await page.locator("#hosts").get_by_text(f"pid {os.getpid()}").count():
        await testbed.daemon.renew_lease()
        await page.wait_for_timeout(100)
    await get_button(page, "Sign out").click()
    await expect(page.locator("#sign-in")).to_be_visible()
    assert await tokens.list_tokens(team.stores) == []
    await page.goto(link)
    await expect(page.locator("#toast")).to_contain_text("has been used")
    await expect(page.locator("#view")).to_be_hidden()


async def test_sign_in_command_works_and_outages_are_shown(page, program):
    daemon = program.start_daemon(listen="127.0.0.1:0")
    await page.goto(program("dashboard")["url"])
    hint = await page.locator("#attention code").inner_text()
    search_path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
    subprocess.run(hint, shell=True, check=True, env=os.environ | {"PATH": search_path})
    await expect(page.get_by_role("status")).to_have_text("Agents: 2 with no route")

    daemon.send_signal(signal.SIGSTOP)
    await expect(page.get_by_role("status")).to_have_text("Not responding", timeout=5000)
    await expect(page.locator("#stale-notice")).to_contain_text("Out of date")
    daemon.send_signal(signal.SIGCONT)
    await expect(page.locator("#stale-notice")).to_be_hidden()

    daemon.kill()
    await expect(page.get_by_role("status")).to_have_text("Not connected")
    await get_button(page, "Sign out").click()
    await expect(page.locator("#toast")).to_contain_text("You are still signed in")
    await expect(page.locator("#sign-in")).to_be_hidden()
    hint = await page.locator("#toast code").inner_text()
    subprocess.run(hint, shell=True, check=True, env=os.environ | {"PATH": search_path})
    assert program("token", "list")["tokens"] == []
