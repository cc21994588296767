"""The options that commands share, and the settings and the `Team` that they select."""

import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click
import uvloop

from wake_daemon.config import loader
from wake_daemon.config.settings import Settings
from wake_daemon.core import limits, times
from wake_daemon.store.stores import Stores
from wake_daemon.team import Team

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., Any])

LOCATION_OPTIONS = ("db", "state_dir", "neo")

message_argument = click.argument("message", metavar="ID")
agent_option = click.option(
    "--as",
    "agent",
    required=True,
    envvar="WAKE_DAEMON_AS",
    metavar="@NAME",
    help="The acting agent.",
)


def parse_duration_option(_: click.Context, option: click.Parameter, value: str) -> float:
    return times.parse_duration(option.opts[0], value)


def _store_shared_option(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        ctx.meta[f"wake.{option.name}"] = value


def add_shared_options(command: CommandFunction) -> CommandFunction:
    """Add the options that are accepted both before and after the command's name."""
    option = functools.partial(click.option, expose_value=False, callback=_store_shared_option)
    for add_option in (
        option("--json", is_flag=True, help="Print JSON."),
        option("--config", metavar="FILE", help="The settings file."),
        option("--neo", metavar="CHECKOUT", help="Use this Neo.mjs checkout's database."),
        option("--state-dir", metavar="DIR", help="The directory of the ledger."),
        option("--db", metavar="PATH|URL", help="The graph: a file or a PostgreSQL URL."),
    ):
        command = add_option(command)
    return command


def get_shared_option(name: str) -> Any:
    return click.get_current_context().meta.get(f"wake.{name}")


def load_cli_settings(**flags: object) -> Settings:
    locations = {name: get_shared_option(name) for name in LOCATION_OPTIONS}
    return loader.load_settings(get_shared_option("config"), **locations, **flags)


def pass_team(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Run an async command, with the operator's `Team` as its first argument."""

    async def run_with_team(**options: object) -> None:
        async with Team(Stores(load_cli_settings())) as team:
            await command(team, **options)

    @add_shared_options
    @functools.wraps(command)
    def run_command(**options: object) -> None:
        # Not asyncio's loop: its threads signal it through a socket, which Codex's sandbox forbids.
        uvloop.run(run_with_team(**options))

    return run_command


def read_text_option(value: str) -> str:
    """Return `value`, or standard input if it is `-`."""
    if value != "-":
        return value
    # Bytes that are not UTF-8 survive this, and the mailbox then refuses them by name.
    return sys.stdin.buffer.read(4 * limits.MAX_BODY_LENGTH + 4).decode(
        "utf-8-sig", "surrogateescape"
    )
