"""The console script, run in forked children so that it is imported only once."""

import json
import os
import shlex
import sys
import tempfile
import traceback
from importlib.metadata import entry_points
from unittest.mock import patch

import click

from tests.snapshots.shapes import ShapeRecorder

(ENTRY_POINT,) = entry_points(group="console_scripts", name="wake-daemon")


def load_commands():
    """Map each command path to the click command that the console script would run."""
    with (
        patch.object(sys, "argv", ["wake-daemon"]),
        patch.object(click.Command, "main", autospec=True, return_value=0) as click_main,
    ):
        call_entry_point()
    return dict(iterate_commands("", click_main.call_args.args[0]))


def iterate_commands(path, command):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from iterate_commands(
                f"{path} {name}".strip(), command.get_command(context, name)
            )


def describe_parameters(command):
    """Arguments are identified by position, since their Python names are internal."""
    description = {"arguments": [], "options": {}}
    for parameter in command.params:
        info = parameter.to_info_dict()
        properties = [info["type"]["name"], *info["type"].get("choices", ())]
        if parameter.required:
            properties.append("required")
        if parameter.multiple or parameter.nargs == -1:
            properties.append("repeatable")
        if parameter.envvar:
            properties.append(f"env={parameter.envvar}")
        if info["default"] is not None:
            properties.append(f"default={info['default']!r}")
        if isinstance(parameter, click.Option):
            flags = " ".join(parameter.opts + parameter.secondary_opts)
            description["options"][flags] = ", ".join(properties)
        else:
            description["arguments"].append(", ".join(properties))
    return description


def call_entry_point():
    try:
        ENTRY_POINT.load()()
    except SystemExit as error:
        return error.code or 0
    return 0


def fork_command(arguments, stdout):
    """Start the command with its output redirected to `stdout`, and return the child's pid."""
    if pid := os.fork():
        return pid
    exit_code = 70
    try:
        os.dup2(stdout.fileno(), 1)
        sys.argv = ["wake-daemon", *arguments]
        exit_code = call_entry_point()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


class CommandRunner(ShapeRecorder):
    def __init__(self):
        super().__init__()
        self.commands = load_commands()

    def run_command(self, command_line, exit_codes=(0,)):
        """Run `command_line` with --json, record the output's shape and return the output."""
        arguments = shlex.split(command_line)
        with tempfile.TemporaryFile() as stdout:
            _, wait_status = os.waitpid(fork_command(["--json", *arguments], stdout), 0)
            exit_code = os.waitstatus_to_exitcode(wait_status)
            assert exit_code in exit_codes, f"{command_line!r} exited with {exit_code}"
            stdout.seek(0)
            output = json.load(stdout)
        path = " ".join(arguments[:2])
        return self.record_value(path if path in self.commands else arguments[0], output)
