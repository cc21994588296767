"""Prints a command's result, and formats untrusted text for a terminal."""

import os
import re
import sys
from collections.abc import Iterable, Sequence

import click
import msgspec

from wake_daemon.cli.options import get_shared_option
from wake_daemon.core import prompt
from wake_daemon.core.errors import WakeError

NO_AGENTS = "No agents yet: wake-daemon agent add @alice"
# U+202D and U+202E reverse the letters of any script. Right-to-left text does not need them.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def print_result(result: object, text: str | Iterable[str]) -> None:
    """Print `result` under --json, and `text` otherwise."""
    if get_shared_option("json"):
        click.echo(msgspec.json.encode(result))
    else:
        click.echo(text if isinstance(text, str) else "\n".join(text))


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], max_width: int = 100
) -> list[str]:
    """Return aligned lines. Cells may hold untrusted text, so each is sanitized."""
    cells = [header, *([prompt.sanitize_line(cell, max_width) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [click.style(lines[0], dim=True), *lines[1:]]


def strip_control_characters(text: str) -> str:
    """Replace the control characters in `text`, except newlines and tabs, with U+FFFD."""
    return _CONTROL_CHARACTER.sub("\ufffd", text.replace("\r\n", "\n"))


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def print_or_raise(result: object, text: str | Sequence[str], outcome: str) -> None:
    """Call `print_result`. If stdout fails, raise an error that states the `outcome`."""
    if sys.stdout is None:
        raise WakeError(f"{outcome}: standard output is closed")
    try:
        print_result(result, text)
    except OSError as error:
        # The interpreter flushes stdout at exit, and a second failure would set status 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise WakeError(f"{outcome}: cannot write to standard output: {error.strerror}") from None


def quote_lines(text: str | None) -> list[str]:
    """Return the lines of a sender's `text`, each prefixed so that it cannot pass for ours."""
    return [f"  | {line}" for line in strip_control_characters(text or "").splitlines()]
