"""Conversion of a route's command line to the argument list that runs without a shell."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Sequence

from wake_daemon.core.errors import Refused

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_HOME = r"\$HOME\b|\$\{HOME\}"
_EXPANSION = re.compile(
    rf"""(?P<tilde>(?<!\S)~[\w.-]*(?![^/\s]))|(?P<home>{_HOME})|{_QUOTED}""", re.S
)
_SHELL_SYNTAX = re.compile(r"[|&;<>]+|[()`\n]|\$(?:\{?\w+\}?|[{(@*#?$!])|(?<!\S)#|^\w+=")


def parse_command(command: str | Sequence[str]) -> list[str]:
    """Return the arguments of `command`, with the program as an absolute path."""
    argv = _split_command(command) if isinstance(command, str) else list(command)
    if not argv:
        raise Refused("the command is empty; expected a program and its arguments")
    if any("\0" in argument for argument in argv):
        raise Refused(f"the command must not contain a NUL character, got {command!r}")
    if not (program := shutil.which(os.path.expanduser(argv[0]))):
        raise Refused(f"no such program, or it is not executable: {argv[0]!r}")
    return [os.path.abspath(program), *argv[1:]]


def _split_command(command: str) -> list[str]:
    """Apply a shell's quoting, `~` and `$HOME`; refuse all other unquoted shell syntax."""
    expanded = _EXPANSION.sub(_expand_home, command.strip())
    try:
        argv = shlex.split(expanded)
    except ValueError as error:
        raise Refused(f"cannot parse the command: {error}") from None
    unquoted = re.sub(_QUOTED, "%", expanded, flags=re.S)
    unsupported = _SHELL_SYNTAX.findall(unquoted)
    # A shell passes on a pattern that matches no file, such as AGENT:* or a URL with a query.
    for argument, word in zip(argv, re.findall(r"[^ \t\r\n]+", unquoted), strict=True):
        if re.search(r"[*?\[]", word) and glob.glob(argument):
            unsupported.append(argument)
    if unsupported:
        raise Refused(
            f"a command runs without a shell, so {unsupported[0]!r} is not supported;"
            " use sh -c '...', or quote it to pass it as text"
        )
    return argv


def _expand_home(match: re.Match[str]) -> str:
    home = shlex.quote(os.path.expanduser("~"))
    if match["tilde"]:
        return shlex.quote(os.path.expanduser(match["tilde"]))
    if match["home"]:
        return home
    if match[0] == "\\\n":  # a line continuation
        return ""
    if quoted_home := re.match(f'"(?:{_HOME})', match[0]):
        return f'{home}"{match[0][quoted_home.end() :]}'
    return match[0]
