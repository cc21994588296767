"""The commands that run or stop a server: `run`, `stop` and `mcp`."""

import functools
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from wake_daemon.cli.options import (
    add_shared_options,
    load_cli_settings,
    pass_team,
)
from wake_daemon.cli.output import print_result
from wake_daemon.core.errors import Unavailable
from wake_daemon.team import Team

if TYPE_CHECKING:
    from wake_daemon.engine.daemon import Daemon


@click.command("run")
@click.option("--listen", metavar="HOST:PORT|off", help="Where the HTTP server listens.")
@add_shared_options
def run_daemon(listen: str | None) -> None:
    """Run the daemon in the foreground."""
    import uvloop

    from wake_daemon import app

    def start_server(daemon: "Daemon") -> Coroutine[Any, Any, None]:
        from wake_daemon.http import server  # not with --listen off, which saves memory

        return server.start_server(daemon)

    uvloop.run(app.run_daemon(functools.partial(load_cli_settings, listen=listen), start_server))


@click.command("stop")
@pass_team
async def stop_daemon(team: Team) -> None:
    """Stop the running daemon, and wait for it to exit."""
    from wake_daemon.admin import stopping

    pid = await stopping.stop_daemon(team.stores)
    text = "No daemon is running" if pid is None else f"Stopped the daemon (pid {pid})"
    print_result({"stopped": pid is not None, "pid": pid}, text)


@click.command("mcp")
@click.option("--as", "agent", envvar="WAKE_DAEMON_AS", metavar="@NAME", help="The acting agent.")
@click.option("--harness", default="", hidden=True)  # written by `connect` instead of --as
@pass_team
async def serve_mcp(team: Team, agent: str | None, harness: str) -> None:
    """Serve the mailbox tools over MCP, on standard input and output."""
    from wake_daemon.config import logging_setup
    from wake_daemon.mcp import stdio

    logging_setup.configure_logging(team.stores.settings.log_level)
    # The SDK reads on a thread that cannot be interrupted, and every answered call is on disk.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if agent:
        with suppress(Unavailable):  # a harness starts the server once, and the store may recover
            await team.mailbox(agent).permissions()
    await stdio.serve_stdio(team.stores, agent, harness)
