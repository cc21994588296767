"""Every feature through every interface that has it, on a small store and on a large one.

A cell is the shortest time on the large store, on the shape where its ratio to the time with 1,000
messages is highest. The ledger starts empty, with its cursor at the end of the log.
`compact` and `migrate` work on every row, so they are run once, and grow with the store.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager, nullcontext
from itertools import product
from pathlib import Path
from typing import NamedTuple

import aiohttp
from mcp import Client, StdioServerParameters

from benchmarks import store_cache, stores, support
from benchmarks.wide_features import LISTINGS, Features
from tests.support.bulk import move_cursor_to_head
from wake_daemon.http import address
from wake_daemon.services import tokens

SMALL_SIZE = 1_000
MAX_CALLS, MAX_CELL_SECONDS = 16, 0.6
MIN_SHOWN_GROWTH = 1.5


class Cell(NamedTuple):
    growth: float
    seconds: float


@asynccontextmanager
async def open_python(team, home, db):
    yield lambda call: call.api()


@asynccontextmanager
async def open_cli(team, home, db):
    async def run_call(call):
        env = support.build_environment(
            home, **support.get_store_paths(home) | {"db": db, "as": call.agent or ""}
        )
        subprocess.run(
            [support.COMMAND, *call.cli.split()], env=env, check=True, capture_output=True
        )

    yield run_call


@asynccontextmanager
async def open_mcp(team, home, db):
    def build_parameters(agent):
        env = support.build_environment(home, **support.get_store_paths(home) | {"db": db})
        return StdioServerParameters(command=support.COMMAND, args=["mcp", "--as", agent], env=env)

    async def run_call(call):
        result = await {"@bob": bob, "@alice": alice}[call.agent].call_tool(*call.mcp)
        assert not result.is_error, result.content

    async with Client(build_parameters("@bob")) as bob, Client(build_parameters("@alice")) as alice:
        yield run_call


@asynccontextmanager
async def open_http(team, home, db):
    keys = {None: await tokens.issue_token(team.stores, tokens.CONSOLE, tokens.DEFAULT_PERSON)}
    for agent in ("@bob", "@alice"):
        keys[agent] = await tokens.issue_token(team.stores, tokens.AGENT, agent)

    async def run_call(call):
        method, path, arguments, *extra_headers = call.http
        headers = dict(*extra_headers, Authorization=f"Bearer {keys[call.agent].token}")
        arguments = {"params" if method == "GET" else "json": arguments}
        async with session.request(method, f"/v1/{path}", headers=headers, **arguments) as response:
            assert response.ok, await response.text()
            await response.read()

    await move_cursor_to_head(team.stores)
    allowed_urls = " ".join(team.stores.settings.allow_webhooks)
    with support.start_daemon(home, db=db, allow_webhooks=allowed_urls):
        async with aiohttp.ClientSession(address.read_url(str(home / "state"))) as session:
            yield run_call


INTERFACES = {"api": open_python, "cli": open_cli, "mcp": open_mcp, "http": open_http}


async def time_call(awaitable):
    start = time.perf_counter()
    await awaitable
    return time.perf_counter() - start


async def measure_feature(prepare_call, interface, run_call, min_calls):
    """Return the shortest time of several calls, or None if `interface` lacks the feature."""
    times, deadline = [], time.monotonic() + MAX_CELL_SECONDS
    while len(times) < min_calls or (len(times) < MAX_CALLS and time.monotonic() < deadline):
        if not getattr(call := await prepare_call(), interface):
            return None
        times.append(await time_call(run_call(call)))
    return min(times)


async def measure_store(shape, size, database, server, options):
    """Return the seconds for each (feature, interface) on one store."""

    def is_selected(name):
        return re.search(options.only, name) and name not in options.skip

    print(f"{database}, {shape}, {size:,}: {stores.SHAPES[shape]}", file=sys.stderr)
    results = {}
    with support.create_directory() as home, support.start_receiver() as receiver:
        if database == "sqlite":
            db = await store_cache.copy_sqlite_store(shape, size, options.stores, home)
        else:
            db = await store_cache.copy_postgres_store(shape, size, server, home)
        async with support.connect_team(home, db=db, allow_webhooks=[receiver.url]) as team:
            features = Features(team)
            await features.set_up_team(f"{receiver.url}/wake")
            selected = [each for each in features.list_features().items() if is_selected(each[0])]
            # Every interface lists first, because the mail that other features send would match.
            listings = [each for each in selected if each[0] in LISTINGS]
            others = [each for each in selected if each[0] not in LISTINGS]
            for phase, interface in product(filter(None, (listings, others)), options.interfaces):
                async with INTERFACES[interface](team, home, db) as run_call:
                    for name, prepare_call in phase:
                        if seconds := await measure_feature(
                            prepare_call, interface, run_call, options.min_calls
                        ):
                            results[name, interface] = seconds
                            print(f"  {interface}, {name}: {seconds:.4f} s", file=sys.stderr)
            await move_cursor_to_head(team.stores)
            if database == "sqlite" and server and is_selected("migrate"):
                url = await server.recreate_database("measured")
                results["migrate", "api"] = await time_call(team.migrate_stores(url))
                await team.rebind_stores()
            if is_selected("compact"):
                results["compact", "api"] = await time_call(team.compact_log())
    return results


def format_cell(cell):
    if cell is None:
        return ""
    milliseconds = cell.seconds * 1000
    text = f"{milliseconds:,.0f}" if milliseconds >= 10 else f"{milliseconds:.1f}"
    return f"{text} ({cell.growth:,.1f}x)" if cell.growth > MIN_SHOWN_GROWTH else text


async def compare_sizes(server, options):
    columns = [(database, name) for database in options.databases for name in options.interfaces]
    cells = defaultdict(dict)  # by feature, then by column
    for database in options.databases:
        for shape in options.shapes:
            large = await measure_store(shape, options.size, database, server, options)
            small = await measure_store(shape, SMALL_SIZE, database, server, options)
            for (name, interface), seconds in large.items():
                column = database, interface
                cell = Cell(seconds / small[name, interface], seconds)
                cells[name][column] = max(cell, cells[name].get(column, cell))
    support.print_table(
        [f"ms, {options.size:,} messages", *(": ".join(column) for column in columns)],
        [[name, *(format_cell(row.get(each)) for each in columns)] for name, row in cells.items()],
    )


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    for name, choices in (
        ("shapes", stores.SHAPES),
        ("interfaces", INTERFACES),
        ("databases", ("sqlite", "postgres")),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--only", default="", help="a regular expression for the features")
    parser.add_argument("--min-calls", type=int, default=3, help="for each cell")
    parser.add_argument("--skip", nargs="+", default=[], help="the names of features to omit")
    parser.add_argument(
        "--stores",
        type=lambda value: Path(value).resolve(),
        default=Path(tempfile.gettempdir()) / "wake-daemon-stores",
        help="the directory that keeps the stores for the next run (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    server = None
    if "postgres" in options.databases:
        server = store_cache.PersistentServer(options.stores / "postgres")
    with server or nullcontext():
        asyncio.run(compare_sizes(server, options))


if __name__ == "__main__":
    main(None)
