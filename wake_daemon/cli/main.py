"""The `wake-daemon` command: loads the subcommand, and prints each error as one line."""

import io
import os
import sys
from importlib import import_module

import click

from wake_daemon.cli.options import add_shared_options
from wake_daemon.cli.usage_errors import format_click_error, refuse_repeated_options
from wake_daemon.core.errors import (
    Broken,
    InvalidTransition,
    Unavailable,
    WakeError,
    build_unknown_name_error,
)
from wake_daemon.core.prompt import sanitize_line

# For each section of the help, the module that defines each command.
SECTIONS = {
    "Run": {"run": "run", "stop": "run", "demo": "demo", "service": "service", "neo": "neo"},
    "Set up": {
        "connect": "connect",
        "disconnect": "connect",
        "agent": "agents",
        "subscribe": "subscriptions",
        "unsubscribe": "subscriptions",
        "rotate-key": "subscriptions",
        "mcp": "run",
        "token": "tokens",
    },
    "Mail": {
        **dict.fromkeys(("send", "inbox", "read", "archive", "retract"), "mail"),
        "task": "tasks",
        "grant": "permissions",
        "revoke": "permissions",
    },
    "Wait": {"watch": "watch", "schedule": "schedule"},
    "Inspect": {
        "status": "status",
        "log": "log",
        "why": "why",
        "doctor": "doctor",
        "dashboard": "dashboard",
        "idle": "operate",
        "resync": "operate",
    },
    "Operate": {
        **dict.fromkeys(("pause", "resume", "dead", "replay"), "operate"),
        **dict.fromkeys(("compact", "backup", "restore", "rebind", "migrate"), "maintenance"),
        "completion": "completion",
    },
}
MODULES = {name: module for section in SECTIONS.values() for name, module in section.items()}


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULES:
            if ctx.resilient_parsing:
                return None
            raise build_unknown_name_error("command", cmd_name, MODULES, "see wake-daemon --help")
        module = import_module(f"wake_daemon.cli.{MODULES[cmd_name]}")
        return next(
            each
            for each in vars(module).values()
            if isinstance(each, click.Command) and each.name == cmd_name
        )

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (f"{name:<11}", command.get_short_help_str(70))
                        for name in names
                        if (command := self.get_command(ctx, name))
                    ]
                )


@click.group(
    "wake-daemon",
    cls=LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="wake-daemon")
@add_shared_options
def root_group() -> None:
    """Wakes AI agents when there is work for them: once per event, and none lost."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the locale may not encode all of a user's text
            stream.reconfigure(errors="backslashreplace")
    try:
        refuse_repeated_options(root_group, sys.argv[1:])
        sys.exit(root_group.main(prog_name="wake-daemon", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _exit_with_error(format_click_error(error), error.exit_code)
    except (Broken, Unavailable) as error:
        _exit_with_error(_add_sandbox_advice(str(error)), 1)
    except InvalidTransition as error:
        _exit_with_error(error.reason, 1)
    except WakeError as error:
        _exit_with_error(str(error), 1)
    except click.Abort:
        sys.exit(130)
    except OSError as error:
        path_suffix = f": {os.fsdecode(error.filename)}" if error.filename else ""
        _exit_with_error(_add_sandbox_advice(f"{error.strerror or error}{path_suffix}"), 1)


def _add_sandbox_advice(message: str) -> str:
    """Replace the fix in `message`, since a sandbox denies writes and connections."""
    from wake_daemon.harnesses.shell import find_sandboxing_harness  # slow, and rarely needed

    if not (harness := find_sandboxing_harness()):
        return message
    return (
        f"{message.partition('; ')[0]}, in {harness.title}'s sandbox; use the wake-daemon MCP"
        " tools, or run this command outside the sandbox"
    )


def _exit_with_error(message: str, exit_code: int) -> None:
    click.echo(f"wake-daemon: {sanitize_line(message, 1000)}", err=True)
    sys.exit(exit_code)
