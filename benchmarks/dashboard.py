"""The cost of the HTTP server: when idle, while Chromium shows the page, and for each view.

`python -m benchmarks.dashboard [SIZE]` times the views with SIZE messages in each database.
With `--db` and `--state-dir`, it times them on a graph that `benchmarks.conversations` has filled.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import aiohttp
import psutil
import uvloop
from playwright.async_api import async_playwright

from benchmarks import conversations, stores, support, systems
from tests.http.conftest import run_http_server
from tests.support.testbed import DaemonFixture
from wake_daemon.http import address
from wake_daemon.services import tokens
from wake_daemon.services.mail_indexing import update_index

ROUNDS, SAMPLES, SECONDS = 5, 200, 20
VIEW_SAMPLES, JOURNAL_SECONDS = 15, 6 * 86400


def get_url(daemon):
    return address.read_url(daemon.team.stores.settings.state_dir)


async def create_client(daemon, *role):
    token = (await tokens.issue_token(daemon.team.stores, *role)).token
    return aiohttp.ClientSession(get_url(daemon), headers={"Authorization": f"Bearer {token}"})


async def open_dashboard(browser, daemon):
    page = await browser.new_page()
    link = await tokens.issue_token(daemon.team.stores, tokens.LINK, tokens.DEFAULT_PERSON)
    await page.goto(f"{get_url(daemon)}/#{link.token}")
    await page.wait_for_selector("#finished")
    return page


async def measure_idle(browser, webhook_url):
    names = "off", "on, never used", "used before", "MCP used before", "dashboard open"
    async with AsyncExitStack() as stack:
        running = [
            await stack.enter_async_context(
                systems.start_wake_daemon(webhook_url, 10, {"listen": listen})
            )
            for listen in ("off", *["127.0.0.1:0"] * 4)
        ]
        await (await open_dashboard(browser, running[2])).close()
        async with await create_client(running[3], tokens.AGENT, "@agent0") as http:
            await http.post("/mcp", json={})
        stack.push_async_callback((await open_dashboard(browser, running[4])).close)
        await asyncio.sleep(6)  # until idle connections have closed
        before = [support.get_cpu_seconds(daemon.process) for daemon in running]
        await asyncio.sleep(SECONDS)
        rows = [
            (
                name,
                (support.get_cpu_seconds(daemon.process) - cpu_before) / SECONDS * 100,
                psutil.Process(daemon.process.pid).memory_info().rss / 2**20,
            )
            for name, daemon, cpu_before in zip(names, running, before, strict=True)
        ]
    support.print_table(["HTTP server, 10 idle agents", "% of a core", "MB"], rows)


async def measure_wakes(browser, receiver):
    rows = []
    for agents in (10, 1000):
        results = defaultdict(list)
        async with systems.start_wake_daemon(f"{receiver.url}/wake", agents, window=0) as daemon:
            for is_open in (False, True) * ROUNDS:
                page = is_open and await open_dashboard(browser, daemon)
                await asyncio.sleep(1)
                results[is_open] += await systems.measure_latencies(
                    daemon, receiver, SAMPLES, lambda: random.uniform(0.005, 0.03)
                )
                if page:
                    await page.close()
        for is_open, latencies in results.items():
            p50, p99 = (
                support.get_percentile(latencies, 0.5),
                support.get_percentile(latencies, 0.99),
            )
            ratio = p50 / support.get_percentile(results[False], 0.5)
            rows.append((f"{agents:,} agents, {'open' if is_open else 'closed'}", p50, p99, ratio))
    support.print_table(
        ["Commit to webhook, by dashboard", "p50 ms", "p99 ms", "p50 / closed"], rows
    )


def list_views(size):
    """Return each view's own requests. Every view also polls `overview`."""
    message_id, task_id = stores.get_message_id(size // 2 + 1), stores.get_message_id(0)
    return {
        "every view": ["overview"],
        "overview": ["summary", "log?agent=@bob&kind=message&limit=20"],
        "conversations": ["log"],
        "search": [f"log?search={conversations.RARE_WORD}"],
        "one conversation": [f"log?conversation={message_id}"],
        "Task board": ["tasks"],
        "one Task": [f"tasks/{task_id}", f"why/{task_id}"],
        "one agent": ["why/@bob"],
        "timeline": ["activity", "timeline"],
        "one lane": ["activity?agent=@bob"],
    }


async def fill_journal(tx, size, now):
    """Give each agent a route, and insert `size` decisions as turns of the last six days."""
    names = conversations.AGENTS
    await tx.run_for_each(
        """INSERT INTO routes (id, agent, transport, label, host)
        VALUES (?1, ?2, 'harness', 'harness claude', '')""",
        [(f"route{index}", name) for index, name in enumerate(names)],
    )
    await tx.run_query(
        f"""WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {size - 1})
        INSERT INTO journal (at, route, digest, kind, reason)
        SELECT {now - JOURNAL_SECONDS} + i * {JOURNAL_SECONDS / size},
            'route' || (i / 4 % {len(names)}), 'digest' || (i / 4),
            CASE i % 4 WHEN 0 THEN 'held' WHEN 1 THEN 'sent' WHEN 2 THEN 'processing'
                ELSE 'completed' END, 'described:its hook' FROM n"""
    )
    await tx.run_query("ANALYZE journal")


async def measure_views(size, db, state_dir, has_mail_index=True):
    """Time each request to its last byte, on the daemon's uvloop, with no event source running."""
    async with DaemonFixture(str(db), state_dir) as testbed, run_http_server(testbed) as client:
        team, rows = testbed.team, []
        if not await team.stores.ledger.run_read(
            lambda tx: tx.fetch_value("SELECT max(id) FROM journal")
        ):
            await team.stores.ledger.run_write(fill_journal, size, testbed.clock.get_time())
        if has_mail_index:
            await update_index(team.stores)
        for view, paths in list_views(size).items():
            for path in (each for each in paths if has_mail_index or not each.startswith("log")):
                durations, started_cpu = [], time.process_time()
                for _ in range(VIEW_SAMPLES):
                    started_at = time.perf_counter()
                    async with await client.send_request("console", f"GET /v1/{path}") as response:
                        assert response.status == 200, await response.text()
                        await response.read()
                    durations.append((time.perf_counter() - started_at) * 1000)
                cpu_ms = (time.process_time() - started_cpu) * 1000 / VIEW_SAMPLES
                name = path.partition("MESSAGE:")[0]
                rows.append((view, name, min(durations), statistics.median(durations), cpu_ms))
        print(f"{team.stores.graph.name}, {size:,} messages and as many decisions:\n")
    support.print_table(["View", "Request", "Best ms", "Median ms", "CPU ms"], rows)


async def measure_open_page(receiver):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        await measure_idle(browser, f"{receiver.url}/wake")
        await measure_wakes(browser, receiver)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--views-only", action="store_true", help="start no browser")
    parser.add_argument("--db", help="a copy of a filled graph; its ledger is written to")
    parser.add_argument("--state-dir")
    parser.add_argument("--no-mail-index", action="store_true", help="omit the requests for `log`")
    arguments = parser.parse_args()
    if bool(arguments.db) != bool(arguments.state_dir):
        parser.error("pass both --db and --state-dir, or neither")
    if arguments.db:
        has_mail_index = not arguments.no_mail_index
        uvloop.run(measure_views(arguments.size, arguments.db, arguments.state_dir, has_mail_index))
        return
    if not arguments.views_only:
        with support.start_receiver() as receiver:
            asyncio.run(measure_open_page(receiver))
    uvloop.run(conversations.run_on_new_stores(arguments.size, measure_views))


if __name__ == "__main__":
    main()
