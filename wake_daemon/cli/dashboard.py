"""The `dashboard` command, which issues a sign-in link and opens it."""

import os
import sys

import click

from wake_daemon.cli.options import get_shared_option, pass_team
from wake_daemon.cli.output import print_result
from wake_daemon.core import names
from wake_daemon.core.errors import Refused
from wake_daemon.diagnostics.availability import NO_DAEMON
from wake_daemon.http import address
from wake_daemon.services import tokens
from wake_daemon.services.console import check_person
from wake_daemon.system import locks, processes
from wake_daemon.team import Team

# Run in a child process, because `webbrowser.open` can block while a browser starts.
_OPEN_BROWSER_SCRIPT = "import sys, webbrowser; webbrowser.open(sys.stdin.read())"
_DESKTOP_VARIABLES = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")


@click.command("dashboard")
@click.option(
    "--as",
    "person",
    default=tokens.DEFAULT_PERSON,
    show_default=True,
    metavar="@NAME",
    help="The name under which you write, answer, cancel and assign.",
)
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@pass_team
async def open_dashboard(team: Team, person: str, no_browser: bool) -> None:
    """Open the dashboard in a browser, signed in."""
    if not (url := address.read_url(team.stores.settings.state_dir)):
        raise Refused(
            "the daemon's HTTP server is off; restart it with --listen 127.0.0.1:8377"
            if locks.get_daemon_pid(team.stores.settings.state_dir)
            else NO_DAEMON
        )
    await team.stores.graph.run_short_read(check_person, names.validate_new_agent(person))
    link = f"{url}/#{(await tokens.issue_token(team.stores, tokens.LINK, person)).token}"
    minutes = tokens.LIFETIMES[tokens.LINK] // 60
    print_result(
        {"url": link}, [f"This link signs one browser in, within {minutes} minutes:", link]
    )
    # Without a desktop, `webbrowser` starts a text browser, which cannot render the page.
    has_desktop = sys.platform == "darwin" or any(map(os.environ.get, _DESKTOP_VARIABLES))
    if has_desktop and not no_browser and not get_shared_option("json"):
        processes.start_detached([sys.executable, "-Ic", _OPEN_BROWSER_SCRIPT], link.encode())
