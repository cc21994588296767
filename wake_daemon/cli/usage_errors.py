"""Detects the usage errors that click accepts, and adds a correction to those that it reports."""

import copy
from collections.abc import Iterator

import click

from wake_daemon.core.redaction import MASK, redact_url

# Verbs that users try as subcommands of `task`, with the state that `task move` takes instead.
_TASK_STATES_BY_VERB = {
    "start": "Working",
    "complete": "Completed",
    "done": "Completed",
    "finish": "Completed",
    "fail": "Failed",
    "reject": "Rejected",
    "cancel": "Canceled",
}


def format_click_error(error: click.ClickException) -> str:
    if isinstance(error, click.NoSuchCommand) and error.ctx:
        return _format_unknown_subcommand(error.command_name, error.ctx)
    message = error.format_message()
    # click has no exception class for this error.
    if isinstance(error, click.UsageError) and message.startswith("Got unexpected extra argument"):
        # The extra arguments are then file names, which the shell has substituted for each `*`.
        if error.ctx and (cron := error.ctx.params.get("cron")) and len(cron.split()) == 1:
            return (
                f"--cron must be one quoted argument, such as --cron '0 9 * * 1-5', got {cron!r}"
                " and extra arguments; the shell splits an unquoted expression and expands each *"
            )
        return f"{message}; quote a value that contains spaces"
    return message


def _format_unknown_subcommand(name: str, context: click.Context) -> str:
    group = context.command
    if group.name == "task" and (state := _TASK_STATES_BY_VERB.get(name.lower())):
        return f"unknown task command {name!r}; use `wake-daemon task move ID {state} --as @NAME`"
    choices = group.list_commands(context) if isinstance(group, click.Group) else []
    return f"unknown {group.name} command {name!r}; choose from {', '.join(choices)}"


def refuse_repeated_options(command: click.Command, arguments: list[str]) -> None:
    """Raise `UsageError` if `arguments` give different values to one single-value option."""
    first_values: dict[str, str] = {}
    for flag, value in _iterate_option_values(command, arguments):
        if first_values.setdefault(flag, value) != value:
            first, second = _redact_value(flag, first_values[flag]), _redact_value(flag, value)
            raise click.UsageError(
                f"{flag} takes one value, got {first!r} and {second!r};"
                " give it once, or run the command once for each value"
            )


def _redact_value(flag: str, value: str) -> str:
    """Mask a URL's secrets, and a connection string, which may hold a password."""
    return MASK if flag == "--db" and "=" in value else redact_url(value)


def _iterate_option_values(
    command: click.Command, arguments: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield each flag and value for `command` and its subcommands, without running callbacks."""
    options = [copy.copy(each) for each in command.params if isinstance(each, click.Option)]
    single_options = [each for each in options if not each.is_flag and not each.multiple]
    for option in single_options:
        option.multiple = True
    context = click.Context(command, resilient_parsing=True)
    parser = click.Command(command.name, params=[*options]).make_parser(context)
    values, remaining, _ = parser.parse_args(list(arguments))
    for option in single_options:
        for value in values.get(option.name or "", ()):
            yield option.opts[0], value
    if (
        isinstance(command, click.Group)
        and remaining
        and (subcommand := command.get_command(context, remaining[0]))
    ):
        yield from _iterate_option_values(subcommand, remaining[1:])
